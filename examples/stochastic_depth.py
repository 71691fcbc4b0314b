"""Give an existing residual network stochastic depth and DropBlock, without editing it."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frostline as fl


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.norm(self.conv(x)))


torch.manual_seed(0)
blocks = nn.Sequential(*(Block() for _ in range(4)))
head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
model = nn.Sequential(OrderedDict(stem=nn.Conv2d(3, 8, 3), blocks=blocks, head=head))
engine = fl.Engine(
    model,
    [
        fl.StochasticDepth("blocks", survival=0.5),
        fl.AddDropBlock("blocks.3", block_size=3, rate=0.2, ramp_steps=200),
        fl.Optimize("*", fl.AdamW(lr=0.01)),
    ],
)


def batch(size: int) -> tuple[Tensor, Tensor]:
    classes = torch.randint(2, (size,))
    return torch.randn(size, 3, 12, 12) + 0.3 * classes.view(-1, 1, 1, 1), classes


for _ in range(100):
    x, y = batch(16)
    engine.backward(F.cross_entropy(engine(x), y))
    engine.step()

print(engine.explain())
x, y = batch(200)
print(f"Accuracy with every branch: {(engine.eval()(x).argmax(1) == y).float().mean():.2f}")
