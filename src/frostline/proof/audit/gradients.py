"""Tell a gradient that the loop has zeroed from one that was zero by itself.

Dead units, unused rows of an embedding and a new LoRA matrix all get exact zeros, and nobody means
them to be frozen. So the gradient that the optimizer gets is compared with the one that autograd
gave, of which one flag an element is kept until the update.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import (
    backward_hooks,
    drop_backward_hooks,
    graph_task_id,
    has_post_accumulate_hooks,
    is_legacy_batched,
    queue_after_backward,
)
from frostline.tensors.shards import is_shard
from frostline.tensors.storage import storage_of, version_key


def _dense(gradient: Tensor | None) -> bool:
    return type(gradient) is Tensor and gradient.layout == torch.strided


def _significant(gradient: Tensor) -> Tensor:
    """Mark the elements that are too large for clipping or unscaling to round them to zero."""
    return gradient.detach().abs().gt_(max(torch.finfo(gradient.dtype).tiny, 1e-20)).bool()


def is_zero(gradient: Tensor) -> bool:
    return not storage_of(gradient).elements(gradient).detach().any()


class _GradientHook:
    def __init__(self, tensor: Tensor, callback: Any) -> None:
        self.tensor, self.last_pass = tensor, 0
        self.given: Tensor | None = None
        self.before: object = None
        """The version key of `.grad` as a pass arrives. `autograd.grad` leaves that as it is."""
        self._had_table = backward_hooks(tensor) is not None
        self._handle = tensor.register_hook(partial(callback, self))
        table: Any = backward_hooks(tensor)
        for key in list(table)[:-1]:  # Ours goes first, to see what the others are given.
            table[key] = table.pop(key)

    @property
    def has_other_hooks(self) -> bool:
        tensor = self.tensor
        return len(backward_hooks(tensor) or ()) > 1 or has_post_accumulate_hooks(tensor)

    def remove(self) -> None:
        self._handle.remove()
        if not self._had_table and not backward_hooks(self.tensor):
            drop_backward_hooks(self.tensor)


class GradientWatcher:
    def __init__(self) -> None:
        self.passes = 0
        """The count of backward passes that reached the model."""
        self._hooks: dict[int, _GradientHook] = {}
        self._reached: dict[int, list[_GradientHook]] = {}

    def watch(self, tensor: Tensor) -> None:
        if id(tensor) not in self._hooks and tensor.requires_grad and not tensor.is_inference():
            self._hooks[id(tensor)] = _GradientHook(tensor, self._on_gradient)

    def reached(self, tensor: Tensor, after: int) -> bool:
        """Return whether a pass later than `after` reached it. One not watched may have been."""
        if is_shard(tensor) and tensor.grad is not None:  # FSDP sets that, and calls no hook.
            return True
        return id(tensor) not in self._hooks or self._hooks[id(tensor)].last_pass > after

    def zeroed(self, tensor: Tensor) -> Tensor | None:
        """Mark the elements whose gradient was zeroed after autograd gave it, if there are any."""
        hook, gradient = self._hooks.get(id(tensor)), tensor.grad
        if hook is None or hook.given is None or gradient is None or not _dense(gradient):
            return None
        given, hook.given = hook.given, None
        if given.shape != gradient.shape or given.device != gradient.device:
            return None
        zeroed = given.logical_and_(gradient.bool().logical_not_())
        return zeroed if zeroed.count_nonzero() else None

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _on_gradient(self, hook: _GradientHook, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        task = graph_task_id()
        if task not in self._reached:
            self._reached[task] = []
            self.passes += 1
            # Queued from the queue, it runs after DistributedDataParallel has taken its mean.
            queue_after_backward(partial(queue_after_backward, partial(self._end_pass, task)))
        self._reached[task].append(hook)
        hook.last_pass = self.passes
        is_plain = _dense(gradient) and not is_legacy_batched(gradient)
        hook.given = _significant(gradient) if hook.has_other_hooks and is_plain else None
        earlier = hook.tensor.grad
        hook.before = None if earlier is None else version_key(earlier)
        if hook.given is not None and earlier is not None and _dense(earlier):
            hook.given &= earlier == 0  # Elsewhere, clamped gradients may add up to zero.

    def _end_pass(self, task: int) -> None:
        for hook in self._reached.pop(task):
            gradient = hook.tensor.grad
            if gradient is not None and _dense(gradient) and version_key(gradient) != hook.before:
                significant = _significant(gradient)
                hook.given = (
                    significant if hook.given is None else significant.logical_or_(hook.given)
                )
