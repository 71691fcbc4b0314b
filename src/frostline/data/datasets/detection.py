"""Read a list of images whose boxes stand in label files, as Darknet has them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from frostline.codecs.error_list import ErrorList
from frostline.codecs.labels import Boxes, find_labels, read_boxes
from frostline.data.datasets.image_list import ImageList, entries, listed_images, spellings
from frostline.data.images import Pixels
from frostline.errors import some, warn

_NO_BOXES: Boxes = np.zeros((0, 5), dtype=np.float32)


class DetectionSet(ImageList):
    """`difficult` is a second list, line for line, whose labels count neither for nor against a
    detector. `exported` are the images of a labelling tool's export, in place of the list's; their
    labels may be polygons. `class_map` has the network's class for each class of the labels."""

    def __init__(
        self,
        listing: Path,
        classes: int,
        channels: int,
        keep: bool = True,
        holders: Sequence[Path] = (),
        difficult: Path | None = None,
        *,
        root: Path | None = None,
        exported: Sequence[Path] | None = None,
        class_map: Sequence[int] = (),
    ) -> None:
        errors = ErrorList()
        if exported is None:
            images = listed_images(listing, holders, errors, root)
        elif not (images := [(0, str(path), path) for path in exported]):
            errors.add(f"{listing}: has no images. Export the data with its images.")
        super().__init__(listing, images, channels, keep, errors)
        self.classes, self._has_polygons = classes, exported is not None
        self._class_map = np.array(class_map or range(classes))
        files = [find_labels(path) for path in self.paths]
        self.boxes = [self._read(file, errors) for file in files]
        unlabelled = [path for path, file in zip(self.paths, files, strict=True) if not file]
        if unlabelled and not any(files):
            errors.add(
                f"{listing}: no image has a label file. Put each beside its image, as in "
                f"{unlabelled[0].with_suffix('.txt')}; an empty one means no objects. Export "
                "in a YOLO format: COCO's .json and Pascal VOC's .xml are not read."
            )
        elif unlabelled:
            warn(f"{listing}: no label file, so no objects, for {some(map(str, unlabelled))}.")
        self.difficult = [_NO_BOXES] * len(self)
        if difficult:
            with errors.catching():
                self.difficult = self._read_difficult(difficult, holders, errors)
        errors.require_none()

    def __getitem__(self, index: int) -> tuple[Pixels, tuple[Boxes, Boxes]]:
        return self.pixels(index), (self.boxes[index], self.difficult[index])

    def counts(self) -> list[int]:
        classes = np.concatenate([boxes[:, 0] for boxes in self.boxes]).astype(np.int64)
        return np.bincount(classes, minlength=self.classes).tolist()

    def _read(self, file: Path | None, errors: ErrorList) -> Boxes:
        if file:
            with errors.catching():
                boxes = read_boxes(file, len(self._class_map), self._has_polygons)
                boxes[:, 0] = self._class_map[boxes[:, 0].astype(int)]
                return boxes
        return _NO_BOXES

    def _read_difficult(
        self, listing: Path, holders: Sequence[Path], errors: ErrorList
    ) -> list[Boxes]:
        """Read the label files that the list leads to. The images that it names need not exist."""
        folders = Path(), listing.parent, *(holder.parent for holder in holders)
        lines, own = (
            [line for _, line in entries(path) if line[0] not in "#;"]
            for path in (listing, self.listing)
        )
        if len(lines) != len(own):
            errors.add(
                f"{listing}: has {len(lines)} lines, and {self.listing} has {len(own)}. "
                "Give one line for each image, in the same order."
            )
        files = []
        for line in lines:
            images = (f / s.replace("\\", "/") for s in spellings(line) for f in folders)
            files.append(next(filter(None, map(find_labels, images)), None))
        if lacking := [line[:200] for line, file in zip(lines, files, strict=True) if not file]:
            warn(f"{listing}: no label file, so no difficult objects, for {some(lacking)}.")
        return [self._read(file, errors) for file in files]
