"""Read a net or a solver and its data as training would, and report every problem."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from frostline.codecs.columns import table
from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import require_file
from frostline.codecs.tensor_files import require_finite
from frostline.plan.rng import seeded
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.files import kept_layers
from frostline.sources.caffe.labels import SourceStats
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.network import Net
from frostline.sources.caffe.opening import lay_out, read_net
from frostline.sources.caffe.python_layers import PythonLayers
from frostline.sources.caffe.rules import require_trainable, review, rules
from frostline.sources.caffe.task import CaffeTask
from frostline.sources.caffe.test_nets import TestNets
from frostline.sources.caffe.weights import LoadReport, load_weights
from frostline.tasks.base import Summary


def check(
    net: Path, data: Path | None, weights: Path | None, python_layers: PythonLayers
) -> Summary:
    """Check a solver's training and test nets, or both phases of a net, with all of their data."""
    (train, solver), errors = read_net(net, "TRAIN", python_layers), ErrorList()
    stats: list[SourceStats] = []
    with errors.catching():
        layout = lay_out(train, data)
    errors.require_none(most=None)
    with seeded(0):
        model, files, loaded = Net(layout), list[Path](), None
    with errors.catching():
        files = [require_file(weights, "weights file")] if weights else files
        files = files or (solver.weights() if solver else [])
        loaded = _finite_weights(model, files) if files else None
    with errors.catching():
        settings = solver.settings if solver else None
        plan = review(model, rules(model, settings), settings)
        if solver:
            solver.extent()
            require_trainable(model, plan, set(loaded.new if loaded else ()))
    with errors.catching():
        stats += _check_data(layout, data, errors)
    with errors.catching(), seeded(0):
        if solver:
            stats += TestNets(solver, model, [], 0, errors).check(errors, None)
        else:
            test = train._replace(state=train.state._replace(phase="TEST"))
            if set(kept_layers(*test[:2])).difference(kept_layers(*train[:2])):
                stats += _check_data(lay_out(test), None, errors)
    errors.require_none(most=None)
    layers, parameters = len(layout.layers), sum(tensor.numel() for tensor in model.parameters())
    lines = [f"{layout.net.path}: {layers} layers and {parameters:,} parameters in training."]
    facts: dict[str, Any] = {"layers": layers, "parameters": parameters}
    if loaded:
        lines, facts = lines + loaded.lines(), facts | loaded._asdict()
    more_lines, more_facts = _class_counts(stats)
    return "\n".join([*lines, *more_lines]), facts | more_facts


def _finite_weights(net: Net, files: Sequence[Path]) -> LoadReport:
    loaded = load_weights(net, files)
    require_finite(files[-1], net.state_dict(), "snapshot")
    return loaded


def _check_data(layout: Layout, data: Path | None, errors: ErrorList) -> list[SourceStats]:
    if data is None and any(feeder.type == "Input" for feeder in layout.feeders):
        return []
    extra_labels = CaffeTask(layout).extra_labels
    return DataLayers(layout, (0,), data, errors).check(errors, extra_labels=extra_labels)


def _class_counts(stats: Sequence[SourceStats]) -> tuple[list[str], dict[str, Any]]:
    sets = list({one.source: one for one in stats}.values())
    lines = [f"{one.source}: {one.samples:,} samples." for one in sets]
    labelled = [one for one in sets if one.counts]
    labels = sorted({label for one in labelled for label in one.counts})
    rows = [("class", *(Path(one.source).name for one in labelled))]
    rows += [(str(label), *(str(s.counts[label]) for s in labelled)) for label in labels]
    lines += ["", table(rows, "<" + ">" * len(labelled)), ""] if labels else []
    classes = [{"name": str(n), **{s.source: s.counts[n] for s in labelled}} for n in labels]
    return lines, {"images": {s.source: s.samples for s in sets}, "classes": classes}
