"""Run a frozen layer at once, on converted weights, where no trace has recorded the call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline._torch_compat import inside_autograd_function, is_transformed, saved_tensor_hooks
from frostline.fast.autocast import PassAutocast, product_type
from frostline.fast.channels_last_tensor import ChannelsLastTensor
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.kernels.checks import has_channels_last
from frostline.fast.kernels.int8_convolution import Int8Convolution
from frostline.fast.precision.layer_calls import (
    LINEAR,
    are_of_one_kind,
    convolution_call,
    linear_call,
)

_ORDINARY = Tensor, nn.Parameter, ChannelsLastTensor


class ConvertedLayers:
    """Serves one forward pass. `is_intact` says that the pass has not written to a tensor."""

    def __init__(
        self, weights: FrozenWeights, autocast: PassAutocast, is_intact: Callable[[Tensor], bool]
    ) -> None:
        self._weights, self._autocast, self._is_intact = weights, autocast, is_intact
        self._hooks = saved_tensor_hooks()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return the result of one of the `LAYERS`, or None if it must run as it is written."""
        if len(args) < 2 or not self._may_convert([*args, *kwargs.values()]):
            return None
        return (self._linear if func in LINEAR else self._convolution)(func, args, kwargs)

    def _may_convert(self, values: list[Any]) -> bool:
        """Activation checkpointing would run the layer again as written, and expect the same."""
        tensors = [value for value in values if isinstance(value, Tensor)]
        is_plain = all(
            type(t) in _ORDINARY and t.layout == torch.strided and not t.is_nested and t.numel()
            for t in tensors
        )
        if not is_plain or not self._autocast.holds_on(tensors[0].device):
            return False
        is_watched = saved_tensor_hooks() != self._hooks or inside_autograd_function()
        frozen = (tensor for tensor in tensors if id(tensor) in self._weights.tensors)
        return not (is_watched or is_transformed()) and all(map(self._is_intact, frozen))

    def _linear(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if (call := linear_call(func, args, kwargs)) is None:
            return None
        x, weight, bias, is_transposed = call
        if not self._weights.converts(weight, is_transposed):
            return None
        own_bias = bias if id(bias) in self._weights.tensors else None
        layer = self._weights.pack([(weight, own_bias)], [is_transposed])
        y = layer(x) if x.ndim > 1 else layer(x[None])[0]
        return y if bias is None or bias is own_bias else y + bias.to(y.dtype)

    def _convolution(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        x, weight, *rest = args
        if not (self._weights.converts(weight) and are_of_one_kind(x, weight)):
            return None
        result_type = product_type(x.dtype, x.device)
        calibration = self._weights.calibration_of(weight)
        if calibration and calibration.precision == "int8":
            y = self._in_int8(args, kwargs) if func is F.conv2d else None
            return None if y is None else y.to(result_type)
        dtype = torch.bfloat16 if calibration else result_type

        def convert(value: Any) -> Any:
            return self._weights.converted(value, dtype) if isinstance(value, Tensor) else value

        named = {key: convert(value) for key, value in kwargs.items()}
        with torch.autocast(x.device.type, enabled=False):
            return func(x.to(dtype), *map(convert, (weight, *rest)), **named).to(result_type)

    def _in_int8(self, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if (call := convolution_call(args, kwargs)) is None:
            return None
        x, conv = call
        bias = None if id(conv.bias) in self._weights.tensors else conv.bias
        layer = self._weights.fold(conv if bias is None else replace(conv, bias=None), None)
        assert isinstance(layer, Int8Convolution)
        y = layer.with_gradient(x)
        y = y if bias is None else y + bias[:, None, None]
        return y if has_channels_last(x) or has_channels_last(conv.weight) else y.contiguous()
