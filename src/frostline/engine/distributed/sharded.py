"""Train a model of which each rank holds a share, through FSDP2.

FSDP sums the gradients of sharded parameters during the backward pass. Buffers, and the few
parameters that stay whole, are kept equal as they are between replicas.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from frostline._torch_compat import local_shard
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.distributed import agreement, sharding_checks
from frostline.engine.distributed.communicator import Communicator, Message
from frostline.engine.distributed.data_parallel import DataParallel
from frostline.engine.distributed.fsdp_units import (
    FsdpUnits,
    is_sharded,
    must_stay_whole,
    shard_by_block,
)
from frostline.engine.distributed.shard_server import ShardServer
from frostline.engine.distributed.sharded_checkpoint import share_lazily, write_shards
from frostline.engine.enforcement import FreezeEnforcer
from frostline.engine.update import PendingUpdate
from frostline.optim.updater import Updater
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Planner
from frostline.plan.rules import Rules, flatten
from frostline.tensors.shards import is_shard, sharded_like


class Sharded(DataParallel):
    is_sharded = True

    def __init__(self, communicator: Communicator, device: torch.device | None) -> None:
        """Without a `device`, the shards stay where the model is."""
        super().__init__(communicator)
        self._device = device

    def prepare(self, model: nn.Module, rules: Rules, step: int, seed: int) -> tuple[Planner, int]:
        rules = flatten(rules)
        if not is_sharded(model):
            self._shard(model, rules, step, seed)
        planner, seed = super().prepare(model, rules, step, seed)
        self._shards = {name: p for name, p in self._parameters.items() if is_shard(p)}
        self._units = units = FsdpUnits(self._index)
        with self.communicator.sharing_errors():
            sharding_checks.require_plain_sharding(self._index, units, self.communicator.world_size)
            sharding_checks.require_rules_for_shards(planner, self._shards)
            for later in planner.turning_points(step):
                for phase in planner.phases or [None]:
                    units.require_one_type(planner.certain(later, phase).frozen)
        self._server = ShardServer(self.communicator, units)
        for group in units.groups:
            group.sum_gradients(True)
        return planner, seed

    def connect(self, updater: Updater) -> None:
        self._server.find = updater.find_shard
        updater.whole_norms = self._whole_norms
        self._units.attach()

    def start(self, enforcer: FreezeEnforcer, doing: str) -> None:
        super().start(enforcer, doing)
        self.wait(doing)

    def wait(self, doing: str) -> None:
        self.communicator.exchange(doing)
        self._units.reshard()

    def close(self) -> None:
        self._server.find = None
        self._units.close()
        for group in self._units.groups:
            group.sum_gradients(False)

    @contextmanager
    def during_forward(self) -> Iterator[None]:
        self._units.reshard()  # The shards may have been written to since the last pass.
        with ExitStack() as modes:
            if torch.is_inference_mode_enabled():  # FSDP keeps what it gathers into, for training.
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.no_grad())
            yield
        if not torch.is_grad_enabled():
            self._units.reshard()

    @contextmanager
    def during_backward(self, loss: Tensor, step: int, last: bool) -> Iterator[None]:
        self._units.follow_flags()
        yield

    def reduce(
        self, update: PendingUpdate, step: int, ours: Message, after_writes: Callable[[], None]
    ) -> list[Message]:
        self._units.reshard()
        return super().reduce(update, step, ours, after_writes)

    def end_step(self) -> None:
        super().end_step()
        self._server.received.clear()
        self._units.passes = 0

    @property
    def saves(self) -> bool:
        return True

    def before_saving(self) -> None:
        self._post_generators()
        self.wait("saving a checkpoint")

    def write(self, saved: Checkpoint, path: Path, digests: Mapping[str, str]) -> None:
        communicator = self.communicator
        # A file cannot give way to a folder in one move, so it stays a file.
        if communicator.world_size == 1 or communicator.run_on_main("saving", path.is_file):
            communicator.run_on_main("saving", lambda: saved.write(path, digests))
        else:
            write_shards(communicator, saved, path, digests)
        self._units.reshard()

    def share(self, saved: Checkpoint | None) -> Checkpoint | None:
        shared = share_lazily(self.communicator, saved)
        self._units.reshard()
        return shared

    def _shard(self, model: nn.Module, rules: Rules, step: int, seed: int) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        device = self._device or next((p.device for p in model.parameters()), torch.device("cpu"))
        self._check_and_broadcast(model, rules, step, seed, device)
        if device.type != "cpu" and device.index is not None:
            torch.accelerator.set_device_index(device.index)
        shard_by_block(model, DeviceMesh.from_group(self.communicator.group, device.type), device)

    def _check_and_broadcast(
        self, model: nn.Module, rules: Rules, step: int, seed: int, device: torch.device
    ) -> None:
        """Find mistakes while the model is still as it was given, and make it rank 0's."""
        with self.communicator.sharing_errors():
            sharding_checks.require_room(model, self.communicator.world_size, device)
            planner = Planner(model_index := ModelIndex(model), rules, step)
            whole = must_stay_whole(model_index)
            names = (name for name in model_index.parameters if name not in whole)
            sharding_checks.require_rules_for_shards(planner, names)
        agreement.broadcast_model(self.communicator, model_index, seed)

    def _summed_already(self, name: str) -> Tensor | None:
        if (tensor := self._shards.get(name)) is None:
            return None
        if (received := self._server.received.pop(tensor, None)) is not None:
            if tensor.grad is None:
                return sharded_like(tensor, received, None)
            local_shard(tensor.grad).add_(received)
        if tensor.grad is None:  # This rank has dropped what another has kept.
            return sharded_like(tensor, torch.zeros_like(local_shard(tensor)), None)
        return tensor.grad

    def _whole_norms(self, norms: Mapping[str, float]) -> dict[str, float]:
        messages = self.communicator.exchange("measuring gradients", norms=list(norms.values()))
        by_name = zip(norms, zip(*(m["norms"] for m in messages), strict=True), strict=True)
        return {name: math.hypot(*of) if name in self._shards else of[0] for name, of in by_name}
