"""Keep `Freeze` rules under Lightning's `Trainer`.

Parameters are frozen only once the optimizers exist. So one that filters by `requires_grad` still
holds what will thaw, and its groups are the same in every checkpoint.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from frostline.errors import PlanError, extra
from frostline.integrations.enforcer import BaseFreezeCallback, CallbackEnforcer, is_timed
from frostline.integrations.sharded_saving import fill_saved_state
from frostline.plan.rules import Rules
from frostline.run.fingerprints import data_fingerprint

__all__ = ["FreezeCallback"]

_pl = extra("lightning.pytorch", "lightning", "frostline.integrations.lightning")
_CONFLICTING = ("BaseFinetuning", "ModelPruning", "StochasticWeightAveraging", "WeightAveraging")


class FreezeCallback(BaseFreezeCallback, _pl.Callback):  # type: ignore[misc,name-defined]
    """Keeps the rules during `trainer.fit`. Their steps are `trainer.global_step`. `ledger` is a
    folder for a ledger that `frostline verify` reads.

    Trainer(callbacks=[FreezeCallback(fl.Freeze("backbone", until=500))])
    """

    def __init__(self, *rules: Rules, ledger: str | os.PathLike[str] | None = None) -> None:
        super().__init__(*rules, ledger=ledger)
        self._loss: Any = 0
        self._logged_step = 0
        self._before_validation: dict[str, Any] = {}
        self._modes: dict[nn.Module, bool] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        strategies, callbacks = _pl.strategies, _pl.callbacks
        strategy = trainer.strategy
        known = (
            strategies.SingleDeviceStrategy,
            strategies.DDPStrategy,
            strategies.ModelParallelStrategy,
        )
        if isinstance(strategy, strategies.DeepSpeedStrategy) or not isinstance(strategy, known):
            raise PlanError(
                f"FreezeCallback cannot keep its rules under {type(strategy).__name__}, which "
                'keeps the parameters in its own way. Use one device, strategy="ddp", or '
                "ModelParallelStrategy with fully_shard."
            )
        conflicting = (
            FreezeCallback,
            *(getattr(callbacks, n) for n in _CONFLICTING if hasattr(callbacks, n)),
        )
        for other in trainer.callbacks:
            if other is not self and isinstance(other, conflicting):
                raise PlanError(
                    f"FreezeCallback cannot keep its rules beside {type(other).__name__}, which "
                    "also decides what changes. Remove that, and give one FreezeCallback all rules."
                )
        if isinstance(strategy, strategies.DDPStrategy):
            with suppress(PlanError):  # Its layers may not exist yet. The start checks again.
                self._hide_from_ddp(pl_module)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, pl_module, has_ledger=False)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        # Otherwise Lightning would warn of modules in evaluation mode.
        self.on_train_end(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, pl_module, has_ledger=True)

    def _start(self, trainer: Any, pl_module: Any, has_ledger: bool) -> None:
        if len(trainer.optimizers) > 1 and (timed := list(filter(is_timed, self.rules))):
            raise PlanError(
                f"FreezeCallback cannot time {timed[0]!r}: with several optimizers, global_step "
                "counts the steps of each. Use one optimizer with several groups, or fl.Engine."
            )
        ddp = trainer.strategy.model
        is_replicated = isinstance(ddp, nn.parallel.DistributedDataParallel)
        enforcer = CallbackEnforcer(pl_module, self.rules, trainer.global_step, is_replicated)
        enforcer.require_fit(trainer.optimizers)
        for optimizer in trainer.optimizers if enforcer.is_sharded else ():
            fill_saved_state(optimizer)
        if is_replicated and (ddp.static_graph or not ddp.find_unused_parameters):
            enforcer.require_ddp_to_skip('strategy="ddp_find_unused_parameters_true"')
        if self._folder and has_ledger:
            facts = None
            if trainer.is_global_zero:
                data = trainer.train_dataloader
                facts = self._describe("lightning", pl_module, data, **_facts(trainer))
            enforcer.open_ledger(self._folder, facts)
        self._enforcer, self._loss, self._logged_step = enforcer, 0, trainer.global_step
        enforcer.start()
        self._modes = enforcer.modes.deferred

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._follow(trainer)

    def on_before_optimizer_step(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._enforcer:
            self._enforcer.before_update(trainer.global_step)
            self._modes = self._enforcer.modes.deferred

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if self._enforcer and self._enforcer.ledger and isinstance(loss, Tensor):
            # Lightning has divided the loss by the number of batches in an update.
            self._loss += loss.detach().float().mean()
            if trainer.global_step > self._logged_step:
                self._enforcer.ledger.log(trainer.global_step, loss=float(self._loss))
                self._loss, self._logged_step = 0, trainer.global_step

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        # Reading the metrics may exchange them, so every rank does.
        if self._enforcer and self._folder:
            self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._restore_modes()
        if self._enforcer and self._folder:
            # Lightning keeps the metrics of training among these.
            before, now = self._before_validation, trainer.callback_metrics
            scores = {name: float(now[name]) for name in now if now[name] is not before.get(name)}
            if scores and self._enforcer.ledger:
                valid = data_fingerprint(trainer.val_dataloaders)
                self._enforcer.ledger.log(trainer.global_step, scores=scores, valid=valid)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._enforcer:
            self._enforcer.check(trainer.global_step)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._enforcer:
            self._enforcer.checkpoint(trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._enforcer:
            self._enforcer.end(trainer.global_step)
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._restore_modes()
        # A second error would hide the first. If it is a breach, the ledger has it.
        with suppress(Exception):
            if self._enforcer and self._enforcer.ledger and not self._enforcer.is_sharded:
                self._enforcer.checkpoint(trainer.global_step)
                if not isinstance(exception, Exception):
                    self._enforcer.end(trainer.global_step, is_interrupted=True)
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release()
        self._unhide()

    def _follow(self, trainer: Any) -> None:
        if self._enforcer:
            self._enforcer.follow(trainer.global_step)
            self._modes = self._enforcer.modes.deferred

    def _restore_modes(self) -> None:
        # Lightning ends validation without `train()`, so a module would thaw in evaluation mode.
        if self._enforcer:
            self._enforcer.modes.defer(self._modes)

    def _release(self) -> None:
        super()._release()
        self._modes = {}


def _facts(trainer: Any) -> dict[str, Any]:
    """Return what the ledger's record says of the trainer."""
    seed, last_step = os.environ.get("PL_GLOBAL_SEED"), trainer.estimated_stepping_batches
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = {
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in trainer.optimizers),
        "lr": [float(g.get("initial_lr", g["lr"])) for g in groups if g.get("lr") is not None],
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "precision": str(trainer.precision),
    }
    return {
        "seed": seed and int(seed),
        "last_step": last_step if 0 <= last_step < math.inf else None,
        "processes": trainer.world_size,
        "settings": settings,
    }
