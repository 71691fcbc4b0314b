"""A list of images whose classes stand in their paths, as Darknet has them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from frostline.codecs.problems import Problems
from frostline.data.listing import ImageList
from frostline.errors import some, warn


class ClassificationSet(ImageList):
    """An image has every class whose label occurs anywhere in its line of the list."""

    def __init__(
        self,
        listing: Path,
        labels: Sequence[str],
        channels: int,
        keep: bool = True,
        holders: Sequence[Path] = (),
    ) -> None:
        problems = Problems()
        super().__init__(listing, channels, keep, holders, problems)
        self.classes, matcher = len(labels), Matcher(labels)
        self.kinds = [matcher.within(line) for _, line in self.lines]
        """For each image its classes, lowest first. There should be just one."""
        each = list(zip(self.lines, self.kinds, strict=True))
        if self.kinds and not any(self.kinds):
            problems.add(
                f"{listing}: no path holds a label ({some(labels)}). Name each file or its "
                "folder after its class, in the same letter case."
            )
        elif without := [f"{line} (line {n})" for (n, line), kinds in each if not kinds]:
            warn(
                f"{listing}: no label occurs in {some(without)}. Such an image has no class, "
                "which disturbs training and counts as a miss. Rename it, or remove its line."
            )
        if several := [(line, kinds) for line, kinds in each if len(kinds) > 1]:
            (number, line), kinds = several[0]
            warn(
                f"{listing}:{number}: {line} holds the labels {some(labels[k] for k in kinds)}; "
                f"{len(several)} of {len(self)} paths hold several. As in Darknet, training aims "
                "at all of them and scoring takes the first. Choose labels that occur nowhere "
                "else in the paths, such as /cat/ for a folder."
            )
        problems.require_none()

    def counts(self) -> list[int]:
        """The images of each class."""
        counted = Counter(kind for kinds in self.kinds for kind in kinds)
        return [counted[kind] for kind in range(self.classes)]


class Matcher:
    """Looks up each piece of a path, so the time does not grow with the number of classes."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._kinds: dict[str, list[int]] = defaultdict(list)
        for kind, label in enumerate(labels):
            self._kinds[_plain(label)].append(kind)
        self._lengths = {len(label) for label in self._kinds}

    def within(self, path: str) -> tuple[int, ...]:
        path = _plain(path)
        pieces = {path[at : at + n] for n in self._lengths for at in range(len(path) - n + 1)}
        return tuple(sorted(k for label in self._kinds.keys() & pieces for k in self._kinds[label]))


def _plain(text: str) -> str:
    return normalize("NFC", text).replace("\\", "/")
