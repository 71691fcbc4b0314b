"""`diff`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from torch import Tensor

from frostline.cli.output import Outcome
from frostline.cli.training import selectors
from frostline.codecs.columns import table
from frostline.codecs.tensor_files import StoredTensors, is_tensor_file, open_model_tensors
from frostline.codecs.weight_folders import weights_file
from frostline.errors import FormatError, PlanError, some
from frostline.formats.caffe import comparing
from frostline.formats.caffe.modules import BatchNorm
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.weights import read_tensors
from frostline.formats.loading import load
from frostline.formats.naming import is_caffe, is_recipe, network_in
from frostline.plan.inventory import Catalog, Inventory
from frostline.plan.selectors import select
from frostline.proof.diff import compare, summarise
from frostline.proof.prefixes import Naming, align

# Without the model, only the usual names tell a statistic from a weight.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", *BatchNorm.BLOBS)


def diff(a: Path, b: Path, net: Path | None, frozen: Sequence[str]) -> Outcome:
    files = [weights_file(path) for path in (a, b)]
    net = network_in(net) if net and net.is_dir() else net
    net = None if net and is_recipe(net) else net  # Its tensors have their names in the files.
    is_for_caffe = is_caffe(net) if net else any(map(comparing.is_caffemodel, files))
    (old, new), catalog = (comparing.read_pair if is_for_caffe else _read_pair)(files, net)
    namings = align(list(old), list(new))
    old, new = map(_renamed, (old, new), namings)
    statistics = {name for name in (*old, *new) if name.rpartition(".")[2] in _STATISTICS}
    differences = compare(old, new, statistics)

    moved = [d for d in differences if d.status != "same" and not d.status.startswith("only")]
    lines = [table([(d.name, d.describe()) for d in moved], "<<"), ""] if moved else []
    for path, file, naming in zip((a, b), files, namings, strict=True):
        if file != path:
            lines.append(f"{path} stands for {file}.")
        if naming.dropped:
            lines.append(f"Names in {path} are compared without {_quoted(naming.dropped)}.")
    for side, path in (("only_in_a", a), ("only_in_b", b)):
        if lone := [d.name for d in differences if d.status == side]:
            lines.append(f"Only in {path}: {some(lone)}")
    lines.append(summarise(differences))

    chosen = {name for glob in selectors(frozen) for name in _chosen(glob, catalog, namings)}
    held = [d for d in differences if d.name in chosen]
    broken = [d for d in held if d.status != "same"]
    if frozen and not held:
        raise PlanError(f"--frozen {' '.join(frozen)} selects no tensor of these files. Widen it.")
    if broken:
        lines.append(f"BREACH: frozen, yet changed or missing: {some(d.name for d in broken)}.")
        lines.append(f"Among the frozen: {summarise(held)}")
    elif held:
        lines.append(f"Frozen: all {len(held)} selected tensors kept every bit.")
    facts = {
        "identical": all(d.status == "same" for d in differences),
        "summary": summarise(differences),
        "breaches": [d.name for d in broken],
        "prefixes": {"a": namings[0].dropped, "b": namings[1].dropped},
        "tensors": [asdict(d) for d in differences],
    }
    return Outcome("\n".join(lines), facts, ok=not broken)


def _quoted(prefixes: Sequence[str]) -> str:
    return " and ".join(f'"{prefix}"' for prefix in prefixes)


def _renamed(tensors: Mapping[str, Tensor], naming: Naming) -> Mapping[str, Tensor]:
    read = tensors.__getitem__
    return StoredTensors({common: partial(read, own) for own, common in naming.names.items()})


def _chosen(glob: str, catalog: Catalog, namings: Sequence[Naming]) -> set[str]:
    """A selector may spell names as they are compared, or as either file does."""
    common = namings[0].names | namings[1].names
    if any(naming.dropped for naming in namings):
        with suppress(PlanError):
            names = (name for naming in namings for name in naming.names.values())
            return set(select(glob).resolve(Catalog.of_keys(names)))
    return {common.get(name, name) for name in select(glob).resolve(catalog)}


def _read_pair(
    files: Sequence[Path], net: Path | None
) -> tuple[list[Mapping[str, Tensor]], Catalog]:
    if net is None and not all(map(is_tensor_file, files)):
        net = _network_beside(files)
    network = None if net is None else load(net)
    tensors = [_tensors(path, network) for path in files]
    catalog = Catalog.of_keys(key for each in tensors for key in each)
    if network and catalog.roles.keys() <= network.state_dict().keys():
        catalog = Inventory(network).catalog
    return tensors, catalog


def _network_beside(files: Sequence[Path]) -> Path:
    """A run keeps its network beside its weights."""
    for path in reversed(files):
        if (found := path.parent / "net.cfg").is_file():
            return found
    bare = next(path for path in files if not is_tensor_file(path))
    raise FormatError(f"{bare}: a Darknet weights file has no names or shapes. Add --net NET.cfg.")


def _tensors(path: Path, network: Network | None) -> Mapping[str, Tensor]:
    if network is None or is_tensor_file(path):
        return open_model_tensors(path)
    return read_tensors(network, path)[0]
