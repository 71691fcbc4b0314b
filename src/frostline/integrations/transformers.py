"""Keep `Freeze` rules under the `Trainer` of transformers.

Parameters are frozen only once the optimizer exists, since the Trainer gives it just those that
need a gradient. So it holds what will thaw, and its groups are the same in every checkpoint.
"""

from numbers import Real
from pathlib import Path
from typing import Any

from frostline.engine.distributed.fsdp_units import is_sharded
from frostline.errors import PlanError, extra
from frostline.integrations.enforcer import BaseFreezeCallback, CallbackEnforcer, release_leftover
from frostline.integrations.sharded_saving import AdapterFlags, fill_saved_state
from frostline.run.fingerprints import data_fingerprint

__all__ = ["FreezeCallback"]

_hf = extra("transformers", "transformers", "frostline.integrations.transformers")
_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm"),
    *("bf16", "fp16", "neftune_noise_alpha", "load_best_model_at_end"),
)
_NOT_SCORES = ("epoch", "_runtime", "_per_second", "_preparation_time", "num_tokens", "tokens_seen")


class FreezeCallback(BaseFreezeCallback, _hf.TrainerCallback):  # type: ignore[misc,name-defined]
    """Keeps the rules during `trainer.train`. Their steps are `state.global_step`. `ledger` is a
    folder for a ledger that `frostline verify` reads.

    Trainer(model, args, callbacks=[FreezeCallback(fl.Freeze("bert", until=500))])
    """

    _adapter_flags: AdapterFlags | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        _require_reachable_parameters(args, is_first_fsdp=_fsdp_version(args) == 1)
        release_leftover(model)
        if _is_replicated(args, model) or _uses_fsdp(args):
            self._hide_from_ddp(model)

    def on_train_begin(
        self,
        args: Any,
        state: Any,
        control: Any,
        model: Any,
        optimizer: Any,
        train_dataloader: Any = None,
        **_: Any,
    ) -> None:
        self._close_adapter_flags()
        _require_reachable_parameters(args, _uses_fsdp(args) and not is_sharded(model))
        is_replicated = _is_replicated(args, model)
        enforcer = CallbackEnforcer(model, self.rules, state.global_step, is_replicated)
        enforcer.require_fit([optimizer])
        if enforcer.is_sharded:
            fill_saved_state(optimizer)
        if is_replicated and (
            getattr(args, "ddp_static_graph", False) or not args.ddp_find_unused_parameters
        ):
            enforcer.require_ddp_to_skip("ddp_find_unused_parameters=True")
        if self._folder and state.is_world_process_zero:
            given = args.to_dict()
            facts = self._describe(
                "transformers",
                model,
                train_dataloader,
                seed=args.seed,
                last_step=state.max_steps,
                processes=args.world_size,
                settings={key: given[key] for key in _SETTINGS if key in given},
            )
            # To find a batch size that fits, the Trainer starts again after an error.
            is_retry = args.auto_find_batch_size and self._enforcer is not None
            enforcer.open_ledger(self._folder, facts, is_retry)
        elif self._folder:
            enforcer.open_ledger(self._folder, None)
        self._enforcer = enforcer
        enforcer.start()
        if enforcer.is_sharded and hasattr(model, "peft_config"):
            self._adapter_flags = AdapterFlags(model, optimizer)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._active_enforcer().follow(state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._active_enforcer().before_update(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The entry comes before the files, so that a kill leaves no checkpoint without one.
        if control.should_save:
            self._active_enforcer().checkpoint(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        enforcer = self._active_enforcer()
        (enforcer.checkpoint if control.should_save else enforcer.check)(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._adapter_flags:
            self._adapter_flags.restore()
        # An evaluation or a later callback may have asked for this checkpoint.
        if self._enforcer and self._folder:
            self._enforcer.checkpoint(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if self._enforcer and self._enforcer.ledger and "loss" in logs:
            names = {"loss": "loss", "rate": "learning_rate"}
            values = {ours: float(logs[name]) for ours, name in names.items() if name in logs}
            self._enforcer.ledger.log(state.global_step, **values)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **more: Any) -> None:
        if self._enforcer and self._enforcer.ledger:
            scores = {
                name.removeprefix("eval_"): float(value)
                for name, value in metrics.items()
                if isinstance(value, Real) and not name.endswith(_NOT_SCORES)
            }
            valid = data_fingerprint(more.get("eval_dataloader"))
            self._enforcer.ledger.log(state.global_step, scores=scores, valid=valid)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        loaded = int(Path(best).name.rpartition("-")[2]) if best else None
        # With this option, SIGTERM ends the loop without an error.
        is_cut_short = getattr(args, "enable_jit_checkpoint", False)
        is_cut_short = is_cut_short and state.global_step < state.max_steps
        self._close_adapter_flags()
        try:
            if self._enforcer:
                self._enforcer.end(state.global_step, is_cut_short, loaded)
        finally:
            self._release()
            self._unhide()

    def _close_adapter_flags(self) -> None:
        if self._adapter_flags:
            self._adapter_flags.close()
        self._adapter_flags = None

    def _active_enforcer(self) -> CallbackEnforcer:
        if self._adapter_flags:
            self._adapter_flags.restore()
        if self._enforcer is None or not self._enforcer.is_active:
            raise PlanError(
                "This FreezeCallback is not in charge of the model: there is a second one, or it "
                "was added after training began. Give the Trainer one, with all the rules."
            )
        return self._enforcer


def _is_replicated(args: Any, model: Any) -> bool:
    """Return whether DDP wraps the model, as it does under torchrun even with one process."""
    return args.parallel_mode.name == "DISTRIBUTED" and not (_uses_fsdp(args) or is_sharded(model))


def _uses_fsdp(args: Any) -> bool:
    return bool(args.fsdp) or getattr(args.distributed_state, "distributed_type", "") == "FSDP"


def _fsdp_version(args: Any) -> int | None:
    """Return the version that the arguments name, if any."""
    version = (args.fsdp_config or {}).get("version") if args.fsdp else None
    return version and int(version)


def _require_reachable_parameters(args: Any, is_first_fsdp: bool) -> None:
    parallelism = getattr(args, "parallelism_config", None)
    sizes = (getattr(parallelism, f"{way}_size", None) or 1 for way in ("tp", "cp", "sp"))
    kind = getattr(args.distributed_state, "distributed_type", "")
    ways = {
        "FSDP 1": is_first_fsdp,
        "DeepSpeed": args.deepspeed or kind == "DEEPSPEED",
        "tensor or context parallelism": max(sizes) > 1,
        "Megatron-LM": kind == "MEGATRON_LM",
        "DataParallel": args.n_gpu > 1,
    }
    for way, is_used in ways.items():
        if is_used:
            raise PlanError(
                f"FreezeCallback cannot keep its rules under {way}, which keeps the parameters in "
                "its own way. Use one device, or torchrun with DDP or FSDP 2."
            )
