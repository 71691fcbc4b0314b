"""Read a list of images whose classes stand in their paths, as Darknet has them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from frostline.codecs.error_list import ErrorList
from frostline.data.datasets.image_list import ImageList, listed_images
from frostline.data.images import Pixels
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
        errors = ErrorList()
        super().__init__(listing, listed_images(listing, holders, errors), channels, keep, errors)
        self.classes, matcher = len(labels), LabelMatcher(labels)
        self.targets = [matcher.within(line) for _, line in self.lines]
        """Each image has its classes here, lowest first. There should be just one."""
        each = list(zip(self.lines, self.targets, strict=True))
        if self.targets and not any(self.targets):
            errors.add(
                f"{listing}: no path holds a label ({some(labels)}). Name each file or its "
                "folder after its class, in the same letter case."
            )
        elif without := [f"{line} (line {n})" for (n, line), classes in each if not classes]:
            warn(
                f"{listing}: no label occurs in {some(without)}. Such an image has no class, "
                "which disturbs training and counts as a miss. Rename it, or remove its line."
            )
        if several := [(line, classes) for line, classes in each if len(classes) > 1]:
            (number, line), classes = several[0]
            warn(
                f"{listing}:{number}: {line} holds the labels {some(labels[k] for k in classes)}; "
                f"{len(several)} of {len(self)} paths hold several. As in Darknet, training aims "
                "at all of them and scoring takes the first. Choose labels that occur nowhere "
                "else in the paths, such as /cat/ for a folder."
            )
        errors.require_none()

    def __getitem__(self, index: int) -> tuple[Pixels, tuple[int, ...]]:
        return self.pixels(index), self.targets[index]

    def counts(self) -> list[int]:
        counted = Counter(number for classes in self.targets for number in classes)
        return [counted[number] for number in range(self.classes)]


class LabelMatcher:
    """Finds labels in a path, in a time that does not grow with the number of classes."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._classes: dict[str, list[int]] = defaultdict(list)
        for number, label in enumerate(labels):
            self._classes[_plain(label)].append(number)
        self._lengths = {len(label) for label in self._classes}

    def within(self, path: str) -> tuple[int, ...]:
        path = _plain(path)
        pieces = {path[at : at + n] for n in self._lengths for at in range(len(path) - n + 1)}
        return tuple(
            sorted(k for label in self._classes.keys() & pieces for k in self._classes[label])
        )


def _plain(text: str) -> str:
    return normalize("NFC", text).replace("\\", "/")
