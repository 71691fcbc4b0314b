"""Tiny networks, weights and data, written into the working directory without frostline.

Every number comes from NumPy's `RandomState`, whose streams never change, so that a stored run
finds the same inputs on any machine. Changing anything here invalidates the stored runs.
"""

import struct
from pathlib import Path

import lmdb
import numpy as np
import torch
from PIL import Image

COLOURS = ("red", "green", "blue")
WORDS = ("good", "fine", "great", "bad", "poor", "awful", "the", "film", "was", "very")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def lines(path, items):
    write(path, "".join(f"{item}\n" for item in items))


def picture(kind, seed, size=(10, 10)):
    """Return noise whose brightest channel is the class."""
    pixels = np.random.RandomState([kind, seed]).randint(0, 100, (*size, 3)).astype(np.uint8)
    pixels[..., kind] += 150
    return pixels


def photos(each=5):
    """Write a folder for each class, and return the paths with their classes."""
    found = []
    for number in range(each):
        for kind, name in enumerate(COLOURS):
            path = Path("photos", name, f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture(kind, number, (10, 12))).save(path)
            found.append((path, kind))
    return found


def _darknet_data(paths, names, valid):
    lines("train.txt", paths[valid:])
    lines("valid.txt", paths[:valid])
    lines("names.txt", names)
    keys = "train=train.txt", "valid=valid.txt", "names=names.txt", "labels=names.txt", "top=2"
    lines("set.data", [f"classes={len(names)}", *keys])


def _darknet_weights(*layers):
    """Write convolutions, each given as its filters, its inputs per filter and its norm."""
    draw, parts = np.random.RandomState(1), []
    for filters, inputs, has_norm in layers:
        parts.append(draw.uniform(-0.2, 0.2, filters))
        if has_norm:
            ranges = (0.5, 1.5), (-0.5, 0.5), (0.5, 1.5)
            parts += [draw.uniform(low, high, filters) for low, high in ranges]
        parts.append(draw.uniform(-0.4, 0.4, filters * inputs))
    values = np.concatenate(parts).astype("<f4").tobytes()
    Path("start.weights").write_bytes(struct.pack("<3iq", 0, 2, 5, 0) + values)


def sections(text):
    """Spread Darknet's sections, given one on a line, into a key on each line."""
    return "\n".join("\n".join(line.split()) + "\n" for line in text.splitlines())


DETECTOR = """\
[net] batch=4 subdivisions=2 width=32 height=32 channels=3 learning_rate=0.01 momentum=0.9 \
decay=0.05 max_batches=6 burn_in=2 policy=steps steps=5 scales=.1 hue=.1 saturation=1.5 \
exposure=1.5 mosaic=1
[convolutional] batch_normalize=1 filters=4 size=3 stride=2 pad=1 activation=leaky
[maxpool] size=2 stride=2 stopbackward=1
[convolutional] batch_normalize=1 filters=4 size=3 stride=1 pad=1 activation=mish dont_update=2
[shortcut] from=-2 activation=linear
[maxpool] size=2 stride=2
[dropout] probability=.1
[convolutional] filters=14 size=1 activation=linear
[yolo] mask=0,1 classes=2 num=2 anchors=8,8,14,14 jitter=.2 iou_loss=ciou ignore_thresh=.7
"""


def detector():
    """Write a Darknet detector, its starting weights and pictures with one square each."""
    write("net.cfg", sections(DETECTOR))
    _darknet_weights((4, 27, True), (4, 36, True), (14, 4, False))
    draw, paths = np.random.RandomState(2), []
    for number in range(8):
        kind, (left, top), side = number % 2, draw.randint(2, 16, 2), 12
        pixels = np.full((32, 40, 3), 20 + 5 * number, np.uint8)
        pixels[top : top + side, left : left + side, kind] = 240
        box = (left + side / 2) / 40, (top + side / 2) / 32, side / 40, side / 32
        lines(f"scenes/{number}.txt", [" ".join(map(str, (kind, *box)))])
        paths.append(f"scenes/{number}.png")
        Image.fromarray(pixels).save(paths[-1])
    _darknet_data(paths, COLOURS[:2], valid=2)


CLASSIFIER = """\
[net] batch=4 subdivisions=1 width=8 height=8 channels=3 learning_rate=0.1 momentum=0.9 \
decay=0.01 max_batches=6 policy=poly power=2 min_crop=8 max_crop=10 angle=7 hue=.05 aspect=.9
[convolutional] batch_normalize=1 filters=4 size=3 stride=1 pad=1 activation=leaky stopbackward=1
[convolutional] batch_normalize=1 filters=4 size=1 activation=swish
[convolutional] filters=3 size=1 activation=linear
[avgpool]
[softmax]
"""


def classifier():
    """Write a Darknet classifier, its starting weights and its lists."""
    write("net.cfg", sections(CLASSIFIER))
    _darknet_weights((4, 27, True), (4, 4, True), (3, 4, False))
    _darknet_data([path for path, _ in photos()], COLOURS, valid=3)


CAFFE_BODY = """\
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        param { lr_mult: 0 } param { lr_mult: 0 }
        convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "scale" type: "Scale" bottom: "conv" top: "conv" scale_param { bias_term: true } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
        pooling_param { pool: MAX kernel_size: 3 stride: 3 } }
layer { name: "drop" type: "Dropout" bottom: "pool" top: "pool"
        dropout_param { dropout_ratio: 0.1 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }
        inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
"""
CAFFE_ENDS = """\
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy"
        include { phase: TEST } }
"""
SOLVER = """\
net: "net.prototxt" base_lr: 0.05 momentum: 0.9 weight_decay: 0.01 iter_size: 2
lr_policy: "step" stepsize: 4 gamma: 0.5 max_iter: 6 test_iter: 1 test_interval: 3
"""


def _caffe(kind, train, test, solver):
    prepared = "mean_value: 100 scale: 0.01 crop_size: 8"
    feeds = [
        f'layer {{ name: "images" type: "{kind}" top: "data" top: "label"\n'
        f"        include {{ phase: {phase} }} transform_param {{ {prepared} {more} }}\n"
        f"        {source} }}\n"
        for phase, source, more in (("TRAIN", train, "mirror: true"), ("TEST", test, ""))
    ]
    write("net.prototxt", "".join([*feeds, CAFFE_BODY, CAFFE_ENDS]))
    write("solver.prototxt", SOLVER + solver)
    lines("names.txt", COLOURS)


def _datum(pixels, kind):
    """Encode Caffe's record of a picture with between 128 and 16,383 bytes."""
    data = pixels.transpose(2, 0, 1)[::-1].tobytes()
    shape = bytes([8, 3, 16, pixels.shape[0], 24, pixels.shape[1]])
    return shape + bytes([34, len(data) & 127 | 128, len(data) >> 7]) + data + bytes([40, kind])


def caffe_lmdb():
    """Write a Caffe solver and net that read two databases."""
    photos(each=1)
    for name, numbers in (("train_lmdb", range(3, 15)), ("test_lmdb", range(3))):
        with lmdb.open(name, map_size=2**20) as database, database.begin(write=True) as writer:
            for number in numbers:
                writer.put(b"%08d" % number, _datum(picture(number % 3, number), number % 3))
    source = 'data_param {{ source: "{}_lmdb" backend: LMDB batch_size: 3 }}'.format
    _caffe("Data", source("train"), source("test"), "")


def caffe_list():
    """Write a Caffe solver and net that read two lists of images."""
    listed = [f"{path} {kind}" for path, kind in photos()]
    lines("train.txt", listed[3:])
    lines("test.txt", listed[:3])
    source = 'image_data_param {{ source: "{}.txt" batch_size: 3 new_height: 9 new_width: 9 {} }}'
    train, test = source.format("train", "shuffle: true"), source.format("test", "")
    _caffe("ImageData", train, test, 'type: "Adam" clip_gradients: 2\n')


def filled(model):
    """Give a model's parameters values that do not depend on PyTorch's generator."""
    draw = np.random.RandomState(3)
    for _, parameter in sorted(model.named_parameters()):
        parameter.data = torch.tensor(draw.uniform(-0.6, 0.6, parameter.shape), dtype=torch.float32)
    return model


def text_model():
    """Write a two-layer BERT with its tokenizer, and a table of short texts."""
    import transformers

    tokens = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS
    sizes = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 10}
    config = transformers.BertConfig(
        vocab_size=len(tokens), num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    filled(transformers.BertModel(config)).save_pretrained("bert")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=10).save_pretrained("bert")
    openings = "", "very ", "the film was "
    rows = [
        f"{opening}{word},{'yes' if number < 3 else 'no'}"
        for opening in openings
        for number, word in enumerate(WORDS[:6])
    ]
    lines("texts.csv", ["text,label", *rows])
    write("new.txt", "the film was very good")
