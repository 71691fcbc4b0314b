"""Sets of rows, and where in a computed table the rows that a reader asks for are.

Every layer asks for the same few sets. So equal sets are one object, and each answer is found once.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frostline.tensors.transfers import send

Numbers = NDArray[np.int64]

ROW_MULTIPLE = 16
_LEAST_TO_ROUND = 64


class Rows:
    """Holds the numbers of some rows, in any order and perhaps repeated."""

    def __init__(self, numbers: Numbers) -> None:
        self.numbers, self.count = numbers, len(numbers)


class RowSets:
    """Makes the `Rows` of one program, and remembers what has been worked out from them."""

    def __init__(self, rounds: bool = True) -> None:
        self._rounds = rounds
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def of(self, numbers: Any) -> Rows:
        numbers = np.ascontiguousarray(numbers, np.int64).reshape(-1)
        return self.once(numbers.tobytes(), lambda: Rows(numbers))

    def all(self, count: int) -> Rows:
        return self.once(count, lambda: self.of(np.arange(count)))

    def rounded(self, numbers: Numbers, total: int) -> Rows:
        """Repeat the last row up to a round count, since oneDNN compiles a kernel for each."""
        count = len(numbers)
        if not self._rounds or count == total or count < _LEAST_TO_ROUND:
            return self.of(numbers)
        multiple = max(ROW_MULTIPLE, 2 ** count.bit_length() // 64)
        return self.of(np.pad(numbers, (0, -count % multiple), "edge"))

    def union(self, requests: Collection[Rows], firsts: Rows | None, total: int) -> Rows:
        """Return the rows to compute. `firsts` gives for each row the first that is equal to it."""

        def make() -> Rows:
            numbers = np.concatenate([request.numbers for request in requests])
            return self.rounded(np.unique(firsts.numbers[numbers] if firsts else numbers), total)

        return self.once((frozenset(requests), firsts, total), make)

    def places(
        self, request: Rows, computed: Rows, firsts: Rows | None, device: torch.device
    ) -> Tensor | None:
        """Return where the requested rows are among the computed, or None if they are equal."""

        def make() -> Tensor | None:
            numbers = firsts.numbers[request.numbers] if firsts else request.numbers
            if np.array_equal(numbers, computed.numbers):
                return None
            return send(torch.from_numpy(np.searchsorted(computed.numbers, numbers)), device)

        return None if request is computed else self.once((request, computed, firsts, device), make)

    def index(self, rows: Rows, device: torch.device) -> Tensor:
        return self.once((rows, device), lambda: send(torch.from_numpy(rows.numbers), device))
