import re
from unittest import mock

import pytest

import frostline as fl
from frostline.data.datasets.detection import DetectionSet
from frostline.run.config import TrainConfig
from frostline.sources.caffe.job import job
from tests.caffe.support import NET, SOLVER, datum, pictures, write_lmdb
from tests.support import assert_near


@pytest.fixture
def longer(tiny):
    tiny.cfg.write_text(tiny.cfg.read_text().replace("max_batches=6", "max_batches=20"))
    tiny.data.write_text(re.sub(r"valid.*\n", "", tiny.data.read_text()))
    return tiny


def decodes(cli, *arguments):
    with mock.patch.object(
        DetectionSet, "pixels", autospec=True, side_effect=DetectionSet.pixels
    ) as spy:
        result = cli(*arguments)
    assert result.status == 0, result.err
    return spy.call_count, result.err


def test_a_hit_on_a_view_skips_decoding_and_gives_the_same_run(longer, cli, tmp_path):
    command = *longer.train, "--views", 2, "--out"
    without, _ = decodes(cli, *command, tmp_path / "off", "--cache", "off")
    count, said = decodes(cli, *command, tmp_path / "on", "--cache", "memory")
    assert "68 hits and 12 misses" in said
    assert without - count >= 60
    off, on = (fl.load(longer.cfg, tmp_path / run / "final.weights") for run in ("off", "on"))
    assert_near(on.state_dict()["3.conv.weight"], off.state_dict()["3.conv.weight"], 1e-4)


def test_resuming_is_exact_with_a_cold_or_tiny_cache(longer, cli, tmp_path):
    command = *longer.train, "--views", 2, "--resume", "--cache"
    cli(*command, tmp_path / "features", "--out", tmp_path / "whole")
    cli(*command, "memory", "--out", longer.run, "--steps", 7)
    cli(*command, "memory", "--out", longer.run, "--cache-gb", 1e-5)
    assert (
        len({(run / "final.weights").read_bytes() for run in (longer.run, tmp_path / "whole")}) == 1
    )
    assert cli("verify", longer.run).status == 0


def test_without_augmentation_each_image_is_one_view(longer, cli):
    text = longer.cfg.read_text().replace("hue=.1\nsaturation=1.5", "flip=0")
    longer.cfg.write_text(text + "jitter=0\n")
    assert (
        "74 hits and 6 misses" in cli(*longer.train, "--cache", "memory", "--out", longer.run).err
    )


def test_views_of_a_caffe_nets_images(tmp_path):
    images, _ = pictures(4)
    for name in ("train_lmdb", "test_lmdb"):
        write_lmdb(tmp_path / name, [datum(image, 0) for image in images])
    (tmp_path / "net.prototxt").write_text(NET)
    (tmp_path / "solver.prototxt").write_text(SOLVER)

    def distinct(views):
        source = job(TrainConfig(net=tmp_path / "solver.prototxt", views=views)).batches
        batches = (source.make(step, range(4)).inputs.args[0] for step in range(30))
        return source.distinct, len({x.numpy().tobytes() for batch in batches for x in batch})

    (promised, found), (endless, many) = distinct(2), distinct(None)
    assert (promised, endless) == (8, None)
    assert 4 < found <= 8 < many
