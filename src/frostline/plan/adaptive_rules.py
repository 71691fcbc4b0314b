"""Rules whose plan follows the run, and is not written out before it starts."""

from collections.abc import Sequence

from frostline.errors import PlanError
from frostline.plan import arguments
from frostline.plan.rng import derived
from frostline.plan.rules import call_text
from frostline.plan.selectors import Selector, as_selector
from frostline.plan.update_rules import GlobalRule

_THRESHOLD, _MEASURED_EVERY, _DRAWN_EVERY = 0.2, 10, 20


class FreezeSettled(GlobalRule):
    """Freeze the `stages` from the bottom up, as each stops moving away from where it started.

    Give the stages in order from the input. Without any, they are the model's blocks but the last,
    each with what comes before it.

    A stage's growth is the relative increase in its distance from the start, divided by that in its
    count of updates: 1 for a straight course, 0.5 for a random walk, and 0 at rest. It has settled
    when that is under `threshold`, and either has long been so or its learning rate has fallen.
    Measurements are `every` updates apart, or an eighth of the updates so far if that is more.
    Nothing is frozen before update `since`.
    """

    def __init__(
        self,
        *stages: Selector | str,
        threshold: float = _THRESHOLD,
        every: int = _MEASURED_EVERY,
        since: int = 0,
    ) -> None:
        self.stages = tuple(map(as_selector, stages))
        self.threshold = arguments.amount("FreezeSettled", "threshold", threshold, False)
        self.every = arguments.count("FreezeSettled", "every", every, least=1)
        self.since = arguments.count("FreezeSettled", "since", since)

    def __repr__(self) -> str:
        return call_text(self, *self.stages, threshold=_THRESHOLD, every=_MEASURED_EVERY, since=0)


class SampleBlocks(GlobalRule):
    """Train `count` of the model's blocks at a time, and draw them again `every` so many updates.

    The other blocks are frozen meanwhile. All that is outside the blocks goes on training. With
    `drop_state`, an idle block loses its optimizer state, and starts a new one when it is drawn.
    """

    def __init__(self, count: int, every: int = _DRAWN_EVERY, drop_state: bool = False) -> None:
        self.count = arguments.count("SampleBlocks", "count", count, least=1)
        self.every = arguments.count("SampleBlocks", "every", every, least=1)
        if not isinstance(drop_state, bool):
            raise PlanError(f"SampleBlocks: drop_state must be True or False, got {drop_state!r}.")
        self.drop_state = drop_state

    def __repr__(self) -> str:
        return call_text(self, self.count, every=_DRAWN_EVERY, drop_state=False)


AdaptiveRule = FreezeSettled | SampleBlocks


def draw(blocks: Sequence[str], count: int, seed: int, number: int) -> list[str]:
    """Return the blocks of the draw with this number, in their order. Stored runs depend on it."""
    ranked = sorted(range(len(blocks)), key=lambda place: derived("blocks", seed, number, place))
    return [blocks[place] for place in sorted(ranked[:count])]
