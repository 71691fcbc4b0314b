"""The command `eval`, and what the commands that predict share with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from frostline.cli.output import Output
from frostline.data.drawing import save_with_boxes
from frostline.data.images import read_image
from frostline.engine.devices import choose_device
from frostline.engine.managed import ManagedEngine
from frostline.plan.rng import seeded
from frostline.recipes.experiment import open_trained
from frostline.run import evaluation
from frostline.sources.experiment import Inference
from frostline.tasks.base import Label, Summary


def evaluate(
    net: Path,
    weights: Path | None,
    data: Path | None,
    device: str,
    fast: bool,
    inputs: Sequence[str] = (),
    target: str | None = None,
) -> Output:
    experiment, weights = open_trained(net, weights, inputs, target)
    choose_device(device)
    return Output(*score(experiment.for_evaluation(weights, data), device, fast))


def score(inference: Inference, device: str, fast: bool) -> Summary:
    engine, task = engine_for(inference, device, fast), inference.task
    with seeded(0, [choose_device(device)]):
        return task.describe(*evaluation.measure(task, inference.batches, engine))


def engine_for(inference: Inference, device: str, fast: bool) -> ManagedEngine:
    where = choose_device(device)
    return ManagedEngine(inference.model, inference.rules, device=where, fast=fast).eval()


def as_json(label: Label, file: Path | str) -> dict[str, Any]:
    box = label.box and [round(side, 2) for side in label.box]
    return {"image": str(file), "label": label.name, "score": label.score, "box": box}


def draw(image: Path, labels: Sequence[Label], target: Path) -> None:
    """Save the image with its boxes. A classifier's best class labels the whole image."""
    pixels = read_image(image)
    whole = 0, 0, pixels.shape[1], pixels.shape[0]
    shown = [one for place, one in enumerate(labels) if one.box or not place]
    marks = [(f"{one.name} {one.score:.2f}", one.class_id, one.box or whole) for one in shown]
    save_with_boxes(pixels, marks, target)
