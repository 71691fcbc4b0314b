"""The facts of `explain`, as text for 80 columns and as HTML. Neither leaves anything out."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from itertools import zip_longest
from typing import Any

from frostline.codecs.columns import Table, amount, fitted, width_of

WIDTH = 80
_LEAST_ROOM_FOR_NAMES = 20
_TINTS = {"frozen": "#74b3e040", "partly": "#a98bd640", "skipped": "#8884"}

Facts = dict[str, Any]


def as_text(data: Facts) -> str:
    """Where the table is too wide, optimizers go to the footnotes, and then long names under
    headings."""
    layers, footnotes = _layers(data, is_brief=False)
    if width_of(layers.rows, gap=1) > WIDTH:
        layers, footnotes = _layers(data, is_brief=True)
    tables = [_with_headings(layers), *(fitted(t, WIDTH) for t in _change_tables(data))]
    lines = [line for text in footnotes for line in _wrapped(text, indent="    ")]
    lines += [line for text in _sentences(data) for line in _wrapped(text, indent="")]
    return "\n\n".join([*("\n".join(rows) for rows in tables), "\n".join(lines)])


def as_html(data: Facts) -> str:
    layers, footnotes = _layers(data, is_brief=False)
    tints = [_TINTS.get(layer["state"]) for layer in data["layers"]]
    parts = [_html(layers, tints), *(_html(table, ()) for table in _change_tables(data))]
    parts += [f"<div>{escape(text)}</div>" for text in footnotes]
    parts += [f"<p>{escape(text)}</p>" for text in _sentences(data)]
    # Notebooks would take a name between dollar signs for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _layers(data: Facts, is_brief: bool) -> tuple[Table, list[str]]:
    numbers: dict[str, int] = {}
    for rule in (rule for layer in data["layers"] for rule in layer["rules"]):
        numbers.setdefault(rule, len(numbers) + 1)
    rows = [["layer", "kind", "state", "optimizer", "rate", "decay", "params", "fwd", "bwd"]]
    for layer in data["layers"]:
        notes, update = list(layer["rules"]), ["", "", ""]
        if layer["optimizers"]:
            rates = "/".join(f"{rate:.3g}" for rate in layer["rates"])
            update = ["/".join(layer["optimizers"]), rates, f"{layer['decay']:.3g}"]
            notes += ["{}, rate {}, decay {}".format(*update)] if is_brief else []
        marks = "".join(f" [{numbers.setdefault(note, len(numbers) + 1)}]" for note in notes)
        sizes = (amount(layer[key]) for key in ("parameters", "forward_flops", "backward_flops"))
        rows.append([layer["name"], layer["kind"], layer["state"] + marks, *update, *sizes])
    columns = [0, 1, 2, *(() if is_brief else (3, 4, 5)), 6, *((7, 8) if data["flops"] else ())]
    sides = "".join("<<<<>>>>>"[at] for at in columns)
    footnotes = [f"[{number}] {note}" for note, number in numbers.items()]
    return Table([[row[at] for at in columns] for row in rows], sides), footnotes


def _with_headings(table: Table) -> list[str]:
    """Names that are too long lose their start to a line above them."""
    if width_of(table.rows, gap=1) <= WIDTH:
        return fitted(table, WIDTH)
    room = max(_LEAST_ROOM_FOR_NAMES, WIDTH - 2 - width_of([row[1:] for row in table.rows], gap=2))
    longest: dict[str, int] = {}
    for name, *_ in table.rows:
        longest |= {name[:at]: max(len(name), longest.get(name[:at], 0)) for at in _cuts(name)}
    rows, heading = list[Sequence[str]](), ""
    for name, *cells in table.rows:
        cuts = _cuts(name)
        fitting = [cut for cut in cuts if len(name) - cut + 2 <= room]
        if len(heading) not in fitting or not name.startswith(heading):
            heading = ""
            if len(name) > room and cuts:
                for_all = [cut for cut in fitting if longest[name[:cut]] - cut + 2 <= room]
                blocks = [cut for cut in for_all if re.search(r"[./]\d+$", name[:cut])]
                heading = name[: (blocks or for_all or fitting or cuts[-1:])[0]]
                rows += [] if rows[-1][0] == heading else [[heading]]
        rows.append(["  " * bool(heading) + name[len(heading) :], *cells])
    return fitted(Table(rows, table.sides), WIDTH)


def _cuts(name: str) -> list[int]:
    return [cut.start() for cut in re.finditer("(?<=.)[./]", name)]


def _sentences(data: Facts) -> Iterator[str]:
    phase = f' in phase "{data["phase"]}"' if data["phase"] else ""
    yield (
        f"At step {data['step']}{phase}, {data['frozen_parameters']:,} of {data['parameters']:,} "
        "parameters are frozen."
    )
    if full := data["flops_if_all_trained"]:
        yield (
            f"Forward (fwd) and backward (bwd) take {amount(data['flops'])} FLOPs, against "
            f"{amount(full)} if all trained: a saving of {1 - data['flops'] / full:.0%}."
        )
    if data["flops_expected"] != data["flops"]:
        yield (
            f"Skipping branches brings that to {amount(data['flops_expected'])} on average: "
            f"{1 - data['flops_expected'] / data['flops']:.0%} less."
        )
    yield from data["notes"]


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _html(table: Table, tints: Sequence[str | None]) -> str:
    def line(row: Sequence[str], tag: str, tint: str | None = None) -> str:
        cells = (
            f'<{tag} style="text-align:{"left" if side == "<" else "right"}">{escape(cell)}</{tag}>'
            for cell, side in zip(row, table.sides, strict=True)
        )
        style = f' style="background:{tint}"' if tint else ""
        return f"<tr{style}>{''.join(cells)}</tr>"

    head, *rows = table.rows
    body = "".join(line(row, "td", tint) for row, tint in zip_longest(rows, tints))
    return f"<table><thead>{line(head, 'th')}</thead><tbody>{body}</tbody></table>"


def _change_tables(data: Facts) -> Iterator[Table]:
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
        yield Table([("phase", "trains", "optimizer", "params", "updates"), *rows], "<<<>>")
    if data["branches"]:
        rows = [
            (
                branch["name"] or "(model)",
                f"{branch['survival']:.3f}",
                "sample" if branch["per_sample"] else "update",
                "" if branch["per_sample"] else "skipped" if branch["skipped"] else "runs",
                str(branch["skipped_updates"]),
            )
            for branch in data["branches"]
        ]
        yield Table([("branch", "survival", "drawn by", "now", "updates skipped"), *rows], "<><<>")
