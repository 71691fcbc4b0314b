"""`train` and `explain`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from frostline.cli.output import INTERRUPTED, Outcome, say
from frostline.codecs.memory import processes_here
from frostline.data.prefetch import spare_cores
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.engine.parallel.replicas import Replicas
from frostline.fast.caching.settings import Cache
from frostline.formats.darknet.rules import rules
from frostline.formats.loading import load, training_job
from frostline.formats.naming import is_model_name
from frostline.formats.request import Request
from frostline.plan.rules import Freeze
from frostline.plan.seeding import seeded
from frostline.run.board import require_tensorboard
from frostline.run.claim import claiming, require_usable
from frostline.run.feeds import Drawn
from frostline.run.job import Job, Result, Setting
from frostline.run.resuming import read_history
from frostline.run.running import run
from frostline.run.stopping import Terminated

_SCORES = {"map50": "mAP@0.5 on the valid list"}


def selectors(options: Sequence[str]) -> list[str]:
    """An option may be repeated, or hold several selectors between commas."""
    return [part.strip() for option in options for part in option.split(",")]


def train(
    request: Request,
    out: Path,
    *,
    device: str = "auto",
    fast: bool = True,
    resume: bool = False,
    cache: str = "auto",
    cache_gb: float | None = None,
    cache_half: bool = False,
    compile: bool = False,
    keep: int = 2,
    tensorboard: bool = False,
    make_job: Callable[[Request], Job] = training_job,
    **changes: Any,
) -> Outcome:
    """`changes` replace fields of the job, unless they are None."""
    if tensorboard:
        require_tensorboard()
    place = "memory" if cache == "auto" else cache
    kept = None if cache == "off" else Cache(place, gigabytes=cache_gb, half=cache_half)
    where, replicas = choose_device(device), Replicas.join()
    setting = Setting(
        out=out,
        seed=request.seed,
        device=where,
        fast=fast,
        resume=resume,
        keep=keep,
        cache=kept,
        if_it_pays=cache == "auto",
        compile=compile,
        tensorboard=tensorboard,
    )
    with replicas.together():
        first_step = replicas.led("starting a run", lambda: _first_step(out, resume))
        workers = spare_cores(where, processes_here())
        with seeded(request.seed):
            job = make_job(replace(request, workers=workers, first_step=first_step))
    job = replace(job, **{key: value for key, value in changes.items() if value is not None})
    for note in job.notes:
        say(note)
    name = request.net if is_model_name(request.net) else request.net.name
    processes = f" in {replicas.world} processes" if replicas.world > 1 else ""
    each = f", of {job.feed.samples} samples each" if isinstance(job.feed, Drawn) else ""
    say(
        f"Training {name} on {where}{processes}: updates {job.first_step + 1} "
        f"{f'to {job.last_step}' if job.last_step else 'until it is stopped'}{each}."
    )
    for rule in job.rules:
        if isinstance(rule, Freeze):
            say(f"  {rule!r}")
    try:
        result = run(job, setting)
    except (KeyboardInterrupt, Terminated) as stop:
        final = out / job.final_name
        so_far = f" The weights so far are in {final}." if final.exists() else ""
        say(f"Interrupted.{so_far} The same command with --resume goes on.")
        sys.exit(stop.code if isinstance(stop, Terminated) else INTERRUPTED)
    return _outcome(result, out)


def _first_step(out: Path, resume: bool) -> int | None:
    """Of the run in the folder. Refuses a folder that cannot be used, before any data is read."""
    if not out.exists():
        require_usable(out, resume)
        return None
    with claiming(out, resume):
        history = read_history(out) if resume else None
    has_checkpoint = history and any(entry["event"] == "checkpoint" for entry in history.entries)
    return history.record["first_step"] if history and has_checkpoint else None


def _outcome(result: Result, out: Path) -> Outcome:
    lines = [f"Trained to update {result.steps} in {result.seconds:.0f} s. Weights: {result.final}"]
    if result.stopped_early:
        lines.append("Stopped early, because the score no longer improved.")
    lines += [f"{_SCORES.get(name, name)}: {score:.3f}" for name, score in result.scores.items()]
    if result.best and not result.best.stem.endswith(f"{result.steps:08d}"):
        lines.append(f"An earlier checkpoint scored best: {result.best}")
    if result.frozen:
        lines.append(
            f"{result.frozen} frozen tensors kept every bit. Check: frostline verify {out}"
        )
    facts: dict[str, Any] = {"steps": result.steps, "loss": result.loss}
    facts |= {"seconds": round(result.seconds, 1), **result.scores, "frozen": result.frozen}
    facts |= {"weights": str(result.final), "best": result.best and str(result.best)}
    return Outcome("\n".join(lines), facts)


def explain(net: Path, freeze: Sequence[str]) -> Outcome:
    network = load(net)
    explanation = Engine(network, rules(network, selectors(freeze)), parallel=False).explain()
    return Outcome(explanation, explanation.data)
