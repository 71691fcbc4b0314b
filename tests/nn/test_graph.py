import copy
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import frostline as fl
from tests.support import changed, scramble, state


@pytest.mark.parametrize(
    ("nodes", "outputs", "message"),
    [
        ({"a": (torch.add, "x", "b"), "b": (torch.neg, "a")}, ["b"], "'a' -> 'b' -> 'a'.*cycle"),
        ({"a": (torch.neg, "a")}, ["a"], "'a' -> 'a'.*cycle"),
        ({"a": (torch.neg, "y")}, ["a"], "Node 'a' reads 'y'"),
        ({"a": (torch.neg, "x")}, ["b"], "outputs include 'b'"),
        ({"x": (torch.neg, "x")}, ["x"], "Node 'x' has the name of an input"),
        ({"a.b": (torch.neg, "x")}, ["a.b"], "without dots"),
        ({"a": nn.ReLU()}, ["a"], "Node 'a' must be"),
    ],
)
def test_bad_wiring_names_the_node(nodes, outputs, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fl.Graph(["x"], nodes, outputs)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_shape_mismatch_names_the_node(frozen):
    nodes = {"a": (nn.Conv2d(3, 4, 1), "x"), "b": (nn.Conv2d(5, 4, 1), "a")}
    graph = fl.Graph(["x"], nodes, ["b"])
    run = fl.Engine(graph, [fl.Freeze("*")]) if frozen else graph
    with pytest.raises(fl.FrostlineError, match=r"Node 'b' cannot take 'a' \[2, 4, 6, 6\]"):
        run(torch.ones(2, 3, 6, 6))


def test_only_what_the_outputs_need_is_run_or_required():
    ran = []

    def note(name, *values):
        ran.append(name)
        return sum(values)

    wiring = {"c": "ab", "a": "x", "b": "y", "dead": "a"}
    nodes = {name: (partial(note, name), *sources) for name, sources in wiring.items()}
    graph = fl.Graph(["x", "y"], nodes, ["c", "a"])
    assert graph(1, y=2) == (3, 1)
    assert graph(5, outputs=["a"]) == 5
    assert ran == ["a", "b", "c", "a"]
    assert graph.blobs(1, 2) == {"x": 1, "y": 2, "a": 1, "b": 2, "c": 3, "dead": 1}
    with pytest.raises(fl.FrostlineError, match="Node 'b' needs the input 'y'"):
        graph(1)
    with pytest.raises(fl.FrostlineError, match="takes x, y"):
        graph(1, 2, 3)


def test_values_are_released_after_their_last_use():
    made, alive = [], []

    def step(x):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := x + 1))
        return result

    nodes = {f"n{n}": (step, f"n{n - 1}") for n in range(1, 7)}
    assert fl.Graph(["n0"], nodes, ["n6"])(torch.zeros(1)) == 6
    assert alive == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "writer",
    [
        nn.ReLU(inplace=True),
        nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)),
        torch.relu_,
        torch.Tensor.relu_,
        partial(F.relu, inplace=True),
        lambda x: x.clamp_(min=0),
    ],
)
@pytest.mark.parametrize("source", ["x", "view", "fresh"])
def test_writing_in_place_never_reaches_another_reader(writer, source):
    fresh = nn.Linear(2, 2, bias=False)
    nn.init.eye_(fresh.weight)
    nodes = {"view": (nn.Flatten(), "x"), "fresh": (fresh, "x"), "writer": (writer, source)}
    nodes |= {"reader": (torch.add, "x", "fresh")}
    x = torch.tensor([[-1.0, 2.0]])
    written, read = fl.Graph(["x"], nodes, ["writer", "reader"])(x)
    assert (written.tolist(), read.tolist(), x.tolist()) == ([[0, 2]], [[-2, 4]], [[-1, 2]])


def test_depth_needs_no_recursion():
    nodes = {f"n{n}": (torch.neg, f"n{n - 1}") for n in reversed(range(1, 5001))}
    assert fl.Graph(["n0"], nodes, ["n5000"])(torch.ones(1)) == 1


UNARY = {
    "conv": lambda: nn.Conv2d(2, 2, 3, padding=1),
    "norm": lambda: nn.BatchNorm2d(2),
    "block": lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.LeakyReLU(0.1, True)),
    "relu": lambda: nn.ReLU(inplace=True),
    "tanh": nn.Tanh,
    "same": nn.Identity,
}


@st.composite
def dags(draw):
    """Nodes as (kind, sources); a whole number as the kind shares that earlier node's module."""
    names, nodes = ["x", "y"], {}
    for number in range(draw(st.integers(2, 12))):
        earlier = [name for name, (kind, _) in nodes.items() if kind in ("conv", "block")]
        kind = draw(st.sampled_from(["conv", *UNARY, "add", "add", "mul", *earlier[:1]]))
        count = 2 if kind in ("add", "mul") else 1
        nodes[f"n{number}"] = kind, [draw(st.sampled_from(names[::-1])) for _ in range(count)]
        names.append(f"n{number}")
    outputs = [names[-1], *draw(st.lists(st.sampled_from(names[2:]), max_size=2))]
    return nodes, outputs, draw(st.sets(st.sampled_from(names[2:]))), draw(st.randoms())


@pytest.mark.parametrize("fast", [False, True])
@given(dag=dags())
def test_random_dags_match_plain_autograd(dag, fast):
    nodes, outputs, frozen, random = dag
    torch.manual_seed(0)
    operations = {}
    for name, (kind, _) in nodes.items():
        known = {"add": torch.add, "mul": torch.mul} | operations
        operations[name] = known[kind] if kind in known else scramble(UNARY[kind]()).double()
    modules = {name: op for name, op in operations.items() if isinstance(op, nn.Module)}
    frozen = {n for n in modules if any(modules[n] is modules.get(other) for other in frozen)}
    twins = copy.deepcopy(operations)
    inputs = {name: torch.randn(3, 2, 4, 4, dtype=torch.float64) for name in "xy"}

    values = dict(inputs)
    needed = set(outputs)
    for name in reversed(nodes):
        needed |= set(nodes[name][1]) if name in needed else set()
    for name in frozen:
        twins[name].requires_grad_(False).eval()
    for name, (_, sources) in nodes.items():
        if name in needed:
            values[name] = twins[name](*(values[source].clone() for source in sources))
    wanted = sum(values[name].sin().mean() for name in outputs)

    listed = [(name, (operations[name], *sources)) for name, (_, sources) in nodes.items()]
    if len({id(module) for module in modules.values()}) == len(modules):
        random.shuffle(listed)  # A shared norm's statistics depend on the order of its uses.
    graph = fl.Graph(["x", "y"], dict(listed), outputs)
    rules = [fl.Freeze(name) for name in frozen]
    rules += [fl.Optimize("*", fl.SGD(lr=0.5))] if list(graph.parameters()) else []
    engine, before = fl.Engine(graph, rules, fast=fast), state(graph)
    got = engine(**inputs)
    loss = sum(value.sin().mean() for value in (got if len(outputs) > 1 else [got]))
    torch.testing.assert_close(loss, wanted, rtol=1e-10, atol=1e-12)
    assert loss.requires_grad == wanted.requires_grad
    if loss.requires_grad:
        wanted.backward()
        engine.backward(loss)
        engine.step()
    for name, module in modules.items():
        for key, tensor in twins[name].state_dict(keep_vars=True).items():
            want = tensor if tensor.grad is None else tensor - 0.5 * tensor.grad
            torch.testing.assert_close(module.state_dict()[key], want, rtol=1e-9, atol=1e-11)
    assert not {name.split(".")[0] for name in changed(graph, before)} & frozen
