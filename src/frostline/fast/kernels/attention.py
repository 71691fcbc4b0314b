"""Compute attention over few keys as two products, where that beats PyTorch's fused kernel.

On a CPU that kernel makes many small calls of BLAS. They are slow in bfloat16 without AMX, and in
float32 where MKL is slow.
"""

import torch
from torch import Tensor

from frostline._torch_compat import safe_softmax
from frostline.fast.autocast import product_type
from frostline.fast.kernels.checks import has_amx, has_onednn_in
from frostline.fast.kernels.matmul import Matmul, has_slow_blas

_LEAST_PAIRS_IN_FLOAT32, _MOST_KEYS = 48 * 48, 512
_MOST_KEPT_BYTES = 1024  # The backward pass keeps so much for each query of each head.
_MOST_KEYS_FOR_EQUAL_BITS = 192
_MOST_SCORES = 2**21


def products_pay(q: Tensor, k: Tensor, v: Tensor, ignores_padding: bool) -> bool:
    """With `ignores_padding`, short sequences always take products, whose bits it leaves alone."""
    dtype, keys = product_type(q.dtype, q.device), k.shape[2]
    if not has_onednn_in(dtype, q.device) or keys > _MOST_KEYS:
        return False
    has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    if has_gradient and keys * dtype.itemsize > _MOST_KEPT_BYTES:
        return False
    if ignores_padding and keys <= _MOST_KEYS_FOR_EQUAL_BITS:
        return True
    if dtype == torch.bfloat16:
        return not has_amx()
    return q.shape[2] * keys >= _LEAST_PAIRS_IN_FLOAT32 and has_slow_blas()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    may_hide_all: bool,
    ignores_padding: bool,
) -> Tensor:
    """Return attention with a `mask` to add. Keys and values may have fewer heads than queries."""
    (samples, heads, queries, _), dtype = q.shape, product_type(q.dtype, q.device)
    count = max(1, _MOST_SCORES // (heads * queries * k.shape[2]))
    if count < samples and q.is_cpu:
        masks = [mask] * samples if mask is None or len(mask) == 1 else mask.split(count)
        parts = zip(q.split(count), k.split(count), v.split(count), masks, strict=False)
        return torch.cat([attend(*part, scale, may_hide_all, ignores_padding) for part in parts])
    ignores_shape = ignores_padding and k.shape[2] <= _MOST_KEYS_FOR_EQUAL_BITS

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return Matmul.apply(a, b, ignores_shape) if dtype == torch.float32 and a.is_cpu else a @ b

    groups = samples, k.shape[1], -1
    q, k, v = (tensor.to(dtype).contiguous() for tensor in (q * scale, k, v))
    scores = multiply(q.view(*groups, q.shape[3]), k.mT).view(samples, heads, queries, -1)
    scores = scores if mask is None else scores + mask
    weights = (safe_softmax if may_hide_all else torch.softmax)(scores, -1).to(dtype)
    return multiply(weights.view(*groups, k.shape[2]), v).view(samples, heads, queries, -1)
