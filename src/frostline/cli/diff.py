"""The command `diff`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from frostline.cli.output import Output
from frostline.codecs.columns import table
from frostline.codecs.tensor_files import StoredTensors
from frostline.errors import FormatError, PlanError, some
from frostline.plan.model_index import NameIndex, NoModelError
from frostline.plan.rows import look_up, split_key
from frostline.plan.selector_syntax import parse_flag
from frostline.plan.selectors import Selector
from frostline.proof.diff import Difference, compare, compare_one, summarise
from frostline.proof.names import is_derived
from frostline.proof.prefixes import Naming, align
from frostline.proof.renames import find_renamed, find_tied
from frostline.sources.comparing import STATISTICS
from frostline.sources.outlines import chosen_in_model
from frostline.sources.published import Weights, find_weights
from frostline.sources.weight_pairs import OpenAdapter, open_pair

_OTHER_BASE = "at most, since the run's ledger has another digest"


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]
    tensors: tuple[Mapping[str, Tensor], Mapping[str, Tensor]]
    name_index: NameIndex
    namings: tuple[Naming, Naming]
    renamed: dict[str, str]
    ties: dict[str, str]
    adapter: OpenAdapter | None
    notes: list[str]
    """These lines say how the two sides were read and paired."""


def compare_weights(a: Weights, b: Weights, net: Path | None) -> Comparison:
    ((old, new), name_index, may_omit_ties), adapter = open_pair(a, b, net)
    namings = align(list(old), list(new))
    renamed = find_renamed(*map(_renamed, (old, new), namings))
    namings = namings[0], _followed(namings[1], renamed)
    old, new = map(_renamed, (old, new), namings)
    tied = (find_tied(old, new), find_tied(new, old)) if may_omit_ties else ({}, {})
    old, new = _with_ties(old, tied[1]), _with_ties(new, tied[0])
    statistics = {name for name in (*old, *new) if name.rpartition(".")[2] in STATISTICS}
    differences = compare(old, new, statistics)

    notes = []
    for side, naming in zip((a, b), namings, strict=True):
        if not side.revision and side.file != Path(side.name):
            notes.append(f"{side.name} stands for {side.file}.")
        if naming.dropped:
            prefixes = " and ".join(f'"{prefix}"' for prefix in naming.dropped)
            notes.append(f"Names in {side.name} are compared without {prefixes}.")
    if adapter:
        differences = _with_causes(differences, adapter)
        notes += _about(adapter, b if adapter.weights is a else a)
    if renamed:
        notes.append(f"Renamed: {some((f'{was} as {now}' for now, was in renamed.items()), 2)}.")
    if ties := tied[0] | tied[1]:
        pairs = (f"{name} to {other}" for name, other in ties.items())
        notes.append(f"Tied, and stored once in one file: {some(pairs, 2)}.")
    for status, side in (("only_in_a", a), ("only_in_b", b)):
        if lone := [d.name for d in differences if d.status == status]:
            notes.append(f"Only in {side.name}: {some(lone)}")
    return Comparison(differences, (old, new), name_index, namings, renamed, ties, adapter, notes)


def _with_causes(differences: Sequence[Difference], adapter: OpenAdapter) -> list[Difference]:
    """Say how the adapter changes a tensor, or that its run had other values to begin with."""
    causes, found = adapter.merged.causes, []
    for d in differences:
        if d.name in adapter.different and d.status == "same":
            d = replace(d, status="changed", changed=d.elements, note=_OTHER_BASE)
        elif d.name in causes and d.status in ("same", "changed", "shrunk"):
            note = causes[d.name] if d.changed else ""
            d = replace(d, status="changed" if d.changed else "same", factor=None, note=note)
            if not adapter.config:  # The scale is in the config.
                d = replace(d, largest=None, relative=None)
        found.append(d)
    return found


def _about(adapter: OpenAdapter, base: Weights) -> list[str]:
    lines = [f"{adapter.weights.name} is an adapter, and is compared as merged into {base.name}."]
    if named := adapter.config.get("base_model_name_or_path"):
        lines.append(f"It names its base as {named}.")
    elif adapter.config:
        lines.append("It does not name its base, so this may not be the one that it was made for.")
    if unfit := adapter.merged.unfit:
        lines.append(
            f"It does not fit: the model has no layer of the right shape for {some(unfit, 2)}."
        )
    if unknown := adapter.merged.unknown:
        lines.append(f"What it does to {some(unknown, 2)} cannot be worked out. Merge it first.")
    return lines


def diff(a: Path, b: Path, net: Path | None, frozen: Sequence[str]) -> Output:
    sides = find_weights(a), find_weights(b)
    found = compare_weights(*sides, net)
    differences, namings = found.differences, found.namings
    if found.adapter and found.adapter.merged.unfit:
        raise FormatError(
            f"{found.adapter.weights.name}: this adapter does not fit the other model, which has "
            f"no layer of the right shape for {some(found.adapter.merged.unfit, 2)}. Give its "
            f"base, {found.adapter.config.get('base_model_name_or_path') or 'as it was trained'}."
        )
    moved = [d for d in differences if d.status != "same" and not d.status.startswith("only")]
    lines = [table([(d.name, d.describe()) for d in moved], "<<"), ""] if moved else []
    lines += [f"{side.name} is revision {side.revision}." for side in sides if side.revision]
    lines += [*found.notes, summarise(differences)]

    def choose(text: str) -> set[str]:
        selector = parse_flag(text)
        try:
            return _chosen(selector, found.name_index, namings)
        except NoModelError:
            shared = (d.name for d in differences if not d.status.startswith("only"))
            return chosen_in_model(selector, sides, net, shared)

    selected = _selected(frozen, differences, found.tensors, choose)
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
        "renamed": {was: now for now, was in found.renamed.items()},
        "tied": found.ties,
        "revisions": {"a": sides[0].revision, "b": sides[1].revision},
        "tensors": [asdict(d) for d in differences],
    }
    return Output("\n".join(lines), facts, ok=not broken and not unknown)


def _selected(
    globs: Sequence[str],
    differences: Sequence[Difference],
    sides: tuple[Mapping[str, Tensor], Mapping[str, Tensor]],
    choose: Callable[[str], set[str]],
) -> list[Difference]:
    """Return the differences of what `--frozen` selects: whole tensors, or rows of one."""
    whole, found = set[str](), []
    for glob in globs:
        if (parts := split_key(glob)) is None:
            whole |= choose(glob)
            continue
        chosen, rows = choose(parts[0]), parts[1]
        for name, note in ((d.name, d.note) for d in differences if d.name in chosen):
            lengths = [len(torch.atleast_1d(side[name])) for side in sides if name in side]
            if not all(start < stop <= min(lengths) for start, stop in rows.runs):
                raise PlanError(
                    f"--frozen {glob}: {name} has only rows [0:{min(lengths)}] to compare. "
                    "Choose among those."
                )
            old, new = (look_up(rows.key(name), side) for side in sides)
            new = None if note == _OTHER_BASE else new  # A digest does not show which rows differ.
            found.append(compare_one(rows.key(name), old, new, statistic=False))
    return found + [d for d in differences if d.name in whole and not _is_derived(d)]


def _is_derived(difference: Difference) -> bool:
    return difference.status.startswith("only") and is_derived(difference.name)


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


def _chosen(selector: Selector, name_index: NameIndex, namings: Sequence[Naming]) -> set[str]:
    """Resolve a selector, which may spell names as they are compared, or as either file does."""
    common = namings[0].names | namings[1].names
    if any(naming.dropped for naming in namings):
        short = {
            _without_prefixes(own, naming.dropped): name
            for naming in namings
            for own, name in naming.names.items()
        }
        with suppress(PlanError):
            chosen = selector.resolve(NameIndex.of_keys([*short, *common.values()]))
            return {short.get(name, name) for name in chosen}
    return {common.get(name, name) for name in selector.resolve(name_index)}


def _without_prefixes(name: str, prefixes: Sequence[str]) -> str:
    for prefix in prefixes:
        name = name.replace(prefix, "", 1)
    return name
