"""The command `train`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from frostline.cli.output import INTERRUPTED, Output, note
from frostline.codecs.memory import processes_here
from frostline.data.prefetch import spare_cores
from frostline.engine.distributed.communicator import Communicator
from frostline.plan.rng import seeded
from frostline.plan.rules import Freeze
from frostline.plan.update_rules import FrozenPrecision
from frostline.recipes.experiment import open_experiment
from frostline.run.batches import IndexedBatches
from frostline.run.config import TrainConfig
from frostline.run.job import Job, Result
from frostline.run.runner import first_step_to_resume, run
from frostline.run.saved_run import METRICS
from frostline.run.signals import Terminated
from frostline.run.tensorboard import require_tensorboard
from frostline.sources.registry import is_model_name

_SCORES = {"map50": "mAP@0.5 on the valid list"}


def train(config: TrainConfig, make_job: Callable[[TrainConfig], Job] | None = None) -> Output:
    """Train what the configuration names, or else the job that `make_job` returns for it."""
    if make_job is None:
        experiment = open_experiment(config)
        config, make_job = experiment.complete(config), experiment.job
    if config.tensorboard:
        require_tensorboard()
    options, out = config.run_options(), config.out
    communicator = Communicator.join()
    with communicator.sharing_errors():
        first_step = communicator.run_on_main(
            "starting a run", lambda: first_step_to_resume(out, config.resume)
        )
        workers = spare_cores(options.device, processes_here())
        with seeded(options.seed):
            job = make_job(replace(config, workers=workers, first_step=first_step))
    job = replace(
        job,
        rules=config.with_precision(job.rules),
        checkpoint_every=config.checkpoint_every or job.checkpoint_every,
        validate_every=config.validate_every or job.validate_every,
    )
    for line in job.notes:
        note(line)
    name = config.net if is_model_name(config.net) else config.net.name
    processes = f" in {communicator.world_size} processes" if communicator.world_size > 1 else ""
    processes += ", sharded" * config.is_sharded
    each = (
        f", of {job.batches.samples} samples each"
        if isinstance(job.batches, IndexedBatches)
        else ""
    )
    note(
        f"Training {name} on {options.device}{processes}: updates {job.first_step + 1} "
        f"{f'to {job.last_step}' if job.last_step else 'until it is stopped'}{each}."
    )
    for rule in job.rules:
        if isinstance(rule, Freeze | FrozenPrecision):
            note(f"  {rule!r}")
    if config.shard and not config.is_sharded:
        note("One process has nobody to share the weights with. To shard them, add --processes.")
    if job.before_training and not config.is_sharded:
        job.before_training(options.device)
    try:
        result = run(job, options)
    except (KeyboardInterrupt, Terminated) as stop:
        final = out / job.final_name
        so_far = f" The weights so far are in {final}." if final.exists() else ""
        note(f"Interrupted.{so_far} The same command with --resume goes on.")
        sys.exit(stop.code if isinstance(stop, Terminated) else INTERRUPTED)
    return _output(result, out)


def _output(result: Result, out: Path) -> Output:
    lines = [f"Trained to update {result.steps} in {result.seconds:.0f} s. Weights: {result.final}"]
    if result.stopped_early:
        lines.append("Stopped early, because the score no longer improved.")
    if result.spikes:
        updates = (
            "1 wild update was" if result.spikes == 1 else f"{result.spikes} wild updates were"
        )
        lines.append(f'{updates} scaled down or skipped: see "spike" in {out / METRICS}.')
    lines += [
        f"{_SCORES.get(name, name)}: {score:{'.3g' if 0 < abs(score) < 0.001 else '.3f'}}"
        for name, score in result.scores.items()
    ]
    if result.best and not result.best.stem.endswith(f"{result.steps:08d}"):
        lines.append(f"An earlier checkpoint scored best: {result.best}")
    if result.frozen:
        lines.append(
            f"{result.frozen} frozen tensors kept every bit. Check: frostline verify {out}"
        )
    facts: dict[str, Any] = {"steps": result.steps, "loss": result.loss}
    facts |= {"seconds": round(result.seconds, 1), **result.scores, "frozen": result.frozen}
    facts |= {"weights": str(result.final), "best": result.best and str(result.best)}
    facts |= {"spikes": result.spikes}
    return Output("\n".join(lines), facts)
