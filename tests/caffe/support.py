"""Caffe's files, written and read by hand from the wire format, with none of our code."""

import struct
from collections import defaultdict
from pathlib import Path

import h5py
import lmdb
import numpy as np
import torch

from tests.support import FIXTURES

CASES = FIXTURES / "caffe"


def varint(value):
    value, out = value % 2**64, bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def field(number, value):
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def _read_varint(data, at):
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def fields(data):
    found, at = defaultdict(list), 0
    while at < len(data):
        key, at = _read_varint(data, at)
        value, at = _read_varint(data, at) if key & 7 in (0, 2) else (4, at)
        if key & 7:
            value, at = data[at : at + value], at + value
        found[key >> 3].append(value)
    return found


def blob(values):
    values = np.asarray(values, "<f4")
    return field(7, field(1, b"".join(map(varint, values.shape)))) + field(5, values.tobytes())


def caffemodel(**layers):
    """Each is a list of arrays, or of blobs that are already bytes."""
    return b"".join(
        field(
            100,
            field(1, name) + b"".join(field(7, b if type(b) is bytes else blob(b)) for b in own),
        )
        for name, own in layers.items()
    )


def blobs_in(path):
    """As `layer/index`."""
    found = {}
    for layer in map(fields, fields(path.read_bytes())[100]):
        for index, stored in enumerate(map(fields, layer[7])):
            packed, dims, at = stored[7] and fields(stored[7][0])[1][0], [], 0
            while at < len(packed):
                side, at = _read_varint(packed, at)
                dims.append(side)
            values = np.frombuffer(stored[5][0], "<f4").reshape(dims)
            found[f"{layer[1][0].decode()}/{index}"] = torch.tensor(values)
    return found


def blobs_of(net):
    """The same, of a loaded net."""
    return {
        f"{name}/{index}": tensor
        for name, module in net.named_children()
        for index, tensor in enumerate([*module.parameters(), *module.buffers()])
    }


def datum(image, label):
    if isinstance(image, bytes):
        return field(4, image) + field(5, label) + field(7, 1)
    shape = b"".join(field(number, side) for number, side in enumerate(image.shape, 1))
    return shape + field(4, image.tobytes()) + field(5, label)


def write_lmdb(path, records):
    with lmdb.open(str(path), map_size=2**27) as database, database.begin(write=True) as writer:
        for number, record in enumerate(records):
            writer.put(b"%08d" % number, record)
    return path


def layer(kind, name, bottoms, more="", tops=None):
    wires = [f'bottom: "{bottom}"' for bottom in bottoms.split()]
    wires += [f'top: "{top}"' for top in (name if tops is None else tops).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {more} }}\n'


def given(**shapes):
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return layer("Input", "in", "", f"input_param {{ {dims} }}", " ".join(shapes))


def written(path, *parts):
    path.write_text("".join(parts), encoding="utf-8")
    return path


def pictures(count, side=8, seed=0):
    """Noise whose brightest channel, in BGR order, is the class."""
    images = np.random.default_rng(seed).integers(0, 100, (count, 3, side, side), np.uint8)
    for number, image in enumerate(images):
        image[number % 3] += 150
    return images, [number % 3 for number in range(count)]


NET = """\
name: "small"
layer {
  name: "images" type: "Data" top: "data" top: "label"
  include { phase: TRAIN }
  transform_param { mean_value: 100 scale: 0.01 crop_size: 6 mirror: true }
  data_param { source: "train_lmdb" backend: LMDB batch_size: 4 }
}
layer {
  name: "images" type: "Data" top: "data" top: "label"
  include { phase: TEST }
  transform_param { mean_value: 100 scale: 0.01 crop_size: 6 }
  data_param { source: "test_lmdb" backend: LMDB batch_size: 4 }
}
layer {
  name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } }
}
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer {
  name: "fc" type: "InnerProduct" bottom: "conv" top: "fc"
  inner_product_param { num_output: 3 weight_filler { type: "xavier" } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
layer {
  name: "accuracy" type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy"
  include { phase: TEST }
}
"""
SOLVER = """\
net: "net.prototxt"
base_lr: 0.05
momentum: 0.9
weight_decay: 0.01
lr_policy: "fixed"
max_iter: 12
test_iter: 2
test_interval: 6
"""


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values
    return path


def write_crop_data():
    """The data of the case `crop_from_hdf5`, in the working directory: three samples, and four."""
    data = np.sin(np.arange(7 * 2 * 6 * 6) ** 2.0).reshape(7, 2, 6, 6)
    label = (data[:, :1] > 0).astype(np.int32) + (data[:, 1:] > 0)
    write_hdf5("a.h5", data=data[:3], label=label[:3])
    write_hdf5("b.h5", data=data[3:].astype(np.float32), label=label[3:].astype(np.uint8))
    written(Path("files.txt"), "a.h5\nb.h5\n")
