"""Place each part of a model among its blocks, by the flow of data."""

from torch import Tensor, nn

from frostline.errors import PlanError
from frostline.plan.blocks import blocks
from frostline.plan.dataflow import ancestors
from frostline.plan.model_index import NameIndex, lineage, parent_of
from frostline.plan.uses import Use, Uses

STEM = -1


def depths(name_index: NameIndex, caller: str) -> tuple[list[str], dict[str, int]]:
    """Return the model's blocks, and for each name the number of the last block that it follows.

    That is -1 if it follows none, and the count of blocks in the head, which feeds none. What is
    tied, shared or used twice has its lowest number, and a module has the lowest of its contents.
    """
    if (model := name_index.model) is None:
        raise PlanError(
            f"{caller} needs a model to find the blocks in, and these are only its tensors. "
            "Name the modules instead."
        )
    if "depths" not in name_index.derived:
        if not (found := blocks(model)):
            raise PlanError(
                f"{caller} counts a model's repeated blocks, but this {type(model).__name__} has "
                "none. Name the modules instead."
            )
        name_index.derived["depths"] = found, _of_names(model, name_index, found)
    return name_index.derived["depths"]


def _of_names(model: nn.Module, name_index: NameIndex, found: list[str]) -> dict[str, int]:
    parts: dict[str, nn.Module | Tensor] = dict(model.named_modules(remove_duplicate=False))
    parts |= dict(model.named_parameters(remove_duplicate=False))
    parts |= dict(model.named_buffers(remove_duplicate=False))
    numbers = {parts[name]: number for number, name in enumerate(found)}
    used = _of_uses(Uses(model, found).listed, numbers, len(found))
    depth: dict[str, int] = {}
    latest = STEM
    for name in (*name_index.modules, *name_index.roles):
        known = [used[parts[n]] for n in lineage(name) if parts.get(n) in used]
        # What `forward` was not seen to use goes with what is declared before it.
        unseen = latest if name not in name_index.roles else depth.get(parent_of(name), STEM)
        depth[name] = min(known, default=unseen)
        if known:
            latest = len(found) if parts.get(name) is parts[found[-1]] else latest
            latest = latest if found[-1] in lineage(name) else depth[name]
    lowest: dict[object, int] = {}
    for name in reversed(name_index.names):
        inside = [depth[child] for child in name_index.children.get(name, ())]
        is_whole = not inside or parts[name] in used
        depth[name] = depth[name] if is_whole else min(inside)
        if name in name_index.roles or not inside:
            part = parts.get(name, name)
            lowest[part] = min(depth[name], lowest.get(part, depth[name]))
    depth = {name: lowest.get(parts.get(name, name), own) for name, own in depth.items()}
    for tie in name_index.ties:
        depth |= dict.fromkeys(tie, min(depth[name] for name in tie))
    return depth


def _of_uses(
    uses: list[Use], numbers: dict[nn.Module | Tensor, int], head: int
) -> dict[nn.Module | Tensor, int]:
    calls = [place for place, use in enumerate(uses) if use.part in numbers]
    feeding = ancestors(calls, lambda place: uses[place].sources)
    passed: list[int] = []
    found: dict[nn.Module | Tensor, int] = {}
    for place, (part, sources) in enumerate(uses):
        passed.append(max([numbers.get(part, STEM), *(passed[source] for source in sources)]))
        found[part] = min(found.get(part, head), passed[place] if place in feeding else head)
    return found | numbers
