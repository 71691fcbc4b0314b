"""A run as plain data. `fit` and each file format make one; `running.run` carries it out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline.engine.engine import Engine
from frostline.fast.caching.settings import Cache
from frostline.plan.rules import Rule
from frostline.run.feeds import Feed
from frostline.run.samples import Sample

Loss = Callable[[Any, Any], Tensor]
"""From the model's outputs and a batch's targets, the mean loss of a sample."""
Validate = Callable[[Engine], Mapping[str, float]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What is trained, and on what."""

    model: nn.Module
    rules: Sequence[Rule]
    feed: Feed
    """The run ends when this does, or at `last_step`."""
    loss: Loss | Mapping[str, Loss]
    """One, or one for each phase."""
    final_name: str
    write_final: Callable[[Path, int], object]
    """Given a path and the count of updates."""
    probe: Any = None
    """An input for the ledger's probe; without one, the first batch serves."""
    phases: Sequence[str] = ()
    """The phase of each update, as a cycle."""
    first_step: int = 0
    last_step: int | None = None
    """If there is such a limit."""
    planned_step: int | None = None
    """Where it should end if it is not stopped early: the end of its schedule, or of its data."""
    validate: Validate | None = None
    """Runs on every rank, and rank 0's scores count."""
    validate_every: int | None = None
    best: str | None = None
    """The score that picks the best checkpoint, after a `-` if lower is better."""
    patience: int | None = None
    """Stop after this many validations in a row that do not improve on that score."""
    checkpoint_every: int = 100
    after_update: Callable[[Engine, Mapping[str, float]], None] | None = None
    """Runs on rank 0, with the scores if this update was validated. It only reads the engine."""
    samples: Callable[[Engine], Sequence[Sample]] | None = None
    """For the report. Runs once at the end, on rank 0 alone, in evaluation mode and without
    gradients. If it fails, that is a warning."""
    network: tuple[str, bytes] | None = None
    """The name and content of a file that describes the model, to keep with the run."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """More to keep with the run, by name."""
    notes: Sequence[str] = ()
    """What the user should know before it starts."""
    may_change: Sequence[str] = ()
    """The keys of that file which may have been edited when the run resumes."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where the run's inputs came from, for its record."""

    @property
    def expected_step(self) -> int | None:
        return min(filter(None, (self.last_step, self.planned_step)), default=None)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Where and how a job is carried out."""

    out: Path | None
    device: torch.device
    seed: int = 0
    fast: bool = True
    progress: bool = True
    resume: bool = False
    keep: int = 2
    """How many of the latest checkpoints."""
    cache: Cache | None = None
    if_it_pays: bool = False
    """Whether the cache is used only then."""
    compile: bool | str = False
    tensorboard: bool = False
    """Whether the metrics also go to event files in the run's folder."""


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
    best: Path | None = None
    """The checkpoint with the best score, if the run also had a validation."""
    stopped_early: bool = False
    """Whether the score stopped improving before the run's end."""
