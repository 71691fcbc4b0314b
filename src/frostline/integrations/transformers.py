"""Keep `Freeze` rules under the `Trainer` of transformers.

Parameters are frozen only once the optimizer exists, since the Trainer gives it just those that
need a gradient. So it holds what will thaw, and its groups are the same in every checkpoint.
"""

from typing import Any

from frostline.errors import PlanError, extra
from frostline.integrations.enforcer import BaseFreezeCallback, CallbackEnforcer, release_leftover

__all__ = ["FreezeCallback"]

_hf = extra("transformers", "transformers", "frostline.integrations.transformers")


class FreezeCallback(BaseFreezeCallback, _hf.TrainerCallback):  # type: ignore[misc,name-defined]
    """Keeps the rules during `trainer.train`. Their steps are `state.global_step`.

    Trainer(model, args, callbacks=[FreezeCallback(fl.Freeze("bert", until=500))])
    """

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        _require_whole_parameters(args)
        release_leftover(model)
        if _is_replicated(args):
            self._hide_from_ddp(model)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **_: Any
    ) -> None:
        _require_whole_parameters(args)
        enforcer = CallbackEnforcer(model, self.rules, state.global_step, _is_replicated(args))
        enforcer.require_fit([optimizer])
        if _is_replicated(args) and (
            getattr(args, "ddp_static_graph", False) or not args.ddp_find_unused_parameters
        ):
            enforcer.require_ddp_to_skip("ddp_find_unused_parameters=True")
        self._enforcer = enforcer
        enforcer.follow(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._active_enforcer().follow(state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._active_enforcer().before_update(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            self._active_enforcer().check()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # This is the last check: before `on_train_end`, the Trainer may load an earlier checkpoint.
        self._active_enforcer().check()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._release()
        self._unhide()

    def _active_enforcer(self) -> CallbackEnforcer:
        if self._enforcer is None or not self._enforcer.is_active:
            raise PlanError(
                "This FreezeCallback is not in charge of the model: there is a second one, or it "
                "was added after training began. Give the Trainer one, with all the rules."
            )
        return self._enforcer


def _is_replicated(args: Any) -> bool:
    """Return whether DDP wraps the model, as it does under torchrun even with one process."""
    return args.parallel_mode.name == "DISTRIBUTED"


def _require_whole_parameters(args: Any) -> None:
    kind = getattr(args.distributed_state, "distributed_type", "")
    ways = {
        "FSDP": args.fsdp or kind == "FSDP",
        "DeepSpeed": args.deepspeed or kind == "DEEPSPEED",
        "tensor or context parallelism": getattr(args, "parallelism_config", None),
        "Megatron-LM": kind == "MEGATRON_LM",
        "DataParallel": args.n_gpu > 1,
    }
    for way, is_used in ways.items():
        if is_used:
            raise PlanError(
                f"FreezeCallback cannot keep its rules under {way}, which keeps the parameters in "
                "its own way. Use one device, or one process for each device, with torchrun."
            )
