"""Print tables, and write them between their markers in docs/reference/performance.md."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

PATH = Path(__file__).parents[1] / "docs" / "reference" / "performance.md"
_COLOURS = {"plain": "#b0b0b0", "tuned": "#6b6b6b", "frostline": "#4a9fd8", "cached": "#14507d"}


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    vectors = torch.backends.cpu.get_cpu_capability()
    return (
        f"{named[1] if named else platform.processor()} ({vectors}), "
        f"{os.cpu_count()} cores, {torch.get_num_threads()} threads, PyTorch {torch.__version__}."
    )


def show(name: str, lines: Sequence[str], write: bool, path: Path = PATH) -> None:
    print(*lines, "", sep="\n")
    if write:
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = path.read_text().partition(start)
        if end not in rest:
            raise SystemExit(f"{path} has no place for this table. Add {start} and {end} to it.")
        path.write_text("\n".join([before + start, *lines, "", end]) + rest.partition(end)[2])


def draw(speeds: Mapping[str, Mapping[str, float]]) -> None:
    """Save the chart of speeds, with a panel for each workload, since their scales differ."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.7 * -(-len(speeds) // 3) + 0.4), layout="constrained")
    figure.suptitle("Updates a second, as a multiple of plain PyTorch's")
    for number, (workload, ratios) in enumerate(speeds.items(), 1):
        axes = figure.add_subplot(-(-len(speeds) // 3), 3, number, title=workload, xticks=[])
        colours = [_COLOURS.get(name, "#4a9fd8") for name in ratios]
        bars = axes.barh(list(ratios), list(ratios.values()), color=colours)
        axes.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios.values()], padding=3)
        axes.set(ylim=(3.6, -0.6), xlim=(0, 1.25 * max(ratios.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(PATH.with_suffix(".png"), dpi=100, metadata={"Software": None})
