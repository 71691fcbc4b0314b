"""Carry out a job: set up or resume, loop, finish."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from frostline.engine.checkpoint import Checkpoint
from frostline.engine.engine import Engine
from frostline.engine.parallel.replicas import Replicas
from frostline.errors import warn
from frostline.plan.seeding import derived, seeded
from frostline.run.board import Board, require_tensorboard
from frostline.run.caching import Advisor
from frostline.run.claim import claiming
from frostline.run.diary import Stopwatch
from frostline.run.epochs import mark_of
from frostline.run.folder import RunFolder
from frostline.run.job import Job, Result, Setting
from frostline.run.loop import Loop
from frostline.run.progress import Reporter
from frostline.run.resuming import Resumption, remove_scraps
from frostline.run.shelf import Shelf
from frostline.run.stopping import listening, stop_for


def run(job: Job, setting: Setting) -> Result:
    """On every rank. Ctrl-C and SIGTERM finish the update and save, and then raise."""
    if setting.tensorboard:
        require_tensorboard()
    watch, replicas, out = Stopwatch(), Replicas.join(), setting.out
    seed = setting.seed if replicas.leads else derived(setting.seed, replicas.rank)
    with replicas.together(), seeded(seed, [setting.device]), ExitStack() as stack:
        first = job.feed.first()
        facts = _agree_on_data(replicas, mark_of(first), first.size)
        engine = Engine(
            job.model,
            job.rules,
            seed=setting.seed,
            fast=setting.fast,
            cache=None if setting.if_it_pays else setting.cache,
            compile=setting.compile,
            device=setting.device,
            probe=first.inputs if job.probe is None else job.probe,
            steps=job.first_step,
        )
        is_advised = setting.if_it_pays and setting.fast
        advisor = (
            Advisor(job, engine, setting.cache, first) if setting.cache and is_advised else None
        )
        del first
        stack.enter_context(closing(engine))
        engine._witness.allows_rewrites = False
        if out is not None and replicas.leads:
            stack.enter_context(claiming(out, setting.resume))
        folder, saved = (None, None) if out is None else _open(out, job, setting, engine, facts)
        if folder and setting.tensorboard:
            folder.board = stack.enter_context(closing(Board(folder.path)))
        reporter = Reporter(engine.steps, job.expected_step, setting.progress and replicas.leads)
        if setting.resume:
            _announce(reporter, saved, facts)
        if setting.cache and not setting.if_it_pays:
            lossy = ", in half precision (lossy)" if setting.cache.half else ""
            reporter.note(f"Cache on: in {setting.cache.place}{lossy}.")
        loop = Loop(job, engine, setting.device, folder, reporter, facts, advisor, watch)
        with listening() as asked:
            with reporter:
                stop = loop.train(saved, asked)
            loop.finish()
            if features := engine._executor.features:
                reporter.note(features.summary())
            replicas.exchange("finishing")
        if stop:
            raise stop_for(stop, engine.steps)
        loop.validate()
        loop.keep_samples()
        engine.check()
        loop.note_time("checkpoints")
        best = replicas.led("finishing", lambda: folder and folder.shelf.best)
    final, seconds = out and out / job.final_name, time.perf_counter() - watch.started
    frozen, best_file = engine._witness.count, out / best[0] if out and best else None
    is_early = loop.patience.is_over and engine.steps != job.expected_step
    return Result(engine.steps, loop.loss, loop.scores, frozen, seconds, final, best_file, is_early)


def _agree_on_data(replicas: Replicas, mark: str, size: int) -> dict[str, Any]:
    heard = replicas.exchange("starting a run", data=mark, batch=size)
    if any(said["data"] != heard[0]["data"] for said in heard):
        warn(
            "The ranks' data start with different batches. Each rank takes only its share of what "
            "it is given, so give all of the data, in one order, to every rank."
        )
    return heard[0] | {"processes": replicas.world}


def _open(
    out: Path, job: Job, setting: Setting, engine: Engine, facts: dict[str, Any]
) -> tuple[RunFolder | None, Checkpoint | None]:
    """Only rank 0 has a folder. The others get the checkpoint from it, and need no shared disk."""
    replicas, found, saved = engine._replicas, None, None
    if setting.resume and replicas.leads and (found := Resumption.find(out, engine, setting.keep)):
        saved = Checkpoint.read(out / found.name)
        found.require_same(job, engine, saved)
        engine._saver.require_fit(saved, out / found.name)
    if saved := engine._saver.share(saved):
        if found:
            return found.go_on(job, engine, saved, facts["data"]), saved
        engine._restore(saved, "resume")
    elif replicas.leads:
        folder = RunFolder(out, job, engine, Shelf(out, setting.keep))
        remove_scraps(out, folder.shelf)
        folder.begin()
        return folder, None
    return None, saved


def _announce(reporter: Reporter, saved: Checkpoint | None, facts: dict[str, Any]) -> None:
    if saved is None:
        reporter.note("There is no checkpoint to resume from, so the run starts at its beginning.")
        return
    before, now = saved.run.get("processes", 1), facts["processes"]
    change = "" if before == now else f", with {now} processes in place of {before}"
    reporter.note(f"Resuming after update {saved.steps}{change}.")
    if saved.run.get("data", facts["data"]) != facts["data"]:
        warn(
            "The data, or how it is batched or augmented, is not what this run started with, so "
            "the run will differ from one that never stopped."
        )
