"""Time frostline on pretrained transformers, against PyTorch and the Trainer of transformers.

`frostline` has no cache, `filling` has one that has seen no sample, and `cached` has seen them all.
`grouped` and `flattened` are the Trainer with its remedies for padding.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import page
from benchmarks.comparison import chosen, parse_options
from benchmarks.runner import Runner, time_in_turns

_BASELINES = "plain", "tuned", "trainer"
_OURS = "frostline", "filling", "cached"
# Each workload has its contenders and its number of timed rounds.
COMPARISONS = {
    "text": ((*_BASELINES, "grouped", *_OURS), 7),
    "text-bert": ((*_BASELINES, "grouped", *_OURS), 5),
    "text-minilm": ((*_BASELINES, "grouped", *_OURS), 9),
    "lora": ((*_BASELINES, "grouped", "flattened", "frostline"), 7),
    "lora-long": (("plain", "frostline"), 2),
    "vit": ((*_BASELINES, *_OURS), 7),
}
_TOLERANCE = 1e-3


def measure(workload: str, names: list[str], rounds: int, folder: Path) -> dict[str, Runner]:
    program = "benchmarks.pretrained_contender"
    runners = {name: Runner(workload, name, folder, program=program) for name in names}
    # Grouping makes other batches, and so another update.
    for name in [name for name in names if name not in ("plain", "grouped")]:
        distance = runners[name].distance_from(runners["plain"])
        print(f"{workload}: {name} is {distance:.1e} from plain", file=sys.stderr)
        if not distance <= _TOLERANCE:
            sys.exit(f"{workload}: {name} does not make the update that plain makes.")
    time_in_turns(runners.values(), rounds)
    return runners


def rows(workload: str, runners: dict[str, Runner]) -> list[str]:
    """Return the table's lines. Rounds differ in their work, so a contender's speed is the median
    of its ratios to plain PyTorch in the same round."""
    lines = []
    for name, runner in runners.items():
        pairs = zip(runners["plain"].seconds, runner.seconds, strict=True)
        ratios = [plain / ours for plain, ours in pairs]
        usual = runners.get("filling", runner) if name == "cached" else runner
        cache = f"{runner.cache_megabytes:.0f}" if runner.cache_megabytes else ""
        lines.append(
            f"| `{workload}` | {name} | {runner.median:.3g} | {median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {max(0, runner.first - usual.median):.1f} | {runner.megabytes:.0f} | {cache} |"
        )
    return lines


def main() -> None:
    options = parse_options(__doc__, COMPARISONS, page.PATH)
    table = [
        "| Workload | Contender | Update, s | x plain | Range | Set-up, s | Peak MB | Cache MB |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for workload, names, rounds in chosen(options, COMPARISONS):
        with tempfile.TemporaryDirectory() as folder:
            runners = measure(workload, names, rounds, Path(folder))
        table += rows(workload, runners)
        print(*rows(workload, runners), sep="\n", file=sys.stderr)
    page.show("pretrained", [page.hardware(), "", *table], options.write)


if __name__ == "__main__":
    main()
