"""Notice that tensors have changed."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

from frostline.tensors.raw_bytes import checksum

Key = TypeVar("Key")
Pairs = Iterable[tuple[Key, Tensor]]


def content_key(tensor: Tensor) -> tuple[tuple[int, ...], str, str]:
    """Return the tensor's shape, type and checksum, in a form that JSON can hold."""
    return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), checksum(tensor)


class ChangeTracker(Generic[Key]):
    """Remembers a signature of each tensor, and tells which tensors no longer match theirs.

    Tensors are given as pairs of a key and a tensor, as `named_parameters()`, `dict.items()` and
    `enumerate` yield them. No reference to a tensor is kept. The `signature` decides what counts
    as a change:

    - `version_key` reads no values. It sees a tensor that was replaced, moved or written to in a
      way that PyTorch tracks, and misses writes through `.data` or NumPy.
    - `checksum` reads all the bytes, so it misses no write. `content_key` adds shape and type.
    - `digest` is slower than a checksum, and is fit for a proof.
    """

    def __init__(self, signature: Callable[[Tensor], Any], tensors: Pairs[Key] = ()) -> None:
        self._signature = signature
        self.signatures: dict[Key, Any] = {key: signature(tensor) for key, tensor in tensors}

    def __contains__(self, key: Key) -> bool:
        return key in self.signatures

    def record(self, tensors: Pairs[Key]) -> None:
        """Take these tensors as they are now. What is recorded of others stays."""
        for key, tensor in tensors:
            self.signatures[key] = self._signature(tensor)

    def changed(self, tensors: Pairs[Key]) -> dict[Key, Any]:
        """Return the new signatures of those that differ from their record, or have none."""
        signature, recorded = self._signature, self.signatures.get
        return {key: now for key, tensor in tensors if (now := signature(tensor)) != recorded(key)}

    def update(self, tensors: Pairs[Key]) -> dict[Key, Any]:
        """Return what `changed` does, and record it. Each tensor is read once."""
        changed = self.changed(tensors)
        self.signatures.update(changed)
        return changed

    def forget(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.signatures.pop(key, None)
