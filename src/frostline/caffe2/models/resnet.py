"""ResNet-50 (He et al., 2016), with Caffe2's blob names."""

from dataclasses import dataclass
from typing import Any

from frostline.caffe2 import brew
from frostline.caffe2.model_helper import ModelHelper

_WIDTHS = [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3


@dataclass(frozen=True)
class _Layers:
    model: ModelHelper
    is_test: bool
    no_bias: bool

    def normalised(self, x: str, names: tuple[str, str], *sizes: int, **geometry: int) -> str:
        """Add a convolution and its batch norm. `sizes` are channels in and out, and the kernel."""
        fill: Any = ("MSRAFill", {})
        x = brew.conv(
            self.model, x, names[0], *sizes, weight_init=fill, no_bias=self.no_bias, **geometry
        )
        return brew.spatial_bn(
            self.model, x, names[1], sizes[1], epsilon=1e-5, momentum=0.9, is_test=self.is_test
        )

    def relu(self, x: str) -> str:
        return brew.relu(self.model, x, x)

    def bottleneck(self, x: str, index: int, channels: int, width: int) -> str:
        changes = channels != 4 * width
        stride = 2 if changes and index else 1
        names = [(f"comp_{index}_conv_{n}", f"comp_{index}_spatbn_{n}") for n in (1, 2, 3)]
        y = self.relu(self.normalised(x, names[0], channels, width, 1, stride=1, pad=0))
        y = self.relu(self.normalised(y, names[1], width, width, 3, stride=stride, pad=1))
        y = self.normalised(y, names[2], width, 4 * width, 1, stride=1, pad=0)
        if changes:
            name = f"shortcut_projection_{index}"
            x = self.normalised(x, (name, f"{name}_spatbn"), channels, 4 * width, 1, stride=stride)
        return self.relu(brew.sum(self.model, [x, y], f"comp_{index}_sum_3"))


def create_resnet50(
    model: ModelHelper,
    data: str,
    num_input_channels: int,
    num_labels: int,
    label: str | None = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 0,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
) -> Any:
    """Add ResNet-50. Return the logits if `no_loss`, `(softmax, loss)` if there is a `label`, and
    otherwise the softmax."""
    layers, stem = _Layers(model, is_test, bool(no_bias)), ("conv1", "conv1_spatbn_relu")
    sizes = num_input_channels, 64, conv1_kernel
    x = layers.relu(layers.normalised(data, stem, *sizes, stride=conv1_stride, pad=3))
    x, channels = brew.max_pool(model, x, "pool1", kernel=3, stride=2, pad=1), 64
    for index, width in enumerate(_WIDTHS):
        x, channels = layers.bottleneck(x, index, channels, width), 4 * width
    x = brew.average_pool(
        model, x, "final_avg", kernel=final_avg_kernel, stride=1, global_pooling=True
    )
    logits = brew.fc(model, x, f"last_out_L{num_labels}", channels, num_labels)
    if no_loss:
        return logits
    if label is not None:
        return model.SoftmaxWithLoss([logits, label], ["softmax", "loss"])
    return brew.softmax(model, logits, "softmax")
