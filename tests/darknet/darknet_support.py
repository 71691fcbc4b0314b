"""A small classifier and its data, written without frostline's help."""

import struct
from types import SimpleNamespace

import cv2
import numpy as np

COLOURS = {"red": (30, 30, 220), "green": (30, 220, 30), "blue": (220, 30, 30)}
CLASSIFIER_CFG = """\
[net]
batch=6
width=8
height=8
channels=3
learning_rate=0.1
max_batches=12
max_crop=12

[convolutional]
batch_normalize=0
filters=6
size=3
activation=leaky

[convolutional]
filters=3
activation=linear

[avgpool]

[softmax]

[cost]
"""


def write_weights(path, values, seen=0):
    path.write_bytes(struct.pack("<3iQ", 0, 2, 5, seen) + np.asarray(values, "<f4").tobytes())
    return path


def colour_set(folder, count=9):
    """Images named after their colours, in Darknet's layout for classifiers."""
    (folder / "i").mkdir(parents=True)
    random, lines = np.random.default_rng(0), []
    for number, name in zip(range(count), list(COLOURS) * count, strict=False):
        pixels = random.integers(-25, 25, (10, 14, 3)) + COLOURS[name]
        lines.append(f"i/{number}_{name}.png")
        cv2.imwrite(str(folder / lines[-1]), pixels.astype(np.uint8))
    (folder / "list.txt").write_text("\n".join(lines))
    (folder / "labels.txt").write_text("\n".join(COLOURS))
    data, cfg = folder / "colours.data", folder / "colours.v2.cfg"
    data.write_text("classes=3\ntrain=list.txt\nvalid=list.txt\nlabels=labels.txt\ntop=2\n")
    cfg.write_text(CLASSIFIER_CFG)
    return SimpleNamespace(folder=folder, data=data, cfg=cfg)
