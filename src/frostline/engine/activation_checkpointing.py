"""Keep activation checkpointing on in frozen modules.

Many models checkpoint only while `self.training` is set, and a frozen module runs with it cleared.
Gradients that pass through such a module, as they do under an adapter or a prompt, would then keep
all of its activations. So frostline checkpoints the same blocks itself.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from frostline._torch_compat import compiled_call
from frostline.nn.introspection import names_by_method
from frostline.tensors.parts import needs_gradient

_CHECKPOINTING = re.compile(r"checkpoint|ckpt|^(with|use)_cp$", re.IGNORECASE)
_NO_SWITCH = re.compile(r"^_|reentrant|offload|preserve|kwargs|policy|rng", re.IGNORECASE)
Switch = tuple[object, str]
"""This pairs an object with the name of its flag."""


def checkpointed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield what the module's own code would checkpoint in training mode only: the blocks of a
    list that it loops over, or else the module itself."""
    names = _checkpointing_code(module)
    if not any(_CHECKPOINTING.search(name) and not _is_switch(module, name) for name in names):
        return
    lists = (child for name, child in module.named_children() if name in names)
    blocks = [block for child in lists if isinstance(child, nn.ModuleList) for block in child]
    is_layer = any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)
    has_blocks = blocks and all(block is not None and any(block.children()) for block in blocks)
    yield from blocks if has_blocks and not is_layer else [module]


def switches_of(module: nn.Module) -> list[Switch]:
    """Return the flags that turn its checkpointing on: its own, or those of a config it reads."""
    names = _checkpointing_code(module)
    holders = [module, *(value for name, value in vars(module).items() if name in names)]
    return [
        (holder, name)
        for name in sorted(filter(_CHECKPOINTING.search, names))
        for holder in holders
        if _is_switch(holder, name) and not _NO_SWITCH.search(name)
    ]


def takes_cache(module: nn.Module) -> bool:
    """Return whether this is a transformers model that turns its key-value cache off when it
    checkpoints."""
    is_model = hasattr(module, "gradient_checkpointing") and hasattr(module, "config")
    return is_model and "use_cache" in _arguments(type(module).forward)


def without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of a call as training mode would have changed them."""
    is_positional = len(args) > _arguments(type(module).forward).index("use_cache")
    is_on = module.gradient_checkpointing and torch.is_grad_enabled()
    return kwargs | {"use_cache": False} if is_on and not is_positional else kwargs


def call_checkpointed(
    block: nn.Module, switches: list[Switch], owner: nn.Module, call: Any, args: Any, kwargs: Any
) -> Any:
    """Call a block as its owner would in training. Its hooks stay outside, so that they run once,
    unless it is compiled."""
    if not all(getattr(holder, name) for holder, name in switches):
        return call(*args, **kwargs)
    if torch.compiler.is_compiling() or compiled_call(block) is not None:
        return _run_checkpointed(owner, call, *args, **kwargs)
    own = vars(block).get("forward")
    vars(block)["forward"] = partial(_run_checkpointed, owner, block.forward)
    try:
        return call(*args, **kwargs)
    finally:
        del vars(block)["forward"]
        vars(block).update({} if own is None else {"forward": own})


def _run_checkpointed(
    owner: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Use the checkpointing function that the owner was given, if any. A block that is computed
    again would add its keys and values to a cache twice, so transformers passes it none."""
    if not torch.is_grad_enabled() or not needs_gradient((args, kwargs)):
        return forward(*args, **kwargs)
    function = getattr(owner, "_gradient_checkpointing_func", None)
    if function is None and any(map(_is_cache, (*args, *kwargs.values()))):
        return forward(*args, **kwargs)
    if not getattr(owner, "_can_checkpoint_with_cache", False):
        args = tuple(None if _is_cache(value) else value for value in args)
        kwargs = {key: None if _is_cache(value) else value for key, value in kwargs.items()}
    return (function or partial(checkpoint, use_reentrant=False))(partial(forward, **kwargs), *args)


def _is_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def _is_switch(holder: object, name: str) -> bool:
    return isinstance(inspect.getattr_static(holder, name, ...), int | None)


def _checkpointing_code(module: nn.Module) -> frozenset[str]:
    """Return the names in those of a module's methods that mention its mode and checkpoints."""
    if isinstance(module, torch.jit.ScriptModule):
        return frozenset()
    found = (names for names in names_by_method(module) if "training" in names)
    return frozenset().union(*(names for names in found if any(map(_CHECKPOINTING.search, names))))


@cache
def _arguments(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
