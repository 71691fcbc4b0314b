"""The nodes of a translated graph. Layers have PyTorch's classes, and so its roles and keys."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from frostline.caffe2._operators.layers import Normalisation
from frostline.caffe2._operators.registry import Function
from frostline.caffe2._operators.windows import Convolution


class Operation(nn.Module):
    """An operator without parameters, as a module that selectors can name."""

    def __init__(self, kind: str, function: Function) -> None:
        super().__init__()
        self.kind, self._function = kind, function

    def forward(self, *inputs: Any) -> Any:
        return self._function(*inputs)

    def extra_repr(self) -> str:
        return self.kind


class Blob(nn.Module):
    """A parameter or constant that is not part of a layer."""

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
        self, function: Convolution, weight: nn.Parameter, bias: nn.Parameter | None = None
    ) -> None:
        window, groups = function.window, function.groups
        padding = window.pads[0], window.pads[1]
        geometry = window.kernel, window.stride, padding, window.dilation
        super().__init__(groups, groups, *geometry, groups, device="meta")
        self.in_channels = window.enter(weight).shape[1] * groups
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


class SpatialBN(nn.BatchNorm2d):
    """One built with `is_test` uses its stored statistics in both modes."""

    def __init__(self, function: Normalisation, *tensors: Any) -> None:
        super().__init__(1, function.epsilon, function.momentum, device="meta")
        self.weight, self.bias, self.running_mean, self.running_var = tensors
        self.num_features, self.num_batches_tracked = self.weight.numel(), None
        self._function, self._stored = function, replace(function, training=False)

    def forward(self, x: Tensor) -> Tensor:
        function: Function = self._function if self.training else self._stored
        return function(x, self.weight, self.bias, self.running_mean, self.running_var)

    def _load_from_state_dict(self, *args: Any) -> None:
        """PyTorch's own would look for a count of batches, which Caffe2 does not keep."""
        nn.Module._load_from_state_dict(self, *args)


LAYERS: dict[str, tuple[type[nn.Module], tuple[str, ...]]] = {
    "Conv": (Conv, ("weight", "bias")),
    "FC": (FC, ("weight", "bias")),
    "SpatialBN": (SpatialBN, ("weight", "bias", "running_mean", "running_var")),
}
"""By operator: the module, and its attribute for each input after the first."""
