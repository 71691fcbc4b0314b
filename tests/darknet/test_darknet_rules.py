"""The freezing keys and the classifiers' losses, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import frostline as fl
from frostline.sources.darknet.objective import Objective
from frostline.sources.darknet.rules import rules
from frostline.tasks.heads import DetectionTargets
from tests.support import assert_near, changed, scramble, state

NET = "[net] width=4 height=4 channels=2 learning_rate=0.1 decay=0.1 momentum=0.9 max_batches=8"
NORMED = "[conv] filters=2 batch_normalize=1 activation=leaky"
PLAIN = "[conv] filters=2 activation=tanh"
END = "[avgpool] [softmax]"


def load(tmp_path, *sections):
    (tmp_path / "a.cfg").write_text(" ".join(sections).replace(" ", "\n"))
    return scramble(fl.load(tmp_path / "a.cfg"))


def batch():
    return torch.randn(4, 2, 4, 4), F.one_hot(torch.randint(2, (4,)), 2).float()


def moves(network, updates):
    """For each update, the tensors whose bytes it changed."""
    engine, objective, found = fl.Engine(network, rules(network)), Objective(network), []
    for _ in range(updates):
        before, (x, target) = state(network), batch()
        engine.backward(objective(engine(x, outputs=objective.outputs), target))
        engine.step()
        found.append(changed(network, before))
    return found


@pytest.mark.parametrize(
    ("key", "held"),
    [
        ("dont_update=3", 3),
        ("dont_update=1", 5),
        ("burnin_update=2", 3),  # Darknet's update 4 is the first that is not below 2 x burn_in.
        ("learning_rate=0", 5),
    ],
)
def test_one_layer_is_held_and_those_around_it_train(tmp_path, key, held):
    network = load(tmp_path, NET, "burn_in=2", NORMED, NORMED, key, PLAIN, END)
    everything = set(network.state_dict())
    others = {name for name in everything if not name.startswith("1.")}
    assert moves(network, 5) == [others] * held + [everything] * (5 - held)


def test_train_only_bn_trains_the_norms_up_to_its_layer(tmp_path):
    network = load(tmp_path, NET, NORMED, PLAIN, NORMED, "train_only_bn=1", NORMED, END)
    kernels = {"0.conv.weight", "1.conv.weight", "1.conv.bias", "2.conv.weight"}
    assert moves(network, 2) == [set(network.state_dict()) - kernels] * 2


def test_what_onlyforward_cuts_off_is_frozen(tmp_path):
    network = load(tmp_path, NET, NORMED, NORMED, "onlyforward=1", PLAIN, END)
    assert moves(network, 2) == [{"2.conv.weight", "2.conv.bias"}] * 2
    assert not network.get_submodule("0.norm").training


@pytest.mark.parametrize("cut", [f"{PLAIN} onlyforward=1", "[activation] onlyforward=1"])
def test_layers_before_onlyforward_learn_through_other_paths(tmp_path, cut):
    network = load(tmp_path, NET, PLAIN, cut, "[shortcut] from=0", END)
    own = {name: p.detach().clone().requires_grad_() for name, p in network.named_parameters()}
    x, target = batch()
    side = first = F.conv2d(x, own["0.conv.weight"], own["0.conv.bias"]).tanh()
    if "1.conv.weight" in own:
        side = F.conv2d(first, own["1.conv.weight"], own["1.conv.bias"]).tanh()
    F.cross_entropy((side.detach() + first).mean((2, 3)), target).backward()
    engine, objective = fl.Engine(network, rules(network)), Objective(network)
    engine.backward(objective(engine(x, outputs=objective.outputs), target))
    engine.step()
    for name, old in own.items():
        if name.startswith("1."):
            assert torch.equal(network.get_parameter(name), old)
        else:
            assert_near(
                old - network.get_parameter(name), 0.1 * old.grad + 0.01 * old * (old.ndim > 1)
            )


def test_a_head_with_onlyforward_teaches_nothing(tmp_path):
    head = "[conv] filters=6 activation=linear [yolo] classes=1 anchors=2,2"
    network = load(tmp_path, NET, PLAIN, head, "onlyforward=1", "[route] layers=0", head)
    engine, objective = fl.Engine(network, rules(network)), Objective(network)
    before, truth = (
        state(network),
        DetectionTargets(torch.tensor([[0, 0, 0.4, 0.4, 0.3, 0.3]]), (4, 4), 4),
    )
    engine.backward(objective(engine(batch()[0], outputs=objective.outputs), truth))
    engine.step()
    assert {name[0] for name in changed(network, before)} == {"0", "4"}


def test_a_crop_passes_no_gradient_back(tmp_path):
    network = load(tmp_path, NET, NORMED, "[crop] crop_width=3 crop_height=3", PLAIN, END)
    assert moves(network, 1) == [{"2.conv.weight", "2.conv.bias"}]


def test_a_crop_depends_on_the_sample_and_not_on_the_batch(tmp_path):
    x, outputs = torch.arange(16 * 32.0).view(16, 2, 4, 4), []
    for size in (16, 4):
        network = load(tmp_path, NET, "[crop] crop_width=2 crop_height=2 flip=1 noadjust=1", PLAIN)
        engine = fl.Engine(network, rules(network))
        outputs.append(torch.cat([engine(part, outputs=["0"]) for part in x.split(size)]))
    assert torch.equal(*outputs)
    assert set((outputs[0][:, 0, 0, 1] - outputs[0][:, 0, 0, 0]).tolist()) == {-1, 1}
    assert len(set((outputs[0].amin((1, 2, 3)) % 32).tolist())) > 4


def test_a_layers_rate_multiplies_its_steps(tmp_path):
    steps = []
    for key in ("learning_rate=1", "learning_rate=0.25"):
        torch.manual_seed(0)
        network = load(tmp_path, NET, PLAIN, key, PLAIN, END)
        before = [p.detach().clone() for p in network.parameters()]
        moves(network, 1)
        steps.append([old - p for old, p in zip(before, network.parameters(), strict=True)])
    for whole, part, factor in zip(*steps, (0.25, 0.25, 1, 1), strict=True):
        assert_near(part, factor * whole, within=1e-4)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (f"{PLAIN} [avgpool] dont_update=9", "nothing to update"),
        (f"{PLAIN} burnin_update=2", "Set burn_in"),
    ],
)
def test_a_key_without_effect_gets_a_warning(tmp_path, sections, message):
    with pytest.warns(fl.FrostlineWarning, match=message):
        assert len(rules(load(tmp_path, NET, sections))) == 1


def test_ema_alpha_averages_the_convolutions_from_half_way(tmp_path):
    dense = "[connected] output=2 batch_normalize=1"
    network = load(tmp_path, NET, "ema_alpha=0.75", NORMED, dense, "[softmax]")
    with pytest.warns(fl.FrostlineWarning, match="never replaces"):
        engine = fl.Engine(network, rules(network))
    objective, shadow = Objective(network), {}
    for update in range(1, 9):
        x, target = batch()
        engine.backward(objective(engine(x, outputs=objective.outputs), target))
        engine.step()
        for name, now in network.named_parameters():
            follows = update > 4 and name.startswith("0.")
            shadow[name] = 0.75 * shadow[name] + 0.25 * now if follows else now.clone()
    for name, average in engine.averaged().named_parameters():
        assert_near(average, shadow[name])


def test_ema_alphas_average_replaces_the_weights_1000_updates_before_the_end(tmp_path):
    net, data, histories = NET.replace("=8", "=2006"), [batch() for _ in range(5)], []
    for key in ("ema_alpha=0", "ema_alpha=0.75"):
        torch.manual_seed(0)
        network = load(tmp_path, net, key, PLAIN, PLAIN, "dont_update=1", END)
        engine, objective = fl.Engine(network, rules(network), steps=1002), Objective(network)
        held, history = state(network.get_submodule("1")), []
        for x, target in data:
            engine.backward(objective(engine(x, outputs=objective.outputs), target))
            engine.step()
            history.append(network.get_parameter("0.conv.weight").detach().clone())
        assert state(network.get_submodule("1")) == held
        histories.append(history)
    plain, averaged = histories  # After updates 1003 to 1007.
    assert all(map(torch.equal, plain[:3], averaged[:3]))
    shadow = plain[0]
    for weights in plain[1:4]:
        shadow = 0.75 * shadow + 0.25 * weights
    assert_near(averaged[3], shadow)
    assert torch.equal(engine.averaged().get_parameter("0.conv.weight"), averaged[4])


@pytest.mark.parametrize(
    ("end", "output", "factor", "reported"),
    [
        ("[softmax]", lambda z: z.softmax(1), 1, (1, 0)),
        ("[softmax] [cost] scale=3", lambda z: z.softmax(1), 4, (0.5, 0.5)),
        ("[softmax] noloss=1 [cost]", lambda z: z.softmax(1), 1, (0, 0.5)),
        ("[softmax] [cost] onlyforward=1", lambda z: z.softmax(1), 1, (0.5, 0.5)),
        ("[softmax] temperature=2", lambda z: (z / 2).softmax(1), 1, (1, 0)),
        ("[softmax] groups=2", lambda z: z.view(-1, 2, 2).softmax(2).flatten(1), 1, (1, 0)),
        ("[cost] scale=0.5", lambda z: z, 0.5, (0, 1)),
    ],
)
def test_a_classifiers_delta_and_reported_loss(tmp_path, end, output, factor, reported):
    objective = Objective(load(tmp_path, NET, "[connected] output=4", end))
    raw = torch.randn(3, 4, 1, 1, requires_grad=True)
    target = torch.tensor([[1, 0, 0, 0], [0.1, 0.1, 0.7, 0.1], [0, 0, 0, 0]])
    loss = objective((raw,) * len(objective.outputs), target)
    loss.backward()
    p = output(raw.detach().flatten(1))
    assert set(objective.outputs) == {"0"}
    assert_near(raw.grad.flatten(1), factor * (p - target) / 3)
    costs = -p.abs().log()[target > 0].sum(), (p - target).square().sum()
    assert_near(loss, (reported[0] * costs[0] + reported[1] * costs[1]) / 3)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("[avgpool]", "has no loss"),
        ("[softmax] noloss=1", "has no loss"),
        ("[softmax] [connected] [cost]", r"reads the \[softmax\] on line"),
        ("[cost] type=masked", "Nearest names: sse"),
    ],
)
def test_losses_that_cannot_train(tmp_path, end, message):
    with pytest.raises(fl.FrostlineError, match=message):
        Objective(load(tmp_path, NET, PLAIN, end))


def test_a_negative_upsample_sums_blocks(tmp_path):
    network = load(tmp_path, NET, "[upsample] stride=-2 scale=0.5")
    assert network(torch.arange(32.0).view(1, 2, 4, 4))[0, 0].tolist() == [[5, 9], [21, 25]]
