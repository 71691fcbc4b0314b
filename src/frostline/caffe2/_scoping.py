"""The state that scopes keep, and the PyTorch devices that device scopes stand for."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from frostline.caffe2.proto import caffe2_pb2
from frostline.errors import warn

T = TypeVar("T")

OPTIMIZERS_BY_TAG: ContextVar[Mapping[str, Any] | None] = ContextVar("optimizers", default=None)
_muted: ContextVar[bool] = ContextVar("muted", default=False)


@contextmanager
def set_temporarily(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_gpu(option: Any) -> bool:
    return option is not None and option.device_type == caffe2_pb2.CUDA


def device_of(option: Any) -> torch.device:
    if is_gpu(option) and torch.cuda.is_available():
        return torch.device("cuda", option.device_id)
    return torch.device("cpu")


def warn_if_no_cuda(option: Any) -> None:
    if is_gpu(option) and not torch.cuda.is_available() and not _muted.get():
        warn("This machine has no CUDA device, so operators in a CUDA scope run on the CPU.")


def no_device_warning() -> AbstractContextManager[None]:
    """Do not warn again about a device scope that the script has already entered."""
    return set_temporarily(_muted, True)
