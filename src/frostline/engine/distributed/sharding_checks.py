"""Refuse what would lose its meaning on shards, or would not fit."""

from collections.abc import Iterable

import torch
from torch import nn

from frostline._torch_compat import compiled_call, compiled_original
from frostline.codecs.memory import machine_memory, memory_limit, processes_here, too_much
from frostline.engine.distributed.fsdp_units import FsdpUnits, must_stay_whole
from frostline.errors import PlanError, some
from frostline.plan import custom_optimizers
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Planner
from frostline.tensors.shards import is_shard

_ELEMENTWISE = frozenset(
    (
        *(torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax),
        *(torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop, torch.optim.Rprop),
        *(torch.optim.Adagrad, torch.optim.Adadelta, torch.optim.ASGD),
        *(custom_optimizers.InnerSGD, custom_optimizers.CaffeAdam),
    )
)


def require_rules_for_shards(planner: Planner, sharded: Iterable[str]) -> None:
    for name in sharded:
        for given in (scope[name] for scope in planner.assignments if name in scope):
            if given.optimizer.implementation not in _ELEMENTWISE:
                raise PlanError(
                    f"{given.optimizer!r} may need the whole of {name} for an update, but a rank "
                    "has only some rows. Use an optimizer that updates each element by itself, "
                    "such as AdamW or SGD, or do not shard."
                )
    if planner.precisions:
        raise PlanError(
            "FrozenPrecision needs the fast path, which keeps converted copies of whole weights, "
            "and so does not work on a sharded model. Use Autocast, or do not shard."
        )
    modules = planner.model_index.modules.values()
    if any(compiled_call(m) or compiled_original(m) is not None for m in modules):
        raise PlanError("A compiled model cannot be trained in shards. Leave out torch.compile.")


def require_room(model: nn.Module, world_size: int, device: torch.device) -> None:
    """Compare a rank's share of the parameters with the memory, from their shapes alone."""
    share = (
        sum(tensor.numel() * tensor.element_size() for tensor in model.parameters()) / world_size
    )
    if device.type == "cpu":
        limit = min(memory_limit(), machine_memory() / processes_here())
    else:
        limit = torch.accelerator.get_memory_info(device)[1]
    if share > limit:
        amounts = too_much(share, limit).replace("this machine's", "its")
        raise PlanError(
            f"With {world_size} processes, the parameters of each would take {amounts}. Use more "
            "machines or devices, or a smaller model."
        )


def require_plain_sharding(model_index: ModelIndex, units: FsdpUnits, world_size: int) -> None:
    """Check the layout of a model that the user has sharded."""
    managed = {id(tensor) for group in units.groups for tensor in group.parameters}
    whole = must_stay_whole(model_index)
    for name, tensor in model_index.parameters.items():
        if not is_shard(tensor):
            continue
        ranks = tensor.device_mesh.mesh.tolist()  # type: ignore[attr-defined]
        is_by_rows = [p.is_shard(0) for p in tensor.placements] == [True]  # type: ignore[attr-defined]
        if id(tensor) not in managed or not is_by_rows or ranks != list(range(world_size)):
            raise PlanError(
                f"{name} is sharded in another way than by fully_shard, along its first axis and "
                "over all ranks. Use a mesh of one dimension, or leave sharding to shard=True."
            )
        if name in whole:
            raise PlanError(f"{name} {whole[name]}. Put it in the ignored_params of fully_shard.")
    names = {id(tensor): name for name, tensor in model_index.parameters.items()}
    if odd := [names[id(g.parameters[0])] for g in units.groups if not g.is_ordinary]:
        raise PlanError(
            f"{some(odd)} is offloaded, quantised, or resharded to fewer ranks, which frostline "
            "does not support. Leave that option out of fully_shard."
        )
