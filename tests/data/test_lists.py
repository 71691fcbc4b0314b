"""Sets of labels and tagged words, in the forms that people have them."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from frostline.errors import FormatError, FrostlineWarning
from frostline.recipes.datasets import open_splits
from frostline.recipes.recipe import Override, open_recipe

NAMES = ["art", "big law", "sea"]
SETS = [[0], [0, 1], [], [1, 2], [2], [0, 1, 2], [1], [0, 2]]
LISTS = [[NAMES[n] for n in own] for own in SETS]
HOT = [[int(n in own) for n in range(3)] for own in SETS]
TEXTS = [f"text number {n}" for n in range(len(SETS))]
WORDS = [["Ann", "O'Day", "said", '"', "no", ","], ["#", "Rome"], ["in", "New", "York", "."]]
TAGS = [["B-P", "I-P", "O", "O", "O", "O"], ["O", "B-L"], ["O", "B-L", "I-L", "O"]]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(path, *settings):
    Path("r.toml").write_text('[layers]\nhead = { kind = "Linear", out_features = 2 }')
    changes = [Override.parse(one) for one in (f"data={path}", *settings)]
    return open_splits(open_recipe(Path("r.toml"), changes))


def whole(path, *settings):
    return opened(path, "data.split=0", *settings).train


def as_lines(**columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    Path("d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "d.jsonl"


def as_csv(path="d.csv", **columns):
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def as_parquet(named, names, **columns):
    feature = {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": names}}
    about = {"huggingface": json.dumps({"info": {"features": {named: feature}}})}
    pq.write_table(pa.table(columns, metadata=about), "d.parquet")
    return "d.parquet"


def as_conll(path="d.txt", line="{} {}\n", start="", end="\n"):
    each = zip(WORDS, TAGS, strict=True)
    blocks = ("".join(map(line.format, a, b, range(1, 99))) for a, b in each)
    Path(path).write_bytes((start + end.join(blocks)).encode())
    return path


def cells(spell):
    return lambda: [as_csv(text=TEXTS, labels=[*map(spell, LISTS)])]


FLAGS = dict(zip(NAMES, np.array(HOT).T.tolist(), strict=True))
CLASSES = f"data.classes={NAMES}"
SET_FORMS = {
    "names": lambda: [as_lines(text=TEXTS, labels=LISTS)],
    "another column": lambda: [as_lines(plot=TEXTS, genres=LISTS)],
    "numbers": lambda: [as_lines(text=TEXTS, labels=SETS), CLASSES],
    "multi-hot": lambda: [as_lines(text=TEXTS, labels=HOT), CLASSES],
    "floats": lambda: [as_csv(text=TEXTS, labels=[*np.array(HOT, float)]), CLASSES],
    "class labels": lambda: [as_parquet("labels", NAMES, text=TEXTS, labels=SETS)],
    "commas": lambda: [as_csv(text=TEXTS, label=[str(s)[1:-1] for s in SETS]), CLASSES],
    "columns": lambda: [as_csv(text=TEXTS, **FLAGS), "data.target=art,big law, sea"],
    "all columns": lambda: [as_csv(text=TEXTS, **FLAGS), "train.task=multilabel"],
    **{mark: cells(mark.join) for mark in ("|", ";", ", ")},
    **{spell.__name__: cells(spell) for spell in (repr, json.dumps, np.array)},
}


@pytest.mark.parametrize("form", SET_FORMS)
def test_every_form_of_label_sets(form):
    found = whole(*SET_FORMS[form]())
    assert list(found.classes) == NAMES
    assert [found.read(key)[1].tolist() for key in found.keys] == HOT


@pytest.mark.parametrize(
    "labels",
    [["Food, drink", "Art; law", "Sea"], [["a"], ["b"], ["c"]], ["[none]", "(a)", "[some]"]],
)
def test_what_has_one_label_in_each_row_is_classified(labels):
    found = whole(as_lines(text=TEXTS[:6], label=labels * 2))
    assert found.lists is None and len(found.classes) == 3


def test_labels_with_two_readings_name_both():
    data = as_csv(text=TEXTS + TEXTS[:1], label=["a", "b", "a|b"] * 3)
    with pytest.raises(FormatError, match="--task classify or --task multilabel"):
        whole(data)
    assert whole(data, "train.task=multilabel").classes == ["a", "b"]
    data = as_csv(text=TEXTS, label=["inn, dear", "inn, cheap", "bus, dear", "bus, cheap"] * 2)
    with pytest.warns(FrostlineWarning, match="--task classify or --task multilabel"):
        assert len(whole(data).classes) == 4


def test_a_validation_set_is_numbered_as_the_training_set_is():
    as_csv("v.csv", text=["x", "y"], labels=["sea", "big law"])
    valid = opened(cells("|".join)()[0], "data.valid=v.csv").valid
    assert [valid.read(key)[1].tolist() for key in valid.keys] == [[0, 0, 1], [0, 1, 0]]


def numbered_tags():
    names = ["O", "B-P", "I-P", "B-L", "I-L"]
    numbers = [[*map(names.index, own)] for own in TAGS]
    return as_parquet("ner_tags", names, tokens=WORDS, pos_tags=numbers[::-1], ner_tags=numbers)


def conll_folder():
    Path("set").mkdir()
    Path("set/readme.txt").write_text("Some words about this.\n\nAnd some more.")
    return Path(as_conll("set/train.txt")).parent


WORD_FORMS = {
    "json": lambda: as_lines(id=[1, 2, 3], tokens=WORDS, ner_tags=TAGS),
    "beside a text": lambda: as_lines(text=["a", "b", "c"], words=WORDS, labels=TAGS),
    "class labels": numbered_tags,
    "python": lambda: as_csv(tokens=WORDS, tags=TAGS),
    "numpy": lambda: as_csv(tokens=map(np.array, WORDS), tags=map(np.array, TAGS)),
    "blanks": lambda: as_csv(text=map(" ".join, WORDS), labels=map(",".join, TAGS)),
    "conll": as_conll,
    "2003": lambda: as_conll("eng.train", "{} NN B-NP {}\r\n", "-DOCSTART- -X- -X- O\r\n\r\n"),
    "tabs": lambda: as_conll("d.tsv", "{}\t{}\n", "\ufeffword\ttag\n", "\t\n\n"),
    "numbered": lambda: as_conll("d.iob2", "{2}\t{0}\t{1}\t-\n", "# sent_id = 1\n"),
    "folder": conll_folder,
}


@pytest.mark.parametrize("form", WORD_FORMS)
def test_every_form_of_tagged_words(form):
    found = whole(WORD_FORMS[form]())
    read = [found.read(key) for key in found.keys]
    assert [words for words, _ in read] == WORDS
    assert [[found.classes[n] for n in tags] for _, tags in read] == TAGS


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: [as_lines(tokens=WORDS, tags=[TAGS[0], ["O"], TAGS[2]])],
            'd.jsonl:2: "tokens" has 2 words, but "tags" has 1 tags',
        ),
        (lambda: [as_conll(start="a O\nb\n\n")], "d.txt:2: should have 2 columns"),
        (
            lambda: [as_lines(text=TEXTS, labels=[*HOT[1:], [0, 1]])],
            'd.jsonl:8: "labels" has 2 values, where the other rows have 3',
        ),
        (lambda: [as_lines(text=TEXTS, labels=[*LISTS[1:], None])], r"d.jsonl:8: .* Write \[\]"),
        (
            lambda: [as_csv(text=TEXTS[:2], a=[0, 1], b=[1, ""]), "data.target=a,b"],
            "d.csv:3: \"b\" is '', where a label's column has 0 or 1",
        ),
        (lambda: [as_csv(text=TEXTS, **FLAGS)], "or several: --target art,big law,sea"),
    ],
)
def test_a_fault_is_named_with_its_line(make, message):
    with pytest.raises(FormatError, match=message):
        whole(*make())
