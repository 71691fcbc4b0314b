"""Warnings about models that can be trained, though not quite as their user expects."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from frostline.engine.executor import Executor
from frostline.engine.modes import is_pinned
from frostline.errors import some, warn
from frostline.plan.decision import Plan, Planner
from frostline.plan.inventory import Inventory


def warn_of_unstored_statistics(inventory: Inventory, plan: Plan) -> None:
    if bare := [
        name
        for name, module in inventory.modules.items()
        if name in plan.evaluating
        and isinstance(module, _BatchNorm)
        and module.running_mean is None
    ]:
        warn(
            f"Frozen batch norm {some(bare)} has no stored statistics, so a sample's output "
            "still depends on its batch-mates. Build it with track_running_stats=True."
        )


def warn_of_leftover_freezes(planner: Planner) -> None:
    slots = planner.inventory.slots
    if left := sorted(name for name in planner.unclaimed if is_pinned(slots[name].module)):
        warn(
            f"{some(left)} stays frozen: an earlier Engine left requires_grad=False on it. To "
            "train it, close() that engine first, or call model.requires_grad_(True)."
        )


def warn_of_extra_state(inventory: Inventory) -> None:
    if keepers := [
        name or "the model"
        for name, module in inventory.modules.items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    ]:
        warn(
            f"Checkpoints hold parameters and buffers, but not the get_extra_state() of "
            f"{some(keepers)}. Save that yourself."
        )


def warn_of_idle_cache(executor: Executor, planner: Planner) -> None:
    if executor.features and (executor.fast is None or planner.autocast):
        why = "Autocast" if planner.autocast else "a model that is already compiled"
        warn(f"The cache does not work with {why}, and stays empty. Leave out one of the two.")
