"""Track when each parameter under an `OnThaw` rule came back to training."""

from collections.abc import Container, Iterable, Mapping

from frostline.plan.update_rules import OnThaw


class Thaws:
    def __init__(self, rules: Mapping[str, OnThaw]) -> None:
        self.rules = rules
        self.since: dict[str, int | None] = {}
        """The step of each parameter's first update after a freeze, or None until that comes."""

    def note(self, frozen: Container[str]) -> None:
        """Record the parameters that are frozen in the current update."""
        self.since.update({name: None for name in self.rules if name in frozen})

    def begin(self, updated: Iterable[str], step: int) -> list[str]:
        """Record the parameters that thaw with this update, and return those to reset."""
        thawed = (
            [n for n in updated if n in self.rules and self.since.get(n, 0) is None]
            if self.rules
            else []
        )
        self.since.update(dict.fromkeys(thawed, step))
        return [name for name in thawed if self.rules[name].reset]

    def factor(self, name: str, step: int) -> float:
        rule = self.rules.get(name)
        if rule is None or not rule.warmup_steps or name not in self.since:
            return 1.0
        since = self.since[name]
        return min(1.0, (1 + (0 if since is None else step - since)) / rule.warmup_steps)
