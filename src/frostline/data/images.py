"""Read images, and bring them to a network's size for inference."""

from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from frostline.codecs.files import require_file
from frostline.errors import FormatError

Pixels = NDArray[np.uint8]
"""`[row, column, channel]`, RGB or grey."""

MOST_PIXELS = 200_000_000


def read_image(path: Path, channels: int = 3) -> Pixels:
    data = np.fromfile(require_file(path, "image"), dtype=np.uint8)
    try:
        image = cv2.imdecode(data, cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE)
    except cv2.error:
        image = None
    if image is None:
        raise FormatError(f"{path}: cannot be read as an image. Replace it, or leave it out.")
    if image.shape[0] * image.shape[1] > MOST_PIXELS:
        raise FormatError(f"{path}: larger than {MOST_PIXELS // 10**6} megapixels. Scale it down.")
    image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if channels == 3 else image[..., None]
    return np.asarray(image, dtype=np.uint8)


def to_tensor(pixels: Pixels) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def resize(image: Tensor, width: int, height: int) -> Tensor:
    """Darknet's: bilinear, with corners aligned and no antialiasing."""
    return F.interpolate(image[None], (height, width), mode="bilinear", align_corners=True)[0]


def fitted_size(image: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    """The largest (width, height) with the image's proportions that the canvas holds."""
    (w, h), (width, height) = image, canvas
    if width * h < height * w:
        return width, max(1, h * width // w)
    return max(1, w * height // h), height


def letterbox(image: Tensor, width: int, height: int) -> Tensor:
    w, h = fitted_size((image.shape[2], image.shape[1]), (width, height))
    left, top = (width - w) // 2, (height - h) // 2
    return F.pad(resize(image, w, h), (left, width - w - left, top, height - h - top), value=0.5)


def unletterbox(boxes: Tensor, image: tuple[int, int], canvas: tuple[int, int]) -> Tensor:
    """Boxes on the canvas, as fractions of the original image."""
    share = boxes.new_tensor(fitted_size(image, canvas)) / boxes.new_tensor(canvas)
    return torch.cat([(boxes[:, :2] - (1 - share) / 2) / share, boxes[:, 2:] / share], 1)
