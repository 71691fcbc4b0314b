"""Check the numbers that rules and layers are given. `owner` and `name` are for the message."""

import math
from numbers import Integral, Real
from typing import Any

from frostline.errors import PlanError


def is_count(value: Any, least: int = 0) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def count(owner: str, name: str, value: Any, least: int = 0) -> int:
    if not is_count(value, least):
        raise PlanError(f"{owner}: {name} must be a whole number from {least}, got {value!r}.")
    return int(value)


def fraction(owner: str, name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise PlanError(f"{owner}: {name} must be a number from 0 to 1, got {value!r}.")
    return float(value)


def amount(owner: str, name: str, value: Any, may_be_zero: bool = True) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf and (may_be_zero or value)):
        least = "of at least 0" if may_be_zero else "above 0"
        raise PlanError(f"{owner}: {name} must be a number {least}, got {value!r}.")
    return float(value)


def check_drop_block(owner: str, block_size: Any, rate: Any, ramp_steps: Any) -> None:
    count(owner, "block_size", block_size, least=1)
    count(owner, "ramp_steps", ramp_steps)
    if not callable(rate):
        fraction(owner, "rate", rate)
