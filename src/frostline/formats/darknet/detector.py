"""Find objects with a Darknet detector, and score it on a labelled set."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from frostline.data.detection import DetectionSet
from frostline.data.images import Pixels, letterbox, resize, to_tensor, unletterbox
from frostline.engine.engine import Engine
from frostline.errors import FormatError
from frostline.formats.darknet.head_sections import suppression
from frostline.formats.darknet.network import Network
from frostline.tasks.precision import Tally
from frostline.tasks.suppression import detections

_THRESH_FOR_MAP = 0.005
_IMAGES_AT_ONCE = 8


class Detector:
    """The loader's settings and the kind of suppression come from the last head alone."""

    def __init__(self, network: Network) -> None:
        if not network.head_names:
            raise FormatError(
                f"{network.path}: has no [yolo] or [region] head, and this command is for "
                "detectors. In Python, fl.load() and fl.fit() take any network."
            )
        self.network, self.last_head = network, network.sections[int(network.head_names[-1])]
        self.classes = network.heads[-1].classes
        for name, head in zip(network.head_names, network.heads, strict=True):
            if head.classes != self.classes:
                raise network.sections[int(name)].error(
                    "classes", f"differs from the last head's {self.classes}. Make them agree."
                )
        if network.channels not in (1, 3):
            raise network.net.error("channels", "cannot be read from images. Use 1 or 3.")
        self.letter_box = network.net.flag("letter_box")
        self.suppression = suppression(self.last_head)

    @torch.no_grad()
    def detect(self, engine: Engine, images: Sequence[Pixels], thresh: float) -> list[Tensor]:
        """For each image, rows of x, y, w, h, score, class. Boxes are not clipped to it."""
        network, fit = self.network, letterbox if self.letter_box else resize
        batch = torch.stack([fit(to_tensor(pixels), *network.size) for pixels in images])
        raws = as_tuple(engine(batch, outputs=network.head_inputs))
        heads = zip(network.heads, raws, strict=True)
        decoded = [head.decode(raw, network.size) for head, raw in heads]
        all_boxes, all_scores = (torch.cat(parts, 1) for parts in zip(*decoded, strict=True))
        found = []
        for pixels, boxes, scores in zip(images, all_boxes, all_scores, strict=True):
            if self.letter_box:
                boxes = unletterbox(boxes, (pixels.shape[1], pixels.shape[0]), network.size)
            found.append(detections(boxes, scores, thresh, self.suppression))
        return found

    def tally(self, engine: Engine, data: DetectionSet, iou_thresh: float = 0.5) -> Tally:
        """Processes share out the images."""

        def look(start: int) -> list[Any]:
            indices = range(start, min(len(data), start + _IMAGES_AT_ONCE))
            found = self.detect(engine, [data.pixels(i) for i in indices], _THRESH_FOR_MAP)
            return [rows.tolist() for rows in found]

        tally = Tally(self.classes, iou_thresh)
        parts = engine._replicas.shared_out(range(0, len(data), _IMAGES_AT_ONCE), look)
        for rows, boxes in zip(chain.from_iterable(parts), data.boxes, strict=True):
            tally.add(torch.tensor(rows).view(-1, 6), torch.from_numpy(boxes))
        return tally


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
