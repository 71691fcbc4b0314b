"""Load and save a network's tensors in the order of a .weights file."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from frostline.codecs.darknet_weights import read_weights, write_weights
from frostline.codecs.files import require_file
from frostline.codecs.tensor_files import read_safetensors
from frostline.errors import FormatError, some, warn
from frostline.nn.layers import Connected, Convolutional, Local
from frostline.sources.darknet.network import Network
from frostline.tensors.shards import whole as whole_tensor

_NORM = ("weight", "running_mean", "running_var")


def _blocks(network: Network, for_loading: bool) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Yield each layer's tensors in file order. `dontload` skips a layer, but none of the bytes."""
    state = network.state_dict()
    for index, section in enumerate(network.sections):
        module = network.get_submodule(str(index))
        keys: list[str] = []
        if isinstance(module, nn.BatchNorm2d):
            keys = ["bias", *_NORM]
        elif isinstance(module, Local):
            keys = ["bias", "weight"]
        elif isinstance(module, Convolutional | Connected) and "share_index" not in section.options:
            main = "conv" if isinstance(module, Convolutional) else "linear"
            skips = module.norm is None or (for_loading and section.flag("dontloadscales"))
            norm = [] if skips else [f"norm.{key}" for key in _NORM]
            rest = [*norm, "conv.weight"] if main == "conv" else ["linear.weight", *norm]
            keys = [f"{main if module.norm is None else 'norm'}.bias", *rest]
        if keys and not (for_loading and section.flag("dontload")):
            yield index, {f"{index}.{key}": state[f"{index}.{key}"] for key in keys}


def read_tensors(
    network: Network, path: Path, for_loading: bool = False, layers: int | None = None
) -> tuple[dict[str, Tensor], int]:
    """Return the tensors in a file, which may end after any layer, and its count of images seen.
    With `layers`, only so many are read, and the rest of the file may be anything."""
    blocks = [b for b in _blocks(network, for_loading) if layers is None or b[0] < layers]
    total = sum(_count(block) for _, block in blocks)
    file = read_weights(path, total)
    values, found, start = torch.from_numpy(file.values), {}, 0
    surplus = file.length - total
    for index, block in blocks:
        if not (left := len(values) - start):
            # A whole file for fewer classes can end between two layers by chance.
            if not layers and _other_classes(network, surplus) and index > network.class_layers[0]:
                remedy = _remedy(network, path, index, surplus)
                raise FormatError(f"{path}: ends before layer {index} of {network.path}.{remedy}")
            break
        if left < _count(block):
            remedy = "" if layers else _remedy(network, path, index, surplus)
            raise FormatError(
                f"{path}: ends inside layer {index} (line {network.sections[index].line} of "
                f"{network.path}), with {left:,} of its {_count(block):,} values. The file is cut "
                f"short, or belongs to another network: copy it again, or check the .cfg.{remedy}"
            )
        for name, like in block.items():
            part = values[start : start + like.numel()]
            flipped = file.transposed and name.endswith("linear.weight")
            found[name] = part.view(like.shape[::-1]).T if flipped else part.view(like.shape)
            start += like.numel()
    if layers is None and (left := file.length - start):
        problem = f"{path}: {4 * left:,} bytes are left after the last layer of {network.path}."
        skips = any(s.flag("dontload") or s.flag("dontloadscales") for s in network.sections)
        if not (for_loading and skips):
            raise FormatError(
                f"{problem} It belongs to another network, or another number of classes: use its "
                f"own .cfg.{_remedy(network, path, len(network.sections), left)}"
            )
        warn(f"{problem} dontload skips no bytes, so later layers read what was not theirs.")
    return found, file.seen


def _count(block: dict[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in block.values())


def _other_classes(network: Network, surplus: int) -> str:
    """Return a sentence if a file with `surplus` more values fits another number of classes."""
    sized, heads = network.class_layers, network.heads
    if not sized:
        return ""
    blocks = dict(_blocks(network, for_loading=False))
    classes = heads[-1].classes if heads else network.shapes[sized[0]][0]
    values = sum(_count(blocks.get(layer, {})) for layer in sized)
    each = values // (classes + (heads[-1].fields if heads else 0))
    more, rest = divmod(surplus, max(1, each))
    is_whole = more and not rest and classes + more > 0
    size = f" It has the size of this network for {classes + more} classes, not {classes}."
    return size if is_whole else ""


def _remedy(network: Network, path: Path, reached: int, surplus: int = 0) -> str:
    """Say how to load part of a file that fits the layers before `reached`, if that can be done."""
    first = next(iter(network.class_layers), 0)
    if not 0 < first <= reached:
        return ""
    words = network.path, path, f"{path.stem}.conv.{first}", first
    return (
        f"{_other_classes(network, surplus)} To load only layers 0 to {first - 1}, which do not "
        "depend on the classes, cut them out and give that file:\n  frostline partial "
        f"{shlex.join(map(str, words))}"
    )


def load_weights(
    network: Network, path: Path, layers: int | None = None, whole: bool = False
) -> None:
    """Load a .weights file or a run's checkpoint: all of it, or the first `layers`. With `whole`,
    load even what the .cfg marks `dontload`."""
    state, path = network.state_dict(), require_file(path, "weights file")
    if path.suffix.lower() == ".safetensors":
        saved, about = read_safetensors(path)
        names = [n for n in state if layers is None or int(n.partition(".")[0]) < layers]
        if unfit := [n for n in names if n not in saved or saved[n].shape != state[n].shape]:
            remedy = "" if layers else _remedy(network, path, int(unfit[0].split(".")[0]))
            raise FormatError(
                f"{path}: {some(unfit)} is missing, or has another shape than in {network.path}. "
                f"Use the .cfg that it was trained with.{remedy}"
            )
        tensors = {name: saved[name] for name in names}
        seen = about.get("steps", 0) * network.batch if isinstance(about, dict) else 0
    else:
        tensors, seen = read_tensors(network, path, for_loading=not whole, layers=layers)
    for name, tensor in tensors.items():  # load_state_dict takes quadratic time in the layers.
        state[name].copy_(tensor)
    network.seen, network.loaded = seen, frozenset(tensors)


def save_weights(network: Network, path: Path, steps: int, layers: int | None = None) -> None:
    write_network(network, path, steps and steps * network.batch, layers)


def write_network(network: Network, path: Path, seen: int, layers: int | None = None) -> None:
    """Write a .weights file. `seen` counts images, and need not make a count of whole updates."""
    blocks = (b for b in _blocks(network, for_loading=False) if layers is None or b[0] < layers)
    arrays = (
        whole_tensor(tensor).float().cpu().numpy()
        for _, block in blocks
        for tensor in block.values()
    )
    write_weights(path, seen, arrays)
