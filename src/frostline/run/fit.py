"""`fit`: the whole loop for a PyTorch model and any iterable of batches."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from frostline.codecs.files import PathLike
from frostline.codecs.tensor_files import write_safetensors
from frostline.engine.devices import choose_device
from frostline.engine.engine import as_module
from frostline.engine.executor import Inputs
from frostline.errors import PlanError
from frostline.plan import arguments
from frostline.plan.phases import Phase, require_phase
from frostline.plan.rules import Rule, Rules, flatten
from frostline.run.folder import require_free
from frostline.run.job import Batch, Job, Loss, Result, Validate
from frostline.run.loop import run


def fit(
    model: nn.Module,
    rules: Rules,
    data: Iterable[Any],
    loss: Loss | Mapping[str, Loss],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    accumulate: int = 1,
    phases: Sequence[str] | Mapping[str, int] | None = None,
    validate: Validate | None = None,
    validate_every: int | None = None,
    out: PathLike | None = None,
    checkpoint_every: int = 500,
    seed: int = 0,
    device: str | torch.device | None = None,
    fast: bool = True,
    progress: bool = True,
) -> Result:
    """Train `model` by `rules`, for `steps` updates or `epochs` passes, whichever ends first.

    `data` yields `(inputs, targets)`, where `inputs` is a tensor, a tuple, or a dict of keywords.
    `loss(outputs, targets)` is a batch's mean loss, and `accumulate` batches make one update.
    `phases` is the cycle of updates, as `["d", "d", "g"]` or `{"d": 2, "g": 1}`; by default each
    `Phase` has one in turn. `loss` may then be a dict with a function for each.
    `validate(engine)` returns a dict of scores; it runs in evaluation mode, at the end and every
    `validate_every` updates. `out` is a new folder for the weights, checkpoints, metrics and
    ledger, which `frostline verify` reads. `device` is CUDA when there is one.
    """
    counts = {"steps": steps, "epochs": epochs, "validate_every": validate_every}
    counts = {name: value for name, value in counts.items() if value is not None}
    counts |= {"accumulate": accumulate, "checkpoint_every": checkpoint_every}
    for name, value in counts.items():
        arguments.count("fit", name, value, least=1)
    if steps is None and epochs is None:
        raise PlanError("fit: say how long to train, with steps= or epochs=.")
    model, rules = as_module(model), flatten(rules)
    cycle = _cycle(phases, rules)
    _require_losses(loss, cycle)
    if isinstance(data, Iterator) and (epochs or 1) > 1:
        raise PlanError("fit: an iterator can be read only once. Give a list or a DataLoader.")
    folder, where = None if out is None else Path(out), choose_device(device)
    if folder is not None:
        require_free(folder)

    job = Job(
        model=model,
        rules=rules,
        batches=_batches(data, epochs, accumulate),
        loss=loss,
        phases=cycle,
        final_name="final.safetensors",
        write_final=lambda path, _: write_safetensors(path, _tensors_of(model)),
        last_step=_last_step(data, steps, epochs, accumulate),
        validate=validate,
        validate_every=validate_every,
        checkpoint_every=checkpoint_every,
    )
    return run(job, out=folder, seed=seed, device=where, fast=fast, progress=progress)


def _cycle(phases: Sequence[str] | Mapping[str, int] | None, rules: Sequence[Rule]) -> list[str]:
    known = [rule.name for rule in rules if isinstance(rule, Phase)]
    if phases is None:
        return known
    if isinstance(phases, Mapping):
        counts = {n: arguments.count("fit", f"phases[{n!r}]", c, 1) for n, c in phases.items()}
        phases = [name for name, times in counts.items() for _ in range(times)]
    if isinstance(phases, str) or not isinstance(phases, Sequence) or not phases:
        raise PlanError(
            f'fit: phases must be a cycle such as ["d", "d", "g"] or {{"d": 2, "g": 1}}, '
            f"got {phases!r}."
        )
    for name in phases:
        require_phase(name, known)
    return list(phases)


def _require_losses(loss: Any, cycle: Sequence[str]) -> None:
    if isinstance(loss, Mapping) and cycle:
        if missing := [name for name in cycle if not callable(loss.get(name))]:
            raise PlanError(f'fit: loss has no function for phase "{missing[0]}". Add one.')
    elif not callable(loss):
        raise PlanError(f"fit: loss must be a function of (outputs, targets), got {loss!r}.")


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def _last_step(data: Any, steps: int | None, epochs: int | None, accumulate: int) -> int | None:
    try:
        by_epochs = -(-len(data) // accumulate) * epochs if epochs else None
    except TypeError:
        by_epochs = None
    return min((limit for limit in (steps, by_epochs) if limit), default=None)


def _batches(
    data: Iterable[Any], epochs: int | None, accumulate: int
) -> Generator[Batch, None, None]:
    """An epoch's last update may have fewer batches; it never mixes with the next epoch's."""
    made = 0
    for epoch in range(epochs) if epochs else count():
        items, position = iter(data), 0
        item = next(items, None)
        if item is None:
            raise PlanError(
                f"fit: data gave no batches in pass {epoch + 1}, after {made} updates. "
                "Give a list or a DataLoader that is not empty."
            )
        while item is not None:
            position += 1
            # Look ahead only where that decides whether this batch ends its update.
            is_full = position % accumulate == 0
            following = None if is_full else next(items, None)
            yield _batch(item, ends_update=following is None)
            made += following is None
            item = next(items, None) if is_full else following


def _batch(item: Any, ends_update: bool) -> Batch:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise PlanError(
            f"fit: each item of data must be (inputs, targets), got a {type(item).__name__}. "
            "Put several inputs in a tuple or a dict."
        )
    inputs = Inputs.of(item[0])
    leaves = tree_leaves((inputs.args, inputs.kwargs))
    size = next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)
    return Batch(inputs, item[1], size, ends_update)
