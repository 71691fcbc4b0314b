"""Operators that save blobs to a database and load them, in Caffe2's format."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._databases import Entry, Reader, read_all, write_new
from frostline.caffe2._errors import DatabaseError
from frostline.caffe2._operators.readers import as_blob, kind_argument
from frostline.caffe2._operators.registry import MANY, Kernel, operator
from frostline.caffe2._operators.stateful import Mutex
from frostline.caffe2._scoping import device_of
from frostline.caffe2._store import BlobStore
from frostline.codecs.caffe2_messages import MESSAGES, join_chunks, split_into_chunks
from frostline.codecs.schema import parse
from frostline.errors import nearest, some

_BlobProto = MESSAGES["BlobProto"]
_STRING, _MUTEX = "std::string", "std::unique_ptr<std::mutex>"
_CHUNK_SIZE = 1_000_000
_saving = partial(operator, inputs=(1, MANY), outputs=0, grad_inputs=0, needs_output=False)


@_saving("Save")
def _save(args: Arguments) -> Kernel:
    return Kernel(action=partial(_saver(args), args.text("db")))


@_saving("Checkpoint")
def _checkpoint(args: Arguments) -> Kernel:
    save, pattern, every = _saver(args), args.text("db"), args.integer("every", 1, least=1)
    try:
        _numbered(pattern, 0)
    except (TypeError, ValueError):
        args.refuse(f'db is "{pattern}". Give it one place for the iteration, such as %05d.')

    def save_if_due(store: BlobStore, iteration: Any, *others: Any) -> None:
        if getattr(iteration, "dtype", None) != torch.int64 or iteration.numel() != 1:
            raise TypeError("its first input must be the iteration, as brew.iter gives it")
        if int(iteration) % every == 0:
            save(_numbered(pattern, int(iteration)), store, iteration, *others)

    return Kernel(action=save_if_due)


@operator("Load", inputs=(0, MANY), outputs=0, grad_inputs=0, needs_output=False)
def _load(args: Arguments) -> Kernel:
    outputs, loads_all = args.op.outputs, args.flag("load_all")
    sources = _names(args, "source_blob_names", outputs)
    if not (outputs or loads_all):
        args.refuse("name the blobs to load as its outputs, or give load_all=1.")
    kind = "" if args.op.inputs else kind_argument(args)
    names = [] if args.op.inputs else args.texts("dbs") if "dbs" in args else [args.text("db")]
    added, stripped = args.text("add_prefix", ""), args.text("strip_prefix", "")
    may_lack = args.flag("allow_incomplete")

    def load(store: BlobStore, *readers: Any) -> None:
        if not all(isinstance(reader, Reader) for reader in readers):
            raise TypeError("its inputs must be readers from CreateDB")
        databases = [(reader.kind, reader.path) for reader in readers]
        databases += [(kind, _path(args, store, name)) for name in names]
        found = _stored_blobs(databases, lambda name: added + _without(stripped, name))
        if (missing := [name for name in sources if name not in found]) and not may_lack:
            raise DatabaseError(
                f"{some(str(path) for _, path in databases)} lacks {some(missing)}. Correct the "
                "names, or give allow_incomplete=True. Nearest names: "
                f"{nearest(missing[0], found)}."
            )
        targets = {name: name for name in found} if loads_all else {}
        targets |= {out: name for out, name in zip(outputs, sources, strict=True) if name in found}
        values = {target: _value(*found[name]) for target, name in targets.items()}
        for target, value in values.items():
            is_tensor = isinstance(value, Tensor)
            store.put(target, value.to(device_of(args.op.device)) if is_tensor else value)

    return Kernel(action=load)


def _saver(args: Arguments) -> Callable[..., None]:
    """Return a function of a database's name, the store and the inputs, which saves those."""
    kind, prefix = kind_argument(args), args.text("strip_prefix", "")
    names = _names(args, "blob_name_overrides", [_without(prefix, b) for b in args.op.inputs])
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        args.refuse(f"it would save {some(twice)} more than once. Give each name once.")
    size = args.integer("chunk_size", -1, least=-1)
    size = _CHUNK_SIZE if size == -1 else size

    def save(db: str, store: BlobStore, *values: Any) -> None:
        blobs = zip(names, values, strict=True)
        entries = [entry for name, value in blobs for entry in _entries(name, value, size)]
        write_new(kind, _path(args, store, db), entries)

    return save


def _entries(name: str, value: Any, chunk_size: int) -> list[Entry]:
    value = value.cpu().numpy() if isinstance(value, Tensor) else value
    if isinstance(value, np.ndarray):
        chunks = enumerate(split_into_chunks(value, name, chunk_size))
        blobs = {f"{name}#%{n}": _BlobProto(name=name, type="Tensor", tensor=c) for n, c in chunks}
    elif isinstance(value, bytes):
        blobs = {name: _BlobProto(name=name, type=_STRING, content=value)}
    elif isinstance(value, Mutex):
        blobs = {name: _BlobProto(name=name, type=_MUTEX, content=b"")}
    else:
        raise TypeError(f"{name} is a reader, which cannot be saved, so leave it out")
    return [(key.encode(), blob.SerializeToString()) for key, blob in blobs.items()]


def _stored_blobs(
    databases: Sequence[tuple[str, Path]], rename: Callable[[str], str]
) -> dict[str, tuple[list[Any], str]]:
    """Return each blob's messages, of which a large tensor has several, and where they are."""
    found: dict[str, tuple[list[Any], str]] = {}
    for kind, path in databases:
        blobs = defaultdict(list)
        for record in read_all(kind, path):
            blob = parse(_BlobProto, *record)
            if not (blob.type and isinstance(blob.name, str)):
                raise DatabaseError(
                    f"{record.origin}: not a saved blob. Load reads what Save wrote; read samples "
                    "with TensorProtosDBInput."
                )
            blobs[rename(blob.name)].append(blob)
        if twice := sorted(found.keys() & blobs.keys()):
            raise DatabaseError(f"{path}: an earlier database has {some(twice)} too. Load one.")
        found |= {name: (parts, f"{path}, blob {name}") for name, parts in blobs.items()}
    return found


def _value(parts: Sequence[Any], origin: str) -> Any:
    kind = parts[0].type
    if kind == "Tensor":
        return as_blob(join_chunks([part.tensor for part in parts], origin))
    if kind not in (_STRING, _MUTEX):
        raise DatabaseError(f"{origin}: a {kind} cannot be loaded. Name only the other blobs.")
    return parts[0].content if kind == _STRING else Mutex()


def _names(args: Arguments, key: str, usual: Sequence[str]) -> list[str]:
    names = args.texts(key) if key in args else list(usual)
    if len(names) != len(usual):
        args.refuse(f"{key} has {len(names)} names. Give {len(usual)}, one for each blob.")
    return names


def _without(prefix: str, name: str) -> str:
    """Remove all that comes up to the end of `prefix`, wherever in the name that is."""
    return name.split(prefix, 1)[-1] if prefix else name


def _numbered(pattern: str, iteration: int) -> str:
    return re.sub(r"(%\d*)ll", r"\1", pattern) % iteration if "%" in pattern else pattern


def _path(args: Arguments, store: BlobStore, name: str) -> Path:
    return Path(name) if args.flag("absolute_path") else Path(store.root, name)
