"""Run the plan of examples/recipes/resnet18_thaw.toml as a plain PyTorch loop.

    python -m benchmarks.fine_tune

It uses frostline only to choose the same images. Like `train`, it scales each of them once.
"""

import math
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from frostline.data.datasets.indexed import IndexedDataset
from frostline.recipes.datasets import open_splits
from frostline.recipes.recipe import open_recipe

RECIPE = Path(__file__).parents[1] / "examples/recipes/resnet18_thaw.toml"
EPOCHS, BATCH, STEPS, WARM_UP, THAW, THAW_WARM_UP = 6, 30, 600, 18, 300, 60
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def loaded(examples: IndexedDataset) -> tuple[Tensor, Tensor]:
    images = (Image.fromarray(examples.read(key)[0][..., 0]) for key in examples.keys)
    scaled = np.stack([image.resize((112, 112), Image.Resampling.BICUBIC) for image in images])
    return torch.from_numpy(scaled)[:, None], torch.from_numpy(examples.labels)


def rate(step: int) -> float:
    if step < WARM_UP:
        return 0.003 * step / WARM_UP
    return 0.003 * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2


def main() -> None:
    sets = open_splits(open_recipe(RECIPE))
    (x, y), (valid_x, valid_y) = loaded(sets.train), loaded(sets.valid)
    torch.manual_seed(0)
    # The model stays in evaluation mode, since the plan freezes all statistics.
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()
    model.requires_grad_(False).fc.requires_grad_(True)
    groups = [
        {"params": [p for p in part.parameters() if (p.ndim > 1) == decays], "part": part}
        | {"weight_decay": 0.01 * decays}
        for part in (model.fc, model.layer4)
        for decays in (True, False)
    ]
    optimizer, started, step = torch.optim.AdamW(groups), time.perf_counter(), 0
    for epoch in range(EPOCHS):
        for batch in np.random.default_rng([0, epoch]).permutation(len(x)).reshape(-1, BATCH):
            model.layer4.requires_grad_(step >= THAW)
            thawed = 0.1 * min(1, max(0, step - THAW + 1) / THAW_WARM_UP)
            for group in optimizer.param_groups:
                group["lr"] = rate(step) * (1 if group["part"] is model.fc else thawed)
            optimizer.zero_grad()
            F.cross_entropy(model((x[batch] / 255 - MEAN) / STD), y[batch]).backward()
            optimizer.step()
            step += 1
        if step in (THAW, STEPS):
            with torch.no_grad():
                scores = torch.cat(
                    [model((part / 255 - MEAN) / STD) for part in valid_x.split(BATCH)]
                )
            top1 = (scores.argmax(1) == valid_y).float().mean()
            print(
                f"step {step}  top1 {top1:.4f}  {time.perf_counter() - started:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
