"""Two processes of one thread each: against one, and against `DistributedDataParallel`."""

import sys
import tempfile
from pathlib import Path

from benchmarks import page
from benchmarks.racing import Runner, race

RACES = (  # The workload, then each side's contender and processes, and the rounds.
    ("resnet50", ("frostline", 1), ("frostline", 2), 7),
    ("full", ("ddp", 2), ("unhurried", 2), 15),
)
_WORDS = {"unhurried": "`fast=False`", "ddp": "`DistributedDataParallel`"}


def main() -> None:
    table = ["| Workload | Contender | Processes | Update, s | Range, s | Images a second |"]
    table.append("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for workload, *sides, rounds in RACES:
            runners = [Runner(workload, name, Path(folder), count, 1) for name, count in sides]
            if not runners[1].distance_from(runners[0]) < 1e-4:
                sys.exit(f"{workload}: the two sides do not make the same update.")
            race(runners, rounds)
            base = sides[0][1] / runners[0].median
            for (name, count), runner in zip(sides, runners, strict=True):
                table.append(
                    f"| `{workload}` | {_WORDS.get(name, name)} | {count} | {runner.median:.2f} "
                    f"| {min(runner.seconds):.2f} to {max(runner.seconds):.2f} "
                    f"| {count / runner.median / base:.2f}x |"
                )
    page.show("processes", table, "--write" in sys.argv)


if __name__ == "__main__":
    main()
