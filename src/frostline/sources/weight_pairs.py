"""Open two sets of weights, or a run and its base, so that each tensor meets its counterpart."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from frostline.codecs.tensor_files import open_model_tensors
from frostline.codecs.weight_folders import adapter_config, is_run
from frostline.errors import FormatError
from frostline.plan.model_index import NameIndex
from frostline.proof import ledger
from frostline.proof.adapters import Adapter, Merged, is_only_adapter
from frostline.proof.base import Digests, Finding, RunFiles, hold
from frostline.proof.names import split_adapter
from frostline.run.saved_run import DamagedError, SavedRun
from frostline.sources.comparing import WeightPair, read_pair
from frostline.sources.published import Weights


@dataclass(frozen=True)
class OpenAdapter:
    weights: Weights
    config: Mapping[str, Any]
    merged: Merged
    different: frozenset[str]
    """A run that stores only its adapter had other values than the base's in these tensors."""


def open_pair(a: Weights, b: Weights, net: Path | None) -> tuple[WeightPair, OpenAdapter | None]:
    """If just one side is an adapter, it stands for the other side with the adapter merged in."""
    pair = read_pair([a.file, b.file], net)
    sides, tensors, opened = (a, b), list(pair.tensors), None
    for own, other in ((1, 0), (0, 1)):
        is_adapter = adapter_config(sides[own].file) or is_only_adapter(tensors[own])
        if is_adapter and not any(map(split_adapter, tensors[other])):
            opened, tensors[other] = _merge(sides[own], tensors[own], sides[other], tensors[other])
            tensors[own] = opened.merged.tensors
            break
    else:
        tensors[0] = a.best_for(list(tensors[1]), tensors[0])
        tensors[1] = b.best_for(list(tensors[0]), tensors[1])
    if all(now is was for now, was in zip(tensors, pair.tensors, strict=True)):
        return pair, None
    names = NameIndex.of_keys(key for each in tensors for key in each)
    return WeightPair(tensors, names, may_omit_ties=opened is None), opened


def _merge(
    weights: Weights, own: Mapping[str, Tensor], base: Weights, stored: Mapping[str, Tensor]
) -> tuple[OpenAdapter, Mapping[str, Tensor]]:
    """Return the adapter merged into the base, and the base's tensors under the same names."""
    config = adapter_config(weights.file)
    adapter, folder = Adapter(own, config), weights.file.parent
    if config or not is_run(folder):
        tensors = base.best_for(adapter.targets, stored)
        return OpenAdapter(weights, config, adapter.merge_into(tensors), frozenset()), tensors
    try:
        findings, tensors = hold_run(folder, base)
    except DamagedError as damage:
        raise FormatError(f"{folder}: {damage}. Copy the run again.") from damage
    # The base stands in only for the tensors that the run's ledger can speak for.
    known = {f.published: f.status for f in findings if f.frozen and f.published}
    merged = adapter.merge_into(tensors)
    for name in tensors:
        if name not in merged.causes and known.get(name) not in ("same", "different"):
            merged.readers.pop(name, None)
    different = frozenset(name for name, status in known.items() if status == "different")
    return OpenAdapter(weights, config, merged, different), tensors


def hold_run(folder: Path, base: Weights) -> tuple[list[Finding], Mapping[str, Tensor]]:
    """Return how each tensor of a run stands to the base, and the base's tensors."""
    run = SavedRun.read(folder)
    *_, attempt = ledger.attempts(run.entries)
    digests, network = Digests(attempt), run.record.get("network")
    stored = read_pair([base.file] * 2, folder / network if network else None).tensors[0]
    tensors = base.best_for(digests.names, stored)

    @cache
    def open_files() -> list[Mapping[str, Tensor]]:
        opened: list[Mapping[str, Tensor]] = []
        for name in run.files():
            with suppress(FormatError, OSError):  # `verify` itself reports a damaged file.
                if name.endswith(".safetensors"):
                    opened.append(open_model_tensors(folder / name))
        return opened

    return hold(digests, tensors, RunFiles(open_files, run.record.get("layers", {}))), tensors
