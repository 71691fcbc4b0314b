"""Make sample predictions for `fit`, if its first batch is images with a class for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import tree_leaves
from frostline.data.pipeline import Batch
from frostline.engine.managed import ManagedEngine
from frostline.run.samples import Sample, as_picture, spread
from frostline.tasks.classification import annotation, as_probabilities

_INTEGER_TYPES = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_LEAST_SIDE = 4


class PredictionPreview:
    def __init__(self, data: Any) -> None:
        self._names = _class_names(data)
        self._batch: Batch | None = None

    def keep(self, batch: Batch) -> None:
        (images, *others), targets = _leaves(batch) or [None], batch.targets
        if others or not isinstance(images, Tensor) or not isinstance(targets, Tensor):
            return
        is_image = images.ndim == 4 and images.shape[1] in (1, 3)
        is_class = targets.shape == images.shape[:1] and targets.dtype in _INTEGER_TYPES
        if is_image and is_class and min(images.shape[2:]) >= _LEAST_SIDE:
            inputs = batch.inputs.map(lambda tensor: tensor.detach().clone())
            self._batch = batch._replace(inputs=inputs, targets=targets.tolist())

    def samples(self, engine: ManagedEngine) -> list[Sample]:
        batch, names = self._batch, self._names
        if batch is None:
            return []
        pictures = {at: as_picture(_leaves(batch)[0][at]) for at in spread(batch.size)}
        scores = engine(*batch.inputs.args, **batch.inputs.kwargs)
        scores = scores.get("logits") if isinstance(scores, Mapping) else scores
        if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != batch.size:
            return []
        if scores.shape[1] <= max(1, *batch.targets):
            return []
        found = []
        for at, picture in pictures.items():
            target = [batch.targets[at]] if batch.targets[at] >= 0 else []
            truth, guesses = annotation(target, as_probabilities(scores[at]), names)
            source = f"training sample {at + 1}"
            found.append(Sample(picture=picture, truth=truth, predictions=guesses, source=source))
        return found


def _leaves(batch: Batch) -> list[Any]:
    return tree_leaves((batch.inputs.args, batch.inputs.kwargs))


def _class_names(data: Any) -> list[str] | None:
    """Return the `classes` of a loader's data set, or of the one that it is a subset of."""
    dataset = getattr(data, "dataset", None)
    for holder in (dataset, getattr(dataset, "dataset", None)):
        if isinstance(classes := getattr(holder, "classes", None), Sequence):
            return list(map(str, classes))
    return None
