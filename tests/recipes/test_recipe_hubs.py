"""The real timm and transformers, with tiny models that are made here."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from frostline.sources.hf import TransformersSource
from tests.recipes.support import picture, refused, trained

TIMM = Path(sys.prefix) / "timm"
PROCESSORS = {
    "ConvNextImageProcessorPil": {"size": {"shortest_edge": 14}, "crop_pct": 0.875},
    "ViTImageProcessorPil": {"size": {"height": 14, "width": 14}},
    "BitImageProcessorPil": {
        "size": {"shortest_edge": 18},
        "crop_size": {"height": 14, "width": 14},
    },
}


@pytest.fixture
def hf():
    import transformers

    return transformers


def save_resnet(hf, processor="ConvNextImageProcessorPil", labels=5):
    sizes = {"embedding_size": 4, "hidden_sizes": [4] * 4, "depths": [1] * 4, "layer_type": "basic"}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=labels))
    model.save_pretrained("resnet")
    (made := getattr(hf, processor)(**PROCESSORS[processor])).save_pretrained("resnet")
    return model, made


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_model_brings_its_own_preprocessing(here, hf, name):
    _, processor = save_resnet(hf, name)
    ours, pixels = (
        TransformersSource("hf:resnet", Path()).load(None, True, {}).read_images({}),
        picture(1, 0, (33, 47)),
    )
    wanted = processor(Image.fromarray(pixels), return_tensors="pt").pixel_values
    torch.testing.assert_close(ours.batch([ours.centre(ours.scaled(pixels))]), wanted)


def test_a_head_of_the_right_size_for_other_classes_is_new_too(here, hf):
    before = save_resnet(hf, labels=2)[0].classifier[1].weight
    for classes, is_kept in ((["a", "b"], False), (["LABEL_0", "LABEL_1"], True)):
        now = (
            TransformersSource("hf:resnet", Path())
            .load(classes, True, {})
            .module.classifier[1]
            .weight
        )
        assert torch.equal(now, before) == is_kept


def test_arguments_that_would_lose_pretrained_tensors_are_refused(here, cli, hf):
    save_resnet(hf)
    said = refused(cli, "--data", "photos", "--set=model.arguments.num_channels=1", net="hf:resnet")
    assert "embedder.convolution.weight would no longer fit" in said


def test_an_image_model_goes_from_its_name_back_to_its_own_library(here, cli, hf):
    start = save_resnet(hf)[0].state_dict()
    asked = "--data", "photos", "--set=train.epochs=2", "--set=data.size=28"
    assert "resnet.encoder.stages.3 too" in trained(cli, *asked, net="hf:resnet").err
    final = load_file("run/final.safetensors")
    moved = {key for key in final if not torch.equal(final[key], start[key])}
    assert {key.rsplit(".", 1)[1] for key in moved} == {"weight", "bias"}
    assert all(key.startswith(("classifier", "resnet.encoder.stages.3")) for key in moved)

    Image.fromarray(picture(0, 0, (40, 50))).save("new.png")
    ours = cli("predict", "run", "new.png", "--json").data[0]
    assert cli("export", "run", "--format", "native", "--out", "out").status == 0
    model = hf.ResNetForImageClassification.from_pretrained("out")
    pixels = hf.BitImageProcessorPil.from_pretrained("out")(np.asarray(Image.open("new.png")))
    score, kind = model(torch.tensor(np.array(pixels.pixel_values))).logits.softmax(1).max(1)
    assert (model.config.id2label[int(kind)], score.item()) == (
        ours["label"],
        pytest.approx(ours["score"], abs=1e-4),
    )


def test_a_text_model_trains_with_frozen_lower_layers_and_the_cache(here, cli, hf):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "b", "c"]
    sizes = {"dim": 8, "hidden_dim": 8, "n_heads": 2, "n_layers": 2, "vocab_size": len(words)}
    hf.DistilBertModel(hf.DistilBertConfig(**sizes)).save_pretrained("bert")
    hf.DistilBertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained("bert")
    rows = [f"{'a b ' * n}{word} c,{word}" for word in ("good", "bad") for n in range(5)]
    Path("texts.csv").write_text("\n".join(["text,label", *rows]))
    asked = "--data", "texts.csv", "--set=train.epochs=3", "--set=train.batch=4", "--freeze"
    asked += ("distilbert.embeddings | *.layer.0", "--set=freeze=[]")
    said = trained(cli, *asked, "--cache", "memory", net="hf:bert").err
    assert "head at pre_classifier, classifier, for 16 tokens" in said
    assert int(said.split(" hits")[0].split()[-1]) >= 16
    trained(cli, *asked, "--cache", "off", net="hf:bert", out="plain")
    cached, plain = (load_file(f"{run}/final.safetensors") for run in ("run", "plain"))
    torch.testing.assert_close(cached["classifier.weight"], plain["classifier.weight"])
    assert cli("verify", "run", "--json").data["frozen_throughout"] == 20
    Path("one.txt").write_text("a good c")
    assert cli("predict", "run", "one.txt", "--json").data[0]["label"] in ("good", "bad")
    assert "has pictures" in refused(cli, "--data", "photos", net="hf:bert")


@pytest.mark.parametrize(("net", "module"), [("timm:resnet18", "timm"), ("hf:a/b", "transformers")])
def test_a_missing_extra_says_how_to_install_it(here, cli, monkeypatch, net, module):
    monkeypatch.setitem(sys.modules, module, None)
    message = refused(cli, "--data", "photos", net=net)
    assert f"adding the extra {module}" in message and f'pip install ".[{module}]"' in message


def test_a_torchvision_of_another_build_is_explained(here, cli):
    Path("timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    sys.path.insert(0, str(here))
    assert "install the two together" in refused(cli, "--data", "photos", net="timm:resnet18")


WITH_TIMM = """
import torch
for name in ("nms", "qnms"):  # PyPI's torchvision expects these beside a CPU build of torch.
    torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
import numpy, pathlib, timm, pytest
from PIL import Image
from safetensors.torch import load_file
from frostline.cli.app import main
from frostline.recipes.experiment import open_trained

start = timm.create_model("test_resnet", num_classes=5)
timm.models.save_for_hf(start, "start", safe_serialization=True)
asked = ["--data", "photos", "--set=train.epochs=2", "--set=data.size=28"]
with pytest.raises(SystemExit, match="0"):
    main(["train", "timm:local-dir:start", *asked])
with pytest.raises(SystemExit, match="2"):
    main(["train", "timm:resnet81", *asked, "--out", "other"])
assert torch.equal(load_file("run/final.safetensors")["conv1.0.weight"], start.conv1[0].weight)

with pytest.raises(SystemExit, match="0"):
    main(["export", "run", "--format", "native", "--out", "out"])
theirs = timm.create_model("local-dir:out", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_data_config(model=theirs))
(image := Image.open("photos/red/0.png").resize((40, 44))).save("new.png")
experiment, weights = open_trained(pathlib.Path("run"), None)
ours = experiment.for_prediction(weights, [pathlib.Path("new.png")], None)
(x,) = ours.batches[0]().inputs.args
torch.testing.assert_close(x[0], transform(image))
assert torch.equal(theirs(x), ours.model(x)) and theirs(x).shape == (1, 3)

timm.models.save_for_hf(timm.create_model("test_vit"), "vit", safe_serialization=True)
for words in (
    ["train", "timm:local-dir:vit", "--data=photos", "--set=data.size=32", "--out=small"],
    ["export", "small", "--format=native", "--out=small-out"],
):
    with pytest.raises(SystemExit, match="0"):
        main(words)
theirs = timm.create_model("local-dir:small-out", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_data_config(model=theirs))
experiment, weights = open_trained(pathlib.Path("small"), None)
ours = experiment.for_prediction(weights, [pathlib.Path("new.png")], None)
(x,) = ours.batches[0]().inputs.args
assert x.shape == (1, 3, 32, 32)
torch.testing.assert_close(ours.model(x), theirs(transform(image)[None]))
"""


@pytest.mark.skipif(not TIMM.is_dir() and not os.environ.get("CI"), reason="`make setup` adds timm")
def test_timm_in_a_process_of_its_own(here):
    path = os.pathsep.join(filter(None, [str(TIMM), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", WITH_TIMM],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "the head trains (fc)" in done.stderr and "Nearest: resnet18" in done.stderr
