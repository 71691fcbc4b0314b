"""Run the steps of a program, free each table after its last use, and checkpoint segments."""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


class Slot:
    """Stands for a table among the arguments of a step."""

    __slots__ = ()


class Step(NamedTuple):
    run: Callable[..., Any]
    inputs: Sequence[Any]
    outputs: Sequence[Slot]
    """If there are several, `run` returns a table for each."""
    has_grad_mode: bool
    segment: object = None


def run_steps(steps: Sequence[Step], values: dict[Slot, Tensor], kept: Collection[Slot]) -> None:
    """Add to `values`, and leave only the `kept` ones there."""
    last_use = {slot: step for step in steps for slot in step.inputs if type(slot) is Slot}
    for segment, run in groupby(steps, attrgetter("segment")):
        part = list(run)
        if segment is not None and any(step.has_grad_mode for step in part):
            _run_checkpointed(part, values, kept, last_use)
        else:
            _run(part, values, kept, last_use)


def _run(steps: list[Step], values: Any, kept: Collection[Slot], last_use: Any) -> None:
    with torch.no_grad():
        has_grad_mode = False
        for step in steps:
            if step.has_grad_mode != has_grad_mode:
                torch.set_grad_enabled(has_grad_mode := step.has_grad_mode)
            result = step.run(*[values[v] if type(v) is Slot else v for v in step.inputs])
            values.update(zip(step.outputs, result if step.outputs[1:] else [result], strict=False))
            del result
            for slot in step.inputs:
                if type(slot) is Slot and last_use[slot] is step and slot not in kept:
                    values.pop(slot, None)


def _run_checkpointed(
    steps: list[Step], values: Any, kept: Collection[Slot], last_use: Any
) -> None:
    """Keep only the tables that enter these steps, and run them again in the backward pass."""
    inside, made = set(map(id, steps)), [slot for step in steps for slot in step.outputs]
    own_use = {slot: step for step in steps for slot in step.inputs if type(slot) is Slot}
    taken = [slot for slot in own_use if slot in values]
    given = [slot for slot in made if slot in kept or id(last_use.get(slot)) not in inside]

    def run(*tables: Tensor) -> tuple[Tensor, ...]:
        own = dict(zip(taken, tables, strict=True))
        _run(steps, own, given, own_use)
        return tuple(own[slot] for slot in given)

    with torch.enable_grad():
        tables = map(values.__getitem__, taken)
        results = checkpoint(run, *tables, use_reentrant=False, preserve_rng_state=False)
    values.update(zip(given, results, strict=True))
    for slot in taken:
        if id(last_use[slot]) in inside and slot not in kept:
            del values[slot]
