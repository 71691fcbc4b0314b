"""The commands `detector train`, `classifier train` and `partial`, with Darknet's file names."""

import functools
import math
import os
import shutil
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

from frostline.cli.output import Output
from frostline.cli.train import train as run_training
from frostline.codecs.files import replacing
from frostline.engine.devices import choose_device
from frostline.engine.distributed.communicator import Communicator
from frostline.errors import FormatError, some
from frostline.run.config import TrainConfig
from frostline.run.job import Job
from frostline.run.saved_run import METRICS, read_lines
from frostline.sources.darknet.backups import Backups, base_name
from frostline.sources.darknet.data_file import backup_folder
from frostline.sources.darknet.job import job
from frostline.sources.darknet.opening import open_network, require_kind
from frostline.sources.darknet.tasks import Detector, task_of
from frostline.sources.darknet.weights import load_weights, save_weights
from frostline.tasks.detection import MapSettings


def train(
    kind: str, config: TrainConfig, track: bool, settings: MapSettings | None = None
) -> Output:
    """The run's own folder, with the ledger, lies in the backup folder too."""
    assert config.data is not None
    choose_device(config.device)  # This binds each process to its GPU, so it precedes joining.
    folder, communicator = backup_folder(config.data), Communicator.join()
    choose = functools.partial(_run_folder, folder, config.net, config.resume)
    run = Path(communicator.run_on_main("starting a run", choose))
    backups = Backups(folder, config.net, _best_score(run))

    def make_job(config: TrainConfig) -> Job:
        require_kind(network := open_network(config.net, config.weights), kind)
        if isinstance(task := task_of(network), Detector) and settings:
            task.settings = settings
        return replace(job(config, task, track), after_update=backups.callback(network))

    try:
        output = run_training(replace(config, out=run), make_job)
    except SystemExit:  # It was interrupted, and has saved.
        if communicator.is_main and (run / "final.weights").exists():
            _copy(run / "final.weights", backups.path("last"))
        raise
    kept = {"final": backups.path("final")} | ({"best": backups.path("best")} if track else {})
    if communicator.is_main:
        _copy(run / "final.weights", kept["final"])
        if backups.is_beaten_by(_best_score(run)):
            _copy(run / "final.weights", kept["best"])
    text = f"{output.text}\nUnder Darknet's names: {some(map(str, kept.values()))}"
    return Output(text, output.data | {"backup": {k: str(path) for k, path in kept.items()}})


def partial(cfg: Path, weights: Path, out: Path, layers: int) -> Output:
    """Write the first layers, with a count of 0 images seen. The later layers need not fit."""
    network = open_network(cfg)
    layers = min(layers, len(network.sections))
    load_weights(network, weights, layers)
    if lacking := [layer for layer in network.fresh_layers if int(layer) < layers]:
        raise FormatError(
            f"{weights}: has nothing for layers {some(lacking)} of {cfg}. Give a whole file, or "
            f"an N of at most {lacking[0]}."
        )
    if os.path.exists(out) and any(map(out.samefile, (cfg, weights))):  # noqa: PTH110
        raise FormatError(f"{out}: this command also reads it. Choose another name for the result.")
    save_weights(network, out, 0, layers)
    size = out.stat().st_size
    text = f"Wrote layers 0 to {layers - 1} to {out} ({size:,} bytes)."
    return Output(text, {"weights": str(out), "layers": layers, "bytes": size})


def _run_folder(folder: Path, cfg: Path, resume: bool) -> str:
    """Return the next numbered folder or, to resume, the latest."""

    def numbered(number: int) -> Path:
        return folder / f"{base_name(cfg)}_run{number}"

    taken = len(list(takewhile(os.path.exists, map(numbered, count(1)))))
    return str(numbered(taken if resume and taken else taken + 1))


def _best_score(run: Path) -> float:
    scores = [-math.inf]
    for line in read_lines(run / METRICS):
        scores += list(line.get("scores", {}).values())[:1]
    return max(scores)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as unfinished:
        shutil.copyfile(source, unfinished)
