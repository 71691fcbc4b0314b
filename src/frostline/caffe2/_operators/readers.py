"""Operators that read batches from a database."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.registry import Kernel, operator
from frostline.codecs.caffe2_messages import read_tensors
from frostline.codecs.datum import read_datum
from frostline.codecs.records import Record, Records
from frostline.data import crops
from frostline.errors import FormatError, warn

_UNSUPPORTED = ("label_type", "random_scale", "bounding_xmin", "bounding_ymin", "output_sizes")


def as_blob(array: NDArray[Any]) -> Any:
    """A tensor, but for strings."""
    return array if array.dtype.kind in "OSU" else torch.from_numpy(array)


@operator("CreateDB", least=0, most=0, through=0)
def _create_db(args: Arguments) -> Kernel:
    if (kind := args.text("db_type", "leveldb")).lower() != "lmdb":
        args.refuse(f'db_type "{kind}" is not supported. Convert the database, and give "lmdb".')
    where = args.text("db"), args.whole("num_shards", 1), args.whole("shard_id", 0)
    return Kernel(effect=lambda: [Records(*where)])


@operator("TensorProtosDBInput", through=0)
def _tensor_input(args: Arguments) -> Kernel:
    size, count = args.whole("batch_size", 0, least=0), len(args.op.outputs)

    def read(reader: Any) -> list[Any]:
        rows = [_tensors(record, count) for record in _next(reader, size or 1)]
        columns = [np.stack(column) for column in zip(*rows, strict=True)]
        return [as_blob(column if size else column[0, ...]) for column in columns]

    return Kernel(effect=read)


@operator("ImageInput", outputs=2, through=0)
def _image_input(args: Arguments) -> Kernel:
    for name in _UNSUPPORTED:
        if np.any(args.op.args.get(name)):
            args.refuse(f"{name} is not supported. Leave it out.")
    return Kernel(effect=_Images(args))


class _Images:
    def __init__(self, args: Arguments) -> None:
        self._size, self._is_test = args.whole("batch_size", least=1), args.flag("is_test")
        self._channels = 3 if args.flag("color", True) else 1
        self._cropping, self._datum = _cropping(args), args.flag("use_caffe_datum")
        self._mean, self._std = self._levels(args, "mean", 0.0), self._levels(args, "std", 1.0)
        coloured = self._channels == 3 and not self._is_test
        self._jitters = coloured and args.flag("color_jitter")
        self._relights = coloured and args.flag("color_lighting")
        saturation, brightness = args.real("img_saturation", 0.4), args.real("img_brightness", 0.4)
        self._ranges = saturation, brightness, args.real("img_contrast", 0.4)
        self._lighting = args.real("color_lighting_std", 0.1)
        self._planar = args.flag("use_gpu_transform") or args.text("order", "NHWC") == "NCHW"
        self._half = args.text("output_type", "float").lower() == "float16"

    def __call__(self, reader: Any) -> list[Tensor]:
        draw = np.random.default_rng(int(torch.randint(2**62, ())))
        images, labels = zip(*map(self._sample, _next(reader, self._size)), strict=True)
        batch = np.stack([self._prepared(image, draw) for image in images]).astype(np.float32)
        data = torch.from_numpy((batch - self._mean) / self._std)
        data = data.movedim(-1, 1) if self._planar else data
        dtype = torch.float16 if self._half else torch.float32
        dense = torch.empty(data.shape, dtype=dtype).copy_(data)
        return [dense, torch.from_numpy(np.stack(labels))]

    def _levels(self, args: Arguments, name: str, default: float) -> NDArray[np.float32]:
        key = f"{name}_per_channel"
        values = args.array(key) if key in args else [args.real(name, default)]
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

    def _prepared(self, image: crops.Image, draw: np.random.Generator) -> crops.Image:
        if self._is_test:
            return self._cropping.centre(image)
        image = self._cropping.random(image, draw)
        image = crops.jitter(image, self._ranges, draw) if self._jitters else image
        return crops.relight(image, self._lighting, draw) if self._relights else image


def _cropping(args: Arguments) -> crops.Cropping:
    if ("scale" in args) == ("minsize" in args):
        args.refuse("give exactly one of scale and minsize.")
    crop = args.whole("crop", least=1)
    side = args.whole("scale" if "scale" in args else "minsize", least=crop)
    warp, mirror, any_area = map(args.flag, ("warp", "mirror", "scale_jitter_type"))
    return crops.Cropping(crop, side, warp, "minsize" in args, mirror, any_area)


def _next(reader: Any, count: int) -> list[Record]:
    if not isinstance(reader, Records):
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
