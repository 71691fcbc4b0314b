"""Update tensors through the functional forms of PyTorch's SGD and Adam.

These are what `Optimizer.step` calls, so the bits are the same. On a small model the work around
that call, such as looking up each tensor's state, takes as long as the arithmetic.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

States = Sequence[dict[str, Any]]
_gradient_of, _kind_of = attrgetter("grad"), attrgetter("layout", "dtype")
_DENSE_FLOATS = {(torch.strided, torch.float32)}
_SGD_OPTIONS = ("momentum", "dampening", "nesterov", "maximize", "foreach")
_ADAM_OPTIONS = ("eps", "amsgrad", "maximize", "foreach", "capturable", "decoupled_weight_decay")


class FunctionalStep:
    """Does the step of a `torch.optim.SGD`, `Adam` or `AdamW` that has `foreach=True`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        settings: Mapping[str, Any] = optimizer.defaults
        self._is_sgd = isinstance(optimizer, torch.optim.SGD)
        self._options = {k: settings[k] for k in (_SGD_OPTIONS if self._is_sgd else _ADAM_OPTIONS)}
        if self._is_sgd:
            self._keys = ["momentum_buffer"] if settings["momentum"] else []
        else:
            self._options["beta1"], self._options["beta2"] = settings["betas"]
            self._keys = ["step", "exp_avg", "exp_avg_sq"]
            self._keys += ["max_exp_avg_sq"] if settings["amsgrad"] else []

    def operands(self, tensors: list[Tensor], states: States) -> list[list[Tensor]] | None:
        """Return the lists to give to `run`. Return None if the optimizer itself must do the step,
        since it has state to create, or a gradient is not dense float32."""
        gradients = list(map(_gradient_of, tensors))
        if set(map(_kind_of, gradients)) != _DENSE_FLOATS:
            return None
        try:
            return [tensors, gradients, *(list(map(itemgetter(k), states)) for k in self._keys)]
        except KeyError:
            return None

    def run(self, operands: list[list[Any]], rate: float, decay: float) -> None:
        tensors, gradients, *state = operands
        options: dict[str, Any] = self._options | {"lr": rate, "weight_decay": decay}
        if self._is_sgd:
            sgd(tensors, gradients, state[0] if state else [], **options)
        else:
            steps, means, squares, *peaks = state
            adam(tensors, gradients, means, squares, peaks[0] if peaks else [], steps, **options)
