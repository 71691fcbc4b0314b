"""Damaged and oversized input. For a longer search: FROSTLINE_FUZZ=20000 pytest on this file."""

import cProfile
import os
import pstats
import random
import re
import subprocess
import sys
import warnings
from contextlib import suppress

import pytest

import frostline as fl
from frostline.run.config import TrainConfig
from frostline.sources.darknet import network as network_module
from frostline.sources.darknet.check import check
from frostline.sources.darknet.job import job
from frostline.sources.darknet.keys import KEYS
from frostline.sources.darknet.weights import save_weights
from tests.darknet.darknet_support import colour_set
from tests.support import CASES

ROUNDS = int(os.environ.get("FROSTLINE_FUZZ", 60))
VALUES = [*map(str, (0, 1, -1, 2, 3, -7, 64, 99_999, 2**31 - 1, 1e39, 1e-39)), "nan", ".5", "0,5"]
VALUES += ["1,2,3", "-1,-2", ",", "x", "1_0", "\uff19", "1e999"]
PIECES = [*'[]=#;,\n\r\0\\/ ."-', "\ufeff", "\n\n", "9" * 400, "../", *(f"\n[{s}]\n" for s in KEYS)]
NET = "[net]\nwidth=8\nheight=8\nchannels=3\n"


def damaged(data, chance):
    """One to three edits: to a value, a key, a line or the bytes."""
    for _ in range(chance.randint(1, 3)):
        at, lines, kind = chance.randrange(len(data) + 1), data.split(b"\n"), chance.randrange(8)
        line, numbers = chance.randrange(len(lines)), list(re.finditer(rb"[\d.]+", data))
        if kind < 2 and numbers:
            found = chance.choice(numbers)
            data = data[: found.start()] + chance.choice(VALUES).encode() + data[found.end() :]
        elif kind < 4:
            opened = re.findall(rb"\[(\w+)\]", b"".join(lines[:line])) or [b"net"]
            key = chance.choice(sorted(KEYS.get(opened[-1].decode(), ["top", "difficult"])))
            lines.insert(line, f"{key}={chance.choice(VALUES)}".encode())
            data = b"\n".join(lines)
        elif kind == 4:
            lines[line] = chance.choice([b"", *lines])
            data = b"\n".join(lines)
        else:
            piece = chance.choice(PIECES).encode() if kind == 5 else chance.randbytes(2)
            data = data[:at] if kind == 7 else data[:at] + piece + data[at + 2 :]
    return data


@pytest.fixture
def quiet(monkeypatch):
    """With a small machine, so that whatever is accepted is quick to run."""
    monkeypatch.setattr(network_module, "memory_limit", lambda: 2**24)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.FrostlineWarning)
        yield


def outcomes(files, use, rounds):
    """How many rounds were accepted. Any error but our own fails the test."""
    originals, accepted = {path: path.read_bytes() for path in files}, 0
    for seed in range(rounds):
        chance = random.Random(seed)
        path = chance.choice(files)
        path.write_bytes(damaged(originals[path], chance))
        with suppress(fl.FrostlineError):
            use(path)
            accepted += 1
        path.write_bytes(originals[path])
    return accepted


def test_damaged_networks(tmp_path, quiet):
    files = [tmp_path / f"{case.parent.name}.cfg" for case in sorted(CASES.glob("*/net.cfg"))]
    for path in files:
        path.write_bytes((CASES / path.stem / "net.cfg").read_bytes())

    def use(path):
        check(path, None, None)
        network = fl.load(path)
        assert list(network.blobs(network.probe())) == [str(n) for n in range(len(network.shapes))]

    assert 0 < outcomes(files, use, 5 * ROUNDS) < 5 * ROUNDS


@pytest.mark.parametrize("kind", ["detector", "classifier"])
def test_damaged_training_files(tiny, tmp_path, quiet, kind):
    given = tiny if kind == "detector" else colour_set(tmp_path / "colours", count=3)
    folder, weights = given.data.parent, tmp_path / "a.weights"
    save_weights(fl.load(given.cfg), weights, 0)
    texts = [*folder.glob("*.txt"), *folder.glob("*.names"), *folder.glob("*/0000.txt")]
    files = [*[given.cfg] * 4, given.data, weights, *sorted(texts), min(folder.glob("*/*.png"))]

    def use(path):
        check(given.cfg, given.data, weights)
        made = job(TrainConfig(net=given.cfg, data=given.data, weights=weights, clear=True))
        engine, batch = fl.Engine(made.model, made.rules), made.batches.first()
        engine.backward(made.loss(engine(*batch.inputs.args, **batch.inputs.kwargs), batch.targets))
        engine.step()

    assert 0 < outcomes(files, use, ROUNDS) < ROUNDS


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_the_limits_hold_under_a_cap_on_memory(tmp_path):
    texts = {
        "more than a network file may have": NET + "#" * 2**24,
        "more than 20,000 layers": NET + "[conv]\nfilters=9999\n" * 20_001,
        "more than this machine's": NET + "[connected]\noutput=12000\n" * 2,  # 0.6 GB
        "then some layers": NET + "\n" * 2**23 + "\r" * 2**22,
        "not a supported section": NET + f"[{'a' * 2**23}]",
    }
    for number, text in enumerate(texts.values()):
        (tmp_path / f"{number}.cfg").write_text(text)
    (tmp_path / "5.cfg").write_text(NET + "[conv]")
    with (tmp_path / "5.weights").open("wb") as file:
        file.truncate(2**32)
    script = """
import os, resource, frostline as fl
load = fl.load
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
for number in range(6):
    try:
        load(f"{number}.cfg", "5.weights" if number == 5 else None)
    except fl.FrostlineError as error:
        print(error)
"""
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    for message, line in zip([*texts, "bytes are left"], ran.stdout.splitlines(), strict=True):
        assert message in line


def calls(work):
    """A count, where a time would depend on the machine."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


def test_ten_times_the_layers_or_images_is_ten_times_the_work(tmp_path):
    def work(size):
        made = colour_set(tmp_path / str(size), count=size)
        block = "[conv]\nfilters=3\nbatch_normalize=1\n[shortcut]\nfrom=-1\n"
        made.cfg.write_text(f"{NET}{block * size}[avgpool]\n[softmax]")
        save_weights(fl.load(made.cfg), weights := made.folder / "a.weights", 0)
        return calls(lambda: check(made.cfg, made.data, weights))

    work(3)
    assert work(200) < 11 * work(20)
