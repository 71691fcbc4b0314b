"""Where a data layer's samples are stored: an LMDB of Datum, or a list of images."""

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
from frostline.codecs.files import locate
from frostline.codecs.image_list import read_image_list
from frostline.codecs.problems import Problems
from frostline.codecs.prototxt import Block, shown
from frostline.codecs.records import Record, Table
from frostline.data.decoding import MOST_PIXELS, decode
from frostline.data.images import read_image
from frostline.errors import FormatError
from frostline.formats.caffe.files import find
from frostline.formats.caffe.transform import Image

SETTINGS = {"Data": "data_param", "ImageData": "image_data_param"}
"""By the type of a data layer, the block that names its source."""


class Sample(NamedTuple):
    image: Image
    label: int
    origin: str


class Source(ABC):
    path: Path

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetchers(self, indices: Sequence[int]) -> list[Callable[[], Sample]]:
        """One for each sample, so that one which fails does not hide the others."""

    def read(self, indices: Sequence[int]) -> list[Sample]:
        return [fetch() for fetch in self.fetchers(indices)]


class Database(Source):
    """`channels` are those to decode image files with, if not their own."""

    def __init__(self, path: Path, channels: int | None) -> None:
        self.path, self._table, self._channels = path, Table(path), channels

    def __len__(self) -> int:
        return len(self._table)

    def fetchers(self, indices: Sequence[int]) -> list[Callable[[], Sample]]:
        return [partial(self._sample, record) for record in self._table.read(indices)]

    def _sample(self, record: Record) -> Sample:
        image, label = read_datum(*record)
        if isinstance(image, bytes):
            image = self._decoded(image, record.origin).transpose(2, 0, 1)
        return Sample(image, label, record.origin)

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


class ImageList(Source):
    """`form` is the channels to read images with, and then any height and width to give them."""

    def __init__(
        self, path: Path, settings: Block, form: Sequence[int], problems: Problems
    ) -> None:
        self.path, self._settings, self._channels, self._size = path, settings, form[0], form[1:]
        self._entries = read_image_list(path, problems)
        if not self._entries:
            problems.add(f"{path}: lists no images. Write a path and a class number on each line.")
            problems.require_none()

    def __len__(self) -> int:
        return len(self._entries)

    def fetchers(self, indices: Sequence[int]) -> list[Callable[[], Sample]]:
        return [partial(self._sample, *self._entries[index]) for index in indices]

    def _sample(self, name: str, label: int, line: int) -> Sample:
        origin, root = f"{self.path}:{line}", self._settings["root_folder"]
        spellings = dict.fromkeys((root + name, f"{root}/{name}" if root else name))
        holders = self._settings.path, self.path
        file = next(filter(None, (locate(s, h) for s in spellings for h in holders)), None)
        if file is None:
            raise FormatError(
                f"{origin}: there is no image at {shown(root + name)}. Correct this line, or "
                "root_folder."
            )
        try:
            return Sample(read_bgr(file, self._channels, self._size), label, origin)
        except FormatError as error:
            raise FormatError(f"{origin}: {error}") from error


def new_size(settings: Block) -> tuple[int, int] | None:
    """The height and width that ImageData brings its images to."""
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
    layer: Block, kind: str, problems: Problems, other: Path | None = None, size: Sequence[int] = ()
) -> Source:
    """The layer's own source, or an `other` of either kind in its place. A list's images are
    brought to `size`, unless the layer gives one."""
    transform, listed = layer["transform_param"], layer["image_data_param"]
    channels = 3 if transform["force_color"] else 1 if transform["force_gray"] else None
    if kind == "ImageData":
        channels = 3 if listed["is_color"] else 1
    elif channels is None and (shapes := layer["input_param"]["shape"]) and other is not None:
        channels = {(1,): 1, (3,): 3}.get(tuple(shapes[0]["dim"][1:2]))
    path = other or _named_source(layer[SETTINGS[kind]], kind)
    path = path.parent if path.name == "data.mdb" else path
    if not os.path.isdir(path):  # noqa: PTH112
        return ImageList(path, listed, (channels or 3, *(new_size(listed) or size)), problems)
    if not (path / "data.mdb").is_file():
        raise FormatError(f"{path}: holds no data.mdb. Give an LMDB's folder, or a list of images.")
    return Database(path, channels)


def _named_source(settings: Block, kind: str) -> Path:
    if kind == "ImageData":
        return find(settings, "source", "list of images")
    if locate(f"{settings['source']}/CURRENT", settings.path):
        raise settings.error(
            "source", "this is a LevelDB, which is not supported. Write the data as an LMDB."
        )
    inside = "" if settings["source"].endswith("data.mdb") else "data.mdb"
    return find(settings, "source", "LMDB", inside=inside)
