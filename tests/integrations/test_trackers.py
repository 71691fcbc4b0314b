"""MLflow with a store of local files, and Weights & Biases offline. Nothing reaches a host."""

import json
import os

import pytest

from frostline.integrations.tracking import resumed_id
from tests.run.test_observers import fit
from tests.support import FIXTURES


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", WANDB_MODE="offline")
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_CONSOLE="off")
    for kind in ("", "CACHE_", "CONFIG_", "DATA_"):
        os.environ[f"WANDB_{kind}DIR"] = str(tmp_path)


def curve(folder, key):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]


def test_mlflow_has_one_run_with_each_update_once_after_a_resume(tmp_path):
    from mlflow import MlflowClient

    from frostline.integrations.mlflow import MLflowObserver

    uri, out = (tmp_path / "store").as_uri(), tmp_path / "first"
    client, observer = MlflowClient(uri), MLflowObserver("birds", tracking_uri=uri)
    with pytest.raises(RuntimeError, match="stopped"):
        fit(observer, out=out, fails_at=4)
    experiment = [client.get_experiment_by_name("birds").experiment_id]
    assert [run.info.status for run in client.search_runs(experiment)] == ["FAILED"]
    weights, result = fit(observer, out=out, resume=True)
    (run,) = client.search_runs(experiment)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert 'Freeze("0.stem")' in run.data.params["rules"]
    logged = client.get_metric_history(run.info.run_id, "train/loss")
    assert [(point.step, point.value) for point in logged] == curve(out, "loss")
    assert run.data.metrics["validation/loss"] == result.scores["loss"]
    assert run.data.metrics["validation/map_50"] == 0.5
    assert fit(observer)[0] == weights == fit()[0]
    assert len(client.search_runs(experiment)) == 2


def test_wandb_goes_on_under_one_id_after_a_resume(tmp_path):
    import wandb

    from frostline.integrations.wandb import WandbObserver

    out, summaries = tmp_path / "first", []

    class Watched(WandbObserver):
        def on_end(self, result):
            summaries.append((wandb.run.id, dict(wandb.run.summary), dict(wandb.run.config)))
            super().on_end(result)

    observer = Watched("birds", settings={"x_disable_stats": True, "x_disable_meta": True})
    try:
        fit(observer, out=out, steps=2)
        weights, result = fit(observer, out=out, resume=True)
        assert wandb.run is None
    finally:
        wandb.teardown()
    (first, early, _), (second, late, config) = summaries
    assert first == second and (early["update"], late["update"]) == (2, 4)
    assert (late["train/loss"], late["validation/loss"]) == (result.loss, result.scores["loss"])
    assert config["last_step"] == 4 and 'Freeze("0.stem")' in config["rules"]
    assert list(tmp_path.glob(f"wandb/offline-run-*/run-{first}.wandb"))
    assert weights == fit()[0]


def test_a_stored_id_is_used_only_by_a_run_that_goes_on():
    settings = {"out": FIXTURES / "formats" / "tracking-1", "first_step": 0}
    assert resumed_id(settings | {"step": 2}, "wandb") == "k3x9a1bc"
    assert resumed_id(settings | {"step": 0}, "wandb") is None
