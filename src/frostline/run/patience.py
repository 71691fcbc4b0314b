"""Early stopping. It goes by the update of the best score, so scoring one twice changes nothing."""

import math
from collections.abc import Sequence

from frostline.run.job import Job


class Patience:
    def __init__(self, job: Job, turning_points: Sequence[int]) -> None:
        """The wait starts no sooner than the plan's last change, as a thaw ends many a plateau."""
        end = job.planned_step or job.last_step or math.inf
        self._earliest = max((step for step in turning_points if step < end), default=0)
        self._updates = (job.patience or math.inf) * (job.validate_every or math.inf)
        self.standing: tuple[int, float] | None = None
        """The update with the best score, and that score, negated if lower is better."""
        self.is_over = False

    def observe(self, step: int, criterion: str, score: float) -> None:
        merit = -score if criterion.startswith("-") else score
        if not math.isnan(merit) and (self.standing is None or merit > self.standing[1]):
            self.standing = step, merit
        since = max(self._earliest, self.standing[0] if self.standing else 0)
        self.is_over = step - since >= self._updates
