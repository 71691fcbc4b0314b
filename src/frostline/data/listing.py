"""A list of images, one path a line. Every file is checked before any is used."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from frostline.codecs.files import locate
from frostline.codecs.problems import Problems
from frostline.codecs.text import filled_lines, read_text
from frostline.data.images import Pixels, read_image
from frostline.errors import FormatError

KEPT_BYTES = 512 * 2**20
"""Decoded images stay in memory up to this size: decoding costs more than augmenting."""

_LONGEST_PATH, _MOST_MARKS = 4096, 4
_CHECKED_AT_ONCE = 1024


def spellings(entry: str) -> Iterator[str]:
    """A path as it was typed, and then as it may have been meant: without a comment or quotes,
    with accents composed as on another system, and with its extension in the other case."""
    yield entry
    entry = entry[:_LONGEST_PATH]
    comments = [mark.start() for mark in re.finditer(r"#|\s;", entry)][:_MOST_MARKS]
    for end in (len(entry), *reversed(comments)):
        stem, ending = os.path.splitext(entry[:end].strip().strip("\"'"))  # noqa: PTH122
        for case in dict.fromkeys((ending, ending.lower(), ending.upper())):
            forms = (unicodedata.normalize(form, stem) for form in ("NFC", "NFD"))
            yield from (form + case for form in dict.fromkeys((stem, *forms)))


def find(entry: str, *holders: Path) -> tuple[str, Path] | None:
    """The spelling that names a file, from the working directory or a holder's folder; and it."""
    for spelling in spellings(entry):
        for holder in holders:
            if path := locate(spelling, holder):
                return spelling, path
    return None


def entries(listing: Path) -> Iterator[tuple[int, str]]:
    return filled_lines(read_text(listing, "list of images"))


class ImageList:
    """Subclasses note their own faults in `problems`, and then require that there are none."""

    def __init__(
        self, listing: Path, channels: int, keep: bool, holders: Sequence[Path], problems: Problems
    ) -> None:
        self.listing = listing
        self.paths: list[Path] = []
        self.lines: list[tuple[int, str]] = []
        """For each image, its line's number and the path as that line has it."""
        self._channels = channels
        self._kept: dict[int, Pixels] = {}
        self._room = KEPT_BYTES if keep else 0
        self._lock = Lock()
        missing = 0
        for number, line in entries(listing):
            if found := find(line, listing, *holders):
                self.lines.append((number, found[0]))
                self.paths.append(found[1])
            elif line[0] not in "#;":
                missing += 1
                problems.add(
                    f"{listing}:{number}: image {line[:200]} is found neither from the working "
                    f"directory nor from {listing.parent}. Correct the path or remove the line."
                )
        if not self.paths and not missing:
            problems.add(f"{listing}: lists no images. Give one image's path on each line.")
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            for some in self.runs(_CHECKED_AT_ONCE):
                for fault in filter(None, pool.map(self._fault, some)):
                    problems.add(fault)

    def __len__(self) -> int:
        return len(self.paths)

    def runs(self, length: int) -> list[range]:
        """All indices, so many at a time."""
        return [range(len(self))[at : at + length] for at in range(0, len(self), length)]

    def pixels(self, index: int) -> Pixels:
        """Safe to call from several threads. The result must not be written to."""
        if (pixels := self._kept.get(index)) is None:
            pixels = read_image(self.paths[index], self._channels)
            with self._lock:
                if pixels.nbytes <= self._room and index not in self._kept:
                    self._kept[index] = pixels
                    self._room -= pixels.nbytes
        return pixels

    def _fault(self, index: int) -> str | None:
        try:
            self.pixels(index)
        except FormatError as error:
            return str(error)
        return None
