"""Detection data as Roboflow, CVAT and Ultralytics export it, and projects that were moved."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from frostline.sources.darknet.data_file import detection_data

CFG = """[net] width=16 height=16 channels=3 batch=2 max_batches=2
[convolutional] filters=7 size=3 stride=4 activation=linear [yolo] classes=2 anchors=4,4"""
NAMES = "nut\nno\n"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def boxed(images, count, labels=None):
    """Write images with one box each, and return their list."""
    Path(images).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        cv2.imwrite(f"{images}/{number}.png", np.full((16, 16, 3), 40 * number, np.uint8))
        write(f"{labels or images}/{number}.txt", f"{number % 2} 0.5 0.5 0.4 0.3\n")
    return "".join(f"{images}/{number}.png\n" for number in range(count))


def roboflow_darknet():
    for split, count in (("train", 3), ("valid", 2), ("test", 1)):
        boxed(f"set/{split}", count)
        write(f"set/{split}/_darknet.labels", NAMES)


def roboflow_yolo():
    for split, count in (("train", 3), ("valid", 2)):
        boxed(f"set/{split}/images", count, f"set/{split}/labels")
        boxed(f"{split}/images", 1, f"{split}/labels")  # This is where ../ really leads.
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write("set/data.yaml", f"{paths}nc: 2\nnames: ['nut', 'no']\nroboflow:\n  version: 1\n")


def cvat():
    for subset, count in (("Train", 3), ("Validation", 2)):
        write(f"set/{subset}.txt", boxed(f"set/obj_{subset}_data", count).replace("set/", "data/"))
        write(f"data/{subset}.txt", boxed(f"data/obj_{subset}_data", 1))  # Another export.
    write("set/obj.names", NAMES)
    lists = "Train = data/Train.txt\nValidation = data/Validation.txt\n"
    write("set/obj.data", f"classes = 2\n{lists}names = data/obj.names\nbackup = backup/\n")


def cvat_ultralytics():
    for subset, count in (("Train", 3), ("Validation", 2)):
        listing = boxed(f"set/images/{subset}", count, f"set/labels/{subset}")
        write(f"set/{subset}.txt", listing.replace("set/", "data/"))
    lists = "Train: Train.txt\nValidation: Validation.txt\n"
    write("set/data.yaml", f"{lists}names:\n  0: nut\n  1: no\npath: .\n")


def ultralytics():
    for split, count in (("train2017/a", 1), ("extra", 2), ("val2017", 2)):
        boxed(f"set/images/{split}", count, f"set/labels/{split}")
    paths = (
        "path: /old/parts\ntrain: [images/train2017, images/extra]\nval: images\\val2017\ntest:\n"
    )
    write("set/parts.yml", f"{paths}names:\n  1: no\n  0: nut # small\ndownload: exit 1\n")


def bare_folders():
    for split, count in (("seg_train", 3), ("holdout", 2)):
        boxed(f"set/images/{split}", count, f"set/labels/{split}")
    write("set/classes.txt", NAMES)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("net.cfg", "\n".join(CFG.split()))


def check(cli, *more):
    result = cli("check", "net.cfg", "--data", *more, "--json")
    assert (result.status, result.err) == (0, "")
    return result.data["images"], [one["name"] for one in result.data["classes"]]


@pytest.mark.parametrize(
    "make", [roboflow_darknet, roboflow_yolo, cvat, cvat_ultralytics, ultralytics, bare_folders]
)
def test_an_export_is_read_from_its_folder_or_its_file(cli, make):
    make()
    for data in ("set", *Path("set").glob("*.y*ml"), *Path("set").glob("*.data")):
        assert check(cli, data) == ({"train": 3, "valid": 2}, ["nut", "no"])


def test_a_run_says_what_it_read_and_keeps_the_names(cli):
    roboflow_darknet()
    write("set/train/0.txt", "")
    trained = cli("train", "net.cfg", "--data", "set", "--json")
    said = (
        "Task: detection, with 2 classes (nut, no).\nset: 3 images in train, 2 images in valid.\n"
        "  train is set/train, with 2 boxes, and 1 image without any.\n"
        "  valid is set/valid, with 2 boxes.\n  Not used: test.\n"
    )
    assert said in trained.err
    assert said in cli("check", "net.cfg", "--data", "set").out
    assert cli("eval", "run", "--data", "set", "--json").data["map50"] == trained.data["map50"]
    assert cli("eval", "run", "--data", "set/test", "--json").data["images"] == 1
    found = cli("predict", "run", "set/test/0.png", "--thresh", 0.001, "--json").data
    assert {one["label"] for one in found} == {"nut", "no"}


def test_valid_chooses_the_set_to_score(cli):
    roboflow_darknet()
    write("four.txt", boxed("more", 4))
    assert check(cli, "set", "--valid", "set/train")[0] == {"train": 3, "valid": 3}
    assert check(cli, "set/train", "--valid", "four.txt") == (
        {"train": 3, "valid": 4},
        ["nut", "no"],
    )
    write("recipe.toml", 'model = "net.cfg"\n[data]\ntrain = "set"\nvalid = "four.txt"\n')
    assert "4 images in valid" in cli("train", "recipe.toml").err
    assert cli("eval", "run", "--json").data["images"] == 4
    assert cli("eval", "run", "--valid", "set/test", "--json").data["images"] == 1
    boxed("unnamed/day", 1), boxed("unnamed/night", 1)
    assert "any of day, night could be" in cli("check", "net.cfg", "--data", "unnamed").err
    write("more/classes.txt", "no\nnut\n")
    assert "same order" in cli("check", "net.cfg", "--data", "set", "--valid", "more").err


def test_a_polygon_gives_the_box_around_it():
    roboflow_yolo()
    write("set/train/labels/0.txt", "1 0 0 .5 0 0 .25 .5 .5 .25 0 .5 .25 0 .5\n")
    images = detection_data(Path("set"), 2, 3).with_boxes("train", keep=False)
    assert images.boxes[0].tolist() == [[1, 0.25, 0.25, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("set/valid/_darknet.labels", "no\nnut\n", "two meanings"),
        ("set/data.yaml", "train: train\nnames: [a, b, c]", "Set classes=3"),
        ("set/data.yaml", "train: train\nnc: 3\nnames: [a, b]", "nc is not 2"),
        ("set/data.yaml", "train: train\nnames: {1: a, 2: b}", "from 0"),
        ("set/data.yaml", "train: train\nval: gone", "val: gone is not found"),
        ("set/data.yaml", "train: train\nnames: [a,\n: b: c", "data.yaml:3: cannot be read"),
        ("set/data.yaml", "train: train\nkpt_shape: [2, 3]", "poses"),
        (
            "set/val_2/0.png",
            "",
            "any of val_2, valid could be the set to score on. Give one with --valid",
        ),
    ],
)
def test_two_readings_and_faults_are_refused(cli, file, text, message):
    roboflow_darknet()
    write(file, text)
    result = cli("train", "net.cfg", "--data", "set")
    assert (result.status, message in result.err, Path("run").exists()) == (2, True, False)


def test_a_project_with_absolute_paths_resumes_after_a_move(cli, tmp_path, monkeypatch):
    before = tmp_path / "before"
    write(before / "data/train.txt", boxed(before / "data/obj", 3))
    write(before / "data/obj.data", f"train={before}/data/train.txt\n")
    shutil.copy("net.cfg", before)
    train = "train", "net.cfg", "--data", "data/obj.data"
    monkeypatch.chdir(before)
    assert cli(*train, "--out", "whole").status == cli(*train, "--steps", 1).status == 0
    monkeypatch.chdir(before.rename(tmp_path / "after"))
    assert "so data/train.txt is read" in cli(*train, "--resume").err
    assert Path("run/final.weights").read_bytes() == Path("whole/final.weights").read_bytes()


def test_a_run_on_a_data_file_keeps_the_names(cli):
    cvat()
    assert cli("train", "net.cfg", "--data", "set/obj.data").status == 0
    shutil.rmtree("set")
    found = cli("predict", "run", "data/obj_Train_data/0.png", "--thresh", 0.001, "--json").data
    assert {one["label"] for one in found} == {"nut", "no"}
    assert "reads no table" in cli("eval", "run", "--target", "label").err
    write("boxes.csv", "filename,xmin\n")
    assert "in a YOLO format" in cli("check", "net.cfg", "--data", "boxes.csv").err
