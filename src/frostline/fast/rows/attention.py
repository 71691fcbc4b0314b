"""Attention for some of the queries, over the keys that those can see.

The rows are put back into padded batches for PyTorch's kernel. Samples of like length share one.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frostline._torch_compat import safe_softmax
from frostline.fast.kernels import attention
from frostline.fast.rows import hashes
from frostline.fast.rows.hashes import Hashes
from frostline.fast.rows.node import Context, Kernel, RowNode, RowOperation
from frostline.fast.rows.operations import dropout_factors
from frostline.fast.rows.row_sets import Numbers, Rows, RowSets
from frostline.fast.rows.visibility import Visibility
from frostline.tensors.transfers import send

# Both costs are in pairs of a query and a key.
_COST_OF_A_ROW = 8
_COST_OF_A_CALL = 2000
_VECTOR = 16  # Kernels sum fewer values than this in another order.


@dataclass
class _Bucket:
    """Holds the samples of one call. The last query and key of each are repeated as padding."""

    samples: Numbers
    queries: Numbers
    """These are the rows of each sample's queries."""
    keys: Numbers
    """These are the positions of each sample's keys."""
    is_query: Any
    is_key: Any
    visibility: Visibility
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def allowed(self) -> Any:
        starts, stops = (
            a[self.queries, None] for a in (self.visibility.starts, self.visibility.stops)
        )
        keys = self.keys[:, None]
        return (keys >= starts) & (keys < stops) & self.is_key[:, None]

    @cached_property
    def is_causal(self) -> bool:
        below = np.tri(*self.allowed.shape[1:], dtype=np.bool_)
        return bool((self.allowed == below)[self.is_query].all())

    @cached_property
    def hides_all(self) -> bool:
        """Return whether some query sees no key."""
        return not self.allowed.any(2).all()

    @cached_property
    def mask(self) -> Tensor | None:
        """Return the ranges as a mask to add, which all layers then share."""
        if self.allowed.all():
            return None
        hidden = send(torch.from_numpy(~self.allowed[:, None]), self.device)
        return torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, -math.inf)

    def part_of(self, pairs: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return this bucket's part of a tensor that broadcasts to `[batch, heads, query, key]`."""
        samples, _, queries, keys = shape
        pairs = pairs[(None,) * (4 - pairs.ndim)].expand(samples, -1, queries, keys)
        rows = self.samples[:, None], self.queries % queries
        sample, query, key = (send(torch.from_numpy(a), self.device) for a in (*rows, self.keys))
        part = pairs.transpose(1, 2)[sample, query].transpose(1, 2)
        if not self.keys[:, 0].any() and key.shape[1] <= keys:
            return part[..., : key.shape[1]]
        return part.gather(3, key[:, None, None].expand(*part.shape[:3], -1))


@dataclass(eq=False)
class Attention(RowOperation):
    """Takes queries, keys and values, then the mask and dropout's factors if it has them."""

    visibility: Visibility
    has_mask: bool
    scale: float | None = None
    is_written: bool = False
    """Whether the model added the mask itself. A query whose keys are all hidden by a finite amount
    then spreads over them, which PyTorch's kernel gets wrong in its gradient and under autocast."""
    has_factors: bool = False
    dropout: float = 0.0
    """This is the rate of a dropout that draws only for the pairs that are computed."""
    seed: int = 0
    reads_other_rows = True

    def kernel(self, node: RowNode, rows: Rows, context: Context) -> Kernel:
        query, key = node.inputs[0].meta, node.inputs[1].meta
        pads = context.ignores_batch_size and not self._has_dropout and query.device.type == "cpu"
        arrange = partial(_arrange, self.visibility, rows, node, context, _VECTOR if pads else 1)
        buckets, queries, keys, order = context.sets.once(
            (self.visibility, rows, node.meta.dtype, query.device, pads), arrange
        )
        pairs = sum(bucket.queries.size * bucket.keys.shape[1] for bucket in buckets)
        shape = *query.shape[:3], key.shape[2]
        run = partial(self._run, buckets, order, shape, node.may_run_again, context)
        return Kernel(run, [queries, keys, keys], pairs * _flops_per_pair(node))

    def describe(self, node: RowNode) -> object:
        return ("attention", self.scale) if self._is_fixed else None

    def hash_rows(self, node: RowNode, operands: list[Hashes]) -> Hashes | None:
        if not self._is_fixed:
            return None
        (samples, queries), keys = node.meta.grid, node.inputs[1].meta.grid[1]
        first = np.repeat(np.arange(samples) * keys, queries)
        ranges = first + self.visibility.starts, first + self.visibility.stops
        seen = hashes.of_ranges(hashes.combined(operands[1:]), *ranges)
        return hashes.combined([operands[0], seen])

    def hash_key(self) -> Hashable:
        return self.visibility if self._is_fixed else self

    def flops_as_written(self, node: RowNode) -> int:
        return node.meta.rows * node.inputs[1].meta.grid[1] * _flops_per_pair(node)

    @property
    def _is_fixed(self) -> bool:
        return not (self.has_mask or self._has_dropout)

    @property
    def _has_dropout(self) -> bool:
        return bool(self.has_factors or self.dropout)

    def _run(
        self,
        buckets: list[_Bucket],
        order: Tensor | None,
        shape: Any,
        draws_all: bool,
        context: Context,
        *inputs: Tensor,
    ) -> Tensor:
        if self.dropout and draws_all:
            inputs += (dropout_factors(self.dropout, self.seed, shape, inputs[2]),)
        sizes = [bucket.queries.size for bucket in buckets], *[[b.keys.size for b in buckets]] * 2
        tables = [t.split(n) if n[1:] else [t] for t, n in zip(inputs, sizes, strict=False)]
        results = []
        for number, (bucket, *parts) in enumerate(zip(buckets, *tables, strict=True)):
            count = len(bucket.samples)
            # The last bits of a product can depend on where its factors lie.
            if context.per_sample:
                parts = [part.clone(memory_format=torch.contiguous_format) for part in parts]
            q, k, v = (p.reshape(count, -1, p.shape[1], p.shape[3]).transpose(1, 2) for p in parts)
            pairs = [bucket.part_of(tensor, shape) for tensor in inputs[3:]]
            result = self._attend(bucket, q, k, v, pairs, self.seed + number, context)
            results.append(result.transpose(1, 2).reshape(-1, q.shape[1], 1, v.shape[3]))
        table = torch.cat(results) if results[1:] else results[0]
        return table if order is None else table.index_select(0, order)

    def _attend(
        self,
        bucket: _Bucket,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pairs: list[Tensor],
        seed: int,
        context: Context,
    ) -> Tensor:
        attend = partial(F.scaled_dot_product_attention, q, k, v, scale=self.scale)
        repeats = q.shape[1] // k.shape[1]
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        pays = not self._has_dropout and attention.products_pay(q, k, v, context.ignores_batch_size)
        if self._is_fixed and not pays and bucket.is_causal:
            return attend(is_causal=True, enable_gqa=repeats > 1)
        mask = bucket.mask
        if self.has_mask:
            own = pairs[0] if pairs[0].dtype != torch.bool else pairs[0].to(q.dtype).log()
            own = own if self.is_written else own.to(bucket.dtype)
            mask = own if mask is None else own + mask
        if pays or (self.has_mask and self.is_written and not self._has_dropout):
            return attention.attend(
                q, k, v, mask, scale, self.has_mask or bucket.hides_all, context.ignores_batch_size
            )
        if not self._has_dropout:
            return attend(mask, enable_gqa=repeats > 1)
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        scores = (q * scale) @ k.mT
        weights = safe_softmax(scores if mask is None else scores + mask, -1).to(v.dtype)
        if len(pairs) > self.has_mask:
            return (weights * pairs[-1]) @ v
        return (weights * dropout_factors(self.dropout, seed, weights.shape, weights)) @ v


def _flops_per_pair(node: RowNode) -> int:
    return 2 * (node.inputs[0].meta.width + node.meta.width)


def _arrange(
    visibility: Visibility, rows: Rows, node: RowNode, context: Context, least: int
) -> tuple[list[_Bucket], Rows, Rows, Tensor | None]:
    """Return the buckets, the queries and keys that they read, and where each row's result is.
    A bucket has at `least` so many keys, and as many queries unless it has only one."""
    meta, length, wanted = node.meta, node.inputs[1].meta.grid[1], np.unique(rows.numbers)
    samples, firsts, counts = np.unique(wanted // meta.grid[1], True, return_counts=True)
    starts, stops = visibility.starts[wanted], visibility.stops[wanted]
    low = np.minimum.reduceat(np.where(stops > starts, starts, length - 1), firsts)
    widths = np.maximum(np.maximum.reduceat(stops, firsts) - low, 1)
    buckets, places, filled = [], np.empty(meta.rows, np.int64), 0
    for group in _groups(counts, widths, context.per_sample, meta.device):
        queries, is_query = _padded_ranges(
            firsts[group], counts[group], least if counts.max() > 1 else 1
        )
        keys, is_key = _padded_ranges(low[group], widths[group], least)
        parts = samples[group], wanted[queries], keys, is_query, is_key
        buckets.append(_Bucket(*parts, visibility, meta.dtype, meta.device))
        places[wanted[queries[is_query]]] = filled + np.flatnonzero(is_query)
        filled += queries.size
    sets: RowSets = context.sets
    all_queries = sets.of(np.concatenate([bucket.queries.ravel() for bucket in buckets]))
    all_keys = [(bucket.samples[:, None] * length + bucket.keys).ravel() for bucket in buckets]
    order = None if all_queries is rows else sets.index(sets.of(places[rows.numbers]), meta.device)
    return buckets, all_queries, sets.of(np.concatenate(all_keys)), order


def _padded_ranges(starts: Numbers, counts: Numbers, least: int) -> tuple[Numbers, Any]:
    steps = np.arange(max(least, counts.max()))
    return starts[:, None] + np.minimum(steps, counts[:, None] - 1), steps < counts[:, None]


def _groups(
    queries: Numbers, keys: Numbers, per_sample: bool, device: torch.device
) -> Iterator[Numbers]:
    """Group samples from the longest down. A new group starts where that saves more than a call."""
    if per_sample or device.type != "cpu":
        yield from np.arange(len(keys)).reshape(len(keys) if per_sample else 1, -1)
        return
    costs = queries * keys + _COST_OF_A_ROW * (queries + keys)
    order, start = np.argsort(-costs, kind="stable"), 0
    for at in range(1, len(order)):
        if (costs[order[start]] - costs[order[at]]) * (len(order) - at) > 2 * _COST_OF_A_CALL:
            yield order[start:at]
            start = at
    yield order[start:]
