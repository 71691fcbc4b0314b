"""Read the key `schedule`, beside an optimizer's `lr` or DropBlock's `rate`."""

from collections.abc import Callable
from typing import Any

from frostline import schedules
from frostline.plan.schedules import Schedule
from frostline.recipes.document import Table
from frostline.recipes.lengths import RunLength
from frostline.sources.user_code import keywords_of

KINDS: dict[str, Callable[..., Schedule]] = {
    name: getattr(schedules, name) for name in schedules.__all__ if name not in ("join", "warm_up")
}
_LENGTHS = ("steps", "every", "middle")
_OURS = ("kind", "at", "warm_up", "warm_up_from")

Maker = Callable[[], float | Schedule]


def rate(table: Table, base: float, length: RunLength) -> Maker:
    """`schedule` is a kind's name, a table, a list of tables that follow each other, or a function
    of the step. It is checked now, and made later."""
    given = table.values.get("schedule")
    if given is None:
        return lambda: base
    if isinstance(given, str) and ":" in given:
        return lambda: table.function("schedule")
    if isinstance(given, str):
        table.choice("schedule", KINDS)
        parts = [Table(table.document, (*table.place, "schedule"), {"kind": given})]
    elif not (parts := table.tables("schedule")):
        raise table.error("schedule", "this schedule is empty. Remove it.")
    if "at" in parts[0]:
        raise parts[0].error("at", "the first schedule starts with the run. Remove at.")
    starts = [0, *(length.updates(part, "at") for part in parts[1:])]
    ends = [*starts[1:], length.total]
    makers = [
        _part(part, base, end - start, length)
        for part, start, end in zip(parts, starts, ends, strict=True)
    ]

    def make() -> Schedule:
        made = [maker() for maker in makers]
        with table.blaming("schedule"):
            return schedules.join(*made, at=starts[1:]) if made[1:] else made[0]

    return make


def _part(part: Table, base: float, duration: int, length: RunLength) -> Callable[[], Schedule]:
    """Read one part of a schedule. Without `steps`, it lasts until the next or the run's end."""
    function = part.choice("kind", KINDS, "fixed")
    keys = keywords_of(function)
    part.require_known([*_OURS, *keys])
    rise = length.updates(part, "warm_up") if "warm_up" in part else 0
    start = part.get("warm_up_from", float, 0.0)
    given: dict[str, Any] = {"lr": part.get("lr", float, base)}
    given |= {"steps": max(2, duration - rise)} if "steps" in keys else {}
    given |= {key: length.updates(part, key) for key in _LENGTHS if key in part}
    if "milestones" in part:
        each = part.get("milestones", tuple[Any, ...])
        given["milestones"] = [length.updates(part, "milestones", one) for one in each]
    given |= part.arguments(function, given)

    def make() -> Schedule:
        with part.blaming():
            made = function(**given)
            return schedules.warm_up(made, rise, start) if rise else made

    return make
