"""Open a net or solver file, bring old forms up to date, and choose the layers of one state."""

import json
import os
from collections.abc import Callable
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.caffe_grammar import GRAMMAR, V1_TYPES
from frostline.codecs.files import locate
from frostline.codecs.prototxt import Block, quoted, read_prototxt
from frostline.errors import FormatError

RUN_NET, RUN_TEST_NET = "net.prototxt", "test.prototxt"
FACTS_FORMAT = 1
RUN_FACTS = "net.json"
"""In this file a run notes where its nets' paths start, as seen from its own folder."""

_NET, _SOLVER = GRAMMAR.messages["Net"], GRAMMAR.messages["Solver"]
_V1_MULTIPLIERS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


class State(NamedTuple):
    phase: str
    level: int = 0
    stages: tuple[str, ...] = ()

    def overlaid(self, *states: Block) -> "State":
        phase, level, stages = self
        for state in states:
            phase, level = state.get("phase", phase), state.get("level", level)
            stages += tuple(state["stage"])
        return State(phase, level, stages)


def read_file(path: Path) -> Block:
    """Return a block of kind `Solver`, or one of kind `Net` upgraded to the current form."""
    file = read_prototxt(path, GRAMMAR, "NetOrSolver")
    of_net = [name for name in file.values if name not in _SOLVER]
    of_solver = [name for name in file.values if name not in _NET]
    if of_net and of_solver:
        stray = min(of_net, of_solver, key=lambda names: sum(len(file.lines[n]) for n in names))[0]
        raise file.error(
            stray,
            f"{of_solver[0]} belongs in a solver and {of_net[0]} in a net. Keep them in two files, "
            f"or move {stray} into its block.",
        )
    file.kind = "Solver" if of_solver else "Net"
    return file if of_solver else upgraded(file)


def run_facts(folder: Path) -> dict[str, Any]:
    """Return what a run noted in this folder, or nothing if the file is absent or another's."""
    try:
        facts = json.loads((folder / RUN_FACTS).read_bytes())
        is_newer = facts["frostline"] > FACTS_FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if is_newer:
        raise FormatError(f"{folder / RUN_FACTS}: is newer than this frostline. Upgrade it.")
    return facts


def locator(net: Path, *others: Path) -> Callable[[str], Path | None]:
    """Return what finds a file that a net or its lists name: from the working directory, or else
    beside one of those. A run's net first looks where the run did, wherever that has moved to."""
    folders = (".", *facts["folders"]) if (facts := run_facts(net.parent)) else ()
    starts = [Path(os.path.relpath((net.parent / one).resolve())) for one in folders]

    def found(entry: str) -> Path | None:
        moved = (start / entry.replace("\\", "/") for start in starts)
        usual = (locate(entry, holder) for holder in (net, *others))
        return next(chain(filter(os.path.isfile, moved), filter(None, usual)), None)

    return found


def find(block: Block, name: str, what: str, entry: str | None = None, inside: str = "") -> Path:
    """Find the file that a field names, from the working directory or else beside the field's file.
    With `inside`, find a folder that holds a file of that name."""
    entry = block[name] if entry is None else entry
    if not entry:
        raise block.error(name, f"{name} is missing. Give the path of the {what}.")
    if found := locator(block.path)(f"{entry}/{inside}" if inside else entry):
        return found.parent if inside else found
    bare = entry.replace("\\", "/").rstrip("/").rpartition("/")[2]
    remedy = "Correct the path, or run from the folder that it starts from"
    if bare and os.path.isfile(block.path.parent / bare / inside):  # noqa: PTH113
        remedy = f"There is one beside {block.path.name}; to use it, write {name}: {quoted(bare)}"
    raise block.error(
        name,
        f"there is no {what} at {quoted(entry)}, from the working directory or from this file's "
        f"folder. {remedy}.",
    )


def below_one(block: Block, name: str) -> float:
    if not 0 <= block[name] < 1:
        raise block.error(name, f"{name} is {block[name]:g}. Give at least 0 and less than 1.")
    return block[name]


def upgraded(net: Block) -> Block:
    if "layers" in net and "layer" in net:
        raise net.error("layers", "the old layers and the new layer are mixed. Use one form.")
    layers = [*_declared_inputs(net), *(layer for layer, _ in net.take("layer"))]
    layers += [_from_v1(old) for old, _ in net.take("layers")]
    if not layers:
        raise net.error(None, "there are no layers here. Check that this is the right file.")
    for layer in layers:
        net.add("layer", layer, layer.line)
    return net


def kept_layers(net: Block, state: State) -> list[Block]:
    kept, stages = [], frozenset(state.stages)

    def holds(rule: Block) -> bool:
        return (
            rule["phase"] in (None, state.phase)
            and ("min_level" not in rule or rule["min_level"] <= state.level)
            and ("max_level" not in rule or state.level <= rule["max_level"])
            and stages.issuperset(rule["stage"])
            and stages.isdisjoint(rule["not_stage"])
        )

    for layer in net["layer"]:
        if "include" in layer and "exclude" in layer:
            raise layer.error("exclude", "it has both include and exclude rules. Keep one kind.")
        is_included = "include" not in layer or any(map(holds, layer["include"]))
        if is_included and not any(map(holds, layer["exclude"])):
            kept.append(layer)
    return kept


def _declared_inputs(net: Block) -> list[Block]:
    """Turn the top-level `input` fields into an Input layer."""
    names, dims, shapes = map(net.take, ("input", "input_dim", "input_shape"))
    if not (names or dims or shapes):
        return []
    layer = net.inner("Layer", (names or dims or shapes)[0][1])
    if (dims and (shapes or len(dims) != 4 * len(names))) or len(shapes) not in (0, len(names)):
        raise layer.error(
            None,
            f"{len(names)} input names have {len(dims)} input_dim and {len(shapes)} input_shape. "
            "Give each input one input_shape, or four input_dim.",
        )
    if not (dims or shapes):
        return []
    layer.add("name", "input")
    layer.add("type", "Input")
    for name, line in names:
        layer.add("top", name, line)
    for start in range(0, len(dims), 4):
        shapes.append((layer.inner("Shape", dims[start][1]), dims[start][1]))
        for side, line in dims[start : start + 4]:
            shapes[-1][0].add("dim", side, line)
    for shape, line in shapes:
        layer.part("input_param").add("shape", shape, line)
    return [layer]


def _from_v1(layer: Block) -> Block:
    if "layer" in layer:
        raise layer.error(
            "layer", "this is Caffe's oldest form, V0. Convert it with upgrade_net_proto_text."
        )
    columns, kinds = [layer.take(name) for name in _V1_MULTIPLIERS], layer.take("type")
    layer.kind = "Layer"
    for kind, line in kinds:
        layer.add("type", V1_TYPES[GRAMMAR.enums["LayerType"][kind]], line)
    for row in zip_longest(*columns):
        spec = layer.inner("Param", next(filter(None, row))[1])
        for name, cell in zip(_V1_MULTIPLIERS.values(), row, strict=True):
            if cell:
                spec.add(name, *cell)
        layer.add("param", spec, spec.line)
    for source in (layer["data_param"], layer["image_data_param"], layer["window_data_param"]):
        for name in ("scale", "mean_file", "crop_size", "mirror"):
            for value, line in source.take(name):
                layer.part("transform_param").take(name)
                layer["transform_param"].add(name, value, line)
    return layer
