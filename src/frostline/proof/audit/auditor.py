"""Work out what looked frozen when, and what moved or behaved as unfrozen meanwhile.

The model is looked at before each forward pass and each update, so a freeze or a thaw takes effect
from the next of those. A look is cheap: a frozen parameter is hashed when it freezes, when it
thaws, at the end, and in between only if something may have written to it.
"""

from collections.abc import Collection, Iterable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from frostline.plan.inventory import join, lineage, parent_of
from frostline.plan.roles import is_norm
from frostline.proof.audit.findings import Finding, Findings
from frostline.proof.audit.gradients import Gradients
from frostline.proof.audit.idleness import NO_GRADIENT, Idleness, Spell
from frostline.proof.audit.tensors import Members, Watched, overlap

_NAMED = "named as frozen"
_FLAGGED = "requires_grad=False"


class Auditor:
    def __init__(self, model: nn.Module, named: Collection[str]) -> None:
        self.members, self.gradients, self.updates = Members(model), Gradients(), 0
        self._named = named
        self._idleness = Idleness(self.gradients, self._report)
        self._claims: dict[tuple[Finding, frozenset[Spell]], bool] = {}
        """Each holds if all its spells count. The value says whether it is a leak."""
        self._leaked: set[str] = set()
        self._frozen: set[str] = set()
        self._in_training: dict[int, bool] = {}
        """For each module that was seen to run since it froze, whether ever in training mode."""
        self._unruly: dict[str, tuple[str, bool]] = {}
        """Since the last update, by module: how it behaved, and whether autograd was on."""
        self._has_stepped = self._has_run = False
        self._look(self.members.inside(""), at_rest=True)

    def before_pass(self, name: str) -> None:
        """The module of this name is called from outside the model."""
        if self._has_stepped or not self._has_run or not name:
            self._follow_model()
            name = ""
        self._idleness.settle()
        if self._has_stepped:
            self._close_update()
        self._has_run = True
        self._look(self.members.inside(name), at_rest=True)

    def running(self, name: str, module: nn.Module) -> None:
        self._in_training[id(module)] = module.training or self._in_training.get(id(module), False)
        if cause := _behaviour(module):
            statistics = self.members.tensors.get(join(name, "running_mean"))
            if why := self._why(name) or (statistics and statistics.frozen):
                self._claim(Finding(name or "the model", cause, why), (), is_leak=False)
            else:
                self._unruly[name] = cause, torch.is_grad_enabled()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._has_run:
            self._follow_model()
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        if not any(id(watched.current()) in groups for watched in self.members.parameters):
            if not self.updates:
                self._idleness.before_foreign_update(self.members.parameters)
            return
        self.updates += 1
        self._look(self.members.inside(""), at_rest=not self._has_run)
        self._idleness.before_update(optimizer, groups, self.members.parameters)
        self._has_stepped = True
        if not self._has_run:  # Compiled code hides its forward passes.
            self._close_update()

    def start_again(self) -> None:
        """Forget the values that were found."""
        for watched in self.members.tensors.values():
            if watched.frozen or not watched.is_parameter:
                watched.note()

    def finish(self, found: Findings) -> None:
        self._follow_model()
        if self._has_stepped:
            self._close_update()
        self._look(self.members.inside(""), at_rest=False)
        for watched in self.members.tensors.values():
            self._check(watched, thorough=True)
        self._idleness.finish()
        self._warn_of_ties()
        leaks: dict[str, Finding] = {}
        warnings: dict[tuple[str, str], Finding] = {}
        for (finding, spells), is_leak in self._claims.items():
            if not all(spell.counts for spell in spells):
                continue
            if is_leak:
                leaks.setdefault(finding.name, finding)
            else:
                warnings.setdefault((finding.name, finding.cause), finding)
        order = {name: place for place, name in enumerate(self.members.tensors)}
        found.leaks.update(sorted(leaks.items(), key=lambda item: order.get(item[0], -1)))
        found.warnings.extend(warnings.values())
        frozen = self._frozen | self._idleness.looked_frozen | leaks.keys()
        found.frozen.extend(sorted(frozen, key=lambda name: order.get(name, -1)))

    def _follow_model(self) -> None:
        for gone in self.members.follow():
            self._check(gone, thorough=True)
            self._idleness.end(gone)

    def _why(self, module: str) -> str | None:
        """Why a module is plainly frozen, if it is."""
        if module in self._named:
            return _NAMED
        deciders = self.members.deciders(module)
        return deciders[0].frozen if deciders and all(w.frozen for w in deciders) else None

    def _look(self, tensors: Iterable[Watched], at_rest: bool) -> None:
        """Follow freezes and thaws. Unless the model is `at_rest`, a write may yet be undone."""
        for watched in tensors:
            tensor = watched.current()
            if watched.is_parameter:
                why = None if tensor.requires_grad else _FLAGGED
                # One that has thawed and has a gradient ran unseen, and may have trained since.
                counts = why or tensor.grad is None or watched in self._idleness.pushed
                counts = counts or not watched.is_written()
                if at_rest and (self._has_run or not self.updates):  # Not after its backward pass.
                    self.gradients.watch(tensor)
            else:
                why = self._why(parent_of(watched.name))
                # Otherwise what moved it may be a pass since the thaw, or a phase that has ended.
                counts = why or self._in_training.get(id(watched.module), False)
            if watched.name in self._named:
                why = counts = _NAMED
            if why and not watched.frozen:
                self._idleness.end(watched)
                watched.note()
                self._frozen.add(watched.name)
                self._in_training.pop(id(watched.module), None)
            elif watched.frozen and counts and (at_rest or not why):
                self._check(watched, thorough=not why)
            if not why and not watched.is_parameter and (watched.frozen or not watched.is_noted):
                watched.note()
            watched.frozen = why
            watched.was_frozen |= bool(why)

    def _check(self, watched: Watched, thorough: bool) -> None:
        cause = self._idleness.pushed.pop(watched, None)
        is_open = watched.frozen and watched.name not in self._leaked
        if is_open and watched.moved(thorough or cause is not None):
            self._report(watched, cause, watched.frozen or "", ())

    def _close_update(self) -> None:
        """Now that the update has shown what was idle, judge the forward passes that led to it."""
        leaking = set()
        for watched in self.members.buffers:
            moved = not watched.frozen and watched.moved(thorough=False)
            if moved and (spells := self._spells(parent_of(watched.name))):
                self._report(watched, None, spells[0].why, spells)
                leaking.add(parent_of(watched.name))
        for name, (cause, had_autograd) in self._unruly.items():
            spells = self._spells(name)
            # A head that no loss used may behave as it likes, if it stores nothing.
            if spells and (name in leaking or not had_autograd or spells[0].why != NO_GRADIENT):
                self._claim(Finding(name or "the model", cause, spells[0].why), spells, False)
        self._unruly.clear()
        self._has_stepped = self._has_run = False
        self._claims = {
            (finding, spells): is_leak
            for (finding, spells), is_leak in self._claims.items()
            if all(spell.counts or not spell.is_over for spell in spells)
        }

    def _spells(self, module: str) -> list[Spell]:
        """Those by which a module looks frozen; none if some of it trains."""
        spells = []
        for watched in self.members.deciders(module):
            if watched in self._idleness.spells:
                spells.append(self._idleness.spells[watched])
            elif not watched.frozen:
                return []
        return spells

    def _report(
        self, watched: Watched, cause: str | None, why: str, spells: Iterable[Spell]
    ) -> None:
        if cause in (None, "trains") and (partner := self._training_partner(watched)):
            cause, why = "tied", f"{why}; shares its memory with {partner.name}"
        finding = Finding(watched.name, cause or self._cause(watched), why)
        self._claim(finding, spells, is_leak=cause != "no_optimizer")

    def _claim(self, finding: Finding, spells: Iterable[Spell], is_leak: bool) -> None:
        if is_leak and not spells:
            self._leaked.add(finding.name)
        self._claims[finding, frozenset(spells)] = is_leak

    def _cause(self, watched: Watched) -> str:
        """Of a change that no optimizer made."""
        module, tensor = watched.module, watched.tensor
        if getattr(module, "max_norm", None) is not None:
            return "self_write"
        if watched.is_parameter:
            by_hand = watched.frozen and tensor.requires_grad and self.gradients.reached(tensor, 0)
            return "trains" if by_hand else "write"
        if self._in_training.get(id(module), module.training and self.updates):
            is_statistic = is_norm(module) or "running_mean" in module._buffers
            return "statistics" if is_statistic else "self_write"
        return "write"

    def _training_partner(self, watched: Watched) -> Watched | None:
        for other in self.members.parameters:
            is_free = not other.frozen and other not in self._idleness.spells
            trains = other is not watched and (is_free or self._idleness.has_trained(other))
            shares_our_fate = not watched.frozen and other.tensor is watched.tensor
            if trains and not shares_our_fate and overlap(watched.tensor, other.tensor):
                return other
        return None

    def _warn_of_ties(self) -> None:
        """Thawing an output layer also thaws the embedding in the frozen part that it shares."""
        names: dict[int, list[Watched]] = {}
        for watched in self.members.parameters:
            if self._idleness.has_trained(watched) and not watched.frozen:
                names.setdefault(id(watched.tensor), []).append(watched)
        for tie in (tie for tie in names.values() if len(tie) > 1):
            for watched in tie:
                for outer in lineage(parent_of(watched.name)):
                    inside = [w for w in self.members.inside(outer) if w.is_parameter]
                    if rest := [w for w in inside if w not in tie]:
                        outside = [w.name for w in tie if w not in inside]
                        if outside and all(w.frozen for w in rest):
                            why = f"the rest of {outer} is frozen; it is also {outside[0]}"
                            self._claim(Finding(watched.name, "tied", why), (), is_leak=False)
                        break


def _behaviour(module: nn.Module) -> str | None:
    """How a call of the module is no fixed function of each sample, if it is not."""
    if isinstance(module, _BatchNorm):
        return "batch" if module.training or module.running_mean is None else None
    is_stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    has_own = is_stacked or isinstance(module, nn.MultiheadAttention)
    rate = module.p if isinstance(module, _DropoutNd) else has_own and module.dropout
    return "dropout" if rate and module.training else None
