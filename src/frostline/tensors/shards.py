"""Reach the whole of a tensor whose rows are shared out among the ranks.

A `DTensor` that an engine trains has a server, and then one rank alone may ask for its values.
For any other, all ranks must make the same calls.
"""

import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from frostline._torch_compat import local_shard

Key = list[Any]
"""This is plain data that names a tensor alike on all ranks."""


class Server(Protocol):
    def whole(self, key: Key) -> Tensor: ...

    def digest(self, key: Key) -> str: ...

    def largest(self, key: Key) -> float: ...


class Served(NamedTuple):
    server: Server
    key: Key


# The memory identifies a shard, since `state_dict` and `detach` make new objects.
_SERVED = WeakIdKeyDictionary()


def is_shard(tensor: Tensor) -> bool:
    return local_shard(tensor) is not tensor


def serve(tensor: Tensor, server: Server, key: Key) -> None:
    _SERVED[local_shard(tensor).untyped_storage()] = weakref.ref(server), key


def served(tensor: Tensor) -> Served | None:
    found = _SERVED.get(local_shard(tensor).untyped_storage()) if is_shard(tensor) else None
    return Served(server, found[1]) if found and (server := found[0]()) else None


def whole(tensor: Any) -> Tensor:
    """Return all rows of a sharded tensor, and any other tensor as it is."""
    if found := served(tensor):
        return found.server.whole(found.key)
    return tensor.detach().full_tensor() if is_shard(tensor) else tensor


def own_rows(tensor: Any) -> range:
    """Return the numbers of the rows that this rank has of a sharded tensor."""
    mesh = tensor.device_mesh
    start = min(len(tensor), -(-len(tensor) // mesh.size()) * mesh.get_local_rank())
    return range(start, start + len(local_shard(tensor)))


def own_part(tensor: Tensor, values: Tensor) -> Tensor:
    """Return this rank's part of values that have the tensor's shape, and others as they are."""
    if not is_shard(tensor) or values.shape != tensor.shape:
        return values
    rows = own_rows(tensor)
    return values[rows.start : rows.stop]


def sharded_like(tensor: Any, part: Any, key: Key | None) -> Any:
    """Return this rank's `part` as a tensor that is sharded like another, and is served under the
    `key`. A count, or what belongs to a tensor that is not sharded, stays as it is."""
    if not (is_shard(tensor) and isinstance(part, Tensor) and part.ndim):
        return part
    layout = {"shape": tensor.shape, "stride": tensor.stride(), "run_check": False}
    with torch.no_grad():
        result = type(tensor).from_local(part, tensor.device_mesh, tensor.placements, **layout)
    if key and (found := served(tensor)):
        serve(result, found.server, key)
    return result
