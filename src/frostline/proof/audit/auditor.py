"""Work out what looked frozen when, and what moved or behaved as unfrozen meanwhile.

The model is inspected before each forward pass and each update, so a freeze or a thaw takes effect
from the next of those. That is cheap: a frozen parameter is hashed when it freezes, when it
thaws, at the end, and in between only if something may have written to it.
"""

from collections.abc import Collection, Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from frostline._torch_compat import BatchNormBase, DropoutBase, own_buffers
from frostline.plan.model_index import join, lineage, parent_of
from frostline.plan.roles import is_norm
from frostline.proof.audit.findings import Finding, Findings
from frostline.proof.audit.gradients import GradientWatcher
from frostline.proof.audit.idleness import NO_GRADIENT, IdleParameters, IdleStreak
from frostline.proof.audit.replicas import ReplicaComparer
from frostline.proof.audit.tensors import WatchedModel, WatchedTensor, held_id, overlap

_NAMED = "named as frozen"
_FLAGGED = "requires_grad=False"


class Auditor:
    def __init__(self, model: nn.Module, named: Collection[str], replicas: ReplicaComparer) -> None:
        self.model, self.gradients, self.updates = WatchedModel(model), GradientWatcher(), 0
        self._named, self._replicas, self._is_first_pass = named, replicas, True
        self._idle = IdleParameters(self.gradients, self._report)
        self._candidates: dict[tuple[Finding, frozenset[IdleStreak]], bool] = {}
        """Each finding holds if all its streaks count. The value says whether it is a leak."""
        self._leaked: set[str] = set()
        self._frozen: set[str] = set()
        self._in_training: dict[int, bool] = {}
        """This tells, of each module seen to run since it froze, if it ever did in training
        mode."""
        self._not_fixed: dict[str, tuple[str, bool]] = {}
        """For each module that was no fixed function since the last update: the cause, and whether
        autograd was on."""
        self._has_stepped = self._has_run = False
        self._inspect(self.model.inside(""), between_passes=True)

    def before_pass(self, name: str) -> None:
        """Inspect the module of this name, which is about to be called from outside the model."""
        if self._is_first_pass:
            self._is_first_pass = False
            self._replicas.join()
            # A wrapper made in the block has just copied rank 0's tensors to the other ranks.
            for watched in self.model.tensors.values() if self._replicas.rank else ():
                if watched.frozen or not watched.is_parameter:
                    watched.record()
        if self._has_stepped or not self._has_run or not name:
            self._follow_model()
            name = ""
        self._idle.check_zeroed()
        if self._has_stepped:
            self._close_update()
        self._has_run = True
        self._inspect(self.model.inside(name), between_passes=True)

    def running(self, name: str, module: nn.Module) -> None:
        self._in_training[id(module)] = module.training or self._in_training.get(id(module), False)
        if cause := _why_not_fixed(module):
            statistics = self.model.tensors.get(join(name, "running_mean"))
            if why := self._why_frozen(name) or (statistics and statistics.frozen):
                self._warn(name, cause, why)
            else:
                self._not_fixed[name] = cause, torch.is_grad_enabled()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._has_run:
            self._follow_model()
        groups = {held_id(p): group for group in optimizer.param_groups for p in group["params"]}
        if not any(held_id(watched.current()) in groups for watched in self.model.parameters):
            if not self.updates:
                self._idle.before_foreign_update(self.model.parameters)
            return
        self.updates += 1
        self._inspect(self.model.inside(""), between_passes=not self._has_run)
        self._idle.before_update(optimizer, groups, self.model.parameters)
        self._has_stepped = True
        if not self._has_run:  # Compiled code hides its forward passes.
            self._close_update()

    def finish(self, found: Findings) -> None:
        self._follow_model()
        if self._has_stepped:
            self._close_update()
        self._inspect(self.model.inside(""), between_passes=False)
        for watched in self.model.tensors.values():
            self._check(watched, thorough=True)
        self._idle.finish()
        self._warn_of_ties()
        leaks: dict[str, Finding] = {}
        warnings: dict[tuple[str, str], Finding] = {}
        for (finding, streaks), is_leak in self._candidates.items():
            if not all(streak.counts for streak in streaks):
                continue
            if is_leak:
                leaks.setdefault(finding.name, finding)
            else:
                warnings.setdefault((finding.name, finding.cause), finding)
        order = {name: place for place, name in enumerate(self.model.tensors)}
        found.leaks.update(sorted(leaks.items(), key=lambda item: order.get(item[0], -1)))
        found.warnings.extend(warnings.values())
        frozen = self._frozen | self._idle.looked_frozen | leaks.keys()
        found.frozen.extend(sorted(frozen, key=lambda name: order.get(name, -1)))

    def _follow_model(self) -> None:
        for gone in self.model.follow():
            self._check(gone, thorough=True)
            self._idle.end(gone)

    def _why_frozen(self, module: str) -> str | None:
        """Return why a module is plainly frozen, if it is."""
        if module in self._named:
            return _NAMED
        frozen_with = self.model.frozen_with(module)
        return frozen_with[0].frozen if frozen_with and all(w.frozen for w in frozen_with) else None

    def _inspect(self, tensors: Iterable[WatchedTensor], between_passes: bool) -> None:
        """Follow freezes and thaws. Unless this is `between_passes`, a write may yet be undone."""
        for watched in tensors:
            tensor = watched.current()
            if watched.is_parameter:
                why = None if tensor.requires_grad else _FLAGGED
                # One that has thawed and has a gradient ran unseen, and may have trained since.
                counts = why or tensor.grad is None or watched in self._idle.not_skipped
                counts = counts or not watched.is_written()
                # After the tensor's backward pass it would be too late to start watching.
                if between_passes and (self._has_run or not self.updates):
                    self.gradients.watch(tensor)
            else:
                why = self._why_frozen(parent_of(watched.name))
                # Otherwise what moved it may be a pass since the thaw, or a phase that has ended.
                counts = why or self._in_training.get(id(watched.module), False)
            if watched.name in self._named:
                why = counts = _NAMED
            if why and not watched.frozen:
                self._idle.end(watched)
                watched.record()
                self._frozen.add(watched.name)
                self._in_training.pop(id(watched.module), None)
            elif watched.frozen and counts and (between_passes or not why):
                self._check(watched, thorough=not why)
            if not why and not watched.is_parameter and (watched.frozen or not watched.is_recorded):
                watched.record()
            watched.frozen = why
            watched.was_frozen |= bool(why)

    def _check(self, watched: WatchedTensor, thorough: bool) -> None:
        cause = self._idle.not_skipped.pop(watched, None)
        is_open = watched.frozen and watched.name not in self._leaked
        if is_open and watched.moved(thorough or cause is not None):
            self._report(watched, cause, watched.frozen or "", ())

    def _close_update(self) -> None:
        """Now that the update has shown what was idle, judge the forward passes that led to it."""
        leaking = set()
        for watched in self.model.buffers:
            moved = not watched.frozen and watched.moved(thorough=False)
            if moved and (streaks := self._streaks(parent_of(watched.name))):
                self._report(watched, None, streaks[0].why, streaks)
                leaking.add(parent_of(watched.name))
        for name, (cause, had_autograd) in self._not_fixed.items():
            streaks = self._streaks(name)
            # A head that no loss used may behave as it likes, if it stores nothing.
            if streaks and (name in leaking or not had_autograd or streaks[0].why != NO_GRADIENT):
                self._warn(name, cause, streaks[0].why, streaks)
        self._not_fixed.clear()
        self._has_stepped = self._has_run = False
        self._candidates = {
            (finding, streaks): is_leak
            for (finding, streaks), is_leak in self._candidates.items()
            if all(streak.counts or not streak.is_over for streak in streaks)
        }

    def _streaks(self, module: str) -> list[IdleStreak]:
        """Return the idle streaks by which a module looks frozen, or none if some of it trains."""
        streaks = []
        for watched in self.model.frozen_with(module):
            if watched in self._idle.streaks:
                streaks.append(self._idle.streaks[watched])
            elif not watched.frozen:
                return []
        return streaks

    def _report(
        self, watched: WatchedTensor, cause: str | None, why: str, streaks: Iterable[IdleStreak]
    ) -> None:
        if cause in (None, "trains") and (partner := self._training_partner(watched)):
            cause, why = "tied", f"{why}; shares its memory with {partner.name}"
        is_leak = cause != "no_optimizer"
        if is_leak and not streaks:
            self._leaked.add(watched.name)
        finding = Finding(watched.name, cause or self._cause(watched), why)
        self._candidates[finding, frozenset(streaks)] = is_leak

    def _warn(self, name: str, cause: str, why: str, streaks: Iterable[IdleStreak] = ()) -> None:
        self._candidates[Finding(name or "the model", cause, why), frozenset(streaks)] = False

    def _cause(self, watched: WatchedTensor) -> str:
        """Return the cause of a change that no optimizer made."""
        module, tensor = watched.module, watched.tensor
        if getattr(module, "max_norm", None) is not None:
            return "self_write"
        if watched.is_parameter:
            by_hand = watched.frozen and tensor.requires_grad and self.gradients.reached(tensor, 0)
            return "trains" if by_hand else "write"
        if self._in_training.get(id(module), module.training and self.updates):
            is_statistic = is_norm(module) or "running_mean" in own_buffers(module)
            return "statistics" if is_statistic else "self_write"
        return "write"

    def _training_partner(self, watched: WatchedTensor) -> WatchedTensor | None:
        for other in self.model.parameters:
            is_free = not other.frozen and other not in self._idle.streaks
            trains = other is not watched and (is_free or self._idle.has_trained(other))
            is_alias = not watched.frozen and other.tensor is watched.tensor
            if trains and not is_alias and overlap(watched.tensor, other.tensor):
                return other
        return None

    def _warn_of_ties(self) -> None:
        """Warn where thawing an output layer also thaws a tied embedding in the frozen part."""
        names: dict[int, list[WatchedTensor]] = {}
        for watched in self.model.parameters:
            if self._idle.has_trained(watched) and not watched.frozen:
                names.setdefault(id(watched.tensor), []).append(watched)
        for tie in (tie for tie in names.values() if len(tie) > 1):
            for watched in tie:
                for outer in lineage(parent_of(watched.name)):
                    inside = [w for w in self.model.inside(outer) if w.is_parameter]
                    if rest := [w for w in inside if w not in tie]:
                        outside = [w.name for w in tie if w not in inside]
                        if outside and all(w.frozen for w in rest):
                            why = f"the rest of {outer} is frozen; it is also {outside[0]}"
                            self._warn(watched.name, "tied", why)
                        break


def _why_not_fixed(module: nn.Module) -> str | None:
    """Return why a call of the module is no fixed function of each sample, if it is not."""
    if isinstance(module, BatchNormBase):
        return "batch" if module.training or module.running_mean is None else None
    is_stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    has_own = is_stacked or isinstance(module, nn.MultiheadAttention)
    rate = module.p if isinstance(module, DropoutBase) else has_own and module.dropout
    return "dropout" if rate and module.training else None
