"""Choose the score by which validations are compared, and stop early when it no longer improves.

Only the usual names of metrics say which way is better. For any other name, the run says what it
assumes, and warns as soon as that makes it prefer an earlier validation to a later one.
"""

import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from frostline.errors import PlanError, nearest, warn
from frostline.run.job import Job

_LOWER = re.compile(
    r"loss(es)?|err(ors?)?|ppl|perplexity|r?ms[el]e?|r?msle|mae|s?mape|nll|wer|cer|bpc|bpb|fid"
    r"|lpips|ece|brier|kl|cost|logloss|crossentropy"
)
_HIGHER = re.compile(
    r"acc|accuracy|top\d*|f\d+|fscore|precision|recall|m?ap\d*|au(ro|pr)?c|m?iou|dice|bleu"
    r"|rouge\w*|meteor|chrf|r2|mcc|kappa|pearson|spearman|psnr|ssim|ndcg|mrr|em|reward"
)
_REVERSING = re.compile(r"neg|negative|minus|inv|inverse")
_LIKELY_LOWER = ("loss", "err", "perplexity", "ppl", "mse", "mae", "nll")


class Score(NamedTuple):
    key: str
    """This is the score's name, after a `-` if lower is better, as the ledger stores it."""
    value: float

    @property
    def merit(self) -> float:
        """Return the value, negated if need be so that higher is better."""
        return -self.value if self.key.startswith("-") else self.value


class ScoreSelector:
    def __init__(
        self, best: str | None, losses: Container[str], note: Callable[[str], None]
    ) -> None:
        """`best` is a score's name, after a `-` if lower is better, or after a `+`. `losses` are
        the scores that are known to be losses, whatever they are called."""
        self._best, self._losses, self._note = best, losses, note
        self._previous: float | None = None
        self._has_warned = False

    def select(self, scores: Mapping[str, float], is_compared: bool) -> Score:
        """Return the score to go by. Its direction matters only if validations are compared."""
        best, doubt = self._best, ""
        name = next(iter(scores), "") if best is None else _without_sign(best, scores)
        if best is not None and name not in scores:
            raise PlanError(
                f"best={best!r} is not among the scores of validate. Nearest: "
                f"{nearest(best, scores)}."
            )
        is_lower = usually = name in self._losses or _is_lower_better(name)
        if best is not None:
            is_lower = best == f"-{name}"
            if usually and best == name:
                doubt = f'best="{name}" keeps the highest {name}, though lower is usually better'
        elif usually is None and name:
            is_lower = any(word in name.lower() for word in _LIKELY_LOWER)
            doubt = (
                f'The name "{name}" does not say whether that score should rise or fall, and the '
                f"{'lowest' if is_lower else 'highest'} is taken for the best"
            )
        score = Score("-" * bool(is_lower) + name, scores.get(name, math.nan))
        if doubt and is_compared and not self._has_warned:
            advice = f'{doubt}. Give best="-{name}" if lower is better, or else best="+{name}".'
            self._advise(advice, score.merit, best is not None)
        return score

    def _advise(self, advice: str, merit: float, is_likely_wrong: bool) -> None:
        if is_likely_wrong or (self._previous is not None and merit < self._previous):
            self._has_warned = True
            warn(advice)
        elif self._previous is None:
            self._note(advice)
        self._previous = merit


class EarlyStopping:
    """Counts the updates since the best score, so validating one update twice changes nothing."""

    def __init__(self, job: Job, turning_points: Sequence[int]) -> None:
        end = job.planned_step or job.last_step or math.inf
        # The count starts no sooner than the plan's last change, as a thaw often ends a plateau.
        self._earliest = max((step for step in turning_points if step < end), default=0)
        self._updates = (job.patience or math.inf) * (job.validate_every or math.inf)
        self.best: tuple[int, float] | None = None  # This holds the step and its merit.
        self.should_stop = False

    def observe(self, step: int, score: Score) -> None:
        if not math.isnan(score.merit) and (self.best is None or score.merit > self.best[1]):
            self.best = step, score.merit
        since = max(self._earliest, self.best[0] if self.best else 0)
        self.should_stop = step - since >= self._updates


def _without_sign(best: str, scores: Mapping[str, float]) -> str:
    return best[1:] if best[:1] in "+-" and best not in scores else best


def _is_lower_better(name: str) -> bool | None:
    """Return None unless the name has usual words for one direction, and none for the other. An
    error is better low whatever it is an error of, as in `top1_error`."""
    words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower())
    lower, higher, reversing = (
        [word for word in words if pattern.fullmatch(word)]
        for pattern in (_LOWER, _HIGHER, _REVERSING)
    )
    is_error = any(word.startswith(("err", "loss")) for word in lower)
    if reversing or not (lower or higher) or (lower and higher and not is_error):
        return None
    return bool(lower)
