import functools
import operator
import random

import pytest
import torch
from torch import nn

import frostline as fl
from frostline.plan.model_index import ModelIndex
from tests.support import net


def chosen(model, selector):
    """The tensors and the leaf modules without any."""
    model_index = ModelIndex(model)
    bare = {name for name, module in model_index.modules.items() if not module.state_dict()}
    return selector.resolve(model_index.name_index) & (model_index.refs.keys() | bare)


def tops(model, selector):
    return {name.split(".")[0] for name in chosen(model, selector)}


def test_a_name_takes_what_is_under_it_and_not_its_longer_namesakes():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(12)))
    assert chosen(model, fl.select("1")) == {"1.weight", "1.bias"}
    assert tops(model, fl.select("1*")) == {"1", "10", "11"}
    assert tops(model, fl.select("8..10")) == {"8", "9", "10"}
    assert len(chosen(nn.ModuleDict({"a": model}), fl.select("a.0..2"))) == 6


def test_selectors_combine():
    model = net()
    assert chosen(model, "stem" & fl.role("weight")) == {"stem.0.weight"}
    assert chosen(model, fl.role("bias") & ~fl.select("*.0")) == {"head.bias"}
    assert tops(model, ~(fl.select("stem") | "body")) == {"neck", "pool", "flat", "head"}
    assert "pool" not in chosen(model, ~fl.role("bias"))


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (fl.select("stme"), "Nearest names: stem"),
        (fl.select("stem") | "nothing", '"nothing" matches no module'),
        (fl.select("stem") & "body", "matches nothing"),
        (fl.role("embedding"), "matches nothing"),
        (fl.select("stem.0..7"), "layer stem.7"),
        (fl.select("stem.2..0"), "backwards"),
        (fl.upto("head.bias"), "name of a module"),
    ],
)
def test_matching_nothing_is_an_error(selector, message):
    with pytest.raises(fl.FrostlineError, match=message):
        chosen(net(), selector)


class HomeMadeRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.ones(4, 6))
        self.weight = nn.Parameter(torch.ones(6))
        self.token = nn.Parameter(torch.ones(1, 5, 4))
        self.register_buffer("running_mean", torch.ones(4))


@pytest.mark.parametrize(
    ("module", "roles"),
    [
        (nn.BatchNorm1d(4), ["norm_scale", "norm_shift", *["statistic"] * 3]),
        (nn.LayerNorm((4, 4)), ["norm_scale", "norm_shift"]),
        (HomeMadeRMSNorm(), ["norm_scale"]),
        (nn.Linear(4, 1), ["weight", "bias"]),
        (nn.Conv2d(1, 1, 1), ["weight", "bias"]),
        (nn.Embedding(4, 4), ["embedding"]),
        (nn.PReLU(4), ["other"]),
        (nn.GRU(4, 4), ["weight", "weight", "bias", "bias"]),
        (
            nn.MultiheadAttention(4, 2, add_bias_kv=True),
            ["weight", *["bias"] * 3, "weight", "bias"],
        ),
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), ["bias", "other", "weight"]),
        (Projection(), ["weight", "bias", "other", "other"]),
    ],
)
def test_roles_come_from_kind_and_shape(module, roles):
    assert list(ModelIndex(module).name_index.roles.values()) == roles


class Branches(nn.Module):
    """Declared in an order that is not the order of use."""

    def __init__(self, path=lambda x: True):
        super().__init__()
        self.head, self.side, self.first = (nn.Linear(2, 2) for _ in range(3))
        self.blocks = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        self.shift = nn.Parameter(torch.zeros(2))
        self.path = path

    def forward(self, x, with_side=True):
        self.last_input = x
        aside = self.side(x) if with_side else 0
        x = self.first(x + self.shift) if self.path(x) else x
        for block in self.blocks:
            x = block(x)
        return self.head(x + aside)


def test_upto_follows_the_data():
    model = nn.Sequential(nn.Linear(2, 2), Branches(), nn.Linear(2, 2))
    modules = {name.rpartition(".")[0] for name in chosen(model, fl.upto("1.blocks.1"))}
    assert modules == {"0", "1", "1.first", "1.blocks.0", "1.blocks.1"}
    assert tops(model[1], fl.upto("blocks")) == {"shift", "first", "blocks"}
    assert not hasattr(model[1], "last_input")


@pytest.mark.parametrize("path", [lambda x: x.sum() > 0, lambda x: random.random() < 0.5])
def test_upto_takes_both_sides_of_a_branch_and_does_not_guess_without_source(path):
    assert tops(Branches(path), fl.upto("blocks.0")) == {"shift", "first", "blocks"}
    unreadable = type("Unreadable", (Branches,), {"forward": eval("lambda m, x: m.path(x) or x")})
    with pytest.raises(fl.FrostlineError, match="Name"):
        chosen(unreadable(path), fl.upto("blocks.0"))
    with pytest.warns(fl.FrostlineWarning, match="order of their declaration"):
        chosen(unreadable(path), fl.last(1))
    model = nn.Sequential(Branches(path), nn.Linear(2, 2), nn.Linear(2, 2))
    assert tops(model, fl.upto("1")) == {"0", "1"}


def test_upto_in_a_graph():
    nodes = {name: (nn.Linear(2, 2), source) for name, source in ("ax", "bx", "ca", "dc")}
    assert tops(fl.Graph(["x"], nodes, ["d", "b"]), fl.upto("c")) == {"a", "c"}


class Statements(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(2, 2) for _ in range(4))
        self.drop = nn.Dropout()

    def forward(self, x, mask=None):
        if mask is not None and mask.any():
            x = x * mask
        y = self.a(x)
        y[:1].add_(self.b(x)[:1])
        return self.drop(self.d(self.drop(self.c(y))))


def test_upto_sees_writes_in_place_and_refuses_to_split_a_dropout():
    assert tops(Statements(), fl.upto("c")) == {"a", "b", "c"}
    with pytest.raises(fl.FrostlineError, match="one dropout module"):
        chosen(Statements(), fl.upto("d"))


@pytest.mark.parametrize(
    "statement, feeds",
    [
        (lambda a, b: a & b, False),
        (lambda a, b: a | b, False),
        (lambda a, b: a.bitwise_and_(b), True),
        (lambda a, b: a.__iand__(b), True),
    ],
)
def test_upto_follows_only_statements_that_write(statement, feeds):
    class Masks(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.beside, self.last = (nn.Linear(2, 2) for _ in range(3))

        def forward(self, x):
            mask = self.first(x) > 0
            other = statement(mask, self.beside(x) > 0)
            return self.last(x * mask), other

    model = Masks()
    fl.Engine(model, [fl.Optimize("*", fl.SGD(0.1)), fl.Freeze(fl.upto("last"))])
    assert not model.first.weight.requires_grad
    assert model.beside.weight.requires_grad != feeds


def test_exact_names_are_looked_up_and_never_matched_against_the_whole_model(monkeypatch):
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(700)))
    names = [name for name, _ in model.named_parameters()]
    monkeypatch.setattr("frostline.plan.selectors.fnmatchcase", None)
    union = functools.reduce(operator.or_, map(fl.select, names[-1200:]))
    rules = [fl.Freeze(*names[:200]), fl.Optimize(union, fl.SGD()), fl.Phase("p", names[-1200:])]
    fl.Engine(model, rules)
    assert [p.requires_grad for p in model.parameters()] == [False] * 200 + [True] * 1200
    assert repr(fl.select("a") | "b" | (fl.select("c") | "d")) == '(("a" | "b") | ("c" | "d"))'
