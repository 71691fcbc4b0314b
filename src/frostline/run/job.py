"""Describe a run as plain data. `fit` and each experiment make a `Job` for the one loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline.codecs.base_record import BaseRecord
from frostline.data.pipeline import Batch
from frostline.engine.executor import Select
from frostline.engine.managed import ManagedEngine
from frostline.fast.cache.features import FeatureCache
from frostline.fast.cache.settings import Cache
from frostline.plan.rules import Rule
from frostline.run.batches import BatchSource
from frostline.run.observers import Observer
from frostline.run.samples import Sample

Loss = Callable[[Any, Any], Tensor]
"""A loss takes the model's outputs and a batch's targets, and returns the mean for a sample."""
BatchWeight = Callable[[Batch, Any, Tensor, bool], float]
"""It takes a batch, its outputs, its loss, and whether it shares its update with other batches."""
Validate = Callable[[ManagedEngine], Mapping[str, float]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Says what is trained, and on which data."""

    model: nn.Module
    rules: Sequence[Rule]
    batches: BatchSource
    """The run ends when this does, or at `last_step`."""
    loss: Loss | Mapping[str, Loss] | None
    """There is one loss, or one for each phase. Without any, the model computes its own."""
    final_name: str
    write_final: Callable[[Path, int], object]
    """This takes a path and the count of updates."""
    selection: Callable[[Any], Select | None] = lambda targets: None
    """The loss gets the outputs that this picks for a batch, and all other work is left out."""
    batch_weight: BatchWeight | None = None
    """This counts the items that a batch's loss is the mean of. By default they are its samples,
    or its labels if the loss is the model's own."""
    probe: Any = None
    """The ledger probes frozen modules with this input, or else with the first batch."""
    phases: Sequence[str] = ()
    """The updates take these phases in turn."""
    first_step: int = 0
    last_step: int | None = None
    planned_step: int | None = None
    """The run's schedule or data ends here, unless the run is stopped before."""
    validate: Validate | None = None
    """This runs on every rank, and rank 0's scores count."""
    validate_every: int | None = None
    best: str | None = None
    """This score picks the best checkpoint. A `-` before it says that lower is better."""
    losses: Sequence[str] = ()
    """These scores are losses, whatever they are called."""
    patience: int | None = None
    """The run stops after this many validations in a row that do not improve on that score."""
    checkpoint_every: int = 100
    after_update: Callable[[ManagedEngine, Mapping[str, float]], None] | None = None
    """This runs on rank 0, with the scores if the update was validated. It only reads."""
    before_training: Callable[[torch.device], None] | None = None
    """This sees the model with the weights that it starts from, also when the run resumes."""
    samples: Callable[[ManagedEngine], Sequence[Sample]] | None = None
    """This gives the report's samples. It runs once at the end, on rank 0 alone, in evaluation mode
    and without gradients. If it fails, that is a warning."""
    confusion: Callable[[], Mapping[str, Any] | None] = lambda: None
    """This gives the last validation's confusion matrix, which is stored with the samples."""
    network: tuple[str, bytes] | None = None
    """The run keeps a file of this name and content, which describes the model."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The run keeps these files too."""
    base: BaseRecord | None = None
    """The run keeps this record in place of a copy of its adapter's base."""
    notes: Sequence[str] = ()
    """The user is told these before the run starts."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the notes say of the data, for `check --json`."""
    may_change: Sequence[str] = ()
    """These keys of the network's file may have been edited when the run resumes."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The run's record says that its inputs came from here."""

    @property
    def expected_step(self) -> int | None:
        return min(filter(None, (self.last_step, self.planned_step)), default=None)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Says where and how a job is carried out."""

    out: Path | None
    device: torch.device
    seed: int = 0
    fast: bool = True
    progress: bool = True
    resume: bool = False
    keep: int = 2
    """This many of the latest checkpoints are kept."""
    cache: Cache | None = None
    if_it_pays: bool = False
    """If so, the cache is used only where it saves time."""
    features: FeatureCache | None = None
    """In place of a `cache` of its own, the run uses this one, which it shares with other runs."""
    compile: bool | str = False
    tensorboard: bool = False
    """If so, the metrics also go to event files in the run's folder."""
    spike_guard: bool = True
    """If so, wild updates are scaled down or skipped, and a run that diverges is stopped."""
    observers: Sequence[Observer] = ()
    shard: bool = False
    """If so, each rank holds only a share of the weights."""


@dataclass(frozen=True)
class Result:
    """Says how a run ended."""

    steps: int
    """This many updates were completed."""
    loss: float
    """This is the last update's mean loss."""
    scores: dict[str, float]
    """The last validation returned these."""
    frozen: int
    """This many tensors were frozen at the end, and checked against the ledger."""
    seconds: float
    final: Path | None
    """The trained weights are in this file, if the run had a folder."""
    best: Path | None = None
    """This checkpoint has the best score, if the run also had a validation."""
    stopped_early: bool = False
    """If so, the score stopped improving before the run's end."""
    spikes: int = 0
    """This many updates were scaled down or skipped, for being far outside the recent ones."""
