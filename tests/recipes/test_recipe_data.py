"""Each kind of data, the split, and what becomes of a picture."""

import gzip
import json
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import frostline as fl
from frostline.data.transforms.images import Augmentation, ImagePreprocessor
from tests.caffe.support import datum, write_lmdb
from tests.recipes.support import COLOURS, draw_classes, picture, refused, sets_of, trained

PICTURES, LABELS = np.stack([picture(n % 3, n) for n in range(12)]), np.arange(12, dtype="u1") % 3


def contents(examples):
    keys = examples.keys.tolist()
    return [examples.read(key)[0] for key in keys], [examples.classes[n] for n in examples.labels]


def write_idx(path, values):
    content = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape) + bytes(values)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_the_split_is_seeded_by_class_and_apart_from_the_runs_seed(here):
    train, valid, classes, share = sets_of()
    assert (classes, share, Counter(valid.labels)) == (sorted(COLOURS), 0.2, {0: 2, 1: 2, 2: 2})
    assert sorted([*train.keys, *valid.keys]) == list(range(30))
    assert list(sets_of("train.seed=5").valid.keys) == list(valid.keys)
    assert list(sets_of("data.seed=5").valid.keys) != list(valid.keys)
    assert Counter(sets_of("data.limit=9").train.labels) == {0: 3, 1: 3, 2: 3}
    assert sets_of("data.split=0").valid is None


def test_clutter_is_passed_over_and_other_files_are_named(here):
    for name in (".DS_Store", "red/Thumbs.db", "red/._0.png", "__MACOSX/red/0.png", ".git/a.png"):
        (Path("photos") / name).parent.mkdir(exist_ok=True, parents=True)
        (Path("photos") / name).write_text("x")
    Path("photos/red/deep").mkdir()
    Path("photos/red/0.png").rename("photos/red/deep/0.PNG")
    Path("photos/red/deep/loop").symlink_to("..")
    assert len(sets_of("data.split=0").train) == 30
    Path("photos/red/a.heic").write_text("x")
    with pytest.warns(fl.FrostlineWarning, match=r"red/a\.heic"):
        assert sets_of().classes == sorted(COLOURS)


def test_a_validation_folder_that_lacks_a_class_keeps_the_others_numbers(here, cli):
    draw_classes(Path("both/train"), 3), draw_classes(Path("both/val"), 2, ["red"])
    train, valid, _, share = sets_of("data=both")
    assert (len(train), list(valid.labels), share) == (9, [2, 2], None)
    Path("both/val/red").rename("both/val/Red")
    assert 'the class "Red", which the model does not' in refused(cli, "--data", "both")


def test_every_damaged_image_is_named_before_training(here, cli):
    for name in ("red/1.png", "blue/7.png"):
        (Path("photos") / name).write_bytes(b"\x89PNG")
    said = refused(cli)
    assert "red/1.png" in said and "blue/7.png" in said


def test_folders_that_give_no_classes(here, cli):
    assert "Give each class a folder" in refused(cli, "--data", "photos/red")
    assert 'only the class "red"' in refused(cli, "--data", draw_classes(Path("one"), 2, ["red"]))


def test_idx(here, cli):
    write_idx(Path("set/train-images-idx3-ubyte.gz"), PICTURES[..., 0])
    write_idx(Path("set/train-labels-idx1-ubyte"), LABELS)
    write_idx(Path("set/t10k-images.idx3-ubyte"), PICTURES[:2, ..., 1])
    write_idx(Path("set/t10k-labels.idx1-ubyte.gz"), LABELS[:2])
    train, valid, _, _ = sets_of("data=set", 'data.classes=["a", "b", "c"]')
    assert np.array_equal(contents(train)[0], PICTURES[..., :1])
    assert contents(valid)[1] == ["a", "b"]
    assert trained(cli, "--data", "set").data["steps"] == 8
    assert "has class 2" in refused(cli, "--data", "set", "--set", 'data.classes=["a", "b"]')
    Path("set/train-labels-idx1-ubyte").write_bytes(struct.pack(">II", 0x801, 12))
    assert "does not have the 12 values" in refused(cli, "--data", "set")


def test_an_lmdb_gives_rgb_from_raw_and_encoded_records(here):
    raw = [datum(p[..., ::-1].transpose(2, 0, 1), n % 3) for n, p in enumerate(PICTURES[:2])]
    write_lmdb(Path("db"), [*raw, datum(Path("photos/blue/0.png").read_bytes(), 2)])
    pictures, names = contents(sets_of("data=db", "data.split=0").train)
    assert np.array_equal(pictures, [*PICTURES[:2], picture(2, [0, 0])])
    assert names == ["0", "1", "2"]


def test_lists_of_darknet_and_of_caffe(here, cli):
    paths = ["photos/red/0.png", "photos/blue/1.png", "photos/green/2.png"]
    Path("train.list").write_text("\n".join(paths))
    Path("numbered.txt").write_text("".join(f"{path} {2 - n}\n" for n, path in enumerate(paths)))
    Path("labels.txt").write_text("\n".join(COLOURS))
    Path("a.data").write_text("classes=3\ntrain=train.list\nvalid=train.list\nlabels=labels.txt\n")
    assert list(sets_of("data=a.data").valid.labels) == [0, 2, 1]
    assert contents(sets_of("data=train.list").train)[1] == ["red", "blue", "green"]
    assert list(sets_of("data=numbered.txt").train.labels) == [2, 1, 0]
    Path("train.list").write_text("photos/red/0.png\nphotos/red/absent.png")
    assert "train.list:2" in refused(cli, "--data", "a.data")


@pytest.mark.parametrize("mark", ",;\t")
def test_a_table_of_texts(here, cli, mark):
    rows = ["A title", "", "id,Label,Text", '1,yes,"a,\nb"', "", "2,no ,c"]
    Path("t.csv").write_text("\n".join(rows).replace(",", mark))
    assert contents(sets_of("data=t.csv").train) == ([f"a{mark}\nb", "c"], ["yes", "no"])
    Path("t.csv").write_text("text,label\nfine,yes\nnot, fine,no\n".replace(",", mark))
    assert "t.csv:3" in refused(cli, "--data", "t.csv")


DATASETS = """
import torch
from PIL import Image
from pathlib import Path

def pictures():
    return [(Image.open(p).copy(), p.parent.name) for p in sorted(Path("photos").glob("*/*"))]

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, n):
        return torch.randn(3, 8, 8) + 3 * (n % 2), n % 2

class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield from ((torch.full((3, 8, 8), n / 2), n) for n in range(3))

def values(count):
    x = torch.randn(count, 3, 8, 8)
    whole = torch.utils.data.TensorDataset(x, x.mean((2, 3)))
    return whole, torch.utils.data.Subset(whole, range(5))

def broken():
    return 1 / 0
"""


def test_any_dataset(here, cli):
    Path("mine.py").write_text(DATASETS)
    assert sets_of("data=mine:pictures").classes == sorted(COLOURS)
    assert trained(cli, "--data", "mine:pictures", out="a").data["top1"] == 1
    assert len(sets_of("data=mine:Endless", "data.limit=30").train) == 24
    regression = "data=mine.py:values", "data.arguments.count=12", "layers.head.out_features=3"
    arguments = [f"--set={one}" for one in regression]
    assert "computing the loss" not in trained(cli, *arguments, "--set=train.loss=mse", out="b").err
    assert cli("eval", "b", "--json").data.keys() == {"loss", "mae", "rmse", "r2", "images"}
    assert "mine.py:26: ZeroDivisionError" in refused(cli, "--data", "mine:broken")
    assert "is for pictures" in refused(cli, "--data", "mine:Noisy", "--set", "augment.flip=true")


def test_a_dataset_that_draws_resumes_exactly(here, cli):
    Path("mine.py").write_text(DATASETS)
    trained(cli, "--data", "mine:Noisy", out="whole")
    trained(cli, "--data", "mine:Noisy", "--steps", 5)
    trained(cli, "--data", "mine:Noisy", "--resume")
    assert (
        Path("run/final.safetensors").read_bytes() == Path("whole/final.safetensors").read_bytes()
    )


def test_a_picture_is_scaled_by_its_shorter_side_cut_and_normalised():
    pixels, mean, std = picture(0, 0, (30, 50)), (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
    way = ImagePreprocessor(size=(14, 14), crop=0.875, interpolation="bicubic", mean=mean, std=std)
    cut = Image.fromarray(pixels).resize((26, 16), Image.BICUBIC).crop((6, 1, 20, 15))
    wanted = torch.tensor((np.asarray(cut) / 255 - mean) / std).permute(2, 0, 1).float()
    torch.testing.assert_close(way.batch([way.centre(way.scaled(pixels))])[0], wanted)
    assert ImagePreprocessor(size=(8, 8)).scaled(np.zeros((1, 10**6, 3), np.uint8)).shape == (
        8,
        64,
        3,
    )


def views(keys, pixels, size, count=200):
    return [Augmentation(size=size, **keys)(pixels, np.random.default_rng(n)) for n in range(count)]


def test_shifts_and_flips_are_those_of_a_padded_crop():
    pixels = picture(0, 0, (5, 7))
    padded = np.pad(pixels, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[top : top + 5, left : left + 7] for top in range(3) for left in range(3)]
    wanted = {bytes(crop[:, ::step].copy()) for crop in crops for step in (1, -1)}
    got = views({"shift": 1, "flip": True}, pixels, (5, 7))
    assert {bytes(one.copy()) for one in got} == wanted


def test_a_random_area_stays_inside_and_covers_its_share():
    ramps = np.stack([*np.mgrid[100:140, 100:160], np.full((40, 60), 9)], 2).astype(np.uint8)
    inner = [one[1:-1, 1:-1].astype(int) for one in views({"area": 0.5}, ramps, (32, 32))]
    shares = [np.ptp(one[..., 0]) * np.ptp(one[..., 1]) / (40 * 29 / 32) ** 2 for one in inner]
    assert all((one[..., 2] == 9).all() for one in inner)
    assert 0.45 < min(shares) < 0.55 and 0.9 < max(shares) < 1.05


def test_rotation_colour_and_erasing_keep_to_their_limits():
    spot = np.zeros((41, 41, 1), np.uint8)
    spot[20, 38] = 255
    places = [
        np.argwhere(one[..., 0] == one.max())[0] for one in views({"rotate": 30}, spot, (41, 41))
    ]
    assert (min(row for row, _ in places), max(row for row, _ in places)) == (11, 29)
    grey = np.full((20, 20, 3), 100, np.uint8)
    levels = [int(one[0, 0, 0]) for one in views({"colour": 0.2}, grey, (20, 20))]
    assert 80 <= min(levels) < 83 and 117 < max(levels) <= 120
    erased = [(one != 100).any(2).mean() for one in views({"erase": 0.25}, grey, (20, 20))]
    assert 0.18 < np.mean(np.array(erased) > 0) < 0.32 and max(erased) < 0.37
    assert (grey == 100).all()


def test_a_new_file_leaves_the_split_alone_and_is_noticed(here, cli):
    def held_out():
        valid = sets_of().valid
        return {valid.name(key) for key in valid.keys}

    before = held_out()
    trained(cli, "--steps", 2)
    assert "warning" not in cli("eval", "run").err
    Path("photos/blue/00.png").write_bytes(Path("photos/blue/0.png").read_bytes())
    assert len(held_out() - before) <= 1 and len(before - held_out()) <= 1
    assert "may score some that it trained on" in cli("eval", "run").err
    assert "the data has other samples" in cli("train", "recipe.toml", "--resume").err


def test_weights_bring_the_split_of_their_run(here, cli):
    trained(cli, "--steps", 2, "--set", "data.seed=3", "--set", "data.split=0.3")
    again = cli("eval", "recipe.toml", "--weights", "run/final.safetensors", "--json")
    assert (again.data, again.err) == (cli("eval", "run", "--json").data, "")
    trained(cli, "--steps", 1, "--set", "data.split=0", out="all")
    assert "these are its training samples" in cli("eval", "all", "--data", "photos").err


def test_data_that_has_moved_is_still_scored_on_what_was_held_out(here, cli):
    trained(cli, "--steps", 2)
    before = cli("eval", "run", "--json").data
    Path("photos").rename("elsewhere")
    assert cli("eval", "run", "--data", "elsewhere", "--json").data == before


def test_a_class_of_trains_is_no_training_set(here):
    for name in ("car", "ship", "train"):
        draw_classes(Path("vehicles", name), 2)
        for colour in COLOURS:
            Path("vehicles", name, colour).rename(Path("vehicles", name, f"{colour} {name}s"))
    assert sets_of("data=vehicles").classes == ["car", "ship", "train"]


def test_a_test_folder_without_classes_is_left_out(here):
    draw_classes(Path("contest/train"), 5)
    Path("photos/red").rename("contest/test")
    with pytest.warns(fl.FrostlineWarning, match="test is not used"):
        assert [len(one) for one in sets_of("data=contest")[:2]] == [12, 3]


def test_tables_in_a_folder_with_numbers_for_named_classes(here):
    Path("set").mkdir()
    Path("set/train.csv").write_text("text,label\na,1\nb,0\n")
    Path("set/dev.tsv").write_text("text\tlabel\nc\t1\n")
    train, valid, _, _ = sets_of("data=set", 'data.classes=["no", "yes"]')
    assert (contents(train)[1], contents(valid)[1]) == (["yes", "no"], ["yes"])


@pytest.mark.parametrize(("target", "loss"), [("2.5", "mse"), ("[0, 1]", "binary_cross_entropy")])
def test_targets_that_are_no_classes_size_the_head(here, cli, target, loss):
    Path("mine.py").write_text(
        f"import numpy\ndef data():\n    return [(numpy.ones((8, 8), 'u1'), {target})] * 9"
    )
    settings = "train.epochs=40", f"train.loss={loss}", "layers.conv.norm=false"
    trained(cli, "--data", "mine:data", *(f"--set={one}" for one in settings))
    Image.fromarray(np.ones((8, 8), np.uint8)).save("one.png")
    found = [one["score"] for one in cli("predict", "run", "one.png", "--json").data]
    assert found == pytest.approx(np.ravel(json.loads(target)), abs=0.1)
