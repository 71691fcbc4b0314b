"""What `predict` and `eval` print, whatever the kind of network."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from frostline.cli.output import Outcome, say
from frostline.codecs.columns import table
from frostline.data.drawing import save_with_boxes
from frostline.data.images import read_image
from frostline.errors import FormatError
from frostline.tasks.classes import Accuracy


class Finding(NamedTuple):
    kind: int
    label: str
    score: float
    box: tuple[float, float, float, float] | None = None
    """Left, top, width and height in pixels. A classifier has none."""

    def facts(self, image: Path) -> dict[str, Any]:
        box = self.box and [round(side, 2) for side in self.box]
        return {"image": str(image), "label": self.label, "score": self.score, "box": box}


def best_classes(chances: Tensor, names: Sequence[str], thresh: float) -> list[Finding]:
    scores, kinds = chances.sort(descending=True, stable=True)
    count = max(1, int((scores > thresh).sum()))
    each = zip(kinds[:count].tolist(), scores[:count].tolist(), strict=True)
    return [Finding(kind, names[kind], score) for kind, score in each]


def of_images(
    images: Sequence[Path], look: Callable[[Path], list[Finding]], save: Path | None, thresh: float
) -> Outcome:
    targets = _targets(images, save) if save else {}
    found: list[dict[str, Any]] = []
    for image in images:
        own = look(image)
        found += [one.facts(image) for one in own]
        if save:
            draw(image, own, targets[image])
            say(f"Saved {targets[image]}")
    if not found:
        return Outcome(f"Nothing found with a score above {thresh}.", found)
    sides = ("left", "top", "width", "height") if found[0]["box"] else ()
    lines = [("image", "label", "score", *sides)]
    lines += [
        (one["image"], one["label"], f"{one['score']:.2f}", *(f"{v:.0f}" for v in one["box"] or ()))
        for one in found
    ]
    return Outcome(table(lines, "<<>" + ">" * len(sides)), found)


def accuracy(found: Accuracy, names: Sequence[str], scores: Mapping[str, float]) -> Outcome:
    classes = [
        {"name": name, "images": part.images, "top1": part.top(1)}
        for name, part in zip(names, found.by_class(len(names)), strict=True)
    ]
    rows = [(str(one["name"]), str(one["images"]), f"{one['top1']:.4f}") for one in classes]
    total = ", ".join(f"{name.replace('top', 'top-')} {v:.4f}" for name, v in scores.items())
    text = f"{table([('class', 'images', 'top-1'), *rows], '<>>')}\n\n"
    facts = {**scores, "images": found.images, "classes": classes}
    return Outcome(f"{text}Accuracy: {total} on {found.images} images", facts)


def draw(image: Path, found: Sequence[Finding], target: Path) -> None:
    """A classifier's best class labels the whole picture."""
    pixels = read_image(image)
    whole = 0, 0, pixels.shape[1], pixels.shape[0]
    shown = [one for place, one in enumerate(found) if one.box or not place]
    marks = [(f"{one.label} {one.score:.2f}", one.kind, one.box or whole) for one in shown]
    save_with_boxes(pixels, marks, target)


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
