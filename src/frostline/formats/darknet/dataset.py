"""A .data file: where a detector's lists and class names are."""

from pathlib import Path

from frostline.codecs.cfg import read_options
from frostline.codecs.files import locate
from frostline.codecs.labels import read_names
from frostline.data.detection import DetectionSet
from frostline.errors import warn
from frostline.formats.darknet.keys import require_spelt

_KEYS = frozenset(
    ("classes", "train", "valid", "names", "backup", "labels", "top", "eval", "results", "test")
)


class DataFile:
    def __init__(self, path: Path, classes: int, channels: int) -> None:
        self._options, self._classes, self._channels = read_options(path), classes, channels
        if "difficult" in self._options.options:
            raise self._options.error("difficult", "is not supported. Remove the line.")
        require_spelt(self._options, _KEYS)
        if self._options.integer("classes", classes) != classes:
            warn(f"{self._options.where('classes')} is ignored: the network has classes={classes}.")

    def has(self, key: str) -> bool:
        return key in self._options.options

    def names(self) -> list[str] | None:
        return read_names(self._find("names"), self._classes) if self.has("names") else None

    def images(self, key: str) -> DetectionSet:
        return DetectionSet(self._find(key), self._classes, self._channels, keep=key == "train")

    def _find(self, key: str) -> Path:
        options = self._options
        if not self.has(key):
            raise options.error(None, f"has no {key}. Add a line {key} = path/to/list.txt")
        entry = options.text(key)
        if path := locate(entry, options.path) or locate(entry.strip("\"'"), options.path):
            return path
        raise options.error(
            key,
            f"is found neither from the working directory nor from {options.path.parent}. "
            "Correct the path.",
        )
