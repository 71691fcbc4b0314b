"""Collects the names that runs store, and that `--resume` compares.

These are the texts of rules, optimizers and schedules, each module's class and `extra_repr`, and
the classes and state keys of optimizers. The functions write into the current directory.
"""

import json
from pathlib import Path

import torch
from torch import nn

import frostline as fl
from frostline import schedules
from frostline.caffe2 import brew, native, optimizer, workspace
from frostline.caffe2.model_helper import ModelHelper
from tests.release import inputs
from tests.release.comparing import tensor_file
from tests.release.playing import succeed

SCHEDULES = {
    "fixed": schedules.fixed(0.1),
    "step": schedules.step(0.1, 3, 0.5),
    "multistep": schedules.multistep(0.1, [2, 5], 0.5),
    "exp": schedules.exp(0.1, 0.9),
    "inv": schedules.inv(0.1, 0.2, 0.75),
    "poly": schedules.poly(0.1, 8, 2.0),
    "sigmoid": schedules.sigmoid(0.1, 4, 0.5),
    "cosine": schedules.cosine(0.1, 8, 0.01),
    "restarts": schedules.restarts(0.1, 4, 2, 0.01),
    "one_cycle": schedules.one_cycle(0.1, 10),
    "warm_up": schedules.warm_up(0.1, 3, 0.2),
    "join": schedules.join(0.1, schedules.exp(0.1, 0.9), at=[4]),
}
_PENALTIES = {"weight_decay": 0.1, "decay_on": "*", "l1": 0.2, "l1_on": fl.role("bias")}
OPTIMIZERS = {
    "SGD": fl.SGD(0.1),
    "SGD in full": fl.SGD(0.1, 0.9, nesterov=True, master=False, **_PENALTIES),
    "SGD decoupled": fl.SGD(0.1, 0.9, weight_decay=0.1, decoupled_weight_decay=True),
    "SGD with the rate inside": fl.SGD(0.1, 0.9, rate_inside=True),
    "Adam": fl.Adam(0.1),
    "Adam in full": fl.Adam(lambda step: 0.1, betas=(0.8, 0.9), eps=1e-6, amsgrad=True),
    "AdamW": fl.AdamW(SCHEDULES["cosine"]),
    "RMSProp": fl.RMSProp(0.1, momentum=0.5, centered=True),
    "AdaGrad": fl.AdaGrad(0.1),
    "AdaDelta": fl.AdaDelta(0.1),
    "YellowFin": fl.YellowFin(),
    "YellowFin in full": fl.YellowFin(0.2, 0.1, beta=0.9, window=5, zero_debias=False, eps=1e-5),
    "Torch": fl.Torch(torch.optim.NAdam, 0.1, eps=1e-6),
}
_SELECTOR = ~(fl.select("a*") | "0..2") & fl.role("weight") | fl.upto("b")
RULES = {
    "Freeze": fl.Freeze("a", "b"),
    "Freeze in full": fl.Freeze(_SELECTOR, since=1, until=5, stats="batch", dropout=True),
    "Freeze of rows": fl.Freeze("a", rows=range(3)),
    "Freeze of listed rows": fl.Freeze("a", rows=[0, 2]),
    "Optimize": fl.Optimize("a", fl.SGD(0.1)),
    "Phase": fl.Phase("p", ["a", "b"], [fl.Optimize("a", fl.Adam(0.1)), fl.Freeze("b")]),
    "Multiply": fl.Multiply("a", lr=2, weight_decay=0.5),
    "Clip": fl.Clip(norm=1.0),
    "Clip in full": fl.Clip("a", norm=1.0, value=0.5),
    "EMA": fl.EMA(),
    "EMA in full": fl.EMA("a", decay=0.9, since=2, until=8),
    "OnThaw": fl.OnThaw("a", reset=True, warmup_steps=3),
    "Autocast": fl.Autocast(torch.bfloat16),
    "LossScale": fl.LossScale(),
    "LossScale in full": fl.LossScale(8, growth_interval=5),
    "StopGradient": fl.StopGradient("a"),
    "StochasticDepth": fl.StochasticDepth("a"),
    "StochasticDepth in full": fl.StochasticDepth("a", 0.8, per_sample=True),
    "AddDropBlock": fl.AddDropBlock("a", 3, 0.1),
    "AddDropBlock in full": fl.AddDropBlock("a", 3, SCHEDULES["exp"], 5, shared=True),
    "thaw_top_down": fl.thaw_top_down("a", "b", every=2),
    "freeze_bottom_up": fl.freeze_bottom_up("a", "b", every=2),
    "layerwise_decay": fl.layerwise_decay("a", "b", factor=0.5),
    "only_norms": fl.only_norms("a"),
    "only_biases": fl.only_biases("a"),
}


def _layers(model):
    return {name: f"{type(m).__name__}({m.extra_repr()})" for name, m in model.named_modules()}


def _checkpoint(path):
    """Return a checkpoint's rules, its optimizers' classes and the names of their state."""
    metadata, tensors = tensor_file(path)
    header = json.loads(metadata["frostline"])
    kept = [*(name for name in tensors if "/optimizer/" in name), *header["state"]]
    state = sorted({name.rsplit("/", 1)[1] for name in kept})
    classes = sorted(set(header["optimizers"].values()))
    return {"rules": header["rules"], "optimizers": classes, "state": state}


def _after_an_update(model, rules, *given):
    engine = fl.Engine(model, rules)
    engine.backward(engine(*given).sum())
    engine.step()
    engine.save("engine.safetensors")
    engine.close()
    return _checkpoint("engine.safetensors")


def _trained(words, out):
    succeed(f"train {words} --steps 1 --out {out} --device cpu")
    return _checkpoint(Path(out, "checkpoints", "step-00000001.safetensors"))


def python():
    """Return the names of what Python's API builds."""
    branch = fl.Residual(nn.Identity(), nn.Identity(), 0.5, True, scaling="test")
    nodes = {"a": (branch, "x"), "b": (fl.DropBlock(3, 0.1, 5, shared=True), "a")}
    switched = fl.Freeze("bias", when=lambda step: False), fl.Freeze("weight", rows=[1])
    every = {name: [fl.Optimize("*", one)] for name, one in OPTIMIZERS.items()}
    every["switches and rows"] = [*every["SGD"], *switched]
    return {
        "schedules": {name: repr(one) for name, one in SCHEDULES.items()},
        "rules": {name: repr(one) for name, one in RULES.items()},
        "layers": _layers(fl.Graph(["x"], nodes, ["b"])),
        "checkpoints": {
            name: _after_an_update(nn.Linear(2, 2), rules, torch.eye(2))
            for name, rules in every.items()
        },
    }


_EVERY_SECTION = """\
[net] width=10 height=10 channels=3 max_batches=10
[crop] crop_width=8 crop_height=8 flip=1
[convolutional] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky
[convolutional] filters=8 size=3 pad=1 groups=2 dilation=2 activation=mish
[shortcut] from=-2 activation=relu
[sam] from=-2
[avgpool]
[scale_channels] from=-2
[maxpool] size=2 stride=2
[upsample] stride=2 scale=0.5
[route] layers=-1,1 groups=2 group_id=1
[reorg] stride=2
[reorg3d] stride=2
[batchnorm]
[activation] activation=swish
[dropout] probability=.2
[dropout] dropblock=1 dropblock_size_abs=1 probability=.1
[convolutional] filters=6 activation=linear
[yolo] mask=0 num=1 classes=1 anchors=2,2
[route] layers=-2
[region] num=1 classes=1 coords=4 softmax=1 anchors=1,1
"""
_DENSE_SECTIONS = """\
[net] width=2 height=2 channels=3
[connected] output=4 batch_normalize=1 activation=relu
[connected] output=4 activation=linear
[softmax] groups=2 temperature=2
[cost]
"""
_DARKNET_POLICIES = {
    "constant": "",
    "step": "step=2 scale=.5",
    "steps": "steps=2,4 scales=.1,.5 burn_in=2",
    "exp": "gamma=.9",
    "poly": "ema_alpha=.9",
    "sigmoid": "gamma=.5 step=3",
    "sgdr": "sgdr_cycle=3",
    "random": "",
}
_DARKNET_KEYS = """\
[convolutional] filters=3 batch_normalize=1 stopbackward=2
[convolutional] filters=3 batch_normalize=1 train_only_bn=1
[convolutional] filters=3 onlyforward=1
[convolutional] filters=3 burnin_update=2
[convolutional] filters=3 dont_update=1
[convolutional] filters=3 learning_rate=.5
[avgpool]
[softmax]
"""


def darknet():
    """Return the names of every section, rate policy and freezing key of a `.cfg`."""
    inputs.classifier()
    found = {}
    for name, text in (("every section", _EVERY_SECTION), ("dense sections", _DENSE_SECTIONS)):
        inputs.write("net.cfg", inputs.sections(text))
        found[name] = _layers(fl.load("net.cfg"))
    for policy, keys in _DARKNET_POLICIES.items():
        net = f"[net] batch=2 width=8 height=8 channels=3 max_batches=8 policy={policy} {keys}\n"
        body = (
            _DARKNET_KEYS
            if policy == "steps"
            else "[convolutional] filters=3\n[avgpool]\n[softmax]"
        )
        inputs.write("net.cfg", inputs.sections(net + body))
        found[policy] = _trained("net.cfg --data set.data", policy)
    return found


_CONVOLUTION = "convolution_param { num_output: 2 kernel_size: 3 pad: 1 }"
_EVERY_LAYER = [
    ("Convolution", "x", "conv", _CONVOLUTION),
    ("Convolution", "line", "conv1d", _CONVOLUTION),
    ("Deconvolution", "conv", "deconv", _CONVOLUTION),
    ("BatchNorm", "deconv", "norm", ""),
    ("Scale", "norm", "scale", "scale_param { bias_term: true }"),
    ("PReLU", "scale", "prelu", ""),
    ("ReLU", "prelu", "relu", ""),
    ("ReLU", "relu", "leaky", "relu_param { negative_slope: 0.5 }"),
    ("Sigmoid", "leaky", "sigmoid", ""),
    ("TanH", "sigmoid", "tanh", ""),
    ("LRN", "tanh", "lrn", ""),
    ("Dropout", "lrn", "drop", ""),
    ("Split", "drop", "left right", ""),
    ("Eltwise", "left right", "total", ""),
    ("Eltwise", "total right", "most", "eltwise_param { operation: MAX }"),
    ("Concat", "most left", "joined", ""),
    ("Slice", "joined", "upper lower", ""),
    ("Silence", "lower", "", ""),
    ("Pooling", "upper", "largest", "pooling_param { pool: MAX kernel_size: 2 }"),
    ("Pooling", "largest", "mean", "pooling_param { pool: AVE global_pooling: true }"),
    ("Flatten", "mean", "flat", ""),
    ("Reshape", "flat", "shaped", "reshape_param { shape { dim: [0, -1] } }"),
    ("InnerProduct", "shaped", "fc", "inner_product_param { num_output: 2 }"),
    ("Softmax", "fc", "chances", ""),
    ("SoftmaxWithLoss", "fc label", "entropy", ""),
    ("Accuracy", "fc label", "accuracy", ""),
    ("SigmoidCrossEntropyLoss", "fc chances", "binary", ""),
    ("EuclideanLoss", "fc flat", "distance", ""),
    ("ContrastiveLoss", "fc flat label", "contrast", ""),
]
_SOLVERS = {
    "fixed": 'type: "SGD" momentum: 0.9 regularization_type: "L1"',
    "step": 'type: "Nesterov" momentum: 0.9',
    "exp": 'type: "AdaGrad"',
    "inv": 'type: "RMSProp"',
    "multistep": 'type: "AdaDelta" momentum: 0.9',
    "poly": 'type: "Adam" momentum: 0.9',
    "sigmoid": "clip_gradients: 2",
}


def _layer(kind, bottoms, tops, more):
    wires = [f'bottom: "{one}"' for one in bottoms.split()]
    wires += [f'top: "{one}"' for one in tops.split()]
    return (
        f'layer {{ name: "{(tops or kind).split()[0]}" type: "{kind}" {" ".join(wires)} {more} }}'
    )


def caffe():
    """Return the names of every layer, solver and rate policy of Caffe."""
    shapes = "shape { dim: [2, 3, 4, 4] } shape { dim: [2, 3, 4] } shape { dim: 2 }"
    given = "Input", "", "x line label", f"input_param {{ {shapes} }}"
    inputs.lines("every.prototxt", [_layer(*row) for row in (given, *_EVERY_LAYER)])
    found = {"every layer": _layers(fl.load("every.prototxt"))}
    inputs.caffe_lmdb()
    common = 'net: "net.prototxt" base_lr: 0.5 weight_decay: 0.25 max_iter: 8 gamma: 0.5 power: 2'
    for policy, keys in _SOLVERS.items():
        steps = "stepsize: 2 stepvalue: [2, 4]"
        inputs.write("solver.prototxt", f'{common} {steps} lr_policy: "{policy}" {keys}')
        found[policy] = _trained("solver.prototxt", policy)
    return found


_CAFFE2_POLICIES = {
    "fixed": {},
    "step": {"stepsize": 2, "gamma": 0.5},
    "exp": {"gamma": 0.5},
    "inv": {"gamma": 0.5, "power": 2.0},
    "poly": {"max_iter": 9, "power": 2.0},
    "alter": {"active_period": 2, "inactive_period": 1},
    "gate": {"num_iter": 2},
    "constantWarmup": {"num_iter": 2},
    "linearWarmup": {"num_iter": 2},
    "pieceWarmup": {"n1": 1, "n2": 2},
    "hill": {"num_iter": 2, "gamma": 0.5, "power": 2.0},
    "slope": {"num_iter_1": 1, "num_iter_2": 3, "multiplier_1": 1.0},
    "constantThenLinearWarmup": {},
    "cyclical": {"stepsize": 2},
    "cosine": {},
    "compositeCyclical": {},
    "compositeCosine": {},
    "composite": {"sub_policy_num_iters": [2], "sub_policy_0_policy": "fixed"},
}


def _caffe2_model(build, is_deep=False, **options):
    workspace.ResetWorkspace()
    model, x = ModelHelper("stored"), "data"
    if is_deep:
        x = brew.spatial_bn(model, brew.conv(model, x, "conv", 1, 1, 1), "norm", 1, is_test=False)
        x = brew.lrn(model, brew.relu(model, x, x), "lrn", size=1, alpha=1.0, beta=0.5)
        x = brew.sum(model, [x, brew.tanh(model, x, "tanh")], "sum")
        pools = brew.max_pool(model, x, "max", kernel=2), brew.average_pool(model, x, "m", kernel=2)
        x = brew.dropout(model, brew.concat(model, [*pools] * 2, "joined"), "drop", is_test=False)
        x = model.net.Mul([x, model.param_init_net.ConstantFill([], "c", shape=[1])], broadcast=1)
    _, loss = model.SoftmaxWithLoss([brew.fc(model, x, "fc", 4, 2), "label"], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 0.5)
    getattr(optimizer, f"build_{build}")(model, 0.25, **options)
    workspace.RunNetOnce(model.param_init_net)
    return model


def caffe2():
    """Return the names of Caffe2's layers, optimizers and rate policies."""
    given = torch.ones(2, 1, 2, 2), torch.arange(2, dtype=torch.int32)
    try:
        found = {"layers": _layers(native.graph(_caffe2_model("sgd", is_deep=True)))}
        for name, options in _CAFFE2_POLICIES.items():
            found[name] = repr(native.rules(_caffe2_model("sgd", policy=name, **options)))
        for name in ("sgd", "multi_precision_sgd", "adam", "rms_prop", "adagrad", "yellowfin"):
            model = _caffe2_model(name, **({"momentum": 0.5} if "sgd" in name else {}))
            found[name] = _after_an_update(model, native.rules(model), *given)
        return found
    finally:
        workspace.ResetWorkspace()


_EVERY_TABLE = """\
data = "photos"
train = { steps = 10, batch = 2 }
freeze = [{ select = "upto(a) & ~role(bias)", until = "30%" }, { select = "head", rows = "0..1" }]
thaw_top_down = [{ select = ["a", "b"], every = 2 }]
layerwise_decay = [{ select = ["a", "b"], factor = 0.5 }]
multiply = [{ select = "b", lr = 2 }]
clip = [{ norm = 1 }]
ema = [{ decay = 0.5, until = "100%" }]
on_thaw = [{ reset = true }]
stop_gradient = [{ select = "b" }]
dropblock = [{ select = "b", block_size = 2, rate = 0.1, schedule = "cosine" }]
loss_scale = { initial = 4 }
phase = [{ name = "all", train = "*", updates = 2 }, { name = "top", train = "head" }]

[[optimize]]
optimizer = "SGD"
lr = 0.1
schedule = [{ kind = "fixed", warm_up = 2 }, { kind = "multistep", at = 4, milestones = [2] }]

[layers]
a = { kind = "Conv2d", out_channels = 2, kernel_size = 3, norm = true, activation = "ReLU" }
b = { kind = "Conv2d", out_channels = 2, kernel_size = 1 }
sum = { kind = "Add", from = ["a", "b"] }
long = { kind = "Add", from = ["a", "b", "sum"] }
product = { kind = "Multiply", from = ["a", "long"] }
joined = { kind = "Concat", from = ["b", "product"] }
drop = { kind = "DropBlock", block_size = 2, rate = 0.1 }
pool = { kind = "Mean" }
head = { kind = "Linear", out_features = "classes" }
"""


def recipes():
    """Return the names of a recipe's own layers and rules, and those of a plan that is chosen."""
    inputs.classifier()
    inputs.write("recipe.toml", _EVERY_TABLE)
    chosen = "net.cfg --data photos --weights start.weights --set model.keep_freezes=false"
    # The rates and the thaw that are chosen for a new run may change. These are the release's.
    chosen += " --set optimize.lr=0.003 --set multiply.lr=0.1 --set freeze.1.until=50%"
    found = {}
    for out, words in (("written", "recipe.toml"), ("chosen", chosen)):
        found[out] = _trained(words, out)
        found[out]["layers"] = json.loads(Path(out, "run.json").read_text())["layers"]
    return found


SOURCES = {one.__name__: one for one in (python, darknet, caffe, caffe2, recipes)}
