"""`predict` on folders, tables and typed texts."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf

from frostline.cli.app import main
from frostline.run import evaluation
from tests.recipes.support import RECIPE, draw_classes

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "so"]
TEXTS = ["so good", "bad", "so so so so so so so so so so good bad good", "so, bad"]


def run(*words):
    with pytest.raises(SystemExit, match="0"):
        main(list(words))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run on images, and two on texts of up to 8 tokens with a model that takes 24."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("runs"))
        torch.manual_seed(0)
        draw_classes(Path("photos"), each=3)
        Path("recipe.toml").write_text(RECIPE)
        run("train", "recipe.toml", "--out=images", "--set=train.batch=4")
        sizes = {"dim": 8, "hidden_dim": 8, "n_heads": 2, "n_layers": 1, "vocab_size": len(WORDS)}
        config = hf.DistilBertConfig(**sizes, max_position_embeddings=24, initializer_range=0.5)
        hf.DistilBertModel(config).save_pretrained("bert")
        hf.DistilBertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained("bert")
        rows = [f"{'so ' * n}{word},{word}" for word in ("good", "bad") for n in range(4)]
        Path("data.csv").write_text("\n".join(["review,mood", *rows]))
        asked = "train", "hf:bert", "--data=data.csv", "--inputs=review", "--set=train.steps=1"
        run(*asked, "--out=texts")
        run(*asked, "--out=fixed", "--set=data.padding=fixed")
        run("export", "texts", "--format=native", "--out=tuned")
    return folder


@pytest.fixture
def predict(runs, cli, monkeypatch):
    monkeypatch.chdir(runs)
    return lambda *words: cli("predict", *words, "--thresh", 1)


@pytest.fixture
def sizes(monkeypatch):
    """The size of each batch that is predicted."""
    seen, plain = [], evaluation.predict
    monkeypatch.setattr(evaluation, "predict", lambda *a: seen.append(a[1].size) or plain(*a))
    return seen


def scores(done):
    assert done.status == 0, done.err
    return [one["score"] for one in done.data]


@torch.no_grad()
def by_transformers(texts, length=24):
    model = hf.AutoModelForSequenceClassification.from_pretrained("tuned")
    encode = hf.AutoTokenizer.from_pretrained("tuned")
    each = (encode([one], truncation=True, max_length=length, return_tensors="pt") for one in texts)
    return pytest.approx([float(model(**one).logits.softmax(1).max()) for one in each], abs=1e-5)


def test_a_folder_goes_through_in_batches(predict, sizes, tmp_path):
    Path("photos/notes.md").write_text("")
    done = predict("images", "photos", "--json", "--save", tmp_path)
    files = sorted(Path("photos").glob("*/*.png"))
    assert [one["image"] for one in done.data] == [*map(str, files)] and sizes == [4, 4, 1]
    assert "9/9 pictures" in done.err and "notes.md" in done.err
    alone = [scores(predict("images", file, "--json"))[0] for file in files[::4]]
    assert scores(done)[::4] == pytest.approx(alone, abs=1e-6)
    assert len(list(tmp_path.glob("*/*.boxes.jpg"))) == 9


def test_a_table_may_name_images_or_hold_them(predict):
    files = ["photos/red/1.png", "photos/blue/0.png"]
    wanted = predict("images", *files, "--json")
    Path("paths.csv").write_text("\n".join(["file", *files]))
    assert predict("images", "paths.csv", "--json").data == wanted.data
    stored = [{"bytes": Path(file).read_bytes(), "path": None} for file in files]
    pq.write_table(pa.table({"image": stored}), "stored.parquet")
    assert scores(predict("images", "stored.parquet", "--json")) == scores(wanted)


def test_texts_count_whole_however_they_are_given(predict, sizes, tmp_path):
    wanted = by_transformers(TEXTS)
    typed = predict("texts", *(f"--text={text}" for text in TEXTS), "--json")
    assert scores(typed) == wanted and [one["image"] for one in typed.data] == TEXTS
    assert "warning" not in typed.err and sizes == [4]
    Path("new.csv").write_text("title,review\n" + "".join(f'a b c,"{text}"\n' for text in TEXTS))
    rows = predict("texts", "new.csv", "--json")
    assert scores(rows) == wanted and rows.data[3]["image"] == "new.csv:5"
    lines = (json.dumps({"review": "so", "body": text}) for text in TEXTS)
    Path("new.jsonl").write_text("\n".join(lines))
    assert scores(predict("texts", "new.jsonl", "--inputs=body", "--json")) == wanted
    for number, text in enumerate(TEXTS):
        (tmp_path / f"{number}.txt").write_text(text)
    assert scores(predict("texts", tmp_path, "--json")) == wanted


def test_a_cut_or_empty_text_gives_a_warning(predict):
    fits, long = "so " * 21 + "bad", "so " * 22 + "bad"
    assert "warning" not in predict("texts", "--text", fits).err
    done = predict("texts", "--text", long, "--text", " ", "--json")
    assert scores(done) == by_transformers([long, ""])
    assert "is cut to 24 tokens, which is the most" in done.err and "is empty" in done.err
    done = predict("texts", "--text", fits, "--tokens", 5, "--json")
    assert scores(done) == by_transformers([fits], 5) and "cut to 5 tokens" in done.err
    assert "cut to 8 tokens, as in training" in predict("fixed", "--text", fits).err


def test_a_text_stays_text_in_the_output(predict):
    lines = predict("texts", "--text", "so\n\x1b[2J [red]good").out.splitlines()
    assert len(lines) == 2 and lines[1].startswith(r"so \x1b[2J [red]good")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["texts"], "there is no input"),
        (["texts", "so good"], "put --text before it"),
        (["texts", "photos"], "has no .txt files"),
        (["texts", "photos/red/0.png"], "is a picture"),
        (["texts", "--text=so", "--tokens=25"], "at most 24"),
        (["texts", "data.csv", "--inputs=body"], 'no column "body"'),
        (["texts", "--text=so", "--inputs=body"], "no input is a table"),
        (["images", "--text=so"], "takes pictures"),
        (["images", "data.csv", "--inputs=review"], "holds texts"),
    ],
)
def test_an_input_that_does_not_fit_is_refused(predict, words, said):
    done = predict(*words)
    assert done.status == 2 and said in done.err


def test_a_detector_lists_an_image_without_boxes(cli, tiny, sizes):
    command = "predict", tiny.cfg, tiny.data.parent / "images", "--weights", tiny.weights
    best = {}
    for one in cli(*command, "--thresh", 0.01, "--json").data:
        best[one["image"]] = max(best.get(one["image"], 0), one["score"])
    assert len(best) == 9 and sizes == [8, 1]
    lowest, second = sorted(best.values())[:2]
    rows = cli(*command, "--thresh", (lowest + second) / 2).out.splitlines()
    assert [row.split()[0] for row in rows if "nothing above" in row] == [min(best, key=best.get)]
