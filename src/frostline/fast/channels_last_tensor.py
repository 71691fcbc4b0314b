"""Mark the tensors that frostline made channels-last, so that no code gets one without notice.

The interceptor sees only the Python of the thread that called the engine. Another thread or a
TorchScript function would get the tensor in a layout that `view`, for example, refuses.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from frostline._torch_compat import disable_subclass_function, tree_leaves, tree_map_only

_RESTORE = "_frostline_restore"


class ChannelsLastTensor(Tensor):
    """Such a tensor has this class until its layout is restored."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Restore the layout before a use that the interceptor did not see."""
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with disable_subclass_function():
                # The compiler also inspects tensors itself, and that must not copy them.
                is_traced = torch.compiler.is_dynamo_compiling()
                if is_traced and getattr(func, "__name__", "") != "__get__":
                    args = tree_map_only(ChannelsLastTensor, Tensor.contiguous, args)
                return func(*args, **kwargs)
        if not _restore_layouts((args, kwargs)):
            with disable_subclass_function():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def mark(tensor: Tensor, restore: Callable[[Tensor], None]) -> None:
    _watch_script_functions()
    tensor.__class__, vars(tensor)[_RESTORE] = ChannelsLastTensor, restore


def unmark(tensor: Tensor) -> None:
    tensor.__class__ = Tensor
    vars(tensor).pop(_RESTORE, None)


def _restore_layouts(values: Any) -> bool:
    """Restore the marked tensors among the values. Return whether it found and restored all."""
    found = [leaf for leaf in tree_leaves(values) if type(leaf) is ChannelsLastTensor]
    for tensor in found:
        if restore := vars(tensor).get(_RESTORE):
            restore(tensor)
    return bool(found) and not any(type(tensor) is ChannelsLastTensor for tensor in found)


def _watch_script_functions() -> None:
    """Wrap the calls of scripted and traced functions, for which PyTorch offers no hook. A pass on
    rows ends by putting back what it found there, so once is not always enough."""
    kind: Any = torch.jit.ScriptFunction
    if hasattr(call := kind.__call__, _RESTORE):
        return

    @wraps(call)
    def watched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _restore_layouts((args, kwargs))
        return call(function, *args, **kwargs)

    kind.__call__, vars(watched)[_RESTORE] = watched, True
