"""Other trainers and `torch.compile` on an accelerator. Their imports take many seconds."""

import os
from unittest import mock

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

import frostline as fl
from tests.integrations import test_lightning, test_transformers
from tests.support import TRAIN_ALL, batches, net

pytestmark = test_lightning.pytestmark


class AnyAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def with_trainer(device, folder, rule):
    model, callback = test_transformers.Classifier(), test_transformers.FreezeCallback
    with (
        mock.patch.object(hf.TrainingArguments, "device", property(lambda s: _set_up(s, device))),
        mock.patch.object(accelerate.Accelerator, "device", device),
    ):
        test_transformers.make_trainer(folder, model, callback(rule, ledger=folder)).train()
    return model


def _set_up(arguments, device):
    return arguments._setup_devices and device


def with_lightning(device, folder, rule):
    model, callback = test_lightning.Classifier(), test_lightning.FreezeCallback
    strategy = SingleDeviceStrategy(device, accelerator=AnyAccelerator())
    test_lightning.fit(model, callback(rule, ledger=folder), accelerator="auto", strategy=strategy)
    return model


@pytest.mark.parametrize("train", [with_trainer, with_lightning])
def test_a_callback_freezes_and_keeps_a_ledger(device, cli, train, tmp_path):
    before, places = test_transformers.Classifier().backbone.state_dict(), set()
    with (
        mock.patch.dict(os.environ),
        torch.nn.modules.module.register_module_forward_hook(
            lambda _, __, output: places.add(getattr(output, "device", device))
        ),
    ):
        model = train(device, tmp_path, fl.Freeze("backbone"))
    after = model.backbone.state_dict()
    assert places == {device} and all(torch.equal(after[n].cpu(), t) for n, t in before.items())
    assert cli("verify", tmp_path).status == 0


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_what_trains_can_be_captured(device):
    def train(model, **options):
        engine = fl.Engine(model, [TRAIN_ALL, fl.Freeze("stem")], device=device, **options)
        for x, y in batches(2):
            engine.backward(F.cross_entropy(engine(x), y.to(device)))
            engine.step()
        return model.state_dict()

    model, twin = net(), net()
    twin.load_state_dict(model.state_dict())
    got, wanted = train(model, compile="eager"), train(twin)
    torch.testing.assert_close(*({n: t.cpu() for n, t in s.items()} for s in (got, wanted)))
