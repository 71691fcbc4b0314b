"""The ledgers that the callbacks write, as `verify` and the other commands read them."""

import gc
import hashlib
import json
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers import TrainerCallback

import frostline as fl
from frostline.integrations import lightning, transformers
from tests.integrations import test_lightning, test_transformers
from tests.integrations.test_transformers import Classifier, make_trainer
from tests.support import FIXTURES, state

pytestmark = [
    test_lightning.pytestmark,
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists"),
]
THAW = fl.Freeze("backbone", until=6)


@pytest.fixture(autouse=True)
def _quick_and_here(monkeypatch, tmp_path):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    monkeypatch.chdir(tmp_path)


class After(TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_begin(self, args, state, control, model, **_):
        self.act(state.global_step, model)


class Scored(test_lightning.Classifier):
    def training_step(self, batch, index=0):
        self.log("train_loss", loss := super().training_step(batch))
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", super().training_step(batch))


def under_transformers(*rules, act=lambda step, model: None, resume=None, start=None):
    model, callback = Classifier(), transformers.FreezeCallback(*rules, ledger="run")
    start and start(model)
    trainer = make_trainer(
        "saved", model, callback, After(act), save_strategy="steps", save_steps=4, logging_steps=2
    )
    trainer.train(resume and f"saved/checkpoint-{resume}")
    return model


def under_lightning(*rules, act=lambda step, model: None, resume=None, start=None):
    model, callback = Scored(), lightning.FreezeCallback(*rules, ledger="run")
    start and start(model)
    saving = ModelCheckpoint("saved", "{step}", save_top_k=-1, enable_version_counter=False)
    acting = LambdaCallback(on_train_batch_start=lambda t, model, *_: act(t.global_step, model))
    path = resume and f"saved/step={resume}.ckpt"
    test_lightning.fit(model, callback, saving, acting, resume=path)
    return model


def stop_at(when, error=RuntimeError):
    def act(step, model):
        if step == when:
            raise error("stopped")

    return act


def lines(name):
    return [json.loads(line) for line in Path(f"run/{name}.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def facts(cli, *keys):
    found = cli("verify", "run", "--json").data
    return tuple(found[key] for key in ("ok", "state", *keys))


both = pytest.mark.parametrize("train", [under_transformers, under_lightning])


@both
def test_a_whole_run_is_verified_and_every_command_has_an_answer(train, cli, tmp_path):
    model = train(fl.Freeze("backbone.0"), fl.Freeze("backbone.1", until=6))
    keys = "last_step", "frozen_throughout", "frozen_for_a_time", "moved"
    assert facts(cli, *keys) == (True, "finished", 12, 2, 5, 7)
    end = lines("ledger")[-1]
    hashed = {name: hashlib.sha256(raw).hexdigest() for name, raw in state(model).items()}
    assert end["frozen"] | end["free"] == hashed
    before = contents(tmp_path / "run")
    assert set(before) == {"run.json", "ledger.jsonl", "metrics.jsonl"}

    with pytest.raises(fl.FrostlineError, match="already holds a run"):
        train(THAW)
    with pytest.raises(fl.FrostlineError, match="began with other tensors frozen"):
        train(THAW, resume=4)
    assert contents(tmp_path / "run") == before

    (run,) = cli("compare", "run", "--json").data["runs"]
    assert (run["frozen_parameters"], run["trainable_parameters"]) == (112, 779)
    assert [score["last_step"] for score in run["scores"].values()] == [12]
    assert run["seconds"] > 0 and run["validation_data"]["fingerprint"]
    for command in ("eval run", "export run", "diff run run", "predict run --text a"):
        refused = cli(*command.split())
        assert refused.status == 2 and "holds only the ledger" in refused.err


@both
def test_a_run_that_failed_is_unfinished_and_resumes_from_any_checkpoint(train, cli):
    with pytest.raises(RuntimeError, match="stopped"):
        train(THAW, act=stop_at(9))
    assert facts(cli) == (True, "unfinished")
    with pytest.raises(RuntimeError, match="stopped"):
        train(THAW, act=stop_at(5), resume=4)
    model = train(THAW, resume=8)  # The last attempt had abandoned this one, and had not thawed.
    assert facts(cli, "resumed", "last_step") == (True, "finished", 2, 12)
    if train is under_lightning:
        assert state(model) == state(test_lightning.oracle(lambda step: step < 6)[0])
    else:
        assert state(model) == test_transformers.oracle(lambda step: step < 6)
    logged = [line["step"] for line in lines("metrics") if "loss" in line]
    assert logged == sorted(set(logged))


@both
@pytest.mark.parametrize("when", [1, 5])
def test_a_write_before_a_checkpoint_or_a_thaw_is_a_breach(train, when, cli):
    def write(step, model):
        model.backbone[0].bias.data += step == when

    with pytest.raises(fl.FrozenChangedError):
        train(THAW, act=write)
    verdict = cli("verify", "run")
    assert verdict.status == 1 and "BREACH" in verdict.out and "backbone.0.bias" in verdict.out
    assert cli("compare", "run", "--json").data["runs"][0]["state"] == "breach"


@both
def test_a_freeze_at_the_last_step_and_a_flag_set_by_hand_are_no_damage(train, cli):
    def flags(step, model):
        model.head.requires_grad_(step not in (2, 3))

    train(fl.Freeze("backbone.0", since=12), fl.Freeze("backbone.1", since=4), act=flags)
    assert facts(cli, "frozen_for_a_time") == (True, "finished", 7)


def test_an_interrupt_under_lightning_is_called_so(cli, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore later ones.
    with pytest.raises(SystemExit):
        under_lightning(THAW, act=stop_at(3, KeyboardInterrupt))
    assert facts(cli, "last_step") == (True, "interrupted", 3)


def test_lightning_may_train_on_with_the_same_trainer(cli):
    model = Scored()
    trainer = test_lightning.fit(model, lightning.FreezeCallback(THAW, ledger="run"), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, torch.utils.data.DataLoader(test_lightning.DATA, batch_size=None))
    assert facts(cli, "last_step", "resumed") == (True, "finished", 8, 1)


def test_the_checkpoint_of_another_run_is_refused(cli):
    under_transformers(THAW)
    shutil.move("run", "first")
    under_transformers(THAW, start=lambda model: model.head.bias.data.add_(1))
    shutil.rmtree("run")
    shutil.move("first", "run")
    with pytest.raises(fl.FrostlineError, match=r"head\.\w+.* is not what it recorded"):
        under_transformers(THAW, resume=4)
    shutil.rmtree("run")
    under_transformers(THAW, resume=8)  # A new ledger vouches only for what it has seen.
    assert facts(cli, "first_step", "last_step") == (True, "finished", 8, 12)


@pytest.mark.parametrize("is_tampered", [False, True])
def test_loading_the_best_model_is_no_breach_but_hides_none(is_tampered, cli):
    class Tamper(TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            model.backbone[0].bias.data += is_tampered

    model = Classifier()
    rules = fl.Freeze("backbone.0"), fl.Freeze("backbone.1", since=6)
    best = {"load_best_model_at_end": True, "save_strategy": "epoch", "greater_is_better": True}
    callback = transformers.FreezeCallback(*rules, ledger="run")
    trainer = make_trainer("saved", model, Tamper(), callback, **best)
    if is_tampered:
        with pytest.raises(fl.FrozenChangedError):
            trainer.train()
    else:
        trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-4")
    assert facts(cli)[0] != is_tampered


def test_only_rank_0_writes(monkeypatch, tmp_path):
    monkeypatch.setattr(pl.Trainer, "is_global_zero", False)
    monkeypatch.setattr("transformers.Trainer.is_world_process_zero", lambda _: False)
    test_lightning.fit(Scored(), lightning.FreezeCallback(THAW, ledger="run"), max_epochs=1)
    callback = transformers.FreezeCallback(THAW, ledger="run")
    make_trainer("saved", Classifier(), callback, max_steps=1).train()
    assert not (tmp_path / "run").exists()


def test_a_stored_ledger_is_still_verified_and_reported(cli, tmp_path):
    shutil.copytree(FIXTURES / "formats" / "callback-2", "run")
    assert facts(cli, "last_step", "frozen_for_a_time") == (True, "finished", 12, 7)
    report = cli("report", "run", "--json").data
    assert report["ok"] and not any("damaged" in line for line in report["missing"])
