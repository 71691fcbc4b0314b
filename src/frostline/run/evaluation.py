"""Run a task over batches without training: for scores, for predictions and for the report."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.data.datasets.table_inputs import is_text
from frostline.data.datasets.torch_dataset import is_image
from frostline.data.pipeline import Batch, LoadBatch
from frostline.engine.executor import Inputs
from frostline.engine.managed import ManagedEngine
from frostline.errors import TrainingError
from frostline.run.samples import Sample
from frostline.tasks.base import Label, Task
from frostline.tasks.classification import ClassificationTask
from frostline.tensors.transfers import to_device

Forward = Callable[..., Any]

_ARRAY = "frostline/array"
_MOST_GROUPS = 64


def measure(
    task: Task, batches: Sequence[LoadBatch], engine: ManagedEngine, model: Forward | None = None
) -> tuple[list[Any], list[int]]:
    """Return each batch's measurement and size, on every rank. The ranks share the batches out.

    A `model` runs in place of the engine's own, as a Caffe solver's test net does.
    """

    def one(load: LoadBatch) -> tuple[Any, int]:
        batch = load()
        return task.measure(*_infer(task, batch, engine, model)), batch.size

    with torch.no_grad():
        if engine.world_size == 1:
            results = list(map(one, batches))
        else:
            texts = engine.communicator.map(batches, lambda b: json.dumps(one(b), default=_encode))
            results = [json.loads(t, object_hook=partial(_decode, engine.device)) for t in texts]
    return [part for part, _ in results], [size for _, size in results]


def validate(
    task: Task, batches: Sequence[LoadBatch], engine: ManagedEngine, model: Forward | None = None
) -> dict[str, float]:
    return task.summarize(*measure(task, batches, engine, model))


class Validation:
    """Validates, and keeps the last measurements, so that the report needs no further pass."""

    def __init__(self, task: Task, batches: Sequence[LoadBatch]) -> None:
        self._task, self._batches = task, batches
        self._parts, self._sizes = list[Any](), list[int]()

    def __call__(self, engine: ManagedEngine) -> dict[str, float]:
        self._parts, self._sizes = measure(self._task, self._batches, engine)
        return self._task.summarize(self._parts, self._sizes)

    def standard_error(self, name: str) -> float:
        """Return how much the last score would vary among validation sets of this size.

        An accuracy has a formula. For any other score this is the jackknife's estimate over groups
        of batches, which must be in no order that matters.
        """
        task, parts, sizes = self._task, self._parts, self._sizes
        if type(task) is ClassificationTask and name.startswith("top"):
            count = sum(sizes) + 1  # With Agresti and Coull's extra sample, it is never 0.
            share = (task.summarize(parts, sizes)[name] * sum(sizes) + 0.5) / count
            return math.sqrt(share * (1 - share) / count)
        if (groups := min(len(parts), _MOST_GROUPS)) < 2:
            return 0.0
        kept = ([n for n in range(len(parts)) if n % groups != out] for out in range(groups))
        each = (task.summarize([parts[n] for n in own], [sizes[n] for n in own]) for own in kept)
        scores = [score for found in each if math.isfinite(score := float(found[name]))]
        return math.sqrt((groups - 1) * np.var(scores)) if scores else 0.0

    def confusion(self) -> dict[str, Any] | None:
        task = self._task
        return task.confusion(self._parts) if isinstance(task, ClassificationTask) else None


@torch.no_grad()
def predict(task: Task, batch: Batch, engine: ManagedEngine, threshold: float) -> list[list[Label]]:
    outputs, _ = _infer(task, batch, engine)
    return [[Label(*label) for label in own] for own in task.predict(outputs, threshold)]


@torch.no_grad()
def report_samples(
    task: Task,
    batch: Batch,
    shown: Mapping[int, tuple[Any, str]],
    engine: ManagedEngine,
    model: Forward | None = None,
) -> list[Sample]:
    """`shown` maps positions in the batch to a sample's raw image or text, and its name."""
    annotations = task.annotate(*_infer(task, batch, engine, model))
    return [
        Sample(
            picture=raw if is_image(raw) else None,
            text=raw if isinstance(raw, str) else "\n".join(raw) if is_text(raw) else None,
            truth=annotations[position][0],
            predictions=annotations[position][1],
            source=name,
            kind=task.prediction_kind,
        )
        for position, (raw, name) in (shown.items() if annotations else ())
    ]


def _infer(
    task: Task, batch: Batch, engine: ManagedEngine, model: Forward | None = None
) -> tuple[Any, Any]:
    """Return the outputs and the targets, both on the engine's device."""
    targets = to_device(batch.targets, engine.device)
    batch = batch._replace(inputs=engine.to_device(batch.inputs), targets=targets)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return engine.forward_only(Inputs(args, kwargs), task.selection(targets))

    if model is None:
        model = forward if task.reads_only_logits else engine
    return task.infer(model, batch), targets


def _encode(value: Any) -> Any:
    """Return JSON's data for a tensor or an array in a measurement, which goes to other ranks."""
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, Tensor | np.ndarray):
        raise TrainingError(
            f"The task's measure returned a {type(value).__name__}, which cannot go to the other "
            "processes. Return numbers, texts and tensors, in lists and dicts."
        )
    place = value.device.type if isinstance(value, Tensor) else "numpy"
    return {_ARRAY: [value.tolist(), value.shape, str(value.dtype).removeprefix("torch."), place]}


def _decode(device: torch.device | None, part: dict[str, Any]) -> Any:
    if _ARRAY not in part:
        return part
    values, shape, dtype, place = part[_ARRAY]
    if place == "numpy":
        return np.array(values, dtype).reshape(shape)
    tensor = torch.tensor(values, dtype=getattr(torch, dtype)).reshape(shape)
    return tensor if place == "cpu" else tensor.to(device)
