"""Decide in which passes of a model rows are left out, and keep the report of the last one."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import own_parameters
from frostline.engine.module_flags import running_module
from frostline.engine.write_guard import Snapshot
from frostline.fast.rows.lazy import UnseenUseError
from frostline.fast.rows.report import RowReport
from frostline.fast.rows.trace import RowTrace
from frostline.fast.rows.unseen import computing_for_opaque_calls, recording_checkpoints
from frostline.plan.model_index import ModelIndex

# A trace pays by default if a linear layer has this many weights. Without tokens there are no rows
# to leave out, and all the gain is that of packing.
_WIDE, _WIDE_WITHOUT_TOKENS = 2**16, 2**20


class RowPolicy:
    """Holds what a model's layers say about the gain from tracing its rows."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index, modules = model_index, list(model_index.modules.values())
        self._linear = [m for m in modules if isinstance(m, nn.Linear) or _is_conv1d_layer(m)]
        self.has_tokens = any(isinstance(m, nn.Embedding | nn.LayerNorm) for m in modules)
        least = _WIDE if self.has_tokens else _WIDE_WITHOUT_TOKENS
        self._wide = [weight for weight in self.linear_weights() if weight.numel() >= least]
        self._checkpointing = [m for m in modules if hasattr(m, "gradient_checkpointing")]
        self._configs = [vars(m)["config"] for m in modules if "config" in vars(m)]
        self._statistics = [ref for ref in model_index.refs.values() if ref.role == "statistic"]
        self._names = weakref.WeakKeyDictionary({m: n for n, m in model_index.modules.items()})
        self.refusal = ""
        """Why the model runs as written from now on, if it does."""
        self.report: RowReport | None = None

    def linear_weights(self) -> list[Tensor]:
        found = (own_parameters(module).get("weight") for module in self._linear)
        return [weight for weight in found if weight is not None]

    def may_gain(self, is_asked_for: bool) -> bool:
        """Return whether to trace a pass. Unless that `is_asked_for`, by a cache or by reading only
        some outputs, it is done only where it is sure to pay."""
        if self.refusal:
            return False
        if self.has_tokens:
            return is_asked_for or any(weight.is_cpu for weight in self._wide)
        return any(weight.is_cpu and not weight.requires_grad for weight in self._wide)

    def caches_rows(self, kwargs: Mapping[str, Any]) -> bool:
        """Return whether this is a padded batch whose frozen part can be followed row by row."""
        kinds = (getattr(config, "_attn_implementation", None) for config in self._configs)
        return kwargs.get("attention_mask") is not None and "sdpa" in kinds

    def locate(self) -> str:
        module = running_module()
        return (self._names.get(module) if module is not None else None) or "the model"

    @contextmanager
    def watching(self, trace: RowTrace) -> Iterator[None]:
        self.report = trace.report
        with computing_for_opaque_calls(), recording_checkpoints(self._checkpointing, trace):
            yield

    def run_or_fall_back(self, run: Callable[[bool], Any]) -> Any:
        """Return `run(True)`. If a lazy tensor reaches code that cannot take it, start again."""
        if not self.has_tokens:
            return run(True)
        state, statistics = torch.get_rng_state(), list(map(Snapshot.of, self._statistics))
        try:
            return run(True)
        except UnseenUseError as cause:
            self.refusal, self.report = str(cause), None
        torch.set_rng_state(state)
        for snapshot in statistics:
            snapshot.restore()
        return run(False)


def _is_conv1d_layer(module: nn.Module) -> bool:
    """Return whether this is the linear layer of GPT-2, whose weight is transposed."""
    return type(module).__name__ == "Conv1D"
