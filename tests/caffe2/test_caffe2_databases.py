import gzip
import os
import runpy
import sys
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest

import frostline as fl
from frostline.caffe2 import brew, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.proto import caffe2_pb2
from frostline.codecs.datum import Datum

IMAGE = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
PNG = cv2.imencode(".png", IMAGE)[1].tobytes()
RAW = {"dims": IMAGE.shape, "data_type": caffe2_pb2.TensorProto.BYTE, "byte_data": IMAGE.tobytes()}


def labelled(**image):
    record = caffe2_pb2.TensorProtos()
    record.protos.add(**image)
    record.protos.add(data_type=caffe2_pb2.TensorProto.INT32, int32_data=[7])
    return record.SerializeToString()


@pytest.fixture
def read(tmp_path):
    """A batch of images, channels last, from a database of one record."""

    def run(record, shards=None, **options):
        with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as writer:
            writer.put(b"only", record)
        model = ModelHelper()
        reader = model.CreateDB("reader", db=str(tmp_path), db_type="lmdb", **shards or {})
        usual = {"batch_size": 1, "is_test": True, "scale": 8, "crop": 8}
        blobs = brew.image_input(model, reader, ["data", "label"], **usual | options)
        workspace.RunNetOnce(model.param_init_net)
        workspace.RunNetOnce(model.net)
        data, label = workspace.FetchBlobs(blobs)
        assert (data.dtype, label.dtype, set(label)) == (np.float32, np.int32, {7})
        return data.transpose(0, 2, 3, 1)

    return run


def test_every_kind_of_record_gives_the_same_centre(read):
    planes = IMAGE.transpose(2, 0, 1)
    shape = {"channels": 3, "height": 8, "width": 12}
    assert np.array_equal(read(labelled(**RAW))[0], IMAGE[:, 2:10])
    for fields in (
        {"data": PNG, "encoded": True},
        {"data": planes.tobytes(), **shape},
        {"float_data": planes.ravel().tolist(), **shape},
    ):
        record = Datum(label=7, **fields).SerializeToString()
        assert np.array_equal(read(record, use_caffe_datum=True, mirror=1)[0], IMAGE[:, 2:10])


def test_scaling_and_normalising(read):
    record, halved = labelled(**RAW), IMAGE.reshape(4, 2, 6, 2, 3).mean((1, 3))
    assert np.abs(read(record, scale=4, crop=4)[0] - halved[:, 1:5]).max() <= 0.5
    warped = IMAGE.reshape(4, 2, 4, 3, 3).mean((1, 3))
    assert np.abs(read(record, scale=4, crop=4, warp=1)[0] - warped).max() <= 0.501
    assert np.array_equal(read(record, scale=None, minsize=4, crop=4)[0], IMAGE[2:6, 4:8])
    found = read(record, mean=9.0, mean_per_channel=[1.0, 2.0, 3.0], std=2.0)
    assert np.array_equal(found[0], (IMAGE[:, 2:10] - np.float32([1, 2, 3])) / 2)
    grey = IMAGE[:, 2:10] @ [0.114, 0.587, 0.299]
    assert np.abs(read(record, color=0)[0, ..., 0] - grey).max() < 0.6


def test_training_takes_every_crop_and_its_mirror_image(read):
    found = read(labelled(**RAW), is_test=False, mirror=1, batch_size=200).astype(np.uint8)
    crops = [IMAGE[:, left : left + 8] for left in range(5)]
    wanted = {image.tobytes() for crop in crops for image in (crop, crop[:, ::-1])}
    assert {image.tobytes() for image in found} == wanted


@pytest.mark.parametrize("option", ["color_jitter", "color_lighting", "scale_jitter_type"])
def test_augmentations_vary_around_the_image_in_training_only(read, option):
    options = {"warp": 1, "batch_size": 100, option: 1}
    plain = read(labelled(**RAW), **options)
    varied = read(labelled(**RAW), is_test=False, **options)
    assert plain.std(0).max() == 0
    assert varied.std(0).min() > 1
    assert varied.mean() == pytest.approx(plain.mean(), rel=0.08)


def test_an_undecodable_image_is_black_with_a_warning(read):
    with pytest.warns(fl.FrostlineWarning, match="key b'only'"):
        assert not read(labelled(data_type=4, string_data=[b"junk"])).any()


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (b"\xff\xff", {}, "not a serialised TensorProtos"),
        (labelled(**RAW | {"dims": [9]}), {}, r"dims \[9\], but 288 values"),
        (labelled(**RAW), {"shards": {"num_shards": 2, "shard_id": 1}}, "shard 1 has no record"),
        (labelled(**RAW), {"shards": {"shard_id": 1}}, "no shard 1 of 1"),
        (labelled(**RAW), {"minsize": 8}, "exactly one of"),
        (labelled(**RAW), {"crop": 9}, "at least 9"),
    ],
    ids=range(6),
)
def test_bad_databases_and_options(read, record, options, message):
    with pytest.raises(RuntimeError, match=message) as raised:
        read(record, **options)
    assert isinstance(raised.value, fl.FrostlineError)


def test_a_missing_or_cut_database_is_refused(tmp_path):
    model = ModelHelper()
    brew.db_input(model, ["data", "label"], 1, str(tmp_path), "lmdb")
    with pytest.raises(fl.FrostlineError, match="does not exist"):
        workspace.RunNetOnce(model.param_init_net)
    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as writer:
        writer.put(b"large", bytes(200_000))
    os.truncate(tmp_path / "data.mdb", 100_000)
    with pytest.raises(fl.FrostlineError, match="cut short"):
        workspace.RunNetOnce(model.param_init_net)


def test_the_example_learns_from_files_like_fashion_mnists(tmp_path, monkeypatch, capsys):
    labels = np.arange(100, dtype=np.uint8) % 4
    images = np.zeros((100, 4, 196), np.uint8)
    images[range(100), labels] = 255
    for part in ("train", "t10k"):
        for name, header, values in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            packed = gzip.compress(bytes(header) + values.tobytes())
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(packed)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--steps=25", "--resnet50-steps=0"])
    script = Path(__file__).parents[2] / "examples" / "caffe2_fashion_mnist.py"
    runpy.run_path(str(script), run_name="__main__")
    assert "test accuracy 1.0000" in capsys.readouterr().out
