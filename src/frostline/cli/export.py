"""`export`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from frostline.cli.output import Outcome, say
from frostline.codecs.columns import table
from frostline.codecs.tensor_files import write_state
from frostline.codecs.weight_folders import is_index, read_index
from frostline.errors import some, warn
from frostline.formats.exporting.onnx_file import MismatchError, write_onnx
from frostline.formats.exporting.opening import find_weights, open_subject
from frostline.formats.exporting.subject import Deployed, Native
from frostline.formats.exporting.targets import kind_of, require_free, target_for, write_folder


def export(net: Path, weights: Path | None, out: Path | None, kind: str | None) -> Outcome:
    kind = kind_of(kind, out)
    weights = find_weights(net, weights)
    subject = open_subject(net, weights)
    own = subject.native if kind == "native" else None
    writer = own or Native(".safetensors", partial(_save_tensors, subject.state))
    ending = ".onnx" if kind == "onnx" else writer.ending
    target = target_for(out, ending, net, weights)
    shards = read_index(weights) if is_index(weights) else ()
    require_free(target, not ending, (net, weights, *shards, *subject.sources))
    facts = {"path": str(target), "format": kind, "weights": str(weights), "ok": True}
    if kind == "onnx":
        return _as_onnx(subject.deployed(), target, facts)
    if ending:
        writer.write(target)
    else:
        write_folder(target, writer.write)
    return _written(target, facts)


def _as_onnx(deployed: Deployed, target: Path, facts: dict[str, Any]) -> Outcome:
    say("Converting to ONNX, and checking the result with onnxruntime.")
    try:
        checked = write_onnx(deployed, target)
    except MismatchError as error:
        problem = f"{str(error).strip().rstrip('.')}."
        text = f"FAILED: {problem} {target} was not written."
        return Outcome(text, facts | {"ok": False, "problem": problem}, ok=False)
    rows = [
        (side, name, f"[{', '.join(map(str, shape))}]")
        for side, shapes in (("input", checked.inputs), ("output", checked.outputs))
        for name, shape in shapes.items()
    ]
    verdict = (
        f"onnxruntime agrees with the model on batches of {' and '.join(map(str, checked.batches))}"
        f": the largest difference is {checked.difference:.2g}."
    )
    facts |= {"inputs": checked.inputs, "outputs": checked.outputs, "batches": checked.batches}
    facts |= {"largest_difference": checked.difference, "relative_difference": checked.relative}
    return _written(target, facts, table(rows, "<<<"), verdict)


def _written(target: Path, facts: dict[str, Any], *more: str) -> Outcome:
    size = sum(file.stat().st_size for file in (target, *target.rglob("*")) if file.is_file())
    amount = f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size:,} bytes"
    first = f"Wrote {target} ({amount}), with the weights of {facts['weights']}."
    return Outcome("\n\n".join((first, *more)), facts | {"bytes": size})


def _save_tensors(state: Mapping[str, Any], path: Path) -> None:
    if others := write_state(path, state):
        warn(f"{some(others)} is no tensor, so {path} lacks it. Load that with strict=False.")
