"""A small script that reads a database, trains, logs, saves checkpoints and exports its net.

With its imports changed, it runs in Caffe2, which wrote `fixtures/caffe2/workflow` that way.
"""

import numpy as np

from frostline.caffe2 import brew, core, model_helper, optimizer, utils, workspace
from frostline.caffe2.predictor import predictor_exporter
from frostline.caffe2.proto import caffe2_pb2

DTYPES = "float32 float64 float16 int8 int16 int32 int64 uint8 uint16 bool".split()  # noqa: SIM905


def varied(*shape):
    return np.sin(np.arange(np.prod(shape)) ** 2).reshape(shape).astype(np.float32)


def write_samples(path, db_type="minidb"):
    database = core.C.create_db(db_type, path, core.C.Mode.write)
    transaction = database.new_transaction()
    for number, image in enumerate(varied(7, 1, 6, 6) * 127 + 128):
        record = caffe2_pb2.TensorProtos()
        for array in (image.astype(np.uint8), np.int32(number % 3)):
            record.protos.extend([utils.NumpyArrayToCaffe2Tensor(array)])
        transaction.put(str(number), record.SerializeToString())
    del transaction
    del database


def add_layers(model, data):
    x = brew.max_pool(model, brew.conv(model, data, "conv", 1, 2, 3), "pool", kernel=2, stride=2)
    return brew.softmax(model, brew.fc(model, brew.relu(model, x, "relu"), "fc", 8, 3), "softmax")


def train(folder, db_type="minidb"):
    workspace.ResetWorkspace(folder)
    write_samples(f"{folder}/samples.{db_type}", db_type)
    model = model_helper.ModelHelper("train")
    pixels, label = model.TensorProtosDBInput(
        [], ["pixels", "label"], batch_size=3, db=f"{folder}/samples.{db_type}", db_type=db_type
    )
    model.Print(label, [], to_file=1, every_n=2)
    data = model.Cast(pixels, "data", to=core.DataType.FLOAT)
    model.Print(data, [], to_file=1, limit=4)
    data = model.StopGradient(model.Scale(data, data, scale=1 / 256), data)
    scores = add_layers(model, data)
    loss = model.AveragedLoss(model.LabelCrossEntropy([scores, label], "each"), "loss")
    model.Summarize("fc_w", [], to_file=1)
    model.AddGradientOperators([loss])
    count = brew.iter(model, "count")
    optimizer.build_sgd(model, 0.1, momentum=0.9, policy="step", stepsize=1, gamma=0.9)
    model.Print(loss, [], to_file=1)
    for blob in ("conv_w", "conv_w_grad"):
        model.Summarize(blob, [], to_file=1)
    pattern = f"checkpoint_%02d.{db_type}"
    model.Checkpoint([count, *model.params], [], db=pattern, db_type=db_type, every=2)
    workspace.RunNetOnce(model.param_init_net)
    for param in model.params:
        workspace.blobs[param] = varied(*workspace.blobs[param].shape) / 2
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 5)

    deploy = model_helper.ModelHelper("deploy", init_params=False)
    add_layers(deploy, "data")
    workspace.RunNetOnce(deploy.net)
    about = predictor_exporter.PredictorExportMeta(deploy.net, deploy.params, ["data"], ["softmax"])
    predictor_exporter.save_to_db(db_type, f"{folder}/model.{db_type}", about)
    net = core.Net("saving")
    net.Save(["data", "softmax"], [], db=f"prediction.{db_type}", db_type=db_type)
    workspace.RunNetOnce(net)


def typed_blobs():
    blobs = {name: (varied(2, 3) * 50 + 50).astype(name) for name in DTYPES}
    texts = np.array([b"a", b"bc\0"], dtype=object)
    return dict(blobs, scalar=np.array(2.5, "f"), empty=np.zeros((0, 2), "f"), texts=texts)


def save_types(folder):
    workspace.ResetWorkspace(folder)
    for name, value in typed_blobs().items():
        workspace.FeedBlob(name, value)
    net = core.Net("types")
    net.Save(list(typed_blobs()), [], db="types.minidb", db_type="minidb", chunk_size=4)
    workspace.RunNetOnce(net)
