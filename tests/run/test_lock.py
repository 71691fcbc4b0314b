"""A run has its folder to itself while it lives, and no longer."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest
from torch.utils.data import DataLoader

import frostline as fl
from frostline.run.lock import lock_folder
from tests.run.test_fit import fit
from tests.support import net

# The forked worker outlives a kill of its parent. Both end when their input is closed.
HOLDER = """
import os, pathlib, sys
from frostline.run.lock import lock_folder

with lock_folder(pathlib.Path(sys.argv[1]), resume=True):
    if os.fork() == 0:
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    sys.stdin.read()
"""


@pytest.fixture
def unfinished(tmp_path):
    """The folder of a run that has a checkpoint, and whose ledger has no end."""

    def fail(engine):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(net(), steps=4, out=tmp_path, checkpoint_every=1, validate=fail, validate_every=2)
    return tmp_path


@pytest.fixture
def holder(unfinished):
    command = [sys.executable, "-c", HOLDER, unfinished]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"forked\n"
        yield process


def state(cli, folder):
    done = cli("verify", folder, "--json")
    assert done.status == 0
    return done.data["state"]


def test_the_lock_ends_with_its_process_though_a_forked_worker_lives(cli, unfinished, holder):
    assert state(cli, unfinished) == "running"
    with pytest.raises(fl.FrostlineError, match="a run is training there now"):
        fit(net(), steps=4, out=unfinished, resume=True)
    assert state(cli, unfinished) == "running"
    holder.kill()
    holder.wait()
    assert state(cli, unfinished) == "unfinished"
    assert fit(net(), steps=4, out=unfinished, resume=True).steps == 4
    assert not list(unfinished.glob(".*"))


def test_a_worker_that_ends_leaves_the_lock_with_the_run(cli, unfinished):
    with lock_folder(unfinished, resume=True):
        assert next(iter(DataLoader([7], num_workers=1, multiprocessing_context="fork"))) == 7
        assert state(cli, unfinished) == "running"


def test_a_read_only_folder_is_verified_and_left_as_it_was(cli, unfinished, holder):
    def listing():
        return {path: path.stat().st_mtime_ns for path in (unfinished, *unfinished.rglob("*"))}

    before = listing()
    for path in before:
        path.chmod(0o555 if path.is_dir() else 0o444)
    assert state(cli, unfinished) == "running"
    holder.kill()
    holder.wait()
    assert state(cli, unfinished) == "unfinished"
    assert listing() == before


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_works(cli, unfinished, monkeypatch, code):
    def unsupported(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "lockf", unsupported)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    (unfinished / ".lock").touch()  # A killed run leaves this.
    assert state(cli, unfinished) == "unfinished"
    assert fit(net(), steps=4, out=unfinished, resume=True).steps == 4
    assert not list(unfinished.glob(".*"))


def test_no_lock_file_is_left_by_an_error_a_refusal_or_verify(cli, unfinished):
    with pytest.raises(fl.FrostlineError, match="already holds a run"):
        fit(net(), steps=4, out=unfinished)
    assert state(cli, unfinished) == "unfinished"
    assert not list(unfinished.glob(".*"))
