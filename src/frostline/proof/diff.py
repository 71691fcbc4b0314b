"""Say what changed between two sets of tensors, down to a single bit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from frostline.codecs.tensor_bytes import raw_bytes

Status = Literal["same", "changed", "shrunk", "reshaped", "only_in_a", "only_in_b"]


@dataclass(frozen=True)
class Difference:
    name: str
    status: Status
    statistic: bool
    elements: int
    changed: int = 0
    """Elements whose bytes differ."""
    largest: float | None = None
    """The largest change of an element, among those that are finite on both sides."""
    relative: float | None = None
    """The norm of the change over the norm of the first tensor."""
    factor: float | None = None
    """If every element shrank by one factor, as weight decay makes them: that factor."""
    note: str = ""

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
        forms = (f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}" for t in (a, b))
        return Difference(name, "reshaped", statistic, count, note=" became ".join(forms))
    if torch.equal(raw_bytes(a), raw_bytes(b)):
        return Difference(name, "same", statistic, count)
    flipped = (raw_bytes(a) ^ raw_bytes(b)).view(count, -1)
    changed = int(flipped.any(1).sum())
    notes = []
    if changed == 1 and sum(byte.bit_count() for byte in flipped[flipped != 0].tolist()) == 1:
        notes.append("a single flipped bit")
    old, new = (_real(t) for t in (a, b))
    finite = old.isfinite() & new.isfinite()
    if not finite.all():
        notes.append(
            f"NaN or infinite: {int((~old.isfinite()).sum())} before, "
            f"{int((~new.isfinite()).sum())} after"
        )
        old, new = old[finite], new[finite]
    change = new - old
    largest = float(change.abs().max()) if len(change) else None
    relative = float(change.norm() / old.norm()) if old.any() else None
    factor = None
    if a.is_floating_point() and finite.all() and not statistic:
        factor = _shrink_factor(old, new, torch.finfo(a.dtype).eps)
    status: Status = "changed" if factor is None else "shrunk"
    note = ", ".join(notes)
    return Difference(name, status, statistic, count, changed, largest, relative, factor, note)


def summarise(differences: Collection[Difference]) -> str:
    moved = [d for d in differences if d.status in ("changed", "shrunk", "reshaped")]
    lone = sum(d.status.startswith("only") for d in differences)
    shared = len(differences) - lone
    rest = f" {lone} more are in one file only." if lone else ""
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


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def _shrink_factor(old: Tensor, new: Tensor, eps: float) -> float | None:
    """Decay scales all elements alike, give or take the rounding of its many small steps."""
    live = int(old.count_nonzero())
    if live < 2 or int((old != new).sum()) <= live / 2:
        return None
    factor = float(old @ new / (old @ old))
    if not 0 < factor < 1 or bool((new.abs() > old.abs()).any()):
        return None
    scatter = float((new - factor * old).norm() / old.norm())
    return factor if scatter <= max(0.02 * min(factor, 1 - factor), 4 * eps) else None
