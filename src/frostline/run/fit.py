"""Provide `fit`, which trains a PyTorch model on any iterable of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frostline.codecs.files import PathLike
from frostline.codecs.tensor_files import write_state
from frostline.engine.devices import choose_device
from frostline.engine.distributed.communicator import Communicator
from frostline.errors import PlanError
from frostline.fast.cache.settings import Cache, as_cache
from frostline.plan import arguments
from frostline.plan.model_index import as_module
from frostline.plan.phases import Phase, require_phase
from frostline.plan.rules import Rule, Rules, flatten
from frostline.run.batch_weights import ItemCounter, user_batch_weight
from frostline.run.fingerprints import data_fingerprint
from frostline.run.iterable_batches import batches_from
from frostline.run.job import BatchWeight, Job, Loss, Result, RunOptions, Validate
from frostline.run.lock import require_usable
from frostline.run.observers import Observer
from frostline.run.own_loss import OwnLossValidation
from frostline.run.preview import PredictionPreview
from frostline.run.runner import run


def fit(
    model: nn.Module,
    rules: Rules,
    data: Iterable[Any],
    loss: Loss | Mapping[str, Loss] | None = None,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    accumulate: int = 1,
    batch_weight: Callable[[Any, Any], float] | None = None,
    phases: Sequence[str] | Mapping[str, int] | None = None,
    validate: Validate | Iterable[Any] | None = None,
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
    spike_guard: bool = True,
    observers: Sequence[Observer] = (),
    shard: bool = False,
) -> Result:
    """Train `model` by `rules`, for `steps` updates or `epochs` passes, whichever ends first.

    `data` yields `(inputs, targets)`, where `inputs` is a tensor, a tuple, or a dict of keywords.
    `loss(outputs, targets)` is a batch's mean loss, and `accumulate` batches make one update.
    Each counts by the number of samples or tokens that its loss is the mean of. Where the loss does
    not show that number, `batch_weight(outputs, targets)` gives it.
    Without a `loss`, `data` yields mappings of the model's arguments, labels included, and the loss
    is the model's own. `validate` may then be such data too, which gives the score `loss`.
    `phases` is the cycle of updates, as `["d", "d", "g"]` or `{"d": 2, "g": 1}`; by default each
    `Phase` has one in turn. `loss` may then be a dict with a function for each.
    `validate(engine)` returns a dict of scores; it runs in evaluation mode, at the end and every
    `validate_every` updates. `out` is a new folder for the weights, checkpoints, metrics and
    ledger, which `frostline verify` reads. It has the last `keep` checkpoints, and the one with the
    `best` score. The run stops early after `patience` validations that do not beat that score.
    `resume` goes on from the last checkpoint. `cache` is as for `Engine`; by default it is in
    memory, if that pays. `device` is the accelerator, if any. `tensorboard` also writes the
    metrics as events, in `out`. `spike_guard=False` lets every finite update through.
    `observers` are told of the run's start, updates, validations and end, and only read.

    Under `torchrun`, give every rank all of the data. Each takes `accumulate` batches an update.
    With `shard=True` each holds only a share of the weights.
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
    if batch_weight is not None and not callable(batch_weight):
        raise PlanError(
            f"fit: batch_weight must be a function of (outputs, targets), got {batch_weight!r}."
        )
    if not isinstance(observers, Sequence) or not all(isinstance(o, Observer) for o in observers):
        raise PlanError(
            "fit: observers must be a list of instances of fl.Observer, as in "
            f"observers=[MLflowObserver()]; got {observers!r}."
        )
    weigh = None if batch_weight is None else user_batch_weight(batch_weight)
    valid = None if out is None or callable(validate) else data_fingerprint(validate)
    validate = _validation(validate, loss is None, weigh)
    if_it_pays = isinstance(cache, str) and cache == "auto"
    cache = Cache() if if_it_pays else as_cache(cache)
    folder, where = None if out is None else Path(out), choose_device(device)
    communicator = Communicator.join()
    with communicator.sharing_errors():
        if folder is not None and communicator.is_main:
            require_usable(folder, resume)
        seed = communicator.run_on_main(
            "starting a run", lambda: arguments.count("fit", "seed", seed)
        )
    batches = batches_from(data, epochs, accumulate, seed, communicator.world_size, loss is None)
    preview = PredictionPreview(data)
    batches.on_first = preview.keep if folder else None
    limits = steps, batches.count_updates(communicator.world_size)

    job = Job(
        model=model,
        rules=rules,
        batches=batches,
        loss=loss,
        batch_weight=weigh or (None if loss is None else ItemCounter()),
        phases=cycle,
        final_name="final.safetensors",
        write_final=lambda path, _: write_state(path, model.state_dict()),
        last_step=steps,
        planned_step=min(filter(None, limits), default=None),
        best=best,
        patience=patience,
        validate=validate,
        validate_every=validate_every,
        checkpoint_every=checkpoint_every,
        samples=preview.samples,
        sources={"valid_fingerprint": valid} if valid else {},
    )
    options = RunOptions(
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
        spike_guard=spike_guard,
        observers=observers,
        shard=shard,
    )
    return run(job, options)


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
    elif loss is not None and not callable(loss):
        raise PlanError(f"fit: loss must be a function of (outputs, targets), got {loss!r}.")


def _validation(given: Any, has_own_loss: bool, weigh: BatchWeight | None) -> Validate | None:
    if given is None or callable(given):
        return given
    is_data = isinstance(given, Iterable) and not isinstance(given, Iterator | Mapping | str)
    if not (has_own_loss and is_data):
        raise PlanError(
            "fit: validate must be a function of the engine or, without a loss, a list or a "
            f"DataLoader of batches; got a {type(given).__name__}."
        )
    return OwnLossValidation(given, weigh)
