"""Check, clip and penalize gradients before they reach the optimizer."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from frostline._torch_compat import foreach_norm
from frostline.plan.update_rules import Clip
from frostline.tensors.transfers import to_host

_WIDE = (torch.float32, torch.float64)
WholeNorms = Callable[[Mapping[str, float]], dict[str, float]]
"""It takes the norms of this rank's parts of some tensors, and returns those of their wholes."""


def elements(tensor: Tensor) -> Tensor:
    """Return the elements of the tensor's gradient, to read or to change in place."""
    assert tensor.grad is not None
    if not tensor.grad.is_sparse:
        return tensor.grad
    tensor.grad = tensor.grad.coalesce()
    return tensor.grad.values()


def unread_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return each tensor's norm, in at least float32, and leave it on its device."""
    wide = [t if t.dtype in _WIDE else t.to(_widened(t.dtype)) for t in tensors.values()]
    return dict(zip(tensors, foreach_norm(wide) if wide else [], strict=True))


def unread_peaks(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the largest magnitude in each tensor that has elements, or NaN if it has one."""
    filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    peaks = foreach_norm(list(filled.values()), math.inf) if filled else []
    return dict(zip(filled, peaks, strict=True))


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def norms(tensors: Mapping[str, Tensor], whole: WholeNorms | None) -> dict[str, float]:
    found = dict(zip(tensors, to_host(list(unread_norms(tensors).values())), strict=True))
    return whole(found) if whole else found


def on_any_rank(flags: Mapping[str, bool], whole: WholeNorms | None) -> list[str]:
    """Return the names whose flag is set for any part of the tensor."""
    found = whole({name: float(flag) for name, flag in flags.items()}) if whole else flags
    return [name for name, flag in found.items() if flag]


def are_finite(tensors: Mapping[str, Tensor], whole: WholeNorms | None) -> bool:
    flags = to_host([~elements(tensor).isfinite().all() for tensor in tensors.values()])
    return not on_any_rank(dict(zip(tensors, flags, strict=True)), whole)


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
            wide = (g.to(_widened(g.dtype)) for g in gradients)
            total = torch.nn.utils.get_total_norm(list(wide))
        factor = (rule.norm / (total + 1e-6)).clamp(max=1)
        factor = factor.float() if whole and gradients[0].dtype != torch.float64 else factor
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))


def add_l1(tensor: Tensor, strength: float) -> None:
    assert tensor.grad is not None
    tensor.grad = tensor.grad.to_dense().add_(tensor.detach().sign(), alpha=strength)
