"""Open the sets that a network trains and is scored on, and say what was understood of them."""

from collections.abc import Sequence
from pathlib import Path

from frostline.codecs.error_list import ErrorList
from frostline.data.datasets.detection import DetectionSet
from frostline.data.datasets.image_list import ImageList
from frostline.errors import FormatError, some, warn
from frostline.sources.darknet.data_file import DataFile
from frostline.sources.darknet.tasks import DarknetTask, Detector


class DataSets:
    """Reads `--data`, and `--valid` in place of its validation set. Problems go to `errors`."""

    def __init__(
        self,
        task: DarknetTask,
        files: DataFile,
        valid: Path | None,
        keys: Sequence[str],
        errors: ErrorList,
    ) -> None:
        self._task, self._files = task, files
        self.names: list[str] | None = None
        self.sets: dict[str, ImageList] = {}
        with errors.catching():
            self.names = task.class_names(files)
        for key in keys:
            with errors.catching():
                source, part = self._other(valid) if valid and key == "valid" else (files, key)
                self.sets[key] = task.dataset(source, part, keep=key == "train")

    def summary(self) -> list[str]:
        task, names = self._task, f" ({some(self.names)})" if self.names else ""
        kind = "detection" if isinstance(task, Detector) else "classification"
        sizes = ", ".join(f"{_count(len(s), 'image')} in {key}" for key, s in self.sets.items())
        lines = [f"Task: {kind}, with {_count(task.class_count, 'class', 'es')}{names}."]
        lines += [f"{self._files.path}: {sizes}."]
        lines += [f"  {key} is {_describe(images)}." for key, images in self.sets.items()]
        if unused := self._files.unused():
            lines.append(f"  Not used: {some(unused)}.")
        return lines + ["  There is no validation set."] * (
            "valid" not in self.sets and not self._files.has("valid")
        )

    def _other(self, valid: Path) -> tuple[DataFile, str]:
        other = self._task.valid_file(valid, self._files)
        names = self._task.class_names(other)
        if names and self.names and names != self.names:
            raise FormatError(
                f"{valid}: has the classes {some(names)}, but {self._files.path} has "
                f"{some(self.names)}. Export both with the same classes, in the same order."
            )
        return other, scored_key(other)


def scored_key(files: DataFile) -> str:
    """Return "valid", or "train" if that is all there is, as in the export of one set."""
    if files.has("valid") or not files.has("train"):
        return "valid"
    if not files.is_one_set:
        warn(f"{files.path}: has no valid, so the images of its train are scored.")
    return "train"


def _describe(images: ImageList) -> str:
    if not isinstance(images, DetectionSet):
        return str(images.listing)
    empty = sum(not len(boxes) for boxes in images.boxes)
    without = f", and {_count(empty, 'image')} without any" if empty else ""
    return f"{images.listing}, with {_count(sum(images.counts()), 'box', 'es')}{without}"


def _count(number: int, thing: str, plural: str = "s") -> str:
    return f"{number:,} {thing}{plural * (number != 1)}"
