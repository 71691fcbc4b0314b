"""Round weights and activations to 8 bits."""

from functools import cache

import torch
from torch import Tensor

from frostline._torch_compat import qlinear_pointwise, qlinear_prepack

ROUNDER = 2.0**23
"""Adding this to a float32 rounds it to an integer, which is then in the lowest bits."""
LEAST_STEP = 1e-30


def lowest_bytes(rounded: Tensor) -> Tensor:
    """Return the integers to which `ROUNDER` was added. That is quicker than a conversion."""
    return rounded.view(torch.int32).to(torch.uint8)


def quantize_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 weights, and for each output channel what a step of 1 stands for."""
    rows = weight.flatten(1).contiguous()  # oneDNN would misread any other layout.
    limit = 63 if weight.is_cpu and _products_saturate() else 127
    steps = rows.abs().amax(1).div_(limit).clamp_min_(LEAST_STEP)
    return (rows / steps[:, None]).round_().to(torch.int8).view(weight.shape), steps


@cache
def _products_saturate() -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits. Weights of 7 bits always fit."""
    size, cpu = 64, torch.device("cpu")
    x = torch.full((size, size), 255, dtype=torch.uint8, device=cpu)
    weight = qlinear_prepack(torch.full_like(x, 127, dtype=torch.int8), [size, size])
    steps = torch.ones(size, dtype=torch.float32, device=cpu)
    zeros = torch.zeros_like(steps, dtype=torch.int64)
    y = qlinear_pointwise(
        x, 1.0, 0, weight, steps, zeros, None, 1.0, 0, steps.dtype, "none", [], ""
    )
    return bool((y != 255 * 127 * size).any())
