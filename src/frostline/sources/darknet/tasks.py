"""The two tasks of a .cfg: a network with a head detects, and any other classifies."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.data.datasets.classification import ClassificationSet
from frostline.data.datasets.detection import DetectionSet
from frostline.data.datasets.image_list import ImageList
from frostline.data.images import centre_cut, letterbox, read_image, resize, to_tensor, unletterbox
from frostline.data.pipeline import Batch, LoadBatch, Pair, Pipeline, each_key
from frostline.errors import warn
from frostline.sources.darknet.class_files import read_map
from frostline.sources.darknet.data_file import DataFile, detection_data, is_list
from frostline.sources.darknet.head_sections import suppression
from frostline.sources.darknet.network import Network
from frostline.sources.darknet.objective import Objective, as_tuple
from frostline.tasks.base import Annotation, Task
from frostline.tasks.classification import ClassificationTask, annotation, rank
from frostline.tasks.detection import Candidates, DetectionTask


class DarknetTask(Task):
    """Adds how Darknet reads a task's data, and how it prepares images that are not trained on."""

    network: Network
    class_count: int
    images_per_batch: int
    images_in_report: int
    unit: str
    """`check` counts the labels as these."""

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.network)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return self.objective(outputs, targets)

    def batches(self, images: ImageList) -> list[LoadBatch]:
        return self.pipeline(images.__getitem__).batches(range(len(images)), self.images_per_batch)

    def for_files(self, paths: Sequence[Path]) -> list[LoadBatch]:
        """Return the image files in batches."""
        channels, size = self.network.channels, self.images_per_batch
        return self.pipeline(lambda path: (read_image(path, channels), ())).batches(paths, size)

    def pipeline(self, read: Callable[[Any], Pair]) -> Pipeline:
        return Pipeline(each_key(read), self._fit, lambda xs, ys: (torch.stack(list(xs)), ys))

    @abstractmethod
    def _fit(self, sample: Pair, rng: None) -> Pair:
        """Bring a sample's image to the network's size."""

    @abstractmethod
    def data_file(self, path: Path) -> DataFile: ...

    def valid_file(self, path: Path, files: DataFile) -> DataFile:
        """Open what `--valid` names. A list has the classes of the training data's `files`."""
        return files.with_valid(path) if is_list(path) else self.data_file(path)

    @abstractmethod
    def dataset(self, files: DataFile, key: str, keep: bool) -> ImageList: ...

    @abstractmethod
    def class_names(self, files: DataFile) -> list[str] | None: ...


class Detector(DarknetTask, DetectionTask):
    """The loader's settings and the kind of suppression come from the last head alone."""

    images_per_batch, images_in_report, unit = 8, 6, "boxes"

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.last_head = network, network.sections[int(network.head_names[-1])]
        self.class_count = network.heads[-1].classes
        for name, head in zip(network.head_names, network.heads, strict=True):
            if head.classes != self.class_count:
                raise network.sections[int(name)].error(
                    "classes", f"differs from the last head's {self.class_count}. Make them agree."
                )
        network.require_images()
        self.letter_box = network.net.flag("letter_box")
        self.suppression = suppression(self.last_head)

    def data_file(self, path: Path) -> DataFile:
        """Open the file. As in Darknet, the count of classes that matters is the head's."""
        files = detection_data(path, self.class_count, self.network.channels)
        if files.options.integer("classes", self.class_count) != self.class_count:
            where = files.options.where("classes")
            warn(f"{where} is ignored: the network has classes={self.class_count}.")
        return files

    def dataset(self, files: DataFile, key: str, keep: bool) -> DetectionSet:
        return files.with_boxes(key, keep, read_map(self.last_head, self.class_count) or ())

    def class_names(self, files: DataFile) -> list[str] | None:
        return files.names()

    def infer(self, model: Callable[..., Any], batch: Batch) -> list[Candidates]:
        network, found = self.network, []
        raws = as_tuple(model(*batch.inputs.args, outputs=network.head_inputs))
        for boxes, scores, (*_, shape) in zip(*network.decode(raws), batch.targets, strict=True):
            if self.letter_box:
                boxes = unletterbox(boxes, (shape[1], shape[0]), network.size)
            found.append(Candidates(boxes, scores, shape))
        return found

    def _fit(self, sample: Pair, rng: None) -> Pair:
        (pixels, labels), fit = sample, letterbox if self.letter_box else resize
        return fit(to_tensor(pixels), *self.network.size), (*labels, pixels.shape)


class Classifier(DarknetTask, ClassificationTask):
    """An image may have any number of classes. It is scored by its first."""

    images_per_batch, images_in_report, unit = 16, 12, "images"

    def __init__(self, network: Network) -> None:
        super().__init__()
        network.require_images()
        self.network = network
        self.class_count = math.prod(network.shapes[int(network.output_names[0])])

    def data_file(self, path: Path) -> DataFile:
        """Open the file, whose `classes` must be the network's."""
        network, count = self.network, self.class_count
        files = DataFile(path, count, network.channels)
        if (wanted := files.options.integer("classes", count, least=1)) != count:
            problem = f"gives {count} classes, but {files.options.where('classes')}."
            for layer in network.class_layers:
                section = network.sections[layer]
                key = "output" if section.name == "connected" else "filters"
                if network.shapes[layer][0] == count:
                    raise section.error(key, f"{problem} Set {key}={wanted}, or correct that.")
            raise network.sections[-1].error(None, f"{problem} Make them agree.")
        self.top = files.top
        return files

    def dataset(self, files: DataFile, key: str, keep: bool) -> ClassificationSet:
        return files.with_classes(key, keep)

    def class_names(self, files: DataFile) -> list[str] | None:
        return files.names("names" if files.has("names") else "labels", may_have_more=True)

    def probabilities(self, outputs: Any) -> Tensor:
        return outputs.flatten(1).float().cpu()

    def measure(self, outputs: Any, targets: Any) -> dict[str, Any]:
        each = zip(targets, self.probabilities(outputs), strict=True)
        return {"ranks": [[own[0], rank(row, own[0])] for own, row in each if own]}

    def annotate(self, outputs: Any, targets: Any) -> list[Annotation]:
        each = zip(targets, self.probabilities(outputs), strict=True)
        return [annotation(own, row, self.classes) for own, row in each]

    def _fit(self, sample: Pair, rng: None) -> Pair:
        return centre_cut(sample[0], *self.network.size), sample[1]


def task_of(network: Network) -> Detector | Classifier:
    return Detector(network) if network.head_names else Classifier(network)
