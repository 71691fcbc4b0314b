"""Keep `Freeze` rules under Lightning's `Trainer`.

Parameters are frozen only once the optimizers exist. So one that filters by `requires_grad` still
holds what will thaw, and its groups are the same in every checkpoint.
"""

from contextlib import suppress
from typing import Any

from torch import nn

from frostline.errors import PlanError, extra
from frostline.integrations.enforcer import BaseFreezeCallback, CallbackEnforcer, is_timed
from frostline.plan.rules import Rules

__all__ = ["FreezeCallback"]

_pl = extra("lightning.pytorch", "lightning", "frostline.integrations.lightning")
_CONFLICTING = ("BaseFinetuning", "ModelPruning", "StochasticWeightAveraging", "WeightAveraging")


class FreezeCallback(BaseFreezeCallback, _pl.Callback):  # type: ignore[misc,name-defined]
    """Keeps the rules during `trainer.fit`. Their steps are `trainer.global_step`.

    Trainer(callbacks=[FreezeCallback(fl.Freeze("backbone", until=500))])
    """

    def __init__(self, *rules: Rules) -> None:
        super().__init__(*rules)
        self._modes: dict[nn.Module, bool] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        strategies, callbacks = _pl.strategies, _pl.callbacks
        strategy = trainer.strategy
        is_sharded = isinstance(strategy, strategies.DeepSpeedStrategy)
        if is_sharded or not isinstance(
            strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy
        ):
            raise PlanError(
                f"FreezeCallback cannot keep its rules under {type(strategy).__name__}, which "
                'keeps the parameters in its own way. Use one device, or strategy="ddp".'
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
        self.on_train_start(trainer, pl_module)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        # Otherwise Lightning would warn of modules in evaluation mode.
        self.on_train_end(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(trainer.optimizers) > 1 and (timed := list(filter(is_timed, self.rules))):
            raise PlanError(
                f"FreezeCallback cannot time {timed[0]!r}: with several optimizers, global_step "
                "counts the steps of each. Use one optimizer with several groups, or fl.Engine."
            )
        ddp = trainer.strategy.model
        is_replicated = isinstance(ddp, nn.parallel.DistributedDataParallel)
        enforcer = CallbackEnforcer(pl_module, self.rules, trainer.global_step, is_replicated)
        enforcer.require_fit(trainer.optimizers)
        if is_replicated and (ddp.static_graph or not ddp.find_unused_parameters):
            enforcer.require_ddp_to_skip('strategy="ddp_find_unused_parameters_true"')
        self._enforcer = enforcer
        self._follow(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._follow(trainer)

    def on_before_optimizer_step(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._enforcer:
            self._enforcer.before_update(trainer.global_step)
            self._modes = self._enforcer.modes.deferred

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # Lightning ends validation without `train()`, so a module would thaw in evaluation mode.
        if self._enforcer:
            self._enforcer.modes.defer(self._modes)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._check()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._check()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._check()
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_validation_end(trainer, pl_module)
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release()
        self._unhide()

    def _follow(self, trainer: Any) -> None:
        if self._enforcer:
            self._enforcer.follow(trainer.global_step)
            self._modes = self._enforcer.modes.deferred

    def _check(self) -> None:
        if self._enforcer:
            self._enforcer.check()

    def _release(self) -> None:
        super()._release()
        self._modes = {}
