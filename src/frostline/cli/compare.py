"""The command `compare`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

from frostline.cli.output import Output
from frostline.codecs.columns import TextTable, fitted, short_duration
from frostline.errors import some
from frostline.run.summary import RunSummary, summarise

_ABSENT = "-"
_WIDTH_OF_A_RUN, _WIDTH_OF_NAMES = 48, 30
_MOST_DIFFERENCES_SHOWN = 40


def compare(folders: Sequence[Path]) -> Output:
    runs = [summarise(folder) for folder in folders]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    differences = {key: row for key, row in values.items() if row.count(row[0]) < len(row)}
    validation, notes = _validation(runs)

    rows: list[Sequence[str]] = [["", *(_text(run.run) for run in runs)], *_results(runs)]
    if changed := list(_differences(differences)):
        rows += [[" "], ["What differed:"], *changed[:_MOST_DIFFERENCES_SHOWN]]
    if (more := len(changed) - _MOST_DIFFERENCES_SHOWN) > 0:
        notes.insert(0, f"{more} more differences are in --json.")
    elif not changed and len(runs) > 1:
        notes.insert(0, "Nothing that these runs recorded of their settings differs.")
    width = _WIDTH_OF_NAMES + _WIDTH_OF_A_RUN * len(runs)
    lines = [line.rstrip() for line in fitted(TextTable(rows, "<" * (len(runs) + 1)), width)]
    facts: dict[str, Any] = {"runs": [asdict(run) for run in runs], "differences": differences}
    facts |= {"validation_data": validation, "notes": notes}
    return Output("\n".join([*lines, *([""] if notes else []), *notes]), facts)


def _results(runs: Sequence[RunSummary]) -> Iterator[list[str]]:
    yield ["state", *(run.state for run in runs)]
    yield ["updates", *(f"{run.steps:,}" for run in runs)]
    yield ["time", *(_ABSENT if r.seconds is None else short_duration(r.seconds) for r in runs)]
    yield ["trainable", *(_count(r.trainable_parameters, r.trainable_tensors) for r in runs)]
    yield ["frozen throughout", *(_count(r.frozen_parameters, r.frozen_tensors) for r in runs)]
    yield ["training loss", *(_ABSENT if r.loss is None else f"{r.loss:.4g}" for r in runs)]
    for name in dict.fromkeys(name for run in runs for name in run.scores):
        for which in ("last", "best"):
            yield [f"{_text(name)}, {which}", *(_score(r.scores.get(name), which) for r in runs)]


def _differences(differences: dict[str, list[Any]]) -> Iterator[list[str]]:
    for key, row in differences.items():
        if key != "rules":
            yield [_text(key), *(_ABSENT if value is None else _text(value) for value in row)]
            continue
        own = [[rule for rule in rules if any(rule not in other for other in row)] for rules in row]
        own = own if any(own) else row  # Only their order differs.
        for place in range(max(map(len, own))):
            cells = (_text(rules[place]) if place < len(rules) else "" for rules in own)
            yield ["" if place else key, *(cell or _ABSENT * (not place) for cell in cells)]


def _validation(runs: Sequence[RunSummary]) -> tuple[str | None, list[str]]:
    """Return whether the scores' data is `same`, `different` or `unknown`, and what to say."""
    pairs: dict[str, list[str]] = {}
    for a, b in combinations([run for run in runs if run.scores], 2):
        found = _sameness(a.validation_data, b.validation_data)
        pairs.setdefault(found, []).append(f"{_text(a.run)} and {_text(b.run)}")
    sentences = {
        "different": "These were scored on different validation data, and do not compare: {}.",
        "unknown": "The records do not show whether these were scored on the same data: {}.",
    }
    notes = [text.format(some(pairs[kind], 3)) for kind, text in sentences.items() if kind in pairs]
    return next((kind for kind in (*sentences, "same") if kind in pairs), None), notes


def _sameness(a: dict[str, Any], b: dict[str, Any]) -> str:
    if "fingerprint" in a and "fingerprint" in b:
        return "same" if a["fingerprint"] == b["fingerprint"] else "different"
    if "all_data" in a and "all_data" in b:
        if a["all_data"] == b["all_data"]:
            return "same"
        # The fingerprint covers the training data too, which may be all that differs.
        is_one_file = all(a.get(key) == b.get(key) for key in ("source", "limit", "is_own_set"))
        return "unknown" if is_one_file and "is_own_set" in a else "different"
    if "samples" in a and "samples" in b:
        return "different" if a["samples"] != b["samples"] else "same" if a == b else "unknown"
    return "unknown"


def _text(value: Any) -> str:
    """Return a value on one line, without anything that a terminal would act on."""
    is_plain = isinstance(value, str) and value.isprintable()
    return value if is_plain else json.dumps(value)


def _score(score: dict[str, Any] | None, which: str) -> str:
    if score is None:
        return _ABSENT
    value = score[which]
    return "not finite" if value is None else f"{value:.4g} (update {score[f'{which}_step']:,})"


def _count(parameters: int | None, tensors: int) -> str:
    return f"{'' if parameters is None else f'{parameters:,} parameters, '}{tensors:,} tensors"
