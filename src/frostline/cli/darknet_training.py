"""`detector train`, `classifier train` and `partial`: what they write, and where."""

import math
import os
import shutil
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

from frostline.cli import training
from frostline.cli.output import Outcome
from frostline.codecs.files import replacing, require_file
from frostline.engine.devices import choose_device
from frostline.engine.parallel.replicas import Replicas
from frostline.errors import FormatError, some
from frostline.formats.darknet.backups import Backups, base_name
from frostline.formats.darknet.dataset import backup_folder
from frostline.formats.darknet.job import job
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.scoring import Scoring
from frostline.formats.darknet.tasks import open_network
from frostline.formats.darknet.weights import load_weights, save_weights
from frostline.formats.request import Request
from frostline.run.history import METRICS, read_lines
from frostline.run.job import Job


def train(
    kind: str, request: Request, scoring: Scoring | None, device: str, resume: bool
) -> Outcome:
    """The run's own folder, with the ledger, lies in the backup folder too."""
    assert request.data is not None
    choose_device(device)  # Before joining: it binds each process to its GPU.
    folder, replicas = backup_folder(request.data), Replicas.join()
    run = Path(replicas.led("starting a run", lambda: str(_run_in(folder, request.net, resume))))
    backups = Backups(folder, request.net, _best_score(run))

    def make_job(request: Request) -> Job:
        made = job(request, scoring, kind)
        assert isinstance(made.model, Network)
        return replace(made, after_update=backups.observer(made.model))

    try:
        outcome = training.train(request, run, device=device, resume=resume, make_job=make_job)
    except SystemExit:  # It was interrupted, and has saved.
        if replicas.leads and (run / "final.weights").exists():
            _copy(run / "final.weights", backups.path("last"))
        raise
    kept = {"final": backups.path("final")} | ({"best": backups.path("best")} if scoring else {})
    if replicas.leads:
        _copy(run / "final.weights", kept["final"])
        if backups.is_beaten_by(_best_score(run)):
            _copy(run / "final.weights", kept["best"])
    text = f"{outcome.text}\nUnder Darknet's names: {some(map(str, kept.values()))}"
    return Outcome(text, outcome.data | {"backup": {k: str(path) for k, path in kept.items()}})


def partial(cfg: Path, weights: Path, out: Path, layers: int) -> Outcome:
    """The file may be for other classes, as long as these layers fit. It has seen no images."""
    network = open_network(cfg)
    layers = min(layers, len(network.sections))
    load_weights(network, require_file(weights, "weights file"), layers)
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
    return Outcome(text, {"weights": str(out), "layers": layers, "bytes": size})


def _run_in(folder: Path, cfg: Path, resume: bool) -> Path:
    """The next folder, or the latest."""

    def numbered(number: int) -> Path:
        return folder / f"{base_name(cfg)}_run{number}"

    taken = len(list(takewhile(os.path.exists, map(numbered, count(1)))))
    return numbered(taken if resume and taken else taken + 1)


def _best_score(run: Path) -> float:
    scores = [-math.inf]
    for line in read_lines(run / METRICS):
        scores += list(line.get("scores", {}).values())[:1]
    return max(scores)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as unfinished:
        shutil.copyfile(source, unfinished)
