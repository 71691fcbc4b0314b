"""Set, for a while, how an accelerator's kernels compute. On a CPU nothing is changed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic


def uses_tf32(device: torch.device) -> bool:
    """Return whether products in float32 may now keep only 10 bits of their factors."""
    return bool(_set_to_tf32(device))


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Compute in full float32. TF32's rounding exceeds the tolerance of frostline's comparisons."""
    with ExitStack() as undo:
        for backend in _set_to_tf32(device):
            _set(undo, backend, "fp32_precision", "ieee")
        yield


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Ask for kernels that repeat their results, and for a warning where PyTorch has none. A user
    who has set `cudnn.benchmark` has chosen speed instead."""
    with ExitStack() as undo:
        if device.type != "cpu" and not torch.backends.cudnn.benchmark:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            _set(undo, torch.backends.cudnn, "deterministic", True)
            if not torch.are_deterministic_algorithms_enabled():
                _set(undo, torch.utils.deterministic, "fill_uninitialized_memory", False)
                undo.callback(torch.set_deterministic_debug_mode, "default")
                torch.set_deterministic_debug_mode("warn")
        yield


def _set_to_tf32(device: torch.device) -> list[Any]:
    if device.type == "cpu":
        return []
    backends: Any = torch.backends
    each = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    return [backend for backend in each if backend.fp32_precision == "tf32"]


def _set(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
