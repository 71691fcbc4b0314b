"""Kill `frostline train` with SIGKILL again and again, and compare it with an unbroken run.

Two fifths of the kills go to a run in two processes. Of each run's kills, a third come while a
checkpoint is being written, and a sixth within a second after the run has locked its folder. The
script exits with 1 on any difference. With `--shard`, all kills go to a sharded run.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from frostline.data.shapes import draw_set

_COMMAND = sys.executable, "-m", "frostline"
_EVERY = 3
_MOMENTS = ("saving", "training", "starting", "saving", "training", "training")


class Commands:
    """Runs frostline as a user does. The tests' short form forks it, to save the imports."""

    def start(self, words: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen([*_COMMAND, *words], stderr=subprocess.PIPE, start_new_session=True)

    def run(self, words: list[str]) -> None:
        subprocess.run([*_COMMAND, *words], check=True, capture_output=True)

    def verifies(self, run: Path) -> bool:
        return not subprocess.run([*_COMMAND, "verify", run], capture_output=True).returncode


def network(updates: int) -> str:
    """Return a .cfg with augmentation, a frozen trunk, and then batch norm and both dropouts."""
    conv = "[convolutional] size=3 pad=1 batch_normalize=1 activation=leaky"
    sections = (
        f"[net] width=64 height=64 channels=3 batch=8 subdivisions=2 max_batches={updates} "
        "learning_rate=0.002 burn_in=10 policy=poly hue=.1 saturation=1.5",
        f"{conv} filters=16 stride=2",
        f"{conv} filters=64 stride=2 stopbackward=1",
        f"{conv} filters=128 stride=2",
        "[dropout] probability=0.1",
        f"{conv} filters=128",
        "[dropout] dropblock=1 dropblock_size_abs=2 probability=0.1",
        "[convolutional] filters=7 size=1 activation=linear",
        "[yolo] classes=2 num=1 anchors=20,20",
    )
    return "\n".join(sections).replace(" ", "\n") + "\n"


def logged(run: Path) -> list[dict[str, object]]:
    path = run / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) | {"seconds": 0, "waiting": 0} for line in lines]


def is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob(".*"))


def kill_once(
    commands: Commands, command: list[str], run: Path, moment: str, rng: random.Random
) -> str:
    """Start the run, kill it at `moment`, and return what it was really doing then."""
    began = time.time()
    process = commands.start(command)

    def wait_until(condition: Callable[[], bool], pause: float = 0.005) -> None:
        while not condition():
            if process.poll() is not None:
                sys.exit(f"The run ended before it was killed:\n{process.communicate()[1]!r}")
            time.sleep(pause)

    def is_fresh(name: str) -> bool:
        return (run / name).exists() and (run / name).stat().st_mtime > began

    wait_until(lambda: is_fresh(".lock" if moment == "starting" else "ledger.jsonl"))
    if moment != "starting":
        count = len(logged(run)) + rng.randint(1, 2 * _EVERY)
        wait_until(lambda: len(logged(run)) >= count)
    if moment == "saving":
        wait_until(lambda: is_saving(run), pause=0.0005)
    else:
        time.sleep(rng.uniform(0, 1.0 if moment == "starting" else 0.02))
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()  # This returns only once the ranks have ended too.
    if not is_fresh("ledger.jsonl"):
        return "starting"
    return "saving" if is_saving(run) else "training"


def check_kills(
    commands: Commands,
    folder: Path,
    data: Path,
    processes: int,
    kills: int,
    rng: random.Random,
    flags: list[str],
) -> bool:
    cfg, whole, killed = (folder / f"{processes}{end}" for end in (".cfg", "-whole", "-killed"))
    cfg.write_text(network(updates=8 + 15 * kills))
    command = ["train", str(cfg), "--data", str(data), "--device", "cpu", *flags]
    command += ["--processes", str(processes), "--checkpoint-every", str(_EVERY), "--out"]
    commands.run([*command, str(whole)])
    command += [str(killed), "--resume"]
    moments = (_MOMENTS[number % len(_MOMENTS)] for number in range(kills))
    found = Counter(kill_once(commands, command, killed, moment, rng) for moment in moments)
    commands.run(command)
    last = max((whole / "checkpoints").iterdir()).relative_to(whole)
    verdicts = {
        "weights": len({(run / "final.weights").read_bytes() for run in (whole, killed)}) == 1,
        "state": digests(whole / last) == digests(killed / last),
        "metrics": logged(whole) == logged(killed),
        "verify": commands.verifies(killed),
        "no temporary files": not any(killed.rglob(".*")),
    }
    moments_met = ", ".join(f"{count} while {moment}" for moment, count in sorted(found.items()))
    results = ", ".join(f"{name} {'ok' if ok else 'FAILED'}" for name, ok in verdicts.items())
    print(f"processes={processes}: killed {moments_met}; {results}", flush=True)
    return all(verdicts.values())


def digests(checkpoint: Path) -> object:
    """Return the checkpoint's digests of weights, optimizer state and generators."""
    data = checkpoint.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return json.loads(header["__metadata__"]["frostline"])["sha256"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", action="store_true")
    options = parser.parse_args()
    rng, shared = random.Random(options.seed), options.kills * 2 // 5
    with tempfile.TemporaryDirectory() as name:
        data = draw_set(Path(name) / "set", ["disc", "cross"], train=24, valid=9, seed=0)
        plans = {2: options.kills} if options.shard else {1: options.kills - shared, 2: shared}
        flags = ["--shard"] * options.shard
        passed = [
            check_kills(Commands(), Path(name), data, *plan, rng, flags) for plan in plans.items()
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
