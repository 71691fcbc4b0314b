"""`eval`, `predict`, `explain` and `check` for Caffe's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from frostline.cli.findings import Finding, best_classes, of_images
from frostline.cli.output import Outcome
from frostline.cli.training import selectors
from frostline.codecs.columns import table
from frostline.codecs.files import require_file
from frostline.codecs.labels import read_names
from frostline.codecs.problems import Problems
from frostline.codecs.tensor_files import require_finite
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.errors import some, warn
from frostline.formats.caffe.classifier import Classifier, warn_if_unprepared
from frostline.formats.caffe.feeding import Feed, Survey
from frostline.formats.caffe.files import kept_layers
from frostline.formats.caffe.layout import Layout
from frostline.formats.caffe.network import Net
from frostline.formats.caffe.opening import lay_out, stated
from frostline.formats.caffe.record import probe
from frostline.formats.caffe.rules import require_trainable, review, rules
from frostline.formats.caffe.scoring import Scorer, scores, spare_classes
from frostline.formats.caffe.testing import Tests
from frostline.formats.caffe.weights import Loaded, is_checkpoint, load_weights
from frostline.plan.rules import Freeze, Rule
from frostline.plan.seeding import seeded
from frostline.plan.selectors import Named

_Report = tuple[list[str], dict[str, Any]]


def evaluate(net: Path, weights: Path, data: Path | None, device: str, fast: bool) -> Outcome:
    """Over the whole of the test net's data, or of `data`."""
    layout, problems = lay_out(stated(net, "TEST")[0], data), Problems()
    where = choose_device(device)
    engine, feed = _engine(layout, weights, where, fast), Feed(layout, (0,), data, problems)
    feed.survey(problems, spare=spare_classes(layout))
    problems.require_none()
    if data and not is_checkpoint(data):
        warn_if_unprepared(layout.feeders[0])
    scorer, total = Scorer(layout, feed, engine), len(feed.readers[0])
    limit = total if layout.of_one_sample() else None
    with torch.no_grad(), seeded(0, [where]):
        tallies = engine._replicas.shared_out(
            range(-(-total // feed.batch_size)), lambda number: scorer.tally(number, where, limit)
        )
    found, count = scores(tallies)
    if not found:
        raise layout.net.error(None, "it has no score to report. Add an Accuracy or a loss layer.")
    rows = [(name, f"{value:.4f}") for name, value in found.items()]
    return Outcome(f"{table(rows, '<>')}\n\nOn {count:,} images.", found | {"images": count})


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
    """For each image its best class, and any others above `thresh`."""
    layout = lay_out(stated(net, "TEST")[0])
    classifier = Classifier(layout)
    count, engine = classifier.classes, _engine(layout, weights, choose_device(device), fast)
    labels = read_names(names, count, True) if names else [str(kind) for kind in range(count)]

    def look(image: Path) -> list[Finding]:
        return best_classes(classifier.probabilities(engine, image), labels, thresh)

    return of_images(images, look, save, thresh)


def explain(net: Path, freeze: Sequence[str]) -> Outcome:
    train, solver = stated(net, "TRAIN")
    settings, layout = solver.settings if solver else None, lay_out(train)
    with seeded(0):
        model = Net(layout)
    plan = rules(model, settings, selectors(freeze))
    review(model, plan, settings)
    explanation = Engine(model, plan, parallel=False).explain(*probe(layout))
    text = str(explanation)
    if solver is None:
        note = "With no solver given, the rate shown is lr_mult and the decay is decay_mult."
        text = f"{text}\n{note}"
        explanation.data["notes"].append(note)
    return Outcome(text, explanation.data)


def check(net: Path, data: Path | None, weights: Path | None) -> Outcome:
    """A solver's training and test nets, or both phases of a net, with all of their data."""
    (train, solver), problems = stated(net, "TRAIN"), Problems()
    surveys: list[Survey] = []
    with problems.noting():
        layout = lay_out(train, data)
    problems.require_none(most=None)
    with seeded(0):
        model, files, loaded = Net(layout), list[Path](), None
    with problems.noting():
        files = [require_file(weights, "weights file")] if weights else files
        files = files or (solver.weights() if solver else [])
        loaded = _sound_weights(model, files) if files else None
    with problems.noting():
        settings = solver.settings if solver else None
        plan = review(model, rules(model, settings), settings)
        if solver:
            solver.extent()
            require_trainable(model, plan, set(loaded.new if loaded else ()))
    with problems.noting():
        surveys += _surveys(layout, data, problems)
    with problems.noting(), seeded(0):
        if solver:
            surveys += Tests(solver, model, [], 0, problems).survey(problems, None)
        else:
            test = train._replace(state=train.state._replace(phase="TEST"))
            if set(kept_layers(*test)).difference(kept_layers(*train)):
                surveys += _surveys(lay_out(test), None, problems)
    problems.require_none(most=None)
    layers, parameters = len(layout.layers), sum(tensor.numel() for tensor in model.parameters())
    lines = [f"{layout.net.path}: {layers} layers and {parameters:,} parameters in training."]
    facts: dict[str, Any] = {"ok": True, "layers": layers, "parameters": parameters}
    if loaded:
        lines, facts = lines + loaded.lines(), facts | loaded._asdict()
    more_lines, more_facts = _class_counts(surveys)
    return Outcome("\n".join([*lines, *more_lines, "No problems found."]), facts | more_facts)


def _engine(layout: Layout, weights: Path, where: torch.device, fast: bool) -> Engine:
    """Frozen, so that it takes the fast path, but for layers that the file keeps as in training."""
    with seeded(0):
        net = Net(layout)
    if new := load_weights(net, [require_file(weights, "weights file")]).new:
        warn(f"{weights} has nothing for layers {some(new)}, which keep their fillers' values.")
    fixed = tuple(n for n, m in net.named_children() if not getattr(m, "as_in_training", False))
    held: list[Rule] = [Freeze(Named(fixed))] if fixed else []
    return Engine(net, held, device=where, fast=fast).eval()


def _sound_weights(net: Net, files: Sequence[Path]) -> Loaded:
    loaded = load_weights(net, files)
    require_finite(files[-1], net.state_dict(), "snapshot")
    return loaded


def _surveys(layout: Layout, data: Path | None, problems: Problems) -> list[Survey]:
    if data is None and any(feeder.type == "Input" for feeder in layout.feeders):
        return []
    return Feed(layout, (0,), data, problems).survey(problems, spare=spare_classes(layout))


def _class_counts(surveys: Sequence[Survey]) -> _Report:
    sets = list({survey.source: survey for survey in surveys}.values())
    lines = [f"{survey.source}: {survey.samples:,} samples." for survey in sets]
    labelled = [survey for survey in sets if survey.counts]
    labels = sorted({label for survey in labelled for label in survey.counts})
    rows = [("class", *(Path(survey.source).name for survey in labelled))]
    rows += [(str(label), *(str(s.counts[label]) for s in labelled)) for label in labels]
    lines += ["", table(rows, "<" + ">" * len(labelled)), ""] if labels else []
    classes = [{"name": str(n), **{s.source: s.counts[n] for s in labelled}} for n in labels]
    return lines, {"images": {s.source: s.samples for s in sets}, "classes": classes}
