"""The blobs of a workspace.

A graph holds its parameters by sharing their memory with the store, and so does an optimizer its
state. A new value of the same shape and type is therefore written into a shared blob, and no other
blob may be a view of one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from frostline.caffe2._errors import NetError
from frostline.errors import nearest
from frostline.tensors.storage import address


class LazyValue(NamedTuple):
    """Stands for a value that is computed when it is first read."""

    compute: Callable[[], Any]


class BlobStore:
    def __init__(self) -> None:
        self.blobs: dict[str, Any] = {}
        """A blob that is declared but has no value yet is None here."""
        self.root = "."
        """Logs and checkpoints go into this folder."""
        self._shared: dict[str, int] = {}
        self._addresses: set[int] = set()

    def clear(self) -> None:
        for table in (self.blobs, self._shared, self._addresses):
            table.clear()

    def get(self, name: str) -> Any:
        value = self.blobs.get(name)
        if value is None:
            hint = "" if name in self.blobs else f" Nearest names: {nearest(name, self.blobs)}."
            raise NetError(
                f"The workspace has no value for the blob {name!r}. Feed it, or first run the "
                f"net that writes it, such as model.param_init_net.{hint}"
            )
        if isinstance(value, LazyValue):
            value = self.blobs[name] = value.compute()
        return value

    def put(self, name: str, value: Any) -> None:
        value = value.detach() if isinstance(value, Tensor) else value
        if name in self._shared:
            held = self.blobs[name]
            if isinstance(value, Tensor) and (value.shape, value.dtype) == (held.shape, held.dtype):
                if not (value.device == held.device and value.is_set_to(held)):
                    held.copy_(value.clone() if address(value) == address(held) else value)
                return
            self._addresses.discard(self._shared.pop(name))
        is_view = isinstance(value, Tensor) and address(value) in self._addresses
        self.blobs[name] = value.clone() if is_view else value

    def share(self, name: str, device: Any = None) -> Tensor:
        """Return the blob's tensor, which stays the same while its shape, dtype and device do."""
        value = self.get(name)
        if not isinstance(value, Tensor):
            raise NetError(f"The blob {name!r} is used as a parameter. Give it numbers.")
        if name not in self._shared or device not in (None, value.device):
            self._addresses.discard(self._shared.get(name, 0))
            value = self.blobs[name] = value.new_empty(value.shape, device=device).copy_(value)
            self._shared[name] = address(value)
            self._addresses.add(address(value))
        return value

    def is_shared(self, name: str) -> bool:
        return name in self._shared


STORE = BlobStore()
"""This is the one workspace of the process."""
