import json
import shutil

import pytest

import frostline as fl
from frostline.proof.ledger import Ledger, contradictions
from frostline.run.verify import _departures_from_plan
from frostline.sources.darknet.rules import rules
from tests.support import FIXTURES

CHECKPOINT = "checkpoints/step-00000006.safetensors"


@pytest.fixture
def run(tmp_path):
    """A run folder in format 1. Every later version must still open it."""
    return shutil.copytree(FIXTURES / "formats" / "run-1", tmp_path / "moved")


def test_format_1_opens_whole(run, cli):
    result = cli("verify", run, "--json")
    assert result.status == 0
    assert (result.data["frozen_throughout"], result.data["moved"]) == (12, 2)
    assert result.data["probe"].startswith("reproduced")
    assert cli("diff", run / "final.weights", run / CHECKPOINT, "--json").data["breaches"] == []
    network = fl.load(run / "net.cfg")
    engine = fl.Engine(network, rules(network))
    engine.load(run / CHECKPOINT)
    final = fl.load(run / "net.cfg", run / "final.weights")
    assert engine.steps == 6
    assert all(a.equal(b) for a, b in zip(network.parameters(), final.parameters(), strict=True))
    assert engine._updater.state()["3.conv.weight"]["momentum_buffer"].any()


def flip(offset):
    return lambda data: data[:offset] + bytes([data[offset] ^ 1]) + data[offset:][1:]


def without_line(number):
    def tamper(data):
        lines = data.splitlines(keepends=True)
        del lines[number]
        return b"".join(lines)

    return tamper


@pytest.mark.parametrize(
    ("name", "tamper", "finding"),
    [
        ("final.weights", flip(100), "frozen tensor 0.conv.weight differs"),
        ("final.weights", flip(52), "frozen tensor 0.norm.running_mean differs"),
        ("final.weights", flip(-4), "tensor 3.conv.weight differs"),
        ("final.weights", flip(12), "not the file that the run wrote"),
        ("final.weights", lambda data: data[:-40], "cannot be read"),
        ("final.weights", None, "final.weights is missing"),
        (CHECKPOINT, flip(-1), "not the file that the run wrote"),
        (CHECKPOINT, None, "is missing"),
        ("net.cfg", lambda data: data.replace(b"leaky", b"relu"), "answers the probe differently"),
        ("run.json", lambda data: data.replace(b'"0.conv.weight",', b""), "not the plan"),
        ("run.json", None, "run.json is missing"),
        ("ledger.jsonl", lambda data: data.replace(b'"step": 6', b'"step": 7'), "edited"),
        ("ledger.jsonl", without_line(0), "edited"),
        ("ledger.jsonl", without_line(-1), "no record of it"),
        ("ledger.jsonl", lambda data: b"", "not the plan"),
        ("ledger.jsonl", lambda data: data[:-9], "cannot be read"),
    ],
)
def test_tampering_is_a_breach(run, cli, name, tamper, finding):
    if tamper:
        (run / name).write_bytes(tamper((run / name).read_bytes()))
    else:
        (run / name).unlink()
    result = cli("verify", run)
    assert result.status == 1
    assert finding in result.out


def test_an_unfinished_run_is_verified_as_far_as_it_goes(run, cli):
    (run / "final.weights").unlink()
    (run / "ledger.jsonl").write_bytes(without_line(-1)((run / "ledger.jsonl").read_bytes()))
    result = cli("verify", run)
    assert result.status == 0
    assert "has not finished" in result.out


def test_no_run_and_a_newer_format_are_bad_input(run, cli):
    assert cli("verify", run / "checkpoints").status == 2
    (run / "run.json").write_text(json.dumps({"format": 99}))
    assert "Upgrade" in cli("verify", run).err


def test_a_ledger_is_held_against_itself_and_the_plan():
    ledger = Ledger()
    ledger.add("start", 0, {"a": "1", "b": "1"}, {})
    ledger.add("change", 5, {}, {"a": "1", "b": "2"})
    ledger.add("end", 9, {}, {"a": "3", "b": "3"})
    assert contradictions(ledger.entries) == ["b was frozen at step 0 and differs at step 5"]
    plan = [{"step": 0, "frozen": ["a"]}, {"step": 5, "frozen": []}]
    assert not list(_departures_from_plan(plan, ledger.entries))
    plan[1]["step"] = 6
    assert "a frozen at step 5" in next(_departures_from_plan(plan, ledger.entries))
