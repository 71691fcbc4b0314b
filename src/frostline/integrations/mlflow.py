"""Log a run of `fit` to MLflow. A client of its own leaves MLflow's active run alone."""

import os
import time
from collections.abc import Mapping
from typing import Any

from frostline.errors import extra
from frostline.integrations.tracking import default_name, remember_id, resumed_id
from frostline.run.job import Result
from frostline.run.observers import CurveObserver
from frostline.run.signals import Terminated

__all__ = ["MLflowObserver"]

_mlflow = extra("mlflow", "mlflow", "frostline.integrations.mlflow")
_SECONDS_BETWEEN_REQUESTS = 5
_NOT_IN_NAMES = str.maketrans(dict.fromkeys("!\"#$%&'()*+,;<=>?@[\\]^`{|}~", "_"))


class MLflowObserver(CurveObserver):
    """Logs a run's settings, curves and outcome. What is left out follows MLflow's own settings.

    fl.fit(..., observers=[MLflowObserver("birds")])
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tracking_uri: str | None = None,
    ) -> None:
        self._experiment, self._name, self._uri = experiment, name, tracking_uri

    def on_start(self, settings: Mapping[str, Any]) -> None:
        self._client = client = _mlflow.MlflowClient(self._uri)
        self._waiting: list[Any] = []
        self._sent_at = time.monotonic()
        if run_id := resumed_id(settings, "mlflow"):
            client.update_run(run_id, "RUNNING")
        else:
            name = self._name or default_name(settings)
            run_id = client.create_run(self._experiment_id(), run_name=name).info.run_id
            remember_id(settings, "mlflow", run_id)
            params = [_mlflow.entities.Param(key, str(value)) for key, value in settings.items()]
            client.log_batch(run_id, params=params)
        self._id = run_id
        # A resumed run repeats the updates since its checkpoint, and MLflow would keep both.
        self._known = {
            key: max(point.step for point in client.get_metric_history(run_id, key))
            for key in client.get_run(run_id).data.metrics
        }

    def on_end(self, result: Result) -> None:
        self._finish("FINISHED")

    def on_failure(self, error: BaseException) -> None:
        self._finish("KILLED" if isinstance(error, KeyboardInterrupt | Terminated) else "FAILED")

    def _experiment_id(self) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in values.items():
            if step > self._known.get(key := name.translate(_NOT_IN_NAMES), -1):
                self._waiting.append(_mlflow.entities.Metric(key, value, now, step))
        if time.monotonic() >= self._sent_at + _SECONDS_BETWEEN_REQUESTS:
            self._send()

    def _send(self) -> None:
        self._client.log_batch(self._id, metrics=self._waiting)
        self._waiting, self._sent_at = [], time.monotonic()

    def _finish(self, status: str) -> None:
        try:
            self._send()
        finally:
            self._client.set_terminated(self._id, status)
