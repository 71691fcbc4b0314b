"""The training step: forward, backward and update, each as the plan for this step allows."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from frostline.codecs.files import PathLike
from frostline.engine.cautions import (
    warn_of_extra_state,
    warn_of_leftover_freezes,
    warn_of_unstored_statistics,
)
from frostline.engine.checkpoint import Checkpoint, random_state, restore_random_state
from frostline.engine.cost import outline, zeros_for
from frostline.engine.devices import choose_device
from frostline.engine.executor import Executor, Inputs
from frostline.engine.explain import Explanation, explain
from frostline.engine.guard import Copy
from frostline.engine.witness import Witness
from frostline.errors import FormatError, PlanError, TrainingError, some, warn
from frostline.optim.updater import Updater
from frostline.plan.decision import Plan, Planner
from frostline.plan.inventory import Inventory
from frostline.plan.rules import Freeze, Rule, is_count
from frostline.plan.selectors import Selector


class Engine:
    """Trains `model` by `rules`. The model stays the caller's, and starts in training mode.

        for x, y in loader:
            engine.backward(F.cross_entropy(engine(x), y))
            engine.step()

    `fast=False` runs frozen layers as they are written, with no folding or slicing. `device`
    moves the model, and then each call's tensors, there. `probe` is an input (a tensor, a tuple
    or a dict of keywords) on which the ledger checks that frozen modules keep their function.
    `steps` starts the count of updates somewhere other than 0.
    """

    def __init__(
        self,
        model: nn.Module,
        rules: Iterable[Rule],
        *,
        seed: int = 0,
        fast: bool = True,
        device: str | torch.device | None = None,
        probe: Any = None,
        steps: int = 0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise PlanError(f"Engine needs a torch.nn.Module, got a {type(model).__name__}.")
        for name, count in (("seed", seed), ("steps", steps)):
            if not is_count(count):
                raise PlanError(f"Engine: {name} must be a whole number from 0, got {count!r}.")
        self._device = None if device is None else choose_device(device)
        if self._device is not None:
            model.to(self._device)
        self._seed, self._steps = int(seed), int(steps)
        self._inventory = Inventory(model)
        self._planner = Planner(self._inventory, rules, self._steps)
        warn_of_leftover_freezes(self._planner)
        self._updater = Updater(self._inventory.parameters, self._planner.assignments)
        self._updater.forget_gradients()
        self._executor = Executor(self._inventory, self._planner.decide(self._steps), fast)
        probe = None if probe is None else self._placed(Inputs.of(probe)).map(_kept)
        self._witness = Witness(self._executor, probe, self._steps)
        self._last_inputs = None if probe is None else outline(probe)
        self._weight = 0.0
        self._provisional: dict[str, Copy] | None = None
        self._closed = False
        warn_of_unstored_statistics(self._inventory, self._executor.plan)

    @property
    def model(self) -> nn.Module:
        return self._inventory.model

    @property
    def steps(self) -> int:
        """The count of completed updates."""
        return self._steps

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
        if self.training and self._provisional is None:
            self._provisional = {
                name: Copy.of(slot)
                for name, slot in self._inventory.slots.items()
                if not slot.is_parameter and name not in self._executor.plan.frozen
            }
        with self._witness.watching(self._steps):
            return self._executor.forward(inputs)

    def backward(self, loss: Tensor, weight: float = 1) -> None:
        """Add one batch's gradients. The update uses their mean, weighted by `weight`."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TrainingError(
                "backward() needs one loss, as a tensor of one element. Take the mean over the "
                "batch, and add up several losses first."
            )
        if not 0 < weight < math.inf:
            raise TrainingError(f"backward(): weight must be above 0, got {weight!r}.")
        if not loss.requires_grad:
            raise TrainingError(
                f"At step {self._steps} there is nothing to train: the loss depends only on what "
                "is frozen, or was computed under torch.no_grad(). See engine.explain()."
            )
        if not self.training:
            warn("backward() was called in evaluation mode. Call engine.train() after evaluating.")
        self._follow_model()
        with self._witness.watching(self._steps):
            self._executor.backward(loss if weight == 1 else loss * weight)
        self._weight += float(weight)

    def step(self) -> None:
        """Update all that trains and got a gradient, and count the update."""
        if not self._weight:
            raise TrainingError(
                "step() has no gradients to use. Call engine.backward(loss) first, "
                "in place of loss.backward()."
            )
        self._catch_up()
        self._witness.check_if_due(self._steps + 1)
        self._updater.step(self._steps, self._weight)
        self._steps, self._weight, self._provisional = self._steps + 1, 0.0, None
        if not self._planner.is_dynamic:  # A `when` is not asked about a step that may not come.
            self._adopt(self._planner.decide(self._steps))

    def freeze(self, *selectors: Selector | str) -> None:
        """Freeze from now on, whatever the rules say. This update already leaves them out."""
        self._override(selectors, frozen=True)

    def unfreeze(self, *selectors: Selector | str) -> None:
        """Train from the next forward pass on, whatever the rules say."""
        self._override(selectors, frozen=False)

    def refresh(self) -> None:
        """Take up changes to frozen tensors that PyTorch does not track, as through `.data`."""
        self._follow_model()
        self._witness.follow(self._steps, everything=True)

    def check(self) -> None:
        """Raise `FrozenChangedError` unless all that is frozen is as the ledger says."""
        self._follow_model()
        self._witness.check(self._steps)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """What each layer does at this step, why, and at what cost, as printable text.

        FLOPs are counted on the arguments given, or else on inputs shaped like the last call's.
        """
        self._catch_up()
        inputs = (
            Inputs(args, kwargs) if args or kwargs else zeros_for(self._last_inputs, self.model)
        )
        with self._witness.watching(self._steps):
            placed = inputs and self._placed(inputs)
            return explain(self._executor, self._planner, self._steps, placed)

    def save(self, path: PathLike) -> None:
        """Check the ledger, then write the model, optimizer state and count to one file."""
        self._witness.ledger.add("checkpoint", **self._write_checkpoint(Path(path)))

    def load(self, path: PathLike) -> None:
        """Go on from `save`. A file that does not fit the model and rules changes nothing."""
        self._follow_model()
        saved = Checkpoint.read(Path(path))
        saved.require_fit(Path(path), self._inventory.stored(), self._updater.kinds())
        manual = self._planner.manual
        self._planner.override(saved.manual, saved.steps)
        if odd := sorted(self._planner.certain(saved.steps).frozen.keys() ^ set(saved.frozen)):
            self._planner.override(manual, self._steps)
            raise FormatError(
                f"{path}: the rules it was saved with and these disagree on whether {some(odd)} "
                f"is frozen at step {saved.steps}. Give the Engine the same rules."
            )
        self._abandon_update()
        tensors = self._inventory.stored()
        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(saved.model[name])
        self._updater.restore(saved.state)
        restore_random_state(saved.random, tensors)
        self._seed, self._steps = saved.seed, saved.steps
        self._executor.apply(self._planner.certain(self._steps))
        self._executor.follow(tensors)
        self._witness.restart("load", self._steps)

    def close(self) -> None:
        """Hand the model back: `requires_grad` is as it was found, and `train()` reaches all."""
        self._executor.modes.release()
        self._closed = True

    def _abandon_update(self) -> None:
        """Undo all since the last `step()`: gradients, and statistics that moved."""
        for copy in (self._provisional or {}).values():
            copy.put_back()
        self._updater.forget_gradients()
        self._weight, self._provisional = 0.0, None

    def _write_checkpoint(self, path: Path) -> dict[str, Any]:
        if self._weight:
            raise TrainingError(
                "save() would lose the gradients gathered so far. Call step() first."
            )
        self._follow_model()
        warn_of_extra_state(self._inventory)
        survey = self._witness.survey(self._steps)
        tensors = self._inventory.stored()
        Checkpoint(
            steps=self._steps,
            seed=self._seed,
            manual=self._planner.manual,
            frozen=list(self._planner.certain(self._steps).frozen),
            optimizers=self._updater.kinds(),
            model=tensors,
            state=self._updater.state(),
            random=random_state(tensors),
        ).write(path)
        return survey

    def _placed(self, inputs: Inputs) -> Inputs:
        return inputs if self._device is None else inputs.map(lambda t: t.to(self._device))

    def _follow_model(self) -> None:
        if self._closed:
            raise TrainingError("This Engine is closed. Make a new one.")
        self._inventory.require_unchanged()
        self._executor.modes.enforce()
        self._witness.follow(self._steps)

    def _catch_up(self) -> None:
        self._follow_model()
        self._adopt(self._planner.decide(self._steps))

    def _adopt(self, plan: Plan) -> None:
        if plan is self._executor.plan:
            return
        if self._provisional is not None:
            # Buffers that moved in this update's forward passes, and are now frozen, go back.
            for name in self._provisional.keys() & plan.frozen.keys():
                self._provisional.pop(name).put_back()
            for name in self._executor.plan.frozen.keys() - plan.frozen.keys():
                if not (slot := self._inventory.slots[name]).is_parameter:
                    self._provisional[name] = Copy.of(slot)
        self._witness.change(plan, self._steps)

    def _override(self, selectors: tuple[Selector | str, ...], frozen: bool) -> None:
        self._follow_model()
        names = Freeze(*selectors)._resolve(self._inventory.catalog)
        manual = self._planner.manual | dict.fromkeys(sorted(names), frozen)
        self._planner.override(manual, self._steps)
        self._catch_up()


def _kept(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
