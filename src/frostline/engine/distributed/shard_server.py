"""Make every collective on shards a request, which the other ranks serve from wherever they wait.

FSDP alone needs all ranks to run the same blocks in the same order, and hangs otherwise. Here a
rank first says what it needs. Ranks that need the same go ahead together, as they nearly always
do. Otherwise the earliest request goes first, and the others add their shards, or zeros for a
gradient. So ranks may have any number of batches and skip any blocks, and rank 0 can hash or write
a tensor by itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import is_recomputing, local_shard
from frostline.codecs.memory import release_freed_memory
from frostline.engine.distributed.communicator import Communicator
from frostline.engine.distributed.fsdp_units import FsdpUnits
from frostline.tensors import shards
from frostline.tensors.digests import digest
from frostline.tensors.shards import Key

_BEFORE_ALL_PASSES = [-1]
_BYTES_OF_LARGE_BLOCK = 2**25
_BYTES_OF_SMALL_TENSOR = 2**16


class ShardServer:
    """Serves one model. FSDP holds it, so it lasts as long as the model does."""

    def __init__(self, communicator: Communicator, units: FsdpUnits) -> None:
        self.communicator, self.units = communicator, units
        self._number = communicator.add_server(self)
        self.find: Callable[[Key], Tensor] | None = None
        """This returns a sharded tensor that is no parameter, such as an optimizer's state."""
        self.received: dict[Tensor, Tensor] = {}
        """For each parameter, this rank's rows of the gradients that only other ranks had."""
        self._digests: dict[str, tuple[list[str], str]] = {}
        for number, group in enumerate(units.groups):
            group.take_over(_AllGather(self, number), _ReduceScatter(self, number))
            for place, tensor in enumerate(group.parameters):
                shards.serve(tensor, self, ["parameter", number, place])

    def whole(self, key: Key) -> Tensor:
        self._request(_BEFORE_ALL_PASSES, "whole", key)
        return self._whole(key)

    def digest(self, key: Key) -> str:
        """Return the SHA-256 of the whole tensor. A large one is gathered only if a shard has
        changed; a small one is gathered sooner than that is found out."""
        if self._tensor(key).nbytes < _BYTES_OF_SMALL_TENSOR:
            return digest(self.whole(key))
        self._request(_BEFORE_ALL_PASSES, "digests", key)
        parts, known = self._shard_digests(key), self._digests.get(repr(key))
        if known is None or known[0] != parts:
            known = self._digests[repr(key)] = parts, digest(self.whole(key))
        return known[1]

    def largest(self, key: Key) -> float:
        self._request(_BEFORE_ALL_PASSES, "largest", key)
        return self._largest(key)

    def request_in_pass(self, kind: str, group: int, *details: Any) -> None:
        """A rank that is behind goes first, so that the others meet it again."""
        place = [0, group]
        if is_recomputing():  # FSDP gathers a block before it reduces the one after it.
            place = [1, -group + (kind == "reduce"), int(kind == "reduce")]
            place[1] += len(self.units.groups) * (kind == "reduce" and not group)
        self._request([self.units.passes, *place], kind, group, *details)

    @torch.no_grad()
    def serve(self, kind: str, *details: Any) -> None:
        work: dict[str, Callable[..., object]] = {
            "gather": self._gather_for_others,
            "reduce": self._reduce_for_others,
            "whole": self._whole,
            "digests": self._shard_digests,
            "largest": self._largest,
        }
        self._wait_for_device()
        with torch.inference_mode(False):
            work[kind](*details)
        self._wait_for_device()

    def _request(self, order: list[int], kind: str, *details: Any) -> None:
        self.communicator.request(order, self._number, kind, *details)

    def _wait_for_device(self) -> None:
        """A request may be served on any of FSDP's streams."""
        if not self.units.groups[0].padded_shards[0].is_cpu:
            torch.accelerator.synchronize()

    def _tensor(self, key: Key) -> Tensor:
        if key[0] == "parameter":
            return self.units.groups[key[1]].parameters[key[2]]
        assert self.find is not None
        return self.find(key)

    def _whole(self, key: Key) -> Tensor:
        tensor, size = self._tensor(key), self.communicator.world_size
        part, rows = local_shard(tensor).detach(), -(-len(tensor) // size)
        result = part.new_empty(size, rows, *tensor.shape[1:])
        ours = result[self.communicator.rank]
        ours[: len(part)] = part
        self.communicator.all_gather(result, ours)
        return result.flatten(0, 1)[: len(tensor)]

    def _shard_digests(self, key: Key) -> list[str]:
        return self.communicator.gather_served(digest(local_shard(self._tensor(key))))

    def _largest(self, key: Key) -> float:
        part = local_shard(self._tensor(key)).detach()
        ours = float(torch.stack(part.aminmax()).abs().max()) if part.numel() else 0.0
        return float(torch.tensor(self.communicator.gather_served(ours), dtype=torch.float64).max())

    def _gather_for_others(self, group: int) -> None:
        inputs = self.units.groups[group].all_gather_inputs()
        ours = torch.cat([part.view(torch.uint8) for part in inputs])
        self.communicator.all_gather(ours.new_empty(self.communicator.world_size * len(ours)), ours)

    def _reduce_for_others(self, number: int, members: Sequence[int], dtype: str) -> None:
        group = self.units.groups[number]
        padded, parameters = group.padded_shards, group.parameters
        sizes = [len(padded[place]) for place in members]
        ours = padded[0].new_empty(sum(sizes), dtype=getattr(torch, dtype))
        zeros = ours.new_zeros(self.communicator.world_size * len(ours))
        self.communicator.reduce_scatter(ours, zeros)
        for place, flat in zip(members, ours.split(sizes), strict=True):
            like = local_shard(tensor := parameters[place])
            part = flat[: like.numel()].view(like.shape).to(like.dtype)
            self.received[tensor] = (
                self.received[tensor] + part if tensor in self.received else part
            )


class _Collective:
    """Has the interface of FSDP's `AllGather` and `ReduceScatter`."""

    def __init__(self, server: ShardServer, group: int) -> None:
        self._server, self._group = server, group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if output_tensor.is_cpu and output_tensor.nbytes >= _BYTES_OF_LARGE_BLOCK:
            release_freed_memory()
        self._server.request_in_pass("gather", self._group)
        self._server.communicator.all_gather(output_tensor, input_tensor)


class _ReduceScatter(_Collective):
    members: Sequence[int] = ()

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, op: Any, **_: Any) -> None:
        dtype = str(input_tensor.dtype).removeprefix("torch.")
        self._server.request_in_pass("reduce", self._group, self.members, dtype)
        self._server.communicator.reduce_scatter(output_tensor, input_tensor, op)
