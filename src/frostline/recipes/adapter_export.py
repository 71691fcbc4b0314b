"""Export an adapter as PEFT stores it, or merged into its base."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from frostline.codecs.base_record import digests_of
from frostline.codecs.tensor_files import write_safetensors
from frostline.errors import FormatError, some, warn
from frostline.plan.packed import can_train
from frostline.proof.names import split_adapter, usual_spelling
from frostline.recipes.adapter_config import peft_module, without_peft_notes
from frostline.recipes.adapters import matches, task_type, train_in_place
from frostline.recipes.model import PreparedModel, trace_calls
from frostline.sources.experiment import AdapterExport, Merge
from frostline.sources.hf_files import name_and_revision
from frostline.sources.stored_types import half_layers, in_float32, is_quantised, widen
from frostline.tasks.base import main_output
from frostline.tensors.parts import flatten
from frostline.tensors.storage import storage_of

_TOLERANCE = 1e-3
"""A merge in float32 may move a logit by this share of the largest."""


def adapter_export(prepared: PreparedModel) -> AdapterExport | None:
    if prepared.model.base is None:
        return None
    write, merge = partial(_write_adapter, prepared), partial(_merge, prepared)
    return AdapterExport(prepared.model.base, write, merge)


def _write_adapter(prepared: PreparedModel, folder: Path) -> dict[str, Any]:
    """Return what `from_pretrained` must be told to build the base with the right head."""
    model, peft = prepared.model, peft_module()
    wrapper, base = model.adapter, model.base
    assert base is not None
    config, inner = copy.copy(wrapper.peft_config["default"]), wrapper.get_base_model()
    tensors = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    prefix = "base_model." if config.is_prompt_learning else "base_model.model."
    names = [name for name, _ in inner.named_modules()]
    for name in matches(getattr(config, "modules_to_save", None) or [], names):
        tensors |= inner.get_submodule(name).state_dict(prefix=f"{prefix}{name}.")
    _require_all_saved(prepared, {usual_spelling(key.removeprefix(prefix)) for key in tensors})
    if model.new_rows:  # transformers would draw the new entries of a head's bias at random.
        last = inner.get_output_embeddings()
        name = next((name for name, layer in inner.named_modules() if layer is last), "")
        state = last.state_dict(prefix=f"{prefix}{name}.") if name else {}
        tensors |= {key: tensor for key, tensor in state.items() if key.endswith(".bias")}
    is_named = base.source.startswith("hf:") and not (base.weights or base.is_copied)
    if base.weights or base.is_copied:
        needed = base.weights or "the run's own files"
        warn(f"The adapter fits only the base in {needed}. For a whole model, use --format native.")
    config.base_model_name_or_path = name_and_revision(base.source, None)[0] if is_named else None
    config.revision, config.inference_mode = base.revision, True
    config.task_type = task_type(model, prepared.task)
    for key, value in vars(config).items():
        setattr(config, key, sorted(value) if isinstance(value, set) else value)
    origin = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    if model.save_inputs:
        model.save_inputs(folder, prepared.collator.images)
    if prepared.task.head == "language" or not is_named:
        return {"dtype": "float32"} if is_named else {}
    padding = (
        {"pad_token_id": inner.config.get_text_config().pad_token_id} if model.tokenizer else {}
    )
    head = {"num_labels": inner.config.num_labels, "ignore_mismatched_sizes": True}
    return {"dtype": "float32", **head, **padding}


def _require_all_saved(prepared: PreparedModel, saved: set[str]) -> None:
    base, tensors = prepared.model.base, flatten(prepared.model.module.state_dict())
    assert base is not None
    now = digests_of({key: tensors[key] for key in base.sha256 if usual_spelling(key) not in saved})
    if moved := [usual_spelling(key) for key in now if now[key] != base.sha256[key]]:
        raise FormatError(
            f"--format adapter: {some(moved, 3)} of the base changed too, and PEFT's file would "
            "lack that. Use --format native; or train again with them in adapter.modules_to_save."
        )


def _merge(prepared: PreparedModel, may_round: bool) -> Merge:
    """Merge in float32. This model is a copy that was built for the export."""
    model, wanted = prepared.model, _logits(prepared.model.module, prepared)
    wrapper, config = model.adapter, model.adapter.peft_config["default"]
    inner = wrapper.get_base_model()
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise FormatError(
            f"{config.peft_type.value.lower()} adds tokens of its own, so this adapter cannot be "
            "merged into weights. Use --format adapter."
        )
    halves = {layer.weight.dtype for layer in half_layers(inner)}
    is_exact = not is_quantised(inner)
    wrapper = wrapper if is_exact else _on_plain_layers(wrapper)
    widen(inner.parameters())
    tied = _untie(inner)
    try:
        with without_peft_notes():
            wrapper.merge_and_unload()
    except (NotImplementedError, ValueError) as cause:
        raise FormatError(
            f"This adapter cannot be merged: {cause} Use --format adapter."
        ) from cause
    _tie_if_equal(inner, tied)
    difference = partial(_difference, prepared, wanted)
    if (gap := difference(inner)) > _TOLERANCE * float(wanted.abs().max()) and is_exact:
        raise FormatError(
            f"Merging this adapter would move a logit by {gap:.3g}. Use --format adapter."
        )
    rounded_to = halves.pop() if halves and may_round else None
    if rounded_to:
        for parameter in inner.parameters():
            parameter.data = parameter.data.to(rounded_to)
    return Merge(inner, partial(_measure, prepared, inner, gap, difference))


def _measure(
    prepared: PreparedModel,
    merged: Any,
    gap: float,
    difference: Callable[[nn.Module], float],
    folder: Path | None,
) -> float:
    """A text model is loaded again, since its config may tie or scale what the merge has parted."""
    if folder and prepared.model.load_saved:
        return difference(prepared.model.load_saved(folder))
    return difference(in_float32(merged)) if half_layers(merged) else gap


def _logits(module: nn.Module, prepared: PreparedModel) -> Tensor:
    return main_output(trace_calls(module, prepared.example)[0]).float()


def _difference(prepared: PreparedModel, wanted: Tensor, module: nn.Module) -> float:
    return float((_logits(module, prepared) - wanted).abs().max())


def _on_plain_layers(wrapper: Any) -> Any:
    """Return the same adapter on a dequantised base. PEFT would merge into the quantised one."""
    config, state = wrapper.peft_config["default"], wrapper.get_base_model().state_dict()
    own = {key: tensor for key, tensor in state.items() if split_adapter(key)}
    _dequantise(model := wrapper.unload())
    with without_peft_notes():
        plain = peft_module().get_peft_model(model, config)
    train_in_place(model, ())
    model.load_state_dict(own, strict=False)
    return plain


def _dequantise(model: Any) -> None:
    """Put a plain layer in place of each quantised one. Rounding a merged weight to a few bits
    again would lose most of the tuning."""
    for name, layer in list(model.named_modules()):
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is None or can_train(weight):
            continue
        if storage_of(weight).has_parts:
            values = weight.dequantize()
        else:
            values = peft_module().utils.integrations.dequantize_module_weight(layer)
        plain = nn.Linear(values.shape[1], len(values), bias=False, device="meta")
        plain.weight, plain.bias = nn.Parameter(values.float(), False), layer.bias
        model.set_submodule(name, plain)
    for holder, key in (
        (model, "hf_quantizer"),
        (getattr(model, "config", None), "quantization_config"),
    ):
        if hasattr(holder, key):
            delattr(holder, key)


def _untie(model: nn.Module) -> list[list[str]]:
    """Give each name of a tied weight its own copy, since an adapter may be on one of them only."""
    named = dict(model.named_parameters(remove_duplicate=False))
    counts, groups = Counter(map(id, named.values())), dict[int, list[str]]()
    for name, parameter in named.items():
        if counts[id(parameter)] > 1 and not split_adapter(name):
            groups.setdefault(id(parameter), []).append(name)
    for _, *others in groups.values():
        for name in others:
            _put(model, name, nn.Parameter(named[name].detach().clone(), False))
    return [[usual_spelling(name) for name in names] for names in groups.values()]


def _tie_if_equal(model: Any, tied: list[list[str]]) -> None:
    are_equal = True
    for first, *others in tied:
        for name in others:
            if torch.equal(model.get_parameter(name), model.get_parameter(first)):
                _put(model, name, model.get_parameter(first))
            else:
                are_equal = False
    if tied and hasattr(model, "config"):
        model.config.tie_word_embeddings = are_equal


def _put(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, parameter)
