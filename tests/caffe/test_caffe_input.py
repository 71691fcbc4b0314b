"""Files as people write them, and as they arrive damaged."""

import re
import sys
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from google.protobuf import descriptor_pb2, text_format

import frostline as fl
from frostline.codecs.caffe_grammar import GRAMMAR
from frostline.codecs.caffemodel import read_mean
from frostline.codecs.error_list import ErrorList
from frostline.codecs.prototxt import as_text
from frostline.errors import FormatError
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.files import read_file
from tests.caffe import fuzzing
from tests.caffe.support import (
    NET,
    SOLVER,
    blob,
    caffemodel,
    datum,
    field,
    given,
    layer,
    pictures,
    write_lmdb,
    written,
)
from tests.support import shared

FORMS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: f"# r\xe9seau\n{text}".encode("latin-1"),
    "crlf and blank lines": lambda text: text.replace("\n", "\r\n\r\n").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "comments": lambda text: text.replace("\n", " # it's {3}\n").encode(),
}
PROTOTXT_FORMS = FORMS | {
    "one line": lambda text: text.replace("\n", " ").encode(),
    "upper-case keys": lambda text: re.sub(r"\w+(?=:| \{)", lambda m: m[0].upper(), text).encode(),
    "lower-case words": lambda text: re.sub(
        r"TRAIN|TEST|LMDB", lambda m: m[0].lower(), text
    ).encode(),
    "angles": lambda text: text.replace(" {", ": <").replace("}", ">;").encode(),
    "single quotes": lambda text: text.replace('"', "'").encode(),
    "curly quotes": lambda text: re.sub(r'"(.*?)"', "\u201c\\1\u201d", text).encode(),
    "whole floats": lambda text: re.sub(r"((?:size|output|iter): \d+)", r"\1.0", text).encode(),
}


@pytest.mark.parametrize("form", PROTOTXT_FORMS)
@pytest.mark.parametrize("text", [NET, SOLVER], ids=["net", "solver"])
def test_a_prototxt_means_the_same_in_any_form(text, form, tmp_path):
    (odd := tmp_path / "odd.prototxt").write_bytes(PROTOTXT_FORMS[form](text))
    assert as_text(read_file(odd)) == as_text(read_file(written(tmp_path / "clean.prototxt", text)))


def test_values_are_read_as_protobuf_reads_them(tmp_path):
    for text in ("'a' \"b\"", r'"\303\251\x41\n\"\\"', '"#{x}"', '"é"'):
        want = text_format.Parse(f"name: {text}", descriptor_pb2.FileDescriptorProto()).name
        file = read_file(written(tmp_path / "n.prototxt", f"name: {text} layer {{}}"))
        assert file["name"] == want
        assert read_file(written(tmp_path / "n.prototxt", as_text(file)))["name"] == want
    for text in ("[1, 0x1F, -3, 010]", "[]", "7;"):
        want = text_format.Parse(f"weak_dependency: {text}", descriptor_pb2.FileDescriptorProto())
        file = read_file(
            written(tmp_path / "s.prototxt", f"stepvalue: {text} gamma: .5f, power: 1E-2")
        )
        assert (file["stepvalue"], file["gamma"], file["power"]) == (
            want.weak_dependency,
            0.5,
            0.01,
        )
    file = read_file(written(tmp_path / "n.prototxt", 'layer: [{ phase: 1 }, < top: ["a", "b"] >]'))
    assert [(x["phase"], x["top"]) for x in file["layer"]] == [("TEST", []), (None, ["a", "b"])]


def test_every_field_of_caffes_schema_is_known_with_its_default():
    rows = re.findall(
        r"^\| (\*\*\w+\*\*)? \| (\w+).*? \| \d+ \| (\w+)(\[p?\])? \| (\S*) \|$",
        shared("reference/caffe/FACTS.md").read_text(),
        re.M,
    )
    names = {
        "NetState": "State",
        "NetStateRule": "Rule",
        "ParamSpec": "Param",
        "BlobShape": "Shape",
    }
    names |= {"BlobProto": "Blob", "Transformation": "Transform", "ContrastiveLoss": "Contrastive"}
    names |= {"Sigmoid": "Plain", "TanH": "Plain"}
    assert len(rows) > 250
    for heading, name, kind, repeated, default in rows:
        if heading:
            message = heading.strip("*").removesuffix("Parameter")
        if message not in ("Datum", "SolverState"):
            ours = GRAMMAR.messages[names.get(message, message)][name]
            kind = kind.removesuffix("Parameter").replace("double", "float")
            assert (ours.kind.replace("path", "string"), ours.repeated) == (
                names.get(kind, kind),
                bool(repeated),
            )
            assert kind == "Engine" or str(ours.default).lower().removesuffix(".0") == (
                default.lower() or "none"
            ), name


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        (
            "kernel_size",
            "kernal_size",
            16,
            '"conv": the field "kernal_size" .* Nearest names: kernel_size',
        ),
        ('"ReLU"', '"Rleu"', 18, 'type "Rleu" is not known. Nearest names: ReLU'),
        ('"ReLU"', "RELU", 18, "Put it in quotes"),
        ('"ReLU"', '"Power" power_param { scale: 2 }', 18, "Power is not supported"),
        ('"xavier"', '"xaver"', 16, "Nearest names: xavier"),
        ("phase: TRAIN", "phase: TRAINING", 4, "Nearest names: TRAIN"),
        ("scale: 0.01", "scale: 0,01", 5, "comma in its value, 0,01. Write a decimal point"),
        ("scale: 0.01", "scale = 0.01", 5, "Write a colon"),
        ("scale: 0.01", "scale: nan", 5, "finite number"),
        ("scale: 0.01", "scale:", 5, "needs one value"),
        ("mirror: true", "mirror: yes", 5, "true or false"),
        ("num_output: 4", "num_output: 4.5", 16, "whole number"),
        ("num_output: 4", "num_output: -4", 16, "whole number from 0"),
        ("num_output: 4", "num_output: 4 num_output: 5", 16, "given twice"),
        ("num_output: 4", "", 16, "num_output is missing"),
        ("num_output: 4", "num_output: 4 group: 2", 16, "divide both the 3 channels"),
        ("num_output: 4", "num_output: 4000000000", 14, "GiB, more than this machine's"),
        ("kernel_size: 3", "kernel_size: 7", 16, r"map of \[6, 6\].*leave \[0, 0\]"),
        ("kernel_size: 3", "kernel_size: 3 kernel_h: 3", 16, "but not both"),
        ('top: "conv"\n', 'top: "conv" num_output: 4\n', 15, "Move it into convolution_param"),
        ('top: "conv"\n', 'top: "conv" blobs_lr: 0\n', 15, "blobs_lr belongs to the old"),
        ('top: "conv"\n', 'top: "conv" param {} param {} param {}\n', 15, "2 blobs and 3 param"),
        ('top: "conv"\n', 'top: "conv" propagate_down: [0, 1]\n', 15, "one for each bottom"),
        ('top: "conv"\n', 'top: "conv" loss_weight: [1, 1]\n', 15, "one for each top"),
        ('top: "conv"\n', 'top: "conv" include {} exclude {}\n', 15, "both include and exclude"),
        ('top: "conv"\n', 'top: "label"\n', 15, "already a top above"),
        ('top: "conv" }', 'top: "conv"', 19, "opens on line 18. Close that block"),
        ('top: "conv" }', 'top: "conv" }}', 18, "closes nothing"),
        ('top: "conv" }', 'top: "conv }', 18, "quote is not closed"),
        ('top: "conv" }', 'top: "conv" } // ReLU', 18, "comment starts with #"),
        ('bottom: "data"', 'bottom: "dta"', 15, 'has the top "dta". Nearest names: data'),
        ('bottom: "fc" bottom: "label"', 'bottom: "fc"', 23, "has 1 of bottom. Give it 2"),
        ('bottom: "fc" bottom: "label"', 'bottom: "label" bottom: "fc"', 23, "axis is 1"),
        ('"train_lmdb"', '"data/train_lmdb"', 6, 'beside net.prototxt; .* source: "train_lmdb"'),
        ('name: "small"', "base_lr: 1", 1, "base_lr belongs in a solver"),
        ('name: "small"', "layers { type: RELU }", 1, "Use one form"),
        ('name: "small"', 'input: "x" input_dim: 1', 1, "four input_dim"),
    ],
)
def test_a_mistake_in_a_net_is_named_with_its_line(old, new, line, words, small):
    written(small.net, NET.replace(old, new, 1))
    with pytest.raises(FormatError, match=f"net.prototxt:{line}: .*{words}"):
        fl.load(small.net, phase="TRAIN")


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ('"fixed"', '"mutlistep"', 5, "Nearest names: multistep"),
        ('"fixed"', '"step"', 1, "stepsize is missing"),
        ('"fixed"', '"exp" gamma: 1e30', 5, "grows without bound"),
        ('lr_policy: "fixed"', "", 1, "lr_policy is missing"),
        ("base_lr: 0.05", "", 1, "base_lr is missing"),
        ("0.9", '0.9 type: "AdamW"', 3, "Nearest names: Adam"),
        ("0.9", '0.9 type: "RMSProp"', 3, "RMSProp has no momentum"),
        ("0.9", '0.9 type: "SGD" solver_type: SGD', 3, "both given"),
        ("0.9", "9", 3, "less than 1"),
        ("max_iter: 12", "max_iter: 10,000", 6, "no mark between thousands"),
        ("max_iter: 12", "", 1, "max_iter is missing"),
        ("test_iter: 2", 'test_net: "net.prototxt"', 1, "1 test nets, 0 test_iter"),
        ('"net.prototxt"', '"nets.prototxt"', 1, "there is no net at"),
        ('"net.prototxt"', '"solver.prototxt"', 1, "is a solver"),
    ],
)
def test_a_mistake_in_a_solver_ends_with_status_2(old, new, line, words, small, cli):
    written(small.solver, SOLVER.replace(old, new, 1))
    result = cli(*small.train)
    assert result.status == 2
    assert re.search(f"solver.prototxt:{line}: .*{words}", result.err)
    assert not Path("run").exists()


def test_graph_mistakes_that_caffe_refuses(build):
    def dense(name, width, spec):
        return layer(
            "InnerProduct",
            name,
            "x",
            f"param {{ {spec} }} inner_product_param {{ num_output: {width} }}",
        )

    for words, *parts in (
        (
            "has been read by another layer",
            layer("TanH", "a", "x"),
            layer("ReLU", "b", "x", tops="x"),
        ),
        (
            "lr_mult 2 here and 0 on line 2",
            dense("a", 1, 'name: "w" lr_mult: 0'),
            dense("b", 1, 'name: "w" lr_mult: 2'),
        ),
        (
            r"weight of \[2, 4\], but the weight of \[1, 4\]",
            dense("a", 1, 'name: "w"'),
            dense("b", 2, 'name: "w"'),
        ),
        ("blobs are statistics", layer("BatchNorm", "bn", "x", "param { lr_mult: 1 }")),
        ("cannot be cut into 3 tops", layer("Slice", "s", "x", tops="a b c")),
        (
            "cannot take the shape",
            layer("Reshape", "r", "x", "reshape_param { shape { dim: [3, -1] } }"),
        ),
        ("cannot work in place", layer("Flatten", "f", "x", tops="x")),
    ):
        with pytest.raises(FormatError, match=words):
            build(given(x=(2, 4)), *parts)


def test_an_unsupported_layer_matters_only_in_its_own_phase(build):
    other = layer("Python", "py", "x", 'include { phase: TRAIN } python_param { module: "m" }')
    assert build(given(x=(1,)), other, layer("relu", "r", "x"))(-torch.ones(1)) == 0


def test_old_data_settings_count_in_old_layers_only(small):
    source = 'top: "x" data_param { source: "test_lmdb" batch_size: 2 crop_size: 4 }'
    for text, side in (
        (f"layers {{ type: DATA {source} }}", 4),
        (f'layer {{ type: "Data" {source} }}', 8),
    ):
        assert fl.load(written(small.net, text)).input_shapes == {"x": (3, side, side)}


DENSE = given(x=(1, 2)), layer("InnerProduct", "fc", "x", "inner_product_param { num_output: 1 }")
LEGACY = field(1, 1) + field(2, 1) + field(3, 1)


@pytest.mark.parametrize(
    "weight",
    [
        blob([[2, 3]]) + field(99, "unknown"),
        LEGACY + field(4, 2) + field(5, 2.0) + field(5, 3.0),
        LEGACY + field(4, 2) + field(5, np.float32(2).tobytes()) + field(5, 3.0),
        field(7, field(1, 1) + field(1, 2)) + field(8, np.array([2.0, 3.0]).tobytes()),
    ],
    ids=["packed", "unpacked", "mixed", "double"],
)
def test_every_encoding_of_a_blob(weight, build, tmp_path):
    (file := tmp_path / "W.CAFFEMODEL").write_bytes(caffemodel(other=[[1]], fc=[weight, [5]]))
    assert build(*DENSE, weights=file)(torch.tensor([[10.0, 100.0]])).item() == 325


def test_blobs_may_stand_in_the_text(build):
    blobs = "blobs { shape { dim: [1, 2] } data: [2, 3] }"
    blobs += " blobs { num: 1 channels: 1 height: 1 width: 1 data: 5 }"
    assert (
        build(DENSE[0], DENSE[1].replace("inner_", f"{blobs} inner_"))(torch.ones(1, 2)).item()
        == 10
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (caffemodel(fc=[[[2, 3]], [5]])[:-3], "cut short"),
        (caffemodel(fc=[[[2, 3]], [5]]) + b"\x07", "damaged"),
        (
            caffemodel(fc=[[[2], [3]], [5]]),
            r"\[2, 1\], \[1\], but at .*:2 it needs \[1, 2\].*another name",
        ),
        (caffemodel(fc=[[[2, 3]]]), r"needs \[1, 2\], \[1\]"),
        (caffemodel(fc=[field(7, field(1, 2**40)) + field(5, 1.0)]), "holds 1 values"),
        (caffemodel(ip=[[1]]), r"none of its layers \(ip\) is named like"),
        (field(2, field(1, field(1, "fc"))), "oldest form"),
        (b"", "holds no layers"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (NET.encode(), "is text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_weights(content, words, build, tmp_path):
    (file := tmp_path / "w.caffemodel").write_bytes(content)
    with pytest.raises(FormatError, match=f"w.caffemodel: .*{words}"):
        build(*DENSE, weights=file)


def test_a_mean_must_be_one_image_of_the_right_size(small, tmp_path):
    (mean := tmp_path / "mean.binaryproto").write_bytes(blob(np.ones((1, 3, 6, 6))))
    written(small.net, NET.replace("mean_value: 100", 'mean_file: "mean.binaryproto"'))
    with pytest.raises(FormatError, match=r"image is \[3, 8, 8\].*mean_file is \[3, 6, 6\]"):
        fl.load(small.net)
    for content in (blob(np.ones((2, 3, 8, 8))), small.weights.read_bytes()):
        mean.write_bytes(content)
        with pytest.raises(FormatError, match=r"mean\.binaryproto: "):
            read_mean(mean)


def listed(folder, settings, transform=""):
    more = f'image_data_param {{ source: "list.txt" {settings} }} transform_param {{ {transform} }}'
    net = fl.load(
        written(folder / "n.prototxt", layer("ImageData", "d", "", more, "x y")), phase="TRAIN"
    )
    problems = ErrorList()
    feed = DataLayers(net.layout, [0], None, problems)
    feed.check(problems)
    problems.require_none()
    return feed


LIST_FORMS = FORMS | {
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "fractions": lambda text: text.replace("\n", ".0\n").encode(),
    "commas": lambda text: text.replace("G ", "G,").encode(),
    "quotes": lambda text: re.sub(r"(?m)^(.*) ", r'"\1", ', text).encode(),
}
LIST_FORMS["tabs"] = lambda text: text.replace("G ", "G\t").encode()


@pytest.mark.parametrize("form", LIST_FORMS)
def test_a_list_means_the_same_in_any_form(form, tmp_path):
    images, labels = pictures(3)
    (tmp_path / "new/été 1").mkdir(parents=True)
    for number, image in enumerate(images):
        (tmp_path / f"new/été 1/#{number} a.PNG").write_bytes(
            cv2.imencode(".png", image.transpose(1, 2, 0))[1]
        )
    text = "".join(f"été 1/#{n} a.PNG {label}\n" for n, label in enumerate(labels))
    (tmp_path / "list.txt").write_bytes(LIST_FORMS[form](text))
    x, y = listed(tmp_path, 'batch_size: 3\nroot_folder: ".\\new\\"\n').batch(0).inputs
    assert (x.tolist(), y.tolist()) == (images.tolist(), labels)


def test_shuffling_cropping_and_mirroring_depend_on_the_position_alone(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.arange(9, dtype=np.uint8).reshape(3, 3))
    written(tmp_path / "list.txt", *(f"a.png {n}\n" for n in range(50)))
    feed = listed(
        tmp_path, "batch_size: 50 shuffle: true is_color: false", "crop_size: 2 mirror: true"
    )
    (x, first), (_, second) = feed.batch(0).inputs, feed.batch(1).inputs
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(50))
    assert first.tolist() != second.tolist()
    corners = {(a, b) for left in (0, 1, 3, 4) for a, b in ((left, left + 1), (left + 1, left))}
    assert set(map(tuple, x[:, 0, 0].tolist())) == corners
    assert torch.equal(feed.take(range(20, 23)).inputs[0], x[20:23])
    starts = listed(tmp_path, "batch_size: 2 rand_skip: 40").batch(0).inputs[1].tolist()
    assert 0 < starts[0] == starts[1] - 1 < 40


def test_encoded_records_keep_their_own_channels_unless_forced(tmp_path):
    grey = np.full((4, 4), 90, np.uint8)
    write_lmdb(tmp_path / "db", [datum(cv2.imencode(".jpg", grey)[1].tobytes(), 0)])
    for force, channels in (("", 1), ("force_color: true", 3)):
        more = f'data_param {{ source: "db" batch_size: 1 }} transform_param {{ {force} }}'
        net = fl.load(written(tmp_path / "n.prototxt", layer("Data", "x", "", more)))
        (x,) = DataLayers(net.layout, [0], None, ErrorList()).batch(0).inputs
        assert torch.equal(x, torch.full((1, channels, 4, 4), 90.0))


@pytest.mark.parametrize("command", ["check", "train"])
def test_all_problems_of_the_data_come_at_once(command, small, cli, tmp_path):
    image = pictures(1)[0][0]
    records = [datum(image, 0), datum(image, 3), b"\xff\xff", datum(b"no", 0), datum(image[:1], 0)]
    write_lmdb(tmp_path / "test_lmdb", records)
    cv2.imwrite("a.png", image.transpose(1, 2, 0))
    written(tmp_path / "b.png", "not a picture")
    written(
        tmp_path / "list.txt", "a.png 0\na.png -1\nb.png 0\nc.png 0\na.png\na.png 1.5\na.png 1,0\n"
    )
    result = cli(command, small.solver, "--data", "list.txt")
    assert result.status == 2
    for words in (
        "10 problems",
        "list.txt:2: the class -1 is out of range",
        "list.txt:3: b.png: cannot be read",
        "list.txt:4: there is no image",
        "list.txt:5: .* does not end in a class number",
        "list.txt:6: .* has the class 1.5",
        "list.txt:7: .* decimal comma",
        "00000001': the class 3 is out of range, as .* has 3 classes",
        "00000002': not a serialised Datum",
        "00000003': is marked as encoded",
        r"00000004': the image is \[1, 8, 8\]",
    ):
        assert re.search(words, result.err), words


def test_check_lists_every_image_of_a_folder_that_has_moved(small, cli):
    written(Path("list.txt"), *(f"gone/{n}.png 0\n" for n in range(150)))
    assert cli("check", small.net, "--data", "list.txt").err.count("there is no image") == 150


def test_databases_that_cannot_be_read(small, tmp_path):
    file = tmp_path / "test_lmdb/data.mdb"
    for content, words in (
        (file.read_bytes()[:9000], "cut short"),
        (b"x" * 9000, "as an LMDB"),
        (b"", "as an LMDB"),
    ):
        file.write_bytes(content)
        with pytest.raises(FormatError, match=words):
            fl.load(small.net)
    file.rename(file.with_name("CURRENT"))
    with pytest.raises(FormatError, match="LevelDB"):
        fl.load(small.net)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (16 * 2**20 + 1), "bytes is more than"),
        ("layer {}" * 20_001, "more than 20,000 layer"),
        ("layer: [" + "{}," * 20_001, "more than 20,000 layer"),
        ("layer { power_param " + "{ a " * 100_000, "more than 64 deep"),
        ("layer { " * 10_000, "Close that block"),
        (given(x=(2**40, 2**40)), "GiB"),
        (given(x=(1,) * 33), "up to 32 sizes"),
        (
            given(x=(1, 10**6))
            + layer("InnerProduct", "a", "x", "inner_product_param { num_output: 10000000 }"),
            "GiB",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_limits_are_refused_before_anything_is_allocated(text, words, tmp_path):
    path = written(tmp_path / "n.prototxt", text)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=words):
            fl.load(path)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


def calls_of(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_ten_times_the_layers_or_images_is_ten_times_the_work(build, tmp_path):
    def deep(count):
        return calls_of(
            lambda: build(given(x=(1, 2)), layer("PReLU", "same", "x", tops="x") * count)
        )

    def long(count):
        written(tmp_path / "list.txt", "a.png 0\n" * count)
        return calls_of(lambda: listed(tmp_path, ""))

    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((2, 2), np.uint8))
    for work, count in ((deep, 110), (long, 20)):  # Deeper than Python may recurse.
        work(1)
        assert work(10 * count) < 11 * work(count)


@pytest.mark.parametrize("kind", fuzzing.KINDS)
def test_only_our_own_errors_come_of_damaged_files(kind, tmp_path):
    accepted, refused = fuzzing.run(
        kind, tmp_path, seed=0, rounds=120 if kind.endswith(("prototxt", "model")) else 20
    )
    assert accepted
    assert refused
