"""The command `predict`."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from frostline.cli.inference import as_json, draw, engine_for
from frostline.cli.output import Output, note
from frostline.codecs.columns import printable, table
from frostline.data.requests import DRAWING_ENDING, Item, Request
from frostline.engine.devices import choose_device
from frostline.errors import FormatError, warn
from frostline.recipes.experiment import open_trained
from frostline.run import evaluation
from frostline.tasks.base import THRESHOLDS, Label, PredictionKind
from frostline.tasks.generation import TextGenerator
from frostline.tasks.scores import short_value

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10
_LONGEST_EXCERPT = 50


def predict(
    net: Path,
    request: Request,
    weights: Path | None,
    *,
    names: Path | None,
    thresh: float | None,
    save: Path | None,
    device: str,
    fast: bool,
) -> Output:
    if not (request.paths or request.typed):
        raise FormatError("there is no input. Give files, a folder, a table or --text TEXT.")
    experiment, weights = open_trained(net, weights)
    choose_device(device)
    inference, items = experiment.for_request(weights, request, names)
    kind = inference.task.prediction_kind
    least = THRESHOLDS[kind] if thresh is None else thresh
    if (unit := inference.unit) != "pictures" and save:
        raise FormatError(f"{net}: this model takes {unit}, which cannot be drawn. Omit --save.")
    engine, drawings = engine_for(inference, device, fast), _drawings(items, save) if save else {}

    def each() -> Iterator[list[Label]]:
        for load in inference.batches:
            batch = load()
            yield from evaluation.predict(inference.task, batch, engine, least)[: batch.size]

    found = []
    for labels, item in zip(_with_progress(each(), len(items), unit), items, strict=True):
        found.append((item, labels))
        if save:
            draw(item.file(), labels, drawings[item.name])
    if save:
        note(
            f"Saved {drawings[items[0].name] if len(drawings) == 1 else f'the pictures in {save}'}"
        )
    if isinstance(inference.task, TextGenerator):
        return _answers(found, inference.task.unfinished)
    data = [entry for item, labels in found for entry in _entries(item, labels, kind)]
    return Output(_as_text(found, least, unit, kind), data)


def _entries(item: Item, labels: Sequence[Label], kind: PredictionKind) -> Iterator[Any]:
    """An input has one entry for its numbers, or else one for each of its labels or entities."""
    if kind == "values":
        values = {label.name: label.score for label in labels}
        yield as_json(labels[0], item.name) | {"input": item.name, "values": values}
        return
    for label in labels:
        entry = as_json(label, item.name)
        if kind == "spans":
            start, end = map(int, label.box or ())
            text = label.part_of(str(item.text))
            entry |= {"box": None, "input": item.name, "text": text, "start": start, "end": end}
        yield entry


def _answers(found: Sequence[tuple[Item, Sequence[Label]]], unfinished: int) -> Output:
    """A lone answer is printed as it is, so that it can be piped."""
    if unfinished:
        warn(f"{unfinished:,} of {len(found):,} answers did not end in time. See --new-tokens.")
    blocks = []
    for item, (answer,) in found:
        lines = (printable(line.expandtabs(4)) for line in answer.name.strip().splitlines())
        heading = [f"> {_excerpt(str(item.text))}"] if len(found) > 1 else []
        blocks.append("\n".join((*heading, *lines)))
    data = [{"input": item.name, "text": answer.name} for item, (answer,) in found]
    return Output("\n\n".join(blocks), data)


def _with_progress(results: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """Show a bar on a terminal, and in a log a line at the start, at times and at the end."""
    if total == 1:
        yield from results
    elif sys.stderr.isatty():
        yield from track(results, f"{total:,} {unit}", total, console=Console(stderr=True))
    else:
        note(f"0/{total} {unit}")
        started = shown = time.perf_counter()
        for count, result in enumerate(results, 1):
            if (now := time.perf_counter()) > shown + _SECONDS_BETWEEN_LINES or count == total:
                note(f"{count}/{total} {unit}  {count / (now - started):.1f} {unit}/s")
                shown = now
            yield result


def _as_text(
    found: Sequence[tuple[Item, Sequence[Label]]], thresh: float, unit: str, kind: PredictionKind
) -> str:
    """Every input has at least one row."""
    if len(found) == 1 and not found[0][1]:
        above = f" with a score above {thresh}" if thresh or kind != "spans" else ""
        return f"Nothing found{above} in {printable(found[0][0].name)}."
    has_boxes = any(label.box for _, labels in found for label in labels)
    sides: Sequence[str] = ("left", "top", "width", "height") if has_boxes else ()
    sides = ("start", "end", "words") if kind == "spans" else sides
    are_texts, are_typed = found[0][0].text is not None, all(i.name == i.text for i, _ in found)
    first = "row" if unit == "rows" else "image"
    heads = ("text",) if are_typed else ("input", "text") if are_texts else (first,)
    rows = [(*heads, *(("target", "value") if kind == "values" else ("label", "score")), *sides)]
    number = short_value if kind == "values" else "{:.2f}".format
    for item, labels in found:
        name = "--text" if item.name == item.text else printable(item.name)
        start = (name, _excerpt(" | ".join(item.parts)))[-len(heads) :] if are_texts else (name,)
        for label in labels:
            place = [f"{side:.0f}" for side in label.box] if label.box else [""] * len(sides)
            if kind == "spans":
                place.append(_excerpt(label.part_of(str(item.text))))
            score = "" if label.score is None else number(label.score)
            rows.append((*start, printable(str(label.name)), score, *place))
        if not labels:
            nothing = "(nothing)" if kind == "spans" and not thresh else f"(nothing above {thresh})"
            rows.append((*start, nothing, "", *[""] * len(sides)))
    return table(rows, "<" * len(heads) + "<>" + (">><" if kind == "spans" else ">" * len(sides)))


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return printable(
        line if len(line) <= _LONGEST_EXCERPT else f"{line[: _LONGEST_EXCERPT - 3]}..."
    )


def _drawings(items: Sequence[Item], folder: Path) -> dict[str, Path]:
    """Return where each drawing goes: never over an input, nor over another drawing."""
    taken = {item.file().resolve() for item in items}
    targets: dict[str, Path] = {}
    for item in (item for item in items if item.name not in targets):
        target = folder / item.subfolder / f"{item.file().stem}{DRAWING_ENDING}"
        if target.resolve() in taken:
            raise FormatError(
                f"{item.name}: its picture would overwrite {target}, which this command also "
                "reads or writes. Give images with distinct names, or run it once for each folder."
            )
        taken.add(target.resolve())
        targets[item.name] = target
    return targets
