"""Find parameters that need a gradient, but look frozen by what the updates do with them.

One update says little: a warm-up starts at rate 0, a batch may miss a head, and another optimizer
may have its turn next. So each run of idle updates is an `IdleStreak`, and what is seen during one
counts only if the streak does in the end.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from frostline.proof.audit.gradients import GradientWatcher, is_zero
from frostline.proof.audit.tensors import WatchedTensor, held_id
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.raw_bytes import checksum
from frostline.tensors.shards import is_shard

ZERO_RATE = "its rate was 0"
NO_GRADIENT = "it got no gradient"
ZEROED = "its gradient was zeroed"
UNHELD = "left out of the optimizer"
MASKED = "part of its gradient was zeroed"

Group = dict[str, Any]


@dataclass(eq=False)
class IdleStreak:
    why: str
    counts: bool = False
    is_over: bool = False
    updates: int = 0
    """The number of its updates in which something else trained."""
    counts_if_untrained: bool = False
    missed: dict[frozenset[int], bool] | None = None
    """If no optimizer holds the tensor: what each that stepped held, and whether the tensor had a
    gradient then."""
    is_unwritten: bool = False
    """Whether nothing wrote to the tensor between the last two such updates."""


@dataclass
class _History:
    holder: Callable[[], Optimizer | None] = lambda: None
    holding: frozenset[int] = frozenset()
    passed_over: int = 0
    """The steps, since its holder's last, of optimizers that hold only part of the same tensors."""
    takes_turns: bool = False
    """Whether its holder has stepped again after those."""
    rate: float = 0.0
    passes: int = 0
    """The count of backward passes at its last update."""
    reached: bool = True
    has_trained: bool = False


@dataclass
class IdleParameters:
    gradients: GradientWatcher
    report: Callable[[WatchedTensor, str | None, str, Iterable[IdleStreak]], None]
    """This takes a tensor, the cause if it is known, why it looked frozen, and by which streaks."""
    streaks: dict[WatchedTensor, IdleStreak] = field(default_factory=dict)
    not_skipped: dict[WatchedTensor, str] = field(default_factory=dict)
    """Plainly frozen tensors that an optimizer has not skipped, with the cause if they move."""
    looked_frozen: set[str] = field(default_factory=set)
    _histories: dict[WatchedTensor, _History] = field(default_factory=lambda: defaultdict(_History))
    _zeroed: dict[WatchedTensor, tuple[Tensor | None, str, str]] = field(default_factory=dict)
    _waiting: ChangeTracker[WatchedTensor] = field(default_factory=lambda: ChangeTracker(checksum))
    _holdings: dict[frozenset[int], frozenset[int]] = field(default_factory=dict)

    def has_trained(self, watched: WatchedTensor) -> bool:
        return self._histories[watched].has_trained

    def before_update(
        self, optimizer: Optimizer, groups: Mapping[int, Group], parameters: list[WatchedTensor]
    ) -> None:
        """Classify each parameter. `groups` has the optimizer's groups by `held_id`."""
        holding = self._holdings.setdefault(frozenset(groups), frozenset(groups))
        held = [watched for watched in parameters if held_id(watched.tensor) in groups]
        self.check_zeroed(held)
        for watched in held:
            rate, history = groups[held_id(watched.tensor)].get("lr"), self._histories[watched]
            history.takes_turns |= bool(history.passed_over) and history.holder() is optimizer
            history.holder, history.holding = weakref.ref(optimizer), holding
            history.passed_over = 0
            history.rate = 1.0 if rate is None else float(rate)
        any_trains = any(self._histories[w].rate and not w.frozen for w in parameters)
        masks: dict[int, Tensor | None] = {}
        for watched in parameters:
            tensor = watched.tensor
            if held_id(tensor) not in groups:
                history = self._histories[watched]
                if watched.frozen:  # After a thaw, its old optimizer may be out of use.
                    history.holder, history.passes = _History().holder, self.gradients.passes
                elif history.holder() is None or _is_retired(history, holding):
                    self._note_unheld(watched, holding)
            elif watched.frozen:
                self._note_not_skipped(watched, optimizer)
            else:
                if id(tensor) not in masks:
                    masks[id(tensor)] = self.gradients.zeroed(tensor)
                self._note_held(watched, holding)
                self._classify_update(
                    watched, groups[held_id(tensor)], masks[id(tensor)], any_trains
                )

    def before_foreign_update(self, parameters: list[WatchedTensor]) -> None:
        """Note a step of an optimizer that holds nothing of the model, perhaps only an old head."""
        for watched in parameters:
            gradient = watched.tensor.grad
            if watched.frozen or gradient is None or watched in self._waiting:
                continue
            # All the rows that train may be on other ranks.
            if not (is_shard(gradient) and is_zero(gradient)):
                self._waiting.record([(watched, watched.tensor)])

    def check_zeroed(self, among: Iterable[WatchedTensor] | None = None) -> None:
        """See what updates did on zero gradients. This waits until the tensor is next used, since a
        loop may put the old values back after the optimizer's step."""
        for watched in list(self._zeroed if among is None else among):
            if watched in self._zeroed:
                mask, before, why = self._zeroed.pop(watched)
                self.looked_frozen.add(watched.name)
                if _masked_checksum(watched.current(), mask) != before:
                    self.report(watched, "decay", why, ())

    def end(self, watched: WatchedTensor) -> None:
        self.check_zeroed([watched])
        if (streak := self.streaks.pop(watched, None)) is None:
            return
        streak.is_over, is_written = True, watched.is_written() and not streak.is_unwritten
        moved = watched.moved()
        if streak.missed and any(streak.missed.values()):
            # Whatever moves it, if anything does, is an optimizer that we do not know.
            if streak.counts and not moved and not is_written:
                why = "thawed" if watched.was_frozen else "requires_grad=True"
                self.report(watched, "no_optimizer", why, ())
            streak.counts &= not (moved or is_written or watched.was_frozen)
        elif moved:
            self.report(watched, None, streak.why, [streak])
        if streak.counts:
            self.looked_frozen.add(watched.name)

    def finish(self) -> None:
        self.check_zeroed()
        unheld = any(streak.missed for streak in self.streaks.values())
        # An optimizer was replaced if it holds all that another steps. Any other may yet step.
        living = _living_holdings() if unheld or self._waiting.signatures else []
        for watched in () if self._holdings else self._waiting.signatures:
            is_held = any(held_id(watched.tensor) in held for held in living)
            if not is_held and not self._waiting.changed([(watched, watched.current())]):
                self.report(watched, "no_optimizer", "requires_grad=True", ())
        waiting = {
            stepped: set[int]().union(*(held for held in living if not stepped <= held))
            for stepped in {old for streak in self.streaks.values() for old in streak.missed or ()}
        }
        for watched, streak in list(self.streaks.items()):
            if streak.missed:
                streak.counts = all(
                    held_id(watched.tensor) not in waiting[old] for old in streak.missed
                )
            else:
                streak.counts |= streak.counts_if_untrained and not self.has_trained(watched)
            self.end(watched)

    def _streak(self, watched: WatchedTensor, why: str) -> IdleStreak:
        if watched not in self.streaks:
            watched.record()
            self.streaks[watched] = IdleStreak(why)
        return self.streaks[watched]

    def _note_unheld(self, watched: WatchedTensor, holding: frozenset[int]) -> None:
        if watched in self.streaks and self.streaks[watched].missed is None:
            self.end(watched)
        streak = self._streak(watched, NO_GRADIENT)
        reached = self.gradients.reached(watched.tensor, self._histories[watched].passes)
        streak.is_unwritten = bool(streak.missed) and not watched.is_written()
        streak.missed = streak.missed or {}
        streak.missed[holding] = reached
        streak.why = UNHELD if reached else streak.why

    def _note_held(self, watched: WatchedTensor, holding: frozenset[int]) -> None:
        """End a streak of being left out. It counts only if this optimizer, or one that it
        replaces, stepped without the tensor."""
        if (streak := self.streaks.get(watched)) and streak.missed:
            streak.missed = {old: got for old, got in streak.missed.items() if old <= holding}
            streak.counts = bool(streak.missed) and not self._histories[watched].takes_turns
            self.end(watched)

    def _note_not_skipped(self, watched: WatchedTensor, optimizer: Optimizer) -> None:
        gradient = watched.tensor.grad
        if gradient is None:
            if isinstance(optimizer, LBFGS):
                self.not_skipped[watched] = "decay"
        elif self._histories[watched].rate:
            live = "trains" if watched.tensor.requires_grad else "stale_gradient"
            self.not_skipped.setdefault(watched, "decay" if is_zero(gradient) else live)

    def _classify_update(
        self, watched: WatchedTensor, group: Group, mask: Tensor | None, any_trains: bool
    ) -> None:
        history, tensor = self._histories[watched], watched.tensor
        # An optimizer may step twice on one gradient, and a loop may set gradients by hand.
        if is_new := history.passes != self.gradients.passes or not self.gradients.passes:
            history.reached = self.gradients.reached(tensor, history.passes)
            history.passes = self.gradients.passes
        why = None
        if not history.rate:
            why = ZERO_RATE
        elif tensor.grad is None:
            why = NO_GRADIENT
        elif (mask is not None or not history.reached) and is_zero(tensor.grad):
            why = NO_GRADIENT if mask is None else ZEROED
            self._zeroed[watched] = None, _masked_checksum(tensor, None), why
        if why is None:
            self.end(watched)
            history.has_trained = True
            if mask is not None:
                self._zeroed[watched] = mask, _masked_checksum(tensor, mask), MASKED
            return
        streak = self._streak(watched, why)
        streak.updates += is_new and any_trains
        streak.counts |= streak.updates > 1 or why == ZEROED
        is_unscheduled_zero = why == ZERO_RATE and not group.get("initial_lr")
        streak.counts_if_untrained = bool(streak.updates) or is_unscheduled_zero


def _is_retired(history: _History, holding: frozenset[int]) -> bool:
    """Count a step, and return whether a narrower optimizer has replaced the tensor's holder. The
    old one may live on in a scheduler long after that."""
    history.passed_over += holding < history.holding
    return history.passed_over > 1 and not history.takes_turns


def _masked_checksum(tensor: Tensor, mask: Tensor | None) -> str:
    return checksum(tensor if mask is None else tensor.detach()[mask.to(tensor.device)])


def _living_holdings() -> list[set[int]]:
    """Return what each optimizer holds. Only the garbage collector knows those yet to step."""
    return [
        {
            held_id(tensor)
            for group in vars(found).get("param_groups", ())
            for tensor in group["params"]
        }
        for found in gc.get_objects()
        if Optimizer in type(found).__mro__
    ]
