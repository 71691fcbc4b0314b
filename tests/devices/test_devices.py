"""Run the checks on the stand-in accelerator, and test what differs between platforms."""

import os
import signal
import sys
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import frostline as fl
from benchmarks.gpu_check import run_checks
from frostline.cli.output import reporting
from frostline.engine.devices import choose_device
from frostline.engine.distributed.communicator import _peer_errors
from frostline.run import signals
from tests.support import TRAIN_ALL, batches, net


def test_the_checks_pass_on_the_stand_in():
    passed, report = run_checks(is_emulated=True)
    assert passed, "\n".join(report)


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_auto_is_the_accelerator_and_each_rank_has_its_own(monkeypatch, kind):
    chosen = []
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 2)
    monkeypatch.setattr("torch.accelerator.set_device_index", chosen.append)
    assert choose_device("auto").type == "cpu"
    monkeypatch.setenv("FROSTLINE_DEVICE", "gpu")
    with pytest.raises(fl.FrostlineError, match="from FROSTLINE_DEVICE"):
        choose_device("auto")
    monkeypatch.delenv("FROSTLINE_DEVICE")
    assert choose_device("auto") == torch.device(kind)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [choose_device(None)] == chosen == [torch.device(kind, 1)]


def test_a_failed_collective_gives_its_cause():
    cause = RuntimeError("NCCL error in: NCCLUtils.cpp\nLast error:\nDuplicate GPU detected")
    with pytest.raises(fl.FrostlineError, match=r"Duplicate GPU.*NCCL_DEBUG"), _peer_errors():
        raise cause
    with pytest.raises(torch.OutOfMemoryError), _peer_errors():
        raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried 2 GiB"),
        RuntimeError("MPS backend out of memory"),
        MemoryError(),
    ],
)
def test_running_out_of_memory_gives_remedies(capsys, error):
    with pytest.raises(SystemExit, match="1"), reporting():
        raise error
    assert "--resume" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_resumed_run_lets_go_of_its_checkpoint(tmp_path):
    mapped = []

    def loss(outputs, y):
        mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text())
        return F.cross_entropy(outputs, y)

    rules = [TRAIN_ALL, fl.Freeze("stem"), fl.EMA()]
    for steps in (1, 2):
        fl.fit(net(), rules, batches(2), loss, steps=steps, out=tmp_path, resume=True)
    assert mapped == [False, False]


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="workers obey any SIGTERM there")
def test_a_worker_from_a_fork_server_ends_when_it_is_told_to():
    context = get_context("forkserver")
    ready = context.Event()
    # Running the one file spares the worker the import of PyTorch.
    code = "import runpy, time; runpy.run_path(path)['ignore_stop_signals']()"
    code += "; ready.set(); time.sleep(60)"
    worker = context.Process(target=exec, args=(code, {"path": signals.__file__, "ready": ready}))
    worker.start()
    try:
        assert ready.wait(30)
        os.kill(worker.pid, signal.SIGTERM)
        worker.join(10)
        assert worker.exitcode == 0
    finally:
        worker.kill()
