"""Run the contenders in alternating rounds, and print a Markdown table of medians."""

import argparse
import json
import math
import subprocess
import sys
from statistics import median
from typing import Any

import torch

from benchmarks.contender import CONTENDERS
from benchmarks.workloads import WORKLOADS


def measure(workload: str, contender: str, updates: int) -> dict[str, Any]:
    print(f"{workload}: {contender}", file=sys.stderr)
    command = [sys.executable, "-m", "benchmarks.contender", workload, contender, str(updates)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def rows(workload: str, rounds: int, updates: int) -> list[str]:
    runs: dict[str, list[dict[str, Any]]] = {
        name: [] for name in CONTENDERS if name != "channels-last" or workload == "full"
    }
    for _ in range(rounds):
        for name in runs:
            runs[name].append(measure(workload, name, updates))
    seconds = {name: [s for run in runs[name] for s in run["seconds"]] for name in runs}
    lines = []
    for name, done in runs.items():
        # The second loss comes after an update, so it vouches for the gradients too.
        for ours, theirs in zip(done[0]["losses"][:2], runs["plain"][0]["losses"], strict=False):
            if not math.isclose(ours, theirs, rel_tol=1e-3):
                sys.exit(f"{workload}: {name} has loss {ours}, where plain has {theirs}.")
        middle = median(seconds[name])
        lines.append(
            f"| `{workload}` | {name} | {middle:.2f} "
            f"| {min(seconds[name]):.2f} to {max(seconds[name]):.2f} "
            f"| {median(seconds['plain']) / middle:.2f} "
            f"| {max(0, median(run['first'] for run in done) - middle):.1f} "
            f"| {max(run['megabytes'] for run in done):.0f} |"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, help="timed in each round: 4 long ones, or 16 short")
    options = parser.parse_args()
    table = [
        "| Workload | Contender | Update, s | Range, s | Times plain | Set-up, s | Peak MB |",
        "|---|---|---|---|---|---|---|",
    ]
    for workload in options.workload or WORKLOADS:
        usual = 4 if workload in ("yolov2", "resnet50") else 16
        table += rows(workload, options.rounds, options.updates or usual)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("\n".join(table))


if __name__ == "__main__":
    main()
