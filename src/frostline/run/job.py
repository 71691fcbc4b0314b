"""A run as plain data. `fit` and each file format make one; `loop.run` carries it out."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from frostline.engine.engine import Engine
from frostline.engine.executor import Inputs
from frostline.plan.rules import Rule

Loss = Callable[[Any, Any], Tensor]
"""From the model's outputs and a batch's targets, the mean loss of a sample."""
Validate = Callable[[Engine], Mapping[str, float]]


class Batch(NamedTuple):
    inputs: Inputs
    targets: Any
    size: int
    ends_update: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    model: nn.Module
    rules: Sequence[Rule]
    batches: Generator[Batch, None, None]
    """The run ends when these do, or at `last_step`."""
    loss: Loss | Mapping[str, Loss]
    """One, or one for each phase."""
    final_name: str
    write_final: Callable[[Path, int], None]
    """Given a path and the count of updates."""
    probe: Any = None
    """An input for the ledger's probe; without one, the first batch serves."""
    phases: Sequence[str] = ()
    """The phase of each update, as a cycle."""
    first_step: int = 0
    last_step: int | None = None
    """If it is known."""
    validate: Validate | None = None
    validate_every: int | None = None
    checkpoint_every: int = 100
    network: tuple[str, bytes] | None = None
    """The name and content of a file that describes the model, to keep with the run."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where the run's inputs came from, for its record."""


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    steps: int
    """The count of completed updates."""
    loss: float
    """The last update's mean loss."""
    scores: dict[str, float]
    """What the last validation returned."""
    frozen: int
    """How many tensors were frozen at the end, and checked against the ledger."""
    seconds: float
    final: Path | None
    """The trained weights, if the run had a folder."""
