"""`frostline.load`, and the same for a run's own copy of a network."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from frostline.codecs.files import PathLike, require_file
from frostline.sources.registry import open_network_file


def load(
    path: PathLike,
    weights: PathLike | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
    *,
    phase: str = "TEST",
    stages: Sequence[str] = (),
    level: int | None = None,
    python_layers: Mapping[str, Callable[..., Any]] | None = None,
) -> Any:
    """Return a `Graph` from a Darknet .cfg or a Caffe .prototxt, in evaluation mode.

    Darknet's layers are named "0", "1", ..., and its `weights` may end after any layer. Caffe's
    keep their names, and take the `weights` of the same names. Layers that get none keep their
    initial values, which are drawn from PyTorch's generator.

    The other arguments are for Caffe. `inputs` maps blob names to shapes, where the file leaves
    them to a database. `phase`, `stages` and `level` choose the layers. `python_layers` maps the
    name of each Python layer, or of its class, to an `nn.Module` or to what makes one.
    """
    source = open_network_file(path).with_python_layers(python_layers or {})
    file = None if weights is None else require_file(weights, "weights file")
    return source.open(file, inputs, phase, stages, level)


def reopen(path: Path, weights: Path) -> tuple[nn.Module | None, Mapping[str, Tensor], Any]:
    return open_network_file(path).reopen(weights)
