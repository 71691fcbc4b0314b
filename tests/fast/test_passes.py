"""A pass is one function in a list, and an operation is one entry in a table."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frostline as fl
from frostline.fast import axes, trace
from frostline.fast.op_table import OPS, OpSpec
from frostline.fast.operations import Operation, Rectifier
from frostline.fast.passes import PASSES
from tests.support import assert_near


@dataclass(eq=False)
class Capped(Operation):
    most: float

    def __call__(self, x):
        return x.clamp(0, self.most)


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.filterwarnings("error")
def test_what_a_new_pass_does_is_evaluated_and_is_part_of_the_cache_key(cache, monkeypatch):
    def cap_rectifiers(program):
        for node in program.nodes:
            if isinstance(node.operation, Rectifier):
                node.operation = Capped(most)

    monkeypatch.setattr(trace, "PASSES", [cap_rectifiers, *PASSES])
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), torch.randn(2, 3, 8, 8)
    engine = fl.Engine(model, [fl.Freeze("*")], cache=cache)
    for most in (0.1, 0.2):
        assert_near(engine(x), model(x).clamp(max=most))


def test_the_cache_reaches_across_an_operation_once_it_is_in_the_table(monkeypatch):
    def entries():
        model = nn.Sequential(nn.Linear(4, 4), nn.CELU(), nn.Linear(4, 4))
        engine, x = fl.Engine(model, [fl.Freeze("*")], cache="memory"), torch.randn(1, 4)
        assert_near(engine(x), model(x))
        return engine.explain().data["cache"]["misses"]

    assert entries() == 2
    monkeypatch.setitem(OPS, F.celu, OpSpec(axes.pointwise))
    assert entries() == 1
