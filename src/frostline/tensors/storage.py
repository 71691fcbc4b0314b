"""Look at how a tensor keeps its values, whatever its kind.

To support another kind of tensor, subclass `TensorStorage` and add it to `_KINDS`.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import local_shard, sparse_values, version_of
from frostline.tensors.shards import is_shard, own_part

PLAIN_TYPES = (Tensor, nn.Parameter)


class TensorStorage:
    """Reads and writes one kind of tensor. This base class serves plain, strided tensors."""

    has_parts = False
    """Whether the tensor's bytes can only be read through `parts`."""
    is_wrapper = False
    """Whether the parts are the tensor's own memory, so that writing to them changes it."""

    def handles(self, tensor: Tensor) -> bool:
        return True

    def parts(self, tensor: Tensor) -> dict[str, Tensor]:
        """Return the tensors that this one is made of. Ledgers and checkpoints store the keys."""
        return {}

    def leaves(self, tensor: Tensor) -> list[Tensor]:
        """Return the tensors whose memory this one uses."""
        return [tensor]

    def elements(self, tensor: Tensor) -> Tensor:
        """Return the values that this process stores."""
        return tensor

    def dense(self, tensor: Tensor) -> Tensor:
        """Return the tensor in the form that files hold and checksums cover."""
        return tensor

    def load(self, tensor: Tensor, dense: Tensor) -> None:
        """Give the tensor values that are in the form that `dense` returns."""
        tensor.copy_(dense)

    def restore(self, tensor: Tensor, clone: Tensor) -> None:
        """Write earlier values back, so that autograd does not take it for a change if possible."""
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        is_expanded = any(size > 1 and stride == 0 for size, stride in sizes)
        if not is_expanded:
            tensor.data.copy_(clone)

    def place(self, tensor: Tensor) -> object:
        """Return what changes when the tensor is given other memory, as by `tensor.data = other`.

        An address would not do: the next allocation often gets the one that was just freed.
        """
        try:
            storage = weakref.ref(tensor.untyped_storage())
            return storage, tensor.data_ptr(), tensor.shape, tensor.stride()
        except RuntimeError:  # Sparse and nested tensors have no storage or no strides.
            return None


class _Sparse(TensorStorage):
    def handles(self, tensor: Tensor) -> bool:
        return tensor.layout != torch.strided

    def elements(self, tensor: Tensor) -> Tensor:
        return sparse_values(tensor) if tensor.is_sparse else tensor.values()

    def dense(self, tensor: Tensor) -> Tensor:
        return tensor.to_dense()

    def load(self, tensor: Tensor, dense: Tensor) -> None:
        tensor.copy_(dense.to_sparse(layout=tensor.layout))

    def restore(self, tensor: Tensor, clone: Tensor) -> None:
        tensor.copy_(clone)


class _Quantised(TensorStorage):
    """Serves PyTorch's own quantised types, such as `qint8`. Their parts are copies."""

    has_parts = True

    def handles(self, tensor: Tensor) -> bool:
        return tensor.is_quantized

    def parts(self, tensor: Tensor) -> dict[str, Tensor]:
        if tensor.qscheme() == torch.per_tensor_affine:
            scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
            zero = torch.tensor(tensor.q_zero_point())
        else:
            scale, zero = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return {"codes": tensor.int_repr(), "scale": scale, "zero_point": zero}


class _Wrapper(TensorStorage):
    """Serves subclasses that keep their values in other tensors, as torchao's do."""

    has_parts = is_wrapper = True

    def handles(self, tensor: Tensor) -> bool:
        if hasattr(tensor, "__tensor_flatten__"):
            return True
        dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return dispatches and bool(self.parts(tensor))

    def parts(self, tensor: Any) -> dict[str, Tensor]:
        is_declared = hasattr(tensor, "__tensor_flatten__")
        names = tensor.__tensor_flatten__()[0] if is_declared else vars(tensor)
        return {name: part for name in names if isinstance(part := getattr(tensor, name), Tensor)}

    def leaves(self, tensor: Tensor) -> list[Tensor]:
        parts = self.parts(tensor).values()
        return [leaf for part in parts for leaf in storage_of(part).leaves(part)]

    def place(self, tensor: Tensor) -> object:
        return [storage_of(leaf).place(leaf) for leaf in self.leaves(tensor)]


class _Shard(_Wrapper):
    """Serves a `DTensor`. Its one part is this rank's shard, so reading it is no collective."""

    def handles(self, tensor: Tensor) -> bool:
        return is_shard(tensor)

    def elements(self, tensor: Tensor) -> Tensor:
        shard = local_shard(tensor)
        return storage_of(shard).elements(shard)

    def leaves(self, tensor: Tensor) -> list[Tensor]:
        shard = local_shard(tensor)
        return storage_of(shard).leaves(shard)

    def load(self, tensor: Tensor, dense: Tensor) -> None:
        local_shard(tensor).copy_(own_part(tensor, dense))


_PLAIN = TensorStorage()
_KINDS = (_Shard(), _Wrapper(), _Quantised(), _Sparse(), _PLAIN)


def storage_of(tensor: Tensor) -> TensorStorage:
    """Return the first kind that handles the tensor."""
    if type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_quantized:
        return _PLAIN  # The usual case skips the table.
    return next(kind for kind in _KINDS if kind.handles(tensor))


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether the tensor is plain and strided, and counts the writes to it."""
    is_plain = type(tensor) in PLAIN_TYPES and storage_of(tensor) is _PLAIN
    return is_plain and not (tensor.is_nested or tensor.is_inference()) and bool(address(tensor))


def address(tensor: Tensor) -> int:
    """Return the address of the memory that a tensor and its views share, or 0 if it has none."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse and wrapper tensors have no storage.
        return 0


def extent(tensor: Tensor) -> tuple[int, int]:
    """Return the addresses at which the tensor's values start and end."""
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def version_key(tensor: Tensor) -> tuple[int, int, object]:
    """Return what changes when a tensor is replaced, moved, or written to in a tracked way."""
    version = 0 if tensor.is_inference() else version_of(tensor)
    # No plain type is a wrapper.
    storage = _PLAIN if type(tensor) in PLAIN_TYPES else storage_of(tensor)
    if storage.is_wrapper:
        return id(tensor), version, [version_key(leaf) for leaf in storage.leaves(tensor)]
    return id(tensor), version, storage.place(tensor)
