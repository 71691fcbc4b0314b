"""Put the page together. The template escapes every value, and the page may load nothing.

The verdict is always there. Each other part is made by itself, so that a damaged file costs only
the parts that need it.
"""

import base64
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, UndefinedError
from markupsafe import Markup

from frostline import __version__
from frostline.codecs.columns import short_count, short_duration
from frostline.engine.precision_notes import describe
from frostline.errors import FormatError
from frostline.plan.decisions import sentence
from frostline.run.report import confusion, heatmap, layers
from frostline.run.report.charts import charts
from frostline.run.report.drawing import environment
from frostline.run.report.run_data import MOST_DECISIONS, RunData
from frostline.run.samples import SAMPLES
from frostline.run.stats import STATS
from frostline.run.verify import Verdict
from frostline.tasks.scores import short_value

_DAMAGE_ERRORS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
_TASKS = {
    "data": ("waiting for data", "#d9a406"),
    "forward": ("forward pass and loss", "#0f766e"),
    "backward": ("backward pass", "#5bb8aa"),
    "update": ("update", "#c2410c"),
    "step": ("forward, backward and update", "#0f766e"),
    "validation": ("validation and samples", "#8b5cc7"),
    "checkpoints": ("checkpoints", "#2b7bba"),
    "set-up": ("set-up", "#64748b"),
    "records": ("logs and progress", "#c3ccd6"),
}
_LEAST_PERCENT = 0.00009  # Below this, a sketch's rounding shows.
_MOST_SPIKES = 12
_BOX_COLOURS = "#ff3b30", "#00c2ff", "#ffd60a", "#30d158", "#ff5cf4", "#ff9500", "#8e7dff"


class Page(NamedTuple):
    html: str
    missing: list[str]
    """Each of these says what the page could not show, and why."""


def page(folder: Path, verdict: Verdict) -> Page:
    builder = _PageBuilder(RunData(folder), verdict)
    parts = {
        "The summary": builder.summary,
        "Curves": builder.curves,
        "Confusion matrix": builder.confusion,
        "Sample predictions": builder.samples,
        "How far each layer moved": builder.movement,
        "The network": builder.network,
        "Where the time went": builder.time,
        "The run": builder.facts,
    }
    sections = {title: builder.render_or_explain(title, make) for title, make in parts.items()}
    name = folder.resolve().name
    top = sections.pop("The summary")
    shown = {title: body for title, body in sections.items() if body}
    html = builder.render("page.html", name=name, top=top, sections=shown, version=__version__)
    return Page(html, builder.missing)


class _PageBuilder:
    def __init__(self, run: RunData, verdict: Verdict) -> None:
        self._run, self._verdict = run, verdict
        self.missing: list[str] = []

    def render(self, template: str, **values: Any) -> Markup:
        return Markup(_templates().get_template(template).render(values, verdict=self._verdict))

    def render_or_explain(self, title: str, make: Callable[[], Markup]) -> Markup:
        try:
            return make()
        except FormatError as cause:
            return self._notice(str(cause))
        except (*_DAMAGE_ERRORS, UndefinedError) as cause:
            return self._notice(f"{title} cannot be shown, as the records are damaged: {cause!r}.")

    def summary(self) -> Markup:
        run, figures = self._run, {}
        if run.updates:
            figures["updates"] = f"{run.step_range[1] - run.step_range[0]:,}"
            figures["last loss"] = f"{run.updates[-1]['loss']:.4g}"
        figures |= {"wild updates held back": f"{len(run.spikes):,}"} if run.spikes else {}
        figures |= {name: f"{s[max(s)]:.4g}" for name, s in list(run.scores.items())[:2]}
        found = self._layers()
        if total := sum(layer.own_parameters for layer in found):
            held = sum(layer.own_parameters for layer in found if layer.state == "frozen")
            figures[f"of {short_count(total)} parameters always frozen"] = f"{held / total:.0%}"
        if seconds := sum(self._seconds().values()):
            figures["time" if run.stats else "time in updates"] = short_duration(seconds)
        return self.render("summary.html", figures=figures)

    def curves(self) -> Markup:
        run, notices = self._run, []
        if not run.updates:
            notices.append(self._notice("No update is on record in metrics.jsonl."))
        if not run.scores:
            notices.append(self._notice("No validation is on record, so there are no scores."))
        if not run.stats and not any("dropblock" in line for line in run.updates):
            notices.append(self._notice("This run did not record DropBlock's rate, if it had any."))
        found = self._layers()
        plan_changes = [
            (change.step, verb, layers.names_with(found, set(keys)))
            for change in run.plan_changes
            for verb, keys in (("thaw", change.thawed), ("freeze", change.frozen))
            if keys
        ]
        drawn = charts(run)
        titles = {chart.title for chart in drawn}
        others = {name: s[max(s)] for name, s in run.scores.items() if name not in titles}
        return self.render(
            "curves.html", charts=drawn, plan_changes=plan_changes, others=others, notices=notices
        )

    def movement(self) -> Markup:
        run = self._run
        if not (found := heatmap.heatmap(run, self._layers())) or not found.rows:
            return self._notice("No layer's movement is on record yet.")
        notice = ""
        if not run.stats:
            notice = self._no_stats_notice(
                "distances. The map has what the ledger's digests tell: whether a layer changed "
                "between two checkpoints"
            )
        elif (start := run.stats[0]["step"]) > run.step_range[0]:
            notice = self._notice(
                f"Distances and times count from update {start:,}; none were recorded before."
            )
        decided, count = list(map(sentence, run.decisions[:MOST_DECISIONS])), len(run.decisions)
        return self.render("movement.html", map=found, notice=notice, decided=decided, count=count)

    def network(self) -> Markup:
        if not any(layer.tensors for layer in self._layers()):
            return self._notice("The ledger names no layers.")
        run, found = self._run, self._layers()
        return self.render(
            "network.html",
            layers=found,
            heights=layers.heights(found),
            arcs="".join(layers.arcs(found)),
            groups=layers.groups(found),
            states={layer.state for layer in found},
            notice="" if run.stats else self._no_stats_notice("the layers' sizes and wiring"),
        )

    def time(self) -> Markup:
        run, seconds = self._run, self._seconds()
        if not (total := sum(seconds.values())):
            return self._notice("No times are on record.")
        tasks = [(*_TASKS[task], seconds[task]) for task in _TASKS if seconds.get(task)]
        busy = sum(line.get("seconds", 0) for line in run.updates)
        speed = busy and sum(line.get("images", 0) for line in run.updates) / busy
        what = "the time of each pass, of validation, of checkpoints or of set-up"
        notice = "" if run.stats else self._no_stats_notice(what)
        return self.render("time.html", tasks=tasks, total=total, speed=speed, notice=notice)

    def confusion(self) -> Markup:
        """Only a classifier with a validation set has one, so it is not missed elsewhere."""
        if "confusion" not in (stored := self._run.samples or {}):
            return Markup()
        found = confusion.matrix(stored["confusion"])
        return self.render("confusion.html", matrix=found, step=stored["step"])

    def samples(self) -> Markup:
        run = self._run
        if run.samples is None:
            why = "This run did not record sample predictions."
            if run.has(SAMPLES):
                why = f"{SAMPLES} cannot be read, so there are no sample predictions."
            elif run.stats and not run.record.get("network") and self._verdict.finished:
                why += " fit keeps them where a batch is images with a class for each."
            elif run.stats and self._verdict.ok and not self._verdict.finished:
                why = "Sample predictions are made when the run ends."
            return self._notice(why)
        samples = [dict(sample) for sample in run.samples["samples"]]
        for sample in samples:
            sample["url"] = _url(sample["picture"]) if "picture" in sample else None
        labels = (label for s in samples for key in ("truth", "predictions") for label in s[key])
        boxed = Counter(label["name"] for label in labels if "box" in label)
        colours = dict(zip((name for name, _ in boxed.most_common()), cycle(_BOX_COLOURS)))
        step = run.samples["step"]
        return self.render("samples.html", samples=samples, colours=colours, step=step)

    def facts(self) -> Markup:
        if not self._run.record:
            return self._notice("run.json cannot be read.")
        return self.render("facts.html", facts=list(self._facts()))

    def _facts(self) -> Iterator[tuple[str, list[Any]]]:
        record, verdict = self._run.record, self._verdict
        yield "rules", record["rules"]
        yield from ((key, [value]) for key, value in record["sources"].items() if value)
        for key, counts in (("phases", verdict.phases), ("skipped", verdict.skipped)):
            if parts := [f"{name} ({n:,}\N{MULTIPLICATION SIGN})" for name, n in counts.items()]:
                yield key, [", ".join(parts)]
        for entry in [entry for entry in self._run.entries if "precision" in entry][-1:]:
            yield "frozen precision", [describe(entry["precision"]).partition(": ")[2]]
        if spikes := [_describe_spike(line) for line in self._run.spikes]:
            more = len(spikes) - _MOST_SPIKES
            yield "spikes", spikes[:_MOST_SPIKES] + [f"and {more:,} more"] * (more > 0)
        for entry in [entry for entry in self._run.entries if "best" in entry][-1:]:
            for name, score in entry["best"].items():
                best = f"{name.removeprefix('-')} {score:.4g}, after update {entry['step']:,}"
                yield "best", [best]
        yield from ((key, [record[key]]) for key in ("seed", "processes") if key in record)
        yield "trained with", [f"frostline {record['frostline']}, PyTorch {record['torch']}"]

    def _layers(self) -> list[layers.LayerInfo]:
        return layers.read_layers(self._run, self._verdict.breaches)

    def _seconds(self) -> dict[str, float]:
        seconds = defaultdict[str, float](float)
        for line in self._run.stats:
            for task, spent in line.get("seconds", {}).items():
                seconds[task] += spent
        for line in () if self._run.stats else self._run.updates:
            seconds["data"] += line.get("waiting", 0)
            seconds["step"] += line.get("seconds", 0) - line.get("waiting", 0)
        return seconds

    def _no_stats_notice(self, what: str) -> Markup:
        if self._run.has(STATS):
            return self._notice(f"{STATS} cannot be read, and had {what}.")
        return self._notice(f"This run did not record {what}.")

    def _notice(self, sentence: str) -> Markup:
        self.missing += [] if sentence in self.missing else [sentence]
        return Markup('<p class="lack">{}</p>').format(sentence)


@cache
def _templates() -> Environment:
    jinja = environment()
    jinja.filters |= {"share": _share, "duration": short_duration, "commas": "{:,}".format}
    jinja.filters["value"] = short_value
    jinja.globals |= {"STATES": layers.STATES, "ROOT": layers.ROOT}
    jinja.globals |= {"KINDS": heatmap.KINDS, "SHADES": heatmap.SHADES}
    return jinja


def _describe_spike(line: dict[str, Any]) -> str:
    """Describe a spike. The line of a skipped update has the count of the updates before it."""
    spike, number = line["spike"], line["step"] + ("loss" not in line)
    return f"update {number:,} was {spike['action']}: {spike['cause']}"


def _url(picture: dict[str, Any]) -> str:
    """Return a data URL that can only be a picture, whatever the file holds."""
    kind = {"png": "png", "jpeg": "jpeg"}[picture["type"]]
    content = base64.b64encode(base64.b64decode(picture["base64"], validate=True))
    return f"data:image/{kind};base64,{content.decode()}"


def _share(value: float) -> str:
    if (percent := 100 * value) < _LEAST_PERCENT:
        return "≈0%"
    return f"{percent:,.0f}%" if 100 <= percent < 1e6 else f"{float(f'{percent:.2g}'):g}%"
