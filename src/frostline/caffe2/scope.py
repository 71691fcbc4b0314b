"""The name scope and the device scope in which operators are recorded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from frostline.caffe2._scoping import set_temporarily, warn_if_no_cuda

_prefix: ContextVar[str] = ContextVar("prefix", default="")
_device: ContextVar[Any] = ContextVar("device", default=None)


def CurrentNameScope() -> str:
    return _prefix.get()


def CurrentDeviceScope() -> Any:
    """Return the current `DeviceOption`, or None outside all device scopes."""
    return _device.get()


@contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Inside the block, a blob that is given as a plain string is named `prefix/string`."""
    with set_temporarily(
        _prefix, ("" if reset else _prefix.get()) + (f"{prefix}/" if prefix else "")
    ):
        yield


def DeviceScope(scope: Any) -> AbstractContextManager[None]:
    """Inside the block, operators run on this `DeviceOption`'s device, or else on the CPU."""
    warn_if_no_cuda(scope)
    return set_temporarily(_device, scope)
