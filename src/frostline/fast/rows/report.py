"""Keep what one forward pass left out, and why it could not leave out more."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from frostline.fast.rows.attention import Attention
from frostline.fast.rows.loss import CrossEntropy
from frostline.fast.rows.node import RowNode
from frostline.fast.rows.operations import Whole
from frostline.fast.rows.program import Program
from frostline.fast.rows.row_sets import Rows
from frostline.fast.rows.visibility import Visibility


@dataclass
class RowReport:
    """Counts the FLOPs of the products in the forward pass."""

    as_written: int = 0
    computed: int = 0
    reasons: list[str] = field(default_factory=list)
    """The calls that needed all rows, each with its module."""
    _causes: Counter[str] = field(default_factory=Counter)
    _per_row: Counter[tuple[Rows, Rows | None, int]] = field(default_factory=Counter)
    _visibilities: dict[int, Visibility] = field(default_factory=dict)

    def add(
        self,
        nodes: Sequence[RowNode],
        program: Program,
        firsts: Mapping[RowNode, Rows],
        misses: Sequence[Program],
    ) -> None:
        missed = sum(kernel.flops for miss in misses for kernel in miss.kernels.values())
        self.computed += missed
        self._causes["cache"] -= missed
        costly = set[RowNode]()
        for node in nodes:
            operation = node.operation
            if (written := operation.flops_as_written(node)) or costly.intersection(node.operands):
                costly.add(node)
            if type(operation) is Whole and operation.reason and node in costly:
                self.reasons.append(operation.reason)
            if not written:
                continue
            self.as_written += written
            if type(operation) is Attention:
                visibility = operation.visibility
                self._visibilities[visibility.samples * visibility.keys] = visibility
            if node not in program.kernels:
                self._causes["cache"] += written
                continue
            self.computed += (flops := program.kernels[node].flops)
            if type(operation) is CrossEntropy:
                self._causes["unlabelled"] += written - flops
            else:
                rows = program.rows[node], firsts.get(node), node.meta.rows
                self._per_row[rows] += written - flops

    def facts(self) -> dict[str, Any]:
        """Return the FLOPs that were left out, by cause. Those of a layer are shared out among the
        causes by their number of rows."""
        causes = Counter(self._causes)
        for (rows, firsts, total), flops in self._per_row.items():
            is_left = np.ones(total, bool)
            is_left[rows.numbers] = False
            visibility = self._visibilities.get(total)
            is_padding = is_left & (visibility.unseen_keys() if visibility else False)
            is_shared = is_left & ~is_padding & (~is_left[firsts.numbers] if firsts else False)
            shares = {"padding": is_padding, "shared": is_shared}
            counted = {
                k: flops * int(v.sum()) // max(1, int(is_left.sum())) for k, v in shares.items()
            }
            causes.update(counted | {"unread": flops - sum(counted.values())})
        return {
            "flops_as_written": self.as_written,
            "flops_computed": self.computed,
            "left_out": {cause: flops for cause, flops in causes.most_common() if flops > 0},
            "needs_all_rows": list(dict.fromkeys(self.reasons)),
        }
