"""Which values of a .weights file belong to which tensors."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from frostline.codecs.darknet_weights import read_weights, write_weights
from frostline.codecs.tensor_files import read_safetensors
from frostline.errors import FormatError, some, warn
from frostline.formats.darknet.network import Network
from frostline.nn.layers import Connected, Convolutional

_NORM = ("weight", "running_mean", "running_var")


def _blocks(network: Network, for_loading: bool) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Each layer's tensors in file order. `dontload` skips a layer, and no bytes."""
    state = network.state_dict()
    for index, section in enumerate(network.sections):
        module = network.get_submodule(str(index))
        keys: list[str] = []
        if isinstance(module, nn.BatchNorm2d):
            keys = ["bias", *_NORM]
        elif isinstance(module, Convolutional | Connected):
            main = "conv" if isinstance(module, Convolutional) else "linear"
            skips = module.norm is None or (for_loading and section.flag("dontloadscales"))
            norm = [] if skips else [f"norm.{key}" for key in _NORM]
            rest = [*norm, "conv.weight"] if main == "conv" else ["linear.weight", *norm]
            keys = [f"{main if module.norm is None else 'norm'}.bias", *rest]
        if keys and not (for_loading and section.flag("dontload")):
            yield index, {f"{index}.{key}": state[f"{index}.{key}"] for key in keys}


def read_tensors(
    network: Network, path: Path, for_loading: bool = False
) -> tuple[dict[str, Tensor], int]:
    """The tensors in a file, which may end after any layer, and its count of images seen."""
    file = read_weights(path)
    values, found, start = torch.from_numpy(file.values), {}, 0
    for index, block in _blocks(network, for_loading):
        left, needed = len(values) - start, sum(tensor.numel() for tensor in block.values())
        if not left:
            break
        if left < needed:
            raise FormatError(
                f"{path}: ends inside layer {index} (line {network.sections[index].line} of "
                f"{network.path}), with {left:,} of its {needed:,} values. The file is cut short, "
                "or belongs to another network: copy it again, or check the .cfg."
            )
        for name, like in block.items():
            part = values[start : start + like.numel()]
            flipped = file.transposed and name.endswith("linear.weight")
            found[name] = part.view(like.shape[::-1]).T if flipped else part.view(like.shape)
            start += like.numel()
    if left := len(values) - start:
        problem = f"{path}: {4 * left:,} bytes are left after the last layer of {network.path}."
        skips = any(s.flag("dontload") or s.flag("dontloadscales") for s in network.sections)
        if not (for_loading and skips):
            raise FormatError(
                f"{problem} It belongs to another network, or another number of classes. Use its "
                "own .cfg, or a file that ends before the layers that differ (a .conv.N file)."
            )
        warn(f"{problem} dontload skips no bytes, so later layers read what was not theirs.")
    return found, file.seen


def load_weights(network: Network, path: Path) -> None:
    """From a .weights file, or from a checkpoint of a run."""
    if path.suffix.lower() == ".safetensors":
        saved, about = read_safetensors(path)
        state = network.state_dict()
        if odd := [n for n, t in state.items() if n not in saved or saved[n].shape != t.shape]:
            raise FormatError(
                f"{path}: {some(odd)} is missing, or has another shape than in {network.path}. "
                "Use the .cfg that it was trained with."
            )
        tensors = {name: saved[name] for name in state}
        seen = about["steps"] * network.batch if isinstance(about, dict) else 0
    else:
        tensors, seen = read_tensors(network, path, for_loading=True)
    network.load_state_dict(tensors, strict=False)
    network.seen, network.loaded = seen, frozenset(tensors)


def save_weights(network: Network, path: Path, steps: int) -> None:
    blocks = _blocks(network, for_loading=False)
    arrays = (tensor.float().cpu().numpy() for _, block in blocks for tensor in block.values())
    write_weights(path, steps * network.batch, arrays)
