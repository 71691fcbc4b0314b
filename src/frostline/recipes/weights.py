"""Put a file's tensors into a recipe's model, whatever prefix a wrapper gave their names."""

from pathlib import Path

from torch import Tensor, nn

from frostline.codecs.tensor_files import read_model_tensors
from frostline.errors import FormatError, some, warn
from frostline.plan.model_index import lineage
from frostline.proof.prefixes import align
from frostline.sources.base import Model
from frostline.tensors.storage import address


def start_from(model: Model, path: Path) -> None:
    """Load starting weights. The head may be absent from the file, or have another size there."""
    fitting, lacking = _fitting(model.module, path)
    if lacking := [key for key in lacking if set(model.head).isdisjoint(lineage(key))]:
        warn(f"{path} has nothing that fits {some(lacking)}, which keep their initial values.")
    model.module.load_state_dict(fitting, strict=False)


def load_whole(module: nn.Module, path: Path) -> None:
    fitting, lacking = _fitting(module, path)
    if lacking:
        raise FormatError(
            f"{path}: has nothing that fits {some(lacking)}. Give the run's folder, or the "
            "recipe and data that these weights were trained with."
        )
    module.load_state_dict(fitting, strict=False)


def _fitting(module: nn.Module, path: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the file's tensors under the module's keys, and the keys that got none. A tied tensor
    needs only one of its names."""
    own = {key: value for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    given = read_model_tensors(path)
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
