"""Find the file that a folder of weights stands for, and the shards that an index names."""

import json
import os
import re
from pathlib import Path
from typing import Any

from frostline.codecs.files import require_file
from frostline.codecs.sharded_folders import HEADER
from frostline.errors import FormatError, some

RECORD, LEDGER, CHECKPOINTS = "run.json", "ledger.jsonl", "checkpoints"  # A run's folder has these.
_FINALS = ("final.safetensors", "final.weights", "final.caffemodel")
# The first pattern with a match decides. The full names are in the order that transformers tries.
_PATTERNS = (
    HEADER,
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("*.safetensors.index.json", "*.safetensors", "*.index.json", "*model*.bin"),
    *("*.ckpt", "*.pt", "*.pth"),
)
_SHARD = re.compile(r"-\d+-of-\d+\.")


def is_run(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in (RECORD, LEDGER))  # noqa: PTH113


def weights_file(path: Path) -> Path:
    """Return a file itself, a run's final weights, or another folder's one file or index."""
    if not os.path.isdir(path):  # noqa: PTH112
        return require_file(path, "weights file")
    if is_run(path):
        return require_file(_final(path), "weights file")
    for pattern in _PATTERNS:
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if any(_SHARD.search(file.name) for file in found):
            raise FormatError(
                f"{path}: holds shards, but not the .index.json that lists them. Copy that too."
            )
        if len(found) > 1:
            raise FormatError(f"{path}: holds {some(f.name for f in found)}. Give one of them.")
        if found:
            return require_file(found[0], "weights file")
    raise FormatError(f"{path}: this folder holds neither a run nor weights. Check the path.")


def _final(run: Path) -> Path:
    for name in _FINALS:
        if (run / name).is_file():
            return run / name
    last = max(run.glob(f"{CHECKPOINTS}/*.safetensors"), default=None)
    other = f", or give the weights of its last checkpoint, {last}" if last else ""
    raise FormatError(f"{run}: this run has no final weights. Finish it with --resume{other}.")


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings that lie beside weights, or none if there is no such file."""
    if not os.path.isfile(path):  # noqa: PTH113
        return {}
    try:
        return dict(json.loads(require_file(path).read_bytes()))
    except (ValueError, TypeError, RecursionError) as cause:
        raise FormatError(f"{path}: not a JSON object ({cause}). Copy it again.") from cause


def adapter_config(file: Path) -> dict[str, Any]:
    """Return PEFT's settings for a file, if it is an adapter."""
    return read_config(file.parent / "adapter_config.json") if file.stem == "adapter_model" else {}


def is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json" and path.name != HEADER


def read_index(path: Path) -> dict[Path, list[str]]:
    """Return each shard, with the names of the tensors that it must hold."""
    try:
        homes = json.loads(path.read_bytes())["weight_map"].items()
        shards: dict[Path, list[str]] = {}
        for name, home in homes:
            shards.setdefault(Path(home), []).append(name)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as cause:
        raise FormatError(
            f'{path}: not an index of shards, which is JSON with a "weight_map" from tensors to '
            "files. Give model.safetensors.index.json or its folder, or copy it again."
        ) from cause
    if not shards:
        raise FormatError(f"{path}: lists no tensors. Save the model again.")
    if outside := [str(home) for home in shards if home.is_absolute() or ".." in home.parts]:
        raise FormatError(f"{path}: names {some(outside)}, outside its folder. Put shards inside.")
    if missing := [str(home) for home in shards if not os.path.isfile(path.parent / home)]:  # noqa: PTH113
        raise FormatError(
            f"{path}: of its {len(shards)} shards, {path.parent} lacks {some(missing)}. Copy or "
            "download the whole folder again."
        )
    return {require_file(path.parent / home, "shard"): names for home, names in shards.items()}
