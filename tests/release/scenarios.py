"""Small seeded uses of frostline's public surface, which any version of it can play.

A scenario works in the current directory. It is given `say`, which runs a command line and keeps
what it prints. A training has `prepare`, which writes its inputs, and `train`, which can stop
half-way and go on.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.release import inputs, loops

STEPS, HALF = 6, 3
RED = "photos/red/0.png"

LAYERS = """\
data = "photos"

[layers]
stem = { kind = "Conv2d", out_channels = 4, kernel_size = 3, norm = true, activation = "ReLU" }
side = { kind = "Conv2d", out_channels = 4, kernel_size = 1, norm = true }
sum = { kind = "Add", from = ["stem", "side"] }
drop = { kind = "Dropout", p = 0.1 }
pool = { kind = "Mean" }
head = { kind = "Linear", out_features = "classes" }

[augment]
flip = true
shift = 1
rotate = 10
area = 0.7
colour = 0.2
erase = 0.3

[train]
steps = 6
batch = 3
accumulate = 2
validate_every = 3
label_smoothing = 0.1

[[freeze]]
select = "stem"

[[freeze]]
select = "side"
until = 2

[[on_thaw]]
warmup_steps = 3

[[optimize]]
optimizer = "SGD"
lr = 0.1
momentum = 0.9
weight_decay = 0.01
schedule = { kind = "cosine", warm_up = 2 }

[[clip]]
norm = 1.0

[[ema]]
decay = 0.5
"""
AROUND_CFG = """\
model = { source = "net.cfg", weights = "start.weights" }
data = "set.data"

[[freeze]]
select = "2"
since = 4

[[multiply]]
select = "6"
lr = 0.5
"""
AROUND_PROTOTXT = """\
model = "deploy.prototxt"
data = "photos"
train = { steps = 6, batch = 4 }
"""
OWN_CODE = """\
import torch
from torch import nn


def build(classes):
    trunk = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.GELU())
    return nn.Sequential(trunk, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes))


def focal(outputs, targets):
    each = nn.functional.cross_entropy(outputs, targets, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()
"""
OWN = """\
model = "own_parts.py:build"
data = "photos"
train = { epochs = 2, batch = 4, loss = "own_parts.py:focal" }
freeze = [{ select = "0" }, { select = "3", rows = [0] }]
optimize = [{ optimizer = "torch.optim:NAdam", lr = 0.02 }]
"""
TEXT = """\
model = "hf:bert"
data = "texts.csv"
train = { steps = 6, batch = 7, validate_every = 3, cache = "memory" }
freeze = [{ select = ["bert.embeddings", "bert.encoder.layer.0"] }]
optimize = [{ optimizer = "SGD", lr = 0.1, momentum = 0.9, schedule = "cosine" }]
"""


def recipe(text, *others):
    """Return a function that writes a recipe, after the inputs that `others` write."""

    def prepare():
        for write in others:
            write()
        inputs.write("recipe.toml", text)

    return prepare


def _deploy_net():
    given = 'layer { name: "data" type: "Input" top: "data"\n'
    given += "        input_param { shape { dim: [1, 3, 8, 8] } } }\n"
    inputs.write("deploy.prototxt", given + inputs.CAFFE_BODY)


def both(say, line):
    """Run a command for its text and for its JSON."""
    say(line)
    say(f"{line} --json")


@dataclass(frozen=True)
class Training:
    """A network that the command trains, with the words that each command needs for it."""

    prepare: Callable[[], None]
    net: str
    final: str
    frozen: str
    data: str = ""
    weights: str = ""
    sample: str = RED
    onnx: bool = False

    def train(self, say, *, out="run", steps=None, resume=False, more="--json"):
        options = f"--out {out} --checkpoint-every {HALF} --seed 1 --device cpu {more}"
        options += f" --steps {steps}" * bool(steps) + " --resume" * resume
        return say(f"train {self.net} {self.data} {self.weights} {options}")

    @property
    def uses(self):
        """The command lines that read the finished run, by name."""
        return {
            "verify": "verify run",
            "eval": f"eval run {self.data} --device cpu",
            "predict": f"predict run {self.sample} --thresh 0.15 --device cpu",
            "report": "report run --out report.html",
            "export": "export run --out exported.safetensors",
        }

    def __call__(self, say):
        self.prepare()
        both(say, f"check {self.net} {self.data} {self.weights}")
        both(say, f"explain {self.net}")
        self.train(say)
        self.train(say, out="resumed", steps=HALF, more="")
        both(say, f"diff resumed/{self.final} run/{self.final} --frozen {self.frozen}")
        self.train(say, out="resumed", resume=True, more="")
        both(say, "verify resumed")
        for line in self.uses.values():
            both(say, line)
        say("export run --format native --json")
        if self.onnx:
            say("export run --out exported.onnx --json")


DARKNET = {"final": "final.weights", "data": "--data set.data", "frozen": "0"}
DARKNET |= {"net": "net.cfg", "weights": "--weights start.weights"}
CAFFE = {"net": "solver.prototxt", "final": "final.caffemodel", "frozen": "conv"}
RECIPE = {"net": "recipe.toml", "final": "final.safetensors"}
TRAININGS = {
    "detector": Training(inputs.detector, **DARKNET, sample="scenes/0.png", onnx=True),
    "classifier": Training(inputs.classifier, **DARKNET),
    "caffe-lmdb": Training(inputs.caffe_lmdb, **CAFFE, onnx=True),
    "caffe-list": Training(inputs.caffe_list, **CAFFE),
    "recipe-layers": Training(recipe(LAYERS, inputs.photos), **RECIPE, frozen="stem", onnx=True),
    "recipe-cfg": Training(
        recipe(AROUND_CFG, inputs.detector),
        "recipe.toml",
        "final.weights",
        frozen="0",
        sample="scenes/0.png",
    ),
    "recipe-prototxt": Training(
        recipe(AROUND_PROTOTXT, inputs.photos, _deploy_net), **RECIPE, frozen="conv"
    ),
    "recipe-function": Training(
        recipe(OWN, inputs.photos, lambda: inputs.write("own_parts.py", OWN_CODE)),
        **RECIPE,
        frozen="0",
    ),
    "recipe-text": Training(
        recipe(TEXT, inputs.text_model), **RECIPE, frozen="bert.embeddings", sample="new.txt"
    ),
}


def chosen_plan(say):
    """Let `init` and `train` choose a plan for a pretrained network."""
    inputs.classifier()
    given = "net.cfg --data photos --weights start.weights --set model.keep_freezes=false"
    say(f"init {given} --out text.toml")
    say(f"init {given} --json")
    say(f"train {given} --set train.epochs=2 --device cpu --json")
    say("verify run --json")


def darknet_lines(say):
    """Use Darknet's own command lines."""
    inputs.classifier()
    say("classifier train set.data net.cfg start.weights -topk -nogpu --json")
    trained = "set.data net.cfg backup/net_final.weights"
    both(say, f"classifier valid {trained} -nogpu")
    both(say, f"classifier predict {trained} {RED} -nogpu")
    Path("backup").rename("classifier-backup")
    inputs.detector()
    both(say, "partial net.cfg start.weights trunk.conv.3 3")
    say("detector train set.data net.cfg trunk.conv.3 -map -dont_show -nogpu --json")
    both(say, f"detector map {trained} -points 11 -iou_thresh 0.2 -nogpu")
    both(
        say, f"detector test {trained} scenes/0.png -thresh 0.15 -ext_output -out found.json -nogpu"
    )


def two_processes(say):
    """Share each update of a recipe between two processes."""
    TRAININGS["recipe-layers"].prepare()
    say("train recipe.toml --processes 2 --device cpu --json", apart=True)
    say("verify run --json")


def fit(say):
    """Call `fit` with phases, and then with a thaw, an average and the cache."""
    for out, train in (("phases", loops.fit_phases), ("run", loops.fit_thaw)):
        result = train(out)
        names = "steps", "loss", "scores", "frozen", "final", "best", "stopped_early"
        facts = {name: getattr(result, name) for name in names}
        inputs.write(f"{out}-result.json", json.dumps(facts, default=str))
        both(say, f"verify {out}")
        say(f"export {out} --out {out}.safetensors --json")


def engine(say):
    """Write loops by hand: a small one with many rules, and a wide one for the fast path."""
    for name, train in (("small", loops.small_engine), ("wide", loops.wide_engine)):
        trained = train()
        trained.save(f"{name}.safetensors")
        inputs.write(f"{name}-explained.txt", str(trained.explain()))
        inputs.write(f"{name}-explained.json", json.dumps(trained.explain().data))
    loops.wide_engine(fast=False).save("plain.safetensors")
    say("diff plain.safetensors wide.safetensors --frozen 0 --json")


SCENARIOS = TRAININGS | {
    "chosen-plan": chosen_plan,
    "darknet-lines": darknet_lines,
    "fit": fit,
    "engine": engine,
    "two-processes": two_processes,
}
