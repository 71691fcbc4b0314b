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
from frostline.tasks.base import Label
from frostline.tasks.generation import TextGenerator

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10
_LONGEST_EXCERPT = 50


def predict(
    net: Path,
    request: Request,
    weights: Path | None,
    *,
    names: Path | None,
    thresh: float,
    save: Path | None,
    device: str,
    fast: bool,
) -> Output:
    if not (request.paths or request.typed):
        raise FormatError("there is no input. Give files, a folder, a table or --text TEXT.")
    experiment, weights = open_trained(net, weights)
    choose_device(device)
    inference, items = experiment.for_request(weights, request, names)
    if (unit := inference.unit) != "pictures" and save:
        raise FormatError(f"{net}: this model takes {unit}, which cannot be drawn. Omit --save.")
    engine, drawings = engine_for(inference, device, fast), _drawings(items, save) if save else {}

    def each() -> Iterator[list[Label]]:
        for load in inference.batches:
            batch = load()
            yield from evaluation.predict(inference.task, batch, engine, thresh)[: batch.size]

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
    data: list[Any] = [as_json(label, item.name) for item, labels in found for label in labels]
    return Output(_as_text(found, thresh, unit), data)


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


def _as_text(found: Sequence[tuple[Item, Sequence[Label]]], thresh: float, unit: str) -> str:
    """Every input has at least one row."""
    if len(found) == 1 and not found[0][1]:
        return f"Nothing found with a score above {thresh} in {printable(found[0][0].name)}."
    has_boxes = any(label.box for _, labels in found for label in labels)
    sides = ("left", "top", "width", "height") if has_boxes else ()
    are_texts, are_typed = found[0][0].text is not None, all(i.name == i.text for i, _ in found)
    kind = "row" if unit == "rows" else "image"
    heads = ("text",) if are_typed else ("input", "text") if are_texts else (kind,)
    rows = [(*heads, "label", "score", *sides)]
    for item, labels in found:
        name = "--text" if item.name == item.text else printable(item.name)
        start = (name, _excerpt(" | ".join(item.parts)))[-len(heads) :] if are_texts else (name,)
        for label in labels:
            box = [f"{side:.0f}" for side in label.box] if label.box else [""] * len(sides)
            score = "" if label.score is None else f"{label.score:.2f}"
            rows.append((*start, printable(str(label.name)), score, *box))
        if not labels:
            rows.append((*start, f"(nothing above {thresh})", "", *[""] * len(sides)))
    return table(rows, "<" * len(heads) + "<>" + ">" * len(sides))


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
