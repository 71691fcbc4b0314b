"""Hold three updates of a half-frozen model against plain PyTorch."""

import copy
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import frostline as fl
from tests.architectures.building import lower_half, with_ties
from tests.support import saved_bytes

ARGUMENTS = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.1}
UPDATES, TOLERANCE = 3, 1e-3


class Oracle:
    """What plain PyTorch gives. With `checkpointing`, the first part trains as well, so that
    gradients pass through the frozen blocks as they do under an adapter."""

    def __init__(self, model, batch, checkpointing):
        self.start, self.batch, self._checkpointing = copy.deepcopy(model), batch, checkpointing
        self.frozen = with_ties(model, lower_half(model)[checkpointing:])
        if not self.frozen:
            raise LookupError("it has no lower half")
        if checkpointing:
            self.start.activation_checkpointing_enable()
        plain = copy.deepcopy(self.start)
        for name in self.frozen:
            plain.get_submodule(name).requires_grad_(False)
        self.saved = [_forward(copy.deepcopy(plain), batch, step)[0] for step in range(UPDATES)]
        for name, module in plain.named_modules():
            flags = [parameter.requires_grad for parameter in module.parameters()]
            if name and flags and not any(flags):
                module.eval()
        optimizer, self.updates = torch.optim.SGD(plain.parameters(), **ARGUMENTS), []
        for step in range(UPDATES):
            saved, outputs = _forward(plain, batch, step)
            if not checkpointing:  # Without dropout, a router may send on more tokens.
                self.saved[step] = max(self.saved[step], saved)
            _loss(outputs).backward()
            self.updates.append((outputs, gradients_of(plain)))
            optimizer.step()
            optimizer.zero_grad()
        if not all(t.isfinite().all() for t in (*outputs, *self.updates[-1][1].values())):
            raise LookupError("plain PyTorch gives values that are not finite")

    def assert_that_frostline_agrees(self, fast=True):
        model = copy.deepcopy(self.start)
        before = self._frozen_bytes(model)
        rules = [fl.Freeze(*self.frozen), fl.Optimize("*", fl.SGD(**ARGUMENTS, decay_on="*"))]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*gradient", fl.FrostlineWarning)
            engine = fl.Engine(model, rules, fast=fast)
            for step, (outputs, gradients) in enumerate(self.updates):
                saved, ours = _forward(engine, self.batch, step)
                assert saved <= self.saved[step], f"saves {saved} bytes, not {self.saved[step]}"
                assert_near(dict(enumerate(ours)), dict(enumerate(outputs)), f"{step}: output")
                engine.backward(_loss(ours))
                assert_near(gradients_of(model), gradients, f"{step}: gradient of")
                engine.step()
                assert self._frozen_bytes(model) == before, f"{step}: frozen bytes changed"
            engine.check()
            engine.close()

    def is_ill_conditioned(self):
        """Whether plain PyTorch itself is further than the tolerance from its float64 result."""
        batch = {k: t.double() if t.is_floating_point() else t for k, t in self.batch.items()}
        wide = Oracle(copy.deepcopy(self.start).double(), batch, self._checkpointing)
        try:
            for (_, narrow), (_, wanted) in zip(self.updates, wide.updates, strict=True):
                assert_near(narrow, wanted, "gradient")
        except AssertionError:
            return True
        return False

    def _frozen_bytes(self, model):
        return [
            tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            for name in self.frozen
            for tensor in model.get_submodule(name).state_dict().values()
        ]


def _forward(run, batch, step):
    """Dropout stays on where the model trains, so both sides draw from the same seeds."""
    torch.manual_seed(step)
    np.random.seed(step)
    saved, outputs = saved_bytes(run, **copy.deepcopy(batch))
    return saved, [t for t in tree_leaves(outputs) if isinstance(t, Tensor) and _is_real(t)]


def _is_real(tensor):
    return tensor.is_floating_point() and tensor.numel() > 0


def _loss(outputs):
    generator = torch.Generator().manual_seed(0)
    return sum((t.tanh() * torch.randn(t.shape, generator=generator)).mean() for t in outputs)


def gradients_of(model):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.numel()}
    return {name: grad.clone() for name, grad in gradients.items() if grad is not None}


def assert_near(got, wanted, what):
    """Relative to each tensor's scale. One that should be zero holds the rounding of the others."""
    assert got.keys() == wanted.keys(), f"{what} {sorted(got.keys() ^ wanted.keys())[:3]} is amiss"
    scales = {key: tensor.abs().max().item() for key, tensor in wanted.items()}
    floor = TOLERANCE * max(scales.values())
    for key, tensor in wanted.items():
        error = (got[key] - tensor).abs().max().item() / (max(scales[key], floor) or 1)
        assert error <= TOLERANCE, f"{what} {key} is off by {error:.2g} of its scale"
