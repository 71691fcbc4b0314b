"""Read images, and bring them to a network's size for inference."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.codecs.file_type import reject_placeholder
from frostline.codecs.files import require_file
from frostline.data.decoding import Pixels, decode
from frostline.errors import FormatError

__all__ = ["Pixels"]


def read_image(path: Path, channels: int = 3) -> Pixels:
    """Return the image upright, in 8 bits. As in Darknet and Caffe, transparency is dropped."""
    with require_file(path, "image").open("rb") as file:
        image = decode(file, channels, path)
        if image is None:
            file.seek(0)
            reject_placeholder(path, file.read(1024), "image")
            raise FormatError(
                f"{path}: cannot be read as an image: it is damaged, cut short or of an unknown "
                "kind. Replace it, or leave it out."
            )
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8) if channels == 3 else image


def to_tensor(pixels: Pixels) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def resize(image: Tensor, width: int, height: int) -> Tensor:
    """Resize as Darknet does: bilinear, with corners aligned and no antialiasing."""
    return F.interpolate(image[None], (height, width), mode="bilinear", align_corners=True)[0]


def centre_cut(pixels: Pixels, width: int, height: int) -> Tensor:
    """`resize` until the shorter side is `width`, then cut out the centre, repeating the edge
    where it falls short. Only that part is computed, so a thin strip cannot fill the memory."""
    image, shorter = torch.from_numpy(pixels), min(pixels.shape[:2])
    for axis, wanted in ((1, width), (0, height)):
        side = pixels.shape[axis]
        scaled = side * width // shorter
        cells = (torch.arange(wanted) + int((scaled - wanted) / 2)).clamp(0, scaled - 1)
        at = cells.double() * (side - 1) / max(1, scaled - 1)
        low, high = (image.index_select(axis, end.long()).float() for end in (at, at.ceil()))
        image = low.lerp(high, at.frac().float().view(-1, *[1] * (2 - axis)))
    return image.permute(2, 0, 1) / 255


def fitted_size(image: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    """Return the largest width and height with the image's proportions that the canvas holds."""
    (w, h), (width, height) = image, canvas
    if width * h < height * w:
        return width, max(1, h * width // w)
    return max(1, w * height // h), height


def letterbox(image: Tensor, width: int, height: int) -> Tensor:
    w, h = fitted_size((image.shape[2], image.shape[1]), (width, height))
    left, top = (width - w) // 2, (height - h) // 2
    return F.pad(resize(image, w, h), (left, width - w - left, top, height - h - top), value=0.5)


def unletterbox(boxes: Tensor, image: tuple[int, int], canvas: tuple[int, int]) -> Tensor:
    """Turn boxes on the canvas into shares of the original image's sides."""
    share = boxes.new_tensor(fitted_size(image, canvas)) / boxes.new_tensor(canvas)
    return torch.cat([(boxes[:, :2] - (1 - share) / 2) / share, boxes[:, 2:] / share], 1)


def in_pixels(box: Sequence[float], shape: Sequence[int]) -> tuple[float, float, float, float]:
    """Return left, top, width and height, from a centre and sides that are shares of the image."""
    (x, y, w, h), (height, width) = box, shape[:2]
    return (x - w / 2) * width, (y - h / 2) * height, w * width, h * height
