"""Run trainable layers channels-last, unseen by the model's code.

oneDNN reorders row-major images for each call, and matrix products and tiles want channels last. So
a convolution returns that layout, and functions that do not mind pass it on. Before any other
use, and at the end of the pass, the tensor is given the row-major memory that it would have had.
No view of it exists by then, since making one is such a use.
"""

import sys
import weakref
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline.fast import norms, trainable
from frostline.fast.kernels import CHANNELS_LAST, has_channels_last, has_onednn
from frostline.fast.transforms import Transforms
from frostline.nn import samples
from frostline.nn.operands import tensors_in

_LEAST_BYTES = 2**19

_MEANS = frozenset((torch.mean, Tensor.mean, F.adaptive_avg_pool2d))
_INDIFFERENT = frozenset(
    (
        *(F.conv2d, F.batch_norm, F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
        *(F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.silu, F.gelu, F.mish, F.hardswish),
        *(torch.relu, torch.relu_, Tensor.relu, Tensor.relu_, torch.sigmoid, Tensor.sigmoid),
        *(torch.add, Tensor.add, Tensor.add_, torch.mul, Tensor.mul, Tensor.mul_, Tensor.div),
        *(Tensor.clone, samples.take, samples.add_to),
    )
)


class Layouts:
    """The tensors of one forward pass that are channels-last by our choice."""

    def __init__(self, transforms: Transforms, may_turn: bool) -> None:
        """TorchScript's uses cannot be seen, so a model that has some may not turn any."""
        self._transforms, self._may_turn = transforms, may_turn
        self._turned: dict[int, weakref.ref[Tensor]] = {}

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_conv = func is F.conv2d
        if func is F.batch_norm and not self._is_turned(args[0]) and _is_at_risk(args[0], kwargs):
            return norms.batch_norm(*args, **kwargs)
        if not self._turned and not is_conv:
            return func(*args, **kwargs)
        keeps = _is_mean_over_map(func, args, kwargs) if func in _MEANS else None
        if keeps is not None and args and self._is_turned(args[0]) and trainable.is_unobserved():
            mean = args[0].permute(0, 2, 3, 1).mean((1, 2))  # Its gradient is channels-last.
            return mean[:, :, None, None].clone() if keeps else mean
        passes_on = func in _INDIFFERENT and "out" not in kwargs and "memory_format" not in kwargs
        turned = []
        for tensor in tensors_in((*args, *kwargs.values())):
            if self._is_turned(tensor):
                turned.append(tensor)
            elif passes_on:
                # One that we did not turn would get a channels-last gradient.
                is_image = tensor.ndim == 4 and tensor.requires_grad
                passes_on = _is_row_major(tensor) and (is_conv or not is_image)
        starts = not turned and is_conv and self._may_turn and _gains(args)
        goes_on = bool(turned) and (not is_conv or (len(args) > 1 and turned[0] is args[0]))
        passes_on = passes_on and (starts or goes_on) and trainable.is_unobserved()
        if not passes_on:
            for tensor in turned:
                self._turn_back(tensor)
        elif is_conv:
            x = (
                trainable.shielded(args[0]).contiguous(memory_format=CHANNELS_LAST)
                if starts
                else args[0]
            )
            args = x, *args[1:]
        if is_conv:
            result = trainable.convolve(args, kwargs, self._transforms, is_turned=passes_on)
        elif passes_on and func is F.batch_norm:
            result = norms.batch_norm(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if passes_on and isinstance(result, Tensor) and not (args and result is args[0]):
            if result._is_view():
                return result.contiguous()
            self._turned[id(result)] = weakref.ref(result)
        return result

    def hand_over(self, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in tensors_in((*args, *kwargs.values())):
            if self._is_turned(tensor):
                self._turn_back(tensor)

    def finish(self) -> None:
        """Turn back all that Python code still holds. What autograd alone holds may stay."""
        for reference in list(self._turned.values()):
            if _holders(reference) > _no_holders() and (tensor := reference()) is not None:
                self._turn_back(tensor)
        self._turned.clear()

    def _is_turned(self, tensor: Tensor) -> bool:
        known = self._turned.get(id(tensor))
        return known is not None and known() is tensor

    def _turn_back(self, tensor: Tensor) -> None:
        if self._turned.pop(id(tensor), None):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
            if tensor.grad_fn is not None:
                tensor.register_hook(_row_major)
                tensor.grad_fn.register_prehook(_channels_last)
                tensor.grad_fn.register_hook(partial(_passed_on, tensor.shape))


def is_large_batch(x: Tensor) -> bool:
    """Whether a pass on it has something to gain here, in speed or in accuracy."""
    return _is_worth_turning(x) or norms.is_long_sum(x)


def _is_at_risk(x: Tensor, given: dict[str, Any]) -> bool:
    """Whether batch norm would add up images that are channels-last by themselves."""
    if not torch.is_grad_enabled():
        return given["training"] and norms.is_long_sum(x) and trainable.is_untransformed()
    learns = any(t is not None and t.requires_grad for t in (given["weight"], given["bias"]))
    return (given["training"] or learns) and norms.is_long_sum(x) and trainable.is_unobserved()


def _is_worth_turning(x: Tensor) -> bool:
    return has_onednn(x) and x.ndim == 4 and x.numel() * x.element_size() >= _LEAST_BYTES


def _gains(args: tuple[Any, ...]) -> bool:
    if len(args) < 2 or not all(
        type(t) in (Tensor, nn.Parameter) and t.ndim == 4 for t in args[:2]
    ):
        return False
    x, weight = args[:2]
    trains = x.requires_grad or weight.requires_grad
    return trains and _is_worth_turning(x)


def _is_row_major(tensor: Tensor) -> bool:
    """With such operands only, PyTorch's result would be row-major too."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (
        is_dense and tensor.is_contiguous() and not (tensor.ndim == 4 and has_channels_last(tensor))
    )


def _row_major(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def _channels_last(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Else a row-major gradient would run down the shortcuts, and slow each layer on its way."""
    return tuple(
        g.contiguous(memory_format=CHANNELS_LAST) if g is not None and g.ndim == 4 else g
        for g in gradients
    )


def _passed_on(
    shape: torch.Size, gradients: tuple[Tensor | None, ...], received: object
) -> tuple[Tensor | None, ...]:
    """An activation that saved its result gives the layout that this has now."""
    return tuple(
        _channels_last((g,))[0] if g is not None and g.shape == shape else g for g in gradients
    )


def _is_mean_over_map(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """None if it is not; else whether it keeps the two dimensions."""
    given = [*args[1:], *kwargs.values()]
    if func is F.adaptive_avg_pool2d and given in ([1], [(1, 1)], [[1, 1]]):
        return True
    is_mean = func in (torch.mean, Tensor.mean) and list(kwargs) in (
        [],
        ["keepdim"],
        ["dim"],
        ["dim", "keepdim"],
    )
    if (
        is_mean
        and given
        and isinstance(given[0], tuple | list)
        and [d % 4 for d in given[0]] == [2, 3]
    ):
        return bool(given[1:] and given[1])
    return None


def _holders(reference: weakref.ref[Tensor]) -> int:
    """Python's references, but for the one that PyTorch keeps while autograd has the tensor."""
    tensor: Any = reference()
    return 0 if tensor is None else sys.getrefcount(tensor) - (tensor._use_count() > 1)


@cache
def _no_holders() -> int:
    """What `_holders` counts itself. Taken from a tensor with one, so that it is never too high."""
    with torch.inference_mode(False), torch.enable_grad():
        held = torch.ones(1, requires_grad=True) + 1
        alone, saving = _holders(weakref.ref(held)), held.square()
        return min(alone, _holders(weakref.ref(held))) - 1 if saving.grad_fn else 0
