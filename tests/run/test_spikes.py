"""A run survives a wild update, and one that diverges stops with its sound weights kept."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import frostline as fl
from frostline.errors import TrainingError
from tests.parallel.ranks import results
from tests.run.test_fit import metrics
from tests.support import TRAIN_ALL, batches, net, state

pytestmark = pytest.mark.filterwarnings("ignore:In update")
OPTIMIZERS = {"sgd": fl.SGD(lr=0.02, momentum=0.9), "adam": fl.AdamW(lr=0.02)}


def line_fit(faults=(), optimizer=OPTIMIZERS["sgd"], steps=40, **options):
    """Fit a line. `faults` gives, by update, a function that spoils its loss."""
    torch.manual_seed(0)
    model, faults = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), dict(faults)
    inputs = torch.randn(200, 8, 4)
    data = [(x, (x.sum(1, keepdim=True), n)) for n, x in enumerate(inputs, 1)]

    def loss(outputs, targets):
        return faults.get(targets[1], lambda same: same)(F.mse_loss(outputs, targets[0]))

    rules = [fl.Optimize("*", optimizer), fl.Freeze("0")]
    result = fl.fit(model, rules, data, loss, steps=steps, progress=False, **options)
    return result, model


def times(factor):
    return lambda loss: loss * factor


def with_infinite_slope(loss):
    return loss + (loss - loss.detach()).sqrt()


def spikes(folder):
    return {line["step"]: line["spike"]["action"] for line in metrics(folder) if "spike" in line}


def largest_stored(folder):
    tensors = (t for path in folder.rglob("*.safetensors") for t in load_file(path).values())
    return max(t.abs().nan_to_num(torch.inf).max() for t in tensors if t.is_floating_point())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        (times(1e9), {15: "scaled down"}),
        (times(torch.inf), {14: "skipped"}),
        (with_infinite_slope, {14: "skipped"}),
    ],
)
def test_a_wild_update_is_survived_reported_and_recorded(tmp_path, cli, optimizer, fault, logged):
    healthy, _ = line_fit((), OPTIMIZERS[optimizer])
    with pytest.warns(fl.FrostlineWarning, match=f"In update 15 .* was {min(logged.values())}"):
        result, _ = line_fit({15: fault}, OPTIMIZERS[optimizer], out=tmp_path)
    assert (result.steps, result.spikes, spikes(tmp_path)) == (40, 1, logged)
    assert result.loss < 2 * healthy.loss
    assert largest_stored(tmp_path) < 100
    assert cli("verify", tmp_path).status == 0


def test_it_can_be_turned_off_and_an_engine_never_has_it():
    result, model = line_fit({15: times(1e9)}, steps=15, spike_guard=False)
    assert result.spikes == 0 and model[1].weight.abs().max() > 1e5
    engine = fl.Engine(layer := nn.Linear(4, 1), [TRAIN_ALL])
    for factor in [1] * 14 + [1e9]:
        engine.backward(engine(torch.randn(8, 4)).square().mean() * factor)
        engine.step()
    assert layer.weight.abs().max() > 1e5


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_healthy_run_keeps_every_bit_through_a_thaw(optimizer):
    def run(spike_guard):
        torch.manual_seed(0)
        model = net()
        rules = [fl.Optimize("*", OPTIMIZERS[optimizer]), fl.Freeze("stem", "body", until=15)]
        how = {"steps": 30, "progress": False, "spike_guard": spike_guard}
        return fl.fit(model, rules, batches(5), F.cross_entropy, **how).spikes, state(model)

    assert run(True) == run(False)


@pytest.mark.parametrize("scale", [1e3, 1e12])
def test_a_batch_that_wrecks_the_statistics_is_skipped_whole(scale):
    def run(data):
        torch.manual_seed(0)
        model = net()
        result = fl.fit(model, [TRAIN_ALL], data, F.cross_entropy, epochs=1, progress=False)
        return result.spikes, state(model)

    data = batches(6)
    wild = (data[0][0] * scale, data[0][1])
    assert run([*data[:3], wild, *data[3:]]) == (1, run(data)[1])


@pytest.mark.parametrize("stop", [13, 15, 17])
def test_a_resumed_run_decides_alike(tmp_path, stop):
    faults = {15: times(1e9), 16: times(torch.nan), 20: times(300)}
    whole, wanted = line_fit(faults, out=tmp_path / "whole")
    line_fit(faults, steps=stop, out=tmp_path / "parts")
    resumed, got = line_fit(faults, out=tmp_path / "parts", resume=True)
    assert state(got) == state(wanted)
    assert resumed.spikes == whole.spikes == 3
    assert spikes(tmp_path / "parts") == spikes(tmp_path / "whole")


def on_one_rank(rank, accumulate):
    warnings.filterwarnings("ignore", "In update")
    faults = {30: times(1e9), 41: times(torch.inf), 52: with_infinite_slope}
    result, model = line_fit(faults, accumulate=accumulate)
    return result.spikes, model.state_dict()


def test_all_ranks_decide_alike_and_as_one_process_does():
    first, second = results(2, on_one_rank, 1)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, on_one_rank(0, 2))
    assert first[0] == 3


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"faults": dict.fromkeys(range(12, 99), times(torch.inf))}, "10 of the last 21 updates"),
        ({"faults": dict.fromkeys(range(12, 99, 2), times(1e9))}, "10 of the last 25 updates"),
        ({"optimizer": fl.SGD(lr=lambda step: 0.02 if step < 11 else 40)}, "diverged"),
        ({"optimizer": fl.Adam(lr=lambda step: 0.02 if step < 11 else 1e13)}, "has reached"),
    ],
)
def test_a_run_that_diverges_stops_and_keeps_a_sound_checkpoint(tmp_path, cli, how, cause):
    with pytest.raises(TrainingError, match=cause) as stopped:
        line_fit(**how, steps=150, out=tmp_path, checkpoint_every=1, keep=1)
    sound = min((tmp_path / "checkpoints").iterdir())
    assert str(stopped.value).endswith(f"{sound}.") and sound.stem[-2:] in ("11", "12")
    assert largest_stored(tmp_path) < 1e12
    assert metrics(tmp_path)[-1]["step"] < 50
    assert cli("verify", tmp_path, "--json").data["state"] == "unfinished"


def test_the_command_stops_with_status_1_and_a_short_message(tiny, cli):
    text = tiny.cfg.read_text().replace("max_batches=6", "max_batches=300")
    tiny.cfg.write_text(text.replace("learning_rate=0.01", "learning_rate=4000"))
    done = cli(*tiny.train, "--out", tiny.run, "--checkpoint-every", 1)
    message = done.err.splitlines()[-1].replace(str(tiny.run), "")
    assert done.status == 1 and "has diverged" in message and len(message) < 350
    assert largest_stored(tiny.run) < 1e12


def test_a_gradient_that_grows_for_good_is_let_through_in_the_end():
    faults = dict.fromkeys(range(15, 99), times(1000))
    result, _ = line_fit(faults, OPTIMIZERS["adam"], steps=60)
    assert result.steps == 60 and 0 < result.spikes < 6


def test_adam_forgets_a_wild_first_update(tmp_path):
    healthy, _ = line_fit((), OPTIMIZERS["adam"])
    result, _ = line_fit({1: times(1e12)}, OPTIMIZERS["adam"], out=tmp_path)
    assert spikes(tmp_path) == {2: "made with a new optimizer state"}
    assert result.loss < 2 * healthy.loss and largest_stored(tmp_path) < 100


def rare_class():
    x = torch.randn(200, 16, 8)
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(100.0))
    return x, (x[..., :1] > 2.3).float(), loss, [fl.Optimize("*", fl.SGD(0.003, momentum=0.9))]


def raw_targets():
    x = torch.randn(200, 16, 8)
    return x, 3e5 + 1e5 * x[..., :1], F.mse_loss, [fl.Optimize("*", fl.Adam(lr=0.1))]


def raw_inputs_and_a_thaw():
    x = torch.randn(20, 16, 8)
    rules = [fl.Optimize("*", fl.Adam()), fl.Freeze("0", until=10)]
    return 1e4 * x, x[..., :1], F.l1_loss, rules


@pytest.mark.parametrize("case", [rare_class, raw_targets, raw_inputs_and_a_thaw])
def test_large_gradients_that_belong_to_the_data_are_left_alone(case):
    x, y, loss, rules = case()

    def run(spike_guard):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        how = {"epochs": 1, "progress": False, "spike_guard": spike_guard}
        fl.fit(model, rules, list(zip(x, y, strict=True)), loss, **how)
        return state(model)

    assert run(True) == run(False)
