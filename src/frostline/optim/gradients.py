"""What is done to gradients between their mean and the optimizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frostline.plan.updating import Clip


def elements(tensor: Tensor) -> Tensor:
    """Those of its gradient, to read or to change in place."""
    assert tensor.grad is not None
    if not tensor.grad.is_sparse:
        return tensor.grad
    tensor.grad = tensor.grad.coalesce()
    return tensor.grad.values()


def are_finite(tensors: Sequence[Tensor]) -> bool:
    verdicts = [elements(tensor).isfinite().all() for tensor in tensors]
    return not verdicts or bool(torch.stack([v.to(verdicts[0].device) for v in verdicts]).all())


def clip(rule: Clip, tensors: Sequence[Tensor]) -> None:
    """With the numbers of `torch.nn.utils.clip_grad_value_` and `clip_grad_norm_`."""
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
