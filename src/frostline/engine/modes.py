"""Keep `requires_grad` and each module's `training` flag as the plan says."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from frostline.nn.attachments import Attachments, strip
from frostline.nn.attention import plain_attention
from frostline.plan.decision import Plan
from frostline.plan.inventory import Inventory


class _Pin:
    """Takes the place of a frozen module's `train` method, so that `model.train()` skips it.

    It lasts only as long as its engine, and a copy or pickle of the model does not inherit it.
    """

    def __init__(self, module: nn.Module, owner: "Modes") -> None:
        self._module, self._owner = weakref.ref(module), weakref.ref(owner)

    def __call__(self, mode: bool = True) -> nn.Module:
        module = self._module()
        assert module is not None
        type(module).train(module, mode)
        owner = self._owner()
        if owner is not None and module in owner._resting:
            owner._resting[module], module.training = module.training, False
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module()
        assert module is not None
        return partial, (type(module).train, module)


def is_pinned(module: nn.Module) -> bool:
    """Whether an engine froze it and was not closed."""
    return isinstance(vars(module).get("train"), _Pin)


def _unpin(module: nn.Module) -> None:
    found = vars(module).get("train")
    if is_pinned(module) or (isinstance(found, partial) and found.func is type(module).train):
        del vars(module)["train"]


@contextmanager
def _setting(target: Any, **values: Any) -> Iterator[None]:
    before = {key: getattr(target, key) for key in values}
    try:
        for key, value in values.items():
            setattr(target, key, value)
        yield
    finally:
        for key, value in before.items():
            setattr(target, key, value)


class _ByBatch:
    """For the length of a call, a resting norm trains on scratch copies of its statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._stored: dict[nn.Module, dict[str, torch.Tensor | None]] = {}

    def enter(self, norm: nn.Module, args: Any, kwargs: Any) -> None:
        if self._model.training:
            stored = self._stored[norm] = dict(norm._buffers)
            norm._buffers.update({k: t.clone() for k, t in stored.items() if t is not None})
            norm.training = True

    def leave(self, norm: nn.Module, args: Any, output: Any) -> None:
        if norm in self._stored:
            norm._buffers.update(self._stored.pop(norm))
            norm.training = False


class Modes:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._found = {name: p.requires_grad for name, p in inventory.parameters.items()}
        self._frozen: dict[str, torch.Tensor] = {}
        self._resting: dict[nn.Module, bool] = {}
        """Modules held in evaluation mode, each with the mode that it would have otherwise."""
        self._hooks = Attachments()
        self._recurrent: list[nn.RNNBase] = []
        for module in inventory.modules.values():
            _unpin(module)
        strip(inventory.modules.values())

    def apply(self, plan: Plan) -> None:
        self.switch(plan)
        self.enforce()

    def switch(self, plan: Plan) -> None:
        """Set the flags, and leave gradients as they are."""
        modules, parameters = self._inventory.modules, self._inventory.parameters
        frozen = {name: tensor for name, tensor in parameters.items() if name in plan.frozen}
        for name in self._frozen.keys() - frozen.keys():
            parameters[name].requires_grad_(True)
        self._wake()
        self._frozen = frozen
        by_batch = {modules[name] for name in plan.batch_normalising}
        for norm in by_batch:
            visit = _ByBatch(self._inventory.model)
            self._hooks.before(norm, visit.enter)
            self._hooks.after(norm, visit.leave, always=True)
        resting = *(modules[name] for name in plan.evaluating), *by_batch
        self._resting = {module: module.training for module in resting}
        self._recurrent = [m for m in self._resting if isinstance(m, nn.RNNBase)]
        for module in self._resting:
            vars(module).setdefault("train", _Pin(module, self))
        self._set_flags()

    def enforce(self) -> None:
        self._set_flags()
        for tensor in self._frozen.values():
            if tensor.grad is not None:
                tensor.grad = None

    def _set_flags(self) -> None:
        for module in self._resting:
            if module.training:
                module.training = False
        for tensor in self._frozen.values():
            if tensor.requires_grad:
                tensor.requires_grad_(False)

    @property
    def deferred(self) -> dict[nn.Module, bool]:
        """The mode that each resting module will have when it thaws."""
        return dict(self._resting)

    def defer(self, modes: dict[nn.Module, bool]) -> None:
        """For a loop that restores modes by setting `training`, which a pin cannot see."""
        self._resting.update({m: mode for m, mode in modes.items() if m in self._resting})

    def release(self) -> None:
        """Leave the model as it was found."""
        self._wake()
        for name, tensor in self._inventory.parameters.items():
            tensor.requires_grad_(self._found[name])

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        """Settings for a forward pass, and for the backward pass that may recompute it."""
        with ExitStack() as stack:
            for rnn in self._recurrent:
                if torch.is_grad_enabled() and next(rnn.parameters()).is_cuda:
                    # cuDNN refuses the backward pass of an RNN that ran in evaluation mode.
                    stack.enter_context(_setting(rnn, training=True, dropout=0.0))
            if self._resting:
                stack.enter_context(plain_attention())
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode for all that is not frozen; frozen modules stay as training has them."""
        with ExitStack() as stack:
            for module in self._inventory.model.modules():
                if module not in self._resting:
                    stack.enter_context(_setting(module, training=False))
            yield

    def _wake(self) -> None:
        for module, training in self._resting.items():
            _unpin(module)
            module.training = training
        self._hooks.remove()
        self._frozen, self._resting, self._recurrent = {}, {}, []
