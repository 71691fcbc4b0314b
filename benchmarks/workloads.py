"""Define the models, data and losses that every contender gets."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frostline as fl
from benchmarks.models import ResNet50, resnet18, resnet110
from frostline.tasks import heads


@dataclass
class Workload:
    model: nn.Module
    frozen: list[str]
    batches: list[tuple[Tensor, Any]]
    """These batches make one update."""
    loss: Callable[[Callable[..., Tensor], Tensor, Any], Tensor]
    """It takes the function that runs a forward pass, the images and the targets."""
    depth: fl.StochasticDepth | None = None


def _calibrate(model: nn.Module, images: Tensor) -> nn.Module:
    """Give batch norm the statistics of real activations, as pretraining would have."""
    torch.optim.swa_utils.update_bn([images], model)
    return model


def resnet50(*more: str) -> Workload:
    """Train `layer4` and the head at 224 x 224 with batch 32. `more` names more to freeze."""
    images, classes = torch.randn(32, 3, 224, 224), torch.randint(10, (32,))
    return Workload(
        _calibrate(ResNet50(), images[:2]),
        ["conv1", "bn1", "layer1", "layer2", "layer3", *more],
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
    """Train YOLOv2 at 448 x 448 with layers 0..22 frozen, on 4 batches of 4 for each update."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "yolov2.cfg"
        path.write_text(_yolov2_cfg())
        model = fl.load(path)

    def batch() -> tuple[Tensor, heads.DetectionTargets]:
        index = torch.arange(12)
        labels = torch.column_stack([index % 4, index % 2, torch.rand(12, 4) * 0.5 + 0.2])
        return torch.rand(4, 3, 448, 448), heads.DetectionTargets(labels, (448, 448), seen=10**6)

    def loss(
        forward: Callable[..., Tensor], images: Tensor, truth: heads.DetectionTargets
    ) -> Tensor:
        return heads.loss(model.heads, [forward(images, outputs=model.head_inputs)], truth)

    batches = [batch() for _ in range(4)]
    return Workload(
        _calibrate(model, batches[0][0][:1]), [str(n) for n in range(23)], batches, loss
    )


def depth(per_sample: bool) -> Workload:
    """Train ResNet-110 at 32 x 32 with batch 64, and survival falling to 0.5."""
    return Workload(
        resnet110(),
        [],
        [(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))],
        lambda forward, x, y: F.cross_entropy(forward(x), y),
        fl.StochasticDepth("blocks", 0.5, per_sample),
    )


def full() -> Workload:
    """Train ResNet-18 at 112 x 112 with batch 32, and nothing frozen."""
    batch = torch.randn(32, 3, 112, 112), torch.randint(10, (32,))
    return Workload(resnet18(), [], [batch], lambda forward, x, y: F.cross_entropy(forward(x), y))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "yolov2": yolov2,
    "resnet50": resnet50,
    "probe": partial(resnet50, "layer4"),
    "depth": partial(depth, per_sample=False),
    "depth-by-sample": partial(depth, per_sample=True),
    "full": full,
}
