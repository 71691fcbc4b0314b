"""Read a data layer's samples from an LMDB of Datum, or from a list of images."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image

from frostline.codecs.datum import read_datum
from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import locate
from frostline.codecs.image_list import read_image_list
from frostline.codecs.prototxt import Block, quoted
from frostline.codecs.records import IndexedReader, Record
from frostline.data.decoding import MOST_PIXELS, decode
from frostline.data.images import read_image
from frostline.errors import FormatError
from frostline.sources.caffe.files import find, locator
from frostline.sources.caffe.transform import Image, Transform

SETTINGS = {"Data": "data_param", "ImageData": "image_data_param"}
"""For each type of data layer, this block names its source."""


class LabelledImage(NamedTuple):
    image: Image
    label: int
    origin: str


class DataSource(ABC):
    path: Path

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetchers(self, indices: Sequence[int]) -> list[Callable[[], LabelledImage]]:
        """Return a function for each sample, so that one which fails does not hide the others."""

    def read(self, indices: Sequence[int]) -> list[LabelledImage]:
        return [fetch() for fetch in self.fetchers(indices)]


class LmdbSource(DataSource):
    """Reads an LMDB. Encoded images are decoded to `channels`, or else to their own."""

    def __init__(self, path: Path, channels: int | None) -> None:
        self.path, self._table, self._channels = path, IndexedReader(path), channels

    def __len__(self) -> int:
        return len(self._table)

    def fetchers(self, indices: Sequence[int]) -> list[Callable[[], LabelledImage]]:
        return [partial(self._sample, record) for record in self._table.read(indices)]

    def _sample(self, record: Record) -> LabelledImage:
        image, label = read_datum(*record)
        if isinstance(image, bytes):
            image = self._decoded(image, record.origin).transpose(2, 0, 1)
        return LabelledImage(image, label, record.origin)

    def _decoded(self, file: bytes, origin: str) -> Image:
        image = decode(io.BytesIO(file), self._channels or 3, origin)
        if image is None:
            raise FormatError(f"{origin}: is marked as encoded, but is no image file. Replace it.")
        mode = ""
        with suppress(Exception):  # Pillow may not know a kind that OpenCV has decoded.
            mode = "" if self._channels else PIL.Image.open(io.BytesIO(file)).mode
        if mode == "RGBA":
            whole = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED)
            return whole if whole is not None and whole.dtype == np.uint8 else image
        return image[..., :1] if mode.startswith(("1", "I", "F")) or mode == "L" else image


class ImageListSource(DataSource):
    """Reads a list. `form` has the channels to read, and then any height and width to resize to."""

    def __init__(self, path: Path, settings: Block, form: Sequence[int], errors: ErrorList) -> None:
        self.path, self._settings, self._channels, self._size = path, settings, form[0], form[1:]
        self._locate = locator(settings.path, path)
        self._entries = read_image_list(path, errors)
        if not self._entries:
            errors.add(f"{path}: lists no images. Write a path and a class number on each line.")
            errors.require_none()

    def __len__(self) -> int:
        return len(self._entries)

    def fetchers(self, indices: Sequence[int]) -> list[Callable[[], LabelledImage]]:
        return [partial(self._sample, *self._entries[index]) for index in indices]

    def _sample(self, name: str, label: int, line: int) -> LabelledImage:
        origin, root = f"{self.path}:{line}", self._settings["root_folder"]
        spellings = dict.fromkeys((root + name, f"{root}/{name}" if root else name))
        file = next(filter(None, map(self._locate, spellings)), None)
        if file is None:
            raise FormatError(
                f"{origin}: there is no image at {quoted(root + name)}. Correct this line, or "
                "root_folder."
            )
        try:
            return LabelledImage(read_bgr(file, self._channels, self._size), label, origin)
        except FormatError as error:
            raise FormatError(f"{origin}: {error}") from error


def new_size(settings: Block) -> tuple[int, int] | None:
    """Return the height and width that ImageData brings its images to."""
    height, width = settings["new_height"], settings["new_width"]
    if bool(height) != bool(width) or height * width > MOST_PIXELS:
        raise settings.error(
            "new_height" if height else "new_width",
            f"new_height is {height} and new_width is {width}. Give both or neither, for at most "
            f"{MOST_PIXELS // 10**6} megapixels.",
        )
    return (height, width) if height else None


def read_bgr(path: Path, channels: int, size: Sequence[int] | None) -> Image:
    pixels: Image = read_image(path, channels)
    if size and tuple(size) != pixels.shape[:2]:
        pixels = np.atleast_3d(cv2.resize(pixels, (size[1], size[0])))
    return pixels.transpose(2, 0, 1)[::-1]


def open_source(
    layer: Block,
    kind: str,
    errors: ErrorList,
    other: Path | None = None,
    size: Sequence[int] = (),
    usual_channels: int | None = None,
) -> DataSource:
    """Open the layer's own source, or an `other` of either kind in its place. A list's images are
    brought to `size`, and any image to `usual_channels`, unless the layer says otherwise."""
    channels, listed = Transform(layer, in_training=False).channels, layer["image_data_param"]
    if kind == "ImageData":
        channels = 3 if listed["is_color"] else 1
    elif channels is None and (shapes := layer["input_param"]["shape"]) and other is not None:
        channels = {(1,): 1, (3,): 3}.get(tuple(shapes[0]["dim"][1:2]))
    channels = channels or usual_channels
    path = other or _named_source(layer[SETTINGS[kind]], kind)
    path = path.parent if path.name == "data.mdb" else path
    if not os.path.isdir(path):  # noqa: PTH112
        return ImageListSource(path, listed, (channels or 3, *(new_size(listed) or size)), errors)
    if not (path / "data.mdb").is_file():
        raise FormatError(f"{path}: holds no data.mdb. Give an LMDB's folder, or a list of images.")
    return LmdbSource(path, channels)


def _named_source(settings: Block, kind: str) -> Path:
    if kind == "ImageData":
        return find(settings, "source", "list of images")
    if locate(f"{settings['source']}/CURRENT", settings.path):
        raise settings.error(
            "source", "this is a LevelDB, which is not supported. Write the data as an LMDB."
        )
    inside = "" if settings["source"].endswith("data.mdb") else "data.mdb"
    return find(settings, "source", "LMDB", inside=inside)
