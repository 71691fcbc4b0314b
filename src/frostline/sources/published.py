"""Find the weights that `hf:NAME[@REVISION]`, `timm:NAME`, a folder or a file stands for."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.tensor_files import open_model_tensors
from frostline.codecs.weight_folders import read_config, weights_file
from frostline.errors import FormatError, extra, warn
from frostline.proof.names import is_added, pair_names
from frostline.sources.hf_files import quiet
from frostline.sources.timm import TimmSource

# A repository often has its weights in several formats. Only the first that it has is fetched.
_FORMATS = (
    ("model.safetensors*", "model-*.safetensors", "adapter_model.safetensors"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
    ("*.safetensors", "*.safetensors.index.json"),
)


@dataclass(frozen=True)
class Weights:
    name: str
    file: Path
    revision: str | None = None
    """This is the commit, if the weights come from the hub."""
    load: Callable[[], Mapping[str, Tensor]] | None = None
    """This gives the tensors as their library has them once it has loaded the file."""

    def __str__(self) -> str:
        return f"{self.name} (revision {self.revision})" if self.revision else self.name

    def best_for(self, names: list[str], stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return the tensors as stored, or as loaded if more of `names` are then found.

        Libraries rename, split, join and tie tensors as they load them, and only they know how.
        """
        wanted = [name for name in names if not is_added(name)]
        found = len(pair_names(stored, wanted))
        if self.load is None or found == len(wanted):
            return stored
        loaded = self.load()
        return loaded if len(pair_names(loaded, wanted)) > found else stored


def find_weights(given: str | Path) -> Weights:
    name = str(given)
    library, _, rest = name.partition(":")
    if library not in ("hf", "timm") or os.path.exists(name):  # noqa: PTH110
        if not os.path.lexists(name) and re.fullmatch(r"[\w-]+/[\w-]+(@.+)?", name):
            raise FormatError(
                f"{name}: this weights file does not exist. Check the path; or, for a published "
                f"model, give hf:{name}."
            )
        return _local(name, Path(name))
    if library == "timm":
        return _from_timm(name)
    if os.path.exists(place := os.path.expanduser(rest)):  # noqa: PTH110, PTH111
        return _local(name, Path(place))
    if rest.startswith((".", "/", "~")):
        raise FormatError(f"{name}: the folder {rest} does not exist. Check the path.")
    repository, _, revision = rest.partition("@")
    folder = _download(name, repository, revision)
    return _local(name, folder, folder.name)


def _local(name: str, path: Path, revision: str | None = None) -> Weights:
    file = weights_file(path)
    is_whole = file != path and find_spec("transformers")
    return Weights(name, file, revision, partial(_load_transformers, file) if is_whole else None)


def _download(name: str, repository: str, revision: str) -> Path:
    """Return the hub's own copy of one commit, which is a folder of that name."""
    hub = extra("huggingface_hub", "transformers", name)
    for patterns in _FORMATS:
        try:
            found = hub.snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=["config.json", "adapter_config.json", *patterns],
                ignore_patterns="*/*",
            )
        except hub.errors.RevisionNotFoundError as cause:
            raise FormatError(
                f"{name}: {repository} has no revision {revision}. Give a branch, a tag or a "
                "commit after the @."
            ) from cause
        except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as cause:
            raise FormatError(
                f"{name}: there is no such folder, and the hub shows no such model. Check the "
                "name. A private or gated model needs `hf auth login`."
            ) from cause
        except Exception as cause:  # The type depends on the HTTP library that the hub uses.
            raise FormatError(
                f"{name}: cannot be fetched, and is not in the cache. Check the name, the revision "
                f"and the network, or give a local copy as hf:FOLDER. The hub's client says: "
                f"{_first_line(cause)}"
            ) from cause
        if any(any(Path(found).glob(pattern)) for pattern in patterns):
            return Path(found)
    raise FormatError(
        f"{name}: has no weights as safetensors or pytorch_model.bin. Download the file that you "
        "mean, and give its path."
    )


def _from_timm(name: str) -> Weights:
    model, _, revision = name.partition("@")
    source = TimmSource(model, Path())
    try:
        module: Any = source.load(None, False, {}).module
    except (OSError, RuntimeError, AssertionError, ValueError) as cause:
        raise FormatError(f"{name}: {_first_line(cause)}") from cause
    config, commit = module.pretrained_cfg, None
    if config.get("source") == "local-dir" and not revision:
        folder = Path(config["file"])
    elif repository := config.get("hf_hub_id"):
        repository, _, usual = repository.partition("@")
        folder = _download(name, repository, revision or usual)
        commit = folder.name
    else:
        raise FormatError(f"{name}: timm has no such weights on the hub. Give a file of them.")
    file = weights_file(folder)
    arguments = {"pretrained_cfg_overlay": {"source": "", "file": str(file)}}
    return Weights(
        name, file, commit, lambda: source.load(None, True, arguments).module.state_dict()
    )


def _load_transformers(file: Path) -> Mapping[str, Tensor]:
    """Return only what comes from the file, and nothing that transformers has drawn itself."""
    config = read_config(file.parent / "config.json")
    if "model_type" not in config or "quantization_config" in config:
        return {}
    hf = extra("transformers", "transformers", str(file.parent))
    stored = open_model_tensors(file)
    # The config's own type may be narrower than the file's, and would round it.
    types = {tensor.dtype for tensor in stored.values() if tensor.is_floating_point()}
    try:
        with quiet(hf):
            kind = getattr(hf, (config.get("architectures") or [""])[0], hf.AutoModel)
            module, found = kind.from_pretrained(
                file.parent,
                dtype=reduce(torch.promote_types, types),
                output_loading_info=True,
                trust_remote_code=False,
            )
    except Exception as cause:
        warn(
            f"transformers cannot load {file.parent}, so its tensors are compared under the names "
            f"that they are stored with: {_first_line(cause)}"
        )
        return {}
    state = module.requires_grad_(False).state_dict(keep_vars=True)
    unused = {key: stored[key] for key in sorted(found["unexpected_keys"]) if key in stored}
    return {key: t for key, t in state.items() if key not in found["missing_keys"]} | unused


def _first_line(cause: Exception) -> str:
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
