"""Tell whether a lower precision is faster on a device. Nothing here is decided by timing."""

from importlib.util import find_spec

import torch

from frostline._torch_compat import has_int8_kernels
from frostline.fast.kernels.checks import has_bfloat16, is_onednn_on

_LEAST_CUDA_CAPABILITY = 8, 0


def why_no_gain(precision: str, device: torch.device) -> str:
    """Return why this precision would not be faster on the device, or "" if it would."""
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < _LEAST_CUDA_CAPABILITY:
            return "this GPU is older than Ampere"
        lacks_torchao = precision == "int8" and find_spec("torchao") is None
        return "on a GPU it needs torchao, which is not installed" * lacks_torchao
    if device.type != "cpu":
        return f"there are no int8 kernels for {device.type}" * (precision == "int8")
    if not is_onednn_on():
        return "it needs oneDNN, which this PyTorch lacks or has turned off"
    if precision == "bfloat16":
        return "this processor has no bfloat16 instructions" * (not has_bfloat16())
    if not has_int8_kernels:
        return "this PyTorch has no int8 kernels"
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return "it needs an x86 processor with AVX2 or later" * (not has_vectors)
