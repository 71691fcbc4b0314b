"""Intercept each torch call of a forward pass, on behalf of the guard and the fast path."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from frostline._torch_compat import (
    current_function_mode,
    disable_subclass_function,
    disable_torch_function,
    inside_function_transform,
    never_compile_alone,
    pop_function_mode,
)
from frostline.engine.write_guard import WriteGuard, addresses
from frostline.engine.writes import (
    QUERIES,
    changes_gradient_flag,
    exposes,
    only_reads,
    swaps_memory,
    written_by,
)
from frostline.fast.channels_last_tensor import ChannelsLastTensor
from frostline.fast.layout import Layouts
from frostline.fast.node import LazyTensor
from frostline.fast.precision.layer_calls import LAYERS
from frostline.fast.rows.lazy import RowTensor, computed, name_of
from frostline.fast.rows.trace import STARTS, RowTrace
from frostline.fast.trace import Trace
from frostline.tensors.parts import tensors_in
from frostline.tensors.storage import address, is_ordinary

_ORDINARY_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_IN_PLACE = frozenset((F.relu, F.leaky_relu, F.silu, torch.Tensor.add_))


class Interceptor(TorchFunctionMode):
    """Offers each call to the traces. If it must run now, tells the guard of its writes first."""

    def __init__(
        self,
        guard: WriteGuard,
        trace: Trace | None,
        layouts: Layouts | None,
        rows: RowTrace | None = None,
    ) -> None:
        super().__init__()
        self._guard, self._trace, self._layouts, self._rows = guard, trace, layouts, rows
        self._traces = [each for each in (trace, rows) if each]
        self._lock = trace.lock if trace else nullcontext()
        self._watched = LAYERS if layouts and layouts.frozen else {F.conv2d}
        self._is_quiet = self._has_nothing_to_follow()
        """While this holds, a call that only reads and is not watched concerns nobody."""

    def make_ordinary(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the arguments as ordinary tensors, for code that will run unseen."""
        with self._lock, disable_torch_function():
            if self._trace:
                args, kwargs = self._trace.compute_arguments(args, kwargs)
            if self._rows:
                args, kwargs = computed((args, kwargs), "a fused layer")
            for tensor in tensors_in((*args, *kwargs.values())):
                self._before_write(address(tensor), is_frozen=False)
            if self._layouts:
                self._layouts.restore_arguments(args, kwargs)
        return args, kwargs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        is_quiet = self._is_quiet and _ORDINARY_TYPES.issuperset(types)
        if is_quiet and func not in self._watched and only_reads(func, kwargs):
            return func(*args, **kwargs)
        if is_quiet and not self._trace and self._writes_only_to_values(func, args, kwargs):
            return func(*args, **kwargs)
        was_quiet, self._is_quiet = self._is_quiet, False
        result = self._offer(func, types, args, kwargs)
        self._is_quiet = was_quiet and self._has_nothing_to_follow()
        return result

    def _writes_only_to_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Recognise the commonest calls that may write, where they concern no tensor of a model."""
        if func is F.batch_norm:
            return not kwargs["training"]
        is_plain = func in _IN_PLACE and type(args[0]) is torch.Tensor and "out" not in kwargs
        return is_plain and is_ordinary(args[0]) and not self._guard.knows(address(args[0]))

    def _has_nothing_to_follow(self) -> bool:
        trace, layouts = self._trace, self._layouts
        is_fast_path_idle = (not trace or trace.is_idle) and (not layouts or layouts.is_idle)
        return is_fast_path_idle and not (self._rows or self._guard.has_written)

    def _offer(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in QUERIES:
            is_ours = ChannelsLastTensor in types or RowTensor in types
            with disable_subclass_function() if is_ours else nullcontext():
                return func(*args, **kwargs)
        with self._lock:
            if self._trace and inside_function_transform():
                self._make_all_ordinary()
            if RowTensor in types and self._rows:
                if (recorded := self._rows.record(func, args, kwargs, is_lazy=True)) is not None:
                    return recorded
                args, kwargs = computed((args, kwargs), name_of(func))
                types = [kind for kind in types if kind is not RowTensor]
            if ChannelsLastTensor in types and len(types) > 1 + (torch.Tensor in types):
                # The other subclass has its own `__torch_function__`, which must run.
                args, kwargs = self.make_ordinary(args, kwargs)
            elif ChannelsLastTensor in types:
                with disable_subclass_function():
                    return self._call(func, args, kwargs)
            return self._call(func, args, kwargs)

    def _make_all_ordinary(self) -> None:
        """Make every tensor ordinary, since `vmap` and its like wrap them without telling us."""
        if self._trace:
            self._trace.finish()
        if self._rows:
            self._rows.finish("a function transform")
        if self._layouts:
            self._layouts.restore_all()

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given, trace, rows = args, self._trace, self._rows
        if self._layouts and self._guard.is_idle and not rows:
            return self._layouts.call(func, args, kwargs)
        if trace and not self._guard.is_idle:
            is_text = func is F.embedding and rows and rows.cache
            if not is_text and (recorded := trace.record(func, args, kwargs)) is not None:
                return recorded
            args, kwargs = trace.compute_arguments(args, kwargs)
        if swaps_memory(func):
            return self._swap(func, args, kwargs)
        for target in written_by(func, args, kwargs):
            for memory in addresses(target):
                self._before_write(memory, self._guard.before_write(memory))
            for each in self._traces if exposes(func) else ():
                each.expose(target)
        if rows and changes_gradient_flag(func):
            rows.before_write(address(args[0]), is_frozen=False)
        args, kwargs = self._guard.for_autograd(args, kwargs)
        result = rows.record(func, args, kwargs, is_lazy=False) if rows and func in STARTS else None
        if result is None:
            if rows:
                rows.before_running(args, kwargs)
            if rows and not rows.host.is_idle:
                result = rows.host.call(self._run, func, args, kwargs)
            else:
                result = self._run(func, args, kwargs)
        if trace:
            trace.note_result((*args, *kwargs.values()), result)
        # An in-place call returns its own argument, also where that is a lazy tensor.
        is_in_place = args and result is args[0]
        return given[0] if is_in_place and isinstance(given[0], LazyTensor) else result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._layouts.call(func, args, kwargs) if self._layouts else func(*args, **kwargs)

    def _before_write(self, memory: int, is_frozen: bool) -> None:
        for trace in self._traces:
            trace.before_write(memory, is_frozen)

    def _swap(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Point a tensor at other memory. Weights derived from a frozen one no longer apply."""
        target = args[0]
        is_frozen = self._guard.before_swap(target)
        self._before_write(address(target), is_frozen)
        result = self._run(func, args, kwargs)
        if is_frozen:
            self._guard.after_swap(target)
            for trace in self._traces:
                trace.expose(target)
        return result


never_compile_alone(Interceptor.__torch_function__)


@contextmanager
def unobserved(args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Step out of the interceptor, if one is active. Yield the arguments as ordinary tensors."""
    mode = current_function_mode()
    if not isinstance(mode, Interceptor):
        yield args, kwargs
        return
    handed = mode.make_ordinary(args, kwargs)
    with pop_function_mode():
        yield handed
