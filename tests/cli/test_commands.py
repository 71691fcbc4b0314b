import json
import re
import struct
import subprocess
import sys

import cv2
import pytest

import frostline as fl
from frostline.cli import demo
from tests.support import TINY_CFG, Case

TRUNK_BYTES = 4 * (4 * 4 + 4 * 27 + 4 * 8 + 8 * 36)


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "frostline", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("demo", "train", "eval", "predict", "verify"))
    assert not re.search(r"\| +(torch|numpy|cv2)$", result.stderr, re.MULTILINE)


def test_help_names_darknets_commands_and_cuts_no_summary_short(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    printed = cli("--help").out
    assert all(name in printed for name in ("detector", "classifier", "partial"))
    assert "..." not in printed.partition("Commands:")[2]


def test_every_public_name_resolves():
    assert all(callable(getattr(fl, name)) for name in fl.__all__ if name != "schedules")
    assert all(callable(getattr(fl.schedules, name)) for name in fl.schedules.__all__)


def test_train_keeps_the_trunk_and_logs_plain_lines(cli, tiny):
    result = cli(*tiny.train, "--out", tiny.run, "--json")
    assert (result.status, result.data["steps"], result.data["frozen"]) == (0, 6, 12)
    assert re.search(r"step 6/6  loss \S+  rate 0.01  \S+ images/s  0:00:00 left\n", result.err)
    assert "\x1b" not in result.err
    before, after = tiny.weights.read_bytes(), (tiny.run / "final.weights").read_bytes()
    assert after[:20] == struct.pack("<3iQ", 0, 2, 5, 24)
    assert after[20 : 20 + TRUNK_BYTES] == before[20 : 20 + TRUNK_BYTES]
    assert after[20 + TRUNK_BYTES :] != before[20 + TRUNK_BYTES :]
    assert "reproduced bit for bit" in cli("verify", tiny.run).out
    assert cli("diff", tiny.weights, tiny.run / "final.weights", "--frozen", "0..2").status == 0
    for weights in (tiny.run / "final.weights", *(tiny.run / "checkpoints").iterdir()):
        scored = cli("eval", tiny.cfg, "--weights", weights, "--data", tiny.data, "--json")
        assert scored.data["map50"] == pytest.approx(result.data["map50"], abs=1e-6)


def test_a_terminal_gets_a_bar(cli, tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"━.*6/6  loss", cli(*tiny.train, "--out", tiny.run).err)


def test_the_seed_decides_the_bytes_and_steps_keep_the_schedule(cli, tiny, tmp_path):
    tiny.cfg.write_text(TINY_CFG.replace("hue=.1", "policy=poly\npower=1"))
    finals = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli(*tiny.train, "--out", tmp_path / name, "--seed", seed, "--steps", 2)
        finals.append((tmp_path / name / "final.weights").read_bytes())
    assert finals[0] == finals[1] != finals[2]
    lines = (tmp_path / "a" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["rate"] for line in lines[:2]] == pytest.approx([0.05 / 6, 0.04 / 6])


def test_seen_sets_the_clock_and_a_thaw_is_in_the_ledger(cli, tiny, tmp_path):
    tiny.cfg.write_text(TINY_CFG.replace("stopbackward=1", "stopbackward=4"))
    cli(*tiny.train, "--out", tiny.run, "--steps", 3)
    again = "train", tiny.cfg, "--data", tiny.data, "--weights"
    result = cli(*again, tiny.run / "final.weights", "--out", tmp_path / "b", "--freeze", "0")
    assert "updates 4 to 6" in result.err
    verdict = cli("verify", tmp_path / "b", "--json").data
    assert (verdict["ok"], verdict["frozen_throughout"], verdict["frozen_for_a_time"]) == (
        True,
        6,
        6,
    )
    done = *again, tmp_path / "b" / "final.weights", "--out", tmp_path / "c"
    assert "--clear" in cli(*done).err
    assert cli(*done, "--clear").status == 0


def test_frozen_layers_from_no_file_get_a_warning(cli, tiny):
    result = cli("train", tiny.cfg, "--data", tiny.data, "--out", tiny.run)
    assert result.status == 0
    assert "warning: Frozen layers 0, 2 were loaded from no file" in result.err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--freeze", "0..9"], "layer 9"),
        (["--freeze", "*"], "no parameter is left to train"),
        (["--device", "cuda:99"], "not available"),
        (["--weights", "missing.weights"], "missing.weights: this weights file does not exist"),
        (["--data", "missing.data"], "missing.data"),
        (["--steps", "0"], "--steps"),
    ],
)
def test_bad_input_exits_with_2_before_any_work(cli, tiny, more, message):
    result = cli(*tiny.train, "--out", tiny.run, *more)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert not tiny.run.exists()


def test_a_run_overwrites_nothing(cli, tiny):
    for out in (tiny.data.parent, tiny.cfg, tiny.cfg / "below"):
        assert cli(*tiny.train, "--out", out).status == 2
    assert tiny.cfg.read_text() == TINY_CFG


def test_eval_gives_darknets_map(cli):
    case = Case("map")
    files = "--weights", case.folder / "net.weights", "--data", case.folder / "set.data"
    result = cli("eval", case.folder / "net.cfg", *files, "--json")
    case.assert_close("map", result.data["map50"], case.facts["map"][0]["map"])


def test_predict_lists_and_draws(cli, tiny, tmp_path):
    image, names = tiny.data.parent / "images" / "0000.png", tiny.data.parent / "shapes.names"
    command = "predict", tiny.cfg, image, "--weights", tiny.weights
    found = cli(*command, "--names", names, "--thresh", 0.1, "--save", tmp_path, "--json").data
    assert set(found[0]) == {"image", "label", "score", "box"}
    assert {one["label"] for one in found} == {"disc", "cross"}
    drawn = cv2.imread(str(tmp_path / "0000.boxes.jpg"))
    assert cv2.absdiff(drawn, cv2.imread(str(image))).mean() > 10
    assert cli(*command, "--thresh", 1, "--json").data == []
    assert cli(*command, tiny.cfg).status == 2


def test_explain_names_the_line_behind_a_rule(cli, tiny):
    assert "from stopbackward=1 at tiny.cfg:30" in cli("explain", tiny.cfg).out
    layers = cli("explain", tiny.cfg, "--json").data["layers"]
    assert [layer["state"] for layer in layers] == ["frozen", "frozen", "frozen", "trains", "-"]
    assert layers[3]["forward_flops"] == layers[3]["backward_flops"] == 2 * 8 * 14 * 8 * 8


def test_a_list_in_the_working_directory_that_hides_another_gets_a_warning(cli, tiny, monkeypatch):
    monkeypatch.chdir(tiny.data.parent)
    assert "warning" not in cli("check", tiny.cfg, "--data", tiny.data).err
    monkeypatch.chdir(tiny.cfg.parent)
    for name in ("train.txt", "valid.txt"):
        (tiny.cfg.parent / name).write_text("set/images/0000.png\n")
    result = cli("check", tiny.cfg, "--data", tiny.data, "--valid", "valid.txt")
    assert f"If {tiny.data.parent / 'train.txt'} is meant" in result.err
    assert result.err.count("from the working directory") == 1
    assert "1 image" in result.out


def test_a_short_demo_runs_end_to_end_beside_the_users_own_lists(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.txt").write_text("mine.png\n")
    for name, value in (("_PRETRAINING", 3), ("_FINE_TUNING", 3), ("_TIMED_ROUNDS", 1)):
        monkeypatch.setattr(demo, name, value)
    result = cli("demo")
    assert result.status == 0
    assert all(word in result.out for word in ("mAP@0.5", "kept every bit", "Speed-up"))
