"""Draw a sweep's results as one page that loads nothing."""

from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from frostline import __version__
from frostline.codecs.columns import short_bytes, short_count, short_duration
from frostline.run.report.drawing import drawn, environment
from frostline.sweep.record import PlanResult, SweepRecord
from frostline.sweep.selection import Choice

_CHOSEN, _OTHER, _BAND = "#c2410c", "#0f766e", "#bfe5df"


class _Cost(NamedTuple):
    title: str
    of: Callable[[PlanResult], float | None]
    shown: Callable[[Any], str]


_COSTS = (
    _Cost("Time per update", lambda plan: plan.seconds_per_update, short_duration),
    _Cost("Memory", lambda plan: plan.memory, short_bytes),
    _Cost("Trainable parameters", lambda plan: plan.trainable_parameters, short_count),
)


def page(record: SweepRecord, choice: Choice, rows: Sequence[Sequence[str]], **words: Any) -> str:
    """`rows` are the table's, with its headings first and then one for each of the plans."""
    charts = {
        cost.title: _chart(number, record, choice, cost) for number, cost in enumerate(_COSTS)
    }
    template = environment("frostline.sweep").get_template("sweep.html")
    return template.render(
        words | {"labels": ["", *ascii_uppercase]},
        record=record,
        choice=choice,
        rows=rows,
        charts=charts,
        version=__version__,
    )


def _chart(number: int, record: SweepRecord, choice: Choice, cost: _Cost) -> Markup:
    def draw(axes: Axes) -> None:
        edge = choice.best - record.sign * choice.noise
        axes.axhspan(*sorted((edge, choice.best)), color=_BAND, alpha=0.6, lw=0)
        for label, plan in zip(ascii_uppercase, record.plans, strict=False):
            if (x := cost.of(plan)) and plan.longest:
                _mark(axes, x, plan, label, _CHOSEN if plan is choice.plan else _OTHER)
        axes.set_xscale("log")
        axes.margins(x=0.1)
        low, high = axes.get_xlim()
        steps = (1,) if high > 60 * low else (1, 3) if high > 12 * low else (1, 2, 5)
        is_narrow = high < 5 * low
        axes.xaxis.set_major_locator(MaxNLocator(4) if is_narrow else LogLocator(subs=steps))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: cost.shown(value)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))

    return drawn(number, (3.5, 3.3), (0.15, 0.09, 0.8, 0.88), draw)


def _mark(axes: Axes, x: float, plan: PlanResult, label: str, colour: str) -> None:
    """A short run is a hollow mark, and a line joins it to the plan's full run."""
    if plan.short and plan.full:
        axes.plot([x, x], [plan.short.score, plan.full.score], color=colour, lw=0.8, ls=":")
    for trial, face in ((plan.short, "white"), (plan.full, colour)):
        if trial:
            axes.errorbar(x, trial.score, trial.error, fmt="o", color=colour, mfc=face, ms=6, lw=1)
    assert plan.longest
    place = x, plan.longest.score
    axes.annotate(label, place, (6, 3), textcoords="offset points", color=colour, weight="bold")
