"""What follows from freezing some names: for tied tensors, buffers, and the modes of modules."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from frostline.errors import PlanError
from frostline.plan.inventory import Inventory, parent_of
from frostline.plan.rules import Stats

_PARAMETRIZATIONS = nn.utils.parametrize.ParametrizationList


@dataclass(frozen=True)
class Hold:
    """Why something is frozen, and how. Where holds overlap, the higher `rank` speaks."""

    reason: str
    rank: int
    stats: Stats = "stored"
    dropout: bool = False


class Held(NamedTuple):
    frozen: dict[str, Hold]
    evaluating: frozenset[str]
    batch_normalising: frozenset[str]


def spread(inventory: Inventory, holds: dict[str, Hold], meant: Container[str]) -> Held:
    """`holds` are on the names that rules selected, and `meant` are names set to train."""
    slots = inventory.slots
    _settle_ties(inventory, holds, meant)
    module_holds = _hold_modules(inventory, holds)
    statistics: dict[str, Hold] = {}
    for name, slot in slots.items():
        owner = parent_of(name)
        if not slot.is_parameter and (hold := holds.get(name) or module_holds.get(owner)):
            holds[name] = hold
            if slot.role == "statistic":
                statistics[owner] = hold
    frozen = {}
    for name, slot in slots.items():
        # A norm's statistics move together or not at all.
        is_statistic = slot.role == "statistic"
        hold = statistics.get(parent_of(name)) if is_statistic else holds.get(name)
        if hold and not (is_statistic and hold.stats == "adapt"):
            frozen[name] = hold
    for tie in inventory.ties:
        if hold := next((frozen[name] for name in tie if name in frozen), None):
            frozen.update({name: frozen.get(name, hold) for name in tie})
    evaluating = {name for name, hold in module_holds.items() if not hold.dropout}
    evaluating -= statistics.keys()
    evaluating |= {name for name, hold in statistics.items() if hold.stats == "stored"}
    by_batch = {name for name, hold in statistics.items() if hold.stats == "batch"}
    return Held(frozen, _settle_shared(inventory, evaluating - {""}), frozenset(by_batch - {""}))


def _settle_ties(inventory: Inventory, holds: dict[str, Hold], meant: Container[str]) -> None:
    """A name that no rule mentions follows the others; one that is meant to train objects."""
    for tie in inventory.ties:
        held = [name for name in tie if name in holds]
        for name in tie:
            if not held or name in holds:
                continue
            if name in meant:
                raise PlanError(
                    f"{held[0]} and {name} are one tied tensor, but {holds[held[0]].reason} "
                    "freezes the first while the second is set to train. "
                    "Select both names or neither."
                )
            holds[name] = holds[held[0]]


def _hold_modules(inventory: Inventory, holds: dict[str, Hold]) -> dict[str, Hold]:
    """Frozen modules: those whose parameters all are, and selected ones that have none."""
    modules = inventory.modules
    inside: dict[str, list[Hold | None]] = defaultdict(list)
    for name, slot in inventory.slots.items():
        if slot.is_parameter:
            inside[parent_of(name)].append(holds.get(name))
    found: dict[str, Hold] = {}
    for name in reversed(modules):
        hold = holds.get(name)
        if parts := inside.get(name):
            held = [part for part in parts if part]
            strongest = max(held, key=lambda h: h.rank) if len(held) == len(parts) else None
            hold = strongest and (hold or strongest)
            inside[parent_of(name)].append(strongest)
        if hold:
            found[name] = hold
    for name in modules:  # A parametrization is part of the tensor that it computes.
        parent = parent_of(name)
        if parent in found and isinstance(modules[parent], _PARAMETRIZATIONS):
            found.setdefault(name, found[parent])
    return found


def _settle_shared(inventory: Inventory, evaluating: set[str]) -> frozenset[str]:
    """A module has one mode, however many names it has."""
    aliases: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in inventory.modules.items():
        aliases[module].append(name)
    for module, names in aliases.items():
        off = [name for name in names if name in evaluating]
        on = [name for name in names if name not in evaluating]
        if off and on and (isinstance(module, _DropoutNd) or module._buffers):
            raise PlanError(
                f"{off[0]} and {on[0]} are one shared {type(module).__name__}, which cannot "
                "be frozen in one place and train in the other. Freeze both names, or give "
                "each place a module of its own."
            )
        if on:
            evaluating.difference_update(off)
    return frozenset(evaluating)
