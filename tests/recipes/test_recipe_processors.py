"""Images are prepared as transformers' own processors prepare them, in a run and in its export."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from frostline.sources.image_processors import read_processor
from tests.recipes.processors import BY_ITSELF, BY_KEYS, REFUSED, verdict_on
from tests.recipes.support import picture, refused, trained


def square(side):
    return {"height": side, "width": side}


CUT = {"size": {"shortest_edge": 20}, "crop_size": square(16)}
OFFSET = {"rescale_factor": 1 / 127.5, "rescale_offset": True, "do_normalize": False}
CASES = [
    ("ViT", {"size": {"height": 16, "width": 24}, "do_rescale": False}, BY_KEYS),
    ("ViT", {"size": square(16), "resample": Image.Resampling.BOX}, BY_ITSELF),
    ("DeiT", {"size": square(20), "crop_size": square(16)}, BY_KEYS),
    ("CLIP", CUT, BY_KEYS),
    ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.7}, BY_KEYS),
    ("Levit", CUT, BY_KEYS),
    ("PoolFormer", CUT, BY_KEYS),
    ("MobileViT", CUT, BY_KEYS),
    ("MobileViT", CUT | {"crop_size": square(25)}, BY_ITSELF),
    ("EfficientNet", {"size": square(16), "include_top": True}, BY_KEYS),
    ("EfficientNet", {"size": square(16), "include_top": False} | OFFSET, BY_KEYS),
    ("Perceiver", {"size": square(16), "crop_size": square(20)}, BY_ITSELF),
    ("Bit", CUT | {"size": {"shortest_edge": 20, "longest_edge": 40}}, BY_ITSELF),
    ("Bit", CUT | {"do_resize": False}, BY_ITSELF),
    ("Bit", CUT | {"crop_size": {"height": 12, "width": 18}}, BY_ITSELF),
    ("Llava", CUT | {"do_pad": True}, BY_ITSELF),
]
REFUSALS = [
    ("Bit", CUT | {"do_center_crop": False}, "do_center_crop = false"),
    ("ViT", {"do_resize": False}, "do_resize = false"),
    ("ViT", {"size": square(16), "do_pad": True, "pad_size": square(20)}, "do_pad = true"),
    ("Siglip2", {}, "not one picture"),
]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
ONE_STEP = "--data=photos", "--set=train.steps=2", "--set=train.batch=4"


def made(name, settings):
    return getattr(hf, f"{name}ImageProcessorPil")(**settings)


def save_vit(processor):
    config = hf.ViTConfig(**SIZES, image_size=16, patch_size=8, initializer_range=0.3)
    hf.ViTForImageClassification(config).save_pretrained("vit")
    processor.save_pretrained("vit")
    Image.fromarray(picture(0, 0, (37, 58))).save("new.png")


def predicted(cli):
    found = cli("predict", "run", "new.png", "--thresh", 0, "--json").data
    return [one["score"] for one in sorted(found, key=lambda one: one["label"])]


@torch.no_grad()
def chances(model, processor, **more):
    inputs = processor(Image.open("new.png"), return_tensors="pt")
    return pytest.approx(model(**inputs, **more).logits.softmax(1)[0].tolist(), abs=1e-5)


def trained_vit():
    model = hf.ViTForImageClassification(hf.AutoConfig.from_pretrained("vit", num_labels=3))
    model.load_state_dict(load_file("run/final.safetensors"))
    return model.eval()


def exported(cli):
    done = cli("export", "run", "--format", "native", "--out", "out")
    assert done.status == 0 and "warning" not in done.err, done.err
    model = hf.AutoModelForImageClassification.from_pretrained("out")
    return model, AutoImageProcessor.from_pretrained("out")


@pytest.mark.parametrize(("name", "settings", "wanted"), CASES)
def test_a_processor_is_matched_and_exported(name, settings, wanted):
    assert verdict_on(made(name, settings)) == (wanted, "")


@pytest.mark.parametrize(("name", "settings", "named"), REFUSALS)
def test_a_refusal_names_the_setting(name, settings, named):
    verdict, message = verdict_on(made(name, settings))
    assert verdict == REFUSED and named in message and "data.size" in message


def test_an_old_feature_extractor_and_a_grey_one_are_read(tmp_path):
    old = {"feature_extractor_type": "ViTFeatureExtractor", "size": 16}
    old |= {"image_mean": [0.1], "image_std": [0.3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(old))
    images = read_processor(str(tmp_path), {})
    assert (images.size, images.channels, images.stretch) == ((16, 16), 1, True)
    assert (images.mean, images.std) == ((0.1,), (0.3,))


def test_a_refused_processor_gives_way_to_the_recipes_keys(here, cli):
    save_vit(made("ViT", {"do_resize": False, "image_mean": [0.25] * 3}))
    assert "do_resize = false" in refused(cli, *ONE_STEP, net="hf:vit")
    trained(cli, *ONE_STEP, "--set=data.size=16", net="hf:vit")
    assert tomllib.loads(Path("run/recipe.toml").read_text())["data"]["mean"] == [0.25] * 3
    Path("vit/preprocessor_config.json").write_text('{"image_processor_type": "Unheard"}')
    assert "image_processor_type" in refused(cli, *ONE_STEP, net="hf:vit")
    assert cli("predict", "run", "new.png").status == 0


@pytest.mark.parametrize("case", [CASES[7], CASES[11]], ids=["blue first", "cut first"])
def test_a_run_keeps_its_preprocessing_whatever_becomes_of_the_models(here, cli, case):
    save_vit(processor := made(*case[:2]))
    asked = *ONE_STEP, "--set=augment.shift=1"
    whole = trained(cli, *asked, net="hf:vit", out="whole").data["weights"]
    trained(cli, *asked, "--steps=1", net="hf:vit")
    made("ViT", {"size": square(16)}).save_pretrained("vit")
    resumed = trained(cli, *asked, "--resume", net="hf:vit").data["weights"]
    assert Path(resumed).read_bytes() == Path(whole).read_bytes()
    ours = predicted(cli)
    assert ours == chances(trained_vit(), processor) and ours == chances(*exported(cli))


def test_an_export_has_no_processor_if_none_can_give_what_the_run_used(here, cli):
    save_vit(made("ViT", {"size": square(16)}))
    trained(cli, *ONE_STEP, "--set=data.bgr=true", net="hf:vit")
    assert "bgr = true" in cli("export", "run", "--format", "native", "--out", "out").err
    assert {file.name for file in Path("out").iterdir()} == {
        "config.json",
        "model.safetensors",
        "README.md",
    }


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
def test_a_vit_takes_another_size(here, cli, size):
    save_vit(made("ViT", {"size": square(16)}))
    scores = trained(cli, *ONE_STEP, f"--set=data.size={list(size)}", net="hf:vit").data
    assert cli("eval", "run", "--json").data["loss"] == pytest.approx(scores["loss"])
    assert cli("verify", "run").status == 0
    processor = made("ViT", {"size": {"height": size[0], "width": size[1]}})
    ours = predicted(cli)
    assert ours == chances(trained_vit(), processor, interpolate_pos_encoding=True)
    assert ours == chances(*exported(cli))


@pytest.mark.parametrize(
    ("loss", "wanted"),
    [
        ("binary_cross_entropy", "multi_label_classification"),
        ("mse", "regression"),
        ("cross_entropy", None),
    ],
)
def test_an_export_says_what_its_outputs_mean(here, cli, loss, wanted):
    save_vit(made("ViT", {"size": square(16)}))
    hf.AutoConfig.from_pretrained("vit", problem_type="regression").save_pretrained("vit")
    trained(cli, *ONE_STEP, f"--set=train.loss={loss}", net="hf:vit")
    assert exported(cli)[0].config.problem_type == wanted


def test_vectors_with_named_classes_are_scored_and_predicted(here, cli):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def tags():\n"
        "    pictures = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), np.uint8)\n"
        "    return [(one, [float(n & 1), float(n > 4), 1.0]) for n, one in enumerate(pictures)]\n"
    )
    asked = "--set=data.classes=['sea', 'sky', 'sand']", "--set=train.loss=binary_cross_entropy"
    loss = trained(cli, "--data=mine.py:tags", *asked).data["loss"]
    assert cli("eval", "run", "--json").data["loss"] == pytest.approx(loss)
    found = cli("predict", "run", "photos/red/0.png", "--thresh", 0, "--json").data
    assert {one["label"] for one in found} == {"sea", "sky", "sand"}
