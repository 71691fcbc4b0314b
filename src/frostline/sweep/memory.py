"""Estimate the memory that a plan needs, without taking it."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from frostline.codecs.memory import memory_limit
from frostline.data.pipeline import Batch
from frostline.engine.managed import ManagedEngine
from frostline.run.job import Job
from frostline.tensors.transfers import to_device

_COPIES_OF_TRAINED = 3  # These are the gradient and AdamW's two moments.
_USABLE_SHARE = 0.75  # The rest is for the cache, derived weights and values that are not kept.


def usable_memory(device: torch.device) -> float:
    """Return the bytes that a plan's estimate must stay within."""
    if device.type == "cpu":
        return _USABLE_SHARE * memory_limit()
    try:
        return _USABLE_SHARE * torch.accelerator.get_memory_info(device)[1]
    except RuntimeError:  # Apple's devices do not say, and use the host's memory.
        return _USABLE_SHARE * memory_limit()


def trained_parameters(engine: ManagedEngine) -> list[Tensor]:
    return [engine.model_index.parameters[name] for name in engine.executor.plan.training]


def training_memory(job: Job, engine: ManagedEngine, batch: Batch) -> int:
    """Return the bytes of the weights, the gradients, the optimizer's state and the activations
    that the backward pass of this batch needs. Those are counted and let go at once."""
    weights = [ref.tensor for ref in engine.model_index.refs.values()]
    seen, sizes = WeakIdKeyDictionary(), list[int]()

    def count(tensors: Iterable[Tensor]) -> None:
        for storage in (t.untyped_storage() for t in tensors if t.layout == torch.strided):
            if storage not in seen:
                seen[storage] = True
                sizes.append(storage.nbytes())

    count(weights)
    select = job.selection(to_device(batch.targets, engine.device))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: count([t]), lambda _: torch.empty(0)):
        engine.forward_only(batch.inputs.map(Tensor.clone), select)
    engine.abandon_update()
    return sum(sizes) + _COPIES_OF_TRAINED * sum(p.nbytes for p in trained_parameters(engine))
