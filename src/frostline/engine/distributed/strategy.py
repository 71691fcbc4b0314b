"""Define how the processes of a run share a model, its updates and its checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import Tensor, nn

from frostline.engine.checkpoint import Checkpoint
from frostline.engine.distributed.communicator import Communicator, Message
from frostline.engine.enforcement import FreezeEnforcer
from frostline.engine.update import PendingUpdate
from frostline.optim.updater import Updater
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Planner
from frostline.plan.rules import Rules


class Strategy(ABC):
    """Does all of the engine's work that depends on which process holds what.

    Every rank makes the same calls in the same order, but `write` is called only where `saves` is
    true. The methods that have a body suit a process that holds the whole model.
    """

    is_sharded = False

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator

    def prepare(self, model: nn.Module, rules: Rules, step: int, seed: int) -> tuple[Planner, int]:
        """Broadcast or shard the model. Return its planner, and the seed that all ranks use."""
        with self.communicator.sharing_errors():
            return Planner(ModelIndex(model), rules, step), seed

    def connect(self, updater: Updater) -> None:  # noqa: B027
        """Take note of the updater, before the model is first run."""

    def wait(self, doing: str) -> None:  # noqa: B027
        """Wait for any rank that may still need this one's tensors."""

    def close(self) -> None:  # noqa: B027
        """Leave the model fit for a loop without an engine."""

    def during_forward(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def start(self, enforcer: FreezeEnforcer, doing: str) -> None:
        """Train on from the model as it now is. `doing` names the occasion in errors."""

    @abstractmethod
    def during_backward(self, loss: Tensor, step: int, last: bool) -> AbstractContextManager[None]:
        """Surround a backward pass, which may be known to be the `last` of its update."""

    @abstractmethod
    def reduce(
        self, update: PendingUpdate, step: int, ours: Message, after_writes: Callable[[], None]
    ) -> list[Message]:
        """Give the update the gradients and weight of all ranks. Return each rank's message, `ours`
        among them. Call `after_writes` if this may have written to the model."""

    @abstractmethod
    def sync_buffers(self, messages: Sequence[Message], step: int) -> None:
        """Make the ranks' buffers agree after an update, given what `reduce` returned."""

    @abstractmethod
    def end_step(self) -> None:
        """Finish an attempt at an update, whether or not it was made."""

    @property
    def saves(self) -> bool:
        """Return whether this rank takes part in saving. If not, it need not call `Engine.save`."""
        return self.communicator.is_main

    def before_saving(self) -> None:  # noqa: B027
        """Prepare for `write`, before the checkpoint is taken."""

    def write(self, saved: Checkpoint, path: Path, digests: Mapping[str, str]) -> None:
        saved.write(path, digests)

    def share(self, saved: Checkpoint | None) -> Checkpoint | None:
        """Give every rank what it needs of rank 0's checkpoint, if that has one."""
        fields = self.communicator.broadcast("loading a checkpoint", saved and vars(saved))
        return Checkpoint(**fields) if fields else None


class SingleProcess(Strategy):
    def start(self, enforcer: FreezeEnforcer, doing: str) -> None:
        pass

    def during_backward(self, loss: Tensor, step: int, last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def reduce(
        self, update: PendingUpdate, step: int, ours: Message, after_writes: Callable[[], None]
    ) -> list[Message]:
        return [ours]

    def sync_buffers(self, messages: Sequence[Message], step: int) -> None:
        pass

    def end_step(self) -> None:
        pass
