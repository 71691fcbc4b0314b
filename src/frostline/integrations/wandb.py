"""Log a run of `fit` to Weights & Biases."""

from collections.abc import Mapping
from typing import Any

from frostline.errors import extra
from frostline.integrations.tracking import default_name, remember_id, resumed_id
from frostline.run.job import Result
from frostline.run.observers import CurveObserver

__all__ = ["WandbObserver"]

_wandb = extra("wandb", "wandb", "frostline.integrations.wandb")


class WandbObserver(CurveObserver):
    """Logs a run's settings, curves and outcome. The arguments are those of `wandb.init`.

    If the program has started a run of W&B itself, that one is used, and is left open.

    fl.fit(..., observers=[WandbObserver("birds", tags=["head"])])
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        self._options = {"project": project, **options}

    def on_start(self, settings: Mapping[str, Any]) -> None:
        self._is_ours = _wandb.run is None
        options: dict[str, Any] = {"name": default_name(settings)}
        if run_id := resumed_id(settings, "wandb"):
            options |= {"id": run_id, "resume": "allow"}
        self._run = _wandb.init(**options | self._options) if self._is_ours else _wandb.run
        remember_id(settings, "wandb", self._run.id)
        self._run.config.update(dict(settings), allow_val_change=True)
        # W&B's own step cannot go back, as a resumed run does to its checkpoint.
        for group in ("train", "validation", "time"):
            self._run.define_metric(f"{group}/*", step_metric="update")

    def on_end(self, result: Result) -> None:
        self._finish(0)

    def on_failure(self, error: BaseException) -> None:
        self._finish(1)

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"update": step, **values})

    def _finish(self, exit_code: int) -> None:
        if self._is_ours:
            self._run.finish(exit_code)
