"""Take an engine's state as a `Checkpoint`, and put one back."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.tensor_bytes import checksum
from frostline.engine.cautions import warn_of_extra_state
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.executor import Executor
from frostline.engine.parallel.replicas import Replicas
from frostline.engine.witness import Witness
from frostline.errors import FormatError, some
from frostline.nn.clock import Clock
from frostline.optim.updater import Updater
from frostline.plan import outline, seeding
from frostline.plan.decision import Planner
from frostline.proof.ledger import Event

_BUFFER = "buffer/"


@dataclass
class Saver:
    clock: Clock
    planner: Planner
    updater: Updater
    executor: Executor
    witness: Witness
    replicas: Replicas

    def __post_init__(self) -> None:
        self._at_first = {name: (t.shape, checksum(t)) for name, t in self._unlisted().items()}

    def post_generators(self) -> None:
        """Before an exchange. So rank 0 can save without the others, and still have theirs."""
        if self.replicas.world > 1:
            self.replicas.post(lambda: seeding.capture(self._devices()))

    def take(self, **run: Any) -> tuple[Checkpoint, dict[str, Any]]:
        """After checking the ledger. Also returns the parts of an entry for it."""
        planner, updater, steps = self.planner, self.updater, self.clock.steps
        warn_of_extra_state(planner.inventory)
        survey = self.witness.survey(steps)
        counts = {key: survey.get(key, {}) for key in ("phases", "skipped")}
        others = self.replicas.posted()
        return Checkpoint(
            steps=steps,
            seed=self.clock.seed,
            manual=planner.manual,
            frozen=list(planner.certain(steps).frozen),
            optimizers=updater.kinds(),
            thaws=updater.thaws.since,
            loss_scale=updater.scale.state(),
            copies=updater.copies() | self._changed_unlisted(),
            model=planner.inventory.stored(),
            state=updater.state(),
            generators=[seeding.capture(self._devices()), *others],
            rules=outline.of_rules(planner),
            rates=outline.rates_so_far(planner, steps),
            answers=outline.answers_so_far(planner, steps),
            ledger={"link": self.witness.ledger.entries[-1]["link"], **counts},
            run=run,
        ), survey

    def share(self, saved: Checkpoint | None) -> Checkpoint | None:
        """Rank 0's, on every rank."""
        parts = self.replicas.hand_out("loading a checkpoint", saved and vars(saved))
        return Checkpoint(**parts) if parts else None

    def require_fit(self, saved: Checkpoint, path: Path) -> None:
        planner, manual = self.planner, self.planner.manual
        saved.require_fit(path, planner.inventory.stored(), self.updater.kinds())
        planner.override(saved.manual, saved.steps)
        frozen = planner.certain(saved.steps).frozen
        planner.override(manual, self.clock.steps)
        if odd := sorted(frozen.keys() ^ set(saved.frozen)):
            changes = saved.changes(planner)
            raise FormatError(
                f"{path}: the rules it was saved with and these disagree on whether {some(odd)} "
                f"is frozen at step {saved.steps}{': ' * bool(changes)}{some(changes)}. "
                "Give the same rules."
            )

    def put(self, saved: Checkpoint, phase: str | None, event: Event, **more: Any) -> None:
        """`event` and `more` are for the ledger."""
        planner, steps, rank = self.planner, saved.steps, self.replicas.rank
        planner.override(saved.manual, steps)
        tensors = planner.inventory.stored()
        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(saved.model[name])
            for name, tensor in self._unlisted().items():
                if (
                    value := saved.copies.get(_BUFFER + name)
                ) is not None and value.shape == tensor.shape:
                    tensor.copy_(value)
                    tensors[name] = tensor
        copies = {key: value for key, value in saved.copies.items() if not key.startswith(_BUFFER)}
        self.updater.restore(saved.state, copies, saved.loss_scale)
        self.updater.thaws.since = dict(saved.thaws)
        self.clock._seed = saved.seed
        self.clock._set(steps)
        self.executor.apply(planner.certain(steps, phase))
        self.executor.follow(tensors)
        self.witness.restart(event, planner.certain(steps), steps, **more)
        self.witness.phases = Counter(saved.ledger.get("phases", {}))
        self.witness.skipped = Counter(saved.ledger.get("skipped", {}))
        if rank < len(saved.generators):
            seeding.restore(saved.generators[rank], self._devices())
        else:
            seeding.seed_all(seeding.derived(saved.seed, steps, rank), self._devices())

    def _unlisted(self) -> dict[str, Tensor]:
        """Buffers outside the `state_dict`."""
        slots = self.planner.inventory.slots
        return {name: slot.tensor for name, slot in slots.items() if not slot.is_stored}

    def _changed_unlisted(self) -> dict[str, Tensor]:
        """One that has changed its shape is a cache, which its module will fill again."""
        return {
            _BUFFER + name: tensor
            for name, tensor in self._unlisted().items()
            if (first := self._at_first.get(name))
            if first[0] == tensor.shape and first[1] != checksum(tensor)
        }

    def _devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self.planner.inventory.parameters.values()}
