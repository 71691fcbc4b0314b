"""Train the head, then thaw the stages from the top down, each with a rate that warms up."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl

torch.manual_seed(0)
stages = {name: nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for name in ("low", "middle", "top")}
model = nn.Sequential(OrderedDict(**stages, head=nn.Linear(16, 2)))
engine = fl.Engine(
    model,
    [
        fl.thaw_top_down("low", "middle", "top", every=50),
        fl.OnThaw("*", warmup_steps=20),
        fl.Optimize("*", fl.AdamW(lr=0.01)),
    ],
)

for step in range(200):
    x = torch.randn(64, 16)
    loss = F.cross_entropy(engine(x), (x[:, 0] > 0).long())
    engine.backward(loss)
    if step % 50 == 49:
        training = [name for name, part in model.named_children() if part.training]
        print(f"Update {step + 1}: loss {loss:.3f}, training {', '.join(training)}")
    engine.step()
