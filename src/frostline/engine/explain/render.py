"""Render the facts of `explain` as text for a terminal and as HTML."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader

from frostline.codecs.columns import TextTable, fitted, short_count, width_of
from frostline.engine.explain.folding import SIZES, Row, fold_branches, fold_lists, foldings

WIDTH = 80
_SCREEN_WIDTH, _SCREEN_LINES = 100, 40
_MOST_LAYERS_UNFOLDED = 50
_LEAST_ROOM_FOR_NAMES = 20
_FOLDED = "A row with {...} or * adds up layers that are alike. The JSON lists each one."

Facts = dict[str, Any]


def as_text(data: Facts) -> str:
    """Render as text. A long table is folded as far as is needed to fit one screen."""
    text, is_long = "", len(data["layers"]) > _MOST_LAYERS_UNFOLDED
    for layers in foldings(data["layers"]) if is_long else ():
        text = _text(data | {"layers": layers}, is_folded=True)
        if text.count("\n") < _SCREEN_LINES:
            break
    return text or _text(data, is_folded=False)


def _text(data: Facts, is_folded: bool) -> str:
    """If the table is too wide, optimizers go to the footnotes, and then long names go under
    headings."""
    width = _SCREEN_WIDTH if is_folded else WIDTH
    layers, footnotes = _layer_table(data, is_brief=False)
    if width_of(layers.rows, gap=1) > width:
        layers, footnotes = _layer_table(data, is_brief=True)
    others = (fitted(table, width) for table in _schedule_tables(data, is_folded))
    tables = [_with_headings(layers, width), *others]
    sentences = list(_sentences(data))
    if is_folded:
        footnotes = list(map(fold_lists, footnotes))
        sentences = [_FOLDED, *map(fold_lists, sentences)]
    lines = [line for text in footnotes for line in _wrapped(text, width, indent="    ")]
    lines += [line for text in sentences for line in _wrapped(text, width, indent="")]
    return "\n\n".join([*("\n".join(rows) for rows in tables), "\n".join(lines)])


def as_html(data: Facts) -> str:
    layers, footnotes = _layer_table(data, is_brief=False)
    jinja = Environment(loader=PackageLoader(__package__), autoescape=True)
    page = jinja.get_template("explanation.html").render(
        layers=layers,
        states=[layer["state"] for layer in data["layers"]],
        other_tables=_schedule_tables(data, is_folded=False),
        footnotes=footnotes,
        sentences=_sentences(data),
    )
    # Quotes are spelt as `html.escape` spells them.
    return page.replace("&#34;", "&quot;").replace("&#39;", "&#x27;")


def _layer_table(data: Facts, is_brief: bool) -> tuple[TextTable, list[str]]:
    numbers: dict[str, int] = {}
    for rule in (rule for layer in data["layers"] for rule in layer["rules"]):
        numbers.setdefault(rule, len(numbers) + 1)
    rows = [["layer", "kind", "state", "optimizer", "rate", "decay", "params", "fwd", "bwd"]]
    for layer in data["layers"]:
        notes, update = list(layer["rules"]), ["", "", ""]
        if layer["optimizers"]:
            rates = "/".join(f"{rate:.3g}" for rate in layer["rates"])
            if layer.get("is_folded") and len(layer["rates"]) > 2:
                rates = f"{min(layer['rates']):.3g}..{max(layer['rates']):.3g}"
            update = ["/".join(layer["optimizers"]), rates, f"{layer['decay']:.3g}"]
            notes += ["{}, rate {}, decay {}".format(*update)] if is_brief else []
        marks = "".join(f" [{numbers.setdefault(note, len(numbers) + 1)}]" for note in notes)
        sizes = (short_count(layer[key]) for key in SIZES)
        rows.append([layer["name"], layer["kind"], layer["state"] + marks, *update, *sizes])
    columns = [0, 1, 2, *(() if is_brief else (3, 4, 5)), 6, *((7, 8) if data["flops"] else ())]
    sides = "".join("<<<<>>>>>"[at] for at in columns)
    footnotes = [f"[{number}] {note}" for note, number in numbers.items()]
    return TextTable([[row[at] for at in columns] for row in rows], sides), footnotes


def _with_headings(table: TextTable, width: int) -> list[str]:
    """Return the table's lines. A name that is too long loses its start to a line above it."""
    if width_of(table.rows, gap=1) <= width:
        return fitted(table, width)
    room = max(_LEAST_ROOM_FOR_NAMES, width - 2 - width_of([row[1:] for row in table.rows], gap=2))
    longest: dict[str, int] = {}
    for name, *_ in table.rows:
        longest |= {
            name[:at]: max(len(name), longest.get(name[:at], 0)) for at in _separators(name)
        }
    rows, heading = list[Sequence[str]](), ""
    for name, *cells in table.rows:
        cuts = _separators(name)
        fitting = [cut for cut in cuts if len(name) - cut + 2 <= room]
        if len(heading) not in fitting or not name.startswith(heading):
            heading = ""
            if len(name) > room and cuts:
                for_all = [cut for cut in fitting if longest[name[:cut]] - cut + 2 <= room]
                blocks = [
                    cut for cut in for_all if re.search(r"[./](\d+|\{[\d,-]+\})$", name[:cut])
                ]
                heading = name[: (blocks or for_all or fitting or cuts[-1:])[0]]
                rows += [] if rows[-1][0] == heading else [[heading]]
        rows.append(["  " * bool(heading) + name[len(heading) :], *cells])
    return fitted(TextTable(rows, table.sides), width)


def _separators(name: str) -> list[int]:
    return [cut.start() for cut in re.finditer("(?<=.)[./]", name)]


def _sentences(data: Facts) -> Iterator[str]:
    phase = f' in phase "{data["phase"]}"' if data["phase"] else ""
    yield (
        f"At step {data['step']}{phase}, {data['frozen_parameters']:,} of {data['parameters']:,} "
        "parameters are frozen."
    )
    if full := data["flops_if_all_trained"]:
        yield (
            f"Forward (fwd) and backward (bwd) take {short_count(data['flops'])} FLOPs, against "
            f"{short_count(full)} if all trained: a saving of {1 - data['flops'] / full:.0%}."
        )
    if data["flops_expected"] != data["flops"]:
        yield (
            f"Skipping branches brings that to {short_count(data['flops_expected'])} on average: "
            f"{1 - data['flops_expected'] / data['flops']:.0%} less."
        )
    yield from data["notes"]


def _wrapped(text: str, width: int, indent: str) -> list[str]:
    return textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)


def _schedule_tables(data: Facts, is_folded: bool) -> Iterator[TextTable]:
    if data["phases"]:
        rows = [
            (
                phase["name"] + " (now)" * (phase["name"] == data["phase"]),
                phase["train"],
                ", ".join(phase["optimizers"]),
                f"{phase['parameters']:,}",
                str(phase["updates"]),
            )
            for phase in data["phases"]
        ]
        yield TextTable([("phase", "trains", "optimizer", "params", "updates"), *rows], "<<<>>")
    if branches := data["branches"]:
        groups = fold_branches(branches) if is_folded else [(b["name"], [b]) for b in branches]
        header = "branch", "survival", "drawn by", "now", "updates skipped"
        yield TextTable([header, *(_branch_row(*group) for group in groups)], "<><<>")


def _branch_row(name: str, branches: list[Row]) -> tuple[str, ...]:
    survivals = sorted((branch["survival"] for branch in branches), reverse=True)
    skipped, per_sample = sum(branch["skipped"] for branch in branches), branches[0]["per_sample"]
    now = "runs" if not skipped else "skipped" if len(branches) == 1 else f"{skipped} skipped"
    return (
        name or "(model)",
        "..".join(dict.fromkeys(f"{survivals[at]:.3f}" for at in (0, -1))),
        "sample" if per_sample else "update",
        "" if per_sample else now,
        str(sum(branch["skipped_updates"] for branch in branches)),
    )
