"""Put a file's tensors into a recipe's model, whatever prefix a wrapper gave their names."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from frostline.codecs.base_record import BaseRecord
from frostline.codecs.tensor_files import defer_model_tensors, read_model_tensors
from frostline.codecs.weight_folders import adapter_config, weights_file
from frostline.errors import FormatError, some, warn
from frostline.plan.model_index import lineage
from frostline.proof.prefixes import align
from frostline.sources.base import Model
from frostline.tensors.deferred import has_deferred
from frostline.tensors.parts import flatten
from frostline.tensors.storage import address


def start_from(model: Model, path: Path) -> bool:
    """Load starting weights, and return whether they fill all but the head. That may be absent
    from the file, or have another size there."""
    if adapter_config(weights_file(path)):
        raise FormatError(
            f"{path}: is an adapter as PEFT stores it. Give the run that trained it; or merge it "
            "into its base with PEFT, and give the result."
        )
    fitting, lacking = _fitting(model.module, path)
    if lacking := _outside(model.head, lacking):
        warn(f"{path} has nothing that fits {some(lacking)}, which keep their initial values.")
    model.module.load_state_dict(fitting, strict=False)
    return not lacking


def load_whole(
    module: nn.Module, path: Path, base: BaseRecord | None = None, may_lack: Sequence[str] = ()
) -> None:
    """With a `base`, the module has that base's tensors already."""
    fitting, lacking = _fitting(module, path)
    if base and not base.is_copied:
        state = module.state_dict()
        lacking = [k for k in lacking if not flatten({k: state[k]}).keys() <= base.sha256.keys()]
    if lacking := _outside(may_lack, lacking):
        raise FormatError(
            f"{path}: has nothing that fits {some(lacking)}. Give the run's folder, or the "
            "recipe and data that these weights were trained with."
        )
    module.load_state_dict(fitting, strict=False)


def _outside(modules: Sequence[str], keys: list[str]) -> list[str]:
    return [key for key in keys if set(modules).isdisjoint(lineage(key))]


def _fitting(module: nn.Module, path: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the file's tensors under the module's keys, and the keys that got none. A tied tensor
    needs only one of its names."""
    own = {key: value for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    given = defer_model_tensors(path) if has_deferred(module) else read_model_tensors(path)
    ours, theirs = align(list(own), list(given))
    stored = {name: key for key, name in theirs.names.items()}
    found = {key: given[stored[name]] for key, name in ours.names.items() if name in stored}
    fitting = {key: tensor for key, tensor in found.items() if tensor.shape == own[key].shape}
    if not fitting:
        raise FormatError(
            f"{path}: none of its tensors ({some(given, 3)}) fits one of the model's "
            f"({some(own, 3)}). Check that it is for this model."
        )
    filled = {address(own[key]) for key in fitting} - {0}
    return fitting, [key for key in own if key not in fitting and address(own[key]) not in filled]
