import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import frostline as fl
from frostline.integrations.transformers import FreezeCallback
from tests.support import batches, block, changed, saved_bytes, scramble, state

DATA = batches(4)
SAMPLES = [{"x": x, "labels": y} for batch in DATA for x, y in zip(*batch, strict=True)]
WORDS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(64).reshape(16, 4) % 11]


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """The Trainer's own calls would take half of these tests' time."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = scramble(block(3, 4))
        self.head = nn.Linear(4 * 64, 3)

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.head(self.backbone(x).flatten(1)), labels)}


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return range(len(self.train_dataset))


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 4}
    config = BertConfig(vocab_size=11, num_hidden_layers=1, num_attention_heads=2, **sizes)
    return BertForMaskedLM(config).eval()


def make_trainer(folder, model, *callbacks, optimizer=None, **options):
    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": 4, "num_train_epochs": 3, "max_grad_norm": 0}
    settings |= {"learning_rate": 0.01, "weight_decay": 0.1, "lr_scheduler_type": "constant"}
    settings |= {"optim": "adamw_torch", "eval_strategy": "epoch", "dataloader_pin_memory": False}
    data = SAMPLES if isinstance(model, Classifier) else WORDS
    return InOrder(
        model,
        TrainingArguments(str(folder), **settings | options),
        train_dataset=data,
        eval_dataset=data[:4],
        callbacks=list(callbacks),
        optimizers=(optimizer, None),
    )


def oracle(is_frozen, accumulate=1):
    model = Classifier()
    groups = [
        {"params": [p for n, p in model.named_parameters() if kind in n], "weight_decay": decay}
        for kind, decay in (("weight", 0.1), ("bias", 0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    for index, batch in enumerate(DATA * 3):
        trains = not is_frozen(index // accumulate)
        model.backbone.requires_grad_(trains).train(trains)
        (model(*batch)["loss"] / accumulate).backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return state(model)


def test_the_audit_finds_that_the_trainer_undoes_eval(tmp_path):
    model = Classifier()
    model.backbone.requires_grad_(False).eval()
    before = state(model)
    with fl.audit(model) as found:
        make_trainer(tmp_path, model).train()
    assert set(found.leaks) == {name for name in changed(model, before) if "backbone" in name}
    assert [leak.cause for leak in found.leaks.values()] == ["statistics"] * 3


def test_the_audit_finds_a_tie_dropout_and_a_thaw_that_comes_too_late(tmp_path):
    class Thaw(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            model.bert.encoder.requires_grad_(True)

    model = bert()
    model.bert.requires_grad_(False)
    model.cls.requires_grad_(True)
    with fl.audit(model) as found:
        make_trainer(tmp_path, model, Thaw()).train()
    names = {cause: set() for cause in ("tied", "dropout", "no_optimizer")}
    for warning in found.warnings:
        names[warning.cause].add(warning.name)
    assert names["tied"] == {"bert.embeddings.word_embeddings.weight"}
    assert "bert.encoder.layer.0.output.dropout" in names["dropout"]
    assert names["no_optimizer"] == {n for n, _ in model.named_parameters() if "encoder" in n}


@pytest.mark.parametrize("make", [Classifier, bert])
def test_the_audit_finds_nothing_in_full_training(make, tmp_path):
    options = {"warmup_steps": 2, "lr_scheduler_type": "linear", "max_grad_norm": 0.1}
    with fl.audit(model := make()) as found:
        make_trainer(tmp_path, model, optim="adamw_torch_fused", **options).train()
    assert not found.leaks and not found.warnings


@pytest.mark.parametrize(
    ("timing", "frozen", "accumulate"),
    [
        ({}, range(12), 1),
        ({"until": 4}, range(4), 1),
        ({"since": 1, "until": 3}, (1, 2), 2),
        ({"when": lambda step: step % 3 == 1}, (1, 4, 7, 10), 1),
    ],
)
def test_it_matches_plain_pytorch(timing, frozen, accumulate, tmp_path):
    model, callback = Classifier(), FreezeCallback(fl.Freeze("backbone", **timing))
    with fl.assert_frozen(model):
        make_trainer(tmp_path, model, callback, gradient_accumulation_steps=accumulate).train()
    assert state(model) == oracle(frozen.__contains__, accumulate)
    assert all(p.requires_grad for p in model.parameters()) and model.train().backbone.training


def test_resuming_before_and_after_a_thaw(tmp_path):
    rule, want = fl.Freeze("backbone", since=2, until=6), oracle(lambda step: 2 <= step < 6)
    saving = {"save_strategy": "steps", "save_steps": 3}
    make_trainer(tmp_path, Classifier(), FreezeCallback(rule), **saving).train()
    for step in (3, 9):
        trainer = make_trainer(tmp_path, Classifier(), FreezeCallback(rule))
        trainer.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert state(trainer.model) == want


def test_a_real_model_with_recomputation(tmp_path):
    model = bert()
    before = state(model)
    rules = fl.Freeze("bert.embeddings", "cls.predictions.decoder.weight"), fl.Freeze("*.attention")
    with fl.assert_frozen(model):
        make_trainer(tmp_path, model, FreezeCallback(*rules), activation_checkpointing=True).train()
    kept = {n for n in before if "embeddings" in n or "attention" in n or "decoder.weight" in n}
    assert changed(model, before) == before.keys() - kept


def test_a_new_trainer_takes_over_after_an_interrupt(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Classifier()
    with model.head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        make_trainer(tmp_path, model, FreezeCallback(fl.Freeze("backbone"))).train()
    assert torch.backends.mha.get_fastpath_enabled()
    make_trainer(tmp_path, model, FreezeCallback(fl.Freeze("backbone", until=4))).train()
    assert state(model) == oracle(lambda step: step < 4)


def test_refusals(tmp_path):
    thaw, model = fl.Freeze("backbone", until=2), Classifier()
    before = state(model)
    with pytest.raises(fl.FrostlineError, match="one tied tensor"):
        make_trainer(tmp_path, bert(), FreezeCallback(fl.Freeze("bert"))).train()
    head_only = torch.optim.SGD(model.head.parameters())
    with pytest.raises(fl.FrostlineError, match="no optimizer holds it"):
        make_trainer(tmp_path, model, FreezeCallback(thaw), optimizer=head_only).train()
    for key, way in (("fsdp", "FSDP"), ("deepspeed", "DeepSpeed")):
        trainer = make_trainer(tmp_path, model, FreezeCallback(thaw))
        setattr(trainer.args, key, True)  # Neither can be set up on a CPU.
        trainer.args.fsdp_config = {"version": 1}
        with pytest.raises(fl.FrostlineError, match=f"under {way}"):
            trainer.callback_handler.on_init_end(trainer.args, trainer.state, trainer.control)
    with pytest.raises(fl.FrostlineError, match="a second one"):
        make_trainer(tmp_path, model, FreezeCallback(thaw), FreezeCallback(thaw)).train()
    assert state(model) == before


def test_the_trainers_checkpointing_stays_on_in_frozen_blocks(tmp_path):
    def saved(*callbacks):
        model = bert()
        model.bert.encoder.requires_grad_(bool(callbacks))
        model.activation_checkpointing_enable()
        trainer = make_trainer(tmp_path, model, *callbacks, max_steps=1, eval_strategy="no")
        return saved_bytes(trainer.train)[0]

    assert saved(FreezeCallback(fl.Freeze("bert.encoder"))) <= saved()


def test_embedding_noise_is_kept_on_request_and_else_named(tmp_path):
    def head(noise, **how):
        torch.manual_seed(0)
        model, callback = (
            bert(),
            FreezeCallback(fl.Freeze("bert.embeddings", "*.decoder.weight", **how)),
        )
        options = {"max_steps": 2, "eval_strategy": "no", "neftune_noise_alpha": noise}
        make_trainer(tmp_path, model, callback, **options).train()
        return state(model.cls)

    with pytest.warns(fl.FrostlineWarning, match="noise.*dropout=True"):
        head(15)
    assert head(15, dropout=True) != head(None, dropout=True)
