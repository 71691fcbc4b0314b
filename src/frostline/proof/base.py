"""Hold the digests in a run's ledger against the tensors of a published model.

A tensor is held to the published values for as long as it is frozen and has never trained. The
run's own files are read only to look closer at a mismatch, such as an embedding that has grown, and
only a tensor that has the ledger's digest is believed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from frostline.plan.rows import look_up, split_key
from frostline.proof.diff import compare_cast, compare_one
from frostline.proof.ledger import Entry
from frostline.proof.names import REPLACED, is_added, is_derived, is_head, pair_names
from frostline.proof.renames import Side, is_varied, pair_by_values
from frostline.tensors.digests import digest, joint_digest
from frostline.tensors.slices import slices

Status = Literal["same", "different", "new", "not_compared"]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ROWS = re.compile(r"(?:^\w*Embedding\(|\bout_features=)(\d+)")


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    """This is about the values that the tensor had before it first trained."""
    note: str = ""
    published: str | None = None
    """The published model has the tensor under this name."""
    frozen: bool = False
    """The tensor was frozen from the start, throughout or until it first trained."""
    moved: bool = False


class Digests:
    """Reads what one attempt's entries say of each tensor, or of frozen rows of one."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.first: dict[str, str] = {}
        self.last: dict[str, str] = {}
        self.frozen: dict[str, set[str]] = defaultdict(set)
        free_since: dict[str, int] = {}
        for entry in entries:
            step: int = entry["step"]
            for key, sha256 in entry["frozen"].items():
                # Rows that are frozen later may have trained as a part of their whole tensor.
                since = free_since.get(key, free_since.get(_whole(key), step))
                if since == step or (key in self.frozen and key not in free_since):
                    self.frozen[key].add(sha256)
            free_since = dict.fromkeys(entry["free"], step) | free_since
            self.last |= entry["frozen"] | entry["free"]
            self.first = self.last | self.first

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(map(_whole, self.first)))


@dataclass(frozen=True)
class RunFiles:
    open: Callable[[], Sequence[Mapping[str, Tensor]]]
    layers: Mapping[str, str]
    """This is the run's record of how each module prints."""

    def values(self, key: str, sha256: str) -> Tensor | None:
        found = (look_up(key, file) for file in self.open())
        return next((t for t in found if t is not None and digest(t) == sha256), None)

    def rows(self, name: str) -> int | None:
        if printed := _ROWS.search(self.layers.get(name.rpartition(".")[0], "")):
            return int(printed[1])
        return next((len(torch.atleast_1d(f[name])) for f in self.open() if name in f), None)


def hold(digests: Digests, base: Mapping[str, Tensor], files: RunFiles) -> list[Finding]:
    pairs, findings = _pair(digests, base), []
    # A quantised weight has parts, such as `weight.absmax` or `SCB`, that a plain one lacks.
    lone = (name for name in digests.names if name not in pairs)
    quantised = {re.sub(r"\.(weight\..+|SCB)$", ".weight", name) for name in lone}
    # A module that is shared prints only under its first name.
    owners = {sha256: key for key, sha256 in reversed(digests.first.items())}
    for key, first in digests.first.items():
        name, is_frozen = _whole(key), key in digests.frozen
        status: Status
        if name not in pairs:
            if is_derived(name):
                continue
            status = "not_compared" if is_frozen and not is_added(name) else "new"
            note = "the published model has no such tensor"
        else:
            published = look_up(key, {name: base[pairs[name]]})
            assert published is not None
            held = digests.frozen.get(key, [first])
            each = [_match(key, owners[first], sha256, published, files) for sha256 in held]
            status, note = next((found for found in each if found[0] != "same"), each[0])
            if status == "different" and name in quantised:
                status, note = "not_compared", "quantised in the run"
            elif status == "different" and is_head(name):
                is_in_use = is_frozen and REPLACED not in name
                status = "different" if is_in_use else "new"
                note = f"{note}; this head may have been drawn anew"
        moved = digests.last[key] != first
        findings.append(Finding(key, status, note, pairs.get(name), is_frozen, moved))
    return findings


def shows_descent(findings: Iterable[Finding], base: Mapping[str, Tensor]) -> bool:
    """Return whether any of these is equal in more than the zeros or ones that all models have."""
    same = (f.published for f in findings if f.status == "same")
    return any(name is not None and is_varied(base[name]) for name in same)


def _match(
    key: str, owner: str, sha256: str, published: Tensor, files: RunFiles
) -> tuple[Status, str]:
    if not published.numel() and split_key(key):
        return "new", "rows that the published model does not have"
    for dtype, cast_digest in _digests_of_casts(published):
        if cast_digest == sha256:
            is_exact, note = compare_cast(published, dtype)
            return "same" if is_exact else "different", note
    values, rows = files.values(key, sha256), split_key(key)
    count = len(rows[1].index) if rows else files.rows(key) or files.rows(owner)
    is_resized = count not in (None, len(torch.atleast_1d(published)))
    found = compare_one(key, published, values, statistic=False)
    if found.shared_rows and not found.changed:
        return "same", found.note
    if is_resized and is_head(key):
        return "new", f"a head of {count} rows, where the published one has {len(published)}"
    if values is not None:
        return "different", found.describe()
    if count and count > len(published):  # Under an adapter, a table grows by rows of zeros.
        zeros = published.new_zeros(count - len(published), *published.shape[1:])
        if any(grown == sha256 for _, grown in _digests_of_casts(published, zeros)):
            return "same", f"the {len(published)} published rows, and {len(zeros)} new rows"
    if is_resized:
        return "not_compared", (
            f"it has {count} rows, not {len(published)}, and the run keeps only their joint digest"
        )
    return "different", "its digest differs"


def _digests_of_casts(tensor: Tensor, *more_rows: Tensor) -> Iterator[tuple[torch.dtype, str]]:
    """Yield the tensor's digest in its own type, and then in each other that it may be held in."""
    for dtype in dict.fromkeys([tensor.dtype, *_FLOATS * tensor.is_floating_point()]):
        if dtype == tensor.dtype and not more_rows:
            yield dtype, digest(tensor)
        else:
            parts = (part for rows in (tensor, *more_rows) for part in slices(rows, dtype))
            yield dtype, joint_digest(parts)


def _pair(digests: Digests, base: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the published name of each tensor that has one: by name, by values, or by a tie."""
    names, first = digests.names, digests.first
    pairs, known = pair_names(base, names), set(first.values())

    def content(name: str) -> object:
        found = _digests_of_casts(base[name]) if is_varied(base[name]) else ()
        return next((sha256 for _, sha256 in found if sha256 in known), object())

    lone = [n for n in names if n not in pairs and not is_derived(n) and not is_added(n)]
    taken = set(pairs.values())
    old = Side([name for name in base if name not in taken], content)
    pairs |= pair_by_values(old, Side(lone, lambda name: first.get(name, object())))
    by_digest = {first[name]: pairs[name] for name in names if name in pairs and name in first}
    for name in names:
        twin = by_digest.get(first.get(name, ""))
        # A block that copies another is not tied to it.
        is_block = re.search(r"\.\d+\.", name)
        if name not in pairs and twin and not is_block and is_varied(base[twin]):
            pairs[name] = twin
    return pairs


def _whole(key: str) -> str:
    return parts[0] if (parts := split_key(key)) else key
