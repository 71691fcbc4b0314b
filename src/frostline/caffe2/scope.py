"""The name scope and the device scope in which operators are recorded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from frostline.caffe2._scoping import holding, warn_if_absent

_prefix: ContextVar[str] = ContextVar("prefix", default="")
_device: ContextVar[Any] = ContextVar("device", default=None)


def CurrentNameScope() -> str:
    return _prefix.get()


def CurrentDeviceScope() -> Any:
    """A `DeviceOption`, or None outside all device scopes."""
    return _device.get()


@contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Inside, a blob given as a plain string is named `prefix/string`."""
    with holding(_prefix, ("" if reset else _prefix.get()) + (f"{prefix}/" if prefix else "")):
        yield


def DeviceScope(scope: Any) -> AbstractContextManager[None]:
    """Inside, operators run on this `DeviceOption`'s device, or on the CPU if there is none."""
    warn_if_absent(scope)
    return holding(_device, scope)
