"""Tell the user what `FreezeSettled` or `SampleBlocks` decides in a run."""

import math
from collections.abc import Callable

from frostline.plan.adaptive_rules import SampleBlocks
from frostline.plan.decisions import Decisions, sentence
from frostline.run.job import Job
from frostline.run.report.run_data import MOST_DECISIONS

_MOST_DRAWS_TOLD = 3


class DecisionNotes:
    def __init__(self, decisions: Decisions, job: Job, note: Callable[[str], None]) -> None:
        self._decisions, self._note, self._told = decisions, note, 0
        self._end, rule = job.expected_step or math.inf, decisions.rule
        self._is_drawn = isinstance(rule, SampleBlocks)
        updates = self._end - job.first_step
        self._fits_map = not self._is_drawn or updates <= MOST_DECISIONS * rule.every

    def begin(self, step: int) -> None:
        self._note(self._decisions.summary())
        for decision in self._decisions.in_force(step):
            self._tell(sentence(decision))

    def after_update(self, step: int) -> bool:
        """Tell of a decision at this step. Return whether the report's map will show one here."""
        if step >= self._end or not (decision := self._decisions.made_at(step)):
            return False
        self._tell(sentence(decision))
        return self._fits_map

    def _tell(self, text: str) -> None:
        self._told += self._is_drawn
        if self._told <= _MOST_DRAWS_TOLD:
            self._note(text + " Later draws are not printed." * (self._told == _MOST_DRAWS_TOLD))
