import json
import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import frostline as fl
from frostline.cli.app import main
from frostline.data.shapes import draw_set
from frostline.engine import small_convolutions
from frostline.sources.darknet.weights import save_weights
from tests.support import TINY_CFG, scramble

WITH_OTHER_PROCESSES = {"parallel", "release", "test_resuming.py", "test_caffe_commands.py"}

if "FROSTLINE_TEST_DEVICE" not in os.environ:
    # The oracles compute on the CPU, so "auto" means that here and in every process started from
    # here. tests/devices has the checks for an accelerator.
    os.environ |= {"FROSTLINE_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _small_models_take_the_fast_path(request):
    """The tests' models are too small for it by default. Tests that compare bits with those of
    another process keep the default, since that process has it."""
    with pytest.MonkeyPatch.context() as patch:
        if WITH_OTHER_PROCESSES.isdisjoint(request.path.parts[-2:]):
            patch.setattr(small_convolutions, "LEAST_PRODUCTS", 0)
        yield


@pytest.fixture
def cli(capsys):
    """Run the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(status=ended.value.code, out=out, err=err, data=data)

    return run


@pytest.fixture
def tiny(tmp_path):
    """A small detector with a frozen trunk, weights for it, and a few labelled images."""
    cfg, weights = tmp_path / "tiny.cfg", tmp_path / "tiny.weights"
    cfg.write_text(TINY_CFG)
    save_weights(scramble(fl.load(cfg)), weights, steps=0)
    data = draw_set(tmp_path / "set", ["disc", "cross"], train=6, valid=3, seed=0)
    command = "train", cfg, "--data", data, "--weights", weights, "--device", "cpu"
    return SimpleNamespace(cfg=cfg, weights=weights, data=data, train=command, run=tmp_path / "run")
