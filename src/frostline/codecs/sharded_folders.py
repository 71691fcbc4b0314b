"""Read and replace the folder that a sharded engine saves.

`checkpoint.json` has the checkpoint's header, and names a folder of safetensors files that
`torch.distributed.checkpoint` wrote. Replacing that one file is what replaces the checkpoint, so a
kill leaves the old one or the new one.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.files import replacing, require_file, sync_folder, writing
from frostline.errors import FormatError, some

HEADER, FORMAT = "checkpoint.json", 1
_SHARDS = re.compile(r"shards-[0-9a-f]{32}")
_OFFSETS = "DCP_SHARDING_INFO"


def is_sharded_folder(path: Path) -> bool:
    return os.path.isfile(path / HEADER)  # noqa: PTH113


def make_place(path: Path) -> Path:
    """Return a new folder for the shards. The first checkpoint gets its name only when whole."""
    with writing(path):
        home = path
        if not is_sharded_folder(path):
            if path.exists() and any(path.iterdir()):
                raise FormatError(f"{path}: is a folder with other files. Choose another path.")
            home = path.resolve().with_name(f".{path.resolve().name}.partial")
            shutil.rmtree(home, ignore_errors=True)
        (place := home / f"shards-{uuid.uuid4().hex}").mkdir(parents=True)
    return place


def commit(
    path: Path, place: Path, shapes: Mapping[str, list[int]], about: Any, open_file: Any
) -> None:
    """Make the files in `place` the checkpoint at `path`, and delete all older ones."""
    files = sorted(file.name for file in place.glob("*.safetensors"))
    header = {"format": FORMAT, "folder": place.name, "files": files, "shapes": shapes}
    try:
        _find_pieces(place, header, open_file)
    except FormatError as cause:
        raise FormatError(
            f"{path}: rank 0 does not see the others' files. Save to a shared disk."
        ) from cause
    sync_folder(place)
    with replacing(place.parent / HEADER) as draft:
        draft.write_text(json.dumps(header | {"checkpoint": about}))
    with writing(path):
        if place.parent != path:
            place.parent.replace(path.resolve())
            sync_folder(path.resolve().parent)
        for old in path.iterdir():
            if _SHARDS.fullmatch(old.name) and old.name != place.name:
                shutil.rmtree(old)


def find_sharded(
    path: Path, open_file: Callable[[Path], Any], read: Callable[[Path, str], Tensor]
) -> tuple[dict[str, Callable[[], Tensor]], Any]:
    """Return a reader of each whole tensor, and the checkpoint's own header, from `HEADER`."""
    try:
        header = json.loads(require_file(path).read_bytes())
        if header["format"] > FORMAT:
            raise FormatError(
                f"{path}: is in format {header['format']}, which is newer than this frostline. "
                "Upgrade frostline."
            )
        pieces = _find_pieces(path.parent / Path(header["folder"]).name, header, open_file)
        about = header["checkpoint"]
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        if isinstance(cause, FormatError):
            raise
        raise FormatError(f"{path}: damaged ({cause!r}). Use an earlier checkpoint.") from cause
    return {name: partial(_joined, read, name, files) for name, files in pieces.items()}, about


def _find_pieces(place: Path, header: Any, open_file: Any) -> dict[str, list[Path]]:
    """Return the files with each tensor's rows, in order."""
    found: dict[str, list[tuple[list[int], int, Path]]] = {name: [] for name in header["shapes"]}
    for path in (place / Path(name).name for name in header["files"]):
        file = open_file(require_file(path, "shard"))
        offsets = json.loads((file.metadata() or {}).get(_OFFSETS, "{}"))
        for name in file.keys():  # noqa: SIM118
            rows = next(iter(file.get_slice(name).get_shape()), 1)
            found[name].append((offsets.get(name, {}).get("saved_offsets", []), rows, path))
    if lacking := [
        name
        for name, shape in header["shapes"].items()
        if not found[name] or sum(rows for _, rows, _ in found[name]) != next(iter(shape), 1)
    ]:
        raise FormatError(f"{place}: lacks rows of {some(lacking)}. Copy the whole folder again.")
    return {name: [path for *_, path in sorted(pieces)] for name, pieces in found.items()}


def _joined(read: Callable[[Path, str], Tensor], name: str, files: list[Path]) -> Tensor:
    pieces = [read(file, name) for file in files]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
