"""Logs, checkpoints and exported nets, against the files that Caffe2 wrote."""

import re
from pathlib import Path

import lmdb
import numpy as np
import pytest

import frostline as fl
from frostline.caffe2 import brew, core, native, optimizer, utils, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.predictor import predictor_exporter as exporter
from frostline.caffe2.predictor import predictor_py_utils
from frostline.caffe2.predictor_constants import predictor_constants
from tests.caffe2 import workflow
from tests.caffe2.support import CASES, feed, noise

CAFFE2 = CASES / "workflow"
NUMBER = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(kind, inputs, outputs, **args):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **args))


def load(path):
    workspace.ResetWorkspace()
    run("Load", [], [], db=path, db_type=Path(path).suffix[1:], load_all=1)
    return {name: workspace.blobs[name] for name in workspace.blobs}


def assert_same_blobs(found, wanted, tolerance=0):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        if tolerance:
            np.testing.assert_allclose(found[name], value, 0, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(found[name], value, strict=True)


@pytest.mark.parametrize("kind", ["minidb", "lmdb"])
def test_a_run_leaves_the_files_that_caffe2_does(kind):
    workflow.train("out", kind)
    logs = [*CAFFE2.glob("*.log"), *CAFFE2.glob("*.summary")]
    assert len(logs) == 6
    for log in logs:
        texts = Path("out", log.name).read_text(), log.read_text()
        assert NUMBER.sub("", texts[0]) == NUMBER.sub("", texts[1])
        found, wanted = (np.array(NUMBER.findall(text), float) for text in texts)
        np.testing.assert_allclose(found, wanted, 2e-5, 1e-7)
    saved = sorted(path.stem for path in Path("out").glob("checkpoint*"))
    assert saved == ["checkpoint_02", "checkpoint_04"]
    for name in [*saved, "prediction"]:
        assert_same_blobs(load(f"{name}.{kind}"), load(CAFFE2 / f"{name}.minidb"), 1e-6)

    wanted = load(CAFFE2 / "prediction.minidb")
    for path in (Path(f"out/model.{kind}"), CAFFE2 / "model.minidb"):
        workspace.ResetWorkspace()
        net = exporter.prepare_prediction_net(path, path.suffix[1:])
        assert np.array_equal(workspace.FetchBlob("softmax"), np.zeros((3, 3)))
        feed(data=wanted["data"])
        workspace.RunNet(net)
        np.testing.assert_allclose(workspace.FetchBlob("softmax"), wanted["softmax"], 0, 1e-6)


def test_samples_are_written_and_every_type_is_saved_and_loaded_as_in_caffe2():
    workflow.write_samples("samples.minidb")
    assert Path("samples.minidb").read_bytes() == (CAFFE2 / "samples.minidb").read_bytes()
    workflow.save_types(".")
    for path in ("types.minidb", CAFFE2 / "types.minidb"):
        assert_same_blobs(load(path), workflow.typed_blobs())
    for array in workflow.typed_blobs().values():
        back = utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(array))
        np.testing.assert_array_equal(back, array, strict=True)


def regression():
    model = ModelHelper()
    error = model.SquaredL2Distance([brew.fc(model, "x", "y", 3, 2), "target"], "error")
    feed(x=noise(4, 3), target=noise(4, 2))
    return model, model.AveragedLoss(error, "loss")


def test_training_goes_on_exactly_from_a_saved_workspace():
    model, loss = regression()
    model.AddGradientOperators([loss])
    optimizer.build_adam(model, 0.1, policy="exp", gamma=0.9)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 2)
    run("Save", workspace.Blobs(), [], db="all.lmdb", db_type="lmdb", chunk_size=1)
    workspace.RunNet(model.net, 2)
    wanted = workspace.FetchBlob("y_w")
    run("Load", [], [], db="all.lmdb", db_type="lmdb", load_all=1)
    workspace.RunNet(model.net, 2)
    assert np.array_equal(workspace.FetchBlob("y_w"), wanted)
    load("all.lmdb")
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 2)
    assert np.array_equal(workspace.FetchBlob("y_w"), wanted)


def test_a_checkpoint_has_the_values_of_its_place_in_the_net():
    model, loss = regression()
    count = brew.iter(model, "count")
    model.Checkpoint([count, "y_w"], [], db="before_%lld.minidb", db_type="minidb")
    summary = model.Summarize("y", "summary")
    model.Print(loss, [], to_file=1)
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.1)
    model.Checkpoint([count, "y_w"], [], db="after_%d.minidb", db_type="minidb")
    model.Iter(count, count)
    workspace.RunNetOnce(model.param_init_net)
    before = workspace.FetchBlob("y_w")
    workspace.RunNetOnce(model.net)
    y, after = workspace.FetchBlobs(["y", "y_w"])
    wanted = [y.min(), y.max(), y.mean(), y.std(ddof=1)]
    np.testing.assert_allclose(workspace.FetchBlob(summary), wanted, 1e-5)
    assert "Print" not in repr(native.graph(model))
    assert np.array_equal(load("before_1.minidb")["y_w"], before)
    assert np.array_equal(load("after_1.minidb")["y_w"], after)
    assert not np.array_equal(before, after)


def test_print_goes_to_standard_error_or_to_a_log_that_each_new_net_starts_afresh(capsys):
    workspace.ResetWorkspace("logs")
    workspace.ResetWorkspace()
    workspace.FeedBlob("cpu_0/x", np.arange(2000, dtype=np.int64))
    net = core.Net("logging")
    assert net.Print("cpu_0/x", 0, limit=2) is None
    net.Print("cpu_0/x", to_file=True)
    for _ in range(2):
        workspace.RunNetOnce(net)
    start = "Tensor cpu_0/x of type long. Dims: (2000,): 0,1"
    assert capsys.readouterr() == ("", f"{start}\n" * 2)
    (line,) = Path(workspace.RootFolder(), "cpu_0/x.log").read_text().splitlines()
    assert line.startswith(start) and line.endswith(",998,999")


def test_blobs_are_renamed_and_chosen_from_several_databases():
    feed(**{"a/gpu_0/w": [1], "b": [2]})
    run("Save", ["a/gpu_0/w"], [], db="one", db_type="minidb", strip_prefix="gpu_0/")
    run("Save", ["b"], [], db="two", db_type="minidb", blob_name_overrides=["c"])
    workspace.ResetWorkspace("elsewhere")
    where = {"dbs": ["one", "two"], "db_type": "minidb", "absolute_path": 1}
    run("Load", [], ["new/w", "absent"], add_prefix="new/", allow_incomplete=True, **where)
    run("Load", [], ["d"], source_blob_names=["c"], **where)
    assert {b: workspace.blobs[b].tolist() for b in workspace.blobs} == {"new/w": [1], "d": [2]}


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "args", "message"),
    [
        ("Save", ["x"], [], {"db": "old.lmdb", "db_type": "lmdb"}, "exists already"),
        ("Save", ["x"], [], {"db": "a", "db_type": "leveldb"}, '"leveldb" is not supported'),
        ("Save", ["x", "x"], [], {"db": "a"}, "x more than once"),
        ("Save", ["x"], [], {"db": "old/a"}, "cannot write"),
        ("Checkpoint", ["x"], [], {"db": "a%d"}, "must be the iteration"),
        ("Checkpoint", ["x"], [], {"db": "a%d%d"}, "one place for the iteration"),
        ("Load", [], ["y"], {"db": "old"}, "old lacks y"),
        ("Load", [], [], {"db": "old"}, "load_all=1"),
        ("Load", [], ["x"], {"db": "absent"}, "does not exist"),
        ("Load", [], ["x"], {"db": "cut"}, "cut short"),
        ("Load", [], ["x"], {"db": "half"}, "but 1 values"),
        ("Load", [], ["x"], {"db": "twice"}, "there twice"),
        ("Load", [], ["x"], {"db": CAFFE2 / "samples.minidb"}, "not a saved blob"),
        ("CreateDB", [], ["reader"], {"db": "old.lmdb/data.mdb"}, "not a minidb"),
        ("Print", ["x"], ["y"], {}, r"\[\] as its outputs"),
    ],
)
def test_bad_files_and_arguments(kind, inputs, outputs, args, message):
    feed(x=noise(2))
    run("Save", ["x"], [], db="old.lmdb", db_type="lmdb")
    run("Save", ["x"], [], db="old", db_type="minidb", chunk_size=1)
    whole = Path("old").read_bytes()
    for name, part in (
        ("cut", whole[:-1]),
        ("half", whole[: len(whole) // 2]),
        ("twice", whole * 2),
    ):
        Path(name).write_bytes(part)
    with pytest.raises(RuntimeError, match=message) as raised:
        run(kind, inputs, outputs, **{"db_type": "minidb"} | args)
    assert isinstance(raised.value, fl.FrostlineError)


def test_the_exporter_says_what_is_missing():
    model = ModelHelper()
    brew.spatial_bn(model, "x", "y", 2, is_test=True)
    workspace.RunNetOnce(model.param_init_net)
    about = exporter.PredictorExportMeta(model.net, model.params, ["x"], ["y"])
    with pytest.raises(fl.FrostlineError, match=r"shapes=\{'x'"):
        exporter.save_to_db("minidb", "net", about)
    about.shapes = dict.fromkeys("xy", (1, 2, 1, 1))
    with pytest.warns(fl.FrostlineWarning, match="y_riv, y_rm, which will not be saved"):
        exporter.save_to_db("minidb", "net", about)
    stored, keys = exporter.load_from_db("net", "minidb"), predictor_constants
    assert predictor_py_utils.GetBlobs(stored, keys.PARAMETERS_BLOB_TYPE) == ["y_s", "y_b"]
    assert predictor_py_utils.GetNet(stored, keys.PREDICT_NET_TYPE).op == model.net.Proto().op
    with pytest.raises(fl.FrostlineError, match="blobs but no net"):
        exporter.prepare_prediction_net(CAFFE2 / "types.minidb", "minidb")


@pytest.mark.parametrize("kind", ["minidb", "lmdb"])
def test_a_net_that_opens_its_own_database_goes_on_reading_its_shard(kind):
    workflow.write_samples("samples", kind)
    net = core.Net("reading")
    reader = net.CreateDB([], "reader", db="samples", db_type=kind, num_shards=2, shard_id=1)
    net.TensorProtosDBInput([reader], ["x", "y"], batch_size=2)
    workspace.CreateNet(net)
    for records in ([1, 3], [5, 1], [3, 5]):
        workspace.RunNet(net)
        assert workspace.FetchBlob("y").tolist() == [number % 3 for number in records]


def test_an_lmdb_grows_with_each_commit():
    database = core.C.create_db("lmdb", "large", core.C.Mode.new)
    transaction, wanted = database.new_transaction(), {}
    for number in range(900):
        wanted[b"%d" % number] = value = bytes([number % 256]) * 2100
        transaction.put(str(number), value)
        if number == 500:
            transaction.commit()
    database.close()
    with lmdb.open("large", readonly=True) as written, written.begin() as reading:
        assert dict(reading.cursor()) == wanted
