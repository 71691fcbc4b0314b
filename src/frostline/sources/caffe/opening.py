"""Open a net or solver file, and lay out its net for one phase."""

from pathlib import Path

from frostline.codecs.weight_folders import is_run
from frostline.sources.caffe.files import RUN_NET, RUN_TEST_NET, State, read_file
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.python_layers import PythonLayers
from frostline.sources.caffe.solver import NetAndState, Solver
from frostline.sources.caffe.weights import is_checkpoint


def read_net(
    path: Path, phase: str, python_layers: PythonLayers | None = None
) -> tuple[NetAndState, Solver | None]:
    """Return the file's net in this phase, and the solver if the file is one. A solver's net is
    its training net or its first test net."""
    is_of_run = path.name == RUN_NET and is_run(path.parent)
    if is_of_run and phase == "TEST" and path.with_name(RUN_TEST_NET).is_file():
        path = path.with_name(RUN_TEST_NET)
    file = read_file(path)
    if file.kind == "Solver":
        solver = Solver(file, python_layers or {})
        return solver.stated(phase), solver
    state = State(phase).overlaid(file["state"])._replace(phase=phase)
    return NetAndState(file, state, python_layers or {}), None


def lay_out(net: NetAndState, data: Path | None = None) -> Layout:
    return Layout(*net, data=None if data is None or is_checkpoint(data) else data)
