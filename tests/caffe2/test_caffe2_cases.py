"""Caffe2's own numbers."""

import math
import zlib
from contextlib import nullcontext

import numpy as np
import pytest

import frostline as fl
from frostline.caffe2 import brew, core, data_parallel_model, optimizer, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.modeling.initializers import Initializer, PseudoFP16Initializer
from frostline.caffe2.models import resnet
from frostline.caffe2.predictor import mobile_exporter
from frostline.caffe2.proto import caffe2_pb2
from tests.caffe2.support import CASES, Case, feed

POLICIES = Case("lr_policies")
RECORDS = Case("lmdb_records")


def names(pattern):
    return sorted(folder.name for folder in CASES.glob(pattern))


@pytest.mark.parametrize("name", POLICIES.spec["schedules"])
def test_rate_policies(name):
    model = ModelHelper()
    model.AddGradientOperators([model.create_param("w", [1], Initializer("ConstantFill"))])
    with pytest.warns(fl.FrostlineWarning, match="zero") if "gamma_om" in name else nullcontext():
        made = optimizer.build_sgd(model, 0.1, **POLICIES.spec["schedules"][name])
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    rates = []
    for _ in range(60):
        workspace.RunNet(model.net)
        rates.append(-workspace.FetchBlob(made.get_cpu_blob_name("lr")))
    POLICIES.check(rates, POLICIES.tensors[name])
    np.testing.assert_allclose(workspace.FetchBlob("w"), -np.sum(rates), atol=1e-5)


@pytest.mark.parametrize("name", names("opt_*"))
def test_optimizers(name):
    case, model, losses = Case(name), ModelHelper(), []
    half = "float16" in name
    for p, given in case.spec["params"].items():
        kind = PseudoFP16Initializer if half else Initializer
        fill = kind("GivenTensorFill", values=case.tensors[f"init/{p}"])
        param = model.create_param(p, given["shape"], fill, given["tag"])
        losses.append(model.SumElements(model.Mul([model.HalfToFloat(param), f"{p}_given"])))
    model.AddGradientOperators(losses)
    case.make(model, "train")
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=[f"{p}_given" for p in case.spec["params"]])
    blobs = {"param": "_fp32" if half else "", "lr_avg": "_lr_avg", "mu_avg": "_mu_avg"}
    for step in range(case.spec["steps"]):
        if value := case.spec.get("set_lr_injection_before_update", {}).get(str(step + 1)):
            optimizer.set_lr_injection(value)
        feed(**{f"{p}_given": g[step].astype(np.float32) for p, g in case.under("grad").items()})
        workspace.RunNet(model.net)
        for kind, end in blobs.items():
            for p, want in case.under(kind).items():
                got = workspace.FetchBlob(p + end).reshape(want[step].shape)
                case.check(got, want[step], f"{p}{end} at {step}")
        for p, want in case.under("param_half").items():
            np.testing.assert_array_max_ulp(workspace.FetchBlob(p), want[step].astype("f2"), 1)


@pytest.mark.parametrize("name", [name for name in names("net_*") if "parallel" not in name])
def test_nets(name):
    case = Case(name)
    model = case.model()
    assert model.weights == case.spec["weights"]
    workspace.CreateNet(model.net, input_blobs=case.under("input"))
    for step in range(5):
        feed(**{blob: values[step] for blob, values in case.under("input").items()})
        workspace.RunNet(model.net)
        wanted = {blob: values[step] for blob, values in case.under("output").items()}
        for blob, want in (wanted | case.under(f"after{step + 1}")).items():
            case.check(workspace.FetchBlob(blob), want, f"{blob} at {step}")
    if given := case.under("eval"):
        test = ModelHelper("test", init_params=False)
        case.make(test, "layers", {"brew.spatial_bn": {"is_test": True}})
        feed(data=given["data"], label=np.zeros(len(given["data"]), np.int32))
        workspace.RunNetOnce(test.param_init_net)
        workspace.RunNetOnce(test.net)
        case.check(workspace.FetchBlob("pred"), given["pred"])


@pytest.mark.filterwarnings("ignore:This machine has no CUDA")
@pytest.mark.parametrize("prefix", ["cpu", "gpu"])
def test_data_parallel(prefix, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    case, model = Case("net_data_parallel"), ModelHelper()

    def forward(model, loss_scale):
        case.make(model, "layers", {"model.SoftmaxWithLoss": {"scale": loss_scale}})
        return [core.ScopedBlobReference("loss")]

    getattr(data_parallel_model, f"Parallelize_{prefix.upper()}")(
        model,
        lambda model: None,
        forward,
        optimizer_builder_fun=lambda model: case.make(model, "train"),
        devices=[0, 1],
    )
    workspace.RunNetOnce(model.param_init_net)
    first, second = workspace.FetchBlobs([f"{prefix}_{d}/conv1_w" for d in (0, 1)])
    assert np.array_equal(first, second)
    for d in (0, 1):
        feed(**{f"{prefix}_{d}/{p}": value for p, value in case.under("init").items()})
    for step in range(5):
        for d in (0, 1):
            feed(**{f"{prefix}_{d}/{b}": v[step, d] for b, v in case.under("input").items()})
        workspace.RunNetOnce(model.net)
        for d in (0, 1):
            wanted = {blob: values[step, d] for blob, values in case.under("output").items()}
            for blob, want in (wanted | case.under(f"after{step + 1}")).items():
                case.check(workspace.FetchBlob(f"{prefix}_{d}/{blob}"), want, f"{blob} at {step}")
    rates = workspace.FetchBlobs(data_parallel_model.GetLearningRateBlobNames(model))
    assert rates == pytest.approx([0.01] * (1 if prefix == "cpu" else 2))


def numbers_of(op):
    fields = ((arg.name, arg.i if arg.HasField("i") else arg.f, arg) for arg in op.arg)
    return {name: n for name, n, arg in fields if not arg.HasField("s") and name != "is_test"}


@pytest.mark.parametrize("no_bias", [True, False])
def test_resnet50_structure(no_bias):
    spec, model = Case("resnet50_structure").spec, ModelHelper()
    want = spec["variants"][f"no_bias={no_bias}"]
    logits = resnet.create_resnet50(model, "data", 3, 1000, no_bias=no_bias, no_loss=True)
    assert logits == want["returns"]
    tags = {"WEIGHT": model.weights, "BIAS": model.biases}
    tags["COMPUTED_PARAM"] = model.GetComputedParams()
    found = []
    for op in model.param_init_net.Proto().op:
        args = {arg.name: arg for arg in op.arg}
        value = f"({args['value'].f if 'value' in args else 0:g})" * (op.type == "ConstantFill")
        (tag,) = (tag for tag, blobs in tags.items() if op.output[0] in blobs)
        found.append([op.output[0], list(args["shape"].ints), tag, op.type + value])
    assert found == want["params"]
    assert len(model.params) == want["trainable_tensors"]
    if no_bias:
        ops = [[op.type, list(op.input), op.output[0], numbers_of(op)] for op in model.Proto().op]
        assert ops == [[*op[:3], pytest.approx(op[3])] for op in spec["ops"]]


def test_resnet50_forward():
    case, model = Case("resnet50_forward"), ModelHelper()
    resnet.create_resnet50(model, "data", 3, 10, label="label", no_bias=True)
    workspace.RunNetOnce(model.param_init_net)
    for name in [str(p) for p in model.params if p.endswith("_w")]:
        shape = workspace.FetchBlob(name).shape
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        workspace.FeedBlob(name, (values * math.sqrt(2 / math.prod(shape[1:]))).astype("f4"))
    feed(data=case.tensors["data"], label=case.tensors["label"])
    workspace.RunNetOnce(model.net)
    for blob, want in case.under("output").items():
        case.check(workspace.FetchBlob(blob), want, blob)


@pytest.mark.parametrize("kind", ["float", "byte", "uint8", "png"])
@pytest.mark.parametrize("shards", RECORDS.spec["batches"])
def test_lmdb_records(kind, shards):
    model = ModelHelper(arg_scope={"order": "NHWC"})
    which = {key: int(value) for key, value in (part.split("=") for part in shards.split(","))}
    reader = model.CreateDB("db", db=RECORDS.folder / f"{kind}_lmdb", db_type="lmdb", **which)
    want = RECORDS.tensors[f"{kind}/image"]
    if kind == "png":
        options = {"batch_size": 3, "is_test": True, "crop": 4, "scale": 4}
        brew.image_input(model, reader, ["data", "label"], **options)
        want = want[:, :, :4].astype(np.float32)
    else:
        model.net.TensorProtosDBInput([reader], ["data", "label"], batch_size=3)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for batch in RECORDS.spec["batches"][shards]:
        workspace.RunNet(model.net)
        data, label = workspace.FetchBlobs(["data", "label"])
        np.testing.assert_array_equal(data, want[batch], strict=True)
        np.testing.assert_array_equal(label, RECORDS.tensors["label"][batch], strict=True)


def test_weight_files():
    case = Case("weight_files")
    files = [(case.folder / f"{name}_net.pb").read_bytes() for name in ("init", "predict")]
    init_net, predict_net = map(caffe2_pb2.NetDef.FromString, files)
    assert [op.type for op in predict_net.op] == case.spec["op_types"]
    workspace.RunNetOnce(init_net)
    for name, want in case.under("param").items():
        np.testing.assert_array_equal(workspace.FetchBlob(name), want, strict=True)
    feed(data=case.tensors["data"])
    workspace.CreateNet(predict_net)
    workspace.RunNet(predict_net.name)
    case.check(workspace.FetchBlob("softmax"), case.tensors["softmax"])
    (predicted,) = workspace.Predictor(*files).run([case.tensors["data"]])
    case.check(predicted, case.tensors["softmax"])


def test_export_writes_what_caffe2_wrote():
    case, model = Case("weight_files"), ModelHelper(init_params=False)
    source = Case("net_residual")
    source.spec["layers"] = source.spec["layers"][:-2]
    brew.softmax(
        model, source.make(model, "layers", {"brew.spatial_bn": {"is_test": 1}}), "softmax"
    )
    feed(**case.under("param"))
    init_net, predict_net = mobile_exporter.Export(workspace, model.net, model.GetAllParams())
    assert predict_net.external_input[0] == "data"
    assert sorted(predict_net.external_input) == sorted(case.spec["external_input"])
    assert list(predict_net.external_output) == case.spec["external_output"]
    theirs = caffe2_pb2.NetDef.FromString((case.folder / "init_net.pb").read_bytes())
    assert {op.output[0]: list(op.arg) for op in init_net.op} == {
        op.output[0]: list(op.arg) for op in theirs.op
    }
    predictor = workspace.Predictor(init_net.SerializeToString(), predict_net.SerializeToString())
    case.check(predictor.run({"data": case.tensors["data"]})[0], case.tensors["softmax"])
