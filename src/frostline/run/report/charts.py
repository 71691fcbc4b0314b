"""Draw curves as inline SVG. No name from a user's file reaches matplotlib, only the page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from frostline.run.report.drawing import drawn
from frostline.run.report.run_data import RunData

_COLOURS = "#c2410c", "#0f766e", "#7e22ce", "#a16207", "#be185d", "#4d7c0f", "#475569"
_BLUE = "#2b7bba"
_MOST_POINTS, _MOST_MARKERS, _MOST_SCORES = 240, 30, 6
_RANGE_FOR_LOG = 12

Series = Mapping[int, float]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    svg: Markup
    legend: list[tuple[str, str]]  # Each is a name and its colour.


def charts(run: RunData) -> list[Chart]:
    return [_chart(run, number, *parts) for number, parts in enumerate(_series(run))]


def _series(run: RunData) -> Iterator[tuple[str, str, dict[str, Series]]]:
    def by_phase(key: str) -> dict[str, Series]:
        found: dict[str, dict[int, float]] = {}
        for line in run.updates:
            if isinstance(line.get(key), int | float):
                found.setdefault(str(line.get("phase", "")), {})[line["step"]] = line[key]
        return dict(found)

    if losses := by_phase("loss"):
        yield "Loss", "in training", losses
    for name, scores in list(run.scores.items())[:_MOST_SCORES]:
        yield name, f"in validation, last {scores[max(scores)]:.4g}", {"": scores}
    if rates := by_phase("rate"):
        yield "Learning rate", "the highest of any layer", rates
    if shares := by_phase("dropblock"):
        yield "DropBlock", "the highest share that a layer is set to drop", shares


def _chart(run: RunData, number: int, title: str, note: str, lines: dict[str, Series]) -> Chart:
    colours = list(islice(cycle(_COLOURS), len(lines)))

    def draw(axes: Axes) -> None:
        nonlocal note
        shown = [_draw(axes, *pair) for pair in zip(lines.values(), colours, strict=True)]
        if _scale(axes, np.concatenate(shown), run.step_range):
            note += ", log scale"
        _mark_plan_changes(axes, run)

    svg = drawn(number, (4.6, 2.3), (0.125, 0.11, 0.83, 0.8), draw)
    legend = [pair for pair in zip(lines, colours, strict=True) if pair[0]]
    return Chart(title, note, svg, legend)


def _draw(axes: Axes, series: Series, colour: str) -> Any:
    """Draw one curve, and return the values that it shows."""
    points = np.array(sorted(series.items()), float)
    steps, values = points[np.abs(points[:, 1]) < 1e100].T
    if len(steps) <= _MOST_POINTS:
        marker = "o" if len(steps) <= _MOST_MARKERS else ""
        axes.plot(steps, values, color=colour, lw=1.4, marker=marker, ms=3.5, clip_on=False)
        return values
    starts = np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)
    counts = np.diff(starts, append=len(steps))
    middles, means = (np.add.reduceat(column, starts) / counts for column in (steps, values))
    low, high = (extreme.reduceat(values, starts) for extreme in (np.minimum, np.maximum))
    axes.fill_between(middles, low, high, color=colour, alpha=0.2, lw=0)
    axes.plot(middles, means, color=colour, lw=1.4)
    return np.concatenate([low, high])


def _scale(axes: Axes, values: Any, step_range: Sequence[int]) -> bool:
    """Set the axes' limits and ticks, and return whether the values are on a log scale."""
    axes.set_xlim(step_range[0], max(step_range[1], step_range[0] + 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    is_log = len(values) and values.min() > 0 and values.max() > _RANGE_FOR_LOG * np.median(values)
    if is_log:
        axes.set_yscale("log")
        is_narrow = values.max() < 200 * values.min()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,), numticks=8))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        if len(values) and values.min() >= 0 and values.max() > 0:
            is_near_zero = values.min() < values.max() / 2 or np.ptp(values) < values.max() / 1e3
            axes.set_ylim((0, values.max() * 1.08) if is_near_zero else axes.get_ylim())
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5g}"))
    return bool(is_log)


def _mark_plan_changes(axes: Axes, run: RunData) -> None:
    place = axes.get_xaxis_transform()
    axes.vlines(
        [change.step for change in run.plan_changes], 0, 1, _BLUE, "dashed", lw=1, transform=place
    )
    free_from, width = -np.inf, (run.step_range[1] - run.step_range[0]) / 8
    for change in run.plan_changes:
        if change.step >= free_from:
            word, free_from = "thaw" if change.thawed else "freeze", change.step + width
            axes.text(change.step, 1.03, word, color=_BLUE, ha="center", transform=place)
