"""Run the model under a plan. There is one path: the model's own `forward`."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence

from frostline._torch_compat import (
    compiled_call,
    compiled_original,
    tree_map,
    tree_map_only,
)
from frostline.engine.additions import Additions
from frostline.engine.compiling import Compiler
from frostline.engine.direct_calls import DirectCalls
from frostline.engine.enforcement import FreezeEnforcer
from frostline.engine.frozen_precision import PrecisionDecisions
from frostline.engine.interceptor import Interceptor
from frostline.engine.own_loss import loss_if_any, own_loss
from frostline.engine.row_policy import RowPolicy
from frostline.engine.small_convolutions import SmallConvolutions
from frostline.engine.stock_layers import StockLayers
from frostline.engine.trials import own_copy, run_trial
from frostline.engine.write_guard import Snapshot, WriteGuard
from frostline.fast.autocast import autocast_type
from frostline.fast.cache.features import CachedValue, CacheEstimate, FeatureCache
from frostline.fast.cache.lazy_batch import LazyBatch
from frostline.fast.layout import is_large_batch
from frostline.fast.memory import keep_freed_memory
from frostline.fast.path import FastPath
from frostline.fast.rows.host_values import HostValues
from frostline.fast.trace import Trace
from frostline.optim.copies import widened
from frostline.plan.model_index import parent_of
from frostline.plan.planner import Plan, Planner
from frostline.plan.rng import seeded
from frostline.tensors.parts import tensors_in
from frostline.tensors.transfers import is_packed, send, to_device

Select = Callable[[Any], Any]
"""It picks the part of a model's outputs that the caller needs."""


@dataclass(frozen=True)
class Inputs:
    """Holds the arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> "Inputs":
        """Read a tuple or list as arguments, a mapping as keywords, and all else as one value."""
        if isinstance(value, Inputs):
            return value
        if hasattr(value, "keys"):
            return cls((), dict(value))
        return cls(tuple(value)) if isinstance(value, tuple | list) else cls((value,))

    @property
    def is_empty(self) -> bool:
        given = tensors_in((*self.args, *self.kwargs.values()))
        return all(counts := [not tensor.numel() for tensor in given]) and bool(counts)

    def map(self, function: Any, kind: type = Tensor) -> "Inputs":
        if not self.kwargs and all(type(value) is kind for value in self.args):
            return Inputs(tuple(map(function, self.args)))

        def change(leaf: Any) -> Any:
            if isinstance(leaf, PackedSequence):  # Its other tensors only describe its data.
                return leaf._replace(data=change(leaf.data))
            return function(leaf) if isinstance(leaf, kind) else leaf

        return Inputs(*tree_map(change, (self.args, self.kwargs), is_leaf=is_packed))

    def to(self, device: torch.device | None) -> "Inputs":
        if device is None:
            return self
        args = tuple([to_device(value, device) for value in self.args])
        return Inputs(args, {key: to_device(value, device) for key, value in self.kwargs.items()})


class Executor(FreezeEnforcer):
    """Runs the model's passes, with the fast path and with what rules add to them."""

    def __init__(self, planner: Planner, additions: Additions, plan: Plan, fast: bool) -> None:
        super().__init__(planner)
        self.additions, modules = additions, self.model_index.modules.values()
        self.is_compiled = any(
            compiled_call(m) or compiled_original(m) is not None for m in modules
        )
        self._has_convolutions = any(isinstance(m, nn.Conv2d) for m in modules)
        self._has_images = any(isinstance(m, nn.Conv2d | nn.BatchNorm2d) for m in modules)
        self._has_scripts = any(isinstance(m, ScriptModule) for m in modules)
        self.rows = RowPolicy(self.model_index)
        self._convolutions = SmallConvolutions(self.model_index)
        is_on_accelerator = self.device.type != "cpu"
        self._stock = StockLayers(self.model_index, follows_wiring=is_on_accelerator)
        self._direct = DirectCalls(self.model_index) if is_on_accelerator else None
        self.fast = FastPath() if fast and not self.is_compiled else None
        self.precision = PrecisionDecisions(planner, self.fast.frozen if self.fast else None)
        additions.bind_clock()
        if self.fast:
            keep_freed_memory()
        self.features: FeatureCache | None = None
        self.compiler: Compiler | None = None
        self.was_watched = False
        """Whether the last forward pass had to be intercepted."""
        self.skips_rows = True
        """A run from before rows were skipped clears this, to keep its arithmetic and its draws.
        Such a run also had no fast path under autocast."""
        self.model_index.model.train()
        self.apply(plan)

    def apply(self, plan: Plan) -> None:
        if self.features and self.plan.lasting != plan.lasting:
            self.features.store.mark_all_idle()
        self.additions.apply(plan.additions)  # The guard looks at the hooks that this adds.
        super().apply(plan)

    def track_frozen(self) -> None:
        super().track_frozen()
        self._stock.follow(self.guard, self.plan.frozen)
        if self.fast:
            refs, idle = self.model_index.refs, self._idle_names()
            frozen = (refs[name].tensor for name in self.plan.frozen if name not in idle)
            linear = self.rows.linear_weights() if self.skips_rows else ()
            self.fast.follow(frozen, linear, (refs[name].tensor for name in idle))

    def lasting_plan(self, step: int) -> Plan:
        """Return the plan, but without the blocks that are idle only until the next draw."""
        return self.planner.steady(step) if self.planner.drawn_names else self.plan

    def _idle_names(self) -> set[str]:
        """Return the frozen tensors of blocks that wait for a draw. No weights are derived from
        them unless `FrozenPrecision` asks for that, since copies would take the memory saved."""
        if not (drawn := self.planner.drawn_names):
            return set()
        lowered = set(map(parent_of, self.planner.precisions))
        return {n for n in self.plan.frozen if n in drawn and parent_of(n) not in lowered}

    def release(self) -> None:
        self.additions.remove()
        super().release()

    def follow(self, rewritten: Collection[str]) -> None:
        """Drop all that was derived from these tensors, which have new values or new memory."""
        self.track_frozen()
        if rewritten and self.features:
            self.features.store.mark_all_idle()
        self.forget(rewritten)

    def forget(self, changed: Iterable[str]) -> None:
        if self.fast:
            self.fast.forget(self.model_index.refs[name].tensor for name in changed)

    def forward(self, inputs: Inputs, select: Select | None = None) -> Any:
        """Call the model. Under autocast, widen its outputs, since the loss is computed outside."""
        if self.precision.is_due(self.plan) and not inputs.is_empty:
            mask = inputs.kwargs.get("attention_mask")
            trial = partial(self._trial, inputs, select)
            self.precision.decide(self.plan, trial, mask if isinstance(mask, Tensor) else None)
        return self._autocasting(self._forward, inputs, select)

    def backward(self, loss: Tensor, forward_plan: Plan, is_guarded: bool = True) -> bool:
        """Run the backward pass. Activation checkpointing calls modules again there: they must be
        in the modes of the forward pass, and their buffers must not move twice. Return
        whether any module may have been called."""
        seen: set[nn.Module] = set()

        def recomputing(module: nn.Module, args: Any) -> None:
            if not seen and forward_plan is not self.plan:
                self.modes.switch(forward_plan)
                self.additions.apply(forward_plan.additions)
                undo.callback(self.modes.apply, self.plan)
                undo.callback(self.additions.apply, self.plan.additions)
                self.guard.suspects |= self.plan.frozen.keys() - self.model_index.parameters.keys()
            if module not in seen:
                seen.add(module)
                for ref in self.model_index.buffers.get(module, ()):
                    undo.callback(Snapshot.of(ref).restore)

        with self.protecting(self.guard) if is_guarded else nullcontext(), ExitStack() as undo:
            if not self.is_compiled:
                undo.enter_context(register_module_forward_pre_hook(recomputing))
            loss.backward()
        return bool(seen) or self.is_compiled

    def inspect(self, inputs: Inputs, fast: bool) -> None:
        """Run an evaluation pass that leaves the model and the random generators as they were."""
        fast = fast and self.device.type == "cpu"
        with self.modes.evaluating(), self.precision.suspended():
            self._run_and_undo(inputs, fast, 0, None, None, uses_rows=False)

    def estimate_cache(
        self, inputs: Inputs, seed: int, select: Select | None = None
    ) -> list[CachedValue]:
        """Return what a cache would hold after this training pass. The pass moves the clock."""
        run = partial(self._run_and_undo, inputs.map(Tensor.clone), True, seed)
        with self.precision.suspended():
            self._autocasting(run, found := CacheEstimate(), select, True)
        return found.values

    def measure_rows(self, inputs: Inputs, select: Select | None) -> None:
        """Report what this pass would leave out, and leave the model as it was."""
        if self._uses_rows(is_asked_for=True):
            with self.modes.evaluating():
                self._run_and_undo(inputs.map(Tensor.clone), True, 0, None, select, uses_rows=True)

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.model_index.parameters.values()), torch.device("cpu"))

    def _autocasting(self, run: Callable[..., Any], *args: Any) -> Any:
        if self.planner.autocast is None:
            return run(*args)
        with torch.autocast(self.device.type, self.planner.autocast.dtype):
            return tree_map_only(Tensor, widened, run(*args))

    def _trial(self, inputs: Inputs, select: Select | None, fast: bool) -> Any:
        """Return the outputs of an evaluation pass that changes nothing."""
        select = loss_if_any if select is own_loss else select

        def run() -> Any:
            given = inputs.map(own_copy, object), fast, 0, None, select, fast
            with self.modes.evaluating():
                return self._autocasting(self._run_and_undo, *given)

        return run_trial(run, self.model_index.modules.values())

    def _forward(self, inputs: Inputs, select: Select | None) -> Any:
        plan, uses_rows = self.plan, self._uses_rows(bool(select or self.features))
        self.was_watched = False
        with self.compiler.applied(plan) if self.compiler else nullcontext():
            if not self.skips_rows and autocast_type(self.device):
                return self._intercepted(inputs, self.guard, False, None, select, False)
            if uses_rows:
                run = partial(self._intercepted, inputs, self.guard, True, self.features, select)
                return self.rows.run_or_fall_back(run)
            if self._may_gain(inputs):
                return self._intercepted(inputs, self.guard, True, self.features, select, False)
            model, has_frozen = self.model_index.model, plan.frozen or plan.evaluating or plan.parts
            if has_frozen or self._direct:
                fast = not (self.is_left_to_device or self.is_too_small(inputs))
                if self._is_harmless(inputs, fast):
                    model = self._direct.model() if self._direct else model
                elif has_frozen:
                    return self._intercepted(inputs, self.guard, fast, self.features, select, False)
            inputs = self._loaded(inputs, None)
            output = model(*inputs.args, **inputs.kwargs)
            return select(output) if select else output

    @property
    def is_left_to_device(self) -> bool:
        """Return whether convolutions run as written because they are on an accelerator. There,
        recording them costs the host more time than folding saves the device."""
        return self.device.type != "cpu" and not (self.features or self.precision.is_in_force)

    def is_too_small(self, inputs: Inputs) -> bool:
        """Return whether the convolutions are faster as written, on these inputs."""
        if not (self._has_convolutions and self.skips_rows) or self.features:
            return False
        if self.precision.is_in_force:  # A layer's precision must not depend on the batch's size.
            return False
        given = tensors_in((*inputs.args, *inputs.kwargs.values()))
        return self._convolutions.are_small_on(given) and not self._uses_rows(False)

    def _is_harmless(self, inputs: Inputs, fast: bool) -> bool:
        """Return whether neither the guard nor the fast path has anything to do in this pass."""
        if self.is_compiled or self.features or self.compiler or inputs.kwargs:
            return False
        if not (self.fast or self.is_left_to_device):
            return False
        if fast and (self.precision.is_in_force or autocast_type(self.device)):
            return False
        return not (fast and self._has_images) and self._stock.need_no_watching(inputs.args)

    def _uses_rows(self, is_asked_for: bool) -> bool:
        if not (self.fast and self.skips_rows) or self.compiler or self._has_scripts:
            return False
        return self.rows.may_gain(is_asked_for or self.precision.is_in_force)

    def _run_and_undo(
        self,
        inputs: Inputs,
        fast: bool,
        seed: int,
        estimate: CacheEstimate | None,
        select: Select | None,
        uses_rows: bool,
    ) -> Any:
        refs = self.model_index.refs
        guard = WriteGuard(self.model_index, dict.fromkeys(refs), self.plan.evaluating)
        devices = {ref.tensor.device for ref in refs.values()}
        eager = torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext()
        uses_rows = uses_rows and self._uses_rows(bool(select or estimate))
        with seeded(seed, devices), eager:
            return self._intercepted(inputs, guard, fast, estimate, select, uses_rows)

    def _loaded(self, inputs: Inputs, trace: Trace | None) -> Inputs:
        if not any(isinstance(value, LazyBatch) for value in inputs.args):
            return inputs
        device = self.device

        def load(batch: LazyBatch) -> Tensor:
            if trace and not self.guard.is_idle:
                return trace.stand_in(batch, device)
            return send(batch.whole(), device)

        return Inputs(tree_map_only(LazyBatch, load, inputs.args), inputs.kwargs)

    def _may_gain(self, inputs: Inputs) -> bool:
        """Return whether the fast path helps although nothing is frozen. It does so only for
        convolutions on large batches of images."""
        if not (self.fast and self._has_convolutions and torch.is_grad_enabled()) or self.compiler:
            return False
        if self.is_left_to_device:
            return False
        return any(map(is_large_batch, tensors_in((*inputs.args, *inputs.kwargs.values()))))

    def _intercepted(
        self,
        inputs: Inputs,
        guard: WriteGuard,
        fast: bool,
        features: FeatureCache | CacheEstimate | None,
        select: Select | None,
        uses_rows: bool,
    ) -> Any:
        device, self.was_watched = self.device, True
        trace = self.fast.trace(device, features) if fast and self.fast else None
        layouts = rows = None
        if self.fast and trace:
            converted = self.fast.converted_layers(trace, device)
            layouts = self.fast.layouts(trace, not self._has_scripts, converted)
            if uses_rows:
                policy = self.rows
                cache = features if policy.caches_rows(inputs.kwargs) else None
                host = HostValues(device, tensors_in((*inputs.args, *inputs.kwargs.values())))
                options = bool(select), policy.has_tokens, policy.locate, host
                rows = self.fast.rows(trace, cache, *options)
        with self.protecting(guard):
            inputs = self._loaded(inputs, trace)
            watching = self.rows.watching(rows) if rows else nullcontext()
            with watching, Interceptor(guard, trace, layouts, rows):
                output = self.model_index.model(*inputs.args, **inputs.kwargs)
                output = select(output) if select else output
            del inputs  # Otherwise a batch that was never needed would now be loaded.
            if trace and layouts:
                with trace.lock:
                    trace.finish()
                if rows:
                    rows.finish()
                layouts.finish()
        return output
