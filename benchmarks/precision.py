"""Time frostline's lower precisions against plain PyTorch in float32 and under autocast.

`bf16` is plain PyTorch under autocast, channels-last and with a fused optimizer. `bf16-compiled`
adds `torch.compile`. A processor without bfloat16 leaves out every contender that needs it.
"""

import sys
import tempfile
from operator import truediv
from pathlib import Path
from statistics import median

from benchmarks import page
from benchmarks.comparison import chosen, parse_options
from benchmarks.runner import Runner, time_in_turns
from benchmarks.workloads import WORKLOADS
from frostline.fast.kernels.checks import has_bfloat16

_PLAIN = "plain", "bf16", "bf16-compiled"
_OURS = "frostline", "int8", "bfloat16", "autocast", "int8-autocast"
_FEWEST = "plain", "bf16", "int8", "int8-autocast"
_WITHOUT_BFLOAT16 = "plain", "frostline", "int8"
# Each workload has its contenders and its number of timed rounds.
COMPARISONS = {
    "resnet50": ((*_PLAIN, *_OURS), 5),
    "resnet50-hf": (_FEWEST, 3),
    "yolov2": (_FEWEST, 3),
    "vit": ((*_PLAIN, "int8", "autocast", "int8-autocast"), 5),
    "text": ((*_PLAIN, "int8", "autocast", "int8-autocast"), 3),
    "lora": (_FEWEST, 3),
}
_MOST_LOSS_ERROR = 0.05


def measure(workload: str, names: list[str], rounds: int, folder: Path) -> dict[str, Runner]:
    program = "benchmarks.contender" if workload in WORKLOADS else "benchmarks.pretrained_contender"
    runners = {name: Runner(workload, name, folder, program=program) for name in names}
    for name, runner in runners.items():
        if name in _OURS and not _loss_error(runner, runners["plain"]) <= _MOST_LOSS_ERROR:
            sys.exit(f"{workload}: the first loss of {name} is more than 5% from that of plain.")
    time_in_turns(runners.values(), rounds)
    return runners


def rows(workload: str, runners: dict[str, Runner]) -> list[str]:
    """Return the table's lines. A speed is the median of the ratios in the same round."""
    plain = runners["plain"]
    best = min((runners[name] for name in _PLAIN if name in runners), key=lambda r: r.median)
    lines = []
    for name, runner in runners.items():
        ratios = (f"{median(map(truediv, b.seconds, runner.seconds)):.2f}" for b in (plain, best))
        lines.append(
            f"| `{workload}` | {name} | {runner.median:.3g} | {' | '.join(ratios)} "
            f"| {_loss_error(runner, plain):.1%} | {max(0, runner.first - runner.median):.1f} "
            f"| {runner.megabytes:.0f} |"
        )
    return lines


def _loss_error(runner: Runner, plain: Runner) -> float:
    return abs(runner.first_loss / plain.first_loss - 1)


def main() -> None:
    options = parse_options(__doc__, COMPARISONS, page.PATH)
    table = [
        "| Workload | Contender | Update, s | x plain | x best plain | First loss, off by "
        "| Set-up, s | Peak MB |",
        "|---|---|---|---|---|---|---|---|",
    ]
    comparisons = COMPARISONS
    if not has_bfloat16():
        comparisons = {name: (_WITHOUT_BFLOAT16, n) for name, (_, n) in COMPARISONS.items()}
    for workload, names, rounds in chosen(options, comparisons):
        with tempfile.TemporaryDirectory() as folder:
            runners = measure(workload, names, rounds, Path(folder))
        table += rows(workload, runners)
        print(*rows(workload, runners), sep="\n", file=sys.stderr)
    page.show("precision", [page.hardware(), "", *table], options.write)


if __name__ == "__main__":
    main()
