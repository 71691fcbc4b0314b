"""Operators that report on a blob, to standard error or to a file in the root folder."""

import sys
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._operators.registry import Kernel, operator
from frostline.caffe2._ops import Op
from frostline.caffe2._store import BlobStore
from frostline.codecs.files import writing

_SUFFIXES = {"Print": ".log", "Summarize": ".summary"}
_CPP_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "c10::Half",
    "int32": "int",
    "int64": "long",
    "uint8": "unsigned char",
    "object": "std::string",
}


def start_logs(ops: Iterable[Op], store: BlobStore) -> None:
    """Empty the files that these operators write, as creating an operator does in Caffe2."""
    for op in ops:
        if op.type in _SUFFIXES and op.args.get("to_file"):
            with writing(path := _log_file(op, store)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")


@operator("Print", outputs=0, grad_inputs=0, needs_output=False)
def _print(args: Arguments) -> Kernel:
    limit, every = args.integer("limit", 0, least=0) or 1000, args.integer("every_n", 1, least=1)
    to_file, runs = args.flag("to_file"), count()

    def report(store: BlobStore, value: Any) -> None:
        if next(runs) % every:
            return
        line = _describe(args.op.inputs[0], value, limit)
        if to_file:
            _write_line(args.op, store, line)
        else:
            print(line, file=sys.stderr)

    return Kernel(action=report)


@operator("Summarize", grad_inputs=0, needs_output=False)
def _summarize(args: Arguments) -> Kernel:
    def report(store: BlobStore, value: Tensor) -> None:
        _write_line(args.op, store, " ".join(map(_text, _summary(value).tolist())))

    results = (_summary,) if args.op.outputs else ()
    return Kernel(results, action=report if args.flag("to_file") else lambda store, value: None)


def _summary(x: Tensor) -> Tensor:
    """Return the minimum, the maximum, the mean and the sample standard deviation."""
    if not isinstance(x, Tensor) or not x.numel():
        raise ValueError("it needs at least one number")
    x = x.detach().float()
    deviation = x.std() if x.numel() > 1 else x.new_zeros(())
    return torch.stack([x.min(), x.max(), x.mean(), deviation])


def _describe(name: str, value: Any, limit: int) -> str:
    if not isinstance(value, Tensor | np.ndarray):
        return f"Blob of type: {type(value).__name__}"
    first = value.reshape(-1)[:limit]
    dtype = str(first.dtype).removeprefix("torch.")
    dims = "".join(f"{side}," for side in value.shape)
    values = ",".join(map(_text, first.tolist()))
    return f"Tensor {name} of type {_CPP_TYPES.get(dtype, dtype)}. Dims: ({dims}): {values}"


def _text(value: Any) -> str:
    """Write a value as a C++ stream does."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return format(value, "g" if isinstance(value, float) else "d" if isinstance(value, int) else "")


def _log_file(op: Op, store: BlobStore) -> Path:
    return Path(f"{store.root}/{op.inputs[0]}{_SUFFIXES[op.type]}")


def _write_line(op: Op, store: BlobStore, line: str) -> None:
    with writing(path := _log_file(op, store)), path.open("a", encoding="utf-8") as file:
        print(line, file=file)
