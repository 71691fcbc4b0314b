"""Work out what freezing some names means for tied tensors, buffers and the modes of modules."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from frostline._torch_compat import DropoutBase, own_buffers
from frostline.errors import PlanError
from frostline.plan.model_index import ModelIndex, parent_of
from frostline.plan.rules import Stats

_PARAMETRIZATIONS = nn.utils.parametrize.ParametrizationList


@dataclass(frozen=True)
class FreezeCause:
    """Says why something is frozen, and how. Of several causes, the highest `priority` counts."""

    reason: str
    priority: int
    stats: Stats = "stored"
    dropout: bool = False


class FrozenState(NamedTuple):
    frozen: dict[str, FreezeCause]
    evaluating: frozenset[str]
    batch_normalising: frozenset[str]
    packed: dict[str, FreezeCause]


def propagate(
    model_index: ModelIndex, causes: dict[str, FreezeCause], trained: Container[str]
) -> FrozenState:
    """Extend the `causes` of the names that rules selected. `trained` names are set to train."""
    refs = model_index.refs
    _freeze_ties(model_index, causes, trained)
    module_causes = _frozen_modules(model_index, causes)
    statistics: dict[str, FreezeCause] = {}
    for name, ref in refs.items():
        owner = parent_of(name)
        if not ref.is_parameter and (cause := causes.get(name) or module_causes.get(owner)):
            causes[name] = cause
            if ref.role == "statistic":
                statistics[owner] = cause
    frozen = {}
    for name, ref in refs.items():
        # A norm's statistics move together or not at all.
        is_statistic = ref.role == "statistic"
        cause = statistics.get(parent_of(name)) if is_statistic else causes.get(name)
        if cause and not (is_statistic and cause.stats == "adapt"):
            frozen[name] = cause
    for tie in model_index.ties:
        if cause := next((frozen[name] for name in tie if name in frozen), None):
            frozen.update({name: frozen.get(name, cause) for name in tie})
    evaluating = {name for name, cause in module_causes.items() if not cause.dropout}
    evaluating -= statistics.keys()
    evaluating |= {name for name, cause in statistics.items() if cause.stats == "stored"}
    by_batch = {name for name, cause in statistics.items() if cause.stats == "batch"}
    packed = {
        key: cause
        for key in model_index.packed
        if (cause := frozen.get(holder := model_index.holder_of(key)) or module_causes.get(holder))
    }
    in_eval = _agree_on_shared_modules(model_index, evaluating - {""})
    return FrozenState(frozen, in_eval, frozenset(by_batch - {""}), packed)


def _freeze_ties(
    model_index: ModelIndex, causes: dict[str, FreezeCause], trained: Container[str]
) -> None:
    """Freeze a tied tensor under all its names, and refuse if one of them is set to train."""
    for tie in model_index.ties:
        named = [name for name in tie if name in causes]
        for name in tie:
            if not named or name in causes:
                continue
            if name in trained:
                raise PlanError(
                    f"{named[0]} and {name} are one tied tensor, but {causes[named[0]].reason} "
                    "freezes the first while the second is set to train. "
                    "Select both names or neither."
                )
            causes[name] = causes[named[0]]


def _frozen_modules(
    model_index: ModelIndex, causes: dict[str, FreezeCause]
) -> dict[str, FreezeCause]:
    """Return the modules whose parameters are all frozen, and selected ones that have none."""
    modules = model_index.modules
    inside: dict[str, list[FreezeCause | None]] = defaultdict(list)
    for name, ref in model_index.refs.items():
        if ref.is_parameter:
            inside[parent_of(name)].append(causes.get(name))
    found: dict[str, FreezeCause] = {}
    for name in reversed(modules):
        cause = causes.get(name)
        if parts := inside.get(name):
            given = [part for part in parts if part]
            strongest = max(given, key=lambda c: c.priority) if len(given) == len(parts) else None
            cause = strongest and (cause or strongest)
            inside[parent_of(name)].append(strongest)
        if cause:
            found[name] = cause
    for name in modules:  # A parametrization is part of the tensor that it computes.
        parent = parent_of(name)
        if parent in found and isinstance(modules[parent], _PARAMETRIZATIONS):
            found.setdefault(name, found[parent])
    return found


def _agree_on_shared_modules(model_index: ModelIndex, evaluating: set[str]) -> frozenset[str]:
    """Give a shared module one mode under all its names, or refuse if its mode matters."""
    aliases: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model_index.modules.items():
        aliases[module].append(name)
    for module, names in aliases.items():
        off = [name for name in names if name in evaluating]
        on = [name for name in names if name not in evaluating]
        if off and on and (isinstance(module, DropoutBase) or own_buffers(module)):
            raise PlanError(
                f"{off[0]} and {on[0]} are one shared {type(module).__name__}, which cannot "
                "be frozen in one place and train in the other. Freeze both names, or give "
                "each place a module of its own."
            )
        if on:
            evaluating.difference_update(off)
    return frozenset(evaluating)
