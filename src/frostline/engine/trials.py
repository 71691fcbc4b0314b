"""Keep a trial pass from leaving a trace in the caller's objects and the modules' attributes."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from frostline.fast.cache.lazy_batch import LazyBatch


def own_copy(argument: Any) -> Any:
    """Return a copy that a pass may change, as it does a cache of keys and values."""
    if isinstance(argument, Tensor):
        return argument.clone()
    if not isinstance(argument, LazyBatch | nn.Module):
        with suppress(TypeError, RuntimeError):
            return copy.deepcopy(argument)
    return argument


def run_trial(run: Callable[[], Any], modules: Iterable[nn.Module]) -> Any:
    """Return `run()`, without gradients unless the model's own code takes some."""
    before = [(vars(module), dict(vars(module))) for module in modules]

    def attempt(has_gradients: bool) -> Any:
        try:
            with torch.set_grad_enabled(has_gradients):
                return run()
        finally:
            for attributes, kept in before:
                attributes.clear()
                attributes.update(kept)
            torch.clear_autocast_cache()  # It may have copies of weights without their history.

    try:
        return attempt(False)
    except RuntimeError:
        if not torch.is_grad_enabled():
            raise
    return attempt(True)
