"""Darknet's own command lines, `check`, and classifiers in every command."""

import io
import json
import re
import struct
import sys

import numpy as np
import pytest

from frostline.sources.darknet import backups, job
from tests.darknet.darknet_support import CLASSIFIER_CFG, colour_set, write_weights
from tests.support import TINY_CFG, Case, shared


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def colours(tmp_path):
    """With weights that score each class by the mean of its channel, but swap green and blue."""
    made = colour_set(tmp_path / "set")
    first, second = np.zeros((6, 3, 3, 3)), np.zeros((3, 6))
    first[range(3), range(3), 1, 1], second[range(3), (0, 2, 1)] = 1, 4
    second[0, 0], second[2, 2] = 5, 2
    values = np.concatenate([np.zeros(6), first.ravel(), np.zeros(3), second.ravel()])
    made.weights = write_weights(tmp_path / "swapped.weights", values)
    return made


def seen(path):
    return struct.unpack_from("<Q", path.read_bytes(), 12)[0]


def test_a_classifier_learns_and_is_scored(cli, colours, tmp_path):
    result = cli("train", colours.cfg, "--data", colours.data, "--json")
    assert (result.status, result.data["top1"], result.data["top2"]) == (0, 1, 1)
    assert cli("verify", "run").status == 0
    image = colours.folder / "i" / "2_blue.png"
    files = "--weights", "run/final.weights", "--names", colours.folder / "labels.txt"
    (best,) = cli(
        "predict", colours.cfg, image, *files, "--thresh", 1, "--save", ".", "--json"
    ).data
    assert (best["label"], best["box"], best["score"] > 0.5) == ("blue", None, True)
    assert (tmp_path / "2_blue.boxes.jpg").exists()


def test_accuracy_and_scores_of_known_weights(cli, colours):
    files = "--weights", colours.weights, "--data", colours.data
    found = cli("eval", colours.cfg, *files, "--json").data
    assert (found["top1"], found["top2"], found["images"]) == (pytest.approx(1 / 3), 2 / 3, 9)
    assert found["classes"][1] == {"name": "green", "images": 3, "top1": 0}
    line = colours.data, colours.cfg, colours.weights
    assert cli("classifier", "valid", *line).out == "8: top 1: 0.333333, top 2: 0.666667\n"
    lines = cli("classifier", "predict", *line, "set/i/0_red.png").out.splitlines()
    scores = np.exp(np.array([5 * 220, 6 * 30, 4 * 30]) / 255)
    assert [text.split(": ")[0] for text in lines[1:]] == ["red", "blue"]
    assert float(lines[1][5:]) == pytest.approx(scores[0] / scores.sum(), abs=0.01)


def test_training_fills_the_backup_folder(cli, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(backups, "_LAST_EVERY", 5)
    monkeypatch.setattr(backups, "_NUMBERED_EVERY", 6)
    colours.data.write_text(colours.data.read_text() + "backup = kept\\here/ # a comment\n")
    line, kept = ("classifier", "train", colours.data, colours.cfg), tmp_path / "kept" / "here"
    assert cli(*line, "-dont_show", "-gpus", "0").status == 0
    counts = {path.name: seen(path) // 6 for path in kept.glob("*.weights")}
    endings = {"6": 6, "12": 12, "last": 10, "final": 12}
    assert counts == {f"colours_{ending}.weights": count for ending, count in endings.items()}
    assert "updates 11 to 12" in cli(*line, kept / "colours_last.weights").err
    assert "clear" in cli(*line, kept / "colours_final.weights").err
    assert "updates 1 to 12" in cli(*line, kept / "colours_final.weights", "-clear").err
    assert [cli("verify", kept / f"colours_run{number}").status for number in (1, 2, 3)] == [0] * 3


def test_a_mosaic_run_resumes_to_the_same_bytes(cli, tiny, tmp_path):
    text = TINY_CFG.replace("hue=.1", "mosaic=1\nletter_box=1")
    line, finals = ("detector", "train", tiny.data, tiny.cfg, tiny.weights), []
    for length, more in ((6, []), (3, []), (6, ["--resume"])):
        tiny.cfg.write_text(text.replace("max_batches=6", f"max_batches={length}"))
        assert cli(*line, *more).status == 0
        finals.append((tmp_path / "backup" / "tiny_final.weights").read_bytes())
    assert finals[0] == finals[2] != finals[1]
    assert not (tmp_path / "backup" / "tiny_best.weights").exists()


@pytest.mark.parametrize("every", [2, 100])
def test_map_keeps_the_best_weights(cli, tiny, tmp_path, monkeypatch, every):
    monkeypatch.setattr(job, "_FEWEST_UPDATES_BETWEEN", every)
    monkeypatch.setattr(job, "_PASSES_BETWEEN", 0)
    files, loose = (tiny.data, tiny.cfg), ("-iou_thresh", 0.1)
    assert cli("detector", "train", *files, tiny.weights, "-map", *loose).status == 0
    lines = map(json.loads, (tmp_path / "backup/tiny_run1/metrics.jsonl").read_text().splitlines())
    scores = {line["step"]: line["scores"]["map10"] for line in lines if "scores" in line}
    assert list(scores) == ([2, 4, 6] if every == 2 else [6])
    best = tmp_path / "backup" / "tiny_best.weights"
    assert seen(best) == 4 * max(scores, key=scores.get)
    again = cli("detector", "map", *files, best, *loose, "--json").data
    assert again["map10"] == pytest.approx(max(scores.values()), abs=1e-6)


@pytest.mark.parametrize("how", Case("map").facts["map"], ids=str)
def test_detector_map_prints_darknets_number(cli, how):
    case = Case("map")
    files = (case.folder / name for name in ("set.data", "net.cfg", "net.weights"))
    out = cli("detector", "map", *files, "-points", how["points"], "-iou_thresh", how["iou_thresh"])
    found = re.search(rf"precision \(mAP@{how['iou_thresh']:.2f}\) = (\S+), or", out.out)
    case.assert_close("map", float(found[1]), how["map"])


def test_detector_test_reads_paths_from_standard_input(cli, tiny, tmp_path, monkeypatch):
    images = [f"set/images/000{number}.png" for number in (0, 1)]
    line = "detector", "test", tiny.data, tiny.cfg, tiny.weights, "-thresh", 0.2
    wanted = cli(
        "predict", tiny.cfg, *images, "--weights", tiny.weights, "--thresh", 0.2, "--json"
    ).data
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{images[0]}\r\n\nno.png\n{images[1]}"))
    result = cli(*line, "-ext_output", "-out", "result.json")
    assert (result.status, "no.png: this image does not exist" in result.err) == (2, True)
    printed = re.findall(r"(?m)^(?:disc|cross): \d+%\t\(left_x: +(-?\d+) +top_y:", result.out)
    assert sorted(map(int, printed)) == pytest.approx(sorted(o["box"][0] for o in wanted), abs=0.51)
    frames = json.loads((tmp_path / "result.json").read_text())
    assert [frame["filename"] for frame in frames] == images
    left, _, width, _ = wanted[0]["box"]
    place = frames[0]["objects"][0]["relative_coordinates"]
    assert place["center_x"] == pytest.approx((left + width / 2) / 128, abs=1e-3)
    assert (tmp_path / "predictions.jpg").exists()
    assert "left_x" not in cli(*line, images[0]).out


def test_partial_gives_darknets_bytes(cli, tmp_path):
    folder = shared("data/yolo-fastest")
    for cfg in ("yolo-fastest-1.1.cfg", "bccd-frozen.cfg"):
        assert (
            cli("partial", folder / cfg, folder / "yolo-fastest-1.1.weights", "a", 109).status == 0
        )
        assert (tmp_path / "a").read_bytes() == (folder / "yolo-fastest-1.1.conv.109").read_bytes()


@pytest.mark.parametrize("classes", [1, 9])
def test_weights_for_other_classes_come_with_a_command_that_works(cli, tiny, tmp_path, classes):
    text = TINY_CFG.replace("classes=2", f"classes={classes}")
    tiny.cfg.write_text(text.replace("filters=14", f"filters={2 * (5 + classes)}"))
    result = cli("check", tiny.cfg, "--weights", tiny.weights)
    assert (result.status, f"for 2 classes, not {classes}" in result.err) == (2, True)
    assert cli(*result.err.splitlines()[-1].split()[1:]).status == 0
    assert cli("check", tiny.cfg, "--weights", "tiny.conv.3", "--json").data["fresh_layers"] == [
        "3"
    ]
    assert (tmp_path / "tiny.conv.3").read_bytes() == tiny.weights.read_bytes()[: -4 * 14 * 9]
    assert "at most 3" in cli("partial", tiny.cfg, "tiny.conv.3", "b", 4).err
    assert "also reads it" in cli("partial", tiny.cfg, "tiny.conv.3", "tiny.conv.3", 1).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("detector train DATA CFG -dontshow", "Nearest: -dont_show"),
        ("detector test DATA CFG", "needs a weights file"),
        ("detector map DATA CFG WEIGHTS -points 1", "at least 2"),
        ("detector demo DATA CFG WEIGHTS", "'train', 'test', 'map'"),
        ("detector train CFG DATA", "Check the order"),
        ("detector map CFG DATA WEIGHTS", "Check the order"),
        ("classifier train DATA CFG", "Use `frostline detector`"),
        ("classifier valid DATA CFG WEIGHTS", "Use `frostline detector`"),
    ],
)
def test_a_wrong_line_is_explained(cli, tiny, tmp_path, words, message):
    files = {"DATA": tiny.data, "CFG": tiny.cfg, "WEIGHTS": tiny.weights}
    result = cli(*(files.get(word, word) for word in words.split()))
    assert (result.status, message in result.err) == (2, True)
    assert not (tmp_path / "backup").exists()


def test_check_counts_each_class(cli, tiny, colours):
    found = cli("check", tiny.cfg, "--data", tiny.data, "--json").data
    labels = [path.read_text() for path in sorted(tiny.data.parent.glob("images/*.txt"))]
    for kind, own in enumerate(found["classes"]):
        counts = [len(re.findall(f"(?m)^{kind} ", text)) for text in labels]
        assert (own["train"], own["valid"]) == (sum(counts[:6]), sum(counts[6:]))
    assert found["images"] == {"train": 6, "valid": 3}
    assert re.search(r"green +3 +3\n", cli("check", colours.cfg, "--data", colours.data).out)


def test_check_and_train_report_everything_at_once(cli, tiny):
    images = tiny.data.parent / "images"
    (images / "0000.txt").write_text("5 .5 .5 .1 .1\n0 60 60 9 9\n0 70 70 9 9\n")
    (images / "0001.png").write_text("<html>Not found</html>")
    (images / "0007.png").unlink()
    wanted = ["0000.txt:1: class 5", "0000.txt:2: the box", "line 3", "web page", "valid.txt:2"]
    assert all(part in cli(*tiny.train).err for part in ("4 problems", *wanted))
    (tiny.data.parent / "shapes.names").write_text("one")
    tiny.cfg.write_text(TINY_CFG.replace("hue=.1", "policy=stpes"))
    write_weights(tiny.weights, np.full(4 * 4 + 4 * 27, np.nan))
    result = cli("check", *tiny.train[1:6])
    assert result.status == 2
    assert all(part in result.err for part in ("7 problems", *wanted, "1 names", "steps", "finite"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("filters=3", "filters=5", r"cfg:17: .*classes=3\. Set filters=3"),
        ("max_crop=12", "contrastive=1", r"cfg:8: .*not supported in training a classifier"),
        ("channels=3", "channels=2", r"cfg:5: .*Use 1 or 3"),
    ],
)
def test_a_classifier_that_does_not_fit(cli, colours, old, new, message):
    colours.cfg.write_text(CLASSIFIER_CFG.replace(old, new))
    result = cli("train", colours.cfg, "--data", colours.data)
    assert (result.status, bool(re.search(message, result.err))) == (2, True)


def test_a_classifier_without_max_batches_has_no_end(cli, colours):
    colours.cfg.write_text(CLASSIFIER_CFG.replace("max_batches=12\n", ""))
    assert (
        cli("train", colours.cfg, "--data", colours.data, "--steps", 3, "--json").data["steps"] == 3
    )


def test_the_average_of_a_short_run_lies_beside_its_weights(cli, colours):
    colours.cfg.write_text(CLASSIFIER_CFG.replace("max_crop=12", "ema_alpha=0.5"))
    assert "never replaces" in cli("train", colours.cfg, "--data", colours.data).err
    line, scores = ("predict", colours.cfg, "set/i/0_red.png", "--json", "--weights"), []
    for name in ("final.weights", "average.safetensors"):
        scores.append(cli(*line, f"run/{name}").data[0]["score"])
    assert 0 < abs(scores[0] - scores[1]) < 0.2
