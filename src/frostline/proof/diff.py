"""Say what changed between two sets of tensors, down to a single bit.

One pair of tensors is open at a time, and it is read and compared in slices.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from frostline.tensors.raw_bytes import raw_bytes
from frostline.tensors.slices import slices

Status = Literal["same", "changed", "shrunk", "reshaped", "only_in_a", "only_in_b"]


@dataclass(frozen=True)
class Difference:
    name: str
    status: Status
    statistic: bool
    elements: int
    changed: int = 0
    """This counts the elements whose bytes differ."""
    largest: float | None = None
    """This is the largest change of an element, among those that are finite on both sides."""
    relative: float | None = None
    """This is the norm of the change, divided by the norm of the first tensor."""
    factor: float | None = None
    """This is set if every element shrank by one factor, as under weight decay."""
    note: str = ""
    shared_rows: int = 0
    """If only the number of rows differs, this many were compared."""

    def describe(self) -> str:
        if self.status == "shrunk" and self.factor is not None:
            return (
                f"uniform shrink by {1 - self.factor:.3g} (weight decay), factor {self.factor:.7f}"
            )
        if self.status != "changed":
            return self.note or self.status
        parts = [f"{self.changed:,} of {self.elements:,} values", self.note]
        if self.largest:
            parts.append(f"largest {self.largest:.3g}")
        if self.relative:
            parts.append(f"relative {self.relative:.3g}")
        return ", ".join(part for part in parts if part)


def compare(
    a: Mapping[str, Tensor], b: Mapping[str, Tensor], statistics: Collection[str]
) -> list[Difference]:
    names = dict.fromkeys([*a, *b])
    return [compare_one(name, a.get(name), b.get(name), name in statistics) for name in names]


def compare_one(name: str, a: Tensor | None, b: Tensor | None, statistic: bool) -> Difference:
    if a is None:
        assert b is not None
        return Difference(name, "only_in_b", statistic, b.numel(), note="only in the second file")
    count = a.numel()
    if b is None:
        return Difference(name, "only_in_a", statistic, count, note="only in the first file")
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return _compare_mismatched(name, a, b, statistic)
    return _compare_as(a.dtype, name, a, b, statistic)


def compare_cast(tensor: Tensor, dtype: torch.dtype) -> tuple[bool, str]:
    """Return whether the tensor has the same values in this type, and a note on the change."""
    if dtype == tensor.dtype:
        return True, ""
    before, after = (str(kind).removeprefix("torch.") for kind in (tensor.dtype, dtype))
    if any(compare_one("", part, part.to(dtype), True).changed for part in slices(tensor)):
        return False, f"rounded to {after}"
    return True, f"{before} became {after}"


def _compare_as(dtype: torch.dtype, name: str, a: Tensor, b: Tensor, statistic: bool) -> Difference:
    pair, count = _Pair(a, b, dtype), a.numel()
    changed, is_one_bit = pair.changed()
    if not changed:
        return Difference(name, "same", statistic, count)
    notes = ["a single flipped bit"] if is_one_bit else []
    sums = _Sums()
    for old, new in pair.values():
        sums.add(old, new)
    if not sums.is_finite:
        notes.append(f"NaN or infinite: {sums.nonfinite_old} before, {sums.nonfinite_new} after")
    relative = math.sqrt(sums.change_squares / sums.old_squares) if sums.old_squares else None
    factor = None
    if a.is_floating_point() and sums.is_finite and not statistic:
        factor = _shrink_factor(pair, sums, torch.finfo(dtype).eps)
    status: Status = "changed" if factor is None else "shrunk"
    note = ", ".join(notes)
    return Difference(name, status, statistic, count, changed, sums.largest, relative, factor, note)


def _compare_mismatched(name: str, a: Tensor, b: Tensor, statistic: bool) -> Difference:
    """Compare the values across a change of precision, and the rows that both tensors have."""
    before, after = (str(t.dtype).removeprefix("torch.") for t in (a, b))
    note = f"{before} {list(a.shape)} became {after} {list(b.shape)}"
    mismatch = Difference(name, "reshaped", statistic, a.numel(), note=note)
    if (wide := _common_type(a, b)) is None:
        return mismatch
    if a.shape == b.shape:
        found = _compare_as(wide, name, a, b, statistic)
        note = f"{before} became {after}"
        if found.status != "same" and not _Pair(a, b, b.dtype).changed()[0]:
            return replace(found, status="changed", factor=None, note=f"rounded to {after}")
        return replace(found, note=", ".join(filter(None, (note, found.note))))
    if a.shape[:-1] == b.shape[:-1] == (1,):  # BART keeps its bias for each token in one row.
        a, b = a[0], b[0]
    if not (a.ndim and b.ndim and a.shape[1:] == b.shape[1:]):
        return mismatch
    rows = min(len(a), len(b))
    found = _compare_as(wide, name, a[:rows], b[:rows], statistic)
    kept = found.describe() if found.changed else "every value is the same"
    note = f"{note}; in rows [0:{rows}], {kept}"
    return replace(mismatch, changed=found.changed, note=note, shared_rows=rows)


def _common_type(a: Tensor, b: Tensor) -> torch.dtype | None:
    """Return a type that holds the values of both exactly, if they are numbers of one kind."""
    if any(t.is_quantized or t.is_complex() or t.layout != torch.strided for t in (a, b)):
        return None
    if a.dtype == b.dtype:
        return a.dtype
    if a.is_floating_point() != b.is_floating_point():
        return None
    if not a.is_floating_point():
        return torch.int64
    return torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32


def summarise(differences: Collection[Difference]) -> str:
    moved = [d for d in differences if d.status in ("changed", "shrunk", "reshaped")]
    unmatched = sum(d.status.startswith("only") for d in differences)
    shared = len(differences) - unmatched
    rest = f" {unmatched} more are in one file only." if unmatched else ""
    if unmatched and not shared:
        return f"None of the {unmatched} tensors has its name in both files, so none was compared."
    if not moved and (cast := sum(d.status == "same" and bool(d.note) for d in differences)):
        same = f"All {shared} tensors that both files hold have exactly the same values"
        return f"{same}, {cast} of them in another type.{rest}"
    if not moved:
        return f"All {shared} tensors that both files hold are identical, bit for bit.{rest}"
    shrunk = sum(d.status == "shrunk" for d in moved)
    statistics = sum(d.statistic for d in moved)
    kind = ""
    if statistics == len(moved):
        kind = " The change touches only statistics: normalisation ran in training mode."
    elif shrunk == len(moved):
        kind = " Every change is a uniform shrink: weight decay without a gradient."
    elif shrunk + statistics == len(moved):
        kind = " Nothing was learnt: the changes are a uniform shrink (decay) and statistics."
    elif shrunk:
        kind = f" Of those, {shrunk} show only a uniform shrink: weight decay without a gradient."
    return f"{len(moved)} of {shared} tensors changed.{kind}{rest}"


class _Pair:
    """Reads two tensors of one shape in slices, which it converts to one type."""

    def __init__(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> None:
        self._dtype = torch.float32 if a.is_quantized else dtype
        self._sides = a, b

    def changed(self) -> tuple[int, bool]:
        """Return how many elements differ in their bytes, and whether just one bit does."""
        count = bits = 0
        for old, new in self._slices():
            if not torch.equal(old, new):
                flipped = (old ^ new).view(-1, self._dtype.itemsize)
                count += int(flipped.any(1).sum())
                if count == 1:
                    bits = sum(byte.bit_count() for byte in flipped[flipped != 0].tolist())
        return count, count == bits == 1

    def values(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the slices in float64, with each complex number as two values."""
        real = self._dtype.to_real() if self._dtype.is_complex else self._dtype
        return ((old.view(real).double(), new.view(real).double()) for old, new in self._slices())

    def _slices(self) -> Iterator[tuple[Tensor, Tensor]]:
        old, new = (map(raw_bytes, slices(side, self._dtype)) for side in self._sides)
        return zip(old, new, strict=True)


@dataclass
class _Sums:
    """Counts the elements that are not finite, and sums over those that are on both sides."""

    nonfinite_old: int = 0
    nonfinite_new: int = 0
    largest: float | None = None
    old_squares: float = 0
    change_squares: float = 0
    product: float = 0
    nonzero: int = 0
    moved: int = 0
    grew: bool = False

    @property
    def is_finite(self) -> bool:
        return not (self.nonfinite_old or self.nonfinite_new)

    def add(self, old: Tensor, new: Tensor) -> None:
        if not (old.sum() + new.sum()).isfinite():
            was, now = old.isfinite(), new.isfinite()
            self.nonfinite_old += int((~was).sum())
            self.nonfinite_new += int((~now).sum())
            old, new = old[was & now], new[was & now]
        if len(change := new - old):
            self.largest = max(self.largest or 0.0, float(change.abs().max()))
        self.old_squares += float(old @ old)
        self.change_squares += float(change @ change)
        self.product += float(old @ new)
        self.nonzero += int(old.count_nonzero())
        self.moved += int(change.count_nonzero())
        self.grew = self.grew or bool((new.abs() > old.abs()).any())


def _shrink_factor(pair: _Pair, sums: _Sums, eps: float) -> float | None:
    """Return the one factor that scaled all elements, within the rounding of many small steps."""
    if sums.nonzero < 2 or sums.moved <= sums.nonzero / 2 or sums.grew or not sums.old_squares:
        return None
    if not 0 < (factor := sums.product / sums.old_squares) < 1:
        return None
    rest = sum(float((new - factor * old).square().sum()) for old, new in pair.values())
    scatter = math.sqrt(rest / sums.old_squares)
    return factor if scatter <= max(0.02 * min(factor, 1 - factor), 4 * eps) else None
