"""Load and save a model of transformers whose blocks' matrices stay on disk until they are used."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.memory import release_freed_memory
from frostline.codecs.tensor_files import defer_model_tensors, open_model_tensors
from frostline.errors import extra
from frostline.plan.blocks import blocks
from frostline.plan.model_index import lineage
from frostline.tensors.deferred import deferred, has_deferred, materialize

_FILES = "model.safetensors", "model.safetensors.index.json"
_BYTES_IN_FILE = 2**26


def find_safetensors(name: str, revision: str | None) -> Path | None:
    """Return the file of a model's weights, or the index of its files, once all are fetched."""
    hf = extra("transformers", "transformers", f"hf:{name}")
    for file in _FILES:
        with suppress(OSError):
            if found := hf.utils.cached_file(name, file, revision=revision):
                if file.endswith(".json"):
                    hf.utils.hub.get_checkpoint_shard_files(name, found, revision=revision)
                return Path(found)
    return None


def load_deferred(
    auto: Any, config: Any, name: str, revision: str | None, file: Path, **given: Any
) -> tuple[Any, Any]:
    """Return what `from_pretrained` does with `output_loading_info`."""
    module, found = _from_tensors(_empty(auto, config), config, defer_model_tensors(file), given)
    module.name_or_path = module.config.name_or_path = name
    if module.can_generate():
        with suppress(OSError):
            kind = type(module.generation_config)
            module.generation_config = kind.from_pretrained(name, revision=revision)
    return module, found


def blank_deferred(auto: Any, config: Any) -> Any:
    """Return a model with random values, for weights that will replace them all."""
    empty = _empty(auto, config)
    tensors = {
        name: deferred(tensor.shape, tensor.dtype, partial(_noise, tensor.shape, tensor.dtype))
        for name, tensor in _in_blocks(empty).items()
    }
    return _from_tensors(empty, config, tensors, {})[0]


def save_in_parts(model: Any, folder: Path, **options: Any) -> None:
    """Do what `save_pretrained` does, with a few blocks in memory at a time. Its `max_shard_size`
    would not do, since it goes by the memory that a tensor takes, and a deferred one takes none."""
    parts = _parts(model) if has_deferred(model) else []
    if len(parts) < 2:
        return model.save_pretrained(folder, **options)
    homes, size = dict[str, str](), 0
    for number, part in enumerate(parts, 1):
        size += sum(tensor.nbytes for tensor in {id(t): t for t in part.values()}.values())
        # A variant keeps transformers from deleting the earlier parts.
        model.save_pretrained(
            folder, state_dict=part, variant="part", max_shard_size=2**62, **options
        )
        name = f"model-{number:05d}-of-{len(parts):05d}.safetensors"
        file = (folder / "model.part.safetensors").replace(folder / name)
        homes |= dict.fromkeys(open_model_tensors(file), name)
        release_freed_memory()
    index = {"metadata": {"total_size": size}, "weight_map": homes}
    (folder / _FILES[1]).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _parts(model: Any) -> list[dict[str, Tensor]]:
    """Split the `state_dict` between blocks, since transformers may join or part a block's tensors
    as it saves them. All that is outside the blocks stays together, and so keeps its ties."""
    found, by_block = set(blocks(model)), dict[str, dict[str, Tensor]]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        block = next((outer for outer in lineage(name) if outer in found), "")
        by_block.setdefault(block, {})[name] = tensor
    parts: list[dict[str, Tensor]] = []
    for tensors in by_block.values():
        if parts and sum(t.nbytes for t in (parts[-1] | tensors).values()) <= _BYTES_IN_FILE:
            parts[-1] |= tensors
        else:
            parts.append(tensors)
    return parts


def _empty(auto: Any, config: Any) -> Any:
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return auto.from_config(config)


def _from_tensors(empty: Any, config: Any, tensors: Any, given: dict[str, Any]) -> tuple[Any, Any]:
    module, found = type(empty).from_pretrained(
        None, config=config, state_dict=tensors, output_loading_info=True, **given
    )
    kept = set(map(id, _in_blocks(module).values()))
    materialize(t for t in (*module.parameters(), *module.buffers()) if id(t) not in kept)
    return module, found


def _in_blocks(module: Any) -> dict[str, Tensor]:
    found, named = set(blocks(module)), module.named_parameters()
    return {name: p for name, p in named if p.ndim > 1 and not found.isdisjoint(lineage(name))}


def _noise(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
