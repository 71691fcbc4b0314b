"""Warn of parameters that are set to train and never get a gradient."""

from collections import Counter
from collections.abc import Collection, Container
from weakref import WeakKeyDictionary

from frostline.errors import some, warn
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Plan

_UPDATES_TO_WAIT = 10
_SHARE_WITH_SKIPS = 0.05  # Chance may skip a branch often, so such an update says little.


class UnusedParameters:
    """Counts the updates that each parameter has gone without its first gradient.

    The count starts again with each freeze or thaw, which can cut a parameter off from the loss.
    """

    def __init__(self, model_index: ModelIndex, exempt: Container[str]) -> None:
        self._silent = {name for name in model_index.parameters if name in exempt}
        self._reached: WeakKeyDictionary[Plan, set[str]] = WeakKeyDictionary()
        self._waits: Counter[str] = Counter()

    def count(
        self, plan: Plan, expected: Collection[str], updated: Collection[str], has_skipped: bool
    ) -> None:
        """Note an update in which the `expected` parameters were set to train."""
        reached = self._reached.setdefault(plan.outermost, set())
        if not self._waits and reached.issuperset(expected) and reached.issuperset(updated):
            return
        reached.update(updated)
        for name in reached.intersection(self._waits):
            del self._waits[name]
        missed = [name for name in expected if name not in reached and name not in self._silent]
        self._waits.update(dict.fromkeys(missed, _SHARE_WITH_SKIPS if has_skipped else 1))
        self._warn(_UPDATES_TO_WAIT)

    def warn_of_all(self) -> None:
        """Warn of all that got no gradient, at the end of training, however short that was."""
        self._warn(1)

    def _warn(self, least: int) -> None:
        if names := sorted(name for name, wait in self._waits.items() if wait >= least):
            self._silent.update(names)
            for name in names:
                del self._waits[name]
            warn(
                f"{some(names)} is set to train, but has had no gradient, and so has not changed. "
                "If the loss does not use it, freeze it. Otherwise look for detach(), "
                "torch.no_grad(), or a checkpoint that needs use_reentrant=False because its "
                "inputs are frozen."
            )
