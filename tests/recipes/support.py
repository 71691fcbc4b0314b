from pathlib import Path

import numpy as np
from PIL import Image

from frostline.recipes.datasets import open_splits
from frostline.recipes.recipe import Override, open_recipe

COLOURS = ("red", "green", "blue")
RECIPE = """\
data = "photos"

[layers]
conv = { kind = "Conv2d", out_channels = 4, kernel_size = 3, norm = true, activation = "ReLU" }
more = { kind = "Conv2d", out_channels = 4, kernel_size = 3, padding = 1 }
sum = { kind = "Add", from = ["conv", "more"] }
pool = { kind = "Mean" }
head = { kind = "Linear", out_features = "classes" }

[train]
epochs = 4
batch = 6

[[optimize]]
optimizer = "adam"
lr = 0.05
"""


def picture(channel, seed, size=(8, 8)):
    pixels = np.random.default_rng(seed).integers(0, 100, (*size, 3), np.uint8)
    pixels[..., channel] += 150
    return pixels


def draw_classes(folder, each=10, names=COLOURS, seed=0):
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = picture(COLOURS.index(name), [seed, number])
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def add(text, to="recipe.toml"):
    Path(to).write_text(Path(to).read_text() + text)


def sets_of(*settings):
    return open_splits(open_recipe(Path("recipe.toml"), [Override.parse(one) for one in settings]))


def trained(cli, *arguments, net="recipe.toml", out="run"):
    done = cli("train", net, "--out", out, "--device", "cpu", "--json", *arguments)
    assert done.status == 0, done.err
    return done


def refused(cli, *arguments, net="recipe.toml"):
    done = cli("train", net, "--out", "refused", *arguments)
    assert done.status == 2 and not Path("refused").exists(), done.err
    return done.err
