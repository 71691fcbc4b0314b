"""Work out the tensors that a model would have with one of PEFT's adapters merged in.

Only files are read, so the model's code is not needed. A layer whose adapter cannot be worked out
is left out of the result, and so can never be taken for one that keeps its values.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.tensor_files import Readers, StoredTensors
from frostline.proof.names import REPLACED, pair_names, split_adapter, usual_spelling

_LINEAR, _EMBEDDING = ("lora_A", "lora_B"), ("lora_embedding_A", "lora_embedding_B")
_MAGNITUDE, _BIAS, _TOKENS = "lora_magnitude_vector", "lora_B.bias", "trainable_tokens_delta"
_IA3 = "ia3_l"
# With these, PEFT changes the base itself as it loads the adapter.
_CHANGES_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)

Merge = Callable[[Tensor], Tensor]


class _NotMergedError(Exception):
    """What the adapter does to a layer is not worked out here."""


class _UnfitError(_NotMergedError):
    """The adapter was made for a layer that the model does not have."""


@dataclass
class Merged:
    readers: Readers
    causes: dict[str, str] = field(default_factory=dict)
    """This says how the adapter reaches each tensor that it may change."""
    unknown: list[str] = field(default_factory=list)
    """The adapter acts on these layers in a way that is not worked out here."""
    unfit: list[str] = field(default_factory=list)
    """The model lacks these layers of the adapter, or has them in another shape."""

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return StoredTensors(self.readers)


def is_only_adapter(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether these have an adapter's tensors, without all the layers that it adapts."""
    usual = set(map(usual_spelling, tensors))
    layers = {parts[0] for name in usual if (parts := split_adapter(name))}
    wrapped = any(".base_layer." in name for name in tensors)
    lacking = sum(f"{layer}.weight" not in usual for layer in layers if layer)
    return 2 * lacking > len(layers) if wrapped else lacking > 0


class Adapter:
    def __init__(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
        self._tensors, self._config = tensors, config
        self._layers: dict[str, dict[str, str]] = defaultdict(dict)
        self._whole: dict[str, str] = {}
        for name in (name for name in tensors if REPLACED not in name):
            usual = usual_spelling(name)
            if (parts := split_adapter(usual)) and parts[0]:
                own = self._layers[parts[0]]
                own[name if parts[1] in own else parts[1]] = name
            else:
                self._whole[usual] = name

    @property
    def targets(self) -> list[str]:
        """Return the names of the tensors that the adapter replaces or changes."""
        return [*self._whole, *(f"{layer}.weight" for layer in self._layers)]

    def merge_into(self, base: Mapping[str, Tensor]) -> Merged:
        merged = Merged({name: partial(base.__getitem__, name) for name in base})
        pairs = pair_names(base, self.targets)
        for usual, own in self._whole.items():
            merged.readers[pairs.get(usual, usual)] = partial(self._tensors.__getitem__, own)
            merged.causes[pairs.get(usual, usual)] = "stored in the adapter"
        for layer, parts in self._layers.items():
            name = pairs.get(f"{layer}.weight", f"{layer}.weight")
            try:
                cause, changes = self._changes(layer, parts, name, merged.tensors)
            except _NotMergedError as error:
                (merged.unfit if isinstance(error, _UnfitError) else merged.unknown).append(layer)
                for lost in _beside(name, merged.tensors):
                    del merged.readers[lost]
                for part, own in parts.items():
                    merged.readers[f"{layer}.{part}"] = partial(self._tensors.__getitem__, own)
                continue
            for key, change in changes.items():
                merged.readers[key] = partial(_read_merged, merged.readers[key], change)
                merged.causes[key] = cause
            if isinstance(base, dict) and name in base:  # A loaded model shows its ties.
                for tied in (k for k in base if base[k] is base[name] and k not in merged.causes):
                    merged.readers[tied] = merged.readers[name]
                    merged.causes[tied] = f"tied to {name}"
        return merged

    def _changes(
        self, layer: str, parts: Mapping[str, str], name: str, model: Mapping[str, Tensor]
    ) -> tuple[str, dict[str, Merge]]:
        """Return the kind of a layer's adapter, and what it does to each of the layer's tensors."""
        if name not in model:
            raise _NotMergedError if _beside(name, model) else _UnfitError
        weight, config = model[name], self._config
        changes_base = _CHANGES_BASE.match(str(config.get("init_lora_weights")))
        if changes_base or config.get("layer_replication") or not weight.is_floating_point():
            raise _NotMergedError
        own = {part: self._tensors[key].float() for part, key in parts.items()}
        if _TOKENS in own and (rows := self._token_rows(layer)):
            _require_fit(own[_TOKENS].shape == (len(rows), *weight.shape[1:]))
            return "trainable tokens", {name: partial(_with_rows, rows, own[_TOKENS])}
        if own.keys() == {_IA3} and weight.ndim == 2:
            return "IA3", self._scalings(own[_IA3], name, model)
        if own.keys() == set(_EMBEDDING):
            (a, b), is_turned = (own[part] for part in _EMBEDDING), True
        elif own.keys() - {_MAGNITUDE, _BIAS} == set(_LINEAR):
            a, b = (own[part].flatten(1) for part in _LINEAR)
            # PEFT corrects `fan_in_fan_out` for each layer, so shapes decide where they can.
            is_square = len(b) == a.shape[1]
            is_turned = bool(config.get("fan_in_fan_out")) if is_square else len(weight) != len(b)
        else:
            raise _NotMergedError
        _require_fit(weight.ndim == 2 if is_turned else weight.ndim >= 2)
        size = (weight.T if is_turned else weight.flatten(1)).shape
        _require_fit(size == (len(b), a.shape[1]) and b.shape[1] == len(a))
        scale, changes = self._scale(layer, len(a)), dict[str, Merge]()
        changes[name] = partial(_with_lora, a, b * scale, own.get(_MAGNITUDE), is_turned)
        if _BIAS in own:
            _require_fit((bias := name.removesuffix("weight") + "bias") in model)
            changes[bias] = partial(torch.add, own[_BIAS] * scale)
        return f"{'DoRA' if _MAGNITUDE in own else 'LoRA'} of rank {len(a)}", changes

    def _scalings(
        self, factors: Tensor, name: str, model: Mapping[str, Tensor]
    ) -> dict[str, Merge]:
        """IA3 has a row of factors for a layer's inputs, or a column for its outputs."""
        is_turned, shape = bool(self._config.get("fan_in_fan_out")), model[name].shape
        laid = factors.T if is_turned else factors
        _require_fit(laid.shape in ((shape[0], 1), (1, shape[1])))
        changes: dict[str, Merge] = {name: partial(torch.mul, laid)}
        if (bias := name.removesuffix("weight") + "bias") in model and factors.shape[1] == 1:
            changes[bias] = partial(torch.mul, factors.flatten())
        return changes

    def _scale(self, layer: str, rank: int) -> float:
        alpha = _for_layer(layer, self._config.get("alpha_pattern") or {})
        alpha = self._config.get("lora_alpha", rank) if alpha is None else alpha
        return float(alpha) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _token_rows(self, layer: str) -> list[int] | None:
        rows = self._config.get("trainable_token_indices") or self._config.get("token_indices")
        return _for_layer(layer, rows) if isinstance(rows, dict) else rows


def _require_fit(fits: bool) -> None:
    if not fits:
        raise _UnfitError


def _beside(weight: str, model: Mapping[str, Tensor]) -> list[str]:
    """Return the names of all tensors in the layer that a weight belongs to."""
    return [name for name in model if name.startswith(weight.removesuffix("weight"))]


def _for_layer(layer: str, by_pattern: Mapping[str, Any]) -> Any:
    return next((v for end, v in by_pattern.items() if re.match(rf"(.*\.)?({end})$", layer)), None)


def _read_merged(read: Callable[[], Tensor], merge: Merge) -> Tensor:
    tensor = read()
    return merge(tensor.to(torch.promote_types(tensor.dtype, torch.float32)))


def _with_rows(rows: list[int], values: Tensor, weight: Tensor) -> Tensor:
    room = weight.new_zeros(max(0, max(rows) + 1 - len(weight)), *weight.shape[1:])
    return torch.cat([weight, room]).index_copy(0, torch.tensor(rows), values.to(weight))


def _with_lora(
    a: Tensor, b: Tensor, magnitude: Tensor | None, is_turned: bool, weight: Tensor
) -> Tensor:
    rows = weight.T if is_turned else weight.flatten(1)
    change = b @ a
    rows = torch.where(change == 0, rows, rows + change)  # Adding zero would turn -0 into 0.
    if magnitude is not None:
        rows = rows * (magnitude.flatten() / torch.linalg.norm(rows, dim=1))[:, None]
    return rows.T if is_turned else rows.view_as(weight)
