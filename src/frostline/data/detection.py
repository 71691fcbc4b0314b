"""A list of images with box labels. Every file is checked before any is used."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

import numpy as np

from frostline.codecs.files import locate
from frostline.codecs.labels import Boxes, find_labels, read_boxes
from frostline.codecs.text import read_lines
from frostline.data.images import Pixels, read_image
from frostline.errors import FormatError, some, warn

KEPT_BYTES = 512 * 2**20
"""Decoded images stay in memory up to this size: decoding costs more than augmenting."""

_MOST_PROBLEMS_SHOWN = 20


class DetectionSet:
    def __init__(self, listing: Path, classes: int, channels: int, keep: bool = True) -> None:
        self.paths: list[Path] = []
        self.boxes: list[Boxes] = []
        self._channels = channels
        self._kept: dict[int, Pixels] = {}
        self._room = KEPT_BYTES if keep else 0
        self._lock = Lock()
        problems = [*self._read(listing, classes), *self._undecodable()]
        if len(problems) > 1:
            shown = "\n  ".join(problems[:_MOST_PROBLEMS_SHOWN])
            more = "\n  ..." if len(problems) > _MOST_PROBLEMS_SHOWN else ""
            raise FormatError(f"{listing}: {len(problems)} problems:\n  {shown}{more}")
        if problems:
            raise FormatError(problems[0])
        if not self.paths:
            raise FormatError(f"{listing}: lists no images. Give one image's path on each line.")

    def __len__(self) -> int:
        return len(self.paths)

    def pixels(self, index: int) -> Pixels:
        """Safe to call from several threads. The result must not be written to."""
        if (pixels := self._kept.get(index)) is None:
            pixels = read_image(self.paths[index], self._channels)
            with self._lock:
                if pixels.nbytes <= self._room and index not in self._kept:
                    self._kept[index] = pixels
                    self._room -= pixels.nbytes
        return pixels

    def _read(self, listing: Path, classes: int) -> Iterator[str]:
        unlabelled = []
        for number, line in read_lines(listing, "list of images"):
            if not line:
                continue
            path = locate(line, listing) or locate(line.strip('"'), listing)
            if path is None:
                if not line.startswith("#"):
                    yield (
                        f"{listing}:{number}: image {line[:200]} is found neither from the working "
                        f"directory nor from {listing.parent}. Correct the path or remove the line."
                    )
                continue
            boxes: Boxes = np.zeros((0, 5), dtype=np.float32)
            try:
                if labels := find_labels(path):
                    boxes = read_boxes(labels, classes)
                else:
                    unlabelled.append(str(path))
            except FormatError as problem:
                yield str(problem)
            self.paths.append(path)
            self.boxes.append(boxes)
        if unlabelled and len(unlabelled) == len(self.paths):
            yield (
                f"{listing}: no image has a label file. Put each beside its image, as in "
                f"{Path(unlabelled[0]).with_suffix('.txt')}; an empty one means no objects."
            )
        elif unlabelled:
            warn(f"{listing}: no label file, so no objects, for {some(unlabelled)}.")

    def _undecodable(self) -> list[str]:
        def problem(index: int) -> str | None:
            try:
                self.pixels(index)
            except FormatError as error:
                return str(error)
            return None

        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            return [found for found in pool.map(problem, range(len(self))) if found]
