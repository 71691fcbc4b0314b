"""Train in Caffe2's style. Only the imports differ from a script for Caffe2 itself.

    python examples/caffe2_fashion_mnist.py IDX_FOLDER

It writes Fashion-MNIST to two LMDBs, trains a small residual net from them, and then takes a few
steps of ResNet-50 in float16. Debian's package `dataset-fashion-mnist` has the four IDX files, in
/usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import lmdb
import numpy as np
import torch

from frostline.caffe2 import brew, core, optimizer, workspace
from frostline.caffe2.model_helper import ModelHelper
from frostline.caffe2.modeling.initializers import PseudoFP16Initializer
from frostline.caffe2.models import resnet
from frostline.caffe2.proto import caffe2_pb2

BATCH = 100


def write_lmdb(folder: Path, part: str, target: Path) -> int:
    """Write one part of the data set as an LMDB, and return the count of records."""
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    with lmdb.open(str(target), map_size=2**28) as database, database.begin(write=True) as writer:
        for index, label in enumerate(labels):
            record, pixels = caffe2_pb2.TensorProtos(), images[784 * index : 784 * (index + 1)]
            record.protos.add(dims=[28, 28], data_type=core.DataType.BYTE, byte_data=pixels)
            record.protos.add(data_type=core.DataType.INT32, int32_data=[label])
            writer.put(b"%08d" % index, record.SerializeToString())
    return len(labels)


def add_input(model: ModelHelper, db: Path, **options: object) -> tuple[str, str]:
    reader = model.CreateDB(f"{model.name}_reader", db=str(db), db_type="lmdb")
    pixels = {"color": 0, "scale": 28, "crop": 28, "mean": 73.0, "std": 90.0}
    data, label = brew.image_input(model, reader, ["data", "label"], **pixels, **options)
    return model.StopGradient(data, data), label


def conv_bn(model: ModelHelper, x: str, name: str, dim_in: int, dim_out: int, stride: int) -> str:
    x = brew.conv(model, x, name, dim_in, dim_out, 3, stride=stride, pad=1, no_bias=True)
    return brew.spatial_bn(model, x, f"{name}_bn", dim_out)


def add_small_resnet(model: ModelHelper, x: str, label: str) -> str:
    for stage, dim_in, dim in (("a", 1, 24), ("b", 24, 48)):
        x = conv_bn(model, x, f"{stage}0", dim_in, dim, stride=2)
        x = brew.relu(model, x, x)
        branch = conv_bn(model, x, f"{stage}1", dim, dim, stride=1)
        branch = conv_bn(model, brew.relu(model, branch, branch), f"{stage}2", dim, dim, stride=1)
        x = brew.relu(model, brew.sum(model, [x, branch], stage), stage)
    pred = brew.fc(model, brew.average_pool(model, x, "pool", kernel=3, stride=2), "pred", 432, 10)
    softmax, loss = model.SoftmaxWithLoss([pred, label], ["softmax", "loss"])
    brew.accuracy(model, [softmax, label], "accuracy")
    return loss


def train_small_resnet(db: Path, steps: int) -> None:
    model = ModelHelper("train")
    with brew.arg_scope([brew.spatial_bn, brew.image_input], is_test=False):
        loss = add_small_resnet(model, *add_input(model, db, batch_size=BATCH))
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 5e-4)
    stepsize = max(1, steps * 3 // 4)
    optimizer.build_sgd(
        model, 0.05, momentum=0.9, nesterov=1, policy="step", stepsize=stepsize, gamma=0.1
    )
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for step in range(1, steps + 1):
        workspace.RunNet(model.net)
        if step % 200 == 0:
            print(f"step {step}: loss {workspace.FetchBlob('loss'):.3f}")


def measure_accuracy(db: Path, records: int) -> float:
    model = ModelHelper("test", init_params=False)
    with brew.arg_scope([brew.spatial_bn, brew.image_input], is_test=True):
        add_small_resnet(model, *add_input(model, db, batch_size=BATCH))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    scores = []
    for _ in range(records // BATCH):
        workspace.RunNet(model.net)
        scores.append(workspace.FetchBlob("accuracy"))
    return float(np.mean(scores))


def step_resnet50(db: Path, steps: int) -> None:
    model, half = ModelHelper("resnet50"), PseudoFP16Initializer
    data, label = add_input(model, db, batch_size=8, is_test=False)
    data = model.FloatToHalf(data, "data_fp16")
    with brew.arg_scope([brew.conv, brew.fc], WeightInitializer=half, BiasInitializer=half):
        pred = resnet.create_resnet50(model, data, 1, 10, no_bias=True, no_loss=True)
    pred = model.HalfToFloat(pred, "pred")
    _, loss = model.SoftmaxWithLoss([pred, label], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    optimizer.build_multi_precision_sgd(model, 1e-4, momentum=0.9, nesterov=1)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for step in range(1, steps + 1):
        workspace.RunNet(model.net)
        print(f"ResNet-50 step {step}: loss {workspace.FetchBlob('loss'):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on Fashion-MNIST in Caffe2's style.")
    parser.add_argument("folder", type=Path, help="holds the four IDX files")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--resnet50-steps", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        train, test = Path(scratch, "train"), Path(scratch, "test")
        write_lmdb(options.folder, "train", train)
        records = write_lmdb(options.folder, "t10k", test)
        train_small_resnet(train, options.steps)
        print(f"test accuracy {measure_accuracy(test, records):.4f}")
        workspace.ResetWorkspace()
        step_resnet50(train, options.resnet50_steps)


if __name__ == "__main__":
    main()
