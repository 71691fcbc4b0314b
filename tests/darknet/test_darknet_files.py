import json
import math
import struct

import pytest
import torch

import frostline as fl
from frostline.sources.darknet.batches import BoxBatches
from frostline.sources.darknet.data_file import DataFile
from frostline.sources.darknet.rules import rules, schedule
from frostline.sources.darknet.tasks import Detector
from tests.support import TINY_CFG, shared, state


def edit(tiny, old, new):
    assert old in TINY_CFG
    tiny.cfg.write_text(TINY_CFG.replace(old, new, 1))
    return tiny.cfg


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("filters=4", "filter=4", r"cfg:15: \[convolutional\] filter=4 .* Did you mean filters\?"),
        ("activation=leaky", "activation=leeky", r"cfg:19: .*Nearest names: leaky"),
        ("filters=14", "filters=15", r"cfg:33: .*Set filters=14"),
        ("filters=4", "filters=four", r"cfg:15: .*needs a number"),
        ("filters=4", "filters=0", r"cfg:15: .*at least 1"),
        ("filters=4", "filters 4", r"cfg:15: cannot read"),
        ("activation=leaky", "activation leaky", r"cfg:19: cannot read"),
        ("size=3", "szie=3", r"cfg:16: .*Did you mean size\?"),
        ("pad=1", "pat=1", r"cfg:18: .*Did you mean pad\?"),
        ("[dropout]", "[maxpool]\nsize=2000000", r"cfg:21: .*more than this machine's"),
        ("[dropout]", "[upsample]\nstride=0", r"cfg:22: .*out of range"),
        ("[yolo]", "[reorg3d]\nstride=2\n[yolo]", r"cfg:39: .*with filters=14 before it"),
        ("filters=4", "filters=4\nxnor=1", r"cfg:16: .*xnor=1 is not supported"),
        ("filters=4", "filters=4\ngroups=2", r"cfg:16: .*must divide"),
        ("filters=4", "filters=2000000000", r"cfg:13: .*more than this machine's"),
        ("[dropout]", "[dropuot]", r"cfg:21: .*Nearest names: dropout"),
        ("[dropout]", "[route]\nlayers=7", r"cfg:22: .*points at layer 7"),
        ("[dropout]", "[route]\nlayers=-2", r"cfg:22: .*points at layer -1"),
        ("[dropout]", "[maxpool]\nstride=2\n[route]\nlayers=0,1", r"cfg:24: .*sizes differ"),
        ("[dropout]", "[conv]\nsize=17", r"cfg:22: .*does not fit"),
        ("[dropout]", "[net]", r"cfg:21: .*only once"),
        ("[net]\n", "", r"cfg:1: .*before any section"),
        ("width=32\n", "", r"cfg:1: \[net\] has no width"),
        ("num=2", "num=3", r"cfg:39: .*num=3 needs 6"),
        ("num=2", "num=2\nmask=0,2", r"cfg:39: .*from 0 to 1"),
    ],
)
def test_a_bad_cfg_is_refused_with_its_line(tiny, old, new, message):
    with pytest.raises(fl.FrostlineError, match=message):
        fl.load(edit(tiny, old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hue=.1", "policy=stpes", r"cfg:10: .*Nearest names: steps"),
        ("hue=.1", "policy=steps", r"cfg:10: .*needs steps="),
        ("rate=0.01", "rate=0,01", r"cfg:7: .*ambiguous"),
        ("max_batches=6", "max_batches=1e5", r"cfg:9: .*in digits"),
        ("subdivisions=2", "subdivisions=8", r"cfg:3: .*larger than batch"),
        ("stopbackward=1", "dont_update=-5", r"cfg:30: .*at least 0"),
        ("batch=4", "batch=2000000000", r"cfg:2: .*more than this machine's.*Raise subdivisions"),
        ("num=2", "num=2\nonlyforward=1", r"has no loss to train by"),
        ("num=2", "num=2\nstopbackward=1", r"no parameter is left to train"),
    ],
)
def test_what_cannot_be_trained_still_loads_and_is_refused_before_work(
    tiny, cli, old, new, message
):
    fl.load(edit(tiny, old, new))
    result = cli(*tiny.train, "--out", tiny.run)
    assert result.status == 2
    with pytest.raises(ValueError, match=message):
        raise ValueError(result.err)
    assert not tiny.run.exists()


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("filters=4\nfilters=9", "the first one counts"),
        ("filters=4.9", "read as 4"),
        ("filters=4\ncolour=blue", "not a known key"),
    ],
)
def test_what_darknet_reads_definitely_keeps_its_meaning(tiny, new, message):
    with pytest.warns(fl.FrostlineWarning, match=message):
        assert fl.load(edit(tiny, "filters=4", new)).get_submodule("0.conv").out_channels == 4


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: ("# café\n" + text).encode("latin-1"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.upper().replace("=", "\t= ").replace("\n", " # why\r\n").encode(),
    ],
)
def test_any_editor_gives_the_same_network(tiny, encode):
    clean = fl.load(tiny.cfg, tiny.weights)
    tiny.cfg.write_bytes(encode(TINY_CFG))
    other = fl.load(tiny.cfg, tiny.weights)
    assert torch.equal(other(clean.probe()), clean(clean.probe()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:100], "ends inside layer 0"),
        (lambda data: data[:-4], "ends inside layer 3"),
        (lambda data: data[:-1], "middle of a number"),
        (lambda data: data + bytes(8), "8 bytes are left"),
        (lambda data: b"", "no Darknet header"),
        (lambda data: b"<!DOCTYPE html><html>", "a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_bad_weights_are_refused(tiny, damage, message):
    tiny.weights.write_bytes(damage(tiny.weights.read_bytes()))
    with pytest.raises(fl.FrostlineError, match=message):
        fl.load(tiny.cfg, tiny.weights)


def test_a_file_for_fewer_classes_is_refused_even_if_it_ends_between_layers(tiny):
    head = "[conv]\nfilters=12\n[yolo]\nclasses=7\n"
    tiny.cfg.write_text(
        f"[net]\nwidth=4\nheight=4\nchannels=1\n[conv]\n{head}[route]\nlayers=0\n{head}"
    )
    tiny.weights.write_bytes(struct.pack("<3iQ", 0, 2, 5, 0) + bytes(4 * (2 + 2 * 6 * 2)))
    with pytest.raises(fl.FrostlineError, match="for 1 classes, not 7"):
        fl.load(tiny.cfg, tiny.weights)


def test_dontloadscales_skips_the_norm_and_no_bytes(tiny):
    values = torch.arange(4 + 4 * 27.0)
    tiny.weights.write_bytes(struct.pack("<3iQ", 0, 2, 5, 0) + values.numpy().tobytes())
    layer = fl.load(edit(tiny, "filters=4", "filters=4\ndontloadscales=1"), tiny.weights)
    layer = layer.get_submodule("0")
    assert torch.equal(layer.conv.weight.flatten(), values[4:])
    assert layer.norm.running_var.tolist() == layer.norm.weight.tolist() == [1] * 4


def test_initial_values_are_darknets_but_for_the_variance(tiny):
    network = fl.load(tiny.cfg)
    assert 0.9 < network.get_parameter("2.conv.weight").abs().max() / math.sqrt(2 / 36) <= 1
    assert not network.get_parameter("3.conv.bias").any()
    assert network.get_buffer("0.norm.running_var").eq(1).all()
    assert not network.training


def test_heads_give_the_same_output_in_both_modes_without_labels(tiny):
    network = fl.load(tiny.cfg, tiny.weights)
    want = network(network.probe())
    got = fl.Engine(network, rules(network), fast=False)(network.probe())
    assert torch.equal(got, want)
    assert got.requires_grad


def test_stopbackward_n_thaws_at_update_n(tiny):
    network = fl.load(edit(tiny, "stopbackward=1", "stopbackward=3"), tiny.weights)
    engine, layer = fl.Engine(network, rules(network)), network.get_submodule("0")
    before, moved = state(layer), []
    for _ in range(5):
        engine.backward(engine(torch.rand(2, 3, 32, 32)).square().mean())
        engine.step()
        moved.append(state(layer) != before)
    assert moved == [False, False, False, True, True]


def test_the_random_policy_is_a_function_of_seed_and_step(tiny):
    net = fl.load(edit(tiny, "hue=.1", "policy=random\npower=2")).net
    rates = [schedule(net, seed=1)(step) for step in range(2000)]
    assert rates[7] == schedule(net, seed=1)(7) != schedule(net, seed=2)(7)
    assert sum(rates) / 2000 == pytest.approx(0.01 / 3, rel=0.05)


def test_random_sizes_follow_darknet(tiny):
    text = TINY_CFG.replace("=32", "=416").replace("max_batches=6", "max_batches=3000")
    tiny.cfg.write_text(text + "random=1\n")
    data = DataFile(tiny.data, 2, 3).with_boxes("train", keep=True)
    batches = BoxBatches(Detector(fl.load(tiny.cfg)), seed=0, first_step=5)
    sides = [batches.size(step)[0] for step in range(5, 3000)]
    assert set(sides[:10]) == set(sides[-90:]) == {608}
    assert set(sides) == set(range(320, 609, 32))
    assert all(len(set(sides[start : start + 10])) == 1 for start in range(0, 2990, 10))
    batch = batches.batch(data, 30, range(2))
    assert batch.inputs.args[0].shape == (2, 3, sides[25], sides[25])
    assert (batch.targets.size, batch.targets.seen) == ((sides[25], sides[25]), 122)


def test_a_shortcut_between_sizes_samples_and_spreads(tmp_path):
    head = "[net]\nwidth=4\nheight=4\nchannels=1\n[activation]\n[maxpool]\nstride=2\n"
    (tmp_path / "a.cfg").write_text(head + "[shortcut]\nfrom=0\n[upsample]\n[shortcut]\nfrom=1\n")
    x = torch.arange(16.0).view(1, 1, 4, 4)
    blobs = fl.load(tmp_path / "a.cfg").blobs(x)
    assert blobs["2"].flatten().tolist() == [5 + 0, 7 + 2, 13 + 8, 15 + 10]
    assert blobs["4"][0, 0, 0].tolist() == [5 + 5, 5, 9 + 7, 9]
    assert list(blobs) == ["0", "1", "2", "3", "4"]


def test_the_public_networks_have_darknets_shapes():
    folder = shared("reference/darknet/cfg")
    for name, facts in json.loads((folder / "shapes.json").read_text()).items():
        with torch.device("meta"):
            network = fl.load(folder / name)
            blobs = network.blobs(torch.empty(1, *facts["input"]))
        for blob, section, shape in zip(
            blobs.values(), network.sections, facts["layers"], strict=True
        ):
            if section.name != "region":
                assert list(blob.shape[1:]) == shape, f"{name}:{section.line}"
        stored = (t.numel() for t in network.state_dict().values() if t.is_floating_point())
        assert 20 + 4 * sum(stored) == facts["weights_bytes"], name


def test_loading_refuses_what_it_would_have_to_ignore(tiny):
    with pytest.raises(fl.FrostlineError, match="gives its own input shape"):
        fl.load(tiny.cfg, inputs={"data": (3, 8, 8)})
    with pytest.raises(fl.FrostlineError, match=r"Give a \.cfg"):
        fl.load(tiny.weights, tiny.cfg)
