"""Runs that the release stopped half-way go on to the result that the release reached."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import frostline as fl
from frostline.engine.checkpoint import Checkpoint
from tests.release import loops, stored_runs
from tests.release.playing import succeed
from tests.release.scenarios import HALF, STEPS

# Processors differ in their last bits.
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
NETWORKS = {".weights": "run/net.cfg", ".caffemodel": "run/net.prototxt"}

pytestmark = pytest.mark.skipif(
    not torch.backends.mkl.is_available(), reason="without MKL, dropout draws other masks"
)


def tensors(path):
    if path.suffix in NETWORKS:
        return dict(fl.load(NETWORKS[path.suffix], path).state_dict())
    return load_file(path)


def same_bytes(a, b):
    return a.numpy().tobytes() == b.numpy().tobytes()


def assert_holds(now, before):
    """Compare JSON, where keys may have been added and numbers may round differently."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert_holds(now[key], value)
    elif isinstance(before, list):
        for pair in zip(now, before, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(before, 1e-4, 1e-4) if type(before) is float else before)


@pytest.mark.parametrize("kind", stored_runs.KINDS)
def test_a_stored_run_goes_on_to_the_releases_result(kind):
    stored = stored_runs.folder_of(kind)
    stored_runs.prepare(kind)
    for copy in ("run", "twice"):
        shutil.copytree(stored / "run", copy)
    verdict = succeed("verify run --json").data
    assert (verdict["ok"], verdict["last_step"]) == (True, HALF)
    half = tensors(next(Path("run").glob("final.*")))

    final = stored_runs.train(kind)
    ours, reached = tensors(final), tensors(stored / f"reached{final.suffix}")
    torch.testing.assert_close(ours, reached, **CLOSE)
    plans = json.loads((stored / "run" / "run.json").read_text())["plan"]
    frozen = set.intersection(*(set(plan["frozen"]) for plan in plans))
    assert frozen and all(same_bytes(ours[name], reached[name]) for name in frozen)
    assert not all(torch.allclose(half[name], reached[name], 1e-3, 1e-3) for name in reached)

    stored_runs.train(kind, until=HALF + 1, out="twice")
    assert stored_runs.train(kind, out="twice").read_bytes() == final.read_bytes()
    assert not any(Checkpoint.read(path).skips_rows for path in Path("twice/checkpoints").iterdir())

    said, results = json.loads((stored / "said.json").read_text()), stored_runs.results(kind)
    # The probe's words say whether this processor rounds as the release's did, and the names of
    # the files in `frozen/` are digests.
    del said["verify"]["probe"], said["verify"]["files"]
    assert_holds(results, said)
    assert (results["verify"]["last_step"], results["verify"]["resumed"]) == (STEPS, 1)

    succeed(f"export {stored_runs.trained(kind)} --out exported.safetensors")
    torch.testing.assert_close(load_file("exported.safetensors"), ours, rtol=0, atol=0)
    report = succeed("report run --json").data
    # The samples of `fit` are not pictures, and the text model's run has no diary.
    assert report["ok"] and bool(report["missing"]) == (kind in ("fit", "recipe-text"))
    assert "<svg" in Path(report["report"]).read_text(encoding="utf-8")


def test_a_saved_engine_goes_on_to_the_releases_result():
    half, reached = (stored_runs.ENGINE / f"{name}.safetensors" for name in ("half", "reached"))
    loops.small_engine(start=half).save("whole")
    ours, reached = load_file("whole"), load_file(reached)
    torch.testing.assert_close({name: ours[name] for name in reached}, reached, **CLOSE)
    assert all(same_bytes(ours[name], reached[name]) for name in reached if name.startswith("0."))
    assert same_bytes(ours["3.2.weight"][0], reached["3.2.weight"][0])
    assert not torch.allclose(load_file(half)["3.2.weight"], reached["3.2.weight"], 1e-3, 1e-3)

    loops.small_engine(until=HALF + 1, start=half).save("between")
    loops.small_engine(start="between").save("twice")
    torch.testing.assert_close(load_file("twice"), ours, rtol=0, atol=0)


def test_an_engine_skips_rows_unless_its_file_is_from_before_that():
    loops.small_engine(until=1).save("new")
    engine = loops.small_engine(until=HALF + 1, start=stored_runs.ENGINE / "half.safetensors")
    engine.save("old")
    for name, skips_rows in (("new", True), ("old", False)):
        engine.load(name)
        engine.save("again")
        assert Checkpoint.read(Path("again")).skips_rows is skips_rows
