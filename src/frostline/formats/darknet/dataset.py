"""A .data file: where a network's lists, class names and backups are."""

from pathlib import Path

from frostline.codecs.cfg import read_options
from frostline.codecs.labels import read_names
from frostline.data.classification import ClassificationSet
from frostline.data.detection import DetectionSet
from frostline.data.listing import find
from frostline.formats.darknet.keys import require_spelt

_KEYS = "classes train valid difficult names labels backup top eval results test"


def backup_folder(path: Path) -> Path:
    """From the working directory, as in Darknet."""
    entry = read_options(path).text("backup").partition(" #")[0]
    return Path(entry.strip("\"' ").replace("\\", "/") or "backup")


class DataFile:
    def __init__(self, path: Path, classes: int, channels: int) -> None:
        self.options, self._classes, self._channels = read_options(path), classes, channels
        require_spelt(self.options, frozenset(_KEYS.split()))

    def has(self, key: str) -> bool:
        return key in self.options.options

    @property
    def top(self) -> int:
        """How many of a classifier's best classes are shown and scored."""
        return self.options.integer("top", 1, least=1)

    def names(self, key: str = "names", may_have_more: bool = False) -> list[str] | None:
        return (
            read_names(self.find_file(key), self._classes, may_have_more) if self.has(key) else None
        )

    def with_boxes(self, key: str, keep: bool) -> DetectionSet:
        """`keep` holds decoded images in memory."""
        difficult = (
            self.find_file("difficult") if key == "valid" and self.has("difficult") else None
        )
        about = self._classes, self._channels, keep, [self.options.path], difficult
        return DetectionSet(self.find_file(key), *about)

    def with_classes(self, key: str, keep: bool) -> ClassificationSet:
        labels = read_names(self.find_file("labels"), self._classes, may_have_more=True)
        return ClassificationSet(
            self.find_file(key), labels, self._channels, keep, [self.options.path]
        )

    def find_file(self, key: str) -> Path:
        options = self.options
        if not self.has(key):
            raise options.error(None, f"has no {key}. Add a line {key} = path/to/{key}.txt")
        if found := find(options.text(key), options.path):
            return found[1]
        raise options.error(
            key,
            f"is found neither from the working directory nor from {options.path.parent}. "
            "Correct the path.",
        )
