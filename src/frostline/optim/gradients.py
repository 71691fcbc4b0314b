"""Check, clip and penalize gradients before they reach the optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frostline.plan.update_rules import Clip


def elements(tensor: Tensor) -> Tensor:
    """Return the elements of the tensor's gradient, to read or to change in place."""
    assert tensor.grad is not None
    if not tensor.grad.is_sparse:
        return tensor.grad
    tensor.grad = tensor.grad.coalesce()
    return tensor.grad.values()


def to_host(scalars: Sequence[Tensor]) -> list[Any]:
    """Return the values of scalars that may be on several devices, in one transfer."""
    return torch.stack([s.to(scalars[0].device) for s in scalars]).tolist() if scalars else []


def are_finite(tensors: Sequence[Tensor]) -> bool:
    return all(to_host([elements(tensor).isfinite().all() for tensor in tensors]))


def clip(rule: Clip, tensors: Sequence[Tensor]) -> None:
    """Clip with the same arithmetic as `clip_grad_value_` and `clip_grad_norm_` of PyTorch."""
    gradients = [elements(tensor) for tensor in tensors]
    for gradient in gradients if rule.value is not None else ():
        gradient.clamp_(-rule.value, rule.value)  # type: ignore[operator]
    if rule.norm is not None and gradients:
        wide = (g.to(torch.promote_types(g.dtype, torch.float32)) for g in gradients)
        factor = (rule.norm / (torch.nn.utils.get_total_norm(list(wide)) + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))


def add_l1(tensor: Tensor, strength: float) -> None:
    assert tensor.grad is not None
    tensor.grad = tensor.grad.to_dense().add_(tensor.detach().sign(), alpha=strength)
