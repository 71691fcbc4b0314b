"""Send float32 matrix products through oneDNN where PyTorch's own are slow.

PyTorch calls MKL, which does not use AVX-512 on AMD's processors and reaches under half of oneDNN's
speed there. The only way to oneDNN's batched product is the setting that allows it to round to
bfloat16. oneDNN does that only with AMX, so on these processors it still computes in float32.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import without_interception
from frostline.fast.kernels.checks import has_amx, has_bfloat16, is_amd, is_onednn_on

_lock = threading.RLock()  # The setting belongs to the whole process.


def has_slow_blas() -> bool:
    return is_onednn_on() and is_amd() and has_bfloat16() and not has_amx() and _stays_exact()


def onednn_products() -> AbstractContextManager[None]:
    """Surround a kernel of ours. Its products go through oneDNN if that is faster."""
    return _allowing_bfloat16() if has_slow_blas() else nullcontext()


class Matmul(torch.autograd.Function):
    """Computes `a @ b` and its gradients with `onednn_products`, for equal batch dimensions.

    MKL sums in an order that depends on the shapes. With `ignores_shape` it therefore computes the
    result in float64, which rounds to the same float32 in any order.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, ignores_shape: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        if ignores_shape and not has_slow_blas():
            return (a.double() @ b.double()).float()
        with onednn_products():
            return a @ b

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (wants_a, wants_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        with onednn_products():
            return grad @ b.mT if wants_a else None, a.mT @ grad if wants_b else None, None


@contextmanager
def _allowing_bfloat16() -> Iterator[None]:
    backends: Any = torch.backends
    setting = backends.mkldnn.matmul
    with _lock:
        before, setting.fp32_precision = setting.fp32_precision, "bf16"
        try:
            yield
        finally:
            # Reading gives the inherited value, and writing that back would pin it.
            setting.fp32_precision = "none"
            if setting.fp32_precision != before:
                setting.fp32_precision = before


@cache
def _stays_exact() -> bool:
    """Return whether a product keeps the last bit of its factors under that setting."""
    with without_interception(), torch.autocast("cpu", enabled=False), _allowing_bfloat16():
        identity = torch.eye(128, dtype=torch.float32, device="cpu").repeat(2, 1, 1)
        values = torch.full_like(identity, 1 + 2**-23)
        return torch.equal(values @ identity, values)
