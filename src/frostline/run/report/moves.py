"""The map of layers by time. That a layer was frozen is a state of its own, never a distance."""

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
from frostline.run.report.account import Account
from frostline.run.report.layers import ROOT, Layer, span_of

UNKNOWN = "unknown"
KINDS = {
    FROZEN: "frozen",
    UNMOVED: "not frozen, yet no bit changed",
    STATISTICS: "only its statistics moved",
    MOVED: "moved; distance not recorded",
    UNKNOWN: "not recorded",
}
"""Where spans are joined, the later in this list stands for both."""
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
    layers: Sequence[Layer]
    cells: list[tuple[str, int]]
    """A kind or a shade, and for how many updates."""
    distance: float | None
    """The last on record."""


@dataclass(frozen=True)
class Map:
    rows: list[Row]
    decades: list[float]
    """The labels of the shades, evenly spaced."""
    kinds: list[str]
    ticks: list[tuple[int, float]]
    """Steps, with their places in percent."""
    turns: list[float]


def moves(run: Account, layers: Sequence[Layer]) -> Map | None:
    (first, last), spans = run.extent, _joined(list(_spans(run, layers)), run)
    if not spans:
        return None
    noted = {name for span in spans for name in span.moved}
    shown = [
        x for x in layers if x.parameters or x.name in noted or x.state in ("frozen", "breach")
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
    return Map(
        rows=list(_folded(rows)) if len(rows) > _ROWS_BEFORE_FOLDING else rows,
        decades=[10.0**power for power in range(low, high + 1)] if numbers else [],
        kinds=[kind for kind in KINDS if kind in used],
        ticks=[(int(s), 100 * (s - first) / (last - first)) for s in steps if first <= s <= last],
        turns=[100 * (turn.step - first) / (last - first) for turn in run.turns],
    )


def _spans(run: Account, layers: Sequence[Layer]) -> Iterator[Span]:
    """Without gaps. The ledger fills in for the time before the diary."""
    (reached, last), start = run.extent, run.diary[0]["step"] if run.diary else math.inf
    earlier = takewhile(lambda span: span.until <= start, _by_ledger(run, layers))
    noted = (Span(int(x["since"]), x["step"], x["moved"]) for x in run.diary if "since" in x)
    for span in (*earlier, *noted):
        if reached <= span.since < span.until <= last:
            if reached < span.since:
                yield Span(reached, span.since, {}, UNKNOWN)
            yield span
            reached = span.until
    if reached < last:
        yield Span(reached, last, {}, UNKNOWN)


def _by_ledger(run: Account, layers: Sequence[Layer]) -> Iterator[Span]:
    """Digests tell whether a layer changed between two entries that have them all, but neither by
    how much nor when. So it counts as moved wherever the plan left it free."""
    surveys = [e for e in run.course if e["event"] in ("start", "checkpoint", "resume", "end")]
    plan = {stage["step"]: set(stage["frozen"]) for stage in run.record.get("plan", ())}
    turns = [turn.step for turn in run.turns]
    for before, after in pairwise(surveys):
        old, new = (entry["frozen"] | entry["free"] for entry in (before, after))
        ends = {before["step"], after["step"]}
        for since, until in pairwise(
            sorted(ends | {t for t in turns if min(ends) < t < max(ends)})
        ):
            held = plan.get(max((step for step in plan if step <= since), default=None), set())
            moved = {
                x.name: MOVED if any(old.get(key) != new.get(key) for key in free) else UNMOVED
                for x in layers
                if (
                    free := [
                        key for key in x.tensors if key not in held and key in old and key in new
                    ]
                )
            }
            yield Span(since, until, moved)


def _folded(rows: Sequence[Row]) -> Iterator[Row]:
    """Neighbours that were frozen throughout share a row."""
    for _, group in groupby(rows, lambda row: row.layers[0].state == "frozen" or row.name):
        if len(alike := list(group)) < _FEWEST_FOLDED:
            yield from alike
        else:
            layers = [row.layers[0] for row in alike]
            yield Row(span_of(layers), layers, alike[0].cells, None)


def _joined(spans: list[Span], run: Account) -> list[Span]:
    """Few enough to be seen, but never across a change of plan."""
    if len(spans) <= _MOST_SPANS:
        return spans
    (first, last), turns = run.extent, [turn.step for turn in run.turns]

    def column(span: Span) -> object:
        place = (span.since - first) * _MOST_SPANS // (last - first)
        return place, bisect_right(turns, span.since), span.otherwise

    joined, rank = [], {kind: number for number, kind in enumerate(KINDS)}
    for _, group in groupby(spans, column):
        parts, moved = list(group), dict[str, State]()
        for name, state in (pair for span in parts for pair in span.moved.items()):
            old = moved.get(name, FROZEN)
            is_stronger = rank.get(str(state), len(rank)) >= rank.get(str(old), len(rank))
            moved[name] = state if is_stronger else old
        joined.append(Span(parts[0].since, parts[-1].until, moved, parts[0].otherwise))
    return joined
