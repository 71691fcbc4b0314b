"""`eval` and `predict`, for Darknet's detectors and classifiers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from frostline.cli.output import Outcome, say
from frostline.codecs.columns import table
from frostline.codecs.files import require_file
from frostline.codecs.labels import read_names
from frostline.codecs.problems import Problems
from frostline.data.drawing import save_with_boxes
from frostline.data.images import Pixels, read_image
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.errors import FormatError, some, warn
from frostline.formats.darknet.classifier import Classifier
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.detector import Detector
from frostline.formats.darknet.scoring import Scoring
from frostline.formats.darknet.tasks import Task, open_network, task_of
from frostline.plan.rules import Freeze
from frostline.plan.seeding import seeded
from frostline.tasks.precision import CONFIDENT


class Finding(NamedTuple):
    kind: int
    label: str
    score: float
    box: tuple[float, float, float, float] | None = None
    """Left, top, width and height in pixels. A classifier has none."""

    def facts(self, image: Path) -> dict[str, Any]:
        box = self.box and [round(side, 2) for side in self.box]
        return {"image": str(image), "label": self.label, "score": self.score, "box": box}


def open_task(net: Path, weights: Path | None, device: str, fast: bool) -> tuple[Task, Engine]:
    """With all of it frozen, the whole network takes the fast path."""
    where = choose_device(device)
    with seeded(0):
        task = task_of(network := open_network(net, weights))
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
    classes = [
        {"name": name, "images": part.images, "top1": part.top(1)}
        for name, part in zip(names, found.by_class(len(names)), strict=True)
    ]
    rows = [(str(one["name"]), str(one["images"]), f"{one['top1']:.4f}") for one in classes]
    total = ", ".join(f"top-{count} {found.top(count):.4f}" for count in sorted({1, top}))
    text = f"{table([('class', 'images', 'top-1'), *rows], '<>>')}\n\n"
    facts = {**found.scores(top), "images": len(images), "classes": classes}
    return Outcome(f"{text}Accuracy: {total} on {len(images)} images", facts)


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


def best_classes(chances: Tensor, names: Sequence[str], thresh: float) -> list[Finding]:
    scores, kinds = chances.sort(descending=True, stable=True)
    count = max(1, int((scores > thresh).sum()))
    each = zip(kinds[:count].tolist(), scores[:count].tolist(), strict=True)
    return [Finding(kind, names[kind], score) for kind, score in each]


def look(
    task: Task, engine: Engine, pixels: Pixels, names: Sequence[str], thresh: float
) -> list[Finding]:
    """By falling score. A classifier's best class is there whatever its score."""
    if isinstance(task, Classifier):
        return best_classes(task.scores(engine, [pixels])[0], names, thresh)
    (rows,), (height, width) = task.detect(engine, [pixels], thresh), pixels.shape[:2]
    found = []
    for x, y, w, h, score, kind in sorted(rows.tolist(), key=lambda row: -row[4]):
        box = (x - w / 2) * width, (y - h / 2) * height, w * width, h * height
        found.append(Finding(int(kind), names[int(kind)], score, box))
    return found


def draw(image: Path, found: Sequence[Finding], target: Path) -> None:
    """A classifier's best class labels the whole picture."""
    pixels = read_image(image)
    whole = 0, 0, pixels.shape[1], pixels.shape[0]
    shown = [one for place, one in enumerate(found) if one.box or not place]
    marks = [(f"{one.label} {one.score:.2f}", one.kind, one.box or whole) for one in shown]
    save_with_boxes(pixels, marks, target)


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
    targets = _targets(images, save) if save else {}
    task, engine = open_task(net, weights, device, fast)
    classifies = isinstance(task, Classifier)
    labels = read_names(names, task.classes, classifies) if names else numbered(task)
    found: list[dict[str, Any]] = []
    for image in images:
        own = look(task, engine, read_image(image, task.network.channels), labels, thresh)
        found += [one.facts(image) for one in own]
        if save:
            draw(image, own, targets[image])
            say(f"Saved {targets[image]}")
    sides = () if classifies else ("left", "top", "width", "height")
    lines = [("image", "label", "score", *sides)]
    lines += [
        (one["image"], one["label"], f"{one['score']:.2f}", *(f"{v:.0f}" for v in one["box"] or ()))
        for one in found
    ]
    nothing = f"Nothing found with a score above {thresh}."
    return Outcome(table(lines, "<<>" + ">" * len(sides)) if found else nothing, found)


def _targets(images: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each picture goes: never over an input, nor over another result."""
    taken = {image.resolve() for image in images}
    targets = {}
    for image in dict.fromkeys(images):
        targets[image] = folder / f"{image.stem}.boxes.jpg"
        if targets[image].resolve() in taken:
            raise FormatError(
                f"{image}: its picture would overwrite {targets[image]}, which this command also "
                "reads or writes. Give images with distinct names, or run it once for each folder."
            )
        taken.add(targets[image].resolve())
    return targets
