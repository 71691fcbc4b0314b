"""`eval` and `predict`, for Darknet's detectors and classifiers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from frostline.cli import findings
from frostline.cli.findings import Finding, best_classes
from frostline.cli.output import Outcome
from frostline.codecs.columns import table
from frostline.codecs.files import require_file
from frostline.codecs.labels import read_names
from frostline.codecs.problems import Problems
from frostline.data.images import Pixels, in_pixels, read_image
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.errors import FormatError, some, warn
from frostline.formats.darknet.classifier import Classifier
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.detector import Detector
from frostline.formats.darknet.scoring import Scoring
from frostline.formats.darknet.tasks import Task, open_trained, task_of
from frostline.plan.rules import Freeze
from frostline.plan.seeding import seeded
from frostline.tasks.precision import CONFIDENT


def open_task(net: Path, weights: Path | None, device: str, fast: bool) -> tuple[Task, Engine]:
    """With all of it frozen, the whole network takes the fast path."""
    where = choose_device(device)
    with seeded(0):
        task = task_of(network := open_trained(net, weights))
    if fresh := network.fresh_layers:
        warn(f"{weights} has nothing for layers {some(fresh)}, which keep random values.")
    return task, Engine(network, [Freeze("*")], device=where, fast=fast).eval()


def evaluate(net: Path, weights: Path, data: Path | None, device: str, fast: bool) -> Outcome:
    if data is None:
        raise FormatError(f"{net}: a .cfg does not name its images. Add --data FILE.data.")
    task, engine = open_task(net, weights, device, fast)
    files = task.files(data)
    if isinstance(task, Classifier):
        return accuracy(task, engine, files, files.top)
    return precision(task, engine, files, Scoring(), CONFIDENT)


def precision(
    detector: Detector, engine: Engine, files: DataFile, scoring: Scoring, thresh: float
) -> Outcome:
    names, images = _valid_list(detector, files)
    scores = detector.tally(engine, images, scoring.iou_thresh).scores(scoring.points, thresh)
    each = list(zip(names, scores.labels, scores.average_precisions, strict=True))
    measure, key = f"AP@{scoring.iou_thresh:g}", scoring.name.removeprefix("m")
    rows = [("class", "labels", measure), *((n, str(count), f"{ap:.4f}") for n, count, ap in each)]
    text = (
        f"{table(rows, '<>>')}\n\nm{measure} {scores.mean:.4f} on {len(images)} images\n"
        f"At scores above {thresh}: precision {scores.precision:.3f}, "
        f"recall {scores.recall:.3f}, F1 {scores.f1:.3f}"
    )
    facts = {
        scoring.name: scores.mean,
        "precision": scores.precision,
        "recall": scores.recall,
        "f1": scores.f1,
        "images": len(images),
        "classes": [{"name": name, "labels": count, key: ap} for name, count, ap in each],
    }
    return Outcome(text, facts)


def accuracy(classifier: Classifier, engine: Engine, files: DataFile, top: int) -> Outcome:
    names, images = _valid_list(classifier, files)
    found = classifier.accuracy(engine, images)
    return findings.accuracy(found, names, found.scores(top))


def _valid_list(task: Task, files: DataFile) -> tuple[list[str], Any]:
    problems, names, images = Problems(), None, None
    with problems.noting():
        names = task.names(files)
    with problems.noting():
        images = task.images(files, "valid", keep=False)
    problems.require_none()
    return names or numbered(task), images


def numbered(task: Task) -> list[str]:
    return [str(kind) for kind in range(task.classes)]


def look(
    task: Task, engine: Engine, pixels: Pixels, names: Sequence[str], thresh: float
) -> list[Finding]:
    """By falling score. A classifier's best class is there whatever its score."""
    if isinstance(task, Classifier):
        return best_classes(task.scores(engine, [pixels])[0], names, thresh)
    (rows,) = task.detect(engine, [pixels], thresh)
    return [
        Finding(int(kind), names[int(kind)], score, in_pixels(box, pixels.shape))
        for *box, score, kind in sorted(rows.tolist(), key=lambda row: -row[4])
    ]


def predict(
    net: Path,
    images: Sequence[Path],
    weights: Path,
    *,
    names: Path | None,
    thresh: float,
    save: Path | None,
    device: str,
    fast: bool,
) -> Outcome:
    for image in images:
        require_file(image, "image")
    task, engine = open_task(net, weights, device, fast)
    classifies = isinstance(task, Classifier)
    labels = read_names(names, task.classes, classifies) if names else numbered(task)

    def look_at(image: Path) -> list[Finding]:
        return look(task, engine, read_image(image, task.network.channels), labels, thresh)

    return findings.of_images(images, look_at, save, thresh)
