"""The command `export`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from frostline.cli.output import Output, note
from frostline.codecs.columns import table
from frostline.codecs.tensor_files import defer_model_tensors, write_state
from frostline.codecs.weight_folders import is_index, is_run, read_index, weights_file
from frostline.errors import FormatError, some, warn
from frostline.export.model_card import ModelCard
from frostline.export.onnx_file import MismatchError, write_onnx
from frostline.export.paths import kind_of, require_free, target_for, write_folder
from frostline.recipes.experiment import open_trained
from frostline.sources.experiment import Exportable, OnnxModel
from frostline.sources.registry import model_file_of
from frostline.tensors.deferred import materialize


def export(net: Path, weights: Path | None, out: Path | None, kind: str | None) -> Output:
    kind = kind_of(kind, out)
    model, weights = _open(net, weights)
    kind = _possible(kind, model, net)
    own = model.native if kind == "native" else None
    ending = {"onnx": ".onnx", "adapter": ""}.get(kind, own.suffix if own else ".safetensors")
    target = target_for(out, ending, net, weights, "adapter" if kind == "adapter" else "model")
    shards = read_index(weights) if is_index(weights) else ()
    require_free(target, not ending, (net, weights, *shards, *model.files))
    facts: dict[str, Any] = {"path": str(target), "format": kind, "weights": str(weights)}
    facts["ok"], card = True, ModelCard(model, weights, target.resolve().name)
    if (adapter := model.adapter) and kind == "adapter":
        write_folder(target, lambda folder: card.write_for_adapter(folder, adapter.write(folder)))
        base = {"base": adapter.base.source, "revision": adapter.base.revision}
        return _written(target, facts | base, f"It is an adapter for {adapter.base}.")
    merge = adapter.merge(kind == "native") if adapter else None
    if kind == "onnx":
        return _as_onnx(model.for_onnx(), target, facts)
    state = merge.model.state_dict() if merge else model.state_dict
    write = own.write if own else partial(_save_tensors, state)
    if ending:
        write(target)
    else:
        write_folder(target, write, card.write_for_model)
    if merge is None:
        return _written(target, facts)
    gap = facts["largest_difference"] = merge.difference(None if ending else target)
    said = f"The adapter is merged in: the largest difference in logits is {gap:.2g}."
    return _written(target, facts, said)


def _possible(kind: str | None, model: Exportable, net: Path) -> str:
    """Return the format, which by default is the one that such a model is usually shared in."""
    usual = "adapter" if model.adapter else "native"
    if kind == "adapter" and model.adapter is None:
        raise FormatError(
            f"{net}: has no adapter to export. Use --format native; or train with [adapter]."
        )
    if kind == "onnx" and model.is_language_model:
        raise FormatError(
            f"{net}: a language model needs a loop and a cache around it, which one ONNX file "
            "does not have. Use --format native, and convert that folder with Optimum."
        )
    return kind or (usual if model.is_language_model else "onnx")


def _open(net: Path, weights: Path | None) -> tuple[Exportable, Path]:
    """A run of `fit` does not describe its model, but still has tensors to give."""
    if net.is_dir():
        if not is_run(net):
            raise FormatError(f"{net}: holds no run. Give the folder that was passed as --out.")
        try:
            model_file_of(net)
        except FormatError as error:
            weights = weights_file(weights or net)
            return Exportable(defer_model_tensors(weights), partial(_raise, error)), weights
    experiment, weights = open_trained(net, weights)
    return experiment.for_export(weights), weights


def _raise(error: FormatError) -> NoReturn:
    raise error


def _as_onnx(model: OnnxModel, target: Path, facts: dict[str, Any]) -> Output:
    materialize(model.model.parameters())
    note("Converting to ONNX, and checking the result with onnxruntime.")
    try:
        checked = write_onnx(model, target)
    except MismatchError as error:
        problem = f"{str(error).strip().rstrip('.')}."
        text = f"FAILED: {problem} {target} was not written."
        return Output(text, facts | {"ok": False, "problem": problem}, ok=False)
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


def _written(target: Path, facts: dict[str, Any], *more: str) -> Output:
    size = sum(file.stat().st_size for file in (target, *target.rglob("*")) if file.is_file())
    amount = f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size:,} bytes"
    first = f"Wrote {target} ({amount}), with the weights of {facts['weights']}."
    return Output("\n\n".join((first, *more)), facts | {"bytes": size})


def _save_tensors(state: Mapping[str, Any], path: Path) -> None:
    if others := write_state(path, state):
        warn(f"{some(others)} is no tensor, so {path} lacks it. Load that with strict=False.")
