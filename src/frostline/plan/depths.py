"""Place each part of a model among its blocks, by the flow of data."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from frostline.errors import PlanError, some, warn
from frostline.plan.blocks import blocks
from frostline.plan.model_index import NameIndex, lineage, parent_of
from frostline.plan.uses import Uses, parts_by_name

STEM = -1


def depths(name_index: NameIndex, caller: str) -> tuple[list[str], dict[str, int]]:
    """Return the model's blocks, and for each name the number of the last block that it follows.

    That is -1 if it follows none, and the count of blocks in the head, which feeds none. What is
    tied, shared or used twice has its lowest number, and a module has the lowest of its contents.
    """
    model = name_index.require_model(caller)
    if "depths" not in name_index.derived:
        if not (found := blocks(model)):
            raise PlanError(
                f"{caller} counts a model's repeated blocks, but this {type(model).__name__} has "
                "none. Name the modules instead."
            )
        name_index.derived["depths"] = found, _of_names(model, name_index, found)
    return name_index.derived["depths"]


def _of_names(model: nn.Module, name_index: NameIndex, found: list[str]) -> dict[str, int]:
    parts, head = parts_by_name(model), len(found)
    order = {name: number for number, name in enumerate(found)}
    inside = {n: order[o] for n in name_index.names for o in lineage(n) if o in order}
    numbers = {module: inside[name] for name, module in model.named_modules() if name in inside}
    uses = Uses(model, found)
    if unread := dict.fromkeys(type(module).__name__ for module in uses.unread):
        warn(
            f"The forward method of {some(unread)} can be neither read nor traced, so its parts "
            "are taken to run in the order of their declaration. Check that with explain, or name "
            "the modules instead."
        )
    used = _of_uses(uses, numbers, head)
    depth: dict[str, int] = {}
    latest = STEM
    for name in name_index.names:
        # What `forward` was not seen to use goes with what is declared before it, or around it.
        unseen = depth.get(parent_of(name), STEM) if name in name_index.roles else latest
        known = [used[parts[n]] for n in lineage(name) if parts.get(n) in used]
        depth[name] = inside.get(name, min(known, default=unseen))
        latest = head if inside.get(name) == head - 1 else depth[name]
    lowest: dict[object, int] = {}
    for name in reversed(name_index.names):
        part = parts.get(name, name)
        if name not in name_index.children:
            lowest[part] = min(depth[name], lowest.get(part, head))
        elif name not in inside and part not in used:
            depth[name] = min(depth[child] for child in name_index.children[name])
    depth = {name: lowest.get(parts.get(name, name), own) for name, own in depth.items()}
    for tie in name_index.ties:
        depth |= dict.fromkeys(tie, min(depth[name] for name in tie))
    return depth


def _of_uses(uses: Uses, numbers: Mapping[Any, int], head: int) -> dict[nn.Module | Tensor, int]:
    feeding = uses.feeding()
    passed: list[int] = []
    found: dict[nn.Module | Tensor, int] = {}
    for place, (part, sources) in enumerate(uses.listed):
        passed.append(max([numbers.get(part, STEM), *(passed[source] for source in sources)]))
        found[part] = min(found.get(part, head), passed[place] if place in feeding else head)
    return found
