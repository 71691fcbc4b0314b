import copy
import os
import pickle
import socket

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)
from torch import nn
from torch.utils.data import DataLoader

import frostline as fl
from frostline.integrations.lightning import FreezeCallback
from tests.support import TRAIN_ALL, batches, block, changed, scramble, state

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec.*:FutureWarning",
)

DATA = batches(4)
STATISTICS = {f"backbone.1.{k}" for k in ("running_mean", "running_var", "num_batches_tracked")}


def adamw(parameters):
    return torch.optim.AdamW([p for p in parameters if p.requires_grad], lr=0.01, weight_decay=0.1)


class Classifier(pl.LightningModule):
    """Like many, it has no `forward`."""

    def __init__(self, optimizers=lambda model: adamw(model.parameters())):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = scramble(block(3, 4))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(4 * 64, 3))
        self.make_optimizers = optimizers

    def training_step(self, batch, index=0):
        return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def validation_step(self, batch, index):
        self.training_step(batch)

    def configure_optimizers(self):
        return self.make_optimizers(self)


def fit(model, *callbacks, resume=None, **options):
    settings = {"max_epochs": 3, "accelerator": "cpu", "logger": False}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False}
    settings |= {"enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks)}
    trainer = pl.Trainer(callbacks=list(callbacks), **settings | options)
    loaders = (DataLoader(data, batch_size=None) for data in (DATA, DATA[:1]))
    trainer.fit(model, *loaders, ckpt_path=resume)
    return trainer


def oracle(is_frozen, accumulate=1, stats="stored"):
    model = Classifier()
    optimizer = model.configure_optimizers()
    for index, batch in enumerate(DATA * 3):
        frozen = is_frozen(index // accumulate)
        model.backbone.requires_grad_(not frozen).train(not frozen or stats != "stored")
        model.backbone[1].track_running_stats = not frozen or stats != "batch"
        (model.training_step(batch) / accumulate).backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer


def test_the_audit_finds_what_backbone_finetuning_leaves_training():
    model = Classifier(lambda model: adamw(model.head.parameters()))
    before = state(model)
    with fl.audit(model) as found:
        fit(model, BackboneFinetuning(unfreeze_backbone_at_epoch=10))
    assert set(found.leaks) == STATISTICS == {n for n in changed(model, before) if "backbone" in n}
    assert {warning.cause for warning in found.warnings} == {"batch", "no_optimizer"}

    model = Classifier()
    with fl.audit(model, frozen="backbone") as found:
        fit(model, BackboneFinetuning(unfreeze_backbone_at_epoch=10))
    assert set(found.leaks) == {*STATISTICS, "backbone.1.weight", "backbone.1.bias"}


def test_the_audit_finds_that_train_bn_false_still_normalises_by_the_batch():
    class WithoutNorms(BackboneFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.backbone, train_bn=False)

    model = Classifier()
    with fl.audit(model) as found:
        fit(model, WithoutNorms(unfreeze_backbone_at_epoch=2, train_bn=False))
    assert not found.leaks
    assert {warning.name: warning.cause for warning in found.warnings} == {
        "backbone.1": "batch",
        "backbone.1.weight": "no_optimizer",  # It thaws the norms, and leaves them out.
        "backbone.1.bias": "no_optimizer",
    }


@pytest.mark.parametrize(
    ("timing", "frozen", "accumulate"),
    [
        ({}, range(12), 1),
        ({"until": 4}, range(4), 1),  # Thaws just after a validation.
        ({"since": 1, "until": 3}, (1, 2), 2),
        ({"when": lambda step: step % 3 == 1}, (1, 4, 7, 10), 1),
    ],
)
def test_it_matches_plain_pytorch(timing, frozen, accumulate):
    model, callback = Classifier(), FreezeCallback(fl.Freeze("backbone", **timing))
    with fl.assert_frozen(model):
        trainer = fit(model, callback, accumulate_grad_batches=accumulate)
    twin, optimizer = oracle(frozen.__contains__, accumulate)
    assert state(model) == state(twin)
    got, want = (o.state_dict()["state"] for o in (trainer.optimizers[0], optimizer))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    for module in model.modules():
        assert module.training and not {"train", "_call_impl"} & vars(module).keys()


@pytest.mark.parametrize("stats", ["batch", "adapt"])
def test_other_statistics(stats):
    model = Classifier()
    fit(model, FreezeCallback(fl.Freeze("backbone", until=6, stats=stats)))
    assert state(model) == state(oracle(lambda step: step < 6, stats=stats)[0])


@pytest.mark.parametrize("dropout", [False, True])
def test_a_frozen_part_is_a_fixed_function_whatever_the_loop_does(dropout):
    class Unruly(Classifier):
        def training_step(self, batch, index=0):
            self.train(self.training)
            self.table(batch[1])
            twins = copy.deepcopy(self.backbone), pickle.loads(pickle.dumps(self.backbone))
            assert all(twin.train()(batch[0]).any() and twin.training for twin in twins)
            if self.training:
                assert torch.equal(self.backbone(batch[0]), self.backbone(batch[0])) != dropout
            return super().training_step(batch)

    model = Unruly()
    model.table = nn.Embedding(3, 4, max_norm=0.1)
    model.backbone.append(nn.Dropout())
    before = state(model)
    fit(model, FreezeCallback(fl.Freeze("backbone", "table", dropout=dropout)), max_epochs=1)
    assert changed(model, before) == {"head.1.weight", "head.1.bias"}


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("step", [4, 8])
def test_resuming_before_and_after_a_thaw(step, tmp_path):
    rule = fl.Freeze("backbone", since=2, until=6)
    saving = ModelCheckpoint(tmp_path, "last")
    fit(Classifier(), FreezeCallback(rule), saving, max_epochs=step // 4)
    fit(model := Classifier(), FreezeCallback(rule), resume=tmp_path / "last.ckpt")
    assert state(model) == state(oracle(lambda step: 2 <= step < 6)[0])


def test_a_write_from_outside_stops_the_run_and_the_model_is_handed_back():
    model = Classifier()
    average = LambdaCallback(on_train_batch_end=lambda *_: model.backbone[0].bias.data.mul_(0.9))
    with pytest.raises(fl.FrozenChangedError, match=r"backbone\.0\.bias changed while frozen"):
        fit(model, FreezeCallback(fl.Freeze("backbone")), average)
    assert model.backbone.training and model.backbone[0].bias.requires_grad


@pytest.mark.parametrize(("until", "finds_unused"), [(None, False), (4, True), (4, False)])
def test_distributed_data_parallel(until, finds_unused):
    """One rank is enough for its reducer to wait for a gradient."""
    os.environ.update(LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model, callback = Classifier(), FreezeCallback(fl.Freeze("backbone", until=until))
    strategy = pl.strategies.DDPStrategy(find_unused_parameters=finds_unused)
    options = {"strategy": strategy, "devices": 1, "use_distributed_sampler": False}
    try:
        if until and not finds_unused:
            with pytest.raises(fl.FrostlineError, match="ddp_find_unused_parameters_true"):
                fit(model, callback, **options)
        else:
            fit(model, callback, **options)
            assert state(model) == state(oracle(lambda step: step < (until or 12))[0])
    finally:
        dist.destroy_process_group()
    assert all(parameter.requires_grad for parameter in model.parameters())


class Sharded(pl.strategies.FSDPStrategy):
    """The real one, short of starting processes."""

    def _configure_launcher(self):
        pass

    def setup_environment(self):
        pass


def test_refusals():
    thaw = fl.Freeze("backbone", until=2)

    def refused(words, model, *callbacks, rule=thaw, **options):
        before = state(model)
        with pytest.raises(fl.FrostlineError, match=words):
            fit(model, FreezeCallback(rule), *callbacks, **options)
        assert state(model) == before

    refused("only Freeze rules", Classifier(), rule=TRAIN_ALL)
    refused("rows=", Classifier(), rule=fl.Freeze("head.1", rows=[0]))
    refused("needs a rule", Classifier(), rule=[])
    refused("Nearest names: backbone", Classifier(), rule=fl.Freeze("backbon"))
    refused("no optimizer holds it", Classifier(lambda model: adamw(model.head.parameters())))
    frozen_by_hand = Classifier()
    frozen_by_hand.backbone.requires_grad_(False)
    refused("would never train", frozen_by_hand)
    refused("LBFGS", Classifier(lambda model: torch.optim.LBFGS(model.parameters())))
    refused("beside BackboneFinetuning", Classifier(), BackboneFinetuning())
    refused("beside WeightAveraging", Classifier(), WeightAveraging())
    refused("beside FreezeCallback", Classifier(), FreezeCallback(thaw))
    refused("under Sharded", Classifier(), strategy=Sharded())
    two = Classifier(lambda model: [adamw(part.parameters()) for part in model.children()])
    two.automatic_optimization = False
    refused("several optimizers", two)
