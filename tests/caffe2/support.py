"""Reading the reference cases, and the parts of scripts that several tests share."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from frostline.caffe2 import brew, core, optimizer, scope, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.optimizer_context import UseOptimizer

CASES = Path(__file__).parents[1] / "fixtures" / "caffe2"


class Case:
    def __init__(self, name):
        self.folder = CASES / name
        self.spec = json.loads((self.folder / "case.json").read_text())
        data = self.folder / "data.safetensors"
        self.tensors = load_file(data) if data.exists() else {}

    def under(self, prefix):
        start = f"{prefix}/"
        return {k.removeprefix(start): v for k, v in self.tensors.items() if k.startswith(start)}

    def check(self, got, want, label=""):
        assert np.shape(got) == np.shape(want), label
        np.testing.assert_allclose(got, want, err_msg=label, **self.spec["tolerance"])

    def make(self, model, part, overrides=None):
        """Make the calls listed under `part`. `overrides` has further keywords, by call."""
        made = {
            name: getattr(optimizer, given["class"])(*given["args"], **given["kwargs"])
            for name, given in self.spec.get("optimizers", {}).items()
        }
        for call in self.spec[part]:
            with ExitStack() as stack:
                for names in call.get("use_optimizer", ()):
                    is_one = isinstance(names, str)
                    chosen = made[names] if is_one else {k: made[v] for k, v in names.items()}
                    stack.enter_context(UseOptimizer(chosen))
                kwargs = call["kwargs"] | (overrides or {}).get(call["call"], {})
                result = _call(model, call["call"], call["args"], kwargs)
        return result

    def model(self):
        """The training model of a `net` case, with its start values in the workspace."""
        model = ModelHelper("train")
        self.make(model, "layers")
        model.AddGradientOperators(self.spec["losses"])
        self.make(model, "train")
        workspace.RunNetOnce(model.param_init_net)
        feed(**self.under("init"))
        return model


def _call(model, name, args, kwargs):
    home, _, function = name.rpartition(".")
    if home == "model":
        return getattr(model, function)(*args, **kwargs)
    found = getattr({"brew": brew, "optimizer": optimizer}[home], function) if home else None
    return (found or add_l1_normalization_bn)(model, *args, **kwargs)


def feed(**blobs):
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class SparsityBuilder(optimizer.Optimizer):
    """As scripts write it: without the base constructor, and with the older name of a field."""

    def __init__(self, strength):
        self.strength = strength

    def _run(self, net, param_init_net, param_info):
        device = scope.CurrentDeviceScope()
        where = f"{device.device_type}_{device.cuda_gpu_id}"
        one = param_init_net.ConstantFill([], f"ONE_{where}", shape=[1], value=1.0)
        strength = param_init_net.ConstantFill([], f"L1_{where}", shape=[1], value=self.strength)
        assert not isinstance(param_info.grad, core.GradientSlice)
        sign = net.Sign([param_info.blob], [f"{param_info.blob}_sign"])
        net.WeightedSum([param_info.grad, one, sign, strength], param_info.grad)


def add_l1_normalization_bn(model, sparse_scale):
    builder, devices = SparsityBuilder(sparse_scale), optimizer._get_param_to_device(model)
    model.Validate()
    builder.add_lr_multiplier(None)
    for info in model.GetOptimizationParamInfo():
        if info.blob in model.weights and info.name.endswith("bn_s"):
            with core.DeviceScope(optimizer.get_param_device(info.name, info.grad, devices)):
                builder(model.net, model.param_init_net, info)
