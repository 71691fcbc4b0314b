"""Give frostline's own loops an interface to the engine."""

from typing import Any

import torch
from torch import Tensor, nn

from frostline.engine.buffer_copies import Statistics
from frostline.engine.engine import Engine
from frostline.engine.executor import Inputs, Select
from frostline.engine.explain.explanation import Explanation
from frostline.engine.late_checks import LateVeto
from frostline.engine.stepper import StepResult
from frostline.optim.spikes import SpikeGuard
from frostline.plan.rules import Rules


class ManagedEngine(Engine):
    """Adds what a run needs beyond the public methods of `Engine`. None of this is public."""

    def __init__(self, model: nn.Module, rules: Rules, **options: Any) -> None:
        super().__init__(model, rules, **options)
        self.device, self.communicator = self._device, self._communicator
        self.model_index, self.planner = self._model_index, self._planner
        self.executor, self.updater = self._executor, self._updater
        self.integrity, self.saver = self._integrity, self._saver
        self.wait_for_ranks = self._stepper.strategy.wait
        self.is_sharded = self._stepper.strategy.is_sharded
        self.clock = self._stepper.clock.state
        self.abandon_update = self._stepper.abandon
        self.checkpoint, self.restore = self._saver.take, self._saver.restore

    def forward_only(self, inputs: Inputs, select: Select | None) -> Any:
        """Run the forward pass and return `select(outputs)`, leaving out all other work.
        Without a `select`, all of the outputs are returned."""
        return self._forward(inputs, select)

    def explain_run(
        self, example: Inputs, batch: Inputs | None, select: Select | None
    ) -> Explanation:
        """Count FLOPs on the example, and what is left out on the batch, for those outputs."""
        return self._explain(example if example.args or example.kwargs else None, batch, select)

    def try_out(self, inputs: Inputs) -> Any:
        """Return the outputs of a plain evaluation pass, which changes nothing."""
        found: list[Any] = []
        hook = self.model.register_forward_hook(lambda _, __, outputs: found.append(outputs))
        with hook, torch.no_grad(), self.integrity.watching(self.steps):
            self.executor.inspect(self._to_device(inputs).map(Tensor.clone), fast=False)
        return found[-1]

    def to_device(self, inputs: Inputs) -> Inputs:
        return self._to_device(inputs)

    def try_step(
        self,
        notes: Any,
        samples: str,
        guard: SpikeGuard | None,
        veto: str | None,
        late: LateVeto | None = None,
    ) -> StepResult:
        """Try to make the update of a run. `Stepper.step` describes the arguments."""
        self._stepper.catch_up_for_step()
        return self._stepper.step(notes, samples, guard, veto, late)

    def statistics(self) -> Statistics:
        return self._stepper.update.statistics()

    def averaged_tensors(self) -> dict[str, Tensor]:
        """Return the `state_dict`, with averages in place of the parameters that have one."""
        parameters, values = self._model_index.parameters, self._updater.averages.values
        averages = {id(parameters[n]): self._updater.find_shard(["rounded", n]) for n in values}
        stored = self._model_index.stored()
        return {name: averages.get(id(t), t) for name, t in stored.items()}
