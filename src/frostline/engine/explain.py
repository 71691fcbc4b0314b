"""Say, layer by layer, what the plan does and what it saves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from frostline.codecs.columns import amount
from frostline.engine import outlook
from frostline.engine.cost import Cost, measure
from frostline.engine.executor import Executor, Inputs
from frostline.engine.showing import as_html, as_text
from frostline.errors import some
from frostline.nn.attachments import has_users_hooks
from frostline.nn.graph import Graph
from frostline.plan.inventory import Inventory, lineage, parent_of


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    state: str
    """`frozen`, `trains`, `partly` (some of each), `skipped` (in this update), or `-` (nothing to
    train or freeze)."""
    rules: list[str]
    optimizers: list[str]
    rates: list[float]
    decay: float
    parameters: int
    forward_flops: int | None
    backward_flops: int | None


class Explanation(str):
    """Printable text. `data` holds the same facts as plain values."""

    data: dict[str, Any]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return as_html(self.data)


def explain(
    executor: Executor,
    ahead: outlook.Outlook,
    rates: dict[str, float],
    step: int,
    inputs: Inputs | None,
) -> Explanation:
    """`rates` are those of the parameters that train."""
    inventory, plan = executor.inventory, executor.plan
    costs, full, notes = {}, {}, []
    if inputs is None:
        notes.append("FLOPs need an input: call explain(x), or run one forward pass first.")
    else:
        try:
            costs, full = (measure(executor, inputs, everything) for everything in (False, True))
        except Exception as cause:  # Made-up inputs may not suit the model; the rest still holds.
            notes.append(f"FLOPs were not counted, as the model raised {cause!r}. Try explain(x).")
    owner = _rows(inventory, costs)
    members, spent = defaultdict(list), defaultdict(list)
    for name in inventory.slots:
        members[owner[parent_of(name)]].append(name)
    for name, cost in costs.items():
        spent[owner[name]].append(cost)
    layers = [
        _layer(row, members[row], spent[row] if costs else None, executor, rates, ahead)
        for row in dict.fromkeys(owner.values())
        if row or members[row] or any(cost.forward for cost in spent[row])
    ]
    sizes = {name: tensor.numel() for name, tensor in inventory.parameters.items()}
    frozen = {name: size for name, size in sizes.items() if name in plan.frozen}
    for name in sizes.keys() & plan.parts.keys():
        frozen[name] = len(plan.parts[name].rows.index) * inventory.parameters[name][0].numel()
    shares = ((ahead.share.get(inventory.modules[name], 1), cost) for name, cost in costs.items())
    expected = round(sum(share * (cost.forward + cost.backward) for share, cost in shares))
    data: dict[str, Any] = ahead.facts()
    data |= {
        "step": step,
        "parameters": sum(sizes.values()),
        "frozen_parameters": sum(frozen.values()),
        "flops": _total(costs.values()) if costs else None,
        "flops_expected": expected if costs else None,
        "flops_if_all_trained": _total(full.values()) if costs else None,
        "cache": executor.features and executor.features.facts(),
        "notes": [
            *outlook.notes(data),
            *_obstacles(layers, spent),
            *_fast_path_notes(executor),
            *notes,
        ],
        "layers": [asdict(layer) for layer in layers],
    }
    result = Explanation(as_text(data))
    result.data = data
    return result


def _rows(inventory: Inventory, costs: dict[str, Cost]) -> dict[str, str]:
    """Each module's row: its node in a Graph, else the nearest module with something to show."""
    if isinstance(inventory.model, Graph):
        return {name: name.partition(".")[0] for name in inventory.modules}
    shown = {parent_of(name) for name in inventory.slots}
    shown |= {name for name, cost in costs.items() if cost.forward}
    return {
        name: next((outer for outer in lineage(name) if outer in shown), "")
        for name in inventory.modules
    }


def _layer(
    name: str,
    tensors: list[str],
    costs: list[Cost] | None,
    executor: Executor,
    rates: dict[str, float],
    ahead: outlook.Outlook,
) -> Layer:
    slots, plan = executor.inventory.slots, executor.plan
    parameters = [tensor for tensor in tensors if slots[tensor].is_parameter]
    held = [plan.frozen[tensor] for tensor in tensors if tensor in plan.frozen]
    parts = [plan.parts[tensor] for tensor in tensors if tensor in plan.parts]
    given = [plan.assignments[tensor] for tensor in parameters if tensor in rates]
    if executor.inventory.modules[name] in ahead.skipped:
        state = "skipped"
    elif held or parts:
        state = "frozen" if len(held) == len(tensors) else "partly"
    else:
        state = "trains" if tensors else "frozen" if name in plan.evaluating else "-"
    return Layer(
        name=name or "(model)",
        kind=type(executor.inventory.modules[name]).__name__,
        state=state,
        rules=list(dict.fromkeys([*(h.reason for h in held), *(p.reason for p in parts)])),
        optimizers=list(dict.fromkeys(a.optimizer.kind for a in given)),
        rates=list(dict.fromkeys(rates[tensor] for tensor in parameters if tensor in rates)),
        decay=max((a.decay for a in given), default=0.0),
        parameters=sum(slots[tensor].tensor.numel() for tensor in parameters),
        forward_flops=None if costs is None else sum(cost.forward for cost in costs),
        backward_flops=None if costs is None else sum(cost.backward for cost in costs),
    )


def _total(costs: Iterable[Cost]) -> int:
    return sum(cost.forward + cost.backward for cost in costs)


def _obstacles(layers: list[Layer], spent: dict[str, list[Cost]]) -> Iterator[str]:
    def passes(layer: Layer) -> bool:
        return any(cost.passes_gradient and cost.forward for cost in spent.get(layer.name, ()))

    if blocked := [layer for layer in layers if layer.state == "frozen" and passes(layer)]:
        earlier = layers[: layers.index(blocked[-1])]
        causes = [layer.name for layer in earlier if layer.optimizers]
        cause = f"trainable layers come before them: {some(causes)}" if causes else "of their input"
        yield (
            f"Gradients pass through {len(blocked)} frozen layers, from {blocked[0].name} on, "
            f"because {cause}. That costs {amount(sum(b.backward_flops or 0 for b in blocked))} "
            "FLOPs and keeps them off the fast path and out of the cache."
        )


def _fast_path_notes(executor: Executor) -> Iterator[str]:
    plan, modules = executor.plan, executor.inventory.modules
    if not plan.frozen:
        return
    if executor.fast is None:
        why = "the model uses torch.compile" if executor.is_compiled else "fast=False"
        yield f"The fast path is off ({why})."
        return
    yield (
        "Frozen convolutions that need no gradient take the fast path. The model's Python code, "
        "with its control flow and randomness, runs eagerly on every call."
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
