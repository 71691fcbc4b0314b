"""Time frostline against plain and tuned PyTorch, and print a Markdown table of medians."""

import sys
import tempfile
from pathlib import Path

from benchmarks import page
from benchmarks.comparison import chosen, parse_options
from benchmarks.runner import Runner, time_in_turns

_BASELINES = "plain", "tuned"
# Each workload has its contenders and its number of timed rounds.
COMPARISONS = {
    "yolov2": ((*_BASELINES, "frostline", "cached"), 5),
    "resnet50": ((*_BASELINES, "frostline", "cached"), 7),
    "probe": ((*_BASELINES, "frostline", "cached"), 5),
    "depth": ((*_BASELINES, "frostline"), 20),
    "depth-by-sample": (("plain", "frostline"), 12),
    "full": ((*_BASELINES, "frostline"), 20),
}


def measure(workload: str, names: list[str], rounds: int, folder: Path) -> dict[str, Runner]:
    runners = {name: Runner(workload, name, folder) for name in names}
    # Skipping samples changes what batch norm sees, so masking gives another update there.
    if workload != "depth-by-sample":
        require_same_update(workload, runners, folder)
    time_in_turns(runners.values(), rounds)
    return runners


def require_same_update(workload: str, runners: dict[str, Runner], folder: Path) -> None:
    """Exit unless every contender's first update matches that of plain PyTorch.

    Rounding flips a few rectifiers, and each flip changes gradients by far more than rounding. So
    the tolerance comes from how much plain PyTorch's update changes with input noise of 1e-5.
    """
    (perturbed := Runner(workload, "perturbed", folder)).close()
    allowed = max(1e-3, 2 * perturbed.distance_from(runners["plain"]))
    for name, runner in list(runners.items())[1:]:
        distance = runner.distance_from(runners["plain"])
        print(f"{workload}: {name} is {distance:.1e} from plain, of {allowed:.1e}", file=sys.stderr)
        if not distance <= allowed:
            sys.exit(f"{workload}: {name} does not make the update that plain makes.")


def rows(workload: str, runners: dict[str, Runner]) -> list[str]:
    lines = []
    for name, runner in runners.items():
        ratios = (
            f"{runners[base].median / runner.median:.2f}" if base in runners else ""
            for base in _BASELINES
        )
        # A cached run's first update also fills the cache, which is work and not set-up.
        usual = runners.get("frostline", runner) if name == "cached" else runner
        lines.append(
            f"| `{workload}` | {name} | {runner.median:.3g} "
            f"| {min(runner.seconds):.3g} to {max(runner.seconds):.3g} | {' | '.join(ratios)} "
            f"| {max(0, runner.first - usual.median):.1f} | {runner.megabytes:.0f} |"
        )
    return lines


def main() -> None:
    options = parse_options(__doc__, COMPARISONS, f"{page.PATH} and its chart")
    table = [
        "| Workload | Contender | Update, s | Range, s | x plain | x tuned | Set-up, s | Peak MB |",
        "|---|---|---|---|---|---|---|---|",
    ]
    speeds = {}
    with tempfile.TemporaryDirectory() as folder:
        for workload, names, rounds in chosen(options, COMPARISONS):
            runners = measure(workload, names, rounds, Path(folder))
            table += rows(workload, runners)
            print(*rows(workload, runners), sep="\n", file=sys.stderr)
            plain = runners["plain"].median
            speeds[workload] = {name: plain / runner.median for name, runner in runners.items()}
    page.show("compare", [page.hardware(), "", *table], options.write)
    if options.write:
        page.draw(speeds)


if __name__ == "__main__":
    main()
