"""Class weights and the tasks multilabel, regress and tag, against PyTorch and transformers."""

import json
import os
import random
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file

from frostline.cli.train import train
from frostline.run.config import TrainConfig
from frostline.tasks.tagging import TaggingTask
from tests.parallel.ranks import results
from tests.recipes.language import tokenizer, write_lines
from tests.recipes.support import COLOURS, picture, refused, sets_of, trained

TAGS = ["O", "B-P", "I-P", "B-L", "I-L"]
VOCABULARY = "[PAD] [UNK] [CLS] [SEP] [MASK] ann bo ##b rome in met . red green blue".split()  # noqa: SIM905
PHRASES = [
    (["ann", "bob"], ["B-P", "I-P"]),
    (["rome"], ["B-L"]),
    (["met", "\u200b", "in"], ["O", "O", "O"]),
    (["."], ["O"]),
]
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 24}
SIZES |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.1}
SGD = 'optimizer = "SGD"\nlr = 0.5'


def recipe(net, steps, optimizer='optimizer = "Adam"\nlr = 0.005\nschedule = { kind = "cosine" }'):
    """Return a recipe in which everything trains."""
    train = f'steps = {steps}\nbatch = 16\nvalidate_every = "100%"' if steps > 1 else "steps = 1"
    Path("r.toml").write_text(f'model = "{net}"\n[train]\n{train}\n[[optimize]]\n{optimizer}')
    return "r.toml"


def save_bert(folder, auto=hf.AutoModel, labels=("a", "b")):
    words = hf.BertTokenizer({word: number for number, word in enumerate(VOCABULARY)})
    config = hf.BertConfig(vocab_size=len(words), id2label=dict(enumerate(labels)), **SIZES)
    auto.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return f"hf:{folder}"


def sentences(count=16):
    draw = random.Random(0)
    for _ in range(count):
        words, tags = zip(*draw.choices(PHRASES, k=draw.choice((2, 6))), strict=True)
        yield {"tokens": sum(words, []), "ner_tags": sum(tags, [])}  # noqa: RUF017


def colour_sets():
    """Return each set of colours, and a text with a full stop for each one that it lacks."""
    texts = product(*((name, ".") for name in COLOURS))
    return [(" ".join(words), [name for name in COLOURS if name in words]) for words in texts]


def run(cli, *arguments):
    done = cli(*arguments)
    assert done.status == 0, done.err
    return done


def exported(cli, task, **options):
    run(cli, "export", "run", "--format=native", "--out=out")
    return hf.pipeline(task, "out", device="cpu", **options)


def page(cli):
    assert run(cli, "report", "run", "--json").data["missing"] == []
    return Path("run/report.html").read_text()


def weights_after(rank, folder, net, out, *settings):
    os.chdir(folder)
    settings = "data.split=0", *settings
    train(TrainConfig(net=Path(net), out=Path(out), settings=settings, device="cpu"))
    return load_file(f"{out}/final.safetensors")


def test_an_update_is_the_mean_over_words_or_weights_however_it_is_divided(here):
    save_bert("tagger", hf.AutoModelForTokenClassification, TAGS)
    save_bert("classifier", hf.AutoModelForSequenceClassification)
    write_lines("tagger.jsonl", rows := list(sentences(8)))
    texts, labels = [" ".join(row["tokens"]) for row in rows], [0, 0, 1, 0, 0, 0, 1, 0]
    each = zip(texts, labels, strict=True)
    write_lines("classifier.jsonl", ({"text": text, "label": "ab"[n]} for text, n in each))

    words = hf.AutoTokenizer.from_pretrained("tagger")
    batch = words(
        [r["tokens"] for r in rows], is_split_into_words=True, padding=True, return_tensors="pt"
    )
    tags = torch.full_like(batch["input_ids"], -100)
    for n, row in enumerate(rows):
        for word in set(own := batch.word_ids(n)) - {None}:
            tags[n, own.index(word)] = TAGS.index(row["ner_tags"][word])
    tagger = hf.AutoModelForTokenClassification.from_pretrained("tagger")
    tagger(**batch, labels=tags).loss.backward()
    classifier = hf.AutoModelForSequenceClassification.from_pretrained("classifier")
    weights = torch.tensor([8 / 12, 8 / 4])
    F.cross_entropy(classifier(**batch).logits, torch.tensor(labels), weights).backward()

    for name, model in (("tagger", tagger), ("classifier", classifier)):
        settings = [f"data={name}.jsonl", "train.batch=2", "train.accumulate=4"]
        settings += ["train.class_weights=balanced"] * (model is classifier)
        found = weights_after(0, here, recipe(f"hf:{name}", 1, SGD), f"{name}-run", *settings)
        wanted = {key: value - 0.5 * value.grad for key, value in model.named_parameters()}
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)


def test_class_weights_count_across_ranks(here):
    settings = "train.class_weights=[1, 3, 9]", "train.steps=2", "layers.conv.norm=false"
    settings += ("optimize.optimizer=SGD",)
    ranks = results(2, weights_after, here, "recipe.toml", "ranks", *settings)[0]
    alone = weights_after(0, here, "recipe.toml", "alone", *settings)
    torch.testing.assert_close(ranks, alone, rtol=1e-5, atol=1e-6)


def test_class_weights_belong_to_the_run_and_the_report_has_the_matrix(here, cli):
    listed, named = "--set=train.class_weights=[1, 1, 5]", "--set=train.class_weights={red=5}"
    assert "f1" in trained(cli, listed, "--steps=2", out="listed").data
    trained(cli, named, "--steps=1")
    assert "train.class_weights was" in cli("train", "recipe.toml", "--resume").err
    trained(cli, named, "--steps=2", "--resume")
    ours, theirs = (Path(one, "final.safetensors").read_bytes() for one in ("run", "listed"))
    assert ours == theirs
    cells = json.loads(Path("run/samples.json").read_text())["confusion"]["cells"]
    right = sum(count for true, guess, count in cells if true == guess)
    assert right / 6 == run(cli, "eval", "run", "--json").data["top1"]
    assert page(cli).count('<th scope="row">') == 3
    assert "Nearest: red" in refused(cli, "--set=train.class_weights={rde=5}")
    assert "2 weights for 3 classes" in refused(cli, "--set=train.class_weights=[1, 2]")
    assert "only for classify" in refused(cli, listed, "--set=train.loss=mse")


def test_multilabel(here, cli):
    rows = [{"text": text, "labels": own} for text, own in colour_sets()]
    data = write_lines("d.jsonl", rows)
    done = trained(cli, data, "--valid=d.jsonl", net=recipe(save_bert("bert"), 50))
    assert "Task: multilabel" in done.err
    assert done.data["f1"] == run(cli, "eval", "run", "--json").data["map"] == 1
    Path("d.jsonl").unlink()
    found = run(cli, "predict", "run", "--text=. . .", "--text=red . blue", "--json").data
    assert sorted(one["label"] for one in found) == ["blue", "red"]
    found = run(cli, "predict", "run", "--text=red . .", "--thresh=0", "--json").data
    wanted = exported(cli, "text-classification", top_k=None)(["red . ."])[0]
    assert {one["label"]: one["score"] for one in found} == pytest.approx(
        {one["label"]: one["score"] for one in wanted}, abs=1e-5
    )
    assert "✓ truth" in page(cli) and "✗ truth" not in page(cli)


def test_multilabel_on_images(here, cli):
    labels = {"red": "warm|bright", "green": "bright|cool", "blue": "cool"}
    lines = [f"photos/{name}/{n}.png,{labels[name]}" for name in COLOURS for n in range(10)]
    Path("d.csv").write_text("\n".join(["image,labels", *lines]))
    trained(cli, "--data=d.csv", "--task=multilabel", "--set=train.epochs=8")
    for net in (["run"], ["recipe.toml", "--weights=run/final.safetensors"]):
        found = run(cli, "predict", *net, "photos/red/0.png", "--json").data
        assert sorted(one["label"] for one in found) == ["bright", "warm"]


def test_prices_and_years_are_learnt_and_given_in_their_own_units(here, cli):
    rows = [
        {
            "text": text,
            "price": 3e5 + 1e5 * len(own),
            "year": 1990 + 20 * ("red" in own),
        }
        for text, own in colour_sets()
    ]
    options = write_lines("d.jsonl", rows), "--valid=d.jsonl", "--target=price,year"
    trained(cli, *options, "--steps=2", net=recipe(save_bert("bert"), 50))
    done = trained(cli, *options, "--resume", net="r.toml")
    assert done.data["r2"] > 0.9
    assert run(cli, "eval", "run", "--json").data["mae"] == pytest.approx(done.data["mae"])
    (found,) = run(cli, "predict", "run", "--text=red . blue", "--json").data
    assert abs(found["values"]["price"] - 5e5) < 4e4 and abs(found["values"]["year"] - 2010) < 4
    wanted = exported(cli, "text-classification", top_k=None)(["red . blue"])[0]
    assert found["values"] == pytest.approx({one["label"]: one["score"] for one in wanted}, 1e-5)
    assert '<td class="n">1990</td>' in page(cli)
    again = run(cli, "check", "hf:out", *options).out
    assert "standardised" in done.err and "standardised" not in again


def test_an_onnx_file_gives_the_targets_own_units(here, cli):
    lines = [f"photos/{c}/{n}.png,{1900 + 50 * COLOURS.index(c)}" for c in COLOURS for n in (0, 1)]
    Path("d.csv").write_text("\n".join(["image,year", *lines]))
    trained(cli, "--data=d.csv", "--task=regress", "--set=data.mean=0", "--set=data.std=1")
    (found,) = run(cli, "predict", "run", "photos/red/0.png", "--json").data
    run(cli, "export", "run", "--out=m.safetensors")
    (again,) = run(cli, "predict", "run", found["input"], "--weights=m.safetensors", "--json").data
    assert again["score"] == pytest.approx(found["score"], 1e-5)
    run(cli, "export", "run", "--out=m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    pixels = picture(0, [0, 0]).transpose(2, 0, 1)[None].astype(np.float32) / 255
    (value,) = session.run(None, {session.get_inputs()[0].name: pixels})
    assert 1800 < found["score"] < 2100 and value.item() == pytest.approx(found["score"], 1e-5)


def test_a_list_of_tiny_numbers_is_a_target_and_any_file_of_weights_gives_its_units(here, cli):
    rows = [{"text": t, "y": [1e-6 * len(own), 3e-6 * len(t)]} for t, own in colour_sets()]
    options = write_lines("d.jsonl", rows), "--valid=d.jsonl", "--target=y"
    trained(cli, *options, "--steps=1", net=recipe(save_bert("bert"), 2))
    done = trained(cli, *options, "--resume", net="r.toml")
    assert f"{done.data['mae']:.3g}\nrmse" in run(cli, "eval", "run", "--data=d.jsonl").out
    wanted = exported(cli, "text-classification", top_k=None)([rows[0]["text"]])[0]
    wanted = {one["label"]: one["score"] for one in wanted}
    assert set(wanted) == {"y[0]", "y[1]"}
    shutil.copy("run/final.safetensors", "copy.safetensors")
    shutil.copy("out/model.safetensors", "final.safetensors")
    for weights in ("out", "copy.safetensors", "final.safetensors", done.data["best"]):
        found = run(cli, "predict", "run", "d.jsonl", "--weights", weights, "--json").data
        if weights == done.data["best"]:
            assert all(0 < value < 1e-3 for value in found[0]["values"].values())
        else:
            assert found[0]["values"] == pytest.approx(wanted, 1e-4)
    write_lines("d.jsonl", [*rows, {"text": "red", "y": [1.5]}])
    assert 'd.jsonl:9: "y" lists 1 numbers' in refused(
        cli, *options, "--task=regress", net="r.toml"
    )


def test_targets_that_float32_cannot_tell_apart_get_a_warning(here, cli):
    rows = [{"image": f"photos/red/{n}.png", "label": 1.7e9 + 3.3 * n} for n in range(4)]
    done = run(cli, "check", "recipe.toml", write_lines("d.jsonl", rows))
    assert "Subtract 1700000000 from them" in done.err


def test_tags_may_come_first_and_have_small_letters(here):
    Path("d.txt").write_text("B-P\tann\nO\tmet\n\nO\tin\nB-L\trome\n")
    train, _, classes, _ = sets_of("data=d.txt", "data.split=0")
    words, tags = train.read(1)
    assert (words, [classes[tag] for tag in tags]) == (["in", "rome"], ["O", "B-L"])
    assert TaggingTask(["o", "b-per", "i-per"]).entities([1, 2, 0]) == [(0, 2, "per")]


def test_tag(here, cli):
    data, net = write_lines("d.jsonl", sentences(40)), save_bert("bert")
    done = run(cli, "check", net, data, "--set=data.tokens=8")
    assert "[[ann/B-P]] [[bo/I-P]] ##b" in done.out or "[[rome/B-L]]" in done.out
    assert "are cut to 8 tokens, the first at" in done.err
    done = trained(cli, data, net=recipe(net, 25))
    scores = run(cli, "eval", "run", "--json").data
    assert done.data["f1"] == scores["f1"] == 1
    assert {one["name"] for one in scores["classes"]} == {"L", "P"}

    text = "Ann  Bob met in Rome."
    found = run(cli, "predict", "run", "--text", text, "--json").data
    wanted = exported(cli, "token-classification", aggregation_strategy="first")(text)
    assert [one["text"] for one in found] == ["Ann  Bob", "Rome"]
    for ours, theirs in zip(found, wanted, strict=True):
        assert [ours[k] for k in ("label", "start", "end")] == [
            theirs[k] for k in ("entity_group", "start", "end")
        ]
        assert ours["score"] == pytest.approx(float(theirs["score"]), abs=1e-5)
    found = run(cli, "predict", "run", "--text", f"{text}\n" * 30, "--text=", "--json").data
    assert [one["text"] for one in found] == ["Ann  Bob", "Rome"] * 30
    found = run(cli, "predict", "run", "d.jsonl", "--json").data
    assert {one["text"] for one in found} == {"ann bob", "rome"}
    assert "ann bob (P)" in page(cli) and "✗ truth" not in page(cli)


def test_a_tagger_keeps_its_head_for_the_same_tags_in_another_order(here, cli):
    net = save_bert("tagger", hf.AutoModelForTokenClassification, TAGS)
    options = write_lines("d.jsonl", sentences()), f"--set=data.classes={TAGS[::-1]}"
    trained(cli, *options, "--freeze=classifier", net=recipe(net, 1))
    before, after = load_file("tagger/model.safetensors"), load_file("run/final.safetensors")
    assert torch.equal(after["classifier.weight"], before["classifier.weight"].flip(0))


def test_a_tokenizer_of_bytes_gets_a_blank_before_each_word(here, cli):
    words = tokenizer()
    config = hf.GPT2Config(vocab_size=len(words), n_embd=8, n_head=2, n_layer=1, pad_token_id=1)
    hf.GPT2Model(config).save_pretrained("gpt")
    words.save_pretrained("gpt")
    data = write_lines("d.jsonl", [{"words": ["an", "ox", "a"], "tags": ["X", "Y", "X"]}] * 3)
    assert "<s> [[Ġa/X]] n [[Ġ/Y]] o x [[Ġa/X]]" in run(cli, "check", "hf:gpt", data).out
    trained(cli, data, "--set=train.steps=1", net="hf:gpt")
    assert exported(cli, "token-classification").tokenizer.tokenize("an") == ["Ġa", "n"]
