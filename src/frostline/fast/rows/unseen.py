"""Watch the places where lazy tensors would leave the interceptor's sight during a pass."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import nn
from torch.utils import module_tracker
from torch.utils.checkpoint import checkpoint

from frostline._torch_compat import function_base
from frostline.fast.rows.lazy import computed, is_pending
from frostline.fast.rows.recorder import NotCheckpointable
from frostline.fast.rows.trace import RowTrace

_CHECKPOINTING = "_gradient_checkpointing_func"
_HOOKING = "register_multi_grad_hook"
_lock = threading.Lock()
_passes: list[object] = []
_undo = ExitStack()


@contextmanager
def computing_for_opaque_calls() -> Iterator[None]:
    """Give ordinary tensors to an `autograd.Function` and to TorchScript, which would otherwise cut
    their gradients. PyTorch offers no hook for either, so both are wrapped while a pass runs.

    PyTorch's FLOP counter would read every hidden state, only to name the module of each gradient.
    It is shown no lazy tensor, so that it counts the work that is done without it.
    """
    with _lock:
        if not _passes:
            kind: Any = torch.jit.ScriptFunction
            _undo.callback(setattr, kind, "__call__", call := kind.__call__)
            _undo.callback(delattr, function_base, "apply")
            kind.__call__ = lambda self, /, *a, **k: _call(partial(call, self), "TorchScript", a, k)
            function_base.apply = classmethod(_apply)
            tracker: Any = module_tracker
            _undo.callback(setattr, tracker, _HOOKING, hook := getattr(tracker, _HOOKING))
            setattr(
                tracker, _HOOKING, lambda tensors, *a: hook([*filterfalse(is_pending, tensors)], *a)
            )
        _passes.append(None)
    try:
        yield
    finally:
        with _lock:
            _passes.pop()
            if not _passes:
                _undo.close()


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call(super(function_base, kind).apply, kind.__name__, args, kwargs)


def _call(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    args, kwargs = computed((args, kwargs), name)
    return function(*args, **kwargs)


@contextmanager
def recording_checkpoints(modules: Iterable[nn.Module], trace: RowTrace) -> Iterator[None]:
    """Record the blocks that transformers would checkpoint, and checkpoint their rows instead."""
    is_recordable = True

    def checkpointed(given: Any, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_recordable
        recorder = trace.recorder
        if recorder.segment is not None:
            return block(*args, **kwargs)
        if is_recordable and trace.may_defer(torch.device("cpu")):
            state, recorder.segment = torch.get_rng_state(), object()
            try:
                return block(*args, **kwargs)
            except NotCheckpointable:
                is_recordable = False
                torch.set_rng_state(state)
            finally:
                recorder.segment = None
        trace.finish("activation checkpointing of a block that cannot be recorded")
        return given(block, *args, **kwargs)

    with ExitStack() as undo:
        for attributes in map(vars, modules):
            given: Any = attributes.get(_CHECKPOINTING)
            is_plain = getattr(given, "func", None) is checkpoint
            if is_plain and given.keywords.keys() <= {"use_reentrant", "preserve_rng_state"}:
                undo.callback(attributes.__setitem__, _CHECKPOINTING, given)
                attributes[_CHECKPOINTING] = partial(checkpointed, given)
        yield
