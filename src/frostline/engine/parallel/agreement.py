"""Make sure that the ranks hold one model and follow one plan."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from frostline.codecs.tensor_bytes import checksum
from frostline.engine.parallel.buckets import is_last_in_memory
from frostline.engine.parallel.replicas import Replicas, dtype_name, known_to_all
from frostline.errors import PlanError, some
from frostline.plan.inventory import Inventory, Slot

Facts = Mapping[str, str]
"""What is so of each tensor or setting, in words."""


def summary(value: Any) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(value).encode())


def require_same(
    replicas: Replicas, summaries: Sequence[str], facts: Callable[[], Facts], about: str
) -> None:
    """If the ranks' summaries differ, compare the facts behind them, and say how."""
    if len(set(summaries)) == 1:
        return
    rank = next(rank for rank, theirs in enumerate(summaries) if theirs != summaries[0])
    heard = replicas.exchange("comparing plans", facts=dict(facts()))
    first, other = heard[0]["facts"], heard[rank]["facts"]
    names = [name for name in first | other if first.get(name) != other.get(name)]
    detail = "they list their tensors in different orders."
    if names:
        said, theirs = (side.get(names[0], "is missing") for side in (first, other))
        detail = f"{names[0]} {said} on rank 0, but {theirs} on rank {rank}."
        detail += f" They also differ on {some(names[1:])}." if names[1:] else ""
    remedy = "Give every rank the same model and rules, and make the same calls on each."
    raise known_to_all(PlanError(f"The ranks disagree about {about}: {detail} {remedy}"))


def start_alike(replicas: Replicas, inventory: Inventory, seed: int) -> int:
    """Give every rank the tensors of rank 0, and return its seed."""
    if replicas.world == 1:
        return seed
    forms = {name: _form(tensor) for name, tensor in inventory.stored().items()}
    heard = replicas.exchange("making an Engine", forms=summary(forms), seed=seed)
    require_same(replicas, [said["forms"] for said in heard], lambda: forms, "the model")
    adopt(replicas, inventory.slots, "making an Engine")
    return heard[0]["seed"]


def adopt(replicas: Replicas, slots: Mapping[str, Slot], doing: str) -> None:
    """Give every rank what rank 0 has in these."""
    marks = {name: mark(slot.tensor) for name, slot in slots.items()}
    if len({said["marks"] for said in replicas.exchange(doing, marks=summary(marks))}) == 1:
        return
    level(replicas, slots, [said["marks"] for said in replicas.exchange(doing, marks=marks)])


def mark(tensor: Tensor) -> list[Any]:
    return [list(tensor.shape), dtype_name(tensor), checksum(tensor)]


def level(
    replicas: Replicas, slots: Mapping[str, Slot], marks: Sequence[Mapping[str, list[Any]]]
) -> None:
    """Each rank has marked some tensors. Unless all gave the same mark, the lowest rank that
    marked a tensor sends it. A cache, outside the `state_dict`, may differ in shape, and stays."""
    differing = [
        name
        for name in dict.fromkeys(name for theirs in marks for name in theirs)
        if any(theirs.get(name) != marks[0].get(name) for theirs in marks)
    ]
    if not differing:
        return
    shapes = [list(slots[name].tensor.shape) for name in differing]
    heard = replicas.exchange("sharing tensors", shapes=shapes)
    for number, name in enumerate(differing):
        slot, source = slots[name], next(r for r, theirs in enumerate(marks) if name in theirs)
        shape, dtype, _ = marks[source][name]
        is_cache = slot.attribute in slot.module._non_persistent_buffers_set
        if is_cache and any(said["shapes"][number] != shape for said in heard):
            continue
        if list(slot.tensor.shape) != shape:
            device = next((s.tensor.device for s in slots.values() if s.is_parameter), None)
            room = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            slot.table[slot.attribute] = room
        replicas.copy_from(source, slot.tensor)


def _form(tensor: Tensor) -> str:
    layout = ", channels-last" if is_last_in_memory(tensor) else ""
    return f"is {list(tensor.shape)} of {tensor.dtype} on {tensor.device.type}{layout}"
