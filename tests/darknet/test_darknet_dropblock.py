"""`dropblock=1`, against Darknet's procedure carried out one channel at a time."""

import random

import pytest
import torch

import frostline as fl
from tests.support import TINY_CFG


def network(tmp_path, keys, width=12, height=10):
    text = f"[net] width={width} height={height} channels=1 max_batches=100 [dropout] dropblock=1"
    (tmp_path / "net.cfg").write_text(f"{text} {keys}".replace(" ", "\n"))
    return fl.load(tmp_path / "net.cfg").train()


@pytest.mark.parametrize(
    ("keys", "steps", "side"),
    [
        ("", 84, 7),
        ("", 83, 6),
        ("", 0, 1),
        ("dropblock_size_abs=40", 99, 10),
        ("dropblock_size_abs=40", 42, 5),
        ("dropblock_size_rel=0.6", 99, 6),
        ("dropblock_size_rel=0.6", 42, 3),
        ("dropblock_size_rel=3", 99, 10),
        ("dropblock_size_rel=0.6 dropblock_size_abs=2", 99, 2),
    ],
)
def test_a_channel_loses_one_square_of_the_scheduled_side(keys, steps, side, tmp_path):
    model = network(tmp_path, f"probability=0.5 {keys}")
    fl.Clock(steps=steps).bind(model)
    y = model(torch.ones(3, 50, 10, 12))
    holes = y == 0
    assert set(holes.sum((2, 3)).flatten().tolist()) - {0} == {side * side}
    assert set(holes.any(2).sum(2).flatten().tolist()) - {0} == {side}
    assert y.mean((1, 2, 3)).tolist() == pytest.approx([1] * 3)


def test_the_squares_fall_as_darknets_do(tmp_path):
    model = network(tmp_path, "probability=0.2 dropblock_size_abs=7")
    fl.Clock(steps=69).bind(model)
    got = (model(torch.ones(40, 1000, 10, 12)) == 0).float().mean((0, 1))
    progress, generator = 70 / 85, random.Random(0)
    side, want = int(7 * progress), torch.zeros(10, 12)
    for _ in range(10_000):
        cells = [n for n in range(120) if generator.random() < 0.2 * progress / side**2]
        if cells:
            y, x = divmod(generator.choice(cells), 12)
            y = min(y - (10 - side), 10 - side) if y > 10 - side else y
            x = min(x - (12 - side), 12 - side) if x > 12 - side else x
            want[y : y + side, x : x + side] += 1e-4
    torch.testing.assert_close(got, want, rtol=0, atol=0.02)


def test_it_needs_a_clock_only_in_training(tmp_path):
    model, x = network(tmp_path, ""), torch.ones(1, 1, 10, 12)
    with pytest.raises(fl.FrostlineError, match="no clock"):
        model(x)
    assert torch.equal(model.eval()(x), x)


def test_the_command_trains_with_it(cli, tiny):
    cli(*tiny.train, "--out", tiny.run / "without")
    layer = "[dropout]\ndropblock=1\nprobability=0.9\n\n[yolo]"
    tiny.cfg.write_text(TINY_CFG.replace("[yolo]", layer))
    for name in ("with", "again"):
        assert cli(*tiny.train, "--out", tiny.run / name).status == 0
    final = {path.name: (path / "final.weights").read_bytes() for path in tiny.run.iterdir()}
    assert final["with"] == final["again"] != final["without"]
    assert cli("verify", tiny.run / "with").status == 0
