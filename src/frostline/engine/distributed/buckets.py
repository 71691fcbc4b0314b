"""Sum gradients over the ranks, in flat buckets that leave as soon as they are full.

Buckets hold copies. So a gradient that changes after it has left is noticed, and can go again.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from frostline.engine.distributed.communicator import Communicator
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.storage import version_key

_BUCKET_BYTES = 8 * 2**20


class GradientBuckets:
    """Sums the gradients of `tensors`, which every rank gives in the same order. A rank that has no
    gradient for one adds zeros."""

    def __init__(self, communicator: Communicator, tensors: Mapping[str, Tensor]) -> None:
        self._communicator, self._tensors = communicator, tensors
        self._waiting = _buckets(tensors)
        self._sums: dict[str, Tensor] = {}
        self._sent = ChangeTracker[str](lambda p: p.grad is not None and version_key(p.grad))
        self._waits: list[Callable[[], None]] = []
        self._awaited: set[str] = set()

    @contextmanager
    def during_backward(self, awaited: Container[str]) -> Iterator[None]:
        """Send while the pass computes these gradients, and after it all that is left."""
        self._awaited = {name for name in self._tensors if name in awaited}
        with ExitStack() as hooks:
            hooks.callback(self.send_all)
            for name in self._awaited:
                register = self._tensors[name].register_post_accumulate_grad_hook
                hooks.enter_context(register(partial(self._on_gradient, name)))
            self._send_ready()
            yield

    def send_all(self) -> None:
        self._awaited.clear()
        self._send_ready()

    def stale(self) -> Iterable[str]:
        """Return the names whose gradient is no longer the one that was sent, or was sparse."""
        return self._sent.changed(self._tensors.items())

    def results(self) -> dict[str, Tensor]:
        while self._waits:
            self._waits.pop(0)()
        return self._sums

    def _on_gradient(self, name: str, tensor: Tensor) -> None:
        self._awaited.discard(name)
        self._send_ready()

    def _send_ready(self) -> None:
        while self._waiting and self._awaited.isdisjoint(self._waiting[0]):
            self._send(self._waiting.pop(0))

    @torch.no_grad()
    def _send(self, names: Sequence[str]) -> None:
        tensors = [self._tensors[name] for name in names]
        starts = [0, *accumulate(tensor.numel() for tensor in tensors)]
        flat = tensors[0].new_empty(starts[-1])
        for name, tensor, start in zip(names, tensors, starts, strict=False):
            place = self._sums[name] = _with_layout_of(tensor, flat[start : start + tensor.numel()])
            if (gradient := tensor.grad) is None:
                place.zero_()
            else:
                place.copy_(gradient.to_dense())
            if gradient is None or not gradient.is_sparse:
                self._sent.record([(name, tensor)])
        self._waits.append(self._communicator.all_reduce(flat))


def sparse_sum(communicator: Communicator, tensor: Tensor) -> Tensor:
    """Sum a sparse gradient over the ranks. Only the rows that some rank has are sent."""
    ours = None if tensor.grad is None else tensor.grad.to_sparse(1).coalesce()
    used = torch.zeros(len(tensor), dtype=torch.int32, device=tensor.device)
    if ours is not None:
        used[ours.indices()[0]] = 1
    communicator.all_reduce(used)()
    rows = used.nonzero()[:, 0]
    values = tensor.new_zeros(len(rows), *tensor.shape[1:])
    if ours is not None:
        values[torch.searchsorted(rows, ours.indices()[0])] = ours.values()
    communicator.all_reduce(values)()
    return torch.sparse_coo_tensor(
        rows[None], values, tensor.shape, is_coalesced=True, check_invariants=False
    )


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether the tensor's sum is laid out channels-last. All ranks must agree on that."""
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _with_layout_of(tensor: Tensor, flat: Tensor) -> Tensor:
    if is_channels_last(tensor):
        return flat.as_strided(tensor.shape, tensor.stride())
    return flat.view(tensor.shape)


def _buckets(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Group the names into buckets, last layers first, since their gradients come first."""
    buckets: list[list[str]] = []
    filling: dict[object, tuple[list[str], int]] = {}
    for name, tensor in reversed(list(tensors.items())):
        kind = tensor.dtype, tensor.device
        if kind not in filling or filling[kind][1] >= _BUCKET_BYTES:
            filling[kind] = [], 0
            buckets.append(filling[kind][0])
        names, size = filling[kind]
        names.append(name)
        filling[kind] = names, size + tensor.nbytes
    return buckets
