"""Say, layer by layer, what the plan does and what it saves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from frostline._torch_compat import class_of, missing_names
from frostline.codecs.columns import short_count
from frostline.engine.executor import Executor, Inputs
from frostline.engine.explain.flops import Cost, measure
from frostline.engine.explain.render import Facts, as_html, as_text
from frostline.engine.explain.rows import row_facts, row_notes
from frostline.engine.explain.schedule import ScheduleSummary, schedule_notes
from frostline.engine.precision_notes import describe, suggestion
from frostline.engine.stepper import Stepper
from frostline.errors import some
from frostline.nn.attachments import has_users_hooks
from frostline.nn.graph import Graph
from frostline.plan.model_index import ModelIndex, lineage, parent_of


class Explanation(str):
    """Holds printable text, and in `data` the same facts as plain values."""

    data: dict[str, Any]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook shows."""
        return as_html(self.data)


def explain(stepper: Stepper, inputs: Inputs | None) -> Explanation:
    """Explain the current plan. FLOPs are counted only if there are `inputs`."""
    executor, step, summary = stepper.executor, stepper.clock.steps, ScheduleSummary(stepper)
    model_index, plan = executor.model_index, executor.plan
    live = {name: given for name, given in plan.assignments.items() if name not in plan.frozen}
    # A tied tensor has an assignment under each of its names, and is updated under the first.
    first = {id(tensor): name for name, tensor in model_index.parameters.items()}
    known = {name: first[id(model_index.refs[name].tensor)] for name in live}
    rates = stepper.updater.rates(step, {known[name]: given for name, given in live.items()})
    rates = {name: rates[known[name]] for name in live}
    costs, full, notes = {}, {}, []
    if inputs is None:
        notes.append("FLOPs need an input: call explain(x), or run one forward pass first.")
    else:
        try:
            costs, full = (measure(executor, inputs, everything) for everything in (False, True))
        except Exception as cause:  # Made-up inputs may not suit the model; the rest still holds.
            notes.append(f"FLOPs were not counted, as the model raised {cause!r}. Try explain(x).")
    owner = _rows(model_index, costs)
    members, spent = defaultdict(list), defaultdict(list)
    for name in model_index.refs:
        members[owner[parent_of(name)]].append(name)
    for name, cost in costs.items():
        spent[owner[name]].append(cost)
    layers = [
        _layer_row(row, members[row], spent[row] if costs else None, executor, rates, summary)
        for row in dict.fromkeys(owner.values())
        if row or members[row] or any(cost.forward for cost in spent[row])
    ]
    sizes = {name: tensor.numel() for name, tensor in model_index.parameters.items()}
    frozen = {name: size for name, size in sizes.items() if name in plan.frozen}
    for name in sizes.keys() & plan.parts.keys():
        frozen[name] = (
            len(plan.parts[name].rows.index) * model_index.parameters[name].shape[1:].numel()
        )
    shares = ((summary.share.get(model_index.modules[n], 1), cost) for n, cost in costs.items())
    expected = round(sum(share * (cost.forward + cost.backward) for share, cost in shares))
    rows = row_facts(executor)
    precision = executor.precision.facts(plan) if executor.planner.precisions else None
    data: dict[str, Any] = summary.facts()
    data |= {
        "step": step,
        "parameters": sum(sizes.values()),
        "frozen_parameters": sum(frozen.values()),
        "flops": _total(costs.values()) if costs else None,
        "flops_expected": expected if costs else None,
        "flops_if_all_trained": _total(full.values()) if costs else None,
        "cache": executor.features and executor.features.facts(),
        "rows": rows,
        "frozen_precision": precision,
        "notes": [
            *schedule_notes(data),
            *_gradient_notes(layers, spent),
            *_fast_path_notes(executor, inputs, stepper.strategy.is_sharded),
            *row_notes(rows, executor),
            *_precision_notes(precision, executor, step),
            *notes,
        ],
        "layers": layers,
    }
    result = Explanation(as_text(data))
    result.data = data
    return result


def _rows(model_index: ModelIndex, costs: dict[str, Cost]) -> dict[str, str]:
    """Return each module's row: its node in a Graph, or the nearest one with anything to show."""
    if isinstance(model_index.model, Graph):
        return {name: name.partition(".")[0] for name in model_index.modules}
    shown = {parent_of(name) for name in model_index.refs}
    shown |= {name for name, cost in costs.items() if cost.forward}
    return {
        name: next((outer for outer in lineage(name) if outer in shown), "")
        for name in model_index.modules
    }


def _layer_row(
    name: str,
    tensors: list[str],
    costs: list[Cost] | None,
    executor: Executor,
    rates: dict[str, float],
    summary: ScheduleSummary,
) -> Facts:
    """Describe one layer. Its state is `frozen`, `trains`, `partly` (some of each), `skipped` (in
    this update) or `-` (nothing to train or freeze)."""
    refs, plan = executor.model_index.refs, executor.plan
    parameters = [tensor for tensor in tensors if refs[tensor].is_parameter]
    held = [plan.frozen[tensor] for tensor in tensors if tensor in plan.frozen]
    parts = [plan.parts[tensor] for tensor in tensors if tensor in plan.parts]
    given = [plan.assignments[tensor] for tensor in parameters if tensor in rates]
    if executor.model_index.modules[name] in summary.skipped:
        state = "skipped"
    elif held or parts:
        state = "frozen" if len(held) == len(tensors) else "partly"
    else:
        state = "trains" if tensors else "frozen" if name in plan.evaluating else "-"
    return {
        "name": name or "(model)",
        "kind": class_of(executor.model_index.modules[name]).__name__,
        "state": state,
        "rules": list(dict.fromkeys([*(h.reason for h in held), *(p.reason for p in parts)])),
        "optimizers": list(dict.fromkeys(a.optimizer.kind for a in given)),
        "rates": list(dict.fromkeys(rates[tensor] for tensor in parameters if tensor in rates)),
        "decay": max((a.decay for a in given), default=0.0),
        "parameters": sum(refs[tensor].tensor.numel() for tensor in parameters),
        "forward_flops": None if costs is None else sum(cost.forward for cost in costs),
        "backward_flops": None if costs is None else sum(cost.backward for cost in costs),
    }


def _total(costs: Iterable[Cost]) -> int:
    return sum(cost.forward + cost.backward for cost in costs)


def _gradient_notes(layers: list[Facts], spent: dict[str, list[Cost]]) -> Iterator[str]:
    def passes(layer: Facts) -> bool:
        return any(cost.passes_gradient and cost.forward for cost in spent.get(layer["name"], ()))

    if blocked := [layer for layer in layers if layer["state"] == "frozen" and passes(layer)]:
        earlier = layers[: layers.index(blocked[-1])]
        causes = [layer["name"] for layer in earlier if layer["optimizers"]]
        cause = f"trainable layers come before them: {some(causes)}" if causes else "of their input"
        flops = sum(layer["backward_flops"] or 0 for layer in blocked)
        are_folded = any(layer["kind"] not in ("Linear", "Conv1D") for layer in blocked)
        yield (
            f"Gradients pass through {len(blocked)} frozen layers, from {blocked[0]['name']} on, "
            f"because {cause}. That costs {short_count(flops)} "
            f"FLOPs and keeps them {'off the fast path and ' * are_folded}out of the cache."
        )


def _precision_notes(facts: dict[str, Any] | None, executor: Executor, step: int) -> Iterator[str]:
    if facts is None:
        spelling = 'fl.FrozenPrecision("int8"), or --frozen-precision int8'
        plan = executor.lasting_plan(step)
        line = suggestion(executor.planner, plan, spelling) if executor.fast else ""
        yield from filter(None, [line])
    elif any(facts.values()):
        yield describe(facts)
    else:
        yield "Which frozen layers take the lower precision is decided on the first batch."


def _fast_path_notes(executor: Executor, inputs: Inputs | None, is_sharded: bool) -> Iterator[str]:
    plan, modules = executor.plan, executor.model_index.modules
    if not plan.frozen:
        return
    if executor.fast is None:
        why = "the model uses torch.compile" if executor.is_compiled else "fast=False"
        why = "the model is sharded" if is_sharded else why
        lacking = missing_names and f"this PyTorch has no {some(missing_names)}"
        yield f"The fast path is off ({lacking or why})."
        return
    if executor.is_left_to_device:
        yield f"On {executor.device.type}, frozen convolutions run as written, without folding."
        return
    if inputs and executor.is_too_small(inputs):
        yield "On this input the convolutions are too small for the fast path, and run as written."
        return
    if not executor.rows.has_tokens or any(isinstance(m, nn.Conv2d) for m in modules.values()):
        yield (
            "Frozen convolutions that need no gradient take the fast path. The model's Python "
            "code, with its control flow and randomness, runs eagerly on every call."
        )
    if executor.features:
        yield executor.features.summary()
    frozen = [name for name in modules if name in plan.evaluating]
    if hooked := [n for n in frozen if has_users_hooks(modules[n])]:
        yield (
            f"Hooks on {some(hooked)} run eagerly; one that reads a value stops folding and "
            "slicing at that point."
        )
    adapting = {parent_of(n) for n, hold in plan.frozen.items() if hold.stats != "stored"}
    if by_batch := [n for n in modules if n in adapting and isinstance(modules[n], nn.BatchNorm2d)]:
        yield f"Batch norm {some(by_batch)} uses the batch's statistics, so it cannot be folded."
