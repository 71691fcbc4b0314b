"""Go through a tensor's elements a few at a time.

Each page of a mapped file that is read stays in memory for as long as the tensor does. So where a
tensor's place in its file is known, the slices are read from there, and its pages are left alone.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from frostline.errors import FormatError
from frostline.tensors.raw_bytes import raw_bytes

ELEMENTS = 2**17


def with_place(tensor: Tensor, path: Path, start: int) -> Tensor:
    """Note where the tensor's bytes begin, for its views too. Nothing may write to it later."""
    tensor.untyped_storage().place = path, start - tensor.data_ptr()  # type: ignore[attr-defined]
    return tensor


def has_place(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_cpu
    return is_plain and tensor.is_contiguous() and hasattr(tensor.untyped_storage(), "place")


def slices(tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
    """Yield the elements in row-major order, converted to `dtype` if one is given."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    step = ELEMENTS * tensor.element_size()
    parts = _from_file(tensor, step) if has_place(tensor) else raw_bytes(tensor).split(step)
    return (part.view(tensor.dtype).to(dtype or tensor.dtype) for part in parts if len(part))


def _from_file(tensor: Tensor, step: int) -> Iterator[Tensor]:
    path, shift = tensor.untyped_storage().place  # type: ignore[attr-defined]
    with path.open("rb") as file:
        file.seek(tensor.data_ptr() + shift)
        for left in range(tensor.nbytes, 0, -step):
            part = torch.empty(min(left, step), dtype=torch.uint8)
            if file.readinto(part.numpy().data) != len(part):
                raise FormatError(f"{path}: was cut short while it was being read. Try again.")
            yield part
