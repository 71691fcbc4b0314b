"""A few of a list's images with what the network makes of them, for a run's report."""

from collections.abc import Iterator, Sequence
from typing import Any

from frostline.data.classification import ClassificationSet
from frostline.data.detection import DetectionSet
from frostline.data.images import in_pixels
from frostline.engine.engine import Engine
from frostline.formats.darknet.classifier import Classifier
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.detector import Detector
from frostline.formats.darknet.tasks import Task
from frostline.run.samples import Label, Sample, likeliest, name_of, spread

_THRESH, _IMAGES_WITH_BOXES = 0.25, 6

Names = Sequence[str] | None


def samples(task: Task, files: DataFile, data: Any, engine: Engine) -> list[Sample]:
    if isinstance(task, Detector):
        return list(_detected(task, data, task.names(files), engine))
    return list(_classified(task, data, task.names(files), engine))


def _detected(task: Detector, data: DetectionSet, names: Names, engine: Engine) -> Iterator[Sample]:
    for index in spread(len(data), _IMAGES_WITH_BOXES):
        pixels = data.pixels(index)
        rows = task.detect(engine, [pixels], _THRESH)[0].tolist()
        yield Sample(
            picture=pixels,
            truth=[
                Label(name_of(int(kind), names), None, in_pixels(box, pixels.shape))
                for kind, *box in data.boxes[index].tolist()
            ],
            predictions=[
                Label(name_of(int(kind), names), score, in_pixels(box, pixels.shape))
                for *box, score, kind in sorted(rows, key=lambda row: -row[4])
            ],
            source=f"{data.listing.name}: {data.paths[index].name}",
        )


def _classified(
    task: Classifier, data: ClassificationSet, names: Names, engine: Engine
) -> Iterator[Sample]:
    for index in spread(len(data)):
        pixels = data.pixels(index)
        yield Sample(
            picture=pixels,
            truth=[Label(name_of(kind, names)) for kind in data.kinds[index]],
            predictions=likeliest(task.scores(engine, [pixels])[0], names),
            source=f"{data.listing.name}: {data.paths[index].name}",
        )
