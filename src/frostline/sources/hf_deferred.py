"""Load a model of transformers whose blocks' matrices stay in their files until they are used."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.tensor_files import defer_model_tensors
from frostline.errors import extra
from frostline.plan.blocks import blocks
from frostline.plan.model_index import lineage
from frostline.tensors.deferred import deferred, materialize

_FILES = "model.safetensors", "model.safetensors.index.json"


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
