"""Tell which kernels suit a tensor."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import onednn_has_bfloat16


def has_channels_last(tensor: Tensor) -> bool:
    """Return whether PyTorch's kernels take these images for channels-last.

    They judge by the order of the strides, also for a view or a single channel.
    """
    shape, strides = tensor.shape, tensor.stride()
    if not (least := strides[1]):
        return False
    for axis in (1, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def is_onednn_on() -> bool:
    mkldnn: Any = torch.backends.mkldnn
    return mkldnn.is_available() and mkldnn.enabled


def has_onednn(tensor: Tensor) -> bool:
    """Return whether this is a float32 tensor that oneDNN can take."""
    return is_onednn_on() and tensor.is_cpu and tensor.dtype == torch.float32


def has_onednn_in(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether oneDNN has fast products in this type."""
    is_fast = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16())
    return is_fast and device.type == "cpu" and is_onednn_on()


@cache
def has_bfloat16() -> bool:
    """Return whether the processor multiplies in bfloat16, and oneDNN may use that. On older ones
    with AVX-512, oneDNN imitates it, which is slower than float32."""
    found = torch.cpu.get_capabilities()
    has_instructions = any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return bool(has_instructions and onednn_has_bfloat16 and onednn_has_bfloat16())


@cache
def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@cache
def is_amd() -> bool:
    """Return whether PyTorch multiplies through MKL on an AMD processor, where that is slow."""
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    return torch.backends.mkl.is_available() and "AMD" in name
