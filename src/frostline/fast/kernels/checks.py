"""Tell which kernels suit a tensor."""

from typing import Any

import torch
from torch import Tensor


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


def has_onednn(tensor: Tensor) -> bool:
    mkldnn: Any = torch.backends.mkldnn
    usable = mkldnn.is_available() and mkldnn.enabled
    return usable and tensor.is_cpu and tensor.dtype == torch.float32
