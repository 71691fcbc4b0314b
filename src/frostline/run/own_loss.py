"""Weigh and score batches whose loss the model computes itself."""

import math
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor

from frostline.data.pipeline import Batch
from frostline.data.transforms.tokens import NO_LABEL
from frostline.engine.executor import Inputs
from frostline.engine.managed import ManagedEngine
from frostline.engine.own_loss import own_loss
from frostline.errors import TrainingError
from frostline.run.batch_weights import items_shown, seems_finite
from frostline.run.iterable_batches import batches_from
from frostline.run.job import BatchWeight


class LabelCounter:
    """Counts the labels, or else the samples, that a model's own loss is the mean of."""

    def __init__(self, engine: ManagedEngine) -> None:
        self._engine = engine
        self._skips_first: bool | None = None

    def __call__(self, batch: Batch, outputs: Any, loss: Tensor, is_shared: bool) -> float:
        if not is_shared and seems_finite(loss):
            return batch.size or 1
        if (items := items_shown(loss, batch.size)) is not None:
            return items
        given = batch.inputs.kwargs
        if (labels := _labels(given, "shift_labels")) is None:
            if (labels := _labels(given, "labels")) is None:
                return batch.size
            if labels.ndim == 2 and self._is_shifted(batch.inputs, labels):
                labels = labels[:, 1:]
        return int((labels != NO_LABEL).sum())

    def _is_shifted(self, inputs: Inputs, labels: Tensor) -> bool:
        """Return whether the loss leaves out each row's first label, as a causal model's does.
        The model is asked once, with a batch that has no other labels."""
        if self._skips_first is None and len(found := labels[labels[:, 0] != NO_LABEL]):
            first = torch.full_like(labels, NO_LABEL)
            first[:, 0] = found[0, 0]
            trial, self._skips_first = Inputs((), inputs.kwargs | {"labels": first}), False
            with suppress(Exception):  # A model need not cope with such labels.
                loss = float(own_loss(self._engine.try_out(small_probe(trial, self._engine.model))))
                self._skips_first = math.isnan(loss) or loss == 0
        return bool(self._skips_first)


class OwnLossValidation:
    """Returns the model's own loss on some data, as the mean over all of its labels."""

    def __init__(self, data: Iterable[Any], weigh: BatchWeight | None) -> None:
        self._data, self._weigh = data, weigh

    def __call__(self, engine: ManagedEngine) -> dict[str, float]:
        weigh = self._weigh = self._weigh or LabelCounter(engine)
        size, total, count = engine.world_size, 0.0, 0.0
        source = batches_from(self._data, 1, 1, engine.clock.seed, size, are_mappings=True)
        with closing(source.micro_batches({"draws": 0}, engine.rank, size)) as batches:
            for batch in filter(None, (batch for batch, _ in batches)):
                loss = loss_of(engine, batch, "validate")
                if weight := weigh(batch, loss, loss, True):
                    total, count = total + float(loss) * weight, count + weight
        shares = engine.communicator.exchange("validating", total=total, count=count)
        if not (count := sum(share["count"] for share in shares)):
            raise TrainingError("The batches of validate have no label that the loss counts.")
        return {"loss": sum(share["total"] for share in shares) / count}


def loss_of(engine: ManagedEngine, batch: Batch, argument: str) -> Tensor:
    """Return the model's own loss for a batch, which came from this `argument` of `fit`."""

    def select(outputs: Any) -> Tensor:
        try:
            return own_loss(outputs)
        except TrainingError:
            raise TrainingError(
                f"fit: the model returned no loss for a batch of {argument} with the keys "
                f"{', '.join(batch.inputs.kwargs)} ({batch.origin}). Put the labels in each batch, "
                "under the name that the model's forward takes (labels, for most of transformers' "
                "models), or give fit a loss."
            ) from None

    return engine.forward_only(batch.inputs, select)


def small_probe(inputs: Inputs, model: torch.nn.Module) -> Inputs:
    """Cut a batch of texts for one of transformers' models to its first, since a pass over it
    will hold all of the logits. Any other batch stays whole."""
    values = inputs.kwargs.values()
    if not hasattr(model, "config") or "input_ids" not in inputs.kwargs:
        return inputs
    if not all(isinstance(value, Tensor) and value.ndim in (1, 2) for value in values):
        return inputs
    return inputs.map(lambda t: t[:1]) if len(set(map(len, values))) == 1 else inputs


def _labels(given: Mapping[str, Any], key: str) -> Tensor | None:
    found = given.get(key)
    is_labels = isinstance(found, Tensor) and found.dtype in (torch.int64, torch.int32)
    return found if is_labels else None
