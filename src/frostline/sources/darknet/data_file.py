"""Read a .data file, which says where a network's lists, class names and backups are, or the export
of a labelling tool in its place."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from frostline.codecs.cfg import Option, Section, read_options
from frostline.codecs.error_list import ErrorList
from frostline.codecs.labels import read_names
from frostline.codecs.text import read_text
from frostline.data.datasets.classification import ClassificationSet
from frostline.data.datasets.detection import DetectionSet
from frostline.data.datasets.detection_exports import describing_file, is_export, read_export
from frostline.data.datasets.folders import images_in, walk
from frostline.data.datasets.image_list import find, find_in, find_moved, listed_images
from frostline.errors import FormatError, some, warn
from frostline.sources.darknet.keys import require_spelt

_KEYS = "classes train valid difficult names labels backup top eval results test map leaves"
_ALIASES = {"training": "train", "val": "valid", "validation": "valid"}  # CVAT writes its subsets.
_LISTS = (".txt", ".list")
_OTHER_FORMATS = {
    ".zip": "is an archive. Unpack it, and give the folder",
    **dict.fromkeys(
        (".json", ".jsonl", ".xml", ".csv", ".tsv", ".parquet"),
        "is not read for a detector. Export the data in a YOLO format",
    ),
}


def backup_folder(path: Path) -> Path:
    """Return the folder for backups. As in Darknet, it starts from the working directory."""
    if is_export(path := describing_file(path)):
        return Path("backup")
    entry = read_options(path).text("backup").partition(" #")[0]
    folder = Path(entry.strip("\"' ").replace("\\", "/") or "backup")
    is_gone = folder.is_absolute() and not os.path.isdir(folder.parent)  # noqa: PTH112
    moved = find_moved(str(folder), path, is_there=os.path.isdir) if is_gone else None
    return moved.path if moved else folder


class DataFile:
    is_one_set = False
    """If so, it describes some images, and does not say what they are for."""

    def __init__(
        self,
        path: Path,
        classes: int,
        channels: int,
        options: Section | None = None,
        from_flag: str | None = None,
    ) -> None:
        """`from_flag` is a key whose path the command line gave, and not the file."""
        self.path, self._classes, self._channels = path, classes, channels
        self._from_flag = from_flag
        self.options = options or read_options(path)
        keys = self.options.options
        for alias, key in _ALIASES.items():
            if alias in keys and key not in keys:
                keys[key] = keys.pop(alias)
        require_spelt(self.options, frozenset(_KEYS.split()))
        self._root = path.parent if any(path.parent.glob("obj_*_data")) else None
        """CVAT's paths mean the folder of its export, whatever the working directory holds."""

    def has(self, key: str) -> bool:
        return key in self.options.options

    def unused(self) -> list[str]:
        """Return the sets that have not been read."""
        return []

    @property
    def top(self) -> int:
        """The number of a classifier's best classes that are shown and scored."""
        return self.options.integer("top", 1, least=1)

    def names(self, key: str = "names", may_have_more: bool = False) -> list[str] | None:
        return (
            read_names(self.find_file(key), self._classes, may_have_more) if self.has(key) else None
        )

    def with_valid(self, listing: Path) -> "DataFile":
        """Return the same data with another list to score."""
        keys = {key: value for key, value in self.options.options.items() if key != "difficult"}
        options = Section(self.path, 1, "", keys | {"valid": Option(str(listing), 1)})
        return DataFile(self.path, self._classes, self._channels, options, from_flag="valid")

    def with_boxes(self, key: str, keep: bool, class_map: Sequence[int] = ()) -> DetectionSet:
        """Read the list that the key names. With `keep`, decoded images stay in memory."""
        difficult = (
            self.find_file("difficult") if key == "valid" and self.has("difficult") else None
        )
        about = self._classes, self._channels, keep, [self.path], difficult
        return DetectionSet(self.find_file(key), *about, root=self._root, class_map=class_map)

    def with_classes(self, key: str, keep: bool) -> ClassificationSet:
        labels = read_names(self.find_file("labels"), self._classes, may_have_more=True)
        return ClassificationSet(self.find_file(key), labels, self._channels, keep, [self.path])

    def find_file(self, key: str) -> Path:
        options, entry = self.options, self.options.text(key)
        if not self.has(key):
            raise options.error(None, f"has no {key}. Add a line {key} = path/to/{key}.txt")
        if found := (self._root and find_in(self._root, entry)) or find(entry, self.path):
            beside = self.path.parent / found[0]
            is_other = os.path.isfile(beside) and not beside.samefile(found[1])  # noqa: PTH113
            if is_other and key != self._from_flag:
                warn(
                    f"{options.where(key)} is read from the working directory, as in Darknet. "
                    f"If {beside} is meant, run the command from another folder."
                )
            return found[1]
        if moved := find_moved(entry, self.path):
            warn(f"{options.where(key)} is not there, so {moved.path} is read.")
            return moved.path
        raise options.error(
            key,
            f"is found neither from the working directory nor from {self.path.parent}. "
            "Correct the path.",
        )


class ExportedData(DataFile):
    """Stands for the .data file that a folder, a data.yaml or a lone list of images lacks."""

    def __init__(self, path: Path, classes: int, channels: int) -> None:
        super().__init__(path, classes, channels, Section(path, 1, ""))
        self._export, self._read = read_export(path), set[str]()
        self.is_one_set = len(self._export.splits) == 1

    def has(self, key: str) -> bool:
        return self._split(key) is not None

    def unused(self) -> list[str]:
        return [name for name in self._export.splits if name not in self._read]

    def names(self, key: str = "names", may_have_more: bool = False) -> list[str] | None:
        names = self._export.names
        if names and len(names) != self._classes:
            raise FormatError(
                f"{self._export.names_file}: has {len(names)} classes ({some(names)}), but the "
                f"network has {self._classes}. Set classes={len(names)} in each head of the .cfg; "
                "`frostline check` then says which layers must follow."
            )
        return names

    def with_boxes(self, key: str, keep: bool, class_map: Sequence[int] = ()) -> DetectionSet:
        if (split := self._split(key)) is None:
            raise FormatError(
                f"{self.path}: has no {key} set, only {some(self._export.splits)}. Give the "
                "folder of the one that is meant."
            )
        self._read.add(split)
        places, errors, images = self._export.splits[split], ErrorList(), list[Path]()
        for place in places:
            if place.is_dir():
                images += images_in(walk(place))
            else:
                listed = listed_images(place, [self.path], errors, place.parent)
                images += [path for _, _, path in listed]
        errors.require_none()
        listing = places[0] if len(places) == 1 else self.path
        about = self._classes, self._channels, keep
        return DetectionSet(listing, *about, exported=images, class_map=class_map)

    def _split(self, key: str) -> str | None:
        finders = {"train": self._export.train, "valid": self._export.valid}
        return finders[key]() if key in finders else None


def detection_data(path: Path, classes: int, channels: int) -> DataFile:
    path = describing_file(path)
    if not is_export(path) and (why := _OTHER_FORMATS.get(path.suffix.lower())):
        raise FormatError(f"{path}: {why}.")
    kind = ExportedData if is_export(path) or is_list(path) else DataFile
    return kind(path, classes, channels)


def is_list(path: Path) -> bool:
    """Tell a list of images from a .data file, which may have any name."""
    if path.suffix.lower() not in _LISTS:
        return False
    return not re.search(r"(?im)^\s*(classes|train|valid|names)\s*=", read_text(path, "list"))
