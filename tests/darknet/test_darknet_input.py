"""Every text format in every form that people write it in, and what a data set's files mean."""

import re
import shutil
import unicodedata

import pytest
import torch

import frostline as fl
from frostline.codecs.labels import find_labels, read_boxes, read_names
from frostline.codecs.text import filled_lines, read_text
from frostline.data.datasets.classification import ClassificationSet
from frostline.sources.darknet.data_file import DataFile
from frostline.tasks.mean_ap import DetectionTally
from tests.darknet.darknet_support import colour_set
from tests.support import FIXTURES, TINY_CFG, Case

FILES = {
    "net.cfg": TINY_CFG,
    "set.data": "classes = 2\ntrain = mes données/list.txt\nnames = mes données/set.names\n",
    "mes données/list.txt": "mes données/é 1.png\nmes données/b #2.png\n",
    "mes données/set.names": "café au lait\nC# #1\n",
    "mes données/é 1.txt": "1 0.5 0.25 0.5 0.125\n0 0.75 0.5 0.25 0.5\n",
    "mes données/b #2.txt": "0 0.5 0.5 0.5 0.5\n",
}


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


FORMS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: text.encode("latin-1"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: f"{text}\n \n".encode(),
    "tabs": each_line(lambda line: "\t" + re.sub(r" ?= ?| (?=0\.)", "\t\\g<0>\t", line) + " \t"),
    "trailing comments": each_line(lambda line: line and f"{line}  # why, 1,5"),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "upper-case keys": lambda t: re.sub(r"(?m)^\[.*|^\w+ ?=", lambda m: m[0].upper(), t).encode(),
    "upper-case extensions": lambda t: re.sub(r"\.png|\.txt", lambda m: m[0].upper(), t).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_file_in_this_form_means_the_same(tmp_path, form):
    (tmp_path / "mes données").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_bytes(FORMS[form](text))
    for name in ("é 1.png", "b #2.png"):
        shutil.copy(Case("map").folder / "images" / "0.png", tmp_path / "mes données" / name)
    (tmp_path / "clean.cfg").write_text(TINY_CFG)
    assert repr(fl.load(tmp_path / "net.cfg")) == repr(fl.load(tmp_path / "clean.cfg"))
    files = DataFile(tmp_path / "set.data", 2, 3)
    images = files.with_boxes("train", keep=False)
    assert files.names() == ["café au lait", "C# #1"]
    assert [path.name for path in images.paths] == ["é 1.png", "b #2.png"]
    assert [boxes.tolist() for boxes in images.boxes] == [
        [[1, 0.5, 0.25, 0.5, 0.125], [0, 0.75, 0.5, 0.25, 0.5]],
        [[0, 0.5, 0.5, 0.5, 0.5]],
    ]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-16-be"),
        lambda text: f"# réseau, сеть\n{text}".replace("\n", "\r\n").encode("utf-16-le"),
        lambda text: b"\xef\xbb\xbf# caf\xe9\n" + f"# café\n{text}".encode(),
    ],
)
def test_a_network_in_unmarked_utf_16_or_mixed_encodings_trains_and_resumes(tiny, cli, encode):
    clean = repr(fl.load(tiny.cfg))
    tiny.cfg.write_bytes(encode(TINY_CFG))
    assert repr(fl.load(tiny.cfg)) == clean
    assert cli(*tiny.train, "--out", tiny.run, "--steps", 1).status == 0
    tiny.cfg.write_text(TINY_CFG)
    assert cli(*tiny.train, "--out", tiny.run, "--steps", 2, "--resume").status == 0
    assert cli("verify", tiny.run, "--json").data["ok"]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_is_read_without_a_word(tmp_path, caplog, content):
    (tmp_path / "a").write_bytes(content)
    assert (read_text(tmp_path / "a", "label file"), caplog.text) == ("", "")


@pytest.mark.parametrize("ending", ["weights", "caffemodel", "png", "safetensors"])
def test_a_binary_file_is_not_taken_for_text(ending):
    with pytest.raises(fl.FrostlineError, match="this is not text"):
        read_text(min(FIXTURES.rglob(f"*.{ending}")), "list")


def test_lines_keep_their_numbers(tmp_path):
    (tmp_path / "a").write_bytes(b"a\r\r\n\r\n b\r\xe9\x1a")
    assert list(filled_lines(read_text(tmp_path / "a", "list"))) == [(1, "a"), (3, "b"), (4, "é")]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n<!DOCTYPE html>", "a web page"), (b"version https://git-lfs", "LFS"), (bytes(9), "text")],
)
def test_what_is_no_cfg_is_named(tmp_path, content, message):
    (tmp_path / "a.cfg").write_bytes(content)
    with pytest.raises(fl.FrostlineError, match=message):
        fl.load(tmp_path / "a.cfg")


@pytest.mark.parametrize("line", ["0;0,5;0,5;0,1;0,1", "0,0,5,0,5,0,1,0,1", "0 0,5 0,5 1 1 " * 5])
def test_decimal_commas_are_named(tmp_path, line):
    (tmp_path / "a").write_text(line)
    with pytest.raises(fl.FrostlineError, match=r"a:1: .*decimal commas"):
        read_boxes(tmp_path / "a", 9)


def test_a_hash_may_be_a_class(tmp_path):
    (tmp_path / "a").write_text("#\nkey #\n")
    assert read_names(tmp_path / "a", 2) == ["#", "key #"]
    with pytest.warns(fl.FrostlineWarning, match="The first 1 are used"):
        (tmp_path / "a").write_text("a\nb\n")
        assert read_names(tmp_path / "a", 1, may_have_more=True) == ["a"]


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("voc/JPEGImages/a.b.JPG", "voc/labels/a.b.txt"),
        ("JPEGImages/a.jpg", "labels/a.txt"),
        ("coco/images/val2017/a.jpg", "coco/labels/val2017/a.txt"),
        ("images/set/images/train/a.webp", "images/set/labels/train/a.txt"),
        ("Images/a.Jpeg", "Labels/a.txt"),
        ("A.PNG", "A.TXT"),
    ],
)
def test_where_labels_are_found(tmp_path, monkeypatch, image, labels):
    monkeypatch.chdir(tmp_path)
    (tmp_path / labels).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / labels).touch()
    assert find_labels((tmp_path / image).relative_to(tmp_path)).samefile(labels)


def test_a_class_is_a_label_anywhere_in_the_listed_path(tmp_path):
    folder = colour_set(tmp_path / "red and blue", count=4).folder
    (folder / "i" / "3_red.png").rename(folder / "i" / "é.png")
    lines = ["i/0_red.png", "i\\1_green.png # not red", unicodedata.normalize("NFD", "i/é.png")]
    (listing := folder / "list.txt").write_text("\n".join(lines), encoding="utf-8")
    assert ClassificationSet(listing, ["green", "/é", "red"], 3).targets == [(2,), (0,), (1,)]
    with pytest.warns(fl.FrostlineWarning) as caught:
        assert ClassificationSet(listing, ["green", "re"], 3).targets == [(1,), (0, 1), ()]
    assert "(line 3)" in str(caught[0].message)
    assert re.search("list.txt:2: .* holds the labels green, re;", str(caught[1].message))
    with pytest.raises(fl.FrostlineError, match="no path holds a label"):
        ClassificationSet(listing, ["RED"], 3)


def test_a_detection_of_a_difficult_object_counts_for_nothing():
    here, there, nowhere = [0.2, 0.2, 0.1, 0.1], [0.6, 0.6, 0.1, 0.1], [0.9, 0.9, 0.1, 0.1]
    found = [[*there, 0.9, 0], [*nowhere, 0.8, 0], [*here, 0.7, 0], [*here, 0.6, 0]]
    scores = []
    for difficult in ([[0, *there], [0, *here]], [[1, *there]]):
        tally = DetectionTally(2)
        tally.add(torch.tensor(found), torch.tensor([[0, *here]]), torch.tensor(difficult))
        scores += [tally.scores().average_precisions[0], tally.scores().precision]
    assert scores == pytest.approx([1 / 2, 1 / 3, 1 / 3, 1 / 4])


def test_labels_moved_to_the_difficult_list_stop_counting_against_a_detector(cli, tmp_path):
    folder = shutil.copytree(Case("map").folder, tmp_path / "set")
    for labels in list(folder.glob("images/*.txt")):
        lines = labels.read_text().splitlines(keepends=True)
        labels.write_text("".join(lines[:3]))
        labels.with_name(f"hard_{labels.name}").write_text("".join(lines[3:]))
    (folder / "hard.txt").write_text("".join(f"images/hard_{n}.png\n" for n in range(6)))
    data = folder / "set.data"
    line = "eval", folder / "net.cfg", "--weights", folder / "net.weights", "--data", data, "--json"
    without = cli(*line).data
    data.write_text(data.read_text() + "difficult = hard.txt\n")
    with_them = cli(*line).data
    assert (with_them["recall"], with_them["map50"] > without["map50"]) == (without["recall"], True)
    (folder / "hard.txt").write_text("images/hard_0.png\n")
    assert "has 1 lines" in cli(*line).err
