"""Train a trunk and its first head with one loss, and the second head alone with another."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frostline as fl


class TwoHeads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU())
        self.head1, self.head2 = nn.Linear(32, 2), nn.Linear(32, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(x)
        return self.head1(features), self.head2(features)


torch.manual_seed(0)
engine = fl.Engine(
    TwoHeads(),
    [
        fl.Optimize("*", fl.SGD(lr=0.02, momentum=0.9, weight_decay=1e-4)),
        fl.Phase("classify", train=["trunk", "head1"]),
        fl.Phase("regress", train=["head2"], rules=[fl.Optimize("head2", fl.Adam(lr=0.02))]),
    ],
)

for _ in range(200):
    x = torch.randn(64, 8)
    with engine.phase("classify"):
        loss1 = F.cross_entropy(engine(x)[0], (x[:, 0] > 0).long())
        engine.backward(loss1)
        engine.step()
    with engine.phase("regress"):  # The trunk's weights and statistics keep every bit in here.
        loss2 = F.mse_loss(engine(x)[1], x[:, 1:2])
        engine.backward(loss2)
        engine.step()

print(engine.explain())
print(f"Losses: {loss1:.3f} and {loss2:.3f}")
