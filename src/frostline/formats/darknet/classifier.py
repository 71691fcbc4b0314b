"""Classify images with a Darknet network that has no head, and score it on a labelled set."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from frostline.data.classification import ClassificationSet
from frostline.data.images import Pixels, centre_cut
from frostline.engine.engine import Engine
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.scoring import Scoring
from frostline.run.job import Validate
from frostline.tasks.classes import Accuracy, rank

_IMAGES_AT_ONCE = 16


class Classifier:
    def __init__(self, network: Network) -> None:
        network.require_images()
        self.network = network
        self.classes = math.prod(network.shapes[int(network.output_names[0])])

    def files(self, data: Path) -> DataFile:
        """Its `classes` must be the network's."""
        network = self.network
        files = DataFile(data, self.classes, network.channels)
        if (wanted := files.options.integer("classes", self.classes, least=1)) != self.classes:
            problem = f"gives {self.classes} classes, but {files.options.where('classes')}."
            for layer in network.class_layers:
                section = network.sections[layer]
                key = "filters" if section.name == "convolutional" else "output"
                if network.shapes[layer][0] == self.classes:
                    raise section.error(key, f"{problem} Set {key}={wanted}, or correct that.")
            raise network.sections[-1].error(None, f"{problem} Make them agree.")
        return files

    def images(self, files: DataFile, key: str, keep: bool) -> ClassificationSet:
        return files.with_classes(key, keep)

    def names(self, files: DataFile) -> list[str] | None:
        """For display."""
        return files.names("names" if files.has("names") else "labels", may_have_more=True)

    @torch.no_grad()
    def scores(self, engine: Engine, images: Sequence[Pixels]) -> Tensor:
        """`[image, class]`."""
        batch = torch.stack([centre_cut(pixels, *self.network.size) for pixels in images])
        return engine(batch).flatten(1).float().cpu()

    def accuracy(self, engine: Engine, data: ClassificationSet) -> Accuracy:
        """Processes share out the images."""

        def judge(indices: range) -> list[list[int]]:
            scores = self.scores(engine, [data.pixels(index) for index in indices])
            each = zip((data.kinds[index] for index in indices), scores, strict=True)
            return [[own[0], rank(row, own[0])] for own, row in each if own]

        parts = engine._replicas.shared_out(data.runs(_IMAGES_AT_ONCE), judge)
        return Accuracy([outcome for part in parts for outcome in part], len(data))

    def validation(self, files: DataFile, data: ClassificationSet, scoring: Scoring) -> Validate:
        top = files.top
        return lambda engine: self.accuracy(engine, data).scores(top)
