import copy
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import frostline as fl
from tests.support import TRAIN_ALL, batches, net, state

X = batches(1)[0][0]


def counted(forward):
    with FlopCounterMode(display=False) as counter:
        forward(X).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("part", ["stem", "body", "head"])
def test_flops_agree_with_pytorchs_counter(part):
    model = net()
    twin, before = copy.deepcopy(model), state(model)
    engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze(part)], fast=False)
    facts = engine.explain(X).data
    assert state(model) == before
    assert facts["flops_if_all_trained"] == counted(twin)
    twin.get_submodule(part).requires_grad_(False)
    assert facts["flops"] == counted(twin) == counted(engine)


def test_it_gives_state_rule_optimizer_and_what_stands_in_the_way():
    model = net()
    model.body.register_forward_hook(lambda *_: None)
    rules = [TRAIN_ALL, fl.Freeze("body", until=9), fl.Optimize("head", fl.AdamW(lr=0.002))]
    engine = fl.Engine(model, rules)
    assert "FLOPs need an input" in engine.explain()
    engine(X)
    generator = torch.get_rng_state()
    text = engine.explain()
    assert torch.equal(generator, torch.get_rng_state())
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}
    assert rows["body.0"][:3] == ["Conv2d", "frozen", "[1]"]
    assert rows["head"][:5] == ["Linear", "trains", "AdamW", "0.002", "0.01"]
    assert rows["neck.1"][:5] == ["BatchNorm2d", "trains", "SGD", "0.05", "0"]
    assert '[1] Freeze("body", until=9)' in text
    notes = " ".join(text.data["notes"])
    assert "trainable layers come before them: stem.0, stem.1" in notes
    assert "Hooks on body run eagerly" in notes


def nested(names):
    root = torch.nn.Module()
    for name in names:
        *path, last = name.split(".")
        holder = root
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, torch.nn.Module())
            holder = getattr(holder, part)
        holder.add_module(last, torch.nn.Linear(2, 2))
    return root


def test_long_names_and_several_optimizers_fit_80_columns_and_lose_nothing():
    parts = "attention.self.query_projection", "attention.output.dense", "feed_forward.inner"
    stem = "base_model.model.text_model.encoder.layers"
    names = [f"{stem}.{n}.{part}" for n in (1, 10) for part in parts] + ["head"]
    rules = [
        fl.Optimize("*", fl.AdamW(lr=2e-5)),
        fl.Optimize("head.bias", fl.SGD(lr=0.125)),
        fl.Freeze(*names[:3], until=9),
        fl.Phase("both", names[3:]),
    ]
    text = fl.Engine(nested(names), rules).explain()
    assert max(map(len, text.splitlines())) <= 80
    assert repr(text) == str(text)
    rows, heading = {}, ""
    for line in text.split("\n\n")[0].splitlines()[1:]:
        name, *cells = line.split()
        if cells:
            rows[heading + name if line.startswith(" ") else name] = cells
        else:
            heading = name
    assert list(rows) == names == [layer["name"] for layer in text.data["layers"]]
    assert rows[names[0]] == ["Linear", "frozen", "[1]", "6"]
    assert f"\n{rows['head'][2]} AdamW/SGD, rate 2e-05/0.125, decay 0.01\n" in text
    assert "".join(repr(rules[2]).split()) in "".join(text.split())


def test_a_name_that_cannot_be_cut_is_wrapped():
    text = fl.Engine(nested(["q" * 200]), TRAIN_ALL).explain()
    assert max(map(len, text.splitlines())) <= 80
    assert text.split("\n\n")[0].count("q") == 200


def test_a_notebook_gets_whole_rows_with_names_as_text():
    name = "<img src=x onerror=alert(1)>&"
    engine = fl.Engine(nested([name, "head"]), [TRAIN_ALL, fl.Freeze(name)])
    tree = ElementTree.fromstring(engine.explain()._repr_html_())
    rows = [[cell.text for cell in row] for row in tree.iter("tr")]
    assert rows[1][:3] == [name, "Linear", "frozen [1]"]
    assert rows[2][:6] == ["head", "Linear", "trains", "SGD", "0.05", "0.01"]
    assert not list(tree.iter("img"))
