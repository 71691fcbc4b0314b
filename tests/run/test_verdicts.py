"""`verify` calls each state of a run by its own name."""

import os
import shutil
import signal

import pytest
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from frostline.run import verify as verification
from tests.run.test_fit import fit
from tests.support import net

FINAL, PENDING = "final.safetensors", ".pending-final.safetensors"


def verdict(cli, folder):
    done = cli("verify", folder, "--json")
    assert done.data["finished"] == (done.data["state"] == "finished")
    assert ("BREACH" in cli("verify", folder).out) == bool(done.data["breaches"])
    return done.status, done.data["state"], bool(done.data["breaches"])


def test_an_interrupted_run_has_not_finished_until_it_is_resumed(tmp_path, cli):
    def interrupting(outputs, targets):
        os.kill(os.getpid(), signal.SIGINT)
        return F.cross_entropy(outputs, targets)

    with pytest.raises(KeyboardInterrupt):
        fit(net(), loss=interrupting, steps=4, out=tmp_path)
    assert verdict(cli, tmp_path) == (0, "interrupted", False)
    fit(net(), steps=4, out=tmp_path, resume=True)
    assert verdict(cli, tmp_path) == (0, "finished", False)


def test_a_run_that_ran_out_of_patience_has_finished(tmp_path, cli):
    how = {"validate": lambda _: {"top1": 0.5}, "validate_every": 1, "patience": 1}
    assert fit(net(), steps=9, out=tmp_path, **how).steps < 9
    assert verdict(cli, tmp_path) == (0, "finished", False)


def test_a_run_that_removes_a_file_while_it_is_verified_is_running(tmp_path, cli, monkeypatch):
    def look(engine):
        seen.append(verdict(cli, tmp_path))
        return {}

    seen = []
    fit(net(), steps=2, out=tmp_path, checkpoint_every=1, keep=1, validate=look, validate_every=1)
    assert seen == [(0, "running", False)] * 2

    def overtaken(*arguments):
        monkeypatch.undo()
        fit(net(), steps=4, out=tmp_path, checkpoint_every=1, keep=1, resume=True)
        return verification._check_file(*arguments)

    monkeypatch.setattr(verification, "_check_file", overtaken)
    assert cli("verify", tmp_path).status == 0


def test_a_run_that_was_killed_before_its_ledger_has_not_begun(tmp_path, cli):
    fit(net(), steps=1, out=tmp_path / "run")
    (tmp_path / "early").mkdir()
    shutil.copy(tmp_path / "run" / "run.json", tmp_path / "early")
    assert verdict(cli, tmp_path / "early") == (0, "not begun", False)
    (tmp_path / "run" / "ledger.jsonl").unlink()
    assert verdict(cli, tmp_path / "run") == (1, "unfinished", False)
    assert "DAMAGED" in cli("verify", tmp_path / "run").out


def test_a_pending_file_neither_hides_a_change_nor_finishes_a_run(tmp_path, cli):
    fit(net(), steps=2, out=tmp_path)
    (tmp_path / FINAL).rename(tmp_path / PENDING)
    assert verdict(cli, tmp_path) == (0, "unfinished", False)
    tensors = load_file(tmp_path / PENDING)
    save_file(tensors | {"stem.0.weight": tensors["stem.0.weight"] + 1}, tmp_path / FINAL)
    status, _, is_breach = verdict(cli, tmp_path)
    assert (status, is_breach) == (1, True)
