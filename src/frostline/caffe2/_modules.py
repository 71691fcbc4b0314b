"""The nodes of a net's graph. Layers subclass PyTorch's, so they have its roles and keys."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from frostline._torch_compat import PlainStateLoading
from frostline.caffe2._operators.layers import BatchNormFunction
from frostline.caffe2._operators.registry import Function
from frostline.caffe2._operators.windows import ConvFunction


class Operation(nn.Module):
    """Wraps an operator without parameters in a module, so that selectors can name it."""

    def __init__(self, kind: str, function: Function) -> None:
        super().__init__()
        self.kind, self._function = kind, function

    def forward(self, *inputs: Any) -> Any:
        return self._function(*inputs)

    def extra_repr(self) -> str:
        return self.kind


class Blob(nn.Module):
    """Holds a parameter or a constant that is not part of a layer."""

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        if isinstance(value, nn.Parameter):
            self.value = value
        else:
            self.register_buffer("value", value)

    def forward(self) -> Tensor:
        return self.value


class Conv(nn.Conv2d):
    def __init__(
        self, function: ConvFunction, weight: nn.Parameter, bias: nn.Parameter | None = None
    ) -> None:
        window, groups = function.window, function.groups
        padding = window.pads[0], window.pads[1]
        geometry = window.kernel, window.stride, padding, window.dilation
        super().__init__(groups, groups, *geometry, groups, device="meta")
        self.in_channels = window.to_channels_first(weight).shape[1] * groups
        self.out_channels = len(weight)
        self._function, self.weight, self.bias = function, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x, self.weight, self.bias)


class FC(nn.Linear):
    def __init__(self, function: Function, weight: nn.Parameter, bias: nn.Parameter) -> None:
        super().__init__(1, 1, device="meta")
        self.in_features, self.out_features = weight[0].numel(), len(weight)
        self._function, self.weight, self.bias = function, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x, self.weight, self.bias)


class SpatialBN(PlainStateLoading, nn.BatchNorm2d):
    """Batch norm. If it was built with `is_test`, it uses its stored statistics in both modes."""

    def __init__(self, function: BatchNormFunction, *tensors: Any) -> None:
        super().__init__(1, function.epsilon, function.momentum, device="meta")
        self.weight, self.bias, self.running_mean, self.running_var = tensors
        self.num_features, self.num_batches_tracked = self.weight.numel(), None
        self._function, self._stored = function, replace(function, training=False)

    def forward(self, x: Tensor) -> Tensor:
        function: Function = self._function if self.training else self._stored
        return function(x, self.weight, self.bias, self.running_mean, self.running_var)


LAYERS: dict[str, tuple[type[nn.Module], tuple[str, ...]]] = {
    "Conv": (Conv, ("weight", "bias")),
    "FC": (FC, ("weight", "bias")),
    "SpatialBN": (SpatialBN, ("weight", "bias", "running_mean", "running_var")),
}
"""Maps an operator to its module, and to the module's attribute for each input but the first."""
