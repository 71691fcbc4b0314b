"""Run trainable layers channels-last, unseen by the model's code.

oneDNN reorders row-major images for each call, and matrix products and tiles want channels last. So
a convolution returns that layout, and functions that do not mind pass it on. Before any other
use, and at the end of the pass, the tensor is given the row-major memory that it would have had.
No view of it exists by then, since making one is such a use.
"""

import sys
import weakref
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline._torch_compat import disable_torch_function, is_view, use_count, without_interception
from frostline.fast import trainable
from frostline.fast.autocast import PassAutocast, autocast_type, product_type
from frostline.fast.channels_last_tensor import mark, unmark
from frostline.fast.kernels import norms
from frostline.fast.kernels.checks import has_channels_last, has_onednn, has_onednn_in
from frostline.fast.precision.converted_layers import ConvertedLayers
from frostline.fast.precision.layer_calls import LAYERS
from frostline.fast.trainable import WinogradWeights
from frostline.nn import samples
from frostline.tensors.parts import tensors_in

_LEAST_VALUES = 2**17

_MEANS = frozenset((torch.mean, Tensor.mean, F.adaptive_avg_pool2d))
_ANY_LAYOUT = frozenset(
    (
        *(F.conv2d, F.batch_norm, F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
        *(F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.silu, F.gelu, F.mish, F.hardswish),
        *(torch.relu, torch.relu_, Tensor.relu, Tensor.relu_, torch.sigmoid, Tensor.sigmoid),
        *(torch.add, Tensor.add, Tensor.add_, torch.mul, Tensor.mul, Tensor.mul_, Tensor.div),
        *(Tensor.clone, samples.take, samples.add_to),
    )
)


class Layouts:
    """Tracks the tensors that frostline has converted to channels-last in one forward pass.

    A scripted module's uses cannot be seen, so a model that has one must not convert any. `lock`
    is held during each torch call of the pass.
    """

    def __init__(
        self,
        weights: WinogradWeights,
        may_convert: bool,
        lock: AbstractContextManager[Any],
        autocast: PassAutocast,
        frozen: ConvertedLayers | None,
    ) -> None:
        self._autocast, self.frozen = autocast, frozen
        self._weights, self._may_convert, self._lock = weights, may_convert, lock
        self._converted: dict[int, weakref.ref[Tensor]] = {}

    @property
    def is_idle(self) -> bool:
        """Return whether no tensor is converted now."""
        return not self._converted

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a torch call, channels-last if it may, and otherwise on restored operands."""
        is_conv = func is F.conv2d
        is_norm = func is F.batch_norm
        if is_norm and not self._is_converted(args[0]) and _needs_accurate_norm(args[0], kwargs):
            return norms.batch_norm(*args, **kwargs)
        if self.frozen and not is_conv and func in LAYERS:
            self.restore_arguments(args, kwargs)
            if (result := self.frozen.run(func, args, kwargs)) is not None:
                return result
        if not self._converted and not is_conv:
            return func(*args, **kwargs)
        keepdim = _map_mean_keepdim(func, args, kwargs) if func in _MEANS else None
        is_map_mean = keepdim is not None and args
        if is_map_mean and self._is_converted(args[0]) and self._is_plain():
            mean = args[0].permute(0, 2, 3, 1).mean((1, 2))  # Its gradient is channels-last.
            return mean[:, :, None, None].clone() if keepdim else mean
        stays_last = func in _ANY_LAYOUT and "out" not in kwargs and "memory_format" not in kwargs
        converted = []
        for tensor in tensors_in((*args, *kwargs.values())):
            if self._is_converted(tensor):
                converted.append(tensor)
            elif stays_last:
                # One that we did not convert would get a channels-last gradient.
                is_image = tensor.ndim == 4 and tensor.requires_grad
                stays_last = _is_row_major(tensor) and (is_conv or not is_image)
        starts = not converted and is_conv and self._may_convert and _is_worth_starting(args)
        continues = bool(converted) and (not is_conv or (len(args) > 1 and converted[0] is args[0]))
        stays_last = stays_last and (starts or continues) and self._is_plain()
        if not stays_last:
            for tensor in converted:
                self._restore(tensor)
        elif starts:
            x = trainable.with_row_major_grad(args[0]).contiguous(memory_format=torch.channels_last)
            args = x, *args[1:]
        if is_conv:
            result = self.frozen.run(func, args, kwargs) if self.frozen else None
            if result is None:
                result = trainable.convolve(args, kwargs, self._weights, is_converted=stays_last)
        elif stays_last and is_norm:
            result = norms.batch_norm(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if stays_last and isinstance(result, Tensor) and not (args and result is args[0]):
            if is_view(result):
                return result.contiguous()
            self._converted[id(result)] = weakref.ref(result)
            mark(result, self._restore)
        return result

    def restore_arguments(self, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in tensors_in((*args, *kwargs.values())):
            if self._is_converted(tensor):
                self._restore(tensor)

    def restore_all(self) -> None:
        for reference in list(self._converted.values()):
            if (tensor := reference()) is not None:
                self._restore(tensor)
        self._converted.clear()

    def finish(self) -> None:
        """Restore all that Python code still holds. What autograd alone holds may stay as it is."""
        with self._lock, disable_torch_function():
            for reference in list(self._converted.values()):
                is_held = _reference_count(reference) > _own_references()
                if (tensor := reference()) is not None:
                    self._restore(tensor) if is_held else unmark(tensor)
            self._converted.clear()

    def _is_plain(self) -> bool:
        return trainable.is_plain_autograd(self._autocast)

    def _is_converted(self, tensor: Tensor) -> bool:
        known = self._converted.get(id(tensor))
        return known is not None and known() is tensor

    def _restore(self, tensor: Tensor) -> None:
        with self._lock, without_interception():
            if not self._converted.pop(id(tensor), None):
                return
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
            unmark(tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(_row_major)
                tensor.grad_fn.register_prehook(_channels_last)
                tensor.grad_fn.register_hook(partial(_channels_last_of_shape, tensor.shape))


def is_large_batch(x: Tensor) -> bool:
    """Return whether a forward pass on this input gains here, in speed or in accuracy."""
    return _is_worth_converting(x) or norms.is_long_sum(x)


def _needs_accurate_norm(x: Tensor, given: dict[str, Any]) -> bool:
    """Return whether batch norm would be inaccurate on images that the model made channels-last."""
    if not torch.is_grad_enabled():
        return given["training"] and norms.is_long_sum(x) and trainable.is_untransformed()
    learns = any(t is not None and t.requires_grad for t in (given["weight"], given["bias"]))
    return (given["training"] or learns) and norms.is_long_sum(x) and trainable.is_plain_autograd()


def _is_worth_converting(x: Tensor) -> bool:
    is_fast = (
        has_onednn(x)
        if autocast_type(x.device) is None
        else has_onednn_in(product_type(x.dtype, x.device), x.device)
    )
    return is_fast and x.ndim == 4 and x.numel() >= _LEAST_VALUES


def _is_worth_starting(args: tuple[Any, ...]) -> bool:
    if len(args) < 2 or not all(
        type(t) in (Tensor, nn.Parameter) and t.ndim == 4 for t in args[:2]
    ):
        return False
    x, weight = args[:2]
    trains = x.requires_grad or weight.requires_grad
    return trains and _is_worth_converting(x)


def _is_row_major(tensor: Tensor) -> bool:
    """Return whether the tensor is plain and row-major. Such operands give a row-major result."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (
        is_dense and tensor.is_contiguous() and not (tensor.ndim == 4 and has_channels_last(tensor))
    )


def _row_major(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def _channels_last(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Convert gradients. A row-major one would run down the shortcuts and slow each layer."""
    return tuple(
        g.contiguous(memory_format=torch.channels_last) if g is not None and g.ndim == 4 else g
        for g in gradients
    )


def _channels_last_of_shape(
    shape: torch.Size, gradients: tuple[Tensor | None, ...], received: object
) -> tuple[Tensor | None, ...]:
    """Convert the gradients of this shape. An activation that saved its result gives them the
    layout that the result has been restored to."""
    return tuple(
        _channels_last((g,))[0] if g is not None and g.shape == shape else g for g in gradients
    )


def _map_mean_keepdim(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Return whether a mean over rows and columns keeps those axes, or None for other calls."""
    given = [*args[1:], *kwargs.values()]
    if func is F.adaptive_avg_pool2d:
        return True if given in ([1], [(1, 1)], [[1, 1]]) else None
    is_plain = list(kwargs) in ([], ["keepdim"], ["dim"], ["dim", "keepdim"])
    dims = given[0] if is_plain and given else None
    if isinstance(dims, tuple | list) and [dim % 4 for dim in dims] == [2, 3]:
        return bool(given[1:] and given[1])
    return None


def _reference_count(reference: weakref.ref[Tensor]) -> int:
    """Count Python's references, but for the one that PyTorch keeps while autograd has it."""
    tensor: Any = reference()
    return 0 if tensor is None else sys.getrefcount(tensor) - (use_count(tensor) > 1)


@cache
def _own_references() -> int:
    """Return how many references `_reference_count` makes itself. That is measured on a tensor
    with one other reference, so that it is never too high."""
    with torch.inference_mode(False), torch.enable_grad():
        held = torch.ones(1, requires_grad=True) + 1
        alone, saving = _reference_count(weakref.ref(held)), held.square()
        return min(alone, _reference_count(weakref.ref(held))) - 1 if saving.grad_fn else 0
