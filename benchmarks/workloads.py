"""The models, data and losses that every contender gets."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frostline as fl
from frostline.tasks import heads


@dataclass
class Workload:
    model: nn.Module
    frozen: list[str]
    batches: list[tuple[Tensor, Any]]
    """Those of one update."""
    loss: Callable[[Callable[..., Tensor], Tensor, Any], Tensor]
    """Given what to call for a forward pass, the images and the targets."""


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample: nn.Module = nn.Identity()
        if inputs != 4 * width:
            projection = nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        y += self.downsample(x)
        return self.relu(y)


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        self.layer1 = self._stage(64, 64, 3, stride=1)
        self.layer2 = self._stage(256, 128, 4, stride=2)
        self.layer3 = self._stage(512, 256, 6, stride=2)
        self.layer4 = self._stage(1024, 512, 3, stride=2)
        self.fc = nn.Linear(2048, 10)

    @staticmethod
    def _stage(inputs: int, width: int, blocks: int, stride: int) -> nn.Sequential:
        rest = (Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
        return nn.Sequential(Bottleneck(inputs, width, stride), *rest)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def _settle(model: nn.Module, images: Tensor) -> nn.Module:
    """Give batch norm the statistics of real activations, as pretraining would have."""
    torch.optim.swa_utils.update_bn([images], model)
    return model


def resnet50() -> Workload:
    """224 x 224, batch 32; `layer4` and the head train."""
    images, classes = torch.randn(32, 3, 224, 224), torch.randint(10, (32,))
    return Workload(
        _settle(ResNet50(), images[:2]),
        ["conv1", "bn1", "layer1", "layer2", "layer3"],
        [(images, classes)],
        lambda forward, x, y: F.cross_entropy(forward(x), y),
    )


def _yolov2_cfg() -> str:
    def conv(filters: int, size: int) -> str:
        return f"[conv] filters={filters} size={size} pad=1 batch_normalize=1 activation=leaky"

    sections = ["[net] width=448 height=448 channels=3"]
    for filters, depth in ((32, 1), (64, 1), (128, 3), (256, 3), (512, 5), (1024, 5)):
        sections += [conv(filters // 2, 1) if n % 2 else conv(filters, 3) for n in range(depth)]
        sections += ["[maxpool] size=2 stride=2"] if filters < 1024 else []
    sections += [conv(1024, 3), conv(1024, 3), "[route] layers=-9", conv(64, 1)]
    sections += ["[reorg] stride=2", "[route] layers=-1,-4", conv(1024, 3)]
    sections += ["[conv] filters=35 size=1 activation=linear"]
    sections += ["[region] classes=2 num=5 anchors=1,1,2,2,3,5,8,4,10,9 softmax=1 bias_match=1"]
    return "\n".join(sections).replace(" ", "\n")


def yolov2() -> Workload:
    """448 x 448, layers 0..22 frozen, 4 batches of 4 an update, with the [region] loss."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "yolov2.cfg"
        path.write_text(_yolov2_cfg())
        model = fl.load(path)

    def batch() -> tuple[Tensor, heads.Truth]:
        index = torch.arange(12)
        labels = torch.column_stack([index % 4, index % 2, torch.rand(12, 4) * 0.5 + 0.2])
        return torch.rand(4, 3, 448, 448), heads.Truth(labels, (448, 448), seen=10**6)

    def loss(forward: Callable[..., Tensor], images: Tensor, truth: heads.Truth) -> Tensor:
        return heads.loss(model.heads, [forward(images, outputs=model.head_inputs)], truth)

    batches = [batch() for _ in range(4)]
    return Workload(_settle(model, batches[0][0][:1]), [str(n) for n in range(23)], batches, loss)


WORKLOADS = {"yolov2": yolov2, "resnet50": resnet50}
