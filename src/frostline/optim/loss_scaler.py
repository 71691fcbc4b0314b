"""Scale the loss, and adapt the scale when gradients overflow."""

from frostline.errors import TrainingError, warn
from frostline.plan.update_rules import LossScale

_LEAST, _MOST = 2.0**-24, 2.0**64


class LossScaler:
    def __init__(self, rule: LossScale | None) -> None:
        self.rule, self._streak = rule, 0.0
        self.value = rule.initial if rule else 1.0

    def count_success(self) -> None:
        self._streak += 1
        if self.rule and self._streak >= self.rule.growth_interval:
            self.value, self._streak = min(_MOST, 2 * self.value), 0

    def back_off(self, step: int) -> None:
        if self.rule is None:
            warn(
                f"At step {step} float16 gradients overflowed, so the update was skipped. "
                "fl.LossScale() would adapt to that."
            )
        elif self.value <= _LEAST:
            raise TrainingError(
                f"At step {step} the gradients are not finite, however small the loss scale. "
                "Check the data and the loss, or use bfloat16."
            )
        else:
            self.value, self._streak = self.value / 2, 0

    def state(self) -> list[float] | None:
        return [self.value, self._streak] if self.rule else None

    def restore(self, state: list[float] | None) -> None:
        if self.rule:
            self.value, self._streak = state or [self.rule.initial, 0]
