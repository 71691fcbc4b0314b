"""Read and write named tensors in safetensors files, PyTorch's files, and shards of either.

No code in a file is ever run.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from frostline.codecs import sharded_folders
from frostline.codecs.file_type import reject_placeholder
from frostline.codecs.files import replacing, require_file
from frostline.codecs.torch_files import LEGACY, ZIP, find_tensors
from frostline.codecs.weight_folders import is_index, read_index, weights_file
from frostline.errors import FormatError, some
from frostline.tensors.deferred import DeferredTensor, deferred
from frostline.tensors.parts import flatten
from frostline.tensors.raw_bytes import buffer_of
from frostline.tensors.shards import is_shard, whole
from frostline.tensors.slices import ELEMENTS, with_place

PRIVATE = "frostline/"
"""This prefix marks the keys of a checkpoint that are not the model's."""

ELSEWHERE = "elsewhere"
"""This key of a checkpoint's header maps other files, by relative path, to its tensors in them."""

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".json")
_MOST_BYTES_MAPPED = 2**24

Readers = dict[str, Callable[[], Tensor]]


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], about: Any = None) -> None:
    """Write tensors, with `about` as JSON in the header. Tied ones are stored under each name."""
    # The header gets one key only, as safetensors writes several in no fixed order.
    metadata = {"frostline": json.dumps(about)} if about else {"format": "pt"}
    if any(is_shard(tensor) or isinstance(tensor, DeferredTensor) for tensor in tensors.values()):
        return _write_in_turn(path, tensors, metadata)
    flat, seen = {}, set()
    for name, tensor in tensors.items():
        flat[name] = tensor.detach().cpu().to_dense().contiguous()
        if (memory := flat[name].untyped_storage().data_ptr()) in seen:
            flat[name] = flat[name].clone()
        seen.add(memory)
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would let only its owner read it.
        try:
            save_file(flat, draft, metadata)
        except SafetensorError as cause:
            raise OSError(str(cause)) from cause
        with suppress(OSError):
            draft.chmod(mode)


def _write_in_turn(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write with one whole tensor in memory at a time, which the library cannot do."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.numel() * tensor.element_size()
        kind = json.loads(save({"": torch.empty(0, dtype=tensor.dtype)})[8:])[""]["dtype"]
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(buffer_of(whole(tensors[name])))


def commit_shards(path: Path, place: Path, shapes: Mapping[str, list[int]], about: Any) -> None:
    """Make the files that the ranks have written in `place` the checkpoint at `path`."""
    sharded_folders.commit(path, place, shapes, about, _SafetensorsReader(low_memory=True).open)


def write_state(path: Path, state: Mapping[str, Any]) -> list[str]:
    """Write a `state_dict`, with quantised weights as their parts. Return the keys that hold no
    tensor, which the file lacks."""
    write_safetensors(path, flatten(state))
    return [key for key, value in state.items() if not flatten({key: value})]


class StoredTensors(Mapping[str, Tensor]):
    """Reads each tensor when it is asked for, and does not keep it."""

    def __init__(self, readers: Readers) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def under(self, prefix: str) -> Readers:
        """Return the readers of the names with this prefix, without it."""
        named = self._readers.items()
        return {name.removeprefix(prefix): read for name, read in named if name.startswith(prefix)}


class _SafetensorsReader:
    """Reads safetensors files. The library maps a file, and all that was read stays in memory until
    it is closed. So only one is open at a time and, with `low_memory`, only for a few MB.
    Tensors that are `read_only` know their places, so that their `slices` take no such memory."""

    def __init__(self, low_memory: bool, read_only: bool = False) -> None:
        self._low_memory, self.read_only, self._bytes = low_memory, read_only, 0
        self._open: tuple[Path, Any] | None = None
        self._starts = cache(_starts_in)

    def find(self, path: Path) -> tuple[Readers, Any]:
        """Return a file's readers and header, with those of a checkpoint's frozen tensors."""
        found, about = self.find_inside(path)
        elsewhere = about.get(ELSEWHERE) if isinstance(about, dict) else None
        for place, names in elsewhere.items() if isinstance(elsewhere, dict) else ():
            other = Path(os.path.normpath(path.resolve().parent / place))
            if not os.path.isfile(other):  # noqa: PTH113
                raise FormatError(
                    f"{path}: its frozen tensors are in {other}, which is missing. Use the "
                    "checkpoint inside its run's folder, or move the whole folder."
                )
            wanted = set(map(str, names)) if isinstance(names, list) else ()
            found |= {n: read for n, read in self.find_inside(other)[0].items() if n in wanted}
        return found, about

    def find_inside(self, path: Path) -> tuple[Readers, Any]:
        if path.name == sharded_folders.HEADER:
            return sharded_folders.find_sharded(path, self.open, self._read)
        file = self.open(require_file(path))
        try:
            about = json.loads((file.metadata() or {}).get("frostline", "null"))
        except json.JSONDecodeError as cause:
            raise _damaged(path, cause) from cause
        return {name: partial(self._read, path, name) for name in file.keys()}, about  # noqa: SIM118

    def _read(self, path: Path, name: str) -> Tensor:
        try:
            tensor = self.open(path).get_tensor(name)
        except SafetensorError as cause:
            raise _damaged(path, cause) from cause
        self._bytes += tensor.nbytes
        if self._low_memory and self._bytes > _MOST_BYTES_MAPPED:
            self._open = None
        if self.read_only and tensor.numel() > ELEMENTS and sys.byteorder == "little":
            return with_place(tensor, path, self._starts(path)[name])
        return tensor

    def open(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            try:
                self._open, self._bytes = (path, safe_open(path, "pt")), 0
            except SafetensorError as cause:
                reject_placeholder(path, _head(path), "safetensors file")
                raise _damaged(path, cause) from cause
        return self._open[1]


def _starts_in(path: Path) -> dict[str, int]:
    """Return where each tensor's bytes begin, in a file that the library has accepted."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def _damaged(path: Path, cause: Exception) -> FormatError:
    return FormatError(
        f"{path}: not a whole safetensors file ({cause}). Copy or download it again."
    )


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors, and the `about` that `write_safetensors` was given, if any."""
    found, about = _SafetensorsReader(low_memory=False).find(path)
    return dict(StoredTensors(found)), about


def open_checkpoint(path: Path, low_memory: bool) -> tuple[StoredTensors, Any]:
    """Open what `read_safetensors` reads, or the folder that a sharded engine has saved."""
    is_folder = sharded_folders.is_sharded_folder(path)
    reader = _SafetensorsReader(low_memory)
    found, about = reader.find(path / sharded_folders.HEADER if is_folder else path)
    return StoredTensors(found), about


def read_header(path: Path) -> dict[str, Any]:
    """Return the `about` of a safetensors file of ours. That of any other file is empty."""
    if not _is_safetensors(path):
        return {}
    about = _SafetensorsReader(low_memory=True).find_inside(path)[1]
    return about if isinstance(about, dict) else {}


def require_finite(path: Path, tensors: Mapping[str, Tensor], kind: str = "file") -> None:
    """Check that the tensors from `path` are finite. `kind` is what its users call the file."""
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise FormatError(
            f"{path}: {some(broken)} holds values that are not finite. The training that wrote "
            f"it had diverged; use an earlier {kind}."
        )


def is_tensor_file(path: Path) -> bool:
    """Return whether this is, or is named like, a file for `read_model_tensors`."""
    is_known = _head(path).startswith((ZIP, LEGACY)) or _is_safetensors(path)
    return is_known or path.suffix.lower() in _SUFFIXES


def _is_safetensors(path: Path) -> bool:
    """Such a file begins with the length of its header, which is a JSON object."""
    return _head(path)[8:10] == b'{"'


def _head(path: Path) -> bytes:
    with require_file(path).open("rb") as file:
        return file.read(64)


def read_model_tensors(path: Path) -> dict[str, Tensor]:
    """Read a model's tensors from safetensors, `torch.save`, a checkpoint of ours or of
    Lightning's, an index of shards, or a folder with one of these."""
    return dict(_model_tensors(path, _SafetensorsReader(low_memory=False)))


def open_model_tensors(path: Path) -> StoredTensors:
    """Open what `read_model_tensors` reads, lazily, for tensors that nothing will write to. Missing
    and cut files are found at once."""
    return _model_tensors(path, _SafetensorsReader(low_memory=True, read_only=True))


def defer_model_tensors(path: Path) -> dict[str, Tensor]:
    """Return what `read_model_tensors` does, as tensors that take no memory until they are used."""
    stored = _model_tensors(path, _SafetensorsReader(low_memory=True))
    kinds = ((name, tensor.shape, tensor.dtype) for name, tensor in stored.items())
    return {
        name: deferred(shape, dtype, partial(stored.__getitem__, name)) if shape else stored[name]
        for name, shape, dtype in kinds
    }


def _model_tensors(path: Path, safetensors: _SafetensorsReader) -> StoredTensors:
    if not is_index(path := weights_file(path)):
        return StoredTensors(_find(path, safetensors))
    listed, unlisted = Readers(), Readers()
    for shard, names in read_index(path).items():
        found = _find(shard, safetensors)
        if missing := [name for name in names if name not in found]:
            raise FormatError(
                f"{shard}: lacks {some(missing)}, which {path.name} puts there. They come from "
                "different saves: copy or download the whole folder again."
            )
        listed |= {name: found.pop(name) for name in names}
        unlisted |= found
    return StoredTensors(listed | {n: read for n, read in unlisted.items() if n not in listed})


def _find(path: Path, safetensors: _SafetensorsReader) -> Readers:
    is_named = path.suffix.lower() == ".safetensors" or path.name == sharded_folders.HEADER
    if not is_named and not _is_safetensors(path):
        return find_tensors(path, safetensors.read_only)
    found, _ = safetensors.find(path)
    return {name: read for name, read in found.items() if not name.startswith(PRIVATE)}
