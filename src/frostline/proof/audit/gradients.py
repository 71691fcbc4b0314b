"""Tell a gradient that the loop has zeroed from one that was zero by itself.

Dead units, unused rows of an embedding and a new LoRA matrix all get exact zeros, and nobody means
them to be frozen. So the gradient that the optimizer gets is held against the one that autograd
gave, of which one flag an element is kept until the update.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from frostline.plan.inventory import trace_of


def _dense(gradient: Tensor | None) -> bool:
    return type(gradient) is Tensor and gradient.layout == torch.strided


def _signal(gradient: Tensor) -> Tensor:
    """The elements that are too large for clipping or unscaling to round them to zero."""
    return gradient.detach().abs().gt_(max(torch.finfo(gradient.dtype).tiny, 1e-20)).bool()


def is_zero(gradient: Tensor) -> bool:
    gradient = getattr(gradient, "_local_tensor", gradient).detach()
    return not (gradient._values() if gradient.is_sparse else gradient).any()


class _Tap:
    def __init__(self, tensor: Tensor, hook: Any) -> None:
        self.tensor, self.last_pass = tensor, 0
        self.given: Tensor | None = None
        self.before: object = None
        """The trace of `.grad` as a pass arrives. `autograd.grad` leaves that as it is."""
        self._had_table = tensor._backward_hooks is not None
        self._handle = tensor.register_hook(partial(hook, self))
        table: Any = tensor._backward_hooks
        for key in list(table)[:-1]:  # Ours goes first, to see what the others are given.
            table[key] = table.pop(key)

    @property
    def has_company(self) -> bool:
        tensor = self.tensor
        return len(tensor._backward_hooks or ()) > 1 or bool(tensor._post_accumulate_grad_hooks)

    def remove(self) -> None:
        self._handle.remove()
        if not self._had_table and not self.tensor._backward_hooks:
            self.tensor._backward_hooks = None


class Gradients:
    def __init__(self) -> None:
        self.passes = 0
        """The count of backward passes that reached the model."""
        self._taps: dict[int, _Tap] = {}
        self._reached: dict[int, list[_Tap]] = {}

    def watch(self, tensor: Tensor) -> None:
        if id(tensor) not in self._taps and tensor.requires_grad and not tensor.is_inference():
            self._taps[id(tensor)] = _Tap(tensor, self._arrive)

    def reached(self, tensor: Tensor, after: int) -> bool:
        """By a pass later than this one. What was not watched may have been."""
        return id(tensor) not in self._taps or self._taps[id(tensor)].last_pass > after

    def zeroed(self, tensor: Tensor) -> Tensor | None:
        """The elements whose gradient has been zeroed since autograd gave it, if there are any."""
        tap, gradient = self._taps.get(id(tensor)), tensor.grad
        if tap is None or tap.given is None or gradient is None or not _dense(gradient):
            return None
        given, tap.given = tap.given, None
        if given.shape != gradient.shape or given.device != gradient.device:
            return None
        zeroed = given.logical_and_(gradient.bool().logical_not_())
        return zeroed if zeroed.count_nonzero() else None

    def remove(self) -> None:
        while self._taps:
            self._taps.popitem()[1].remove()

    def _arrive(self, tap: _Tap, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        task = torch._C._current_graph_task_id()
        if task not in self._reached:
            self._reached[task] = []
            self.passes += 1
            # Queued from the queue, it runs after DistributedDataParallel has taken its mean.
            queue = Variable._execution_engine.queue_callback
            queue(partial(queue, partial(self._end_pass, task)))
        self._reached[task].append(tap)
        tap.last_pass = self.passes
        is_plain = _dense(gradient) and not torch._C._functorch.is_legacy_batchedtensor(gradient)
        tap.given = _signal(gradient) if tap.has_company and is_plain else None
        earlier = tap.tensor.grad
        tap.before = None if earlier is None else trace_of(earlier)
        if tap.given is not None and earlier is not None and _dense(earlier):
            tap.given &= earlier == 0  # Elsewhere, clamped gradients may add up to zero.

    def _end_pass(self, task: int) -> None:
        for tap in self._reached.pop(task):
            gradient = tap.tensor.grad
            if gradient is not None and _dense(gradient) and trace_of(gradient) != tap.before:
                signal = _signal(gradient)
                tap.given = signal if tap.given is None else signal.logical_or_(tap.given)
