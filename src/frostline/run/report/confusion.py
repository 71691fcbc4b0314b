"""Lay out a confusion matrix. Of very many classes, it has those that are confused the most."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

_MOST_CLASSES, _SHOWN_OF_MORE, _MOST_MISTAKES = 80, 40, 10


class Cell(NamedTuple):
    samples: int
    share: float
    """This is of all the samples of the true class."""


class Matrix(NamedTuple):
    names: list[str]
    rows: list[list[Cell]]
    mistakes: list[tuple[str, str, Cell]]
    """These are the commonest, each with the true class and the predicted one."""
    classes: int
    samples: int


def matrix(stored: Mapping[str, Any]) -> Matrix:
    names, totals = stored["classes"], Counter[int]()
    counts = Counter({(true, guess): int(count) for true, guess, count in stored["cells"]})
    for (true, _), count in counts.items():
        totals[true] += count
    wrong = [pair for pair, _ in counts.most_common() if pair[0] != pair[1]]
    shown = list(range(len(names)))
    if len(names) > _MOST_CLASSES:
        worst = dict.fromkeys([*(number for pair in wrong for number in pair), *totals])
        shown = sorted(list(worst)[:_SHOWN_OF_MORE])

    def cell(true: int, guess: int) -> Cell:
        return Cell(counts[true, guess], counts[true, guess] / max(1, totals[true]))

    return Matrix(
        [names[number] for number in shown],
        [[cell(true, guess) for guess in shown] for true in shown],
        [(names[a], names[b], cell(a, b)) for a, b in wrong[:_MOST_MISTAKES]],
        len(names),
        totals.total(),
    )
