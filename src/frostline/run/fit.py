"""`fit`: the whole loop for a PyTorch model and any iterable of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import DataLoader

from frostline.codecs.files import PathLike
from frostline.codecs.tensor_files import write_state
from frostline.engine.devices import choose_device
from frostline.engine.engine import as_module
from frostline.engine.parallel.replicas import Replicas
from frostline.errors import PlanError
from frostline.fast.caching.settings import Cache, as_cache
from frostline.plan import arguments
from frostline.plan.phases import Phase, require_phase
from frostline.plan.rules import Rule, Rules, flatten
from frostline.run.claim import require_usable
from frostline.run.epochs import Epochs
from frostline.run.glimpse import Glimpse
from frostline.run.job import Job, Loss, Result, Setting, Validate
from frostline.run.loaders import LoaderEpochs, count_batches, is_indexed, shielded
from frostline.run.running import run


def fit(
    model: nn.Module,
    rules: Rules,
    data: Iterable[Any],
    loss: Loss | Mapping[str, Loss],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    accumulate: int = 1,
    phases: Sequence[str] | Mapping[str, int] | None = None,
    validate: Validate | None = None,
    validate_every: int | None = None,
    out: PathLike | None = None,
    checkpoint_every: int = 500,
    keep: int = 2,
    best: str | None = None,
    patience: int | None = None,
    resume: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    fast: bool = True,
    cache: Cache | PathLike | None = "auto",
    compile: bool | str = False,
    progress: bool = True,
    tensorboard: bool = False,
) -> Result:
    """Train `model` by `rules`, for `steps` updates or `epochs` passes, whichever ends first.

    `data` yields `(inputs, targets)`, where `inputs` is a tensor, a tuple, or a dict of keywords.
    `loss(outputs, targets)` is a batch's mean loss, and `accumulate` batches make one update.
    `phases` is the cycle of updates, as `["d", "d", "g"]` or `{"d": 2, "g": 1}`; by default each
    `Phase` has one in turn. `loss` may then be a dict with a function for each.
    `validate(engine)` returns a dict of scores; it runs in evaluation mode, at the end and every
    `validate_every` updates. `out` is a new folder for the weights, checkpoints, metrics and
    ledger, which `frostline verify` reads. It has the last `keep` checkpoints, and the one with the
    `best` score. The run stops early after `patience` validations that do not beat that score.
    `resume` goes on from the last checkpoint. `cache` is as for `Engine`; by default it is in
    memory, if that pays. `device` is CUDA when there is one. `tensorboard` also writes the
    metrics as events, in `out`.

    Under `torchrun`, give every rank all of the data. Each takes `accumulate` batches an update.
    """
    counts = {"steps": steps, "epochs": epochs, "validate_every": validate_every}
    counts |= {"patience": patience}
    counts = {name: value for name, value in counts.items() if value is not None}
    counts |= {"accumulate": accumulate, "checkpoint_every": checkpoint_every, "keep": keep}
    for name, value in counts.items():
        arguments.count("fit", name, value, least=1)
    if steps is None and epochs is None:
        raise PlanError("fit: say how long to train, with steps= or epochs=.")
    model, rules = as_module(model), flatten(rules)
    cycle = _cycle(phases, rules)
    _require_losses(loss, cycle)
    if isinstance(data, Iterator) and (epochs or 1) > 1:
        raise PlanError("fit: an iterator can be read only once. Give a list or a DataLoader.")
    if resume and out is None:
        raise PlanError("fit: resume=True needs the run's folder. Give it as out=.")
    if tensorboard and out is None:
        raise PlanError("fit: tensorboard=True writes into the run's folder. Give it as out=.")
    if best is not None and (validate is None or not isinstance(best, str)):
        raise PlanError(f'fit: best must name a score of validate, as "top1" does; got {best!r}.')
    if patience is not None and (validate is None or validate_every is None):
        raise PlanError("fit: patience counts validations. Give validate= and validate_every=.")
    if_it_pays = isinstance(cache, str) and cache == "auto"
    cache = Cache() if if_it_pays else as_cache(cache)
    folder, where = None if out is None else Path(out), choose_device(device)
    replicas = Replicas.join()
    with replicas.together():
        if folder is not None and replicas.leads:
            require_usable(folder, resume)
        seed = replicas.led("starting a run", lambda: arguments.count("fit", "seed", seed))
    feed = Epochs(shielded(data), epochs, accumulate, seed)
    if is_indexed(data):
        feed = LoaderEpochs(cast(DataLoader[Any], data), epochs, accumulate, seed, replicas.world)
    glimpse = Glimpse(data)
    feed.on_first = glimpse.keep if folder else None

    job = Job(
        model=model,
        rules=rules,
        feed=feed,
        loss=loss,
        phases=cycle,
        final_name="final.safetensors",
        write_final=lambda path, _: write_state(path, model.state_dict()),
        last_step=steps,
        planned_step=_last_step(data, steps, epochs, accumulate, replicas.world),
        best=best,
        patience=patience,
        validate=validate,
        validate_every=validate_every,
        checkpoint_every=checkpoint_every,
        samples=glimpse.samples,
    )
    return run(
        job,
        Setting(
            out=folder,
            seed=seed,
            device=where,
            fast=fast,
            progress=progress,
            resume=resume,
            keep=keep,
            cache=cache,
            if_it_pays=if_it_pays,
            compile=compile,
            tensorboard=tensorboard,
        ),
    )


def _cycle(phases: Sequence[str] | Mapping[str, int] | None, rules: Sequence[Rule]) -> list[str]:
    known = [rule.name for rule in rules if isinstance(rule, Phase)]
    if phases is None:
        return known
    if isinstance(phases, Mapping):
        counts = {n: arguments.count("fit", f"phases[{n!r}]", c, 1) for n, c in phases.items()}
        phases = [name for name, times in counts.items() for _ in range(times)]
    if isinstance(phases, str) or not isinstance(phases, Sequence) or not phases:
        raise PlanError(
            f'fit: phases must be a cycle such as ["d", "d", "g"] or {{"d": 2, "g": 1}}, '
            f"got {phases!r}."
        )
    for name in phases:
        require_phase(name, known)
    return list(phases)


def _require_losses(loss: Any, cycle: Sequence[str]) -> None:
    if isinstance(loss, Mapping) and cycle:
        if missing := [name for name in cycle if not callable(loss.get(name))]:
            raise PlanError(f'fit: loss has no function for phase "{missing[0]}". Add one.')
    elif not callable(loss):
        raise PlanError(f"fit: loss must be a function of (outputs, targets), got {loss!r}.")


def _last_step(
    data: Any, steps: int | None, epochs: int | None, accumulate: int, world: int
) -> int | None:
    try:
        by_epochs = (
            -(-count_batches(data, world) // (accumulate * world)) * epochs if epochs else None
        )
    except TypeError:
        by_epochs = None
    return min((limit for limit in (steps, by_epochs) if limit), default=None)
