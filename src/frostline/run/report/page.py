"""Put the page together. The template escapes every value, and the page may load nothing.

The verdict is always there. Each other part is made by itself, so that a damaged file costs only
the parts that need it.
"""

import base64
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined, Template, UndefinedError
from markupsafe import Markup

from frostline import __version__
from frostline.codecs.columns import amount
from frostline.errors import FormatError
from frostline.run.diary import DIARY
from frostline.run.report import layers, moves, template
from frostline.run.report.account import Account
from frostline.run.report.charts import charts
from frostline.run.samples import SAMPLES
from frostline.run.verify import Verdict

_DAMAGE = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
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
_BOX_COLOURS = "#ff3b30", "#00c2ff", "#ffd60a", "#30d158", "#ff5cf4", "#ff9500", "#8e7dff"


class Page(NamedTuple):
    html: str
    missing: list[str]
    """What it could not show, and why."""


def page(folder: Path, verdict: Verdict) -> Page:
    maker = _Maker(Account(folder), verdict)
    parts = {
        "The summary": maker.summary,
        "Curves": maker.curves,
        "How far each layer moved": maker.movement,
        "The network": maker.network,
        "Where the time went": maker.time,
        "Sample predictions": maker.samples,
        "The run": maker.facts,
    }
    sections = {title: maker.guarded(title, make) for title, make in parts.items()}
    name = folder.resolve().name
    top = sections.pop("The summary")
    html = maker.render(template.PAGE, name=name, top=top, sections=sections, version=__version__)
    return Page(html, maker.missing)


class _Maker:
    def __init__(self, run: Account, verdict: Verdict) -> None:
        self._run, self._verdict = run, verdict
        self.missing: list[str] = []

    def render(self, text: str, **values: Any) -> Markup:
        return Markup(_compiled(text).render(values, verdict=self._verdict))

    def guarded(self, title: str, make: Callable[[], Markup]) -> Markup:
        try:
            return make()
        except FormatError as cause:
            return self._lack(str(cause))
        except (*_DAMAGE, UndefinedError) as cause:
            return self._lack(f"{title} cannot be shown, as the records are damaged: {cause!r}.")

    def summary(self) -> Markup:
        run, figures = self._run, {}
        if run.updates:
            figures["updates"] = f"{len(run.updates):,}"
            figures["last loss"] = f"{run.updates[-1]['loss']:.4g}"
        figures |= {name: f"{s[max(s)]:.4g}" for name, s in list(run.scores.items())[:2]}
        found = self._layers()
        if total := sum(layer.parameters or 0 for layer in found):
            held = sum(layer.parameters or 0 for layer in found if layer.state == "frozen")
            figures[f"of {amount(total)} parameters always frozen"] = f"{held / total:.0%}"
        if seconds := sum(self._seconds().values()):
            figures["time" if run.diary else "time in updates"] = _duration(seconds)
        return self.render(template.SUMMARY, figures=figures)

    def curves(self) -> Markup:
        run, lacks = self._run, []
        if not run.updates:
            lacks.append(self._lack("No update is on record in metrics.jsonl."))
        if not run.scores:
            lacks.append(self._lack("No validation is on record, so there are no scores."))
        if not run.diary and not any("dropblock" in line for line in run.updates):
            lacks.append(self._lack("This run did not record DropBlock's rate, if it had any."))
        found = self._layers()
        turns = [
            (turn.step, verb, layers.holding(found, set(keys)))
            for turn in run.turns
            for verb, keys in (("thaw", turn.thawed), ("freeze", turn.frozen))
            if keys
        ]
        drawn = charts(run)
        titles = {chart.title for chart in drawn}
        others = {name: s[max(s)] for name, s in run.scores.items() if name not in titles}
        return self.render(template.CURVES, charts=drawn, turns=turns, others=others, lacks=lacks)

    def movement(self) -> Markup:
        run = self._run
        if not (found := moves.moves(run, self._layers())) or not found.rows:
            return self._lack("No layer's movement is on record yet.")
        lack = ""
        if not run.diary:
            lack = self._lack(
                f"{self._without_diary('distances')} The map has what the ledger's digests tell: "
                "whether a layer changed between two checkpoints."
            )
        elif (start := run.diary[0]["step"]) > run.extent[0]:
            lack = self._lack(
                f"Distances and times count from update {start:,}; none were recorded before."
            )
        return self.render(template.MOVEMENT, map=found, lack=lack)

    def network(self) -> Markup:
        if not any(layer.tensors for layer in self._layers()):
            return self._lack("The ledger names no layers.")
        run, found = self._run, self._layers()
        return self.render(
            template.NETWORK,
            layers=found,
            heights=layers.heights(found),
            arcs="".join(layers.arcs(found)),
            stretches=layers.stretches(found),
            states={layer.state for layer in found},
            lack=""
            if run.diary
            else self._lack(self._without_diary("the layers' sizes and wiring")),
        )

    def time(self) -> Markup:
        run, seconds = self._run, self._seconds()
        if not (total := sum(seconds.values())):
            return self._lack("No times are on record.")
        tasks = [(*_TASKS[task], seconds[task]) for task in _TASKS if seconds.get(task)]
        busy = sum(line.get("seconds", 0) for line in run.updates)
        speed = busy and sum(line.get("images", 0) for line in run.updates) / busy
        what = "the time of each pass, of validation, of checkpoints or of set-up"
        lack = "" if run.diary else self._lack(self._without_diary(what))
        return self.render(template.TIME, tasks=tasks, total=total, speed=speed, lack=lack)

    def samples(self) -> Markup:
        run = self._run
        if run.samples is None:
            why = "This run did not record sample predictions."
            if run.has(SAMPLES):
                why = f"{SAMPLES} cannot be read, so there are no sample predictions."
            elif run.diary and not run.record.get("network") and self._verdict.finished:
                why += " fit keeps them where a batch is images with a class for each."
            elif run.diary and self._verdict.ok and not self._verdict.finished:
                why = "Sample predictions are made when the run ends."
            return self._lack(why)
        samples = [dict(sample) for sample in run.samples["samples"]]
        for sample in samples:
            sample["url"] = _url(sample["picture"]) if "picture" in sample else None
        labels = (label for s in samples for key in ("truth", "predictions") for label in s[key])
        boxed = Counter(label["name"] for label in labels if "box" in label)
        colours = dict(zip((name for name, _ in boxed.most_common()), cycle(_BOX_COLOURS)))
        step = run.samples["step"]
        return self.render(template.SAMPLES, samples=samples, colours=colours, step=step)

    def facts(self) -> Markup:
        if not self._run.record:
            return self._lack("run.json cannot be read.")
        return self.render(template.FACTS, facts=list(self._facts()))

    def _facts(self) -> Iterator[tuple[str, list[Any]]]:
        record, verdict = self._run.record, self._verdict
        yield "rules", record["rules"]
        yield from ((key, [value]) for key, value in record["sources"].items() if value)
        for key, counts in (("phases", verdict.phases), ("skipped", verdict.skipped)):
            if counts:
                yield (
                    key,
                    [
                        ", ".join(
                            f"{name} ({n:,}\N{MULTIPLICATION SIGN})" for name, n in counts.items()
                        )
                    ],
                )
        for entry in [entry for entry in self._run.course if "best" in entry][-1:]:
            for name, score in entry["best"].items():
                yield (
                    "best",
                    [f"{name.removeprefix('-')} {score:.4g}, after update {entry['step']:,}"],
                )
        yield from ((key, [record[key]]) for key in ("seed", "processes") if key in record)
        yield "trained with", [f"frostline {record['frostline']}, PyTorch {record['torch']}"]

    def _layers(self) -> list[layers.Layer]:
        return layers.layers_of(self._run, self._verdict.breaches)

    def _seconds(self) -> dict[str, float]:
        seconds = defaultdict[str, float](float)
        for line in self._run.diary:
            for task, spent in line.get("seconds", {}).items():
                seconds[task] += spent
        for line in () if self._run.diary else self._run.updates:
            seconds["data"] += line.get("waiting", 0)
            seconds["step"] += line.get("seconds", 0) - line.get("waiting", 0)
        return seconds

    def _without_diary(self, what: str) -> str:
        if self._run.has(DIARY):
            return f"{DIARY} cannot be read, and had {what}."
        return f"This run did not record {what}."

    def _lack(self, sentence: str) -> Markup:
        self.missing += [] if sentence in self.missing else [sentence]
        return Markup('<p class="lack">{}</p>').format(sentence)


@cache
def _compiled(text: str) -> Template:
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters |= {"share": _share, "duration": _duration}
    jinja.filters |= {"commas": "{:,}".format}
    names = {"STATES": layers.STATES, "ROOT": layers.ROOT, "style": Markup(template.STYLE)}
    return jinja.from_string(text, names | {"KINDS": moves.KINDS, "SHADES": moves.SHADES})


def _url(picture: dict[str, Any]) -> str:
    """Of the picture itself, whatever the file holds."""
    kind = {"png": "png", "jpeg": "jpeg"}[picture["type"]]
    content = base64.b64encode(base64.b64decode(picture["base64"], validate=True))
    return f"data:image/{kind};base64,{content.decode()}"


def _share(value: float) -> str:
    if (percent := 100 * value) < _LEAST_PERCENT:
        return "≈0%"
    return f"{percent:,.0f}%" if 100 <= percent < 1e6 else f"{float(f'{percent:.2g}'):g}%"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))
