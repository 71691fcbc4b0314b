"""The examples run, and learn what they say."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_two_losses():
    found = run("two_losses.py")
    assert max(found["loss1"], found["loss2"]) < 0.2


def test_gradual_thaw(capsys):
    assert run("gradual_thaw.py")["loss"] < 0.1
    trained = [line.partition("training ")[2] for line in capsys.readouterr().out.splitlines()]
    assert trained == ["head", "top, head", "middle, top, head", "low, middle, top, head"]


def test_stochastic_depth(capsys):
    run("stochastic_depth.py")
    printed = capsys.readouterr().out
    assert "DropBlock now drops 10.0% at blocks.3." in printed
    assert float(printed.split()[-1]) > 0.9
