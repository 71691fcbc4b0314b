"""The training step: forward, backward and update, each as the plan for this step allows."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from frostline.codecs.files import PathLike
from frostline.engine.additions import Additions
from frostline.engine.cautions import (
    warn_of_idle_cache,
    warn_of_leftover_freezes,
    warn_of_unstored_statistics,
)
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.compiling import Compiler
from frostline.engine.cost import outline, zeros_for
from frostline.engine.devices import choose_device
from frostline.engine.executor import Executor, Inputs
from frostline.engine.explain import Explanation, explain
from frostline.engine.outlook import Outlook
from frostline.engine.parallel.agreement import start_alike
from frostline.engine.parallel.pooling import Pool
from frostline.engine.parallel.replicas import Replicas, known_to_all
from frostline.engine.precision import Precision, widened
from frostline.engine.saving import Saver
from frostline.engine.update import Update
from frostline.engine.witness import Witness
from frostline.errors import PlanError, TrainingError, some, warn
from frostline.fast.caching.features import Features
from frostline.fast.caching.settings import Cache, as_cache
from frostline.nn.clock import Clock
from frostline.optim.updater import Updater
from frostline.plan import arguments
from frostline.plan.decision import Planner
from frostline.plan.inventory import Inventory
from frostline.plan.phases import require_phase
from frostline.plan.rules import Rules
from frostline.plan.selectors import Selector, resolve_all
from frostline.proof.ledger import Event


class Outcome(NamedTuple):
    """Of a `step`."""

    was_made: bool
    rate: float
    """The highest."""
    skipped: list[str]
    notes: list[Any]
    """From each rank."""


class Engine:
    """Trains `model` by `rules`. The model stays the caller's, and starts in training mode.

        for x, y in loader:
            engine.backward(F.cross_entropy(engine(x), y))
            engine.step()

    `seed` keys the draws of stochastic depth and DropBlock. `fast=False` runs every layer as it is
    written. `cache` keeps the frozen part's outputs, in `"memory"` or a folder. `compile` puts what
    trains through `torch.compile`.

    `device` moves the model, and then each call's tensors, there. `probe` is an input (a
    tensor, a tuple or a dict of keywords) on which the ledger checks that frozen modules keep their
    function. `steps` starts the count of updates somewhere other than 0.

    Under `torchrun` it is data-parallel, unless `parallel=False`: all ranks start from rank 0's
    tensors, and each update uses the batches of all.
    """

    def __init__(
        self,
        model: nn.Module,
        rules: Rules,
        *,
        seed: int = 0,
        fast: bool = True,
        cache: Cache | PathLike | None = None,
        compile: bool | str = False,
        device: str | torch.device | None = None,
        probe: Any = None,
        steps: int = 0,
        parallel: bool = True,
    ) -> None:
        model = as_module(model)
        seed = arguments.count("Engine", "seed", seed)
        steps = arguments.count("Engine", "steps", steps)
        if (cache := as_cache(cache)) and not fast:
            raise PlanError("The cache is part of the fast path. Leave out cache= or fast=False.")
        self._device = None if device is None else choose_device(device)
        if self._device is not None:
            model.to(self._device)
        self._replicas = replicas = Replicas.join() if parallel else Replicas()
        with replicas.together():
            self._inventory = inventory = Inventory(model)
            self._planner = planner = Planner(inventory, rules, steps)
        self._clock = Clock(start_alike(replicas, inventory, seed), steps)
        self._clock._place = replicas.rank, replicas.world
        additions = Additions(inventory, planner.additions, self._clock)
        warn_of_leftover_freezes(planner)
        self._updater = Updater(planner, fast)
        self._updater.forget_gradients()
        self._executor = Executor(inventory, planner.decide(steps), additions, fast)
        self._executor.features = Features(cache) if cache else None
        self._executor.compiler = Compiler(inventory, compile) if compile else None
        warn_of_idle_cache(self._executor, planner)
        probe = None if probe is None else self._placed(Inputs.of(probe)).map(_kept)
        self._witness = Witness(self._executor, planner.certain(steps), probe, steps)
        self._last_inputs = None if probe is None else outline(probe)
        self._precision = Precision(inventory, planner.autocast)
        self._update = Update(inventory, self._executor.plan)
        self._phase: str | None = None
        self._closed = False
        self._pool = Pool(replicas, self._executor, planner) if replicas.world > 1 else None
        parts = self._clock, planner, self._updater, self._executor, self._witness, replicas
        self._saver = Saver(*parts)
        self._meet("making an Engine")
        warn_of_unstored_statistics(inventory, self._executor.plan)

    @property
    def model(self) -> nn.Module:
        return self._inventory.model

    @property
    def steps(self) -> int:
        """The count of completed updates."""
        return self._clock.steps

    @property
    def rank(self) -> int:
        return self._replicas.rank

    @property
    def world_size(self) -> int:
        """The count of processes that share each update."""
        return self._replicas.world

    @property
    def loss_scale(self) -> float:
        """What `.grad` is multiplied by, between `backward` and `step`."""
        return self._updater.scale.value

    @property
    def training(self) -> bool:
        return self.model.training

    def train(self, mode: bool = True) -> Self:
        """The same as `model.train(mode)`. Frozen modules stay in evaluation mode."""
        self.model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward pass."""
        self._catch_up()
        inputs = self._placed(Inputs(args, kwargs))
        self._last_inputs = outline(inputs)
        plan = self._executor.plan
        with self._witness.watching(self.steps), ExitStack() as stack:
            if self.training:
                stack.enter_context(self._update.forward(plan))
                if not self._executor.is_compiled:
                    stack.enter_context(self._update.reach.watching(plan))
            output = self._precision.forward(partial(self._executor.forward, inputs))
        self._update.note_output(output)
        return output

    def backward(self, loss: Tensor, weight: float = 1, *, last: bool = False) -> None:
        """Add one batch's gradients. The update uses their mean, weighted by `weight`. Saying that
        this is its `last` lets several processes exchange gradients while they compute them."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TrainingError(
                "backward() needs one loss, as a tensor of one element. Take the mean over the "
                "batch, and add up several losses first."
            )
        if not 0 < weight < math.inf:
            raise TrainingError(f"backward(): weight must be above 0, got {weight!r}.")
        # That all the branches which train were dropped is chance, and no mistake.
        by_chance = self._clock._dropped_a_branch and not self._update.outputs_train
        if not loss.requires_grad and not by_chance:
            raise TrainingError(
                f"At step {self.steps} there is nothing to train: the loss depends only on what "
                "is frozen, or was computed under torch.no_grad(). See engine.explain()."
            )
        if not self.training:
            warn("backward() was called in evaluation mode. Call engine.train() after evaluating.")
        self._follow_model()
        plan, behind = self._executor.plan, self._update.timeline.behind(loss)
        with self._update.backward(behind, plan, float(weight)), self._witness.watching(self.steps):
            if loss.requires_grad:
                factor = weight * self._updater.scale.value
                scaled = loss if factor == 1 else widened(loss) * factor
                pool = self._pool if last else None
                with pool.overlapping(loss, self.steps) if pool else nullcontext():
                    self._executor.backward(scaled, behind[0] if len(behind) == 1 else plan)
        self._clock._end_batch()

    def step(self) -> bool:
        """Update all that trains and got a gradient, and count the update. Returns False if the
        gradients overflowed in float16, so that nothing changed."""
        with self._replicas.together():
            return self._step().was_made

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Inside, only what the `Phase` of this name trains can change."""
        require_phase(name, self._planner.phases)
        outer, self._phase = self._phase, name
        try:
            self._catch_up()
            yield
        finally:
            self._phase = outer
            if not self._closed:
                self._follow_model()
                self._adopt(sure=False)

    def freeze(self, *selectors: Selector | str) -> None:
        """Freeze from now on, whatever the rules say. This update already leaves them out."""
        self._override("freeze", selectors, frozen=True)

    def unfreeze(self, *selectors: Selector | str) -> None:
        """Train from the next forward pass on, whatever the rules and the phase say."""
        self._override("unfreeze", selectors, frozen=False)

    def release(self, *selectors: Selector | str) -> None:
        """Take back `freeze` and `unfreeze`, so that the rules and the phase decide again."""
        self._override("release", selectors, frozen=None)

    def averaged(self) -> nn.Module:
        """A copy of the model with the weights that `EMA` has averaged, in evaluation mode."""
        if not self._planner.averages:
            raise PlanError("There is no average to give. Add fl.EMA() to the rules.")
        twin = copy.deepcopy(self.model).requires_grad_(False)
        averaged = self._averaged_tensors()
        for name, parameter in twin.named_parameters():
            parameter.copy_(averaged[name].detach())
        return twin.eval()

    def refresh(self) -> None:
        """Take up changes to frozen tensors that PyTorch does not track, as through `.data`."""
        self._follow_model()
        self._witness.follow(self.steps, everything=True)

    def check(self) -> None:
        """Raise `FrozenChangedError` unless all that is frozen is as the ledger says."""
        self._follow_model()
        self._witness.check(self.steps)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """What each layer does at this step, why, and at what cost, as printable text.

        FLOPs are counted on the arguments given, or else on inputs shaped like the last call's.
        """
        self._catch_up()
        inputs = (
            Inputs(args, kwargs) if args or kwargs else zeros_for(self._last_inputs, self.model)
        )
        plan = self._executor.plan
        live = {name: given for name, given in plan.assignments.items() if name not in plan.frozen}
        rates = self._updater.rates(self.steps, live)
        ahead = Outlook(self._executor, self._planner, self._witness, self.steps)
        with self._witness.watching(self.steps):
            placed = inputs and self._placed(inputs)
            return explain(self._executor, ahead, rates, self.steps, placed)

    def save(self, path: PathLike) -> None:
        """Check the ledger, then write the model, optimizer state and count to one file. Only
        rank 0 writes, and the others need not call this."""
        if self._replicas.leads:
            saved, survey = self._checkpoint()
            saved.write(Path(path), survey["frozen"] | survey["free"])
            self._witness.ledger.add("checkpoint", **survey)

    def load(self, path: PathLike) -> None:
        """Go on from `save`. A file that does not fit the model and rules changes nothing. Every
        rank calls this, and rank 0 reads."""
        self._follow_model()
        with self._replicas.together():
            saved = Checkpoint.read(Path(path)) if self._replicas.leads else None
            saved = self._saver.share(saved)
            assert saved is not None
            self._saver.require_fit(saved, Path(path))
        if changes := saved.changes(self._planner):
            warn(f"{path} was saved with other rules, and these now apply: {'; '.join(changes)}.")
        self._restore(saved, "load", after=saved.ledger.get("link"))

    def close(self) -> None:
        """Hand the model back: `requires_grad` is as it was found, and `train()` reaches all."""
        self._executor.release()
        self._closed = True

    def _averaged_tensors(self) -> dict[str, Tensor]:
        """The `state_dict`, with averages in place of the parameters that have one."""
        parameters, values = self._inventory.parameters, self._updater.averages.values
        averages = {id(parameters[name]): average for name, average in values.items()}
        stored = self._inventory.stored()
        return {name: averages.get(id(t), t).to(t.dtype) for name, t in stored.items()}

    def _step(self, notes: Any = None, samples: str | None = None) -> Outcome:
        """`notes` is plain data for the other ranks. If `samples` says where the gradients came
        from, they must be finite."""
        self._catch_up()
        update, plan, pool, steps = self._update, self._executor.plan, self._pool, self.steps
        self._witness.check_if_due(steps)
        heard = [{"notes": notes, "skipped": self._clock._skipped, "weight": update.weight}]
        if pool:
            self._saver.post_generators()
            heard = pool.gather(update, steps, notes=notes, skipped=self._clock._skipped)
            self._follow_model()
        if not update.weight:
            raise known_to_all(
                TrainingError(
                    "step() has no gradients to use. Call engine.backward(loss) first, "
                    "in place of loss.backward()."
                )
            )
        update.warn_of_lost_gradients(plan)
        update.fill_in(self._planner.unreached, plan)
        assignments = update.assignments(plan)
        rate = max(self._updater.rates(steps, assignments).values(), default=0.0)
        first, *others = (said["skipped"] for said in heard if said["weight"])
        skipped = [name for name in first if all(name in theirs for theirs in others)]
        rows, clips = update.frozen_rows(plan), update.clips(plan)
        if samples is not None and (spoilt := self._updater.spoilt(assignments, clips)):
            self._abandon_update()
            raise known_to_all(
                TrainingError(
                    f"In update {steps + 1} the gradient of {some(spoilt)} is not finite, though "
                    f"the loss is. The run stops before it reaches the weights. Look for a root or "
                    f"logarithm of 0, or at the data: {samples}."
                )
            )
        if was_made := self._updater.step(steps, update.weight, assignments, rows, clips):
            self._updater.thaws.note(plan.lasting)
            update.settle()
            if pool:
                pool.share_buffers(heard, steps)
            self._executor.forget(assignments)
            self._witness.count_update(update.phases, skipped)
            self._update = Update(self._inventory, self._executor.plan)
            self._clock.step()
            self._adopt(sure=False)
        else:
            self._abandon_update()
            self._updater.scale.back_off(steps)
        if pool:
            pool.note_values()
        return Outcome(was_made, rate, skipped, [said["notes"] for said in heard])

    def _meet(self, doing: str) -> None:
        if self._pool:
            self._saver.post_generators()
            self._pool.note_values()
            self._replicas.exchange(doing)

    def _abandon_update(self) -> None:
        """Undo all since the last `step()`: gradients, and statistics that moved."""
        self._update.undo()
        self._updater.forget_gradients()
        self._update = Update(self._inventory, self._executor.plan)
        self._clock._set(self.steps)

    def _checkpoint(self, **run: Any) -> tuple[Checkpoint, dict[str, Any]]:
        if self._update.weight:
            raise TrainingError(
                "save() would lose the gradients gathered so far. Call step() first."
            )
        self._follow_model()
        return self._saver.take(**run)

    def _restore(self, saved: Checkpoint, event: Event, **more: Any) -> None:
        self._abandon_update()
        self._saver.put(saved, self._phase, event, **more)
        self._update.timeline.change_to(self._executor.plan)
        self._meet("loading a checkpoint")

    def _placed(self, inputs: Inputs) -> Inputs:
        return inputs if self._device is None else inputs.map(lambda t: t.to(self._device))

    def _follow_model(self) -> None:
        if self._closed:
            raise TrainingError("This Engine is closed. Make a new one.")
        self._inventory.require_unchanged()
        self._executor.modes.enforce()
        self._witness.follow(self.steps)

    def _catch_up(self) -> None:
        self._follow_model()
        self._adopt(sure=True)

    def _adopt(self, sure: bool) -> None:
        planner, step = self._planner, self.steps
        plan = planner.decide(step, self._phase, sure=sure)
        if plan is not self._executor.plan:
            with self._update.changing_to(plan):
                self._witness.change(plan, planner.certain(step), step, step in planner.edges)

    def _override(
        self, call: str, selectors: tuple[Selector | str, ...], frozen: bool | None
    ) -> None:
        self._follow_model()
        if not selectors:
            raise PlanError(f'{call}() needs a selector, as in {call}("layer1") or {call}("*").')
        names = resolve_all(selectors, self._inventory.catalog)
        manual = {name: on for name, on in self._planner.manual.items() if name not in names}
        manual |= {} if frozen is None else dict.fromkeys(sorted(names), frozen)
        self._planner.override(manual, self.steps)
        self._adopt(sure=True)


def as_module(model: Any) -> nn.Module:
    """A model in another framework's style gives its own."""
    model = model._as_module() if hasattr(type(model), "_as_module") else model
    if not isinstance(model, nn.Module):
        raise PlanError(f"Engine needs a torch.nn.Module, got a {type(model).__name__}.")
    return model


def _kept(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
