"""Draw a small detection data set of coloured shapes, in Darknet's layout."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from frostline.data.images import Pixels

SIDE = 128

_TURN = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_ARM = 1 / 3
# Outlines within the square from -1 to 1.
_OUTLINES = {
    "disc": np.column_stack([np.cos(_TURN), np.sin(_TURN)]),
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    "triangle": np.array([(0, -1), (1, 1), (-1, 1)]),
    "diamond": np.array([(0, -1), (1, 0), (0, 1), (-1, 0)]),
    "hourglass": np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)]),
    "cross": np.array(
        [
            (sign * x, sign * y)
            for sign in (1, -1)
            for x, y in (
                (-_ARM, -1),
                (_ARM, -1),
                (_ARM, -_ARM),
                (1, -_ARM),
                (1, _ARM),
                (_ARM, _ARM),
            )
        ]
    ),
}


def draw_set(folder: Path, names: Sequence[str], train: int, valid: int, seed: int) -> Path:
    """Write images, labels and lists under `folder`. Return the .data file."""
    rng = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True)
    paths = [f"images/{number:04d}.png" for number in range(train + valid)]
    for path in paths:
        pixels, labels = _scene(names, rng)
        (folder / path).write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
        (folder / path).with_suffix(".txt").write_text("".join(labels))
    options = f"classes={len(names)}", "train=train.txt", "valid=valid.txt", "names=shapes.names"
    files = {
        "train.txt": paths[:train],
        "valid.txt": paths[train:],
        "shapes.names": names,
        "shapes.data": options,
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    return folder / "shapes.data"


def _scene(names: Sequence[str], rng: Generator) -> tuple[Pixels, list[str]]:
    """Draw one to three shapes, each in a quarter of its own, on a mottled ground."""
    ground = cv2.resize(rng.integers(20, 110, (5, 5, 3), dtype=np.uint8), (SIDE, SIDE))
    labels = []
    for quarter in rng.permutation(4)[: rng.integers(1, 4)]:
        number, radius = int(rng.integers(len(names))), rng.uniform(0.11, 0.2)
        x, y = np.array(divmod(quarter, 2)) / 2 + rng.uniform(radius, 0.5 - radius, 2)
        corners = ((_OUTLINES[names[number]] * radius + (x, y)) * SIDE).round().astype(np.int32)
        colour = [255 * part for part in colorsys.hsv_to_rgb(rng.random(), 0.6, 1)]
        cv2.fillPoly(ground, [corners], colour, cv2.LINE_AA)
        labels.append(f"{number} {x:.4f} {y:.4f} {2 * radius:.4f} {2 * radius:.4f}\n")
    return np.asarray(ground, dtype=np.uint8), labels
