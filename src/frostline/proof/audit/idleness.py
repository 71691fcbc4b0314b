"""Parameters that need a gradient, and look frozen all the same by what the updates do with them.

One update says little: a warm-up starts at rate 0, a batch may miss a head, and another optimizer
may have its turn next. So each run of idle updates is a `Spell`, and what is seen during one counts
only if the spell does in the end.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from frostline.proof.audit.gradients import Gradients, is_zero
from frostline.proof.audit.tensors import Watched, fingerprint

ZERO_RATE = "its rate was 0"
NO_GRADIENT = "it got no gradient"
ZEROED = "its gradient was zeroed"
UNHELD = "left out of the optimizer"
MASKED = "part of its gradient was zeroed"

Group = dict[str, Any]


@dataclass(eq=False)
class Spell:
    why: str
    counts: bool = False
    is_over: bool = False
    updates: int = 0
    """Those in which something else trained."""
    is_telling: bool = False
    """Whether it counts if the tensor never trains at all."""
    missed: dict[frozenset[int], bool] | None = None
    """If no optimizer holds it: what those that stepped held, and whether it had a gradient."""
    is_still: bool = False
    """Whether nothing wrote to it from one such update to the last."""


@dataclass
class _History:
    holder: Callable[[], Optimizer | None] = lambda: None
    holding: frozenset[int] = frozenset()
    passed_over: int = 0
    """Since its holder's last step: those of optimizers that hold only a part of the same."""
    takes_turns: bool = False
    """Whether its holder has come back after that."""
    rate: float = 0.0
    passes: int = 0
    """The count of backward passes at its last update."""
    reached: bool = True
    has_trained: bool = False


@dataclass
class Idleness:
    gradients: Gradients
    report: Callable[[Watched, str | None, str, Iterable[Spell]], None]
    """Takes a tensor, the cause if it is known, why it looked frozen, and by which spells."""
    spells: dict[Watched, Spell] = field(default_factory=dict)
    pushed: dict[Watched, str] = field(default_factory=dict)
    """Plainly frozen tensors that an optimizer has not skipped, with the cause if they move."""
    looked_frozen: set[str] = field(default_factory=set)
    _histories: dict[Watched, _History] = field(default_factory=lambda: defaultdict(_History))
    _zeroed: dict[Watched, tuple[Tensor | None, str, str]] = field(default_factory=dict)
    _waiting: dict[Watched, str] = field(default_factory=dict)
    _holdings: dict[frozenset[int], frozenset[int]] = field(default_factory=dict)

    def has_trained(self, watched: Watched) -> bool:
        return self._histories[watched].has_trained

    def before_update(
        self, optimizer: Optimizer, groups: Mapping[int, Group], parameters: list[Watched]
    ) -> None:
        """`groups` has the optimizer's group for the `id` of each tensor that it holds."""
        holding = self._holdings.setdefault(frozenset(groups), frozenset(groups))
        held = [watched for watched in parameters if id(watched.tensor) in groups]
        self.settle(held)
        for watched in held:
            rate, history = groups[id(watched.tensor)].get("lr"), self._histories[watched]
            history.takes_turns |= bool(history.passed_over) and history.holder() is optimizer
            history.holder, history.holding, history.passed_over = (
                weakref.ref(optimizer),
                holding,
                0,
            )
            history.rate = 1.0 if rate is None else float(rate)
        any_trains = any(self._histories[w].rate and not w.frozen for w in parameters)
        masks: dict[int, Tensor | None] = {}
        for watched in parameters:
            tensor = watched.tensor
            if id(tensor) not in groups:
                history = self._histories[watched]
                if watched.frozen:  # After a thaw, its old optimizer may be out of use.
                    history.holder, history.passes = _History().holder, self.gradients.passes
                elif history.holder() is None or _is_retired(history, holding):
                    self._left_out(watched, holding)
            elif watched.frozen:
                self._push(watched, optimizer)
            else:
                if id(tensor) not in masks:
                    masks[id(tensor)] = self.gradients.zeroed(tensor)
                self._taken_in(watched, holding)
                self._judge(watched, groups[id(tensor)], masks[id(tensor)], any_trains)

    def before_foreign_update(self, parameters: list[Watched]) -> None:
        """By an optimizer that holds nothing of the model, perhaps only a head that it has lost."""
        for watched in parameters:
            is_waiting = not watched.frozen and watched.tensor.grad is not None
            if is_waiting and watched not in self._waiting:
                self._waiting[watched] = fingerprint(watched.tensor)

    def settle(self, among: Iterable[Watched] | None = None) -> None:
        """See what updates did on zero gradients. It waits until the tensor is next used, since a
        loop may put the old values back after the optimizer's step."""
        for watched in list(self._zeroed if among is None else among):
            if watched in self._zeroed:
                mask, before, why = self._zeroed.pop(watched)
                self.looked_frozen.add(watched.name)
                if _part(watched.current(), mask) != before:
                    self.report(watched, "decay", why, ())

    def end(self, watched: Watched) -> None:
        self.settle([watched])
        if (spell := self.spells.pop(watched, None)) is None:
            return
        spell.is_over, is_written = True, watched.is_written() and not spell.is_still
        moved = watched.moved()
        if spell.missed and any(spell.missed.values()):
            # Whatever moves it, if anything does, is an optimizer that we do not know.
            if spell.counts and not moved and not is_written:
                why = "thawed" if watched.was_frozen else "requires_grad=True"
                self.report(watched, "no_optimizer", why, ())
            spell.counts &= not (moved or is_written or watched.was_frozen)
        elif moved:
            self.report(watched, None, spell.why, [spell])
        if spell.counts:
            self.looked_frozen.add(watched.name)

    def finish(self) -> None:
        self.settle()
        unheld = any(spell.missed for spell in self.spells.values())
        # One that has all that another steps was replaced by it. Any other may yet have its turn.
        living = _living_holdings() if unheld or self._waiting else []
        for watched, before in () if self._holdings else self._waiting.items():
            is_held = any(id(watched.tensor) in held for held in living)
            if not is_held and fingerprint(watched.current()) == before:
                self.report(watched, "no_optimizer", "requires_grad=True", ())
        waiting = {
            stepped: set[int]().union(*(held for held in living if not stepped <= held))
            for stepped in {old for spell in self.spells.values() for old in spell.missed or ()}
        }
        for watched, spell in list(self.spells.items()):
            if spell.missed:
                spell.counts = all(id(watched.tensor) not in waiting[old] for old in spell.missed)
            else:
                spell.counts |= spell.is_telling and not self.has_trained(watched)
            self.end(watched)

    def _spell(self, watched: Watched, why: str) -> Spell:
        if watched not in self.spells:
            watched.note()
            self.spells[watched] = Spell(why)
        return self.spells[watched]

    def _left_out(self, watched: Watched, holding: frozenset[int]) -> None:
        if watched in self.spells and self.spells[watched].missed is None:
            self.end(watched)
        spell = self._spell(watched, NO_GRADIENT)
        reached = self.gradients.reached(watched.tensor, self._histories[watched].passes)
        spell.is_still = bool(spell.missed) and not watched.is_written()
        spell.missed = spell.missed or {}
        spell.missed[holding] = reached
        spell.why = UNHELD if reached else spell.why

    def _taken_in(self, watched: Watched, holding: frozenset[int]) -> None:
        """It was left out only if this optimizer, or one that it replaces, stepped without it."""
        if (spell := self.spells.get(watched)) and spell.missed:
            spell.missed = {old: got for old, got in spell.missed.items() if old <= holding}
            spell.counts = bool(spell.missed) and not self._histories[watched].takes_turns
            self.end(watched)

    def _push(self, watched: Watched, optimizer: Optimizer) -> None:
        gradient = watched.tensor.grad
        if gradient is None:
            if isinstance(optimizer, LBFGS):
                self.pushed[watched] = "decay"
        elif self._histories[watched].rate:
            live = "trains" if watched.tensor.requires_grad else "stale_gradient"
            self.pushed.setdefault(watched, "decay" if is_zero(gradient) else live)

    def _judge(self, watched: Watched, group: Group, mask: Tensor | None, any_trains: bool) -> None:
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
            self._zeroed[watched] = None, _part(tensor, None), why
        if why is None:
            self.end(watched)
            history.has_trained = True
            if mask is not None:
                self._zeroed[watched] = mask, _part(tensor, mask), MASKED
            return
        spell = self._spell(watched, why)
        spell.updates += is_new and any_trains
        spell.counts |= spell.updates > 1 or why == ZEROED
        is_unscheduled_zero = why == ZERO_RATE and not group.get("initial_lr")
        spell.is_telling = bool(spell.updates) or is_unscheduled_zero


def _is_retired(history: _History, holding: frozenset[int]) -> bool:
    """An old optimizer may live on in a scheduler, long after a narrower one has replaced it."""
    history.passed_over += holding < history.holding
    return history.passed_over > 1 and not history.takes_turns


def _part(tensor: Tensor, mask: Tensor | None) -> str:
    return fingerprint(tensor if mask is None else tensor.detach()[mask.to(tensor.device)])


def _living_holdings() -> list[set[int]]:
    """What each optimizer holds. Only the garbage collector knows those yet to step."""
    return [
        {id(tensor) for group in vars(found).get("param_groups", ()) for tensor in group["params"]}
        for found in gc.get_objects()
        if Optimizer in type(found).__mro__
    ]
