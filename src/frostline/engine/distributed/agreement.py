"""Make sure that the ranks hold one model and follow one plan."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from frostline._torch_compat import non_persistent_buffers
from frostline.engine.distributed.buckets import is_channels_last
from frostline.engine.distributed.communicator import Communicator, Message, raised_on_all_ranks
from frostline.errors import PlanError, some
from frostline.plan.model_index import ModelIndex, TensorRef
from frostline.tensors.changes import content_key
from frostline.tensors.raw_bytes import checksum
from frostline.tensors.shards import is_shard


def summary(value: Any) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(value).encode())


def require_same(
    communicator: Communicator, summaries: Sequence[str], facts: Callable[[], Message], about: str
) -> None:
    """Check that the ranks' summaries are equal. If not, compare the `facts` behind them, which
    describe each tensor or setting in words, and say how they differ."""
    if len(set(summaries)) == 1:
        return
    rank = next(rank for rank, theirs in enumerate(summaries) if theirs != summaries[0])
    messages = communicator.exchange("comparing plans", facts=facts())
    first, other = messages[0]["facts"], messages[rank]["facts"]
    names = [name for name in first | other if first.get(name) != other.get(name)]
    detail = "they list their tensors in different orders."
    if names:
        ours, theirs = (side.get(names[0], "is missing") for side in (first, other))
        detail = f"{names[0]} {ours} on rank 0, but {theirs} on rank {rank}."
        detail += f" They also differ on {some(names[1:])}." if names[1:] else ""
    remedy = "Give every rank the same model and rules, and make the same calls on each."
    raise raised_on_all_ranks(PlanError(f"The ranks disagree about {about}: {detail} {remedy}"))


def broadcast_model(communicator: Communicator, model_index: ModelIndex, seed: int) -> int:
    """Give every rank the tensors of rank 0, and return its seed."""
    # Packed weights cannot be sent, so they must be the same already.
    tensors = {
        name: f"has checksum {checksum(tensor)}"
        if name in model_index.packed
        else _describe(tensor)
        for name, tensor in model_index.stored().items()
    }
    messages = communicator.exchange("making an Engine", tensors=summary(tensors), seed=seed)
    require_same(
        communicator, [message["tensors"] for message in messages], lambda: tensors, "the model"
    )
    copy_from_main(communicator, model_index.refs, "making an Engine")
    return messages[0]["seed"]


def copy_from_main(communicator: Communicator, refs: Mapping[str, TensorRef], doing: str) -> None:
    """Give every rank the values that rank 0 has in these tensors, unless they are sharded."""
    keys = {name: content_key(ref.tensor) for name, ref in refs.items() if not is_shard(ref.tensor)}
    if len({message["keys"] for message in communicator.exchange(doing, keys=summary(keys))}) > 1:
        equalize(communicator, refs, communicator.exchange(doing, keys=keys), "keys")


def equalize(
    communicator: Communicator,
    refs: Mapping[str, TensorRef],
    messages: Sequence[Message],
    field: str,
) -> None:
    """Make the tensors agree whose `content_key` some rank has sent in this field. Unless all
    sent the same key, the lowest rank that sent one sends the tensor. A cache, which is outside
    the `state_dict`, stays as it is if its shapes differ."""
    keys = [message.get(field, {}) for message in messages]
    differing = [
        name
        for name in dict.fromkeys(name for theirs in keys for name in theirs)
        if any(theirs.get(name) != keys[0].get(name) for theirs in keys)
    ]
    if not differing:
        return
    shapes = [list(refs[name].tensor.shape) for name in differing]
    messages = communicator.exchange("sharing tensors", shapes=shapes)
    for number, name in enumerate(differing):
        ref, source = refs[name], next(r for r, theirs in enumerate(keys) if name in theirs)
        shape, dtype, _ = keys[source][name]
        is_cache = ref.attribute in non_persistent_buffers(ref.module)
        if is_cache and any(message["shapes"][number] != shape for message in messages):
            continue
        if list(ref.tensor.shape) != shape:
            device = next((s.tensor.device for s in refs.values() if s.is_parameter), None)
            resized = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            ref.table[ref.attribute] = resized
        communicator.copy_from(source, ref.tensor)


def _describe(tensor: Tensor) -> str:
    layout = ", sharded" if is_shard(tensor) else ", channels-last" * is_channels_last(tensor)
    return f"is {list(tensor.shape)} of {tensor.dtype} on {tensor.device.type}{layout}"
