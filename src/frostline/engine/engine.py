"""Define `Engine`, the public face of the training step."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from frostline._torch_compat import fast_path_is_usable
from frostline.codecs.files import PathLike
from frostline.engine.adaptive import AdaptiveStepper
from frostline.engine.additions import Additions
from frostline.engine.checks import require_scalar, require_trainable, warn_of_idle_cache
from frostline.engine.compiling import Compiler
from frostline.engine.devices import choose_device, move_model
from frostline.engine.distributed.communicator import Communicator
from frostline.engine.distributed.data_parallel import DataParallel
from frostline.engine.distributed.fsdp_units import is_sharded
from frostline.engine.distributed.sharded import Sharded
from frostline.engine.distributed.strategy import SingleProcess, Strategy
from frostline.engine.executor import Executor, Inputs, Select
from frostline.engine.explain.explanation import Explanation, explain
from frostline.engine.explain.flops import shapes_of, zeros_for
from frostline.engine.integrity import IntegrityChecker
from frostline.engine.own_loss import loss_if_any, own_loss
from frostline.engine.saving import Saver
from frostline.engine.stepper import Stepper
from frostline.errors import PlanError, TrainingError
from frostline.fast.cache.features import FeatureCache
from frostline.fast.cache.settings import Cache, as_cache
from frostline.nn.clock import Clock
from frostline.nn.copying import copy_of
from frostline.optim.updater import Updater
from frostline.plan import arguments
from frostline.plan.model_index import as_module
from frostline.plan.phases import require_phase
from frostline.plan.rules import Rules
from frostline.plan.selectors import Selector, resolve_all
from frostline.tensors.deferred import materialize
from frostline.tensors.shards import is_shard, whole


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
    tensors, and each update uses the batches of all. With `shard=True` each rank holds only a share
    of the weights, through FSDP2, as it does if the model is sharded already.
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
        shard: bool = False,
    ) -> None:
        model = as_module(model)
        seed = arguments.count("Engine", "seed", seed)
        steps = arguments.count("Engine", "steps", steps)
        if (cache := as_cache(cache)) and not fast:
            raise PlanError("The cache is part of the fast path. Leave out cache= or fast=False.")
        fast = fast and fast_path_is_usable()
        self._device = None if device is None else choose_device(device)
        if (shard or is_sharded(model)) and not parallel:
            raise PlanError("A sharded model needs all ranks. Leave out parallel=False.")
        self._communicator = Communicator.join() if parallel else Communicator()
        strategy: Strategy
        if is_sharded(model) or (shard and self.world_size > 1):
            if cache or compile:
                option = "cache" if cache else "compile"
                raise PlanError(f"{option}= does not work on a sharded model. Leave it out.")
            strategy = Sharded(self._communicator, self._device)
        else:
            materialize(model.parameters())
            if self._device is not None:
                move_model(model, self._device)
            strategy = (DataParallel if self.world_size > 1 else SingleProcess)(self._communicator)
        planner, seed = strategy.prepare(model, rules, steps, seed)
        self._planner, self._model_index, clock = planner, planner.model_index, Clock(seed, steps)
        if decisions := planner.decisions:
            decisions.seed = seed
        clock.state.place = self.rank, self.world_size
        additions = Additions(self._model_index, planner.additions, clock)
        self._updater = Updater(planner, fast)
        self._updater.forget_gradients()
        self._executor = executor = Executor(
            planner, additions, planner.decide(steps), fast and not strategy.is_sharded
        )
        if strategy.is_sharded:
            executor.rows.refusal = "the fast path cannot read weights that are sharded"
        strategy.connect(self._updater)
        executor.features = FeatureCache(cache) if cache else None
        executor.compiler = Compiler(self._model_index, compile) if compile else None
        if cache:
            warn_of_idle_cache(executor.is_compiled)
        if probe is not None:
            probe = self._to_device(Inputs.of(probe)).map(lambda tensor: tensor.detach().clone())
        self._integrity = IntegrityChecker(executor, planner.steady(steps), probe, steps)
        self._last_inputs = None if probe is None else shapes_of(probe)
        stepper = AdaptiveStepper if decisions else Stepper
        self._stepper = stepper(strategy, clock, executor, self._updater, self._integrity)
        self._saver = Saver(self._stepper)
        strategy.start(executor, "making an Engine")
        executor.warn_of_side_effects()

    @property
    def model(self) -> nn.Module:
        return self._model_index.model

    @property
    def steps(self) -> int:
        """Return the number of completed updates."""
        return self._stepper.clock.steps

    @property
    def rank(self) -> int:
        return self._communicator.rank

    @property
    def world_size(self) -> int:
        """Return the number of processes that share each update."""
        return self._communicator.world_size

    @property
    def loss_scale(self) -> float:
        """Return the factor that `.grad` is multiplied by, between `backward` and `step`."""
        return self._updater.scale.value

    @property
    def training(self) -> bool:
        return self.model.training

    def train(self, mode: bool = True) -> Self:
        """Do the same as `model.train(mode)`. Frozen modules stay in evaluation mode."""
        self.model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward pass."""
        return self._forward(Inputs(args, kwargs), None)

    def loss(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the model's own loss for a batch that carries its labels.

        Nothing else is returned, so work that the loss does not depend on is left out.
        """
        return self._forward(Inputs(args, kwargs), own_loss)

    def backward(self, loss: Tensor, weight: float = 1, *, last: bool = False) -> None:
        """Add one batch's gradients. The update uses their mean, weighted by `weight`. Saying that
        this is its `last` lets several processes exchange gradients while they compute them."""
        require_scalar(loss)
        if not 0 < weight < math.inf:
            raise TrainingError(f"backward(): weight must be above 0, got {weight!r}.")
        self._stepper.backward(loss, weight, last)

    def step(self) -> bool:
        """Update all that trains and got a gradient, and count the update. Return False if the
        gradients overflowed in float16, so that nothing changed."""
        with self._communicator.sharing_errors():
            self._stepper.catch_up_for_step()
            return self._stepper.step(notes=None, samples=None, guard=None, veto=None).was_made

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Enter a phase. Inside, only what the `Phase` of this name trains can change."""
        require_phase(name, self._planner.phases)
        outer, self._stepper.phase = self._stepper.phase, name
        try:
            self._stepper.catch_up()
            yield
        finally:
            self._stepper.phase = outer
            if not self._stepper.is_closed:
                self._stepper.follow_model()
                self._stepper.follow_plan(sure=False)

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
        """Return a copy of the model with the weights that `EMA` averaged, in evaluation mode.
        The copy of a sharded model is whole."""
        if not self._planner.averages:
            raise PlanError("There is no average to give. Add fl.EMA() to the rules.")
        self._stepper.strategy.wait("copying the model")
        shards = filter(is_shard, self._model_index.parameters.values())
        twin = copy_of(self.model, {id(p): nn.Parameter(whole(p), False) for p in shards})
        for name, parameter in twin.requires_grad_(False).named_parameters():
            if name in self._updater.averages.values:
                parameter.copy_(whole(self._updater.find_shard(["average", name])))
        return twin.eval()

    def refresh(self) -> None:
        """Take up changes to frozen tensors that PyTorch does not track, as through `.data`."""
        self._stepper.follow_model()
        self._integrity.follow(self.steps, everything=True)

    def check(self) -> None:
        """Raise `FrozenChangedError` unless all that is frozen is as the ledger says."""
        self._stepper.follow_model()
        self._integrity.check(self.steps)
        self._stepper.strategy.wait("checking")

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Return printable text on what each layer does at this step, why, and at what cost.

        FLOPs are counted on the arguments given, or else on inputs shaped like the last call's.
        What is left out of a transformer's work is that of the arguments, or else of the last call.
        """
        given = Inputs(args, kwargs) if args or kwargs else None
        return self._explain(given, given, loss_if_any)

    def save(self, path: PathLike) -> None:
        """Check the ledger, then write the model, optimizer state and count to one file. Only
        rank 0 writes, and the others need not call this. If the model is sharded, every rank calls
        this, and `path` becomes a folder that all of them must see."""
        self._saver.save(Path(path))

    def load(self, path: PathLike) -> None:
        """Resume from `save`. A file that does not fit the model and rules changes nothing. Every
        rank calls this, and rank 0 reads."""
        self._saver.load(Path(path))

    def close(self) -> None:
        """Hand the model back: `requires_grad` is as it was found, and `train()` reaches all."""
        if not self._stepper.is_closed and sys.exception() is None:
            self._stepper.strategy.wait("closing the engine")
        self._stepper.close()

    def _forward(self, inputs: Inputs, select: Select | None) -> Any:
        self._stepper.catch_up()
        inputs = self._to_device(inputs)
        self._last_inputs = shapes_of(inputs)
        return self._stepper.forward(inputs, select)

    def _explain(
        self, example: Inputs | None, batch: Inputs | None, select: Select | None
    ) -> Explanation:
        self._stepper.catch_up()
        example = example or zeros_for(self._last_inputs, self.model)
        with self._integrity.watching(self.steps):
            if batch:
                with suppress(Exception):  # Counting the FLOPs meets the same error, and names it.
                    self._executor.measure_rows(self._to_device(batch), select)
            return explain(self._stepper, example and self._to_device(example))

    def _to_device(self, inputs: Inputs) -> Inputs:
        return inputs.to(self._device)

    def _override(
        self, call: str, selectors: tuple[Selector | str, ...], frozen: bool | None
    ) -> None:
        self._stepper.follow_model()
        if not selectors:
            raise PlanError(f'{call}() needs a selector, as in {call}("layer1") or {call}("*").')
        names = resolve_all(selectors, self._model_index.name_index)
        if frozen is False:
            require_trainable(self._model_index, names)
        manual = {name: on for name, on in self._planner.manual.items() if name not in names}
        manual |= {} if frozen is None else dict.fromkeys(sorted(names), frozen)
        self._planner.override(manual, self._planner.flags, self.steps)
        self._stepper.follow_plan(sure=True)
