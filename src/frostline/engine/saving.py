"""Take an engine's state as a `Checkpoint`, and restore it from one."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.base_record import BaseRecord, digests_of
from frostline.engine.adaptive import AdaptiveStepper
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.checks import warn_of_extra_state
from frostline.engine.frozen_precision import require_readable
from frostline.engine.stepper import Stepper
from frostline.errors import FormatError, TrainingError, some, warn
from frostline.plan import descriptions, rng
from frostline.plan.decisions import Decision
from frostline.proof.ledger import Event
from frostline.tensors.changes import ChangeTracker, content_key
from frostline.tensors.raw_bytes import checksum
from frostline.tensors.storage import storage_of

_BUFFER, _PRECISION, _ORIGIN = "buffer/", "precision/", "origin/"


class Saver:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._strategy = stepper, stepper.strategy
        self._planner, self._model_index = stepper.planner, stepper.planner.model_index
        self._adaptive = stepper if isinstance(stepper, AdaptiveStepper) else None
        self._initial = ChangeTracker(content_key, self._unlisted().items())

    def save(self, path: Path) -> None:
        if (strategy := self._strategy).saves:
            with strategy.communicator.sharing_errors() if strategy.is_sharded else nullcontext():
                strategy.before_saving()
                saved, entry = self.take()
                strategy.write(saved, path, entry["frozen"] | entry["free"])
            self._stepper.integrity.ledger.add("checkpoint", **entry)

    def load(self, path: Path) -> None:
        self._stepper.follow_model()
        with self._strategy.communicator.sharing_errors():
            if saved := self.read(path) if self._strategy.communicator.is_main else None:
                self.require_fit(saved, path)
            saved = self.share(saved)
        assert saved is not None
        if changes := saved.changes(self._planner):
            warn(f"{path} was saved with other rules, and these now apply: {'; '.join(changes)}.")
        self.restore(saved, "load", after=saved.ledger.get("link"))

    def take(self, **run: Any) -> tuple[Checkpoint, dict[str, Any]]:
        """Check the ledger. Return a checkpoint with the run's own facts, and its ledger entry."""
        stepper, planner, updater = self._stepper, self._planner, self._stepper.updater
        if stepper.update.weight:
            raise TrainingError(
                "save() would lose the gradients gathered so far. Call step() first."
            )
        stepper.follow_model()
        warn_of_extra_state(self._model_index)
        steps = stepper.clock.steps
        entry = stepper.integrity.full_entry(steps)
        counts = {key: entry.get(key, {}) for key in ("phases", "skipped")}
        devices = self._model_index.devices()
        precision = stepper.executor.precision.state()
        decisions, origins = self._adaptive.state() if self._adaptive else (None, {})
        return Checkpoint(
            steps=steps,
            seed=stepper.clock.seed,
            manual=planner.manual,
            flags=planner.flags,
            frozen=list(planner.steady(steps).frozen),
            packed=list(planner.steady(steps).packed),
            optimizers=updater.kinds(),
            thaws=updater.thaws.since,
            loss_scale=updater.scale.state(),
            copies=updater.copies()
            | self._changed_unlisted()
            | {_PRECISION + key: t for key, t in precision.items()}
            | {f"{_ORIGIN}{number}": t for number, t in origins.items()},
            model=planner.model_index.stored(),
            state=updater.state(),
            generators=[rng.capture(devices), *self._strategy.communicator.posted()],
            rules=descriptions.describe_rules(planner),
            rates=descriptions.rates_so_far(planner, steps),
            answers=descriptions.answers_so_far(planner, steps),
            ledger={"link": stepper.integrity.ledger.entries[-1]["link"], **counts},
            run=run,
            skips_rows=stepper.executor.skips_rows,
            decisions=decisions,
        ), entry

    def read(self, path: Path) -> Checkpoint:
        return Checkpoint.read(path, lazily=self._strategy.is_sharded)

    def share(self, saved: Checkpoint | None) -> Checkpoint | None:
        return self._strategy.share(saved)

    def require_fit(self, saved: Checkpoint, path: Path) -> None:
        planner, model_index = self._planner, self._model_index
        manual, flags = planner.manual, planner.flags
        stored = model_index.stored()
        if saved.base:
            base = BaseRecord.of(saved.base, path)
            left_out = {
                k: t for k, t in stored.items() if k in base.sha256 and k not in saved.model
            }
            base.require_same(base.sha256 | digests_of(left_out), path, "this model")
            stored = {key: tensor for key, tensor in stored.items() if key not in left_out}
        # A checkpoint of the first release has no parts of packed weights.
        stored = {
            k: t for k, t in stored.items() if k in saved.model or k not in model_index.packed
        }
        saved.require_fit(path, stored, self._stepper.updater.kinds())
        if other := [
            key
            for key in stored
            if self._is_read_only(key) and checksum(stored[key]) != checksum(saved.model[key])
        ]:
            raise FormatError(
                f"{path}: saved with other quantised weights: {some(other)} differs, and cannot be "
                "loaded in place. Build the model from the same weights, quantised in the same way."
            )
        require_readable(_copies_under(_PRECISION, saved), path)
        planner.override(saved.manual, saved.flags, saved.steps)
        before = self._put_on_record(saved.seed, _settled_in(saved))
        frozen = planner.steady(saved.steps).frozen
        self._put_on_record(*before)
        planner.override(manual, flags, self._stepper.clock.steps)
        if odd := sorted(frozen.keys() ^ set(saved.frozen)):
            changes = saved.changes(planner)
            raise FormatError(
                f"{path}: the rules it was saved with and these disagree on whether {some(odd)} "
                f"is frozen at step {saved.steps}{': ' * bool(changes)}{some(changes)}. "
                "Give the same rules."
            )

    def restore(self, saved: Checkpoint, event: Event, **more: Any) -> None:
        """Resume from a checkpoint, on every rank. `event` and `more` go into the ledger."""
        stepper, planner, steps = self._stepper, self._planner, saved.steps
        stepper.abandon()
        planner.override(saved.manual, saved.flags, steps)
        self._put_on_record(saved.seed, _settled_in(saved))
        self._load_tensors(saved)
        stepper.updater.restore(saved.state, saved.copies, saved.loss_scale)
        stepper.updater.thaws.since = dict(saved.thaws)
        stepper.clock.state.seed = saved.seed
        stepper.clock.state.set_steps(steps)
        stepper.executor.skips_rows = saved.skips_rows
        stepper.executor.precision.restore(_copies_under(_PRECISION, saved))
        if self._adaptive:
            origins = {int(key): t for key, t in _copies_under(_ORIGIN, saved).items()}
            self._adaptive.restore(saved.decisions or {}, origins)
        stepper.executor.apply(planner.certain(steps, stepper.phase))
        stepper.executor.follow(self._model_index.refs)
        stepper.integrity.restart(event, planner.steady(steps), steps, **more)
        stepper.integrity.phases.update(saved.ledger.get("phases", {}))
        stepper.integrity.skipped.update(saved.ledger.get("skipped", {}))
        rank, devices = self._strategy.communicator.rank, self._model_index.devices()
        if rank < len(saved.generators):
            rng.restore(saved.generators[rank], devices)
        else:
            rng.seed_all(rng.derived(saved.seed, steps, rank), devices)
        stepper.update.history.change_to(stepper.executor.plan)
        self._strategy.start(stepper.executor, "loading a checkpoint")

    def _put_on_record(self, seed: int, settled: list[Decision]) -> tuple[int, list[Decision]]:
        """Give the planner what its decisions follow from, and return what it had."""
        if (decisions := self._planner.decisions) is None:
            return seed, settled
        before = decisions.seed, decisions.settled
        decisions.seed, decisions.settled = seed, settled
        return before

    @torch.no_grad()
    def _load_tensors(self, saved: Checkpoint) -> None:
        packed = self._model_index.packed
        for name, tensor in self._model_index.stored().items():
            if name in saved.model and (name not in packed or packed[name].is_writable):
                storage_of(tensor).load(tensor, saved.model[name])
        for name, tensor in self._unlisted().items():
            value = saved.copies.get(_BUFFER + name)
            if value is not None and value.shape == tensor.shape:
                tensor.copy_(value)

    def _is_read_only(self, key: str) -> bool:
        """Return whether this is a packed weight that loading cannot restore. One beside a
        parameter that may train can be derived from it, and is left to follow."""
        model_index = self._model_index
        if (part := model_index.packed.get(key)) is None or part.is_writable:
            return False
        holder = model_index.holder_of(key)
        if holder in model_index.refs:
            return holder in model_index.untrainable or not model_index.refs[holder].is_parameter
        return not any(True for _ in part.module.parameters())

    def _unlisted(self) -> dict[str, Tensor]:
        """Return the buffers that are outside the `state_dict`."""
        return {n: ref.tensor for n, ref in self._model_index.refs.items() if not ref.is_stored}

    def _changed_unlisted(self) -> dict[str, Tensor]:
        """Return those that have other values than at the start. One that has another shape is a
        cache, which its module will fill again."""
        buffers = self._unlisted()
        shapes = {name: shape for name, (shape, *_) in self._initial.signatures.items()}
        same_shape = ((name, t) for name, t in buffers.items() if t.shape == shapes.get(name))
        return {_BUFFER + name: buffers[name] for name in self._initial.changed(same_shape)}


def _copies_under(prefix: str, saved: Checkpoint) -> dict[str, Tensor]:
    keys = [key for key in saved.copies if key.startswith(prefix)]
    return {key.removeprefix(prefix): saved.copies[key] for key in keys}


def _settled_in(saved: Checkpoint) -> list[Decision]:
    return (
        list(saved.decisions["made"]) if saved.decisions and "settling" in saved.decisions else []
    )
