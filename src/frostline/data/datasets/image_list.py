"""Read a list of images, with one path on each line. Every file is checked before any is used."""

import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import locate
from frostline.codecs.text import filled_lines, read_text
from frostline.data.images import Pixels, read_image
from frostline.data.reading import SampleCache, check_samples
from frostline.errors import warn

_CACHED_BYTES = 512 * 2**20  # Decoding an image costs more than augmenting it.
_LONGEST_PATH, _MOST_MARKS = 4096, 4
_DEEPEST, _MOST_TRIED = 64, 10


def spellings(entry: str) -> Iterator[str]:
    """Yield a path as it was typed, and then as it may have been meant: without a comment or
    quotes, with accents composed as on another system, and with its extension in the other case."""
    yield entry
    entry = entry[:_LONGEST_PATH]
    comments = [mark.start() for mark in re.finditer(r"#|\s;", entry)][:_MOST_MARKS]
    for end in (len(entry), *reversed(comments)):
        stem, ending = os.path.splitext(entry[:end].strip().strip("\"'"))  # noqa: PTH122
        for case in dict.fromkeys((ending, ending.lower(), ending.upper())):
            forms = (unicodedata.normalize(form, stem) for form in ("NFC", "NFD"))
            yield from (form + case for form in dict.fromkeys((stem, *forms)))


def find(entry: str, *holders: Path) -> tuple[str, Path] | None:
    """Return the spelling that names a file, and the file. It is sought from the working directory
    and from each holder's folder."""
    for spelling in spellings(entry):
        for holder in holders:
            if path := locate(spelling, holder):
                return spelling, path
    return None


def find_in(root: Path, entry: str) -> tuple[str, Path] | None:
    """Find a file of an export. CVAT begins its paths with `data/`, whatever the folder's name."""
    for spelling in spellings(entry):
        plain = spelling.replace("\\", "/")
        for path in (root / plain, root / plain.removeprefix("data/")):
            if os.path.isfile(path):  # noqa: PTH113
                return spelling, path
    return None


class Moved(NamedTuple):
    """Says that a path leads from `folder`, once its first `dropped` parts are left out."""

    folder: Path
    dropped: int
    path: Path


def find_moved(
    entry: str, *holders: Path, is_there: Callable[[Path], bool] = os.path.isfile
) -> Moved | None:
    """Find a file whose project was moved, by the longest end of its path that is near a holder."""
    near = [holder.parent for holder in holders]
    folders = *near, Path(), *(Path(os.path.normpath(folder / "..")) for folder in near)
    for dropped in range(1, min(len(_parts(entry)), _DEEPEST)):
        for folder in folders:
            if is_there(path := folder.joinpath(*_parts(entry)[dropped:])):
                return Moved(folder, dropped, path)
    return None


def _parts(entry: str) -> list[str]:
    return re.split(r"[\\/]+", entry[:_LONGEST_PATH].strip("\"'"))


def listed_images(
    listing: Path, holders: Sequence[Path], errors: ErrorList, root: Path | None = None
) -> list[tuple[int, str, Path]]:
    """Return each image's line number, its path as that line spells it, and its file. Paths start
    from `root`, the working directory, or the folder of the list or of a holder. If none does,
    they may all have moved together."""
    lines = dict(entries(listing))
    found = {
        number: (root and find_in(root, line)) or find(line, listing, *holders)
        for number, line in lines.items()
    }
    paths = {number: line for number, line in lines.items() if line[0] not in "#;"}
    tried = () if any(found.values()) else list(paths.values())[:_MOST_TRIED]
    if moved := next(filter(None, (find_moved(line, listing, *holders) for line in tried)), None):
        warn(f"{listing}: its paths lead nowhere, so images are read from where {moved.path} is.")
        for number, line in paths.items():
            there = find_in(moved.folder, "/".join(_parts(line)[moved.dropped :]))
            found[number] = there and (line, there[1])
    for number in (number for number in paths if not found[number]):
        errors.add(
            f"{listing}:{number}: image {lines[number][:200]} is found neither from the working "
            f"directory nor from {listing.parent}. Correct the path or remove the line."
        )
    if not paths and not any(found.values()):
        errors.add(f"{listing}: lists no images. Give one image's path on each line.")
    return [(number, *image) for number, image in found.items() if image]


def entries(listing: Path) -> Iterator[tuple[int, str]]:
    return filled_lines(read_text(listing, "list of images"))


class ImageList(ABC):
    """Holds the images of a list. A subclass notes its own faults in `errors`, and raises them."""

    def __init__(
        self,
        listing: Path,
        images: Sequence[tuple[int, str, Path]],
        channels: int,
        keep: bool,
        errors: ErrorList,
    ) -> None:
        """`images` are as `listed_images` gives them. With `keep`, decoded ones stay in memory."""
        self.listing, self.paths = listing, [path for _, _, path in images]
        self.lines = [(number, line) for number, line, _ in images]
        self._channels, self._cache = channels, SampleCache(_CACHED_BYTES if keep else 0)
        check_samples(self.pixels, range(len(self)), errors)

    def __len__(self) -> int:
        return len(self.paths)

    def pixels(self, index: int) -> Pixels:
        return self._cache.get(index, lambda _: read_image(self.paths[index], self._channels))

    @abstractmethod
    def __getitem__(self, index: int) -> tuple[Pixels, Any]:
        """Return an image with its labels."""

    @abstractmethod
    def counts(self) -> list[int]:
        """Return the number of labels of each class."""
