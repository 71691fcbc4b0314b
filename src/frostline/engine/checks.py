"""Refuse what cannot be trained, and warn of what will train in an unexpected way."""

import re
from collections.abc import Collection

from torch import Tensor, nn
from torch.jit import ScriptModule

from frostline._torch_compat import BatchNormBase, forward_hooks, forward_pre_hooks
from frostline.engine.modes import is_frozen_by_engine
from frostline.errors import PlanError, TrainingError, some, warn
from frostline.nn.introspection import names_by_method, names_used_by
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Planner

_NOISE = frozenset(("randn", "randn_like", "normal", "normal_", "uniform_"))
_NOISE_SETTING = re.compile("noise|jitter", re.IGNORECASE)


def warn_of_unstored_statistics(model_index: ModelIndex, frozen: Collection[str]) -> None:
    if norms := [
        name
        for name, module in model_index.modules.items()
        if name in frozen and isinstance(module, BatchNormBase) and module.running_mean is None
    ]:
        warn(
            f"Frozen batch norm {some(norms)} has no stored statistics, so a sample's output "
            "still depends on its batch-mates. Build it with track_running_stats=True."
        )


def warn_of_lost_noise(model_index: ModelIndex, frozen: Collection[str]) -> None:
    """Warn of noise that freezing turns off. Dropout is meant to stop, but other noise, such as
    NEFTune's, was probably asked for in spite of the freeze."""
    if noisy := [
        n for n, module in model_index.modules.items() if n in frozen and _is_noisy(module)
    ]:
        warn(
            f"{some(noisy)} is frozen, so it runs in evaluation mode, and the noise that it or a "
            "hook on it adds in training is off. To keep that, freeze it with "
            "fl.Freeze(..., dropout=True)."
        )


def _is_noisy(module: nn.Module) -> bool:
    """Return whether it has code that both reads `training` and draws random numbers, other than
    for dropout."""
    hooks = (*forward_pre_hooks(module).values(), *forward_hooks(module).values())
    is_own = not isinstance(module, ScriptModule)
    methods = names_by_method(module) if is_own else ()
    settings = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, int | float) and _NOISE_SETTING.search(key)
    }
    kind = type(module).__name__.lower()
    is_named = "noise" in kind or any(isinstance(v, float) and v for v in settings.values())
    for names in (*map(names_used_by, hooks), *methods):
        used = [value for key, value in settings.items() if key in names]
        is_dropout = "drop" in kind or any("drop" in name for name in names)
        draws = not names.isdisjoint(_NOISE) or ("rand_like" in names and not is_dropout)
        masks = "mask_time_prob" in names and _masks_time(module)
        if "training" in names and (draws or is_named or masks) and (any(used) or not used):
            return True
    return False


def _masks_time(module: nn.Module) -> bool:
    """Return whether SpecAugment is on in one of transformers' speech models."""
    config = getattr(module, "config", None)
    return bool(getattr(config, "apply_spec_augment", 0) and getattr(config, "mask_time_prob", 0))


def warn_of_leftover_freezes(planner: Planner) -> None:
    refs = planner.model_index.refs
    if left := sorted(name for name in planner.unclaimed if is_frozen_by_engine(refs[name].module)):
        warn(
            f"{some(left)} stays frozen: an earlier Engine left requires_grad=False on it. To "
            "train it, close() that engine first, or call model.requires_grad_(True)."
        )


def require_scalar(loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TrainingError(
            "backward() needs one loss, as a tensor of one element. Take the mean over the "
            "batch, and add up several losses first."
        )


def require_trainable(model_index: ModelIndex, names: frozenset[str]) -> None:
    """Refuse to thaw only weights that take no gradient. Among others, they just stay frozen."""
    chosen = [n for n, ref in model_index.refs.items() if ref.is_parameter and n in names]
    if chosen and model_index.untrainable.issuperset(chosen):
        raise PlanError(
            f"unfreeze(): {some(chosen)} is stored as integers or quantised, and cannot take a "
            "gradient. Add an adapter to that layer, or load it in floating point."
        )


def warn_of_extra_state(model_index: ModelIndex) -> None:
    if modules := [
        name or "the model"
        for name, module in model_index.modules.items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    ]:
        warn(
            f"Checkpoints hold parameters and buffers, but not the get_extra_state() of "
            f"{some(modules)}. Save that yourself."
        )


def warn_of_idle_cache(is_compiled: bool) -> None:
    if is_compiled:
        warn(
            "The cache does not work with a model that is already compiled, and stays empty. "
            "Leave out one of the two."
        )
