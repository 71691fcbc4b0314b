"""`eval` and `predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from frostline.cli.output import Outcome, say
from frostline.codecs.columns import table
from frostline.codecs.files import require_file
from frostline.codecs.labels import read_names
from frostline.data.drawing import save_with_boxes
from frostline.data.images import read_image
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.errors import FormatError, some, warn
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.detector import Detector
from frostline.formats.loading import load
from frostline.plan.rules import Freeze
from frostline.plan.seeding import seeded
from frostline.tasks.precision import CONFIDENT


def _open(net: Path, weights: Path, device: str, fast: bool) -> tuple[Detector, Engine]:
    """With all of it frozen, the whole network takes the fast path."""
    where = choose_device(device)
    with seeded(0):
        network = load(net, weights)
    detector = Detector(network)
    unloaded = (name for name, _ in network.named_parameters() if name not in network.loaded)
    if fresh := dict.fromkeys(name.partition(".")[0] for name in unloaded):
        warn(f"{weights} has nothing for layers {some(fresh)}, which keep random values.")
    return detector, Engine(network, [Freeze("*")], device=where, fast=fast).eval()


def evaluate(net: Path, weights: Path, data: Path | None, device: str, fast: bool) -> Outcome:
    if data is None:
        raise FormatError(f"{net}: a .cfg does not name its images. Add --data FILE.data.")
    detector, engine = _open(net, weights, device, fast)
    files = DataFile(data, detector.classes, detector.network.channels)
    names = files.names() or [str(kind) for kind in range(detector.classes)]
    images = files.images("valid")
    scores = detector.tally(engine, images).scores()
    each = list(zip(names, scores.labels, scores.average_precisions, strict=True))
    rows = [("class", "labels", "AP@0.5"), *((n, str(count), f"{ap:.4f}") for n, count, ap in each)]
    text = (
        f"{table(rows, '<>>')}\n\nmAP@0.5 {scores.mean:.4f} on {len(images)} images\n"
        f"At scores above {CONFIDENT}: precision {scores.precision:.3f}, "
        f"recall {scores.recall:.3f}, F1 {scores.f1:.3f}"
    )
    facts = {
        "map50": scores.mean,
        "precision": scores.precision,
        "recall": scores.recall,
        "f1": scores.f1,
        "images": len(images),
        "classes": [{"name": name, "labels": count, "ap50": ap} for name, count, ap in each],
    }
    return Outcome(text, facts)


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
    detector, engine = _open(net, weights, device, fast)
    count = detector.classes
    labels = read_names(names, count) if names else [str(kind) for kind in range(count)]
    found: list[dict[str, Any]] = []
    for image in images:
        pixels = read_image(image, detector.network.channels)
        height, width = pixels.shape[:2]
        (rows,) = detector.detect(engine, [pixels], thresh)
        marks = []
        for x, y, w, h, score, kind in sorted(rows.tolist(), key=lambda row: -row[4]):
            box = (x - w / 2) * width, (y - h / 2) * height, w * width, h * height
            label, rounded = labels[int(kind)], [round(side, 2) for side in box]
            found.append({"image": str(image), "label": label, "score": score, "box": rounded})
            marks.append((f"{label} {score:.2f}", int(kind), box))
        if save:
            save_with_boxes(read_image(image), marks, targets[image])
            say(f"Saved {targets[image]}")
    lines: list[tuple[str, ...]] = [("image", "label", "score", "left", "top", "width", "height")]
    lines += [
        (one["image"], one["label"], f"{one['score']:.2f}", *(f"{v:.0f}" for v in one["box"]))
        for one in found
    ]
    text = table(lines, "<<>>>>>") if found else f"Nothing found with a score above {thresh}."
    return Outcome(text, found)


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
