import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import frostline as fl
from tests.support import FIXTURES, TRAIN_ALL, batches, block, net, state

RULES = [
    fl.Optimize("*", fl.AdamW(lambda step: 0.01 / (1 + step))),
    fl.Freeze("stem"),
    fl.Freeze("body", until=4),
    fl.Freeze("neck", since=6, until=8),
    fl.OnThaw("body", warmup_steps=3),
    fl.EMA(decay=0.5),
]


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __len__(self):
        return 13

    def __getitem__(self, index):
        noise = torch.randn(3, 8, 8) + random.random() + np.random.rand()
        return noise * (1 + index / 10), index % 3


class Streamed(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(13).tolist())


DATA = {
    "list": lambda: batches(5),
    "loader": lambda: DataLoader(Noisy(), batch_size=3, shuffle=True),
    "own generator": lambda: DataLoader(
        Noisy(), batch_size=3, shuffle=True, generator=torch.Generator().manual_seed(5)
    ),
    "stream": lambda: DataLoader(Streamed(), batch_size=3),
    "iterator": lambda: iter(batches(30)),
}


def model():
    torch.manual_seed(0)
    made = net()
    made.neck.append(fl.Residual(block(6, 6), survival=0.5))
    made.flat = nn.Sequential(nn.Flatten(), nn.Dropout(0.2))
    return made


def fit(out, steps=9, data=None, rules=RULES, network=None, loss=F.cross_entropy, **options):
    options = {"progress": False, "device": "cpu", "accumulate": 2, "resume": True} | options
    network = network or model()
    data = DATA["loader"]() if data is None else data
    result = fl.fit(network, rules, data, loss, steps=steps, out=out, **options)
    return result, state(network)


def crash_at(call):
    calls = iter(range(10**6))

    def loss(output, target):
        if next(calls) == call:
            raise ZeroDivisionError
        return F.cross_entropy(output, target)

    return loss


def metrics(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": 0, "waiting": 0} for line in lines]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("kind", DATA)
def test_resuming_at_every_update_gives_the_same_bytes(tmp_path, cli, kind):
    whole, wanted = fit(tmp_path / "whole", data=DATA[kind]())
    for steps in range(1, 10):
        result, got = fit(tmp_path / "run", steps, DATA[kind]())
    assert (got, result.loss) == (wanted, whole.loss)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")
    for name in ("final.safetensors", "average.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    ours, theirs = (cli("verify", tmp_path / run, "--json").data for run in ("run", "whole"))
    assert ours["ok"]
    assert ours["skipped"] == theirs["skipped"] != {}
    assert (ours["resumed"], ours["moved"]) == (8, theirs["moved"])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_number_of_workers_changes_nothing(tmp_path):
    def data(**options):
        return DataLoader(Noisy(), batch_size=3, shuffle=True, **options)

    fit(tmp_path, 4, data(num_workers=2))
    assert (
        fit(tmp_path, data=data(num_workers=1, persistent_workers=True))[1]
        == fit(None, resume=False)[1]
    )


def test_a_loader_keeps_the_order_that_it_has_in_a_plain_loop():
    data, seen = DataLoader([(torch.ones(1), n) for n in range(7)], 2, shuffle=True), []

    def loss(output, target):
        seen.append(target.tolist())
        return output.mean()

    fit(None, None, data, [TRAIN_ALL], nn.Linear(1, 1), loss, epochs=3, resume=False, seed=4)
    torch.manual_seed(4)
    assert seen == [target.tolist() for _ in range(3) for _, target in data]


def test_a_crash_loses_only_what_followed_the_checkpoint(tmp_path, cli):
    def validate(engine):
        return {"loss": abs(engine.steps - 3)}

    options = {"checkpoint_every": 2, "validate": validate, "validate_every": 3}
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", loss=crash_at(12), **options)
    with (tmp_path / "run" / "ledger.jsonl").open("a") as ledger:
        ledger.write('{"format": 2, "ev')
    (tmp_path / "run" / "checkpoints" / ".step-00000008.safetensors.partial").write_text("half")
    assert cli("verify", tmp_path / "run", "--json").data["ok"]
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    result, got = fit(moved, **options)
    assert got == fit(tmp_path / "whole", **options)[1]
    assert metrics(moved) == metrics(tmp_path / "whole")
    assert sorted(path.stem[-1] for path in (moved / "checkpoints").iterdir()) == ["3", "8", "9"]
    assert result.best == moved / "checkpoints" / "step-00000003.safetensors"
    assert cli("verify", moved).status == 0


def test_an_overflow_does_not_shift_the_data(tmp_path):
    rules = [TRAIN_ALL, fl.Autocast("float16"), fl.LossScale(2.0**24)]
    fit(tmp_path, 2, rules=rules)
    assert metrics(tmp_path)[0]["loss_scale"] < 2**24
    assert fit(tmp_path, 4, rules=rules)[1] == fit(None, 4, rules=rules, resume=False)[1]


def test_what_is_frozen_is_stored_once(tmp_path, cli):
    fit(tmp_path, 3, checkpoint_every=1, keep=3)
    result, _ = fit(tmp_path, 5, checkpoint_every=1, keep=3)
    (pack,), checkpoints = (sorted((tmp_path / n).iterdir()) for n in ("frozen", "checkpoints"))
    assert {"stem.0.weight", "body.0.weight"} < load_file(pack).keys()
    held = [
        [name in load_file(path) for path in checkpoints]
        for name in ("stem.0.weight", "body.0.weight")
    ]
    assert held == [[False] * 3, [False, False, True]]
    assert cli("diff", checkpoints[-1], result.final, "--json").data["identical"]
    engine = fl.Engine(model(), RULES)
    engine.load(checkpoints[-1])
    with pytest.raises(fl.FrostlineError, match="its frozen tensors are in"):
        engine.load(shutil.copy(checkpoints[-1], tmp_path / "alone"))


@pytest.mark.parametrize("damage", [flip, os.remove, lambda path: os.truncate(path, 50)])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_taken(tmp_path, cli, damage):
    fit(tmp_path, 5, checkpoint_every=2)
    damage(tmp_path / "checkpoints" / "step-00000005.safetensors")
    with pytest.warns(fl.FrostlineWarning, match=r"05\.safetensors is .* back to .*04\.safe"):
        _, got = fit(tmp_path, checkpoint_every=5)
    assert got == fit(None, resume=False)[1]
    assert cli("verify", tmp_path).status == 0


def test_damaged_frozen_tensors_are_mended_if_the_model_has_them(tmp_path, cli):
    fit(tmp_path, 3)
    flip(next((tmp_path / "frozen").iterdir()))
    other = model()
    other.stem[0].bias.data += 1
    with pytest.raises(fl.FrostlineError, match="no checkpoint is whole: frozen/"):
        fit(tmp_path, network=other)
    with pytest.warns(fl.FrostlineWarning, match="written again"):
        fit(tmp_path)
    assert cli("verify", tmp_path).status == 0


def edited(**parts):
    made = model()
    for name, part in parts.items():
        made.set_submodule(name.replace("_", "."), part)
    return made


def hooked():
    made = model()
    made.stem.register_forward_hook(lambda module, args, output: 2 * output)
    return made


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rules": RULES[:-1]}, r"EMA\(.*\) is gone"),
        ({"rules": [*RULES, fl.Freeze("head", since=50)]}, r'Freeze\("head", since=50\) is new'),
        ({"rules": [fl.Optimize("*", fl.AdamW(lambda s: 0.01)), *RULES[1:]]}, "rate of stem.0.w"),
        ({"rules": [TRAIN_ALL, *RULES[1:]]}, "SGD.* is new"),
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"network": lambda: edited(head=nn.Linear(6, 4))}, "layer head was"),
        ({"network": lambda: edited(neck_2=nn.Tanh())}, r"neck.2 was ReLU.* and is Tanh"),
        ({"network": hooked}, "frozen module stem computes something else"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_another_run_is_refused_by_name_and_the_folder_stays_as_it_was(tmp_path, change, words):
    fit(tmp_path, 3)
    before = contents(tmp_path)
    with pytest.raises(fl.FrostlineError, match=words):
        fit(tmp_path, **change | {"network": change.get("network", model)()})
    assert contents(tmp_path) == before


def test_other_data_is_not_used_in_silence(tmp_path):
    fit(tmp_path, 1, batches(6))
    with pytest.warns(fl.FrostlineWarning, match="will differ"):
        fit(tmp_path, 2, batches(6)[1:])


def test_an_engine_names_the_rules_that_changed(tmp_path):
    fl.Engine(net(), [fl.Optimize("*", fl.SGD(0.1))]).save(tmp_path / "saved")
    with pytest.warns(fl.FrostlineWarning, match=r"SGD\(lr=0.2\)\) is new"):
        fl.Engine(net(), [fl.Optimize("*", fl.SGD(0.2))]).load(tmp_path / "saved")


def test_a_changed_header_is_damage(tmp_path):
    engine, path = fl.Engine(net(), [TRAIN_ALL]), tmp_path / "saved"
    engine.save(path)
    path.write_bytes(path.read_bytes().replace(b'steps\\": 0', b'steps\\": 7'))
    with pytest.raises(fl.FrostlineError, match="its header does not match"):
        engine.load(path)


def test_a_breach_outlasts_a_resume(tmp_path, cli):
    network = model()

    def loss(output, target):
        network.stem[0].bias.data.add_(1)
        return F.cross_entropy(output, target)

    fit(tmp_path, 2)
    with pytest.raises(fl.FrozenChangedError):
        fit(tmp_path, network=network, loss=loss)
    fit(tmp_path)
    assert "stem.0.bias was frozen at step 0" in cli("verify", tmp_path).out


def test_a_live_run_keeps_its_folder(tmp_path):
    def validate(engine):
        with pytest.raises(fl.FrostlineError, match="a run is training there now"):
            fit(tmp_path)
        return {"checked": 1}

    assert fit(tmp_path, 1, validate=validate)[0].scores == {"checked": 1}


@pytest.mark.parametrize("write", range(4))
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, cli, write):
    """Each of a checkpoint's syncs fails in turn."""
    fit(tmp_path, 5)
    real, calls = os.fsync, iter(range(-1, 99))

    def fsync(handle):
        if not os.path.isdir(handle) and next(calls) >= write:  # noqa: PTH112
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(handle)

    with mock.patch("os.fsync", fsync), pytest.raises(fl.FrostlineError, match="No space left"):
        fit(tmp_path, checkpoint_every=6)
    assert cli("verify", tmp_path).status == 0
    assert fit(tmp_path)[1] == fit(None, resume=False)[1]


def test_sigterm_finishes_the_update_and_saves(tmp_path):
    def loss(output, target):
        os.kill(os.getpid(), signal.SIGTERM)
        return F.cross_entropy(output, target)

    with pytest.raises(SystemExit) as stop:
        fit(tmp_path, loss=loss)
    assert (stop.value.code, len(metrics(tmp_path))) == (143, 1)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert fit(tmp_path)[1] == fit(None, resume=False)[1]


def test_a_loss_that_is_not_finite_names_its_samples():
    samples = [(torch.full((3, 8, 8), torch.nan if n == 9 else n / 9), 0) for n in range(12)]
    with pytest.raises(fl.FrostlineError, match=r"update 2, on samples 8, 9, 10, 11 of the data"):
        fit(None, data=DataLoader(samples, 4), resume=False)


def test_the_command_resumes(tiny, cli, tmp_path):
    cli(*tiny.train, "--out", tmp_path / "whole")
    first = cli(*tiny.train, "--out", tiny.run, "--steps", 2, "--resume")
    assert "no checkpoint to resume from" in first.err
    text = tiny.cfg.read_text()
    tiny.cfg.write_text(text.replace("activation=leaky", "activation=relu", 1))
    refused = cli(*tiny.train, "--out", tiny.run, "--resume")
    assert refused.status == 2
    assert "line 19 of the network was activation=leaky and is activation=relu" in refused.err
    tiny.cfg.write_text("# A comment moves every line.\n" + text)
    second = cli("train", tiny.cfg, "--data", tiny.data, "--out", tiny.run, "--resume")
    assert "Resuming after update 2." in second.err
    assert "warning" not in second.err
    assert (
        len({(run / "final.weights").read_bytes() for run in (tiny.run, tmp_path / "whole")}) == 1
    )
    assert cli("verify", tiny.run, "--json").data["resumed"] == 1
    assert len({path.stat().st_mode for path in tiny.run.rglob("*.*")}) == 1


@pytest.mark.parametrize("version", ["run-1", "run-2"])
def test_stored_runs_resume(tiny, cli, tmp_path, version):
    run = shutil.copytree(FIXTURES / "formats" / version, tmp_path / "stored")
    assert cli("verify", run).status == 0
    tiny.cfg.write_text((run / "net.cfg").read_text().replace("max_batches=6", "max_batches=8"))
    result = cli("train", tiny.cfg, "--data", tiny.data, "--out", run, "--resume", "--json")
    assert (result.data["steps"], "Resuming after update 6." in result.err) == (8, True)
    assert cli("verify", run, "--json").data["ok"]


def test_a_run_of_epochs_ends_with_its_data_whatever_the_batching(tmp_path):
    fit(tmp_path, 7, batches(5), accumulate=1)
    fit(tmp_path, None, batches(5), accumulate=5, epochs=2)
    assert [line["images"] for line in metrics(tmp_path)] == [4] * 7 + [12]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += self.training
        return x.flatten(1) + self.calls


def test_a_buffer_outside_the_state_dict_and_a_shared_generator_resume_exactly(tmp_path):
    def run(out, steps):
        data = DATA["own generator"]()
        validate = {"validate": lambda _: {"n": len(list(data))}, "validate_every": 2}
        return fit(out, steps, data, network=edited(flat=Counting()), **validate)[1]

    run(tmp_path / "run", 4)
    assert run(tmp_path / "run", 9) == run(tmp_path / "whole", 9)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"rules": [TRAIN_ALL, fl.Freeze("stem", when=lambda step: step < 1)]},
            "answers otherwise",
        ),
        ({"data": [(x, (y + 1) % 3) for x, y in batches(8)]}, "will differ"),
        ({"data": batches(8)[:7]}, "another start or length"),
    ],
)
def test_what_may_be_meant_is_a_warning(tmp_path, change, words):
    given = {"data": batches(8), "rules": [TRAIN_ALL, fl.Freeze("stem", when=lambda step: True)]}
    fit(tmp_path, 2, **given)
    with pytest.warns(fl.FrostlineWarning, match=words):
        fit(tmp_path, 3, **given | change)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    network = model()
    before = state(network)
    with pytest.raises(fl.FrostlineError, match=r"update 1 the gradient of neck.* samples \d"):
        fit(None, network=network, loss=lambda out, _: (0 * out).sqrt().sum(), resume=False)
    assert state(network) == before


@pytest.mark.parametrize("name", ["final.safetensors", "average.safetensors"])
def test_a_kill_as_a_result_is_replaced_is_no_breach(tmp_path, cli, name):
    def replace(path, target):
        if target.name == name:
            raise ZeroDivisionError
        return os.rename(path, target)  # noqa: PTH104

    fit(tmp_path, 2)
    with mock.patch("pathlib.Path.replace", replace), pytest.raises(ZeroDivisionError):
        fit(tmp_path, 4)
    assert cli("verify", tmp_path).status == 0
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, loss=crash_at(0))
    assert (cli("verify", tmp_path).status, list(tmp_path.glob(".*"))) == (0, [])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("dataset", [Noisy, Streamed])
def test_loader_workers_outlast_a_signal_to_every_process(tmp_path, dataset):
    def loss(output, target):
        workers = " ".join(str(worker.pid) for worker in multiprocessing.active_children())
        subprocess.run(["sh", "-c", f"kill -TERM {os.getpid()} {workers}"], check=True)
        return F.cross_entropy(output, target)

    with pytest.raises(SystemExit):
        fit(tmp_path, data=DataLoader(dataset(), 2, num_workers=1), loss=loss, accumulate=6)
    assert [line["images"] for line in metrics(tmp_path)] == [12]


def test_hashing_leaves_a_buffer_free_to_be_resized():
    class Observer(nn.Linear):
        def forward(self, x):
            self.seen.resize_(len(x)).fill_(1)
            return super().forward(x)

    observer = Observer(2, 2)
    observer.register_buffer("seen", torch.zeros(1))
    engine = fl.Engine(observer, [TRAIN_ALL])
    engine.backward(engine(torch.ones(5, 2)).sum())
    engine.step()
    assert observer.seen.tolist() == [1] * 5
