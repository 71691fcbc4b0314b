"""A list of images with box labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from frostline.codecs.labels import Boxes, find_labels, read_boxes
from frostline.codecs.problems import Problems
from frostline.data.listing import ImageList, entries, spellings
from frostline.errors import some, warn

_NO_BOXES: Boxes = np.zeros((0, 5), dtype=np.float32)


class DetectionSet(ImageList):
    """Paths in the lists may also start from the folders of `holders`. `difficult` is a second
    list, line for line, whose labels count neither for nor against a detector."""

    def __init__(
        self,
        listing: Path,
        classes: int,
        channels: int,
        keep: bool = True,
        holders: Sequence[Path] = (),
        difficult: Path | None = None,
    ) -> None:
        problems = Problems()
        super().__init__(listing, channels, keep, holders, problems)
        self.classes = classes
        files = [find_labels(path) for path in self.paths]
        self.boxes = [self._read(file, problems) for file in files]
        unlabelled = [path for path, file in zip(self.paths, files, strict=True) if not file]
        if unlabelled and not any(files):
            problems.add(
                f"{listing}: no image has a label file. Put each beside its image, as in "
                f"{unlabelled[0].with_suffix('.txt')}; an empty one means no objects."
            )
        elif unlabelled:
            warn(f"{listing}: no label file, so no objects, for {some(map(str, unlabelled))}.")
        self.difficult = [_NO_BOXES] * len(self)
        if difficult:
            with problems.noting():
                self.difficult = self._read_difficult(difficult, holders, problems)
        problems.require_none()

    def counts(self) -> list[int]:
        """The boxes of each class."""
        kinds = np.concatenate([boxes[:, 0] for boxes in self.boxes]).astype(np.int64)
        return np.bincount(kinds, minlength=self.classes).tolist()

    def _read(self, file: Path | None, problems: Problems) -> Boxes:
        with problems.noting():
            return read_boxes(file, self.classes) if file else _NO_BOXES
        return _NO_BOXES

    def _read_difficult(
        self, listing: Path, holders: Sequence[Path], problems: Problems
    ) -> list[Boxes]:
        """Its lines only lead to label files: the images that they name need not exist."""
        folders = Path(), listing.parent, *(holder.parent for holder in holders)
        lines, own = (
            [line for _, line in entries(path) if line[0] not in "#;"]
            for path in (listing, self.listing)
        )
        if len(lines) != len(own):
            problems.add(
                f"{listing}: has {len(lines)} lines, and {self.listing} has {len(own)}. "
                "Give one line for each image, in the same order."
            )
        files = []
        for line in lines:
            images = (f / s.replace("\\", "/") for s in spellings(line) for f in folders)
            files.append(next(filter(None, map(find_labels, images)), None))
        if lacking := [line[:200] for line, file in zip(lines, files, strict=True) if not file]:
            warn(f"{listing}: no label file, so no difficult objects, for {some(lacking)}.")
        return [self._read(file, problems) for file in files]
