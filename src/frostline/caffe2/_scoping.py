"""What the scopes share, and the devices that they stand for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from frostline.caffe2.proto import caffe2_pb2
from frostline.errors import warn

T = TypeVar("T")

_announced: ContextVar[bool] = ContextVar("announced", default=False)


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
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


def warn_if_absent(option: Any) -> None:
    if is_gpu(option) and not torch.cuda.is_available() and not _announced.get():
        warn("This machine has no CUDA device, so operators in a CUDA scope run on the CPU.")


@contextmanager
def revisiting() -> Iterator[None]:
    """Around a return to device scopes that the script has already entered."""
    with holding(_announced, True):
        yield
