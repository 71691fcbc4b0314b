"""Decide which plan deserves a full run next, and which one to choose.

Early scores mislead, so a short run alone drops no plan. Only after a plan has had both runs is it
known what the longer one gains, and the others' final scores are then forecast from their lead over
that plan. Leads mostly shrink with training, so a whole lead is the most that a plan may keep.

"Within noise" is the one-standard-error rule, as it is used to choose the size of a model.
"""

from dataclasses import dataclass
from typing import Literal

from frostline.sweep.record import PlanResult, SweepRecord, Trial
from frostline.tasks.scores import shown

Outcome = Literal["chosen", "finished", "dropped", "out of time", "skipped"]

_LASTING_LEAD = 0.5
"""A contender that got no full run is expected to keep this share of its lead beyond the noise."""


@dataclass(frozen=True)
class Choice:
    plan: PlanResult
    reason: str
    best: float
    noise: float
    """Scores that are this close to `best` count as equal to it."""
    outcomes: dict[str, tuple[Outcome, str]]
    """This has each plan's outcome, with the reason if it was dropped or skipped."""


class Standings:
    """Compares the plans by what the record has now. Inside it, a higher merit is better."""

    def __init__(self, record: SweepRecord) -> None:
        self._record = record
        scored = (plan for plan in record.plans if plan.longest and not plan.problem)
        self.plans = sorted(scored, key=lambda plan: plan.seconds_per_update or 0)
        """These are the plans that have a score, from the quickest to the slowest."""
        self._finished = [plan for plan in self.plans if plan.full]
        self._references = [plan for plan in self._finished if plan.short]

    def contenders(self) -> list[PlanResult]:
        """Return the plans whose full run could change the choice, the quickest first."""
        return [plan for plan in self.plans if not plan.full and not self._why_dropped(plan)]

    def choice(self) -> Choice:
        expected = {plan.name: self._merit(plan.longest) for plan in self.plans}
        for plan in self.contenders() if self._references else ():
            expected[plan.name] = self._forecast(plan, _LASTING_LEAD, _error(plan))
        leader = max(self.plans, key=lambda plan: expected[plan.name])
        best, noise = expected[leader.name], _error(leader)
        chosen = next(plan for plan in self.plans if expected[plan.name] >= best - noise)
        outcomes = {plan.name: self._outcome(plan, plan is chosen) for plan in self._record.plans}
        reason = self._reason(chosen, leader, expected)
        return Choice(chosen, reason, self._record.sign * best, noise, outcomes)

    def _why_dropped(self, plan: PlanResult) -> str | None:
        if not self._references:
            return None
        leader = max(self.plans, key=lambda other: self._merit(other.longest))
        noise = _error(leader)
        enough = self._merit(leader.longest) - noise

        def may_catch_up(other: PlanResult) -> bool:
            return self._forecast(other, 1) >= enough

        if not may_catch_up(plan):
            return f"unlikely to catch up with {leader.name}"
        good = next((other for other in self._finished if self._merit(other.full) >= enough), None)
        if good is None or self._forecast(plan, 1) > self._merit(good.full) + noise:
            return None
        slower = self.plans[self.plans.index(good) + 1 :]
        # While the scores still rise, a short run is not trusted to say that they will stop.
        *earlier, slowest = self._finished
        is_rising = all(self._merit(slowest.full) > self._merit(other.full) for other in earlier)
        later = self.plans[self.plans.index(slowest) + 1 :]
        is_next = is_rising and plan is next(filter(may_catch_up, later), None)
        if is_next or plan not in slower:
            return None
        return f"unlikely to beat {good.name}, which is quicker"

    def _forecast(self, plan: PlanResult, share: float, noise: float = 0) -> float:
        """Return the plan's final merit, if it keeps this share of its lead over the finished plan
        whose short run was nearest to its own. If it was behind that plan, it may catch up."""
        early = self._merit(plan.short)
        pairs = [(early - self._merit(p.short), self._merit(p.full)) for p in self._references]
        lead, final = min(pairs, key=lambda pair: (abs(pair[0]), -pair[1]))
        return max(early, final + share * max(lead - noise, 0))

    def _outcome(self, plan: PlanResult, is_chosen: bool) -> tuple[Outcome, str]:
        if plan.problem:
            return "skipped", plan.problem
        if is_chosen or plan.full:
            return "chosen" if is_chosen else "finished", ""
        why = plan.short and self._why_dropped(plan)
        return ("dropped", why) if why else ("out of time", "")

    def _reason(self, chosen: PlanResult, leader: PlanResult, expected: dict[str, float]) -> str:
        def score(plan: PlanResult) -> str:
            figure = shown(self._record.sign * expected[plan.name])
            if expected[plan.name] != self._merit(plan.longest):
                return f"{figure} by forecast"
            return figure if plan.full else f"{figure} in a short run"

        name, noise = self._record.metric.removeprefix("-"), shown(_error(leader))
        quicker = self.plans[: self.plans.index(chosen)]
        if chosen is leader:
            text = f"It has the best {name}, {score(chosen)}"
            text += "." if quicker else ", and the least time per update."
        else:
            ratio = (leader.seconds_per_update or 0) / (chosen.seconds_per_update or 1)
            text = (
                f"Its {name}, {score(chosen)}, is within the noise ({noise}) of the best, "
                f"{score(leader)} for {leader.name}, whose updates take {ratio:.1f} times as long."
            )
        if quicker:
            rival = max(quicker, key=lambda plan: expected[plan.name])
            text += (
                f" No quicker plan is within {noise} of the best: the nearest is {rival.name}, "
                f"with {score(rival)}."
            )
        return text

    def _merit(self, trial: Trial | None) -> float:
        assert trial is not None
        return self._record.sign * trial.score


def _error(plan: PlanResult) -> float:
    return plan.longest.error if plan.longest else 0
