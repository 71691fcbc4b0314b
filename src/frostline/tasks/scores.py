"""What the tasks share of scoring with scikit-learn."""

import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from frostline.codecs.columns import printable, table

HEADINGS = {"f1": "F1", "f1_micro": "micro F1", "ap": "AP"}
HEADINGS |= {"map": "mAP", "mae": "MAE", "rmse": "RMSE", "r2": "R²", "images": "samples"}


def metric(name: str, *arguments: Any, **options: Any) -> Any:
    """Call a function of `sklearn.metrics`, which is slow to import and warns of small sets."""
    function = getattr(import_module("sklearn.metrics"), name)
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments, **options)


def by_class(truth: Any, guesses: Any, count: int) -> list[dict[str, float]]:
    """Return the precision, recall and F1 of each class. Where one is undefined, it is 0."""
    options = {"labels": range(count), "zero_division": 0}
    found = metric("precision_recall_fscore_support", truth, guesses, **options)
    each = zip(*(column.tolist() for column in found[:3]), strict=True)
    return [{"precision": p, "recall": r, "f1": f1} for p, r, f1 in each]


def joined(parts: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    return [one for part in parts for one in part[key]]


def class_table(heading: str, rows: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> str:
    cells = [(printable(row["name"]), *(shown(row[key]) for key in keys)) for row in rows]
    return table([(heading, *map(_heading, keys)), *cells], "<" + ">" * len(keys))


def in_a_line(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{_heading(name)} {shown(v)}" for name, v in scores.items())


def _heading(name: str) -> str:
    return HEADINGS.get(name, name.replace("top", "top-"))


def shown(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{value:.3g}" if 0 < abs(value) < 0.001 else f"{value:.4f}"


def short_value(value: float) -> str:
    """Return a predicted number with five digits, or with all those before its point."""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
