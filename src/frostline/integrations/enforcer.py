"""Keep `Freeze` rules in a loop that another library runs.

The plan is the `Planner`'s, as in an `Engine`. A frozen parameter has no gradient, so the library's
optimizer skips it with all its state. The plan follows from the library's own count of updates, so
its checkpoints resume as they are. Whatever else moves a frozen tensor is out of our reach, and
`check` stops the run for it.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from frostline.engine.distributed.fsdp_units import FsdpUnits, is_sharded
from frostline.engine.enforcement import FreezeEnforcer
from frostline.engine.language_checks import ReferenceCheck, warn_of_rounded_frequencies
from frostline.errors import FrozenChangedError, PlanError, some
from frostline.integrations.ledger import CallbackLedger
from frostline.nn.attachments import wrappers_of
from frostline.plan.adaptive_rules import AdaptiveRule
from frostline.plan.model_index import ModelIndex, NameIndex, enclosing, parent_of
from frostline.plan.optimizers import SGD
from frostline.plan.planner import Plan, Planner
from frostline.plan.rules import Freeze, Optimize, Rule, Rules, depends_on_step, flatten
from frostline.plan.selectors import resolve_all
from frostline.plan.stages import OverStages, with_stages
from frostline.run.fingerprints import data_fingerprint
from frostline.tensors.changes import ChangeTracker
from frostline.tensors.digests import digest
from frostline.tensors.raw_bytes import checksum
from frostline.tensors.shards import is_shard

# The planner wants an optimizer for all that trains. This one stands for the library's.
_LIBRARY_OPTIMIZER = Optimize("*", SGD(lr=1.0))


class BaseFreezeCallback:
    """Holds the rules of a library's callback, and their enforcer while a run lasts."""

    def __init__(self, *rules: Rules, ledger: str | PathLike[str] | None = None) -> None:
        if not isinstance(ledger, str | PathLike | None) or ledger == "":
            raise PlanError(
                f'FreezeCallback: ledger must be a folder, as "run" is; got {ledger!r}.'
            )
        self.rules = tuple(map(_as_freeze, flatten(rules)))
        self._folder = None if ledger is None else Path(ledger).absolute()
        if not self.rules and ledger is None:
            raise PlanError(
                'FreezeCallback needs a rule, as in FreezeCallback(fl.Freeze("backbone")).'
            )
        self._enforcer: CallbackEnforcer | None = None
        self._hidden: list[Tensor] = []

    def _describe(self, trainer: str, model: nn.Module, data: Any, **facts: Any) -> dict[str, Any]:
        """Return what the ledger's record says of the run."""
        named = getattr(getattr(model, "config", None), "name_or_path", None)
        sources = {"model": str(named or type(model).__name__)}
        sources |= {"data": found} if (found := data_fingerprint(data)) else {}
        rules = [repr(rule) for rule in self.rules]
        return {"trainer": trainer, **facts, "sources": sources, "rules": rules}

    def _hide_from_ddp(self, model: nn.Module) -> None:
        """Clear the flags of what is frozen for good. Otherwise DistributedDataParallel would wait
        for every gradient that was needed when it was made."""
        model_index, lasting = ModelIndex(model), filterfalse(is_timed, self.rules)
        plan = Planner(model_index, [_LIBRARY_OPTIMIZER, *lasting]).certain(0)
        frozen = (tensor for name, tensor in model_index.parameters.items() if name in plan.frozen)
        self._hidden = [tensor.requires_grad_(False) for tensor in frozen if tensor.requires_grad]

    def _unhide(self) -> None:
        while self._hidden:
            self._hidden.pop().requires_grad_(True)

    def _release(self) -> None:
        if self._enforcer:
            self._enforcer.release()
        self._enforcer = None


def _as_freeze(rule: Rule) -> Freeze | OverStages:
    """Return the rule, unless a callback cannot keep it."""
    if isinstance(rule, OverStages) and rule.kind is Freeze:
        return rule
    if isinstance(rule, AdaptiveRule):
        raise PlanError(
            f"FreezeCallback cannot keep {rule!r}: the trainer's checkpoints have no place for "
            "its decisions. Use Freeze with since= or when=, or train with fl.fit or fl.Engine."
        )
    if not isinstance(rule, Freeze):
        raise PlanError(
            f"FreezeCallback keeps only Freeze rules, not {rule!r}: the optimizer and the "
            "loop stay the trainer's. Set it up there, or train with fl.Engine."
        )
    if rule.rows is not None:
        raise PlanError(
            f"FreezeCallback cannot keep {rule!r}: the trainer's optimizer updates whole "
            "tensors. Leave out rows=, or train with fl.Engine."
        )
    return rule


def is_timed(rule: Freeze | OverStages) -> bool:
    return isinstance(rule, OverStages) or depends_on_step(rule)


def release_leftover(model: nn.Module) -> None:
    """Release the model from a run that ended without telling its callback."""
    for wrapper in list(wrappers_of(model)):
        if isinstance(enforcer := getattr(wrapper, "__self__", None), CallbackEnforcer):
            enforcer.release()


def _selected_by(rules: Rules, name_index: NameIndex) -> frozenset[str]:
    freezes = (rule for rule in with_stages(rules, name_index) if isinstance(rule, Freeze))
    return resolve_all((one for rule in freezes for one in rule.selectors), name_index)


def _require_effect(rule: Rule, planner: Planner) -> None:
    refs = planner.model_index.refs
    selected = _selected_by(rule, planner.model_index.name_index)
    names = {name for name in selected if name in refs and refs[name].is_parameter}
    if names and names <= planner.found_frozen:
        raise PlanError(
            f"All that {rule!r} selects has requires_grad=False already, so it would never train. "
            "Remove the code that freezes it, and leave that to the rule."
        )


def _held_by(*optimizers: Optimizer) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(tensor) for group in groups for tensor in group["params"]}


class CallbackEnforcer(FreezeEnforcer):
    """Serves one run, from update `step` on. The model is left alone until the first batch."""

    def __init__(
        self, model: nn.Module, rules: Sequence[Freeze | OverStages], step: int, is_replicated: bool
    ) -> None:
        release_leftover(model)
        model_index = ModelIndex(model)
        planner = Planner(model_index, [_LIBRARY_OPTIMIZER, *rules], step)
        for rule in filter(is_timed, rules):
            _require_effect(rule, planner)
        super().__init__(planner)
        plans = [planner.certain(later) for later in planner.turning_points(step)]
        parameters = model_index.parameters
        self._may_train = [n for n in parameters if any(n not in plan.frozen for plan in plans)]
        selected = _selected_by(rules, model_index.name_index)
        chosen = {id(model_index.refs[n].tensor) for n in selected if n in model_index.refs}
        self._may_freeze = [n for n, p in parameters.items() if id(p) in chosen and p.requires_grad]
        self._is_replicated, self._step, self.is_active = is_replicated, step, False
        self._optimizers: list[Optimizer] = []
        self._checksums = ChangeTracker[str](checksum)
        self._reference = ReferenceCheck(model_index)
        self._reference.note(self._may_train)
        self.ledger: CallbackLedger | None = None
        self.is_sharded = is_sharded(model)
        """If so, all ranks must make the same calls, since they check and hash together."""
        self._units = FsdpUnits(model_index)
        self._shard_digests: dict[str, str] | None = None
        for plan in plans:
            self._units.require_one_type(plan.frozen)

    def start(self) -> None:
        """Apply the first plan."""
        warn_of_rounded_frequencies(self.model_index.model)
        self.follow(self._step)

    def open_ledger(
        self, folder: Path, facts: Mapping[str, Any] | None, is_retry: bool = False
    ) -> None:
        """Write a ledger from now on. Call this before `start`. Only rank 0 gives `facts`."""
        self._shard_digests, plan = {}, self.planner.decide(self._step)
        self._hash_shards(self.model_index.refs)
        if facts is not None:
            ledger = CallbackLedger(folder, self.planner, self._shard_digests)
            ledger.open(self._step, self._stored_names(plan), facts, is_retry)
            self.ledger = ledger

    def require_fit(self, optimizers: Iterable[Optimizer]) -> None:
        parameters, self._optimizers = self.model_index.parameters, list(optimizers)
        for optimizer in self._optimizers:
            own = _held_by(optimizer)
            is_lbfgs = isinstance(getattr(optimizer, "optimizer", optimizer), LBFGS)
            if is_lbfgs and (names := [n for n in self._may_freeze if id(parameters[n]) in own]):
                raise PlanError(
                    f"LBFGS updates all its tensors as one vector, so it cannot leave out "
                    f"{some(names)}. Give it only what always trains, or use another optimizer."
                )
        held = _held_by(*self._optimizers)
        if unheld := [name for name in self._may_train if id(parameters[name]) not in held]:
            raise PlanError(
                f"{some(unheld)} would train, now or after a thaw, but no optimizer holds it. Give "
                "the optimizer all that will ever train (it skips what is frozen), or add a "
                "Freeze for this."
            )

    def require_ddp_to_skip(self, setting: str) -> None:
        """Refuse to freeze later. Call this if DDP expects the same gradients in each update."""
        if self._may_freeze:
            raise PlanError(
                f"{some(self._may_freeze)} would be frozen for some updates, but "
                f"DistributedDataParallel waits for its gradient in each. Set {setting}, and "
                "leave static_graph off."
            )

    def follow(self, step: int) -> None:
        """Apply the plan for this count of completed updates. Call it before each forward pass."""
        self._step = step
        self._follow(self.modes.changed_flags() if self.is_active else {})

    def before_update(self, step: int) -> None:
        """Follow the flags. Call this between the last backward pass and the optimizer's step."""
        self._step = step
        self._follow(self._raised_flags())
        live = {n: p for n, p in self.model_index.parameters.items() if p.requires_grad}
        updated = [name for name, tensor in live.items() if tensor.grad is not None]
        if updated:  # An optimizer that takes a closure has yet to run it.
            self.unused.count(self.plan, live, updated, has_skipped=False)

    def checkpoint(self, step: int) -> None:
        """Check, and record a state that the trainer may resume from."""
        self.check(step)
        self._hash_shards(name for name in self.model_index.refs if name not in self._checksums)
        if self.ledger:
            self.ledger.checkpoint(step)

    def end(self, step: int, is_interrupted: bool = False, loaded: int | None = None) -> None:
        """Check, and close the ledger. The trainer may have `loaded` an earlier step's weights."""
        if loaded is None:
            self.checkpoint(step)
        elif self.ledger or (self.is_sharded and self._shard_digests is not None):
            late = self.ledger.let_go(step, loaded) if self.ledger else []
            self._checksums.forget(self._on_any_rank(late))
            self.check(step)
        self._hash_shards(self.model_index.refs)
        if self.ledger:
            self.ledger.end(step, is_interrupted)
        self.ledger = None

    def check(self, step: int, names: Iterable[str] | None = None) -> None:
        """Raise unless these frozen tensors, or all, have the bytes that they were frozen with."""
        names = self._checksums.signatures if names is None else sorted(names)
        stored = self.model_index.stored() if names else {}
        changed = self._checksums.changed((name, stored[name]) for name in names)
        if moved := self._on_any_rank(list(changed)):
            self._hash_shards(moved)
            ledger, self.ledger = self.ledger, None
            if ledger:
                ledger.breach(step, list(moved))
            raise FrozenChangedError(
                f"{some(moved)} changed while frozen. Something wrote to it outside the model's "
                "forward pass, or in compiled code: look for a moving average, a callback or a "
                "load_state_dict, and leave frozen tensors out of it."
            )

    def apply(self, plan: Plan) -> None:
        model_index, frozen = self.model_index, plan.frozen | plan.packed
        thawed = self._checksums.signatures.keys() - frozen.keys()
        self.check(self._step, thawed)
        self._checksums.forget(thawed)
        self.is_active = True
        super().apply(plan)
        self._units.follow_flags()
        self._hash_shards(name for name in plan.frozen if name not in self._checksums)
        for name, tensor in model_index.stored().items():
            if name in frozen and name not in self._checksums:
                is_buffer = name in model_index.refs and not model_index.refs[name].is_parameter
                if self._is_replicated and is_buffer:
                    # Each rank has moved its own. DDP would put rank 0's here in the next pass.
                    torch.distributed.broadcast(tensor, 0)
                self._checksums.record([(name, tensor)])
        if self.ledger:
            self.ledger.follow(self._step, self._stored_names(plan))
        self._reference.note(name for name in model_index.parameters if name not in frozen)
        self._unguard_calls()
        # A training step may call any part of the model, and never the model itself.
        around = enclosing(map(parent_of, plan.frozen))
        self._guard_calls({"", *around, *plan.evaluating}, self._guarded)
        self.warn_of_side_effects()

    def release(self) -> None:
        if self.is_active:
            self.is_active = False
            self._checksums.signatures.clear()
            self.ledger = None
            super().release()
            with suppress(PlanError):  # The flags are the user's again.
                self._units.follow_flags()

    def _on_any_rank(self, names: list[str]) -> list[str]:
        """Return these names, and those that the other ranks of a sharded model have."""
        if not self.is_sharded:
            return names
        found: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(found, names)
        return list(dict.fromkeys(name for theirs in found for name in theirs))

    def _hash_shards(self, names: Iterable[str]) -> None:
        """Compute, with the other ranks, the digests that the ledger is about to need."""
        if self.is_sharded and self._shard_digests is not None:
            refs = self.model_index.refs
            tensors = self.model_index.tensors(sorted(name for name in names if name in refs))
            self._shard_digests.update({n: digest(t) for n, t in tensors if is_shard(t)})

    def _stored_names(self, plan: Plan) -> list[str]:
        """Return the keys of the `state_dict` that the plan freezes."""
        return [n for n in self.model_index.stored() if n in plan.frozen or n in plan.packed]

    def _raised_flags(self) -> dict[str, bool]:
        """Return the flags that were set on frozen parameters. Within a batch, those that were
        cleared are left alone, since Lightning does that for the optimizers that must wait."""
        return {name: True for name, is_set in self.modes.changed_flags().items() if is_set}

    def _follow(self, flags: dict[str, bool]) -> None:
        with self.following_flags(flags, self._step, refused=self._cannot_train(flags)):
            plan = self.planner.decide(self._step)
            if self.is_active and plan is self.plan:
                self.modes.enforce()
            else:
                self.apply(plan)

    def _cannot_train(self, flags: dict[str, bool]) -> list[str]:
        """Return the parameters whose flag was set, though no update could reach them."""
        parameters = self.model_index.parameters
        held = _held_by(*self._optimizers) if flags else set()
        # DistributedDataParallel exchanges only the gradients that it was made with.
        unknown = self.planner.found_frozen if self._is_replicated else ()
        return [n for n in flags if flags[n] and (id(parameters[n]) not in held or n in unknown)]

    def _guarded(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_pass:
            self._reference.before_pass()
            self._follow(self._raised_flags())
        return self.run_guarded(call, *args, **kwargs)
