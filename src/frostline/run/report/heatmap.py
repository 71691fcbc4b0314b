"""Lay out the heat map of layers by time. Frozen is a state of its own, never a distance."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import MaxNLocator

from frostline.run.movement import FROZEN, MOVED, STATISTICS, UNMOVED
from frostline.run.report.layers import ROOT, LayerInfo, range_name
from frostline.run.report.run_data import RunData

UNKNOWN = "unknown"
KINDS = {
    FROZEN: "frozen",
    UNMOVED: "not frozen, yet no bit changed",
    STATISTICS: "only its statistics moved",
    MOVED: "moved; distance not recorded",
    UNKNOWN: "not recorded",
}
"""Where spans are joined, the kind that comes later in this table stands for both."""
SHADES = [to_hex(colormaps["YlOrRd"](0.14 + 0.86 * level / 11)) for level in range(12)]
_MOST_SPANS, _MOST_DECADES, _FARTHEST = 100, 6, 10
_ROWS_BEFORE_FOLDING, _FEWEST_FOLDED = 32, 4

State = float | str


class Span(NamedTuple):
    since: int
    until: int
    moved: Mapping[str, State]
    otherwise: str = FROZEN


class Row(NamedTuple):
    name: str
    layers: Sequence[LayerInfo]
    cells: list[tuple[str, int]]
    """Each cell is a kind or a shade, and the number of updates that it covers."""
    last_distance: float | None


@dataclass(frozen=True)
class Heatmap:
    rows: list[Row]
    decades: list[float]
    """These label the shades, and are evenly spaced."""
    kinds: list[str]
    ticks: list[tuple[int, float]]
    """Each tick is a step, and its place in percent."""
    plan_changes: list[float]


def heatmap(run: RunData, layers: Sequence[LayerInfo]) -> Heatmap | None:
    (first, last), spans = run.step_range, _join_spans(list(_spans(run, layers)), run)
    if not spans:
        return None
    recorded = {name for span in spans for name in span.moved}
    shown = [
        x for x in layers if x.parameters or x.name in recorded or x.state in ("frozen", "breach")
    ]
    numbers = [(n, v) for span in spans for n, v in span.moved.items() if not isinstance(v, str)]
    distances = dict(numbers)
    # The shades reach a little under the least that a layer ends with; a warm-up starts far lower.
    high = math.ceil(math.log10(min(_FARTHEST, max((v for _, v in numbers), default=0) or 1)))
    least = min([10.0**high, *filter(None, distances.values())])
    low = max(high - _MOST_DECADES, math.floor(math.log10(least)) - 1)

    def paint(state: State) -> str:
        if isinstance(state, str):
            return state if state in KINDS else UNKNOWN
        level = (math.log10(state) - low) / (high - low) * len(SHADES) if state > 0 else 0
        return f"m{min(len(SHADES) - 1, max(0, int(level)))}"

    rows = []
    for layer in shown:
        each = ((paint(s.moved.get(layer.name, s.otherwise)), s.until - s.since) for s in spans)
        cells = [(k, sum(n for _, n in same)) for k, same in groupby(each, lambda cell: cell[0])]
        rows.append(Row(layer.name or ROOT, [layer], cells, distances.get(layer.name)))
    used = {kind for row in rows for kind, _ in row.cells}
    steps = MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]).tick_values(first, last)
    return Heatmap(
        rows=list(_merge_frozen_rows(rows)) if len(rows) > _ROWS_BEFORE_FOLDING else rows,
        decades=[10.0**power for power in range(low, high + 1)] if numbers else [],
        kinds=[kind for kind in KINDS if kind in used],
        ticks=[(int(s), 100 * (s - first) / (last - first)) for s in steps if first <= s <= last],
        plan_changes=[100 * (change.step - first) / (last - first) for change in run.plan_changes],
    )


def _spans(run: RunData, layers: Sequence[LayerInfo]) -> Iterator[Span]:
    """Yield spans that cover the run. The ledger fills in for the time before the statistics."""
    (reached, last), start = run.step_range, run.stats[0]["step"] if run.stats else math.inf
    earlier = takewhile(lambda span: span.until <= start, _by_ledger(run, layers))
    recorded = (Span(int(x["since"]), x["step"], x["moved"]) for x in run.stats if "since" in x)
    for span in (*earlier, *recorded):
        if reached <= span.since < span.until <= last:
            if reached < span.since:
                yield Span(reached, span.since, {}, UNKNOWN)
            yield span
            reached = span.until
    if reached < last:
        yield Span(reached, last, {}, UNKNOWN)


def _by_ledger(run: RunData, layers: Sequence[LayerInfo]) -> Iterator[Span]:
    """Yield spans from the ledger's digests. They tell whether a layer changed between two entries,
    but neither how much nor when, so it counts as moved wherever it was free."""
    full_entries = [
        e for e in run.entries if e["event"] in ("start", "checkpoint", "resume", "end")
    ]
    plan = {stage["step"]: set(stage["frozen"]) for stage in run.plan}
    plan_changes = [change.step for change in run.plan_changes]
    for before, after in pairwise(full_entries):
        old, new = (entry["frozen"] | entry["free"] for entry in (before, after))
        ends = {before["step"], after["step"]}
        ends |= {step for step in plan_changes if min(ends) < step < max(ends)}
        for since, until in pairwise(sorted(ends)):
            held = plan.get(max((step for step in plan if step <= since), default=None), set())
            free = (old.keys() & new.keys()) - held
            changed = {key for key in free if old[key] != new[key]}
            moved = {
                layer.name: UNMOVED if changed.isdisjoint(layer.tensors) else MOVED
                for layer in layers
                if not free.isdisjoint(layer.tensors)
            }
            yield Span(since, until, moved)


def _merge_frozen_rows(rows: Sequence[Row]) -> Iterator[Row]:
    """Give neighbours that were frozen throughout one row between them."""
    for _, group in groupby(rows, lambda row: row.layers[0].state == "frozen" or row.name):
        if len(alike := list(group)) < _FEWEST_FOLDED:
            yield from alike
        else:
            layers = [row.layers[0] for row in alike]
            yield Row(range_name(layers), layers, alike[0].cells, None)


def _join_spans(spans: list[Span], run: RunData) -> list[Span]:
    """Join spans until they are few enough to be seen, but never across a change of plan."""
    if len(spans) <= _MOST_SPANS:
        return spans
    (first, last), plan_changes = run.step_range, [change.step for change in run.plan_changes]

    def column(span: Span) -> object:
        place = (span.since - first) * _MOST_SPANS // (last - first)
        return place, bisect_right(plan_changes, span.since), span.otherwise

    joined, rank = [], {kind: number for number, kind in enumerate(KINDS)}
    for _, group in groupby(spans, column):
        parts, moved = list(group), dict[str, State]()
        for name, state in (pair for span in parts for pair in span.moved.items()):
            old = moved.get(name, FROZEN)
            is_stronger = rank.get(str(state), len(rank)) >= rank.get(str(old), len(rank))
            moved[name] = state if is_stronger else old
        joined.append(Span(parts[0].since, parts[-1].until, moved, parts[0].otherwise))
    return joined
