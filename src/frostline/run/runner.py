"""Run a job from start to end: set it up or resume it, train, and finish."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frostline._torch_compat import class_of
from frostline.data.pipeline import Batch
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.distributed.communicator import Communicator
from frostline.engine.managed import ManagedEngine
from frostline.errors import warn
from frostline.plan.rng import derived, seeded
from frostline.run.auto_cache import AutoCache
from frostline.run.checkpoints import CheckpointManager
from frostline.run.folder import RunFolder, describe_settings
from frostline.run.iterable_batches import batch_fingerprint
from frostline.run.job import Job, Result, RunOptions
from frostline.run.lock import lock_folder, require_usable
from frostline.run.loop import Loop
from frostline.run.observers import Observers
from frostline.run.own_loss import small_probe
from frostline.run.progress import ProgressReporter
from frostline.run.resuming import ResumePoint, read_saved_run, remove_leftovers
from frostline.run.signals import catch_stop_signals, exception_for
from frostline.run.stats import Stopwatch
from frostline.run.tensorboard import TensorBoardObserver, require_tensorboard
from frostline.tensors.kernel_settings import deterministic_kernels


def run(job: Job, options: RunOptions) -> Result:
    """Run the job on every rank. Ctrl-C and SIGTERM finish the update, save, and then raise."""
    if options.tensorboard:
        require_tensorboard()
    watch, communicator, out = Stopwatch(), Communicator.join(), options.out
    seed = options.seed if communicator.is_main else derived(options.seed, communicator.rank)
    with communicator.sharing_errors(), seeded(seed, [options.device]), ExitStack() as stack:
        stack.enter_context(deterministic_kernels(options.device))
        _move_losses(job, options.device)
        first = job.batches.first()
        run_info = _agree_on_data(communicator, batch_fingerprint(first), first.size)
        engine = ManagedEngine(
            job.model,
            job.rules,
            seed=options.seed,
            fast=options.fast,
            cache=None if options.if_it_pays else options.cache,
            compile=options.compile,
            device=options.device,
            probe=_probe(job, first),
            steps=job.first_step,
            shard=options.shard,
        )
        if job.before_training and engine.is_sharded:  # Until now the model was too large to run.
            with seeded(seed, [options.device]):
                job.before_training(options.device)
            engine.train()
        engine.executor.features = options.features or engine.executor.features
        auto_cache = None
        if options.cache and options.if_it_pays and options.fast and not engine.is_sharded:
            auto_cache = AutoCache(job, engine, options.cache, first)
        unit = "texts" if "input_ids" in first.inputs.kwargs else "images"
        del first
        stack.enter_context(closing(engine))
        engine.integrity.allows_rewrites = False
        if out is not None and communicator.is_main:
            stack.enter_context(lock_folder(out, options.resume))
        folder, saved = _open_folder(job, options, engine, run_info["data"])
        # The tensors map their file, and Windows deletes no file that is mapped.
        saved = saved and replace(saved, model={}, state={}, copies={})
        built_in = [TensorBoardObserver()] if folder and options.tensorboard else []
        observers = Observers([*built_in, *options.observers], engine)
        stack.enter_context(observers.observing(_settings(job, options, engine, run_info["batch"])))
        shows_progress = options.progress and communicator.is_main
        reporter = ProgressReporter(engine.steps, job.expected_step, shows_progress, unit)
        if options.resume:
            _announce_resume(reporter, saved, run_info)
        if options.cache and not options.if_it_pays:
            lossy = ", in half precision (lossy)" if options.cache.half else ""
            reporter.note(f"Cache on: in {options.cache.place}{lossy}.")
        loop = Loop(job, options, engine, folder, reporter, run_info, auto_cache, watch, observers)
        with catch_stop_signals() as request:
            with reporter:
                stop = loop.train(saved, request)
            loop.finish(is_interrupted=bool(stop) and not loop.is_at_end)
            if features := engine.executor.features:
                reporter.note(features.summary())
            communicator.exchange("finishing")
        if stop:
            raise exception_for(stop, engine.steps)
        loop.validate()
        loop.save_samples()
        engine.check()
        loop.record_time("checkpoints")
        best = communicator.run_on_main("finishing", lambda: folder and folder.checkpoints.best)
        result = Result(
            steps=engine.steps,
            loss=loop.loss,
            scores=loop.scores,
            frozen=engine.integrity.count,
            seconds=time.perf_counter() - watch.started,
            final=out and out / job.final_name,
            best=out / best[0] if out and best else None,
            stopped_early=loop.early_stopping.should_stop and engine.steps != job.expected_step,
            spikes=loop.spikes,
        )
        observers.end(result)
    return result


def first_step_to_resume(out: Path, resume: bool) -> int | None:
    """Return the first step of the run to resume, if any. Refuse a folder that cannot be used."""
    if not out.exists():
        require_usable(out, resume)
        return None
    with lock_folder(out, resume):
        saved_run = read_saved_run(out) if resume else None
    has_checkpoint = saved_run and any(
        entry["event"] == "checkpoint" for entry in saved_run.entries
    )
    return saved_run.record["first_step"] if saved_run and has_checkpoint else None


def _move_losses(job: Job, device: torch.device) -> None:
    """Move each loss that is a module, since it may have buffers such as class weights."""
    for loss in job.loss.values() if isinstance(job.loss, Mapping) else [job.loss]:
        if isinstance(loss, nn.Module):
            loss.to(device)


def _settings(job: Job, options: RunOptions, engine: ManagedEngine, batch: int) -> dict[str, Any]:
    """Return what observers are told at the start."""
    parameters, frozen = engine.model_index.parameters, engine.planner.certain(engine.steps).frozen
    return describe_settings(job, engine) | {
        "step": engine.steps,
        "out": options.out and str(options.out),
        "device": str(options.device),
        "batch": batch,
        "model": class_of(job.model).__name__,
        "parameters": sum(p.numel() for p in parameters.values()),
        "frozen_parameters": sum(p.numel() for name, p in parameters.items() if name in frozen),
    }


def _probe(job: Job, first: Batch) -> Any:
    if job.probe is not None:
        return job.probe
    return small_probe(first.inputs, job.model) if job.loss is None else first.inputs


def _agree_on_data(communicator: Communicator, fingerprint: str, size: int) -> dict[str, Any]:
    messages = communicator.exchange("starting a run", data=fingerprint, batch=size)
    if any(message["data"] != messages[0]["data"] for message in messages):
        warn(
            "The ranks' data start with different batches. Each rank takes only its share of what "
            "it is given, so give all of the data, in one order, to every rank."
        )
    return messages[0] | {"processes": communicator.world_size}


def _open_folder(
    job: Job, options: RunOptions, engine: ManagedEngine, fingerprint: str
) -> tuple[RunFolder | None, Checkpoint | None]:
    """Start or resume the folder on rank 0. The other ranks need no shared disk to resume."""
    if (out := options.out) is None:
        return None, None
    is_main, saved = engine.communicator.is_main, None
    found = ResumePoint.find(out, engine, options.keep) if options.resume and is_main else None
    if found:
        saved = engine.saver.read(out / found.checkpoint)
        found.require_same_run(job, engine, saved)
        engine.saver.require_fit(saved, out / found.checkpoint)
    if saved := engine.saver.share(saved):
        if found:
            return found.resume(job, engine, saved, fingerprint), saved
        engine.restore(saved, "resume")
    elif is_main:
        folder = RunFolder(out, job, engine, CheckpointManager(out, options.keep))
        remove_leftovers(out, folder.checkpoints)
        folder.begin()
        return folder, None
    return None, saved


def _announce_resume(
    reporter: ProgressReporter, saved: Checkpoint | None, run_info: dict[str, Any]
) -> None:
    if saved is None:
        reporter.note("There is no checkpoint to resume from, so the run starts at its beginning.")
        return
    before, now = saved.run.get("processes", 1), run_info["processes"]
    change = "" if before == now else f", with {now} processes in place of {before}"
    reporter.note(f"Resuming after update {saved.steps}{change}.")
    if saved.run.get("data", run_info["data"]) != run_info["data"]:
        warn(
            "The data, or how it is batched or augmented, is not what this run started with, so "
            "the run will differ from one that never stopped."
        )
