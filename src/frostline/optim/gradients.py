"""Check, clip and penalize gradients before they reach the optimizer."""

import math
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

import torch
from torch import Tensor

from frostline._torch_compat import foreach_div, foreach_mul, foreach_norm
from frostline.plan.update_rules import Clip
from frostline.tensors.transfers import places_by_device, send, to_host

_WIDE = (torch.float32, torch.float64)
_gradient_of, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")
WholeNorms = Callable[[Mapping[str, float]], dict[str, float]]
"""It takes the norms of this rank's parts of some tensors, and returns those of their wholes."""


def elements(tensor: Tensor) -> Tensor:
    """Return the elements of the tensor's gradient, to read or to change in place."""
    assert tensor.grad is not None
    if not tensor.grad.is_sparse:
        return tensor.grad
    tensor.grad = tensor.grad.coalesce()
    return tensor.grad.values()


def elements_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = list(map(_gradient_of, tensors.values()))
    if any(map(_is_sparse, found)):
        found = list(map(elements, tensors.values()))
    return dict(zip(tensors, found, strict=True))


def unread_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return each tensor's norm, in at least float32, and leave it on its device."""
    wide = _at_least_float32(tensors.values())
    return dict(zip(tensors, foreach_norm(wide) if wide else [], strict=True))


def unread_peaks(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the largest magnitude in each tensor that has elements, or NaN if it has one."""
    filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    peaks = foreach_norm(list(filled.values()), math.inf) if filled else []
    return dict(zip(filled, peaks, strict=True))


def unread_joint_peaks(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the largest magnitude in all these small tensors, with one value for each device."""
    flat = [tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors]
    joined = (torch.cat([flat[n] for n in places]) for places in places_by_device(flat))
    return [torch.linalg.vector_norm(tensor, math.inf) for tensor in joined]


def _at_least_float32(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [
        t if t.dtype in _WIDE else t.to(torch.promote_types(t.dtype, torch.float32))
        for t in tensors
    ]


def norms(tensors: Mapping[str, Tensor], whole: WholeNorms | None) -> dict[str, float]:
    found = dict(zip(tensors, to_host(list(unread_norms(tensors).values())), strict=True))
    return whole(found) if whole else found


def on_any_rank(flags: Mapping[str, bool], whole: WholeNorms | None) -> list[str]:
    """Return the names whose flag is set for any part of the tensor."""
    found = whole({name: float(flag) for name, flag in flags.items()}) if whole else flags
    return [name for name, flag in found.items() if flag]


def are_finite(tensors: Mapping[str, Tensor], whole: WholeNorms | None) -> bool:
    peaks = unread_peaks(elements_of(tensors))
    wrong = {
        n: not math.isfinite(p) for n, p in zip(peaks, to_host([*peaks.values()]), strict=True)
    }
    return not on_any_rank(dict.fromkeys(tensors, False) | wrong, whole)


def divide(tensors: Iterable[Tensor], divisor: float) -> None:
    if found := list(map(_gradient_of, tensors)):
        foreach_div(found, divisor)


def clip(rule: Clip, tensors: Mapping[str, Tensor], whole: WholeNorms | None) -> None:
    """Clip with the same arithmetic as `clip_grad_value_` and `clip_grad_norm_` of PyTorch."""
    gradients = [elements(tensor) for tensor in tensors.values()]
    for gradient in gradients if rule.value is not None else ():
        gradient.clamp_(-rule.value, rule.value)  # type: ignore[operator]
    if rule.norm is not None and gradients:
        if whole:
            each = norms(dict(zip(tensors, gradients, strict=True)), whole)
            total = torch.tensor(math.hypot(*each.values()), dtype=torch.float64)
        else:
            total = torch.nn.utils.get_total_norm(_at_least_float32(gradients))
        factor = (rule.norm / (total + 1e-6)).clamp(max=1)
        factor = factor.float() if whole and gradients[0].dtype != torch.float64 else factor
        for places in places_by_device(gradients):
            own = [gradients[place] for place in places]
            foreach_mul(own, send(factor, own[0].device))


def add_l1(tensor: Tensor, strength: float) -> None:
    assert tensor.grad is not None
    tensor.grad = tensor.grad.to_dense().add_(tensor.detach().sign(), alpha=strength)
