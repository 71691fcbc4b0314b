"""Work out how many items the loss of a batch is the mean of.

Batches that share an update give the gradient of one large batch only if each is weighted by that
number: its samples, its labelled tokens, or the sum of its class weights. The loss usually shows
it, because autograd keeps the size of each mean and the value of each divisor for the backward
pass. Where it does not, the labels or the samples are counted.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline._torch_compat import saved_value, tree_leaves
from frostline.data.pipeline import Batch
from frostline.data.transforms.tokens import NO_LABEL
from frostline.errors import TrainingError, warn
from frostline.run.job import BatchWeight
from frostline.tensors.transfers import host_copy, to_device

_MEAN, _SUM = 1, 2
_LINEAR = ("Add", "Sub", "Rsub", "Mul", "Neg", "ToCopy", "View", "Squeeze", "Clone", "Stack")
_MOST_NODES = 2000


class _Count(NamedTuple):
    items: float
    divisors: list[float]
    """The loss divides by all of these. Each must stay the same, or grow with the items."""
    sizes: list[float]
    """The count might also have been one of these, if the loss does not show it."""
    lengths: tuple[int, ...] = ()
    """A count is in doubt if it stays the same while these lengths of the targets change."""


class ItemCounter:
    """Counts a batch's items, and warns once if the batches leave that open to doubt."""

    def __init__(self) -> None:
        self._first: dict[tuple[int, int], _Count] = {}
        self._has_warned = False

    def __call__(self, batch: Batch, outputs: Any, loss: Tensor, is_shared: bool) -> float:
        if not is_shared and seems_finite(loss):
            return batch.size or 1
        now = _count(batch, outputs, loss)
        if is_shared and now.items and not self._has_warned:
            first = self._first.setdefault((len(now.divisors), len(now.sizes)), now)
            if not _are_consistent(first, now):
                self._has_warned = True
                warn(
                    "fit cannot tell how many items each batch's loss is the mean of, and the "
                    "batches differ, so an update may not equal that of one large batch. Say it "
                    "with batch_weight=lambda outputs, targets: ..., which returns that number."
                )
        return now.items


def seems_finite(loss: Tensor) -> bool:
    """Return whether the loss is finite. One on an accelerator is looked at only later."""
    return not loss.is_cpu or math.isfinite(loss.detach())


def user_batch_weight(function: Callable[[Any, Any], Any]) -> BatchWeight:
    """Adapt the user's `batch_weight(outputs, targets)`."""

    def weigh(batch: Batch, outputs: Any, loss: Tensor, is_shared: bool) -> float:
        count = function(outputs, to_device(batch.targets, loss.device))
        count = count.item() if hasattr(count, "item") and not count.shape else count
        if not isinstance(count, int | float) or not 0 <= count < math.inf:
            raise TrainingError(
                f"batch_weight gave {count!r} for {batch.origin}. Return one number, 0 or more."
            )
        return count

    return weigh


def items_shown(loss: Tensor, samples: int) -> float | None:
    """Return how many items the loss is the mean of, if its last operations show that."""
    terms = _loss_terms(loss, (), samples)
    over_labels = [term for term in terms if term.is_over_labels]
    is_known = terms and all(term.items is not None for term in terms)
    return (over_labels or terms)[0].items if over_labels or is_known else None


def _count(batch: Batch, outputs: Any, loss: Tensor) -> _Count:
    terms = _loss_terms(loss, _tensors(outputs), batch.size)
    known = [term for term in terms if term.items is not None]
    divisors = [value for term in known for value in (term.items or 0, term.other_divisor)]
    if over_labels := [term for term in known if term.is_over_labels]:
        return _Count(over_labels[0].items or 0, divisors, [])
    if known and len(known) == len(terms):
        is_sure = all(term.is_over_items for term in terms)
        lengths = () if is_sure else tuple(len(t) for t in _tensors(batch.targets) if t.ndim)
        return _Count(known[0].items or 0, divisors, [], lengths)
    labels = batch.targets.get("labels") if isinstance(batch.targets, Mapping) else batch.targets
    if isinstance(labels, Tensor) and labels.dtype in (torch.int64, torch.int32) and labels.ndim:
        return _Count(int((labels != NO_LABEL).sum()), divisors, [batch.size])
    sized = _tensors(batch.targets) or _tensors((batch.inputs.args, batch.inputs.kwargs))[:1]
    return _Count(batch.size, divisors, [tensor.numel() for tensor in sized])


def _are_consistent(first: _Count, now: _Count) -> bool:
    def grows_alike(before: float, after: float) -> bool:
        return math.isclose(after * first.items, before * now.items, rel_tol=1e-4)

    lengths = list(zip(first.lengths, now.lengths, strict=False))
    if first.items == now.items and lengths and all(a != b for a, b in lengths):
        return False
    divisors = zip(first.divisors, now.divisors, strict=True)
    return all(a == b or grows_alike(a, b) for a, b in divisors) and all(
        map(grows_alike, first.sizes, now.sizes)
    )


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _Term(NamedTuple):
    """Describes one of the values that a loss adds up."""

    items: float | None
    """The term is the mean of this many items, up to a constant factor. None means unknown."""
    other_divisor: float = 1
    """The mean was divided by this afterwards."""
    is_over_labels: bool = False
    is_over_items: bool = True
    """This is false for a plain `mean()` or `sum()`, which may run over classes and not items."""


def _loss_terms(loss: Tensor, outputs: Sequence[Tensor], samples: int) -> list[_Term]:
    """Return the terms that depend on the `outputs`, and so not a penalty on the weights."""
    ends = {output.grad_fn for output in outputs} - {None}
    found = list(_walk(loss.grad_fn, samples))
    return [term for node, term in found if _reaches(node, ends)] or [term for _, term in found]


def _walk(root: Any, samples: int) -> Iterator[tuple[Any, _Term]]:
    """Follow single values back to the operations that reduced a batch to them."""
    waiting, seen = list[tuple[Any, float | None]]([(root, None)]), set[object]()
    for node, divisor in waiting:
        if node is None or node in seen or len(seen) == _MOST_NODES:
            continue
        seen.add(node)
        kind, sources = _op_name(node), _sources(node)
        if _is_over_samples(node, samples):
            yield node, _Term(samples, divisor or 1)
        elif (value := _constant_divisor(node)) is not None:
            waiting.append((sources[0], (divisor or 1) * value))
        elif kind in _LINEAR or kind == "Div" or _joins_losses(node):
            waiting += [(source, divisor) for source in sources]
        elif kind in ("Mean", "Sum"):
            yield node, _reduction(node, divisor)
        else:
            yield node, _builtin_loss(node, divisor)


def _is_over_samples(node: Any, samples: int) -> bool:
    """Return whether this is the mean of losses that were computed for one sample at a time."""
    kind, (source, *_) = _op_name(node), _sources(node) or [None]
    if kind == "Mean" and _op_name(source) == "Stack":
        return len(_sources(source)) == samples == saved_value(node, "self_sym_numel")
    if _constant_divisor(node) != samples:
        return False
    for _ in range(samples - 1):
        source = _sources(source)[0] if _op_name(source) == "Add" else None
    return _op_name(source) == "Add" and not all(_sources(source))  # Python's `sum` starts from 0.


def _joins_losses(node: Any) -> bool:
    """Return whether a reduction takes finished losses, as `loss.mean()` may."""
    if _op_name(node) not in ("Mean", "Sum"):
        return False
    source, sizes = _sources(node)[0], tuple(saved_value(node, "self_sym_sizes"))
    return not sizes or (_op_name(source) == "Stack" and sizes == (len(_sources(source)),))


def _reduction(node: Any, divisor: float | None) -> _Term:
    """Read a row of sums and means, such as `mean(0).sum()`, and the weights just before it."""
    averaged, left, size = 1.0, 1, 1
    has_mean = False
    while _op_name(node) in ("Mean", "Sum"):
        size = math.prod(saved_value(node, "self_sym_sizes"))
        if _op_name(node) == "Mean":
            averaged, has_mean = averaged * size / (left or 1), True
        node, left = _sources(node)[0], size
    while _op_name(node) in ("Neg", "ToCopy"):
        node = _sources(node)[0]
    if (masked := _masked_count(node, size, averaged)) is not None:
        return _Term(masked, divisor or 1)
    if not has_mean:
        inner = _constant_divisor(node)
        return _Term(divisor if inner is None else inner * (divisor or 1), is_over_items=False)
    term = _mean_of(averaged, divisor or 1)
    is_selected = _op_name(node) in ("Index", "MaskedSelect") or term.items != averaged
    return term._replace(is_over_items=is_selected)


def _mean_of(size: float, divisor: float) -> _Term:
    """Return a mean's term. Divided by the share of values that count, it is the mean of those."""
    count = size * divisor
    is_share = divisor < 1 and math.isclose(count, round(count), abs_tol=1e-6 * size)
    return _Term(round(count)) if is_share else _Term(size, divisor)


def _masked_count(node: Any, size: int, averaged: float) -> float | None:
    """Count the values under a mask that was scaled so that their weights add up to 1."""
    scale = _constant_divisor(node)
    node = node if scale is None else _sources(node)[0]
    if _op_name(node) != "Mul" or all(_sources(node)):
        return None
    mask = saved_value(node, "other" if _sources(node)[0] else "self")
    if not isinstance(mask, Tensor) or not mask.ndim or not mask.any():
        return None
    count = int(mask.count_nonzero()) * size / mask.numel()
    weights = mask[mask != 0].cpu().double() * count / averaged / (scale or 1)
    rounding = torch.finfo(mask.dtype).eps if mask.is_floating_point() else 0
    return count if (weights - 1).abs().max() < 1e-5 + rounding else None


def _builtin_loss(node: Any, divisor: float | None) -> _Term:
    """Read one of PyTorch's own losses, or give up on any other operation."""
    kind, reduction = _op_name(node), saved_value(node, "reduction")
    is_over_labels = kind.startswith("NllLoss")
    if reduction == _SUM and divisor is not None:
        return _Term(divisor, is_over_labels=is_over_labels, is_over_items=False)
    if reduction != _MEAN:
        return _Term(None)
    divisor = divisor or 1
    if is_over_labels:
        return _Term(_total_weight(node), divisor, is_over_labels=True)
    is_elementwise = not kind.startswith("Multi")
    return _mean_of(
        saved_value(node, "self").numel() if is_elementwise else len(saved_value(node, "target")),
        divisor,
    )


def _total_weight(node: Any) -> float:
    """Return what a cross-entropy has divided by. Targets that the host has are counted there."""
    target = saved_value(node, "target")
    is_counted = not target.is_cpu and saved_value(node, "weight") is None
    if is_counted and (original := host_copy(target)) is not None:
        ignored = (saved_value(node, "ignore_index") + 2**63) % 2**64 - 2**63  # It is unsigned.
        return float((original != ignored).sum())
    return float(saved_value(node, "total_weight"))


def _constant_divisor(node: Any) -> float | None:
    """Return the one number that a division is by, if that has no gradient."""
    if _op_name(node) != "Div" or any(_sources(node)[1:]):
        return None
    value = saved_value(node, "other")
    return None if isinstance(value, Tensor) and value.numel() != 1 else float(value)


def _reaches(node: Any, ends: set[Any]) -> bool:
    waiting, seen = [node], {node}
    for current in waiting:
        if current in ends or len(seen) > _MOST_NODES:
            return True
        new = [source for source in _sources(current) if source and source not in seen]
        seen.update(new)
        waiting += new
    return False


def _op_name(node: Any) -> str:
    """Return the name of one of PyTorch's own operations, and nothing for a user's function."""
    name, found, number = type(node).__name__.rpartition("Backward")
    return name if found and number.isdigit() else ""


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions]
