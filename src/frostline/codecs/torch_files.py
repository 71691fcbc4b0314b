"""Find the tensors in a file of `torch.save`, without reading them and without running its code.

A pickle can call whatever it names, so no name in it is ever imported. The few that rebuild a
tensor give the place of its bytes, and every other gives an inert stub. So a checkpoint opens even
if its settings are of classes that are not installed, or not to be trusted. `torch.load` with
`weights_only` refuses many of those (a `defaultdict`, pickle protocol 4), whatever is allowed.
"""

import mmap
import pickle
import struct
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from frostline.codecs.file_type import reject_placeholder
from frostline.errors import FormatError, some, warn
from frostline.tensors.slices import ELEMENTS, with_place

ZIP, LEGACY = b"PK\x03\x04", b"\x80\x02\x8a"  # The two forms of file begin with these.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_STORAGES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16},
    **{"BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16},
    **{"Char": torch.int8, "Byte": torch.uint8, "Untyped": torch.uint8, "Bool": torch.bool},
    **{"ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}
_REMEDY = "Save it with torch.save(model.state_dict(), path), or as safetensors."


class _Stub(dict[Any, Any]):
    """Stands in for any object of a pickle. It accepts every operation, and keeps only items."""

    origin = ""
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Stub":
        return self

    __setstate__ = append = extend = add = __call__


@dataclass
class _Storage:
    path: Path
    dtype: torch.dtype
    nbytes: int
    start: int = 0


@dataclass
class _TensorLocation:
    """Holds where a tensor's bytes are in a file. Calling it reads the tensor."""

    storage: _Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def extent(self) -> range:
        """Return the range of the tensor's bytes in its storage."""
        last = sum((side - 1) * step for side, step in zip(self.shape, self.stride, strict=True))
        end = self.offset + (0 if 0 in self.shape else last + 1)
        return range(self.offset * self.dtype.itemsize, end * self.dtype.itemsize)

    def __call__(self) -> Tensor:
        if not (extent := self.extent()):
            return torch.empty(self.shape, dtype=self.dtype)
        values = torch.empty(len(extent), dtype=torch.uint8)
        with self.storage.path.open("rb") as file:
            file.seek(self.storage.start + extent.start)
            if file.readinto(values.numpy().data) != len(extent):
                raise _damaged(self.storage.path, "it ends inside a tensor")
        return values.view(self.dtype).as_strided(self.shape, self.stride)

    def mapped(self) -> Tensor:
        """Return the tensor without reading it, if it is large and its bytes are aligned."""
        path, extent = self.storage.path, self.extent()
        start, size = self.storage.start + extent.start, self.dtype.itemsize
        if len(extent) <= ELEMENTS * size or start % size:
            return self()
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        values = torch.frombuffer(pages, dtype=self.dtype, count=len(extent) // size, offset=start)
        return with_place(values, path, start).as_strided(self.shape, self.stride)


def _tensor_v2(storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> Any:
    return _tensor_v3(storage, offset, shape, stride, None, None, None, *rest[2:])


def _tensor_v3(storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> Any:
    _, _, dtype, *flags = rest
    if not isinstance(storage, _Storage) or any(flags):
        return _stub("torch._utils._rebuild_tensor")()
    place = _TensorLocation(storage, dtype or storage.dtype, offset, tuple(shape), tuple(stride))
    is_inside = not place.extent() or place.extent().stop <= storage.nbytes
    if min((offset, *shape, *stride)) < 0 or not is_inside:
        raise ValueError("a tensor lies outside its storage")
    return place


def _stub(origin: str) -> type[_Stub]:
    return type("Stub", (_Stub,), {"origin": origin})


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, args, state: build(*args),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self.storages = path, dict[str, _Storage]()

    def find_class(self, module: str, name: str) -> Any:
        if (origin := f"{module}.{name}") == "collections.OrderedDict":
            return OrderedDict
        if origin in _BUILDERS:
            return lambda *args: _BUILDERS[origin](*args)  # A pickle may alter what it is given.
        if module in ("torch", "torch.storage", "torch.cuda"):
            dtype = _STORAGES.get(name.removesuffix("Storage"), vars(torch).get(name))
            if isinstance(dtype, torch.dtype):
                return dtype
        return _stub(origin)

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage" or not isinstance(saved[1], torch.dtype) or any(saved[5:]):
            return _stub("torch.Storage")()
        _, dtype, key, _, count, *_ = saved
        return self.storages.setdefault(key, _Storage(self._path, dtype, count * dtype.itemsize))


class _NotLazyError(Exception):
    """The file is sparse, quantised or compressed, so `torch.load` must read all of it."""


def find_tensors(path: Path, read_only: bool = False) -> dict[str, Callable[[], Tensor]]:
    """Return the model's tensors by name, each as a function that reads it."""
    with path.open("rb") as file:
        head = file.read(1024)
        if not head.startswith(ZIP):
            reject_placeholder(path, head, "file of weights")
        try:
            content = (_read_zip if head.startswith(ZIP) else _read_legacy)(file, path)
            found = _model_tensors(content, path)
            return {n: getattr(r, "mapped", r) for n, r in found.items()} if read_only else found
        except _NotLazyError:
            return _model_tensors(_read_eagerly(path), path)
        except FormatError:
            raise
        except Exception as cause:  # A damaged pickle can raise anything.
            raise _damaged(path, str(cause) or "it ends early") from cause


def _read_zip(file: IO[bytes], path: Path) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in members or "constants.pkl" in members:
            raise FormatError(f"{path}: this archive is not a state dict. {_REMEDY}")
        is_swapped = "byteorder" in members and archive.read(members["byteorder"]) != b"little"
        if is_swapped or any(e.compress_type for n, e in members.items() if n.startswith("data")):
            raise _NotLazyError

    def start_of(name: str) -> int:
        file.seek(members[name].header_offset + 26)  # Two lengths here lead to the content.
        return sum(struct.unpack("<HH", file.read(4))) + file.tell()

    file.seek(start_of("data.pkl"))
    content = (reader := _Unpickler(file, path)).load()
    for key, storage in reader.storages.items():
        if f"data/{key}" not in members or members[f"data/{key}"].file_size < storage.nbytes:
            raise ValueError("a tensor's values are missing")
        storage.start = start_of(f"data/{key}")
    return content


def _read_legacy(file: IO[bytes], path: Path) -> Any:
    """Read the old form of file: five pickles, and then each storage after its length."""
    file.seek(0)
    if _Unpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    readers = [_Unpickler(file, path) for _ in range(4)]
    _, _, content, keys = (reader.load() for reader in readers)
    storages, end = readers[2].storages, file.tell()
    if storages.keys() != set(keys):
        raise _NotLazyError
    for storage in (storages[key] for key in keys):
        storage.start, end = end + 8, end + 8 + storage.nbytes
    if end > path.stat().st_size:
        raise ValueError("it ends inside a tensor")
    return content


def _read_eagerly(path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of deprecated types.
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as cause:
        raise _needs_code(path) from cause


def _model_tensors(content: Any, path: Path) -> dict[str, Callable[[], Tensor]]:
    if isinstance(content, Mapping):
        inner = (content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping))
        content = next(inner, content)
    found, unread = dict[str, Callable[[], Tensor]](), list[str]()
    waiting, seen = [("", content)], set[int]()
    for name, value in waiting:
        if name and isinstance(value, _TensorLocation | Tensor):
            found[name] = value if isinstance(value, _TensorLocation) else value.detach
        elif isinstance(value, _Stub) and not value:
            if value.origin.startswith("torch._utils._rebuild"):
                raise _NotLazyError
            unread.append(name)
        elif isinstance(value, Mapping) and id(value) not in seen:
            seen.add(id(value))
            waiting += [(f"{name}.{key}" if name else str(key), v) for key, v in value.items()]
        elif name and isinstance(value, tuple):  # A quantised layer has (weight, bias).
            waiting += [(f"{name}.{n}", v) for n, v in enumerate(value) if not isinstance(v, tuple)]
    if not found and unread:
        raise _needs_code(path)
    if not found:
        raise FormatError(f"{path}: holds no named tensors. Save model.state_dict() instead.")
    if unread:
        warn(f"{path}: left out {some(unread)}, which only code from the file could read.")
    return found


def _needs_code(path: Path) -> FormatError:
    return FormatError(
        f"{path}: not a state dict that can be read without running code from the file. {_REMEDY}"
    )


def _damaged(path: Path, cause: str) -> FormatError:
    return FormatError(
        f"{path}: not a whole PyTorch or safetensors file ({cause[:100]}). Copy or download it "
        "again."
    )
