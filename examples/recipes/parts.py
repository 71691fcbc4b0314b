"""Define a model and a data set that the recipes beside this file name."""

import ast
import sysconfig
from collections import OrderedDict
from pathlib import Path

from torch import Tensor, nn


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = _layer(inputs, outputs, 3, stride), _layer(outputs, outputs)
        self.branch = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = nn.Identity() if stride == 1 else _layer(inputs, outputs, 1, stride)
        nn.init.zeros_(second[1].weight)

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.branch(x)).relu()


def resnet56(classes: int) -> nn.Module:
    """Return a ResNet-56 for grey images. Its stem halves their sides."""
    parts: dict[str, nn.Module] = {"stem": nn.Sequential(_layer(1, 16, stride=2), nn.ReLU())}
    for number, (inputs, outputs) in enumerate([(16, 16), (16, 32), (32, 64)], 1):
        blocks = [Block(inputs, outputs), *(Block(outputs, outputs) for _ in range(8))]
        parts[f"stage{number}"] = nn.Sequential(*blocks)
    parts["head"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
    return nn.Sequential(OrderedDict(parts))


def docstrings() -> list[tuple[str, str]]:
    """Return the first paragraphs of four packages' docstrings, with the package as the class."""
    found = {}
    for package in ("asyncio", "email", "importlib", "logging"):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                is_named = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
                if is_named and (text := ast.get_docstring(node)):
                    found[" ".join(text.split("\n\n")[0].split())] = package
    return list(found.items())
