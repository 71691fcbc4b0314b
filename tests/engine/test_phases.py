"""Phases, against loops written by hand in plain PyTorch."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import frostline as fl
from frostline.fast import frozen_weights
from frostline.tensors import digests
from tests.support import TRAIN_ALL, TwoHeads, batches, changed, oracle_optimizer, state

PHASES = [fl.Phase("one", train=["trunk", "head1"]), fl.Phase("two", train=["head2"])]


def only(model, *trained):
    for name, child in model.named_children():
        child.requires_grad_(name in trained).train(name in trained)


def parts(names):
    return {name.partition(".")[0] for name in names}


def learn(engine, phase, batch):
    with engine.phase(phase):
        engine.backward(F.cross_entropy(engine(batch[0])[phase == "two"], batch[1]))


def test_two_heads_and_two_losses():
    model = TwoHeads()
    twin = copy.deepcopy(model)
    engine, oracle = fl.Engine(model, [TRAIN_ALL, PHASES], fast=False), oracle_optimizer(twin)
    for step, (x, y) in enumerate(batches(6)):
        with engine.phase(("one", "two")[step % 2]):
            engine.backward(F.cross_entropy(engine(x)[step % 2], y))
            engine.step()
        only(twin, *(["head2"] if step % 2 else ["trunk", "head1"]))
        oracle.zero_grad()
        F.cross_entropy(twin(x)[step % 2], y).backward()
        oracle.step()
        assert state(model) == state(twin)
    assert all(p.requires_grad for p in model.parameters())
    assert all(module.training for module in model.modules())


def test_two_phases_may_add_to_one_update():
    model = TwoHeads()
    twin, batch = copy.deepcopy(model), batches(1)[0]
    engine, oracle = fl.Engine(model, [TRAIN_ALL, PHASES], fast=False), oracle_optimizer(twin)
    learn(engine, "one", batch)
    learn(engine, "two", batch)
    engine.step()
    only(twin, "head2")  # This comes first: the trunk's new statistics are still provisional.
    (F.cross_entropy(twin(batch[0])[1], batch[1]) / 2).backward()
    only(twin, "trunk", "head1")
    (F.cross_entropy(twin(batch[0])[0], batch[1]) / 2).backward()
    oracle.step()
    assert state(model) == state(twin)
    engine.check()


def test_a_step_inside_another_phase_leaves_its_frozen_part_alone_and_says_so():
    model = TwoHeads()
    engine, before = fl.Engine(model, [TRAIN_ALL, PHASES]), state(model)
    learn(engine, "one", batches(1)[0])
    learn(engine, "two", batches(1)[0])
    with engine.phase("two"), pytest.warns(fl.FrostlineWarning, match='got in phase "one"'):
        engine.step()
    assert parts(changed(model, before)) == {"head2"}
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("inside", ["forward", "backward", "step"])
def test_a_phase_holds_whichever_part_of_the_update_it_covers(inside):
    model = TwoHeads()
    engine, before = fl.Engine(model, [TRAIN_ALL, PHASES]), state(model)
    (x, y), losses = batches(1)[0], []
    actions = {
        "forward": lambda: losses.append(sum(F.cross_entropy(out, y) for out in engine(x))),
        "backward": lambda: engine.backward(losses[0]),
        "step": engine.step,
    }
    for name, action in actions.items():
        if name == inside:
            with engine.phase("two"):
                action()
        else:
            action()
    assert changed(model, before) == {name for name in before if name.startswith("head2")}


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.g = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 5))
        self.d = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, z):
        return self.d(self.g(z))


GAN = [
    fl.Phase("d", ["d"], [fl.Optimize("d", fl.SGD(lr=0.1, momentum=0.9))]),
    fl.Phase("g", ["g"], [fl.Optimize("g", fl.Adam(lr=0.01)), fl.Freeze("d", stats="batch")]),
]


@pytest.mark.parametrize("call", ["engine", "submodules", "checkpoint"])
def test_a_gan(call):
    model = Gan()
    twin = copy.deepcopy(model)
    engine = fl.Engine(model, GAN)
    oracles = {
        "d": torch.optim.SGD(twin.d.parameters(), lr=0.1, momentum=0.9),
        "g": torch.optim.Adam(twin.g.parameters(), lr=0.01),
    }
    forward = {
        "engine": engine,
        "submodules": lambda z: model.d(model.g(z)),
        "checkpoint": lambda z: checkpoint(model.d, model.g(z), use_reentrant=False),
    }[call]
    for phase in "ddgdgg":
        z, sign = torch.randn(6, 3), 1 if phase == "d" else -1
        with engine.phase(phase):
            engine.backward(F.softplus(sign * forward(z)).mean())
            engine.step()
        only(twin, phase)
        twin.d.train()
        twin.d[1].track_running_stats = phase == "d"
        twin.zero_grad()
        F.softplus(sign * twin(z)).mean().backward()
        oracles[phase].step()
        assert state(model) == state(twin)


def test_each_phase_keeps_its_own_optimizer_state_also_in_a_checkpoint(tmp_path):
    own = fl.Optimize("*", fl.Adam(lr=0.01))
    rules = [fl.Phase("one", ["trunk", "head1"], [own]), fl.Phase("two", ["trunk", "head2"], own)]
    model = TwoHeads()
    twin = copy.deepcopy(model)
    engine = fl.Engine(model, rules, fast=False)
    oracles = [torch.optim.Adam(twin.parameters(), lr=0.01) for _ in rules]
    for step, (x, y) in enumerate(batches(6)):
        if step == 3:
            engine.save(tmp_path / "saved")
            engine = fl.Engine(TwoHeads(), rules, fast=False)
            engine.load(tmp_path / "saved")
        learn(engine, ("one", "two")[step % 2], (x, y))
        engine.step()
        only(twin, "trunk", f"head{1 + step % 2}")
        twin.zero_grad()
        F.cross_entropy(twin(x)[step % 2], y).backward()
        oracles[step % 2].step()
    assert state(engine.model) == state(twin)
    learn(engine, "one", (x, y))
    with pytest.raises(fl.FrostlineError, match="already has a gradient from another phase"):
        learn(engine, "two", (x, y))


def test_the_hand_outranks_freeze_which_outranks_the_phase():
    model = TwoHeads()
    engine = fl.Engine(model, [TRAIN_ALL, PHASES, fl.Freeze("head1")])

    def trained():
        with engine.phase("one"):
            return parts(name for name, p in model.named_parameters() if p.requires_grad)

    assert trained() == {"trunk"}
    engine.unfreeze("head1", "head2")
    engine.freeze("trunk")
    assert trained() == {"head1", "head2"}
    engine.release("*")
    assert trained() == {"trunk"}


def test_dropout_is_off_inside_what_a_phase_leaves_out_and_on_elsewhere():
    model = nn.Sequential(
        nn.Sequential(nn.Linear(2, 2), nn.Dropout()), nn.Dropout(), nn.Linear(2, 2)
    )
    engine = fl.Engine(model, [TRAIN_ALL, fl.Phase("top", "2")])
    with engine.phase("top"):
        model.train()
        assert (model[0][1].training, model[1].training) == (False, True)
    assert model[0][1].training


def test_a_phase_ends_when_its_block_raises_and_phases_nest():
    model = TwoHeads()
    engine = fl.Engine(model, [TRAIN_ALL, PHASES])
    with engine.phase("one"):
        with pytest.raises(KeyError), engine.phase("two"):
            raise KeyError
        assert (model.trunk.training, model.head2.training) == (True, False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [TRAIN_ALL, PHASES, PHASES[0], fl.Phase("one", "head1")], "Two phases"),
        (lambda: [TRAIN_ALL, fl.Phase("a", [])], "nothing to train"),
        (lambda: [TRAIN_ALL, fl.Phase("a", ["head1", "haed2"])], "matches no module"),
        (lambda: [TRAIN_ALL, fl.Phase("a", fl.role("statistic"))], "no parameter to train"),
        (lambda: [TRAIN_ALL, fl.Phase("a", "head1", PHASES)], "cannot hold"),
        (lambda: [fl.Optimize("head1", fl.SGD()), PHASES], 'in phase "one", but no optimizer'),
        (lambda: [TRAIN_ALL, fl.Phase(["head1"], "a")], "needs a name"),
    ],
)
def test_bad_phases_are_refused(make, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fl.Engine(TwoHeads(), make())


def test_an_unknown_phase_and_training_outside_all_phases_are_refused():
    engine = fl.Engine(Gan(), GAN)
    with pytest.raises(ValueError, match=r"no phase 'gen'. Nearest names: g"), engine.phase("gen"):
        pass
    with pytest.raises(fl.FrostlineError, match=r"Outside a phase, g.0.weight"):
        engine.backward(engine(torch.randn(4, 3)).sum())


def test_a_loss_that_the_phase_cannot_train_on_is_refused():
    engine = fl.Engine(TwoHeads(), [TRAIN_ALL, PHASES])
    with engine.phase("two"), pytest.raises(fl.FrostlineError, match="nothing to train"):
        engine.backward(engine(batches(1)[0][0])[0].sum())


def test_going_back_to_a_known_plan_neither_hashes_nor_folds(monkeypatch):
    model = TwoHeads()
    model.trunk.register_buffer("large", torch.zeros(2**20))
    engine, batch = fl.Engine(model, [TRAIN_ALL, PHASES]), batches(1)[0]

    def cycle():
        learn(engine, "two", batch)
        engine.freeze("trunk")
        engine.release("trunk")

    cycle()
    monkeypatch.setattr(digests, "buffer_of", pytest.fail)
    monkeypatch.setattr(frozen_weights, "FoldedConvolution", pytest.fail)
    entries = len(engine._integrity.ledger.entries)
    cycle()
    assert len(engine._integrity.ledger.entries) == entries


def test_an_untracked_write_between_two_visits_of_a_phase_is_used():
    model = TwoHeads()
    engine, x = fl.Engine(model, [TRAIN_ALL, PHASES]), batches(1)[0][0]
    for _ in range(2):
        with engine.phase("two"):
            torch.testing.assert_close(engine(x)[0], model(x)[0])
        model.trunk[0].weight.data.mul_(2)


def test_a_write_inside_a_phase_is_a_breach():
    model = TwoHeads()
    engine = fl.Engine(model, [TRAIN_ALL, PHASES])
    for _ in range(3):
        learn(engine, "two", batches(1)[0])
    with pytest.raises(fl.FrozenChangedError, match=r'trunk.0.bias.*Phase\("two"\)'):  # noqa: SIM117
        with engine.phase("two"):
            model.trunk[0].bias.data.add_(1)


LOSSES = {
    "one": lambda outputs, y: F.cross_entropy(outputs[0], y),
    "two": lambda outputs, y: F.cross_entropy(outputs[1], y),
}


@pytest.mark.parametrize(
    ("phases", "cycle"),
    [
        ({"two": 5, "one": 1}, ["two"] * 5 + ["one"]),
        (["one", "one", "two"], ["one", "one", "two"]),
        (None, ["one", "two"]),
    ],
)
def test_fit_takes_a_cycle(phases, cycle, tmp_path, cli):
    model, data, out = TwoHeads(), batches(12), tmp_path / "run"
    by_hand, order = fl.Engine(copy.deepcopy(model), [TRAIN_ALL, PHASES]), (cycle * 12)[:12]
    options = {"phases": phases, "out": out, "checkpoint_every": 5, "device": "cpu"}
    fl.fit(model, [TRAIN_ALL, PHASES], data, LOSSES, epochs=1, progress=False, **options)
    for phase, batch in zip(order, data, strict=True):
        learn(by_hand, phase, batch)
        by_hand.step()
    assert state(model) == state(by_hand.model)
    lines = (out / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["phase"] for line in lines] == order
    verdict = cli("verify", out, "--json").data
    assert verdict["ok"]
    assert verdict["phases"] == {name: order.count(name) for name in LOSSES}
    assert '"phase": "two"' in (out / "ledger.jsonl").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": ["one", "three"]}, "no phase 'three'"),
        ({"phases": {"one": 0}}, "whole number from 1"),
        ({"phases": "one"}, "must be a cycle"),
        ({"loss": {"one": LOSSES["one"]}}, 'no function for phase "two"'),
    ],
)
def test_fit_refuses_a_bad_cycle(options, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fl.fit(TwoHeads(), [TRAIN_ALL, PHASES], batches(1), steps=1, **{"loss": LOSSES} | options)


def test_explain_shows_the_phases():
    engine = fl.Engine(Gan(), GAN)
    with engine.phase("d"):
        engine.backward(engine(torch.randn(4, 3)).mean())
        engine.step()
        text = engine.explain()
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}
    assert rows["d"] == ["(now)", '"d"', "SGD", "(own)", "73", "1"]
    assert rows["g.0"][1:3] == ["frozen", "[1]"]
    assert '[1] Phase("d")' in text
    assert json.loads(json.dumps(text.data))["phase"] == "d"


@pytest.mark.parametrize("together", [False, True])
def test_losses_keep_their_phases_when_backward_comes_afterwards(together):
    one = fl.Phase("one", ["trunk", "head1"], fl.Freeze("head1.2", rows=[0]))
    own = [fl.Optimize("head2", fl.Adam(1e-3)), fl.Freeze("head2.0", stats="adapt")]
    rules, (x, y) = [TRAIN_ALL, one, fl.Phase("two", "head2", own)], batches(1)[0]
    inside = fl.Engine(TwoHeads(), rules)
    after, losses = fl.Engine(copy.deepcopy(inside.model), rules), []
    for phase in ("one", "two"):
        learn(inside, phase, (x, y))
        with after.phase(phase):
            losses.append(F.cross_entropy(after(x)[phase == "two"], y))
    for loss in [sum(losses) / 2] if together else losses:
        after.backward(loss)
    inside.step()
    after.step()
    assert state(after.model) == state(inside.model)
    assert after.model.head2[0].num_batches_tracked == 1
