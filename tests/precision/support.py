"""Models that are wide enough for int8, and ways to see which kernels ran."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import frostline as fl
from frostline.fast.kernels.matmul import has_slow_blas
from frostline.fast.precision.hardware import why_no_gain
from tests.support import scramble

SGD = fl.Optimize("*", fl.SGD(lr=0.01))

ACROSS_SHAPES = 1e-5 if has_slow_blas() else 0.03
"""The guide promises the rounding's error, and reports equal results on AMD with AVX-512."""


def needs(precision):
    why = why_no_gain(precision, torch.device("cpu"))
    return pytest.mark.skipif(bool(why), reason=why)


PRECISIONS = [pytest.param(name, marks=needs(name)) for name in ("int8", "bfloat16")]


class Calls(TorchDispatchMode):
    """Counts the kernels by name, and the conversions of these tensors."""

    def __init__(self, watched=()):
        super().__init__()
        self.names, self.conversions = Counter(), 0
        self._watched = {tensor.data_ptr() for tensor in watched}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if not (args and isinstance(args[0], torch.Tensor) and args[0].shape[:1] == (0,)):
            self.names[name] += 1
        if name == "_to_copy" and args[0].data_ptr() in self._watched:
            self.conversions += 1
        return func(*args, **(kwargs or {}))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return torch.relu(self.b(torch.relu(self.norm(self.a(x)))) + x)


def convolutional(width=32):
    trunk = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(0.1), Block(width))
    trunk.extend([nn.MaxPool2d(2), Block(width)])
    for norm in (m for m in trunk.modules() if isinstance(m, nn.BatchNorm2d)):
        scramble(norm)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 10))
    return nn.Sequential(nn.Conv2d(3, width, 1), trunk, head), lambda n: torch.randn(n, 3, 10, 10)


def dense(width=96):
    layers = [m for _ in range(4) for m in (nn.Linear(width, width), nn.ReLU(inplace=True))]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    model = nn.Sequential(nn.Linear(8, width), nn.Sequential(*layers), nn.Linear(width, 10))
    return model, lambda n: torch.randn(n, 5, 8)


MODELS = [convolutional, dense]


def twin_of(model, *frozen):
    twin = copy.deepcopy(model)
    for name in frozen:
        twin.get_submodule(name).requires_grad_(False).eval()
    return twin


def error(found, wanted):
    return float((found.detach().float() - wanted.detach()).norm() / wanted.detach().norm())


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
