"""`check`: read a Darknet network and its data as training would, and report every problem."""

from pathlib import Path
from typing import Any

from frostline.cli.output import Outcome
from frostline.codecs.columns import table
from frostline.codecs.files import require_file
from frostline.codecs.problems import Problems
from frostline.codecs.tensor_files import require_finite
from frostline.data.detection import DetectionSet
from frostline.errors import some, warn
from frostline.formats.darknet.job import Recipe
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.rules import rules
from frostline.formats.darknet.tasks import Task, open_network, task_of
from frostline.formats.darknet.weights import load_weights
from frostline.formats.request import Request

_Report = tuple[list[str], dict[str, Any]]


def check(net: Path, data: Path | None, weights: Path | None) -> Outcome:
    network, problems = open_network(net), Problems()
    parameters = sum(tensor.numel() for tensor in network.parameters())
    (width, height), layers = network.size, len(network.sections)
    lines = [
        f"{net}: {layers} layers and {parameters:,} parameters, for images of "
        f"{width} x {height} x {network.channels}."
    ]
    facts: dict[str, Any] = {"ok": True, "layers": layers, "parameters": parameters}
    reports = []
    if weights is not None:
        with problems.noting():
            reports.append(_weights(network, weights))
    with problems.noting():
        rules(network)
    with problems.noting():
        if network.head_names or data is not None:
            task = task_of(network)
            if data is not None:
                reports.append(_data(task, data, problems))
    problems.require_none(most=None)
    for more_lines, more_facts in reports:
        lines, facts = lines + more_lines, facts | more_facts
    return Outcome("\n".join([*lines, "No problems found."]), facts)


def _weights(network: Network, path: Path) -> _Report:
    load_weights(network, require_file(path, "weights file"))
    require_finite(path, network.state_dict())
    fresh = network.fresh_layers
    cover = f"nothing for layers {some(fresh)}" if fresh else "all layers"
    line = f"{path}: {cover}; {network.seen:,} images seen."
    return [line], {"seen": network.seen, "fresh_layers": fresh}


def _data(task: Task, path: Path, problems: Problems) -> _Report:
    files = task.files(path)
    names, sets = [str(kind) for kind in range(task.classes)], {}
    with problems.noting():
        names = task.names(files) or names
    keys = [key for key in ("train", "valid") if files.has(key)] or ["train"]
    if "train" in keys:
        with problems.noting():
            Recipe(task, Request(net=task.network.path))
    for key in keys:
        with problems.noting():
            sets[key] = task.images(files, key, keep=False)
    counts = {key: images.counts() for key, images in sets.items()}
    unit = "boxes" if any(isinstance(s, DetectionSet) for s in sets.values()) else "images"
    for key, each in counts.items():
        if absent := [name for name, count in zip(names, each, strict=True) if not count]:
            warn(f"{sets[key].listing}: has no {unit} of {some(absent)}.")
    classes = [
        {"name": name, **{key: each[kind] for key, each in counts.items()}}
        for kind, name in enumerate(names)
    ]
    rows = [("class", *(f"{key} {unit}" for key in sets))]
    rows += [tuple(map(str, row.values())) for row in classes]
    sizes = {key: len(images) for key, images in sets.items()}
    listed = ", ".join(f"{size:,} images in {key}" for key, size in sizes.items())
    lines = [f"{path}: {listed}.", "", table(rows, "<" + ">" * len(sets)), ""]
    return lines, {"images": sizes, "classes": classes}
