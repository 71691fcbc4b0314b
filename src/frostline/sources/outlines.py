"""Build the model that two sets of weights belong to, for the selectors that need more than names.

No code of the user's is run, so a run of a recipe needs its published base on the other side.
"""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from frostline.codecs.weight_folders import read_config
from frostline.errors import PlanError, extra, some
from frostline.plan.model_index import ModelIndex
from frostline.plan.selectors import Selector
from frostline.proof.names import is_derived, pair_names
from frostline.sources.hf_files import quiet
from frostline.sources.loading import load
from frostline.sources.published import Weights
from frostline.sources.registry import is_network_file
from frostline.sources.timm import TimmSource


def chosen_in_model(
    selector: Selector, sides: Sequence[Weights], net: Path | None, shared: Iterable[str]
) -> set[str]:
    """Return those of the tensors that both `sides` have which the selector chooses."""
    model = load(net) if net and is_network_file(net) else None
    for side in reversed(sides):
        model = _outline(side) if model is None else model
    if model is None:
        raise PlanError(
            f"--frozen {selector!r} needs the model, and these files have only its tensors. Give "
            "one side as hf:NAME, timm:NAME or a folder with its config.json, add --net for "
            "Darknet or Caffe, or name the modules instead."
        )
    name_index = ModelIndex(model).name_index
    pairs = pair_names(name_index.roles, shared := list(shared))
    if unknown := [name for name in shared if name not in pairs and not is_derived(name)]:
        raise PlanError(
            f"--frozen {selector!r} cannot place {some(unknown)}, which a {type(model).__name__} "
            "does not have under such a name. Name the modules instead."
        )
    chosen = selector.resolve(name_index)
    return {name for name, own in pairs.items() if own in chosen}


def _outline(side: Weights) -> nn.Module | None:
    if side.name.startswith("timm:"):
        return TimmSource(side.name.partition("@")[0], Path()).load(None, False, {}).module
    if networks := list(filter(is_network_file, side.file.parent.glob("net.*"))):
        return load(networks[0])
    given = read_config(side.file.parent / "config.json")
    if "model_type" not in given or not find_spec("transformers"):
        return None
    hf = extra("transformers", "transformers", side.name)
    kind = getattr(hf, (given.get("architectures") or [""])[0], None)
    if kind is None:
        return None
    with quiet(hf), torch.device("meta"):
        model: nn.Module = kind(kind.config_class.from_pretrained(side.file.parent))
    for tensor in (*model.parameters(), *model.buffers()):
        zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(zeros, False) if is_parameter else zeros)
    return model
