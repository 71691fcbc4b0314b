"""Compare the ranks' tensors at the end of an audit.

A collective would hang if a rank had raised or did not audit, and could pair up with one of the
loop's own. So checksums go through the process group's store, and every wait has an end.
"""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from frostline._torch_compat import default_store, is_torch_shard
from frostline.errors import some
from frostline.proof.audit.findings import Finding
from frostline.proof.audit.tensors import WatchedTensor
from frostline.tensors.raw_bytes import checksum

_SECONDS_TO_BEGIN, _SECONDS_TO_END = 2.0, 60.0


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class ReplicaComparer:
    def __init__(self) -> None:
        self.rank, self._others = 0, list[int]()
        self._store: Any = None
        self._prefix = ""

    def join(self) -> None:
        """Announce this audit, once there is a process group. The block itself may start one."""
        if self._store is None and _is_distributed():
            store, self.rank = default_store(), dist.get_rank()
            self._others = [rank for rank in range(dist.get_world_size()) if rank != self.rank]
            number = store.add(f"frostline/audits/{self.rank}", 1)
            self._store, self._prefix = store, f"frostline/audit/{number}"
            self._post("began")

    def leave(self) -> None:
        if self._store is not None and _is_distributed():
            with suppress(dist.DistError):
                self._post("ended")
                self._post("read")

    def compare(self, tensors: Iterable[WatchedTensor], updates: int) -> list[Finding]:
        if self._store is None or not _is_distributed():
            return []
        ours = {
            watched.name: [list(watched.tensor.shape), checksum(watched.tensor)]
            for watched in tensors
            if not _is_sharded(watched.tensor)
        }
        try:
            self._post("ended", [updates, ours])
            auditing = self._wait("began", self._others, _SECONDS_TO_BEGIN)
            ended = self._wait("ended", auditing, _SECONDS_TO_END)
            received = {
                rank: json.loads(self._store.get(self._key("ended", rank))) for rank in ended
            }
        except dist.DistError:
            return [Finding("the model", "not_compared", "the process group's store is gone")]
        with suppress(dist.DistError):  # The store may end with this process.
            self._post("read")
            self._wait("read", ended, _SECONDS_TO_BEGIN)
        # A rank that made another count of updates audited another stretch of the run.
        theirs = {
            rank: message[1]
            for rank, message in received.items()
            if message and message[0] == updates
        }
        found = []
        for name, (shape, value) in ours.items():
            alike = {r: t[name][1] for r, t in theirs.items() if name in t and t[name][0] == shape}
            if ranks := [str(rank) for rank, other in alike.items() if other != value]:
                detail = f"rank {self.rank} differs from rank {some(ranks)}"
                found.append(Finding(name, "replicas", detail))
        if silent := [str(rank) for rank in auditing if not received.get(rank)]:
            found.append(Finding("the model", "not_compared", f"rank {some(silent)}"))
        return found

    def _key(self, topic: str, rank: int) -> str:
        return f"{self._prefix}/{topic}/{rank}"

    def _post(self, topic: str, value: Any = None) -> None:
        self._store.set(self._key(topic, self.rank), json.dumps(value))

    def _wait(self, topic: str, ranks: list[int], seconds: float) -> list[int]:
        """Wait for these ranks to post, and return those that did so in time."""
        deadline, waiting = time.monotonic() + seconds, ranks
        while waiting := [r for r in waiting if not self._store.check([self._key(topic, r)])]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        return [rank for rank in ranks if rank not in waiting]


def _is_sharded(tensor: Any) -> bool:
    attributes = "ds_id", "tensor_model_parallel"  # DeepSpeed and Megatron set these.
    return is_torch_shard(tensor) or any(hasattr(tensor, name) for name in attributes)
