"""Keep `requires_grad` and each module's `training` flag as the plan says.

Evaluation mode makes a frozen module a fixed function, and must change nothing else. So where a
module also saves memory or picks a kernel by that flag, it is made to choose as it would unfrozen.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from frostline._torch_compat import own_buffers
from frostline.engine import activation_checkpointing as checkpointing
from frostline.engine.interceptor import unobserved
from frostline.nn.attachments import Attachments, strip
from frostline.nn.attention import plain_attention
from frostline.plan.model_index import ModelIndex, enclosing, parent_of
from frostline.plan.planner import Plan

_requires_grad = attrgetter("requires_grad")


class _TrainOverride:
    """Takes the place of a module's `train` method, so that a frozen module stays in evaluation
    mode, and a `train` of the module's own cannot write to frozen tensors.

    It lasts only as long as its engine, and a copy or pickle of the model does not inherit it.
    """

    def __init__(self, module: nn.Module, owner: "Modes", is_frozen: bool) -> None:
        self._module, self._owner = weakref.ref(module), weakref.ref(owner)
        self.is_frozen = is_frozen

    def __call__(self, mode: bool = True) -> nn.Module:
        module, owner = self._module(), self._owner()
        assert module is not None
        if owner is None:
            type(module).train(module, mode)
        else:
            owner.set_mode(module, mode)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module()
        assert module is not None
        return partial, (type(module).train, module)


class _InDeferredMode:
    """Takes the place of a method that hands its module's mode on to others, as PEFT's
    `set_adapter` does. It must hand on the mode that the module would have unfrozen."""

    def __init__(self, module: nn.Module, name: str, deferred: Mapping[nn.Module, bool]) -> None:
        self._module, self._method, self._deferred = module, getattr(type(module), name), deferred

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _setting(self._module, training=self._deferred[self._module]):
            return self._method(self._module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method, self._module)


def is_frozen_by_engine(module: nn.Module) -> bool:
    """Return whether an engine froze the module and was not closed."""
    return isinstance(train := vars(module).get("train"), _TrainOverride) and train.is_frozen


def _remove_override(module: nn.Module) -> None:
    found = vars(module).get("train")
    is_copied = isinstance(found, partial) and found.func is type(module).train
    if is_copied or isinstance(found, _TrainOverride):
        del vars(module)["train"]


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


@contextmanager
def _setting(target: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for key, value in values.items():
            undo.callback(setattr, target, key, getattr(target, key))
            setattr(target, key, value)
        yield


class _BatchStatistics:
    """Lets a frozen norm use the batch's statistics, and write to scratch copies of its own."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._stored: dict[nn.Module, dict[str, torch.Tensor | None]] = {}

    def enter(self, norm: nn.Module, args: Any, kwargs: Any) -> None:
        if self._model.training:
            stored = self._stored[norm] = dict(own_buffers(norm))
            own_buffers(norm).update({k: t.clone() for k, t in stored.items() if t is not None})
            norm.training = True

    def leave(self, norm: nn.Module, args: Any, output: Any) -> None:
        if norm in self._stored:
            own_buffers(norm).update(self._stored.pop(norm))
            norm.training = False


class Modes:
    def __init__(self, model_index: ModelIndex, run_guarded: Callable[..., Any]) -> None:
        """`run_guarded(function, *args)` runs code that must not change frozen tensors."""
        self._model_index, self._run_guarded = model_index, run_guarded
        self._initial_flags = {name: p.requires_grad for name, p in model_index.parameters.items()}
        self._frozen: dict[str, torch.Tensor] = {}
        self._flags: list[bool] | None = None
        """The values of `requires_grad` that the plan wants, in the order of the parameters."""
        self._deferred: dict[nn.Module, bool] = {}
        """The modules held in evaluation mode, each with the mode that it would have otherwise."""
        self._hooks = Attachments()
        self._recurrent: list[nn.RNNBase] = []
        self._overridden: list[nn.Module] = []
        modules = model_index.modules
        for module in modules.values():
            _remove_override(module)
        strip(modules.values())
        self._with_own_train = [name for name, m in modules.items() if _has_own_train(m)]
        self._encoders = {m for m in modules.values() if isinstance(m, nn.TransformerEncoder)}
        self._adapted = {m for m in modules.values() if hasattr(type(m), "set_training")}
        self._quantised = set(filter(_picks_kernel_by_mode, modules.values()))
        self._adjustments = {m: found for m in modules.values() if (found := _adjustments(m))}

    def apply(self, plan: Plan) -> None:
        self.switch(plan)
        self.enforce()

    def switch(self, plan: Plan) -> None:
        """Set the flags, and leave gradients as they are."""
        modules, parameters = self._model_index.modules, self._model_index.parameters
        frozen = {name: tensor for name, tensor in parameters.items() if name in plan.frozen}
        for name in self._frozen.keys() - frozen.keys():
            parameters[name].requires_grad_(True)
        self._thaw_all()
        self._frozen, self._flags = frozen, [name not in frozen for name in parameters]
        by_batch = {modules[name] for name in plan.batch_normalising}
        for norm in by_batch:
            hooks = _BatchStatistics(self._model_index.model)
            self._hooks.before(norm, hooks.enter)
            self._hooks.after(norm, hooks.leave, always=True)
        in_eval = *(modules[name] for name in plan.evaluating), *by_batch
        self._deferred = {module: module.training for module in in_eval}
        self._recurrent = [m for m in self._deferred if isinstance(m, nn.RNNBase)]
        self._overridden = [*self._deferred, *self._may_merge(plan)]
        for module in self._overridden:
            vars(module).setdefault("train", _TrainOverride(module, self, module in self._deferred))
        for owner in self._adjustments.keys() & self._deferred.keys():
            for module, adjust in self._adjustments[owner]:
                wrapper = partial(_in_training, self._deferred, owner, adjust)
                self._hooks.around(module, wrapper, is_traceable=adjust is not _drop_cache)
        for layer in self._adapted.intersection(self._deferred):
            for name in ("set_adapter", "enable_adapters"):
                if hasattr(type(layer), name):
                    self._hooks.set(layer, name, _InDeferredMode(layer, name, self._deferred))
        for layer in self._quantised.intersection(self._deferred):
            self._hooks.around(layer, partial(_with_training_kernel, layer))
        for encoder in self._encoders if plan.frozen or plan.parts else ():
            self._hooks.around(encoder, partial(_call_encoder, self._deferred, encoder))
        self._set_flags()

    def set_mode(self, module: nn.Module, mode: bool) -> None:
        """Run the module's `train` method. A frozen module gets that mode only when it thaws."""
        if _has_own_train(module):
            self._run_guarded(type(module).train, module, mode)
        else:
            type(module).train(module, mode)
        if module in self._deferred:
            self._deferred[module], module.training = module.training, False

    def undo_merges(self, plan: Plan) -> None:
        """Before a freeze, let a module in evaluation mode take back what its `train` did.

        loralib, for one, merges its adapter into the weight there, and would be frozen so.
        """
        for module in self._may_merge(plan):
            if not module.training and module not in self._overridden:
                with ExitStack() as stack:
                    for inner in module.modules():
                        stack.enter_context(_setting(inner, training=inner.training))
                    deferred = dict(self._deferred)
                    module.train()
                    self._deferred.update(deferred)

    def changed_flags(self) -> dict[str, bool]:
        """Return the values of `requires_grad` that someone else has set against the plan."""
        frozen, parameters = self._frozen, self._model_index.parameters
        if list(map(_requires_grad, parameters.values())) == self._flags:
            return {}
        return {n: n in frozen for n, p in parameters.items() if p.requires_grad == (n in frozen)}

    def enforce(self) -> None:
        self._set_flags()
        self.drop_frozen_gradients()

    def drop_frozen_gradients(self) -> None:
        for tensor in self._frozen.values():
            if tensor.grad is not None:
                tensor.grad = None

    def _set_flags(self) -> None:
        for module in self._deferred:
            if module.training:
                module.training = False
        for tensor in self._frozen.values():
            if tensor.requires_grad:
                tensor.requires_grad_(False)

    @property
    def deferred(self) -> dict[nn.Module, bool]:
        """Return the mode that each frozen module will have when it thaws."""
        return dict(self._deferred)

    def defer(self, modes: dict[nn.Module, bool]) -> None:
        """Set those modes, for a loop that writes to `training` and so bypasses `train`."""
        self._deferred.update({m: mode for m, mode in modes.items() if m in self._deferred})

    def release(self, flags: Mapping[str, bool]) -> None:
        """Leave the model as it was found, but for the flags that the user has changed."""
        wanted = self._initial_flags | dict(flags) | self.changed_flags()
        self._thaw_all()
        for name, tensor in self._model_index.parameters.items():
            tensor.requires_grad_(wanted[name])

    def during_pass(self) -> AbstractContextManager[None]:
        """Surround a forward pass, or the backward pass that may recompute it."""
        is_training = self._deferred and self._model_index.model.training
        attention = plain_attention() if is_training else nullcontext()
        return self._with_recurrent(attention) if self._recurrent else attention

    @contextmanager
    def _with_recurrent(self, attention: AbstractContextManager[None]) -> Iterator[None]:
        with attention, ExitStack() as stack:
            for rnn in self._recurrent:
                if torch.is_grad_enabled() and next(rnn.parameters()).is_cuda:
                    # cuDNN refuses the backward pass of an RNN that ran in evaluation mode.
                    stack.enter_context(_setting(rnn, training=True, dropout=0.0))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put all that is not frozen in evaluation mode. Frozen modules stay as in training."""
        with ExitStack() as stack:
            stack.enter_context(plain_attention())
            for module in self._model_index.model.modules():
                if module not in self._deferred:
                    stack.enter_context(_setting(module, training=False))
            yield

    def _may_merge(self, plan: Plan) -> list[nn.Module]:
        """Return the modules that have a `train` of their own, and a frozen tensor inside."""
        if not self._with_own_train:
            return []
        around = enclosing(map(parent_of, (*plan.frozen, *plan.parts)))
        return [self._model_index.modules[name] for name in self._with_own_train if name in around]

    def _thaw_all(self) -> None:
        for module in self._overridden:
            _remove_override(module)
        for module, training in self._deferred.items():
            module.training = training
        self._hooks.remove()
        self._flags = None
        self._frozen, self._deferred, self._recurrent, self._overridden = {}, {}, [], []


def _adjustments(module: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
    """Return the calls to surround, and with what, so that freezing this module changes no more
    than it should."""
    found: list[tuple[nn.Module, Callable[..., Any]]] = [
        (block, partial(checkpointing.call_checkpointed, block, checkpointing.switches_of(module)))
        for block in checkpointing.checkpointed_blocks(module)
    ]
    return found + ([(module, _drop_cache)] if checkpointing.takes_cache(module) else [])


def _in_training(
    deferred: Mapping[nn.Module, bool],
    owner: nn.Module,
    adjust: Callable[..., Any],
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return adjust(owner, call, args, kwargs) if deferred[owner] else call(*args, **kwargs)


def _drop_cache(model: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
    return call(*args, **checkpointing.without_cache(model, args, kwargs))


def _picks_kernel_by_mode(module: nn.Module) -> bool:
    """Return whether this is a linear layer of bitsandbytes. In evaluation mode these repack their
    weights, or round their inputs, for a less exact kernel. They have no other use for the mode."""
    return isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes.")


def _with_training_kernel(layer: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _setting(layer, training=True):
        return call(*args, **kwargs)


def _call_encoder(
    deferred: Mapping[nn.Module, bool], encoder: nn.Module, call: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call an `nn.TransformerEncoder` as if nothing were frozen.

    In evaluation mode it gives zeros at padded places, and in training mode it does not. It goes by
    the mode of its first layer, and gives up the zeros if it is being watched.
    """
    if deferred.get(encoder, encoder.training):
        with plain_attention():
            return call(*args, **kwargs)
    is_padded = kwargs.get("src_key_padding_mask", args[2] if len(args) > 2 else None) is not None
    if not is_padded or not torch.backends.mha.get_fastpath_enabled():
        return call(*args, **kwargs)
    with unobserved(args, kwargs) as (args, kwargs):
        return call(*args, **kwargs)
