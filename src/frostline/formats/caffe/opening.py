"""From a net or solver file to a `Net`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from frostline.errors import FormatError
from frostline.formats.caffe.files import State, read_file
from frostline.formats.caffe.inputs import Given
from frostline.formats.caffe.layout import Layout
from frostline.formats.caffe.network import Net
from frostline.formats.caffe.record import probe
from frostline.formats.caffe.solver import Solver, Stated
from frostline.formats.caffe.weights import copy_into, is_checkpoint, load_weights, read_tensors


def stated(path: Path, phase: str) -> tuple[Stated, Solver | None]:
    """The file's net in this phase. Of a solver, that is its training net or its first test net."""
    file = read_file(path)
    if file.kind == "Solver":
        solver = Solver(file)
        return solver.stated(phase), solver
    return Stated(file, State(phase).overlaid(file["state"])._replace(phase=phase)), None


def lay_out(net: Stated, data: Path | None = None) -> Layout:
    return Layout(*net, data=None if data is None or is_checkpoint(data) else data)


def load(
    path: Path,
    weights: Path | None,
    inputs: Given | None,
    phase: str,
    stages: Sequence[str],
    level: int | None,
) -> Net:
    if str(phase).upper() not in ("TRAIN", "TEST"):
        raise FormatError(f'{path}: there is no phase {phase!r}. Give "TRAIN" or "TEST".')
    if not isinstance(inputs, Mapping | None):
        raise FormatError(f'{path}: inputs maps names to shapes, as in {{"data": (1, 28, 28)}}.')
    (block, state), _ = stated(path, phase.upper())
    more = (stages,) if isinstance(stages, str) else tuple(stages)
    state = State(state.phase, state.level if level is None else level, state.stages + more)
    net = Net(Layout(block, state, inputs))
    if weights is not None:
        load_weights(net, [weights])
    return net


def reopen(path: Path, weights: Path) -> tuple[Net, Mapping[str, Tensor], tuple[Tensor, ...]]:
    net = Net(lay_out(stated(path, "TRAIN")[0]))
    tensors, _ = read_tensors(net, weights)
    copy_into(net, tensors)
    return net, tensors, probe(net.layout)
