"""Read a .cfg and its data as training would, and report every problem."""

from pathlib import Path
from typing import Any

from frostline.codecs.columns import table
from frostline.codecs.error_list import ErrorList
from frostline.codecs.tensor_files import require_finite
from frostline.errors import some, warn
from frostline.run.config import TrainConfig
from frostline.sources.darknet.data import DataSets
from frostline.sources.darknet.job import TrainingSettings
from frostline.sources.darknet.network import Network
from frostline.sources.darknet.opening import open_network
from frostline.sources.darknet.rules import rules
from frostline.sources.darknet.tasks import Classifier, Detector, task_of
from frostline.sources.darknet.weights import load_weights
from frostline.tasks.base import Summary, numbered

_Report = tuple[list[str], dict[str, Any]]


def check(net: Path, data: Path | None, weights: Path | None, valid: Path | None = None) -> Summary:
    network, errors = open_network(net), ErrorList()
    parameters = sum(tensor.numel() for tensor in network.parameters())
    (width, height), layers = network.size, len(network.sections)
    lines = [
        f"{net}: {layers} layers and {parameters:,} parameters, for images of "
        f"{width} x {height} x {network.channels}."
    ]
    facts: dict[str, Any] = {"layers": layers, "parameters": parameters}
    reports = []
    if weights is not None:
        with errors.catching():
            reports.append(_weights(network, weights))
    with errors.catching():
        rules(network)
    with errors.catching():
        if network.head_names or data is not None:
            task = task_of(network)
            if data is not None:
                reports.append(_data(task, data, valid, errors))
    errors.require_none(most=None)
    for more_lines, more_facts in reports:
        lines, facts = lines + more_lines, facts | more_facts
    return "\n".join(lines), facts


def _weights(network: Network, path: Path) -> _Report:
    load_weights(network, path)
    require_finite(path, network.state_dict())
    fresh = network.fresh_layers
    cover = f"nothing for layers {some(fresh)}" if fresh else "all layers"
    line = f"{path}: {cover}; {network.seen:,} images seen."
    return [line], {"seen": network.seen, "fresh_layers": fresh}


def _data(
    task: Detector | Classifier, path: Path, valid: Path | None, errors: ErrorList
) -> _Report:
    files = task.data_file(path)
    keys = [key for key in ("train", "valid") if (valid and key == "valid") or files.has(key)]
    if keys != ["valid"]:
        with errors.catching():
            TrainingSettings(task, TrainConfig(net=task.network.path))
    data = DataSets(task, files, valid, keys or ["train"], errors)
    names, sets = data.names or numbered(task.class_count), data.sets
    counts = {key: images.counts() for key, images in sets.items()}
    for key, each in counts.items():
        if absent := [name for name, count in zip(names, each, strict=True) if not count]:
            warn(f"{sets[key].listing}: has no {task.unit} of {some(absent)}.")
    classes = [
        {"name": name, **{key: each[number] for key, each in counts.items()}}
        for number, name in enumerate(names)
    ]
    rows = [("class", *(f"{key} {task.unit}" for key in sets))]
    rows += [tuple(map(str, row.values())) for row in classes]
    sizes = {key: len(images) for key, images in sets.items()}
    lines = [*data.summary(), "", table(rows, "<" + ">" * len(sets)), ""]
    return lines, {"images": sizes, "classes": classes}
