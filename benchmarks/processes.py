"""Time two single-threaded processes against one, and against `DistributedDataParallel`."""

import sys
import tempfile
from pathlib import Path

from benchmarks import page
from benchmarks.runner import Runner, time_in_turns

# A row has the workload, each side's contender and number of processes, and the timed rounds.
COMPARISONS = (
    ("resnet50", ("frostline", 1), ("frostline", 2), 7),
    ("full", ("ddp", 2), ("no-fast", 2), 15),
)
_LABELS = {"no-fast": "`fast=False`", "ddp": "`DistributedDataParallel`"}


def main() -> None:
    table = ["| Workload | Contender | Processes | Update, s | Range, s | Images a second |"]
    table.append("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for workload, *sides, rounds in COMPARISONS:
            runners = [Runner(workload, name, Path(folder), count, 1) for name, count in sides]
            if not runners[1].distance_from(runners[0]) < 1e-4:
                sys.exit(f"{workload}: the two sides do not make the same update.")
            time_in_turns(runners, rounds)
            base = sides[0][1] / runners[0].median
            for (name, count), runner in zip(sides, runners, strict=True):
                table.append(
                    f"| `{workload}` | {_LABELS.get(name, name)} | {count} | {runner.median:.2f} "
                    f"| {min(runner.seconds):.2f} to {max(runner.seconds):.2f} "
                    f"| {count / runner.median / base:.2f}x |"
                )
    page.show("processes", table, "--write" in sys.argv)


if __name__ == "__main__":
    main()
