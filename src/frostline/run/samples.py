"""Store a few inputs with the trained model's predictions, for the run's report."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from frostline.tasks.base import Label, PredictionKind

SAMPLES, FORMAT = "samples.json", 1
MOST = 12
_LONGEST_SIDE, _LONGEST_SIDE_WITH_BOXES, _LONGEST_TEXT = 192, 448, 400
_MOST_BOXES, _MOST_PIXELS_FOR_PNG = 100, 64 * 64


@dataclass(frozen=True, kw_only=True)
class Sample:
    picture: NDArray[np.uint8] | None = None
    """An image is `[row, column, channel]`, grey or RGB, and of any size."""
    text: str | None = None
    truth: Sequence[Label] = ()
    predictions: Sequence[Label] = ()
    """The likeliest prediction comes first."""
    kind: PredictionKind = "ranking"
    answer: str | None = None
    before: str | None = None
    """A language model gives that answer after the training, and gave this one before it."""
    source: str = ""
    """This says which sample it is, as its file's name does."""


def spread(count: int, most: int = MOST) -> list[int]:
    """Return positions from all over a data set, since many data sets are sorted by class."""
    shown = min(count, most)
    return [place * count // shown for place in range(shown)]


def as_picture(image: Tensor) -> NDArray[np.uint8]:
    """Stretch a `[channel, row, column]` image, normalised in any way, from black to white."""
    image = image.detach().cpu().float().nan_to_num(0, 0, 0)
    low, high = image.aminmax()
    stretched = (image - low) / (high - low).clamp(min=1e-12)
    return (stretched * 255).round().byte().permute(1, 2, 0).numpy()


def encode(
    samples: Sequence[Sample], step: int, confusion: Mapping[str, Any] | None = None
) -> bytes:
    """Return the content of the file. Images become small, and boxes shares of their sides."""
    stored = [_stored(sample) for sample in samples[:MOST]]
    content = {"format": FORMAT, "step": step, "samples": stored}
    return json.dumps(content | ({"confusion": confusion} if confusion else {})).encode()


def _stored(sample: Sample) -> dict[str, Any]:
    height, width = (1, 1) if sample.picture is None else sample.picture.shape[:2]

    def plain(label: Label) -> dict[str, Any]:
        found: dict[str, Any] = {"name": _shortened(str(label.name))}
        if label.score is not None and math.isfinite(label.score):
            score = float(label.score)
            found["score"] = score if sample.kind == "values" else round(score, 4)
        if label.box is not None and all(map(math.isfinite, label.box)):
            sides = zip(label.box, (width, height) * 2, strict=True)
            found["box"] = [round(float(length) / side, 4) for length, side in sides]
        return found

    stored: dict[str, Any] = {"source": sample.source}
    stored |= {} if sample.kind == "ranking" else {"kind": sample.kind}
    stored["truth"] = [plain(label) for label in sample.truth[:_MOST_BOXES]]
    stored["predictions"] = [plain(label) for label in sample.predictions[:_MOST_BOXES]]
    for key, text in (("text", sample.text), ("answer", sample.answer), ("before", sample.before)):
        if text is not None:
            stored[key] = _shortened(text)
    if sample.picture is not None:
        has_boxes = any(label.box is not None for label in (*sample.truth, *sample.predictions))
        longest = _LONGEST_SIDE_WITH_BOXES if has_boxes else _LONGEST_SIDE
        stored["picture"] = _thumbnail(sample.picture, longest)
    return stored


def _shortened(text: str) -> str:
    return text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT)


def _thumbnail(picture: NDArray[np.uint8], longest: int) -> dict[str, Any]:
    pixels = np.atleast_3d(picture)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,)):
        raise ValueError(
            f"a picture must be uint8 [row, column, 1 or 3], not {pixels.dtype} {pixels.shape}"
        )
    scale = min(1, longest / max(pixels.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    bgr = np.ascontiguousarray(pixels[..., ::-1])
    small = cv2.resize(bgr, (width, height), interpolation=cv2.INTER_AREA)
    kind = "png" if width * height <= _MOST_PIXELS_FOR_PNG else "jpeg"
    quality = [cv2.IMWRITE_JPEG_QUALITY, 82] if kind == "jpeg" else []
    data = base64.b64encode(cv2.imencode(f".{kind}", small, quality)[1].tobytes()).decode()
    return {"type": kind, "width": width, "height": height, "base64": data}
