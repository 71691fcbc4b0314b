"""Which columns, labels and splits a recipe finds, and what the commands say of them."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf

from frostline.data.datasets.columns import Columns
from frostline.data.datasets.table_inputs import read_inputs
from frostline.data.requests import Request
from frostline.errors import FormatError, FrostlineWarning
from frostline.plan.rng import derived
from tests.recipes.support import COLOURS, draw_classes, picture, refused, sets_of, trained
from tests.recipes.test_recipe_data import contents
from tests.recipes.test_recipe_padding import save_base

TEXTS = [f"{'so ' * n}good" for n in range(8)]
MOODS = ["pos", "neg"] * 4
QUICK = "--set=train.steps=2", "--set=train.batch=2"


def save(name="t.csv", **columns):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("".join(";".join(map(str, row)) + "\n" for row in rows))
    return f"data={name}"


def whole(*settings):
    return sets_of(*settings, "data.split=0").train


def labelled(labels, *settings):
    return whole(save(text=range(len(labels)), label=labels), *settings)


@pytest.fixture
def bert(here):
    save_base("bert", 1, {"pad_token": "<pad>"})
    return "hf:base"


@pytest.mark.parametrize(
    "columns",
    [
        {"review": TEXTS, "mood": MOODS},
        {"": range(8), "ReviewId": "abcdefgh", "mood": MOODS, "review": TEXTS},
        {"": "30571624", "No.": range(8), "lang": ["en"] * 8, "review": TEXTS, "mood": MOODS},
        {"day": [f"2024-01-0{n + 1}" for n in range(8)], "review": TEXTS, "mood": MOODS},
        {"title": "abcdefgh", "topic": "aabbaabb", "Text": TEXTS, "LABEL": MOODS},
    ],
)
def test_one_sensible_reading_needs_no_flag(here, columns):
    assert contents(whole(save(**columns))) == (TEXTS, MOODS)
    save(**{name: own for name, own in columns.items() if own is not MOODS})
    assert read_inputs(Path("t.csv"), Columns()).read(3) == TEXTS[3]


def test_two_readings_name_both_and_the_flag(here):
    data = save(**{"a, b": TEXTS}, body=TEXTS[::-1], mood=MOODS, stars="11221122")
    with pytest.raises(FormatError, match=r'"mood" or "stars"\. Choose with --target'):
        whole(data)
    with pytest.raises(FormatError, match=r'"a, b" or "body"\. Choose with --inputs'):
        whole(data, "data.target=mood")
    with pytest.raises(FormatError, match=r'no column "moods".*"body", "mood"'):
        whole(data, "data.target=moods")
    assert contents(whole(data, "data.target=Mood", "data.inputs=a, b")) == (TEXTS, MOODS)
    with pytest.raises(FormatError, match="this data is no table"):
        whole("data.target=mood")


@pytest.mark.parametrize(
    ("labels", "read"),
    [
        (["spam", "ham", "Spam.", "HAM", "spam", "ham"], ["spam", "ham"] * 3),
        (["true", "false", "1", "0", "true", "false"], ["true", "false"] * 3),
        (["0.0", "1", "0", "1,0", "00", "+1"], ["0", "1"] * 3),
        (["a  b", "ＳＳ", "a b", "ss", "a b", "ss"], ["a b", "ss"] * 3),  # noqa: RUF001
    ],
)
def test_spellings_of_a_label_are_one_class_unless_listed(here, labels, read):
    with pytest.warns(FrostlineWarning, match="one class"):
        assert contents(labelled(labels))[1] == read
    listed = f"data.classes={json.dumps(sorted(set(labels)))}"
    assert contents(labelled(labels, listed))[1] == labels


def test_labels_that_look_the_same_need_no_warning(here):
    assert labelled(["caf\u00e9", "cafe\u0301", "bar"]).classes == ["bar", "caf\u00e9"]
    assert labelled(["10.0", "9.0", "-1.0"]).classes == ["-1", "9", "10"]


def test_numbers_are_classes_or_values_or_a_question(here):
    assert labelled(["0,5", "1.25", "-2e1"]).values.tolist() == [0.5, 1.25, -20]
    for labels in ([1.5, 2] * 4, range(0, 3000, 100)):
        with pytest.raises(FormatError, match="--task classify or --task regress"):
            labelled(labels)
        assert labelled(labels, "train.task=regress").values.tolist() == list(labels)
    assert labelled([1.5, 2] * 4, "train.task=classify").classes == ["1.5", "2"]
    for formatted in ("$3.50", "1,234.5", "12 %"):
        with pytest.raises(FormatError, match=r"t\.csv:3: .* a unit or separators"):
            labelled([0.5, formatted, 2.5])
    for missing in ("NA", "", "#DIV/0!"):
        with pytest.raises(FormatError, match=r't\.csv:4: .*"label"'):
            labelled([0, 1, missing, 1])


def test_the_fingerprint_is_the_one_that_runs_have_stored(here):
    train = whole(save(text=["it's", "é"], label="ba"))
    assert train.fingerprint == derived(["it's", "é"], [1, 0])


@pytest.mark.parametrize("form", ["photos/{}/0.png", "{}\\0.PNG", "{}/0", "bytes"])
def test_a_column_of_images(here, form):
    files = [Path("photos", name, "0.png") for name in COLOURS]
    stored = [{"bytes": file.read_bytes(), "path": "0.png"} for file in files]
    cells = stored if form == "bytes" else [*map(form.format, COLOURS)]
    pq.write_table(pa.table({"shot": cells, "label": COLOURS}), "t.parquet")
    pictures, names = contents(whole("data=t.parquet"))
    assert np.array_equal(pictures, [picture(n, [0, 0]) for n in range(3)])
    assert names == list(COLOURS)


def test_a_regression_on_images_is_used_without_its_data(here, cli):
    paths = [f"photos/{name}/{n}.png" for name in COLOURS[:2] for n in range(10)]
    save(image=paths, weight=[0.01 * n + (n > 9) for n in range(20)])
    said = trained(cli, "--data=t.csv", "--set=train.epochs=15").err
    assert 'regress, from the pictures in "image" to the numbers in "weight"' in said
    save(image=[*paths[1:], "gone.png"], weight=np.arange(20) / 7)
    assert "t.csv:21: image gone.png is found neither" in refused(cli, "--data=t.csv")
    Path("t.csv").unlink()
    found = cli("predict", "run", paths[5], paths[15], "--json").data
    red, green = (one["score"] for one in found)
    assert red < 0.3 and 0.9 < green < 1.5


def test_folders_and_objects_of_datasets(here, monkeypatch):
    import datasets

    rows = datasets.Dataset.from_dict({"review": TEXTS, "mood": [0, 1] * 4})
    rows = rows.cast_column("mood", datasets.ClassLabel(names=["pos", "neg"]))
    both = datasets.DatasetDict(validation=rows.select([3, 0]), train=rows)
    both.save_to_disk("saved")
    for number in range(2):
        rows.shard(2, number).to_parquet(f"hub/data/train-0000{number}-of-00002.parquet")
    both["validation"].to_parquet("hub/data/test-00000-of-00001.parquet")
    monkeypatch.setattr(datasets, "made_here", lambda: both, raising=False)
    for name in ("saved", "hub", "datasets:made_here"):
        train, valid, classes, _ = sets_of(f"data={name}")
        assert (contents(train), classes) == ((TEXTS, MOODS), ["pos", "neg"])
        assert contents(valid) == ([TEXTS[3], TEXTS[0]], ["neg", "pos"])


def test_a_pair_of_texts_scores_as_in_transformers(bert, cli):
    save(first=TEXTS, second=["bad", "so bad"] * 4, other=TEXTS, mood=MOODS)
    flags = "--inputs=first", "--inputs=second", "--valid=t.csv", "--data=t.csv"
    loss = trained(cli, *flags, *QUICK, "--set=data.tokens=16", net=bert).data["loss"]
    assert cli("export", "run", "--format=native", "--out=model").status == 0
    pairs = hf.AutoTokenizer.from_pretrained("model")(
        TEXTS, ["bad", "so bad"] * 4, padding=True, return_tensors="pt"
    )
    model = hf.AutoModelForSequenceClassification.from_pretrained("model")
    assert model(**pairs, labels=torch.tensor([1, 0] * 4)).loss.item() == pytest.approx(
        loss, abs=1e-6
    )
    save("new.csv", a=TEXTS, b=["bad", "so bad"] * 4, c=MOODS)
    again = cli("eval", "run", "--data=new.csv", "--inputs=a,b", "--target=c", "--json")
    assert again.data["loss"] == pytest.approx(loss, abs=1e-6)


def test_what_was_understood_is_said_and_cut_texts_warn(bert, cli):
    save(review=[*TEXTS[:7], " "], mood=MOODS)
    flags = "--data=t.csv", "--set=data.tokens=5", "--set=data.split=0", *QUICK
    lines = [
        'Task: classify, from the texts in "review" to 2 classes in "mood": neg, pos.',
        f"Data: 8 samples to train on from {Path('t.csv').absolute()}, and none to validate on.",
        "Texts: 2 cut to 5 tokens, and 1 empty.",
    ]
    assert cli("check", bert, *flags).out.splitlines()[:3] == lines
    said = trained(cli, *flags, net=bert).err
    assert "\n".join(lines) in said
    for text in (said, cli("eval", "run").err):
        assert "2 of 8 texts are cut to 5 tokens, the first at" in text and "t.csv:7" in text
        assert "1 of 8 texts is empty" in text and "t.csv:9" in text
    assert cli("init", bert, *flags, "--out=new.toml").status == 0
    assert tomllib.loads(Path("new.toml").read_text())["data"]["inputs"] == ["review"]


@pytest.mark.parametrize(
    ("train", "valid"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainingSet", "val_set"),
        ("archive/2020", "archive/holdout"),
    ],
)
def test_splits_are_known_by_their_structure(here, train, valid):
    draw_classes(Path("set", train), 2), draw_classes(Path("set", valid), 1)
    found = sets_of("data=set")
    assert (len(found.train), len(found.valid), found.classes) == (6, 3, sorted(COLOURS))


def test_splits_without_roles_or_classes_are_never_classes_unasked(here, cli):
    draw_classes(Path("set/lernen"), 2), draw_classes(Path("set/pruefen"), 3, ["red"])
    said = refused(cli, "--data=set")
    assert "lernen, pruefen" in said and "--valid" in said and "data.classes" in said
    assert len(sets_of("data=set/lernen", "data.valid=set/pruefen").valid) == 3
    for old, new in (("red", "train"), ("blue", "test1")):
        shutil.copytree(f"photos/{old}", f"flat/{new}")
    assert "look like splits" in refused(cli, "--data=flat")


def test_a_set_without_labels_is_no_class_and_a_stray_table_no_set(here):
    Path("photos/train_log.csv").write_text("step,loss\n1,2\n")
    assert sets_of().classes == sorted(COLOURS)
    draw_classes(Path("set/seg_train"), 2), shutil.copytree("photos/red", "set/seg_pred")
    with pytest.warns(FrostlineWarning, match="seg_pred is not used"):
        assert sets_of("data=set").classes == sorted(COLOURS)
    (
        draw_classes(Path("set/seg_test"), 2, ["red"]),
        Path("set/seg_test/red").rename("set/seg_test/all"),
    )
    shutil.rmtree("set/seg_pred")
    with pytest.warns(FrostlineWarning, match="seg_test: has no folders for the classes"):
        assert sets_of("data=set").split == 0.2


def test_a_contests_tables_beside_their_images(here):
    for old, new in (("red", "train"), ("blue", "test")):
        shutil.copytree(f"photos/{old}", f"set/{new}_images")
    save("set/train.csv", id=range(8), mood=MOODS)
    save("set/test.csv", id=range(8), size="abcdefgh")
    save("set/sample_submission.csv", id=range(8), mood=MOODS)
    with pytest.warns(FrostlineWarning, match=r"test\.csv: has no labels"):
        assert np.array_equal(contents(whole("data=set"))[0][2], picture(0, [0, 2]))


@pytest.mark.parametrize("kind", ["spellings", "splits"])
def test_a_run_resumes_with_the_classes_that_it_has(here, cli, kind):
    paths, classes = [f"photos/red/{n}.png" for n in range(8)], ["A", "a", "b", "c"]
    save(image=paths, label=classes * 2)
    for name in classes if kind == "splits" else ():
        draw_classes(Path("set", name), 1)
    data = "--data=set" if kind == "splits" else "--data=t.csv"
    trained(cli, data, *QUICK, f"--set=data.classes={classes}", "--steps=1")
    assert trained(cli, data, *QUICK, "--resume").data["steps"] == 2


def test_a_run_that_is_moved_with_its_data_and_model_resumes_exactly(bert, cli, monkeypatch):
    Path("before/models").mkdir(parents=True)
    Path("base").rename("before/models/base")
    save("before/data/t.csv", text=TEXTS, label=MOODS)
    given = "--data=before/data/t.csv", *QUICK
    trained(cli, *given, net="hf:before/models/base", out="whole")
    trained(cli, *given, "--steps=1", net="hf:before/models/base", out="before/runs/1")
    Path("before").rename("after")
    trained(cli, "--resume", net="after/runs/1/recipe.toml", out="after/runs/1")
    ours, theirs = (
        Path(run, "final.safetensors").read_bytes() for run in ("after/runs/1", "whole")
    )
    assert ours == theirs and cli("eval", "after/runs/1").status == 0


@pytest.mark.parametrize(
    "column",
    [
        {"part": ["train"] * 4 + ["val", "Val.", "test", "test"]},
        {"Usage": ["Training"] * 4 + ["PublicTest"] * 2 + ["Training"] * 2},
        {"is_valid": [False] * 4 + [True] * 2 + [False] * 2},
    ],
)
def test_a_column_of_splits_is_followed(here, column):
    train, valid, _, split = sets_of(data := save(review=TEXTS, mood=MOODS, **column))
    (own,) = column.values()
    assert contents(train)[0] == [t for t, one in zip(TEXTS, own, strict=True) if one == own[0]]
    assert (contents(valid), split) == ((TEXTS[4:6], MOODS[4:6]), None)
    assert valid.name(0).endswith("t.csv:6")
    assert len(whole(data, "data.target=mood", "data.split_column=")) == 8


def test_a_column_of_splits_with_gaps(here):
    with pytest.raises(FormatError, match=r't\.csv:9: has no split in "set"'):
        whole(save(text=TEXTS, label=MOODS, set=["train"] * 7 + [""]))
    data = save(text=TEXTS, label=[*MOODS[:6], "", ""], set=["train"] * 6 + ["test"] * 2)
    with pytest.warns(FrostlineWarning, match=r"\(test rows\): has no labels"):
        assert contents(whole(data))[0] == TEXTS[:6]


@pytest.mark.parametrize(("flags", "count"), [((), 4), (("--set=data.split_column=",), 2)])
def test_a_run_keeps_to_its_split_whether_a_column_gave_it_or_not(here, cli, flags, count):
    paths = [f"photos/red/{n}.png" for n in range(8)]
    save(image=paths, label=MOODS, split=["train"] * 4 + ["test"] * 4)
    trained(cli, "--data=t.csv", *QUICK, *flags, "--steps=1")
    assert ("split_column" in Path("run/recipe.toml").read_text()) == (not flags)
    assert trained(cli, "--data=t.csv", *QUICK, "--resume").data["steps"] == 2
    assert cli("eval", "run", "--json").data["images"] == count


@pytest.mark.parametrize(
    "text",
    [
        "Reviews, March\nDate:,today\n,\nreview,mood\n{rows}",
        "What did you think of the film that you saw last week?,stars\n{rows}",
        "review,mood\n{numbered}",
        "mood, review\n{spaced}",
    ],
)
def test_a_header_is_found_in_other_layouts(here, text):
    pairs = list(zip(TEXTS, "12" * 4, strict=True))
    Path("t.csv").write_text(
        text.format(
            rows="".join(f'"{a}, too",{b}\n' for a, b in pairs),
            numbered="".join(f'"{n + 1}","{a}, too",{b}\n' for n, (a, b) in enumerate(pairs)),
            spaced="".join(f'{b}, "{a}, too"\n' for a, b in pairs),
        )
    )
    assert contents(whole("data=t.csv")) == ([f"{a}, too" for a in TEXTS], ["1", "2"] * 4)


@pytest.mark.parametrize(
    ("label", "why"), [("#N/A", "a missing label"), ("pos|neg", "several"), ("12", "only once")]
)
def test_a_label_that_may_be_no_class_warns(here, label, why):
    with pytest.warns(FrostlineWarning, match=rf"t\.csv:18: .*{why}"):
        labelled([*MOODS, *MOODS, label])


def test_other_doubtful_readings_warn(here):
    with pytest.warns(FrostlineWarning, match='"category" is taken .* "mood" could'):
        whole(save(text=TEXTS, mood=MOODS, category="aabbaabb"))
    save("v.csv", text=TEXTS, label="01" * 4)
    with pytest.warns(FrostlineWarning, match="reads 0 as 'neg', 1 as 'pos'"):
        sets_of(save(text=TEXTS, label=MOODS), "data.valid=v.csv")
    box = dict.fromkeys(("xmin", "ymin", "xmax", "ymax"), "11")
    with pytest.warns(FrostlineWarning, match="seems to list boxes"):
        whole(save(image=["photos/red/0.png"] * 2, label="ab", **box))


@pytest.mark.parametrize("start", ["/content/old/photos/", "D:\\old\\photos\\"])
def test_paths_from_another_machine_are_sought_near_the_table(here, start):
    data = save(image=[f"{start}{name}/0.png" for name in COLOURS], label=COLOURS)
    with pytest.warns(FrostlineWarning, match="is not there, so its images are read from"):
        assert np.array_equal(contents(whole(data))[0], [picture(n, [0, 0]) for n in range(3)])


def test_tables_in_a_folder_beside_their_images(here):
    shutil.copytree("photos/red", "set/images")
    for name, count in (("train", 4), ("val", 2)):
        paths = [f"images/{n}.png" for n in range(count)]
        save(f"set/notes/{name}.csv", image=paths, label=MOODS[:count])
    found = sets_of("data=set")
    assert (len(found.train), len(found.valid), found.classes) == (4, 2, ["neg", "pos"])


def test_a_column_of_rare_remarks_or_of_splits_is_not_the_input(here):
    save(
        review=TEXTS + [f"not {text}" for text in TEXTS],
        mood=MOODS * 2,
        remarks=["check this one"] + [""] * 15,
    )
    assert whole("data=t.csv").columns.inputs == ["review"]
    with pytest.raises(FormatError, match="none is clearly the input"):
        whole(save(label=MOODS, split=["train", "test"] * 4))


def test_a_long_name_above_paths_is_a_header(here):
    save(**{"my photo file": ["photos/red/0.png", "photos/red/1.png"]})
    assert len(read_inputs(Path("t.csv"), Columns())) == 2


def test_a_list_of_one_label_is_that_label(here):
    rows = [{"text": text, "label": [mood]} for text, mood in zip(TEXTS, MOODS, strict=True)]
    Path("t.json").write_text(json.dumps(rows))
    assert contents(whole("data=t.json")) == (TEXTS, MOODS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("new.json", '["so so good", "bad"]'),
        ("new.csv", "so so good\nbad\n"),
        ("new.txt", "id\tReview\n1\tso so good\n2\tbad\n"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is read in its place")
def test_predict_gets_every_text_of_a_table(here, name, text):
    Path(name).write_text(text, "utf-16")
    request = Request(paths=[Path(name)], columns=Columns(["review"], "mood", False))
    assert [item.text for item in request.texts()] == ["so so good", "bad"]
