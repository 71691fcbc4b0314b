"""Find objects with a Darknet detector, and score it on a labelled set."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.data.detection import DetectionSet
from frostline.data.images import Pixels, letterbox, resize, to_tensor, unletterbox
from frostline.engine.engine import Engine
from frostline.errors import warn
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.head_sections import suppression
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.objective import as_tuple
from frostline.formats.darknet.scoring import Scoring
from frostline.run.job import Validate
from frostline.tasks.precision import Tally
from frostline.tasks.suppression import detections

_THRESH_FOR_MAP = 0.005
_IMAGES_AT_ONCE = 8


class Detector:
    """The loader's settings and the kind of suppression come from the last head alone."""

    def __init__(self, network: Network) -> None:
        self.network, self.last_head = network, network.sections[int(network.head_names[-1])]
        self.classes = network.heads[-1].classes
        for name, head in zip(network.head_names, network.heads, strict=True):
            if head.classes != self.classes:
                raise network.sections[int(name)].error(
                    "classes", f"differs from the last head's {self.classes}. Make them agree."
                )
        network.require_images()
        self.letter_box = network.net.flag("letter_box")
        self.suppression = suppression(self.last_head)

    def files(self, data: Path) -> DataFile:
        """The count of classes that matters is the head's."""
        files = DataFile(data, self.classes, self.network.channels)
        if files.options.integer("classes", self.classes) != self.classes:
            where = files.options.where("classes")
            warn(f"{where} is ignored: the network has classes={self.classes}.")
        return files

    def images(self, files: DataFile, key: str, keep: bool) -> DetectionSet:
        return files.with_boxes(key, keep)

    def names(self, files: DataFile) -> list[str] | None:
        return files.names()

    @torch.no_grad()
    def detect(self, engine: Engine, images: Sequence[Pixels], thresh: float) -> list[Tensor]:
        """For each image, rows of x, y, w, h, score, class. Boxes are not clipped to it."""
        network, fit = self.network, letterbox if self.letter_box else resize
        batch = torch.stack([fit(to_tensor(pixels), *network.size) for pixels in images])
        raws = as_tuple(engine(batch, outputs=network.head_inputs))
        all_boxes, all_scores = network.decode(raws)
        found = []
        for pixels, boxes, scores in zip(images, all_boxes, all_scores, strict=True):
            if self.letter_box:
                boxes = unletterbox(boxes, (pixels.shape[1], pixels.shape[0]), network.size)
            found.append(detections(boxes, scores, thresh, self.suppression))
        return found

    def tally(self, engine: Engine, data: DetectionSet, iou_thresh: float = 0.5) -> Tally:
        """Processes share out the images."""

        def look(indices: range) -> list[Any]:
            found = self.detect(engine, [data.pixels(i) for i in indices], _THRESH_FOR_MAP)
            return [rows.tolist() for rows in found]

        tally = Tally(self.classes, iou_thresh)
        found = chain.from_iterable(engine._replicas.shared_out(data.runs(_IMAGES_AT_ONCE), look))
        for rows, *labels in zip(found, data.boxes, data.difficult, strict=True):
            tally.add(torch.tensor(rows).view(-1, 6), *map(torch.from_numpy, labels))
        return tally

    def validation(self, files: DataFile, data: DetectionSet, scoring: Scoring) -> Validate:
        def validate(engine: Engine) -> dict[str, float]:
            tally = self.tally(engine, data, scoring.iou_thresh)
            return {scoring.name: tally.scores(scoring.points).mean}

        return validate
