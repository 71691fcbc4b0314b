"""Give a row the same bytes in any table, so that a cached sample does not depend on its group.

A kernel may round differently for another number of rows, so rows go through it in groups of a
fixed size. A trial on random rows shows that their place in the group does not matter.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frostline.fast.rows.node import RowNode
from frostline.tensors.raw_bytes import raw_bytes

GROUP_ROWS = 64
_SHIFTS = 1, 7, 29
_verdicts: dict[Hashable, bool] = {}


class DependsOnPlaceError(Exception):
    """A kernel's result for a row depends on where the row lies in its group."""


def with_fixed_bytes(node: RowNode, run: Callable[..., Tensor], kind: Hashable) -> Any:
    """Return `run` with the same bytes for each row. Nodes of one `kind` share their trials."""
    places = [place for place, value in enumerate(node.inputs) if type(value) is RowNode]
    is_product = node.operation.flops_as_written(node) > 0

    def fixed(*inputs: Tensor) -> Tensor:
        def on(*tables: Tensor) -> Tensor:
            given = dict(zip(places, tables, strict=True))
            return run(*[given.get(place, value) for place, value in enumerate(inputs)])

        tables = [inputs[place].contiguous() for place in places]
        forms = [(t.shape[n in places :], t.dtype) for n, t in enumerate(inputs)]
        key = kind, *forms, tables[0].device, torch.get_num_threads(), torch.backends.mkldnn.enabled
        if not _holds(key, on, tables, GROUP_ROWS, _is_same_anywhere):
            raise DependsOnPlaceError
        # One large product is faster, and most kernels give it the same bytes.
        if is_product and _holds((key, len(tables[0])), on, tables, len(tables[0]), _is_same_whole):
            return on(*tables)
        return _in_groups(on, tables)

    return fixed


def _in_groups(run: Callable[..., Tensor], tables: list[Tensor]) -> Tensor:
    groups = [list(table.split(GROUP_ROWS)) for table in tables]
    if missing := -len(tables[0]) % GROUP_ROWS:
        for parts in groups:
            parts[-1] = torch.cat([parts[-1], parts[-1][-1:].expand(missing, *parts[-1].shape[1:])])
    return torch.cat([run(*parts) for parts in zip(*groups, strict=True)])[: len(tables[0])]


def _holds(key: Hashable, run: Any, tables: list[Tensor], rows: int, check: Any) -> bool:
    if key in _verdicts:
        return _verdicts[key]
    trial = list(map(partial(_random_rows, rows, torch.Generator().manual_seed(0)), tables))
    result = run(*trial)
    verdict = bool(check(run, trial, result))
    if not _is_equal(result[0], result[-1]):  # A layer of zeros says nothing of others.
        _verdicts[key] = verdict
    return verdict


def _is_same_anywhere(run: Any, tables: list[Tensor], result: Tensor) -> bool:
    return all(
        _is_equal(run(*[table.roll(shift, 0) for table in tables]), result.roll(shift, 0))
        for shift in _SHIFTS
    )


def _is_same_whole(run: Any, tables: list[Tensor], result: Tensor) -> bool:
    return _is_equal(_in_groups(run, tables), result)


def _random_rows(rows: int, generator: torch.Generator, like: Tensor) -> Tensor:
    shape = rows, *like.shape[1:]
    if not like.is_floating_point():
        return like[:1].expand(shape).contiguous()
    return torch.randn(shape, generator=generator, device="cpu").to(like)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(raw_bytes(first), raw_bytes(second))
