"""What a run records for its report and for TensorBoard."""

import base64
import json
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from frostline.run.movement import distance, sketch
from frostline.run.preview import PredictionPreview
from tests.parallel.ranks import results
from tests.run.test_resuming import crash_at, fit, metrics, model
from tests.support import FIXTURES, TRAIN_ALL, batches, net


def stats(folder):
    return [json.loads(line) for line in (folder / "diary.jsonl").read_text().splitlines()]


def moves(folder):
    return {line["step"]: line["moved"] for line in stats(folder) if "moved" in line}


def share(before, after):
    start, end = (
        torch.cat([p.detach().flatten() for p in m.parameters()]) for m in (before, after)
    )
    return float((end - start).norm() / start.norm())


CHANGES = {
    "noise": lambda w: torch.randn_like(w),
    "shift": lambda w: torch.ones_like(w),
    "rank one": lambda w: torch.randn(len(w), 1) * torch.rand(w.shape[1]),
    "one row": lambda w: torch.zeros_like(w).index_fill(0, torch.tensor([300]), 1),
}


@pytest.mark.parametrize("kind", CHANGES)
@pytest.mark.parametrize("columns", [1, 512, 1021])
def test_a_sketch_gives_the_distance_for_any_shape_of_change(kind, columns):
    weight, bias = torch.randn(700, columns), torch.randn(9)
    change = 1e-3 * CHANGES[kind](weight)
    found = distance(sketch([weight, bias]), sketch([weight + change, bias]))
    assert found == pytest.approx(float(change.norm()), rel=1e-3 if columns == 1 else 0.08)


def test_a_stored_sketch_still_gives_the_stored_distance():
    folder = FIXTURES / "formats" / "run-2-report"
    origin = next(line["origins"]["3"] for line in stats(folder) if "origins" in line)
    start = np.frombuffer(base64.b64decode(origin["sketch"]), "<f4")
    end = sketch(
        fl.load(folder / "net.cfg", folder / "final.weights").get_submodule("3").parameters()
    )
    assert distance(start, end) / origin["length"] == pytest.approx(moves(folder)[6]["3"], rel=0.01)


def test_frozen_unmoved_adapting_and_small_are_told_apart(tmp_path):
    torch.manual_seed(1)
    start = net()
    torch.manual_seed(1)
    trained = net()
    rules = [TRAIN_ALL, fl.Freeze("stem.0"), fl.Freeze("stem.1", stats="adapt")]
    rules += [fl.Freeze("body", until=2), fl.Optimize("neck.0", fl.SGD(0.0))]
    fit(tmp_path, 4, batches(4), [*rules, fl.Optimize("head", fl.SGD(1e-5))], trained)
    found = moves(tmp_path)
    assert found[2].keys() == {"stem.1", "neck.0", "neck.1", "head"}
    assert (found[4]["stem.1"], found[4]["neck.0"]) == ("statistics", "unmoved")
    for name in ("body.0", "body.1", "neck.1", "head"):
        wanted = share(start.get_submodule(name), trained.get_submodule(name))
        assert found[4][name] == pytest.approx(wanted, rel=0.01), name
    assert not any("stem.0" in line.get("origins", ()) for line in stats(tmp_path))


def test_a_killed_run_goes_on_with_the_same_distances_and_events(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"checkpoint_every": 2, "validate_every": 2, "tensorboard": True}
    options["validate"] = lambda engine: {"top1": engine.steps / 16}
    fit(tmp_path / "whole", 6, **options | {"tensorboard": False})
    with pytest.raises(ZeroDivisionError):
        fit(out := tmp_path / "run", 6, loss=crash_at(6), **options)
    assert metrics(out)[-1]["step"] == 3
    with (out / "diary.jsonl").open("a") as file:
        file.write('{"step": 4, "mov')
    fit(out, 6, **options)
    spans = [(line["since"], line["step"]) for line in stats(out) if "since" in line]
    assert [step for since, until in spans for step in range(since, until)] == list(range(6))
    assert all(
        moves(out)[6][name] == v
        for name, v in moves(tmp_path / "whole")[6].items()
        if v != "unmoved"
    )
    assert moves(out)[6]["head"] > 0
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    losses = [(x["step"], pytest.approx(x["loss"])) for x in metrics(out) if "loss" in x]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == losses
    scores = [(event.step, event.value) for event in events.Scalars("validation/top1")]
    assert scores == [(2, 0.125), (4, 0.25), (6, 0.375)]
    assert not (tmp_path / "whole" / "tensorboard").exists()


def test_tensorboard_without_its_extra_or_a_folder_is_refused(tmp_path, monkeypatch):
    with pytest.raises(fl.FrostlineError, match="Give it as out="):
        fit(None, resume=False, tensorboard=True)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(fl.FrostlineError, match=r"pip install .*\[tensorboard\]"):
        fit(tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()


def on_a_rank(rank, out):
    return fit(out, 3, rules=[TRAIN_ALL, fl.Freeze("stem")], network=(made := model()))[
        0
    ].steps, made.head.state_dict()


def test_rank_0_records_for_several_processes(tmp_path):
    (_, weights), _ = results(2, on_a_rank, tmp_path)
    (head := nn.Linear(6, 3)).load_state_dict(weights)
    assert moves(tmp_path)[3]["head"] == pytest.approx(share(model().head, head), rel=0.01)
    assert len(json.loads((tmp_path / "samples.json").read_text())["samples"]) == 3


def test_each_task_gets_its_own_time(tmp_path, monkeypatch):
    now = [0]

    def takes(seconds, result=None):
        now[0] += seconds
        return result

    def data():
        yield from (takes(1, batch) for batch in batches(2))

    def loss(output, target):
        output.register_hook(lambda _: takes(100))
        return takes(10, F.cross_entropy(output, target))

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    fit(tmp_path, 2, data(), loss=loss, accumulate=1, validate=lambda _: takes(1000, {}))
    spent = Counter()
    for line in stats(tmp_path):
        spent.update(line.get("seconds", {}))
    assert +spent == {"set-up": 1, "data": 1, "forward": 20, "backward": 200, "validation": 1000}


def test_failing_samples_are_a_warning_and_other_data_has_none(tmp_path, cli, monkeypatch):
    rows = [(torch.randn(4, 3), torch.tensor([0, 1, 2, 0]))]
    fit(tmp_path / "rows", 1, rows, TRAIN_ALL, nn.Linear(3, 3))
    assert not (tmp_path / "rows" / "samples.json").exists()
    monkeypatch.setattr(PredictionPreview, "samples", lambda *_: 1 / 0)
    with pytest.warns(fl.FrostlineWarning, match="no sample predictions: ZeroDivisionError"):
        fit(tmp_path / "run", 1)
    assert cli("verify", tmp_path / "run", "--json").data["finished"]
