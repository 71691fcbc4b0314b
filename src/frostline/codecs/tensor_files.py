"""Named tensors in safetensors files and PyTorch state dicts. No code in a file is ever run."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from frostline.codecs.files import replacing, require_file
from frostline.errors import FormatError

PRIVATE = "frostline/"
"""Starts the keys of a checkpoint that are not the model's."""

ELSEWHERE = "elsewhere"
"""In a checkpoint's header: other files, by their path from its folder, with its tensors there."""

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_WRAPPERS = ("state_dict", "model_state_dict", "model")


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], about: Any = None) -> None:
    """Tied tensors are stored under each of their names."""
    flat, seen = {}, set()
    for name, tensor in tensors.items():
        flat[name] = tensor.detach().cpu().to_dense().contiguous()
        if (memory := flat[name].untyped_storage().data_ptr()) in seen:
            flat[name] = flat[name].clone()
        seen.add(memory)
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would let only its owner read it.
        try:
            # One key only: safetensors writes several in no fixed order.
            save_file(
                flat, partial, {"frostline": json.dumps(about)} if about else {"format": "pt"}
            )
        except SafetensorError as cause:
            raise OSError(str(cause)) from cause
        with suppress(OSError):
            partial.chmod(mode)


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors, and what `write_safetensors` was told about them, if anything."""
    tensors, about = _read_one(path)
    elsewhere = about.get(ELSEWHERE) if isinstance(about, dict) else None
    for place, names in elsewhere.items() if isinstance(elsewhere, dict) else ():
        other = Path(os.path.normpath(path.resolve().parent / place))
        if not os.path.isfile(other):  # noqa: PTH113
            raise FormatError(
                f"{path}: its frozen tensors are in {other}, which is missing. Use the checkpoint "
                "inside its run's folder, or move the whole folder."
            )
        wanted = set(map(str, names)) if isinstance(names, list) else ()
        tensors |= {name: t for name, t in _read_one(other)[0].items() if name in wanted}
    return tensors, about


def _read_one(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(require_file(path), "pt") as file:
            about = json.loads((file.metadata() or {}).get("frostline", "null"))
            return {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError) as cause:
        raise FormatError(
            f"{path}: not a whole safetensors file ({cause}). Copy or download it again."
        ) from cause


def is_tensor_file(path: Path) -> bool:
    """Whether it is, or is named like, a file for `read_model_tensors`."""
    head = _head(path)
    is_torch = head.startswith((b"PK\x03\x04", b"\x80\x02\x8a"))
    return is_torch or head[8:10] == b'{"' or path.suffix.lower() in _SUFFIXES


def _head(path: Path) -> bytes:
    with require_file(path).open("rb") as file:
        return file.read(16)


def read_model_tensors(path: Path) -> dict[str, Tensor]:
    """A model's tensors from a safetensors file, one of our checkpoints, or `torch.save`."""
    if _head(path)[8:10] == b'{"' or path.suffix.lower() == ".safetensors":
        tensors, _ = read_safetensors(path)
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(PRIVATE)}
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as cause:
        raise FormatError(
            f"{path}: not a state dict that can be read without running code from the file. "
            "Save it with torch.save(model.state_dict(), path), or as safetensors."
        ) from cause
    if isinstance(content, Mapping):
        inner = (content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping))
        if tensors := _flatten(next(inner, content)):
            return tensors
    raise FormatError(f"{path}: holds no named tensors. Save model.state_dict() instead.")


def _flatten(content: Mapping[Any, Any]) -> dict[str, Tensor]:
    found, waiting, seen = {}, [("", content)], {id(content)}
    for prefix, mapping in waiting:
        for key, value in mapping.items():
            if isinstance(value, Tensor):
                found[f"{prefix}{key}"] = value
            elif isinstance(value, Mapping) and id(value) not in seen:
                seen.add(id(value))
                waiting.append((f"{prefix}{key}.", value))
    return found
