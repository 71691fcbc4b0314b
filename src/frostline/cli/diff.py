"""The command `diff`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from frostline.cli.output import Output
from frostline.codecs.columns import table
from frostline.codecs.tensor_files import StoredTensors
from frostline.codecs.weight_folders import weights_file
from frostline.errors import PlanError, some
from frostline.plan.model_index import NameIndex
from frostline.plan.rows import look_up, split_key
from frostline.plan.selectors import select
from frostline.proof.diff import Difference, compare, compare_one, summarise
from frostline.proof.prefixes import Naming, align
from frostline.proof.renames import find_renamed, find_tied
from frostline.sources.comparing import STATISTICS, read_pair

_DERIVED = (".position_ids", ".inv_freq", ".masked_bias", ".num_batches_tracked")


def diff(a: Path, b: Path, net: Path | None, frozen: Sequence[str]) -> Output:
    files = [weights_file(path) for path in (a, b)]
    (old, new), name_index, may_omit_ties = read_pair(files, net)
    namings = align(list(old), list(new))
    renamed = find_renamed(*map(_renamed, (old, new), namings))
    namings = namings[0], _followed(namings[1], renamed)
    old, new = map(_renamed, (old, new), namings)
    tied = (find_tied(old, new), find_tied(new, old)) if may_omit_ties else ({}, {})
    old, new = _with_ties(old, tied[1]), _with_ties(new, tied[0])
    statistics = {name for name in (*old, *new) if name.rpartition(".")[2] in STATISTICS}
    differences = compare(old, new, statistics)

    moved = [d for d in differences if d.status != "same" and not d.status.startswith("only")]
    lines = [table([(d.name, d.describe()) for d in moved], "<<"), ""] if moved else []
    for path, file, naming in zip((a, b), files, namings, strict=True):
        if file != path:
            lines.append(f"{path} stands for {file}.")
        if naming.dropped:
            prefixes = " and ".join(f'"{prefix}"' for prefix in naming.dropped)
            lines.append(f"Names in {path} are compared without {prefixes}.")
    if renamed:
        lines.append(f"Renamed: {some((f'{was} as {now}' for now, was in renamed.items()), 2)}.")
    if ties := tied[0] | tied[1]:
        pairs = (f"{name} to {other}" for name, other in ties.items())
        lines.append(f"Tied, and stored once in one file: {some(pairs, 2)}.")
    for side, path in (("only_in_a", a), ("only_in_b", b)):
        if lone := [d.name for d in differences if d.status == side]:
            lines.append(f"Only in {path}: {some(lone)}")
    lines.append(summarise(differences))

    selected = _selected(frozen, differences, (old, new), name_index, namings)
    if frozen and not selected:
        raise PlanError(f"--frozen {' '.join(frozen)} selects no tensor of these files. Widen it.")
    broken = [d for d in selected if d.changed]
    unknown = [d for d in selected if not d.changed and d.status != "same"]
    lines += _verdict(selected, broken, unknown)
    facts = {
        "identical": all(d.status == "same" and not d.note for d in differences),
        "summary": summarise(differences),
        "breaches": [d.name for d in broken],
        "not_compared": [d.name for d in unknown],
        "prefixes": {"a": namings[0].dropped, "b": namings[1].dropped},
        "renamed": {was: now for now, was in renamed.items()},
        "tied": ties,
        "tensors": [asdict(d) for d in differences],
    }
    return Output("\n".join(lines), facts, ok=not broken and not unknown)


def _selected(
    globs: Sequence[str],
    differences: Sequence[Difference],
    sides: tuple[Mapping[str, Tensor], Mapping[str, Tensor]],
    name_index: NameIndex,
    namings: Sequence[Naming],
) -> list[Difference]:
    """Return the differences of what `--frozen` selects: whole tensors, or rows of one."""
    whole, found = set[str](), []
    for glob in globs:
        if (parts := split_key(glob)) is None:
            whole |= _chosen(glob, name_index, namings)
            continue
        chosen, rows = _chosen(parts[0], name_index, namings), parts[1]
        for name in (d.name for d in differences if d.name in chosen):
            lengths = [len(torch.atleast_1d(side[name])) for side in sides if name in side]
            if not all(start < stop <= min(lengths) for start, stop in rows.runs):
                raise PlanError(
                    f"--frozen {glob}: {name} has only rows [0:{min(lengths)}] to compare. "
                    "Choose among those."
                )
            old, new = (look_up(rows.key(name), side) for side in sides)
            found.append(compare_one(rows.key(name), old, new, statistic=False))
    return found + [d for d in differences if d.name in whole and not _is_derived(d)]


def _is_derived(difference: Difference) -> bool:
    """Return whether this is a buffer that some versions of a library store, and others compute."""
    return difference.status.startswith("only") and difference.name.endswith(_DERIVED)


def _verdict(
    selected: Sequence[Difference], broken: Sequence[Difference], unknown: Sequence[Difference]
) -> list[str]:
    lines = []
    if broken:
        lines.append(f"BREACH: frozen, yet changed: {some(d.name for d in broken)}.")
        lines.append(f"Among the frozen: {summarise(selected)}")
    if unknown:
        grown = any(d.status == "reshaped" for d in unknown)
        lines.append(
            f"NOT COMPARED: {some(d.name for d in unknown)} is in one file only, or has another "
            f"shape. Narrow --frozen{', or name rows as in NAME[0:10]' * grown}."
        )
        if not broken and len(selected) > len(unknown):
            lines.append(
                f"The other {len(selected) - len(unknown)} selected tensors are unchanged."
            )
    if selected and not lines:
        kept = "value exactly" if any(d.note for d in selected) else "bit"
        lines.append(f"Frozen: all {len(selected)} selected tensors kept every {kept}.")
    return lines


def _followed(naming: Naming, renamed: Mapping[str, str]) -> Naming:
    names = {own: renamed.get(common, common) for own, common in naming.names.items()}
    return naming._replace(names=names)


def _with_ties(tensors: Mapping[str, Tensor], ties: Mapping[str, str]) -> Mapping[str, Tensor]:
    """Add the other names of tensors that this side stores only once."""
    sources = {name: name for name in tensors} | dict(ties)
    return StoredTensors({name: partial(tensors.__getitem__, at) for name, at in sources.items()})


def _renamed(tensors: Mapping[str, Tensor], naming: Naming) -> Mapping[str, Tensor]:
    read = tensors.__getitem__
    return StoredTensors({common: partial(read, own) for own, common in naming.names.items()})


def _chosen(glob: str, name_index: NameIndex, namings: Sequence[Naming]) -> set[str]:
    """Resolve a selector, which may spell names as they are compared, or as either file does."""
    common = namings[0].names | namings[1].names
    if any(naming.dropped for naming in namings):
        short = {
            _without_prefixes(own, naming.dropped): name
            for naming in namings
            for own, name in naming.names.items()
        }
        with suppress(PlanError):
            chosen = select(glob).resolve(NameIndex.of_keys([*short, *common.values()]))
            return {short.get(name, name) for name in chosen}
    return {common.get(name, name) for name in select(glob).resolve(name_index)}


def _without_prefixes(name: str, prefixes: Sequence[str]) -> str:
    for prefix in prefixes:
        name = name.replace(prefix, "", 1)
    return name
