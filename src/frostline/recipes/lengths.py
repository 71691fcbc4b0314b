"""Read a length of time: a count of updates, `"2 epochs"`, or `"30%"` of the run."""

import re
from dataclasses import dataclass
from typing import Any

from frostline.recipes.document import Table

_LENGTH = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+) *(%|epochs?|updates?|steps?)?", re.IGNORECASE)


@dataclass(frozen=True)
class RunLength:
    """Says how many updates a run has, and how many an epoch has."""

    total: int
    epoch: int | None
    """This is None where the data is drawn without end."""

    def updates(self, table: Table, key: str, value: Any = None) -> int:
        """Return the key's length in updates. `value` is one item of its list, if it has one."""
        value = table.get(key, Any) if value is None else value
        if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
            return value
        found = _LENGTH.fullmatch(value.strip()) if isinstance(value, str) else None
        unit = (found[2] or "").lower()[:1] if found else ""
        if not found or (unit not in ("%", "e") and not found[1].isdecimal()):
            raise table.error(
                key,
                f'{key} = {value!r} is not a length. Write 500 (updates), "2 epochs" or "30%".',
            )
        if unit == "e" and self.epoch is None:
            raise table.error(key, 'this model\'s data has no epochs. Count updates, or use "30%".')
        amount = float(found[1]) * {"%": self.total / 100, "e": self.epoch or 0}.get(unit, 1)
        return max(round(amount), amount > 0)
