"""Operators that read batches from a database."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._databases import Reader, database_kind
from frostline.caffe2._errors import DatabaseError
from frostline.caffe2._operators.registry import Kernel, operator
from frostline.caffe2._ops import Op
from frostline.codecs.caffe2_messages import read_tensors
from frostline.codecs.datum import read_datum
from frostline.codecs.records import Record
from frostline.data.transforms import crops
from frostline.errors import FormatError, warn

_UNSUPPORTED = ("label_type", "random_scale", "bounding_xmin", "bounding_ymin", "output_sizes")


def as_blob(array: NDArray[Any]) -> Any:
    """Return the array as a tensor, unless it holds strings."""
    return array if array.dtype.kind in "OSU" else torch.from_numpy(array)


def kind_argument(args: Arguments, default: str | None = None) -> str:
    try:
        return database_kind(args.text("db_type", default))
    except DatabaseError as cause:
        args.refuse(str(cause))


def opening_once(ops: Sequence[Op]) -> list[Op]:
    """Mark each `CreateDB` whose reader is used among these operators, so that running them again
    gives the next batch. Any other starts its database afresh whenever it runs."""
    read = {blob for op in ops for blob in op.inputs}
    return [
        replace(op, args={**op.args, "run_once": 1})
        if op.type == "CreateDB" and read.intersection(op.outputs)
        else op
        for op in ops
    ]


@operator("CreateDB", inputs=(0, 0), grad_inputs=0)
def _create_db(args: Arguments) -> Kernel:
    kind = kind_argument(args, "leveldb")
    where = args.text("db"), args.integer("num_shards", 1), args.integer("shard_id", 0)

    def open_reader() -> list[Reader]:
        return [Reader(kind, *where)]

    return Kernel(side_effect=cache(open_reader) if args.flag("run_once") else open_reader)


@operator("TensorProtosDBInput", grad_inputs=0)
def _tensor_input(args: Arguments) -> Kernel:
    size, count = args.integer("batch_size", 0, least=0), len(args.op.outputs)

    def read(reader: Any) -> list[Any]:
        rows = [_tensors(record, count) for record in _next(reader, size or 1)]
        columns = [np.stack(column) for column in zip(*rows, strict=True)]
        return [as_blob(column if size else column[0, ...]) for column in columns]

    return Kernel(side_effect=read)


@operator("ImageInput", outputs=2, grad_inputs=0)
def _image_input(args: Arguments) -> Kernel:
    for name in _UNSUPPORTED:
        if np.any(args.op.args.get(name)):
            args.refuse(f"{name} is not supported. Leave it out.")
    return Kernel(side_effect=_ImageBatches(args))


class _ImageBatches:
    def __init__(self, args: Arguments) -> None:
        self._size, self._is_test = args.integer("batch_size", least=1), args.flag("is_test")
        self._channels = 3 if args.flag("color", True) else 1
        self._cropping, self._datum = _cropping(args), args.flag("use_caffe_datum")
        self._mean = self._per_channel(args, "mean", 0.0)
        self._std = self._per_channel(args, "std", 1.0)
        coloured = self._channels == 3 and not self._is_test
        self._jitters = coloured and args.flag("color_jitter")
        self._relights = coloured and args.flag("color_lighting")
        keys = "img_saturation", "img_brightness", "img_contrast"
        saturation, brightness, contrast = (args.number(key, 0.4) for key in keys)
        self._ranges = saturation, brightness, contrast
        self._lighting = args.number("color_lighting_std", 0.1)
        self._planar = args.flag("use_gpu_transform") or args.text("order", "NHWC") == "NCHW"
        self._half = args.text("output_type", "float").lower() == "float16"

    def __call__(self, reader: Any) -> list[Tensor]:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        images, labels = zip(*map(self._sample, _next(reader, self._size)), strict=True)
        batch = np.stack([self._prepared(image, rng) for image in images]).astype(np.float32)
        data = torch.from_numpy((batch - self._mean) / self._std)
        data = data.movedim(-1, 1) if self._planar else data
        dtype = torch.float16 if self._half else torch.float32
        dense = torch.empty(data.shape, dtype=dtype).copy_(data)
        return [dense, torch.from_numpy(np.stack(labels))]

    def _per_channel(self, args: Arguments, name: str, default: float) -> NDArray[np.float32]:
        key = f"{name}_per_channel"
        values = args.array(key) if key in args else [args.number(name, default)]
        if len(values) not in (1, self._channels):
            args.refuse(f"{key} has {len(values)} values. Give {self._channels}.")
        return np.array(values, np.float32)

    def _sample(self, record: Record) -> tuple[crops.Image, NDArray[Any]]:
        image, label = _datum(record) if self._datum else _labelled(record)
        if not isinstance(image, bytes):
            if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
                raise FormatError(
                    f"{record.origin}: an image of shape {list(image.shape)}. Store rows, "
                    "columns and 1 or 3 channels, or an encoded file."
                )
            return crops.with_channels(image, self._channels), label
        decoded = crops.decode(image, self._channels)
        if decoded is None:
            warn(f"{record.origin}: not an image file, so it is taken as black. Replace it.")
            decoded = np.zeros((1, 1, self._channels), np.uint8)
        return decoded, label

    def _prepared(self, image: crops.Image, rng: np.random.Generator) -> crops.Image:
        if self._is_test:
            return self._cropping.centre(image)
        image = self._cropping.random(image, rng)
        image = crops.jitter(image, self._ranges, rng) if self._jitters else image
        return crops.relight(image, self._lighting, rng) if self._relights else image


def _cropping(args: Arguments) -> crops.Cropping:
    if ("scale" in args) == ("minsize" in args):
        args.refuse("give exactly one of scale and minsize.")
    crop = args.integer("crop", least=1)
    side = args.integer("scale" if "scale" in args else "minsize", least=crop)
    warp, mirror, any_area = map(args.flag, ("warp", "mirror", "scale_jitter_type"))
    return crops.Cropping(crop, side, warp, "minsize" in args, mirror, any_area)


def _next(reader: Any, count: int) -> list[Record]:
    if not isinstance(reader, Reader):
        raise TypeError("its input must be a reader from CreateDB")
    return reader.read(count)


def _tensors(record: Record, count: int) -> list[NDArray[Any]]:
    tensors = read_tensors(*record)
    if len(tensors) != count:
        raise FormatError(
            f"{record.origin}: holds {len(tensors)} tensors, where {count} are needed. Name one "
            "output for each, or for Caffe's records use image_input with use_caffe_datum=True."
        )
    return tensors


def _labelled(record: Record) -> tuple[bytes | crops.Image, NDArray[Any]]:
    image, label = _tensors(record, 2)
    return image.item() if image.dtype == object else np.atleast_3d(image), label.reshape(())


def _datum(record: Record) -> tuple[bytes | crops.Image, NDArray[Any]]:
    image, label = read_datum(*record)
    pixels = image if isinstance(image, bytes) else image.transpose(1, 2, 0)
    return pixels, np.array(label, np.int32)
