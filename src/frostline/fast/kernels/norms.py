"""Compute batch norm accurately on large channels-last batches.

PyTorch's kernel for that layout adds a channel's values one after another in float32, which on
images with flat areas is wrong by up to 1e-2. Here it sums each column of the images by itself.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.fast.channels_last_tensor import ChannelsLastTensor
from frostline.fast.kernels.checks import has_channels_last

_HARMLESS_TERMS = 2**14  # A sum of so many terms is wrong by about 1e-4 at worst.
_MOST_TERMS = 2**12


def is_long_sum(x: Tensor) -> bool:
    """Return whether PyTorch would take that kernel for these images, and be inaccurate."""
    return (
        type(x) in (Tensor, ChannelsLastTensor)
        and (x.ndim, x.dtype, x.layout, x.is_cpu) == (4, torch.float32, torch.strided, True)
        and x.numel() > _HARMLESS_TERMS * x.shape[1]
        and has_channels_last(x)
    )


def batch_norm(x: Tensor, running_mean: Any, running_var: Any, **given: Any) -> Tensor:
    """Do what `F.batch_norm` does, given the keywords that it passes to a function mode."""
    vectors = [
        t for t in (running_mean, running_var, given["weight"], given["bias"]) if t is not None
    ]
    is_usual = all(t.shape == x.shape[1:2] and t.dtype == x.dtype for t in vectors)
    has_statistics = given["training"] or (running_mean is not None and running_var is not None)
    if (
        x.ndim != 4
        or x.numel() <= _HARMLESS_TERMS * x.shape[1]
        or not (is_usual and has_statistics)
    ):
        return F.batch_norm(x, running_mean, running_var, **given)
    mean, variance, count = running_mean, running_var, x.numel() // x.shape[1]
    if given["training"]:
        columns = torch.batch_norm_update_stats(_as_matrix(x.detach()), None, None, 0)
        means, variances = (part.view(-1, x.shape[1]) for part in columns)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        for kept, now in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if kept is not None:
                kept.data.lerp_(now, given["momentum"])
    rest = mean.clone(), variance.clone(), given["eps"], given["training"]
    return _Normalise.apply(x, given["weight"], given["bias"], *rest)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        mean, variance, eps, _ = ctx.rest = rest
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias), (mean, variance, eps, by_batch) = ctx.saved_tensors, ctx.rest
        wanted, unused = ctx.needs_input_grad[:3], (None,) * len(ctx.rest)
        if torch.is_grad_enabled():  # A gradient of this gradient is to follow.
            y = F.batch_norm(
                x.contiguous(), mean.clone(), variance.clone(), weight, bias, by_batch, 0, eps
            )
            sources = [
                t for t, is_wanted in zip((x, weight, bias), wanted, strict=True) if is_wanted
            ]
            found = iter(torch.autograd.grad(y, sources, grad, create_graph=True))
            return *(next(found) if is_wanted else None for is_wanted in wanted), *unused
        values, grads, scale = _as_matrix(x), _as_matrix(grad), (variance + eps).rsqrt()
        times, count = values.shape[1] // len(mean), x.numel() // len(mean)
        ones, means, scales = torch.stack([torch.ones_like(mean), mean, scale]).repeat(1, times)
        backward, mask = torch.ops.aten.native_batch_norm_backward, (False, True, True)
        _, *sums = backward(grads, values, ones, None, None, means, scales, True, eps, mask)
        grad_weight, grad_bias = (part.view(times, -1).sum(0) for part in sums)
        grad_x, gain = None, scale if weight is None else scale * weight
        if wanted[0] and by_batch:
            slope = gain * scale * grad_weight / -count
            terms = torch.stack([gain * grad_bias / -count - slope * mean, slope, gain])
            terms = terms.repeat(1, times)
            rows = torch.addcmul(terms[0], values, terms[1]).addcmul_(grads, terms[2])
            grad_x = rows.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
        elif wanted[0]:
            grad_x = grad * gain[:, None, None]
        return grad_x, grad_weight if wanted[1] else None, grad_bias if wanted[2] else None, *unused


def _as_matrix(images: Tensor) -> Tensor:
    """Return the images as a matrix whose columns are short enough to be summed accurately."""
    count, _, rows, _ = images.shape
    return images.permute(0, 2, 3, 1).reshape(
        count * rows if count * rows <= _MOST_TERMS else count, -1
    )
