"""Plays scenarios with the frostline that is first on the path, and keeps all that they leave.

`python -m tests.release.playing FOLDER [NAME...]` gives each scenario a folder of its own, with
its files and with `said.json`, which holds what each command printed.
"""

import contextlib
import io
import json
import random
import shlex
import subprocess
import sys
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

import frostline
from frostline.cli.app import main
from tests.release.scenarios import SCENARIOS


@dataclass
class Said:
    """What one command printed, and its exit status."""

    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


def command(line, apart=False):
    """Run a command line in this process, or in a new one if it is to run `apart`."""
    words = shlex.split(line)
    if apart:
        program = sys.executable, "-m", "frostline"
        done = subprocess.run([*program, *words], capture_output=True, text=True, timeout=600)
        return Said(done.returncode, done.stdout, done.stderr)
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(words)
        except SystemExit as ended:
            status = ended.code or 0
    return Said(status, out.getvalue(), err.getvalue())


def succeed(line, apart=False):
    """Run a command line that must end with status 0."""
    said = command(line, apart)
    if said.status:
        raise RuntimeError(f"`frostline {line}` ended with {said.status}:\n{said.out}{said.err}")
    return said


def play(name, folder):
    """Play one scenario in a new folder. An error ends it, and is kept with what it said."""
    record = {"folder": str(folder), "source": str(Path(frostline.__file__).parents[1])}
    record |= {"commands": {}, "error": None}

    def say(line, apart=False):
        said = succeed(line, apart)
        record["commands"][" ".join(line.split())] = asdict(said)
        return said

    folder.mkdir(parents=True)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with contextlib.chdir(folder):
        try:
            SCENARIOS[name](say)
        except Exception:
            record["error"] = traceback.format_exc()
    (folder / "said.json").write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    if unknown := set(sys.argv[2:]) - set(SCENARIOS):
        sys.exit(f"There is no scenario {min(unknown)}. Choose from {', '.join(SCENARIOS)}.")
    for chosen in sys.argv[2:] or SCENARIOS:
        print(chosen, end=" ", flush=True)
        play(chosen, Path(sys.argv[1], chosen).resolve())
    print()
