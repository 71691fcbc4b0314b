"""Connect the processes of one run, and pass messages between them.

All that ranks do together opens with `exchange`, a collective of a size that all of them know. So
ranks that have come to different points find that out, where mismatched collectives would hang.
While a rank waits in an exchange, it serves the others' requests for its shards.
"""

import atexit
import json
import os
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from frostline import errors
from frostline.engine.devices import accelerator
from frostline.errors import FrostlineError, PlanError, TrainingError

T = TypeVar("T")
Message = dict[str, Any]

_TIMEOUT = "FROSTLINE_TIMEOUT"
_DEFAULT_TIMEOUT = 600
_LENGTH_BYTES = 4
_TENSOR = "frostline/tensor"
_REQUESTING = "requesting"
_LEAST_SIZE, _MOST_SIZE = 128, 2048


def launched_as() -> tuple[int, int]:
    """Return this process's rank and the number of processes, even before they have connected."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


class Communicator:
    """Exchanges messages and tensors in a process group. Without one, there is a single process."""

    def __init__(self, group: Any = None) -> None:
        self._group, self._message_size, self._posts = group, _LEAST_SIZE, 0
        self.rank, self.world_size = (0, 1) if group is None else launched_as()
        self.bytes_sent = 0
        """The bytes of tensors that were sent, not counting the messages."""
        self._servers: list[weakref.ref[Any]] = []

    @classmethod
    def join(cls) -> "Communicator":
        """Connect to the processes that `torchrun` started, or to those of the user's own group."""
        if launched_as()[1] == 1:
            return cls()
        if not dist.is_initialized():
            with _peer_errors():
                store, rank, world_size = next(rendezvous("env://", timeout=_timeout()))
                store = dist.PrefixStore(_attempt_name(store, rank, world_size), store)  # type: ignore[attr-defined]
                dist.init_process_group(_backend(), None, _timeout(), world_size, rank, store)
            atexit.register(_destroy_groups)
        return _own_communicator(dist.group.WORLD)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def group(self) -> Any:
        return self._group

    def add_server(self, server: Any) -> int:
        """Have `server.serve(...)` answer the requests that name the returned number."""
        self._servers.append(weakref.ref(server))
        return len(self._servers) - 1

    def request(self, order: list[int], server: int, *details: Any) -> None:
        """Return when every rank is ready for the collective that these `details` describe. Those
        that have not asked for it serve it. Requests of a lower `order` go first."""
        if self.world_size > 1:
            self._meet(_REQUESTING, [order, server, *details])

    def gather_served(self, value: T) -> list[T]:
        """Return every rank's plain data, as the collective of a request."""
        return self._gather(value) if self.world_size > 1 else [value]

    def exchange(self, doing: str, /, **content: Any) -> list[Message]:
        """Return every rank's `content`, as plain JSON data. All must be `doing` the same."""
        if self.world_size == 1:
            return [content]
        received = self._meet(doing, content)
        for rank, (theirs, _) in enumerate(received):
            if theirs != received[0][0]:
                text = (
                    f"The ranks are out of step: rank 0 is {received[0][0]} while rank {rank} is "
                    f"{theirs}. Make the same calls to the engine on every rank."
                )
                raise raised_on_all_ranks(TrainingError(text))
        return [message for _, message in received]

    def run_on_main(self, doing: str, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and return its result, which is plain data, on every rank."""
        return self.exchange(doing, result=work() if self.is_main else None)[0]["result"]

    def map(self, items: Sequence[T], work: Callable[[T], Any]) -> list[Any]:
        """Return `map(work, items)`, as plain data, on every rank. One rank does each item."""
        done = [work(item) for item in items[self.rank :: self.world_size]]
        shares = self.exchange("evaluating", done=done)
        return [
            shares[n % self.world_size]["done"][n // self.world_size] for n in range(len(items))
        ]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise one rank's error on the others too, at their next exchange."""
        try:
            yield
        except FrostlineError as error:
            if self.world_size > 1 and not hasattr(error, "_is_known"):
                with suppress(TrainingError):
                    self._gather(["failing", {"kind": type(error).__name__, "text": str(error)}])
                raised_on_all_ranks(error)
            raise

    def post(self, make: Callable[[], Any]) -> None:
        """Leave plain data, which rank 0 can fetch by itself after the next exchange. Two places
        take turns, since this rank may post again while rank 0 reads."""
        self._posts += 1
        if not self.is_main:
            key, store = f"post/{self._posts % 2}/{self.rank}", self._group.get_group_store()
            with _peer_errors():
                store.set(key, json.dumps(make()))
                store.check([key])  # This waits until the store has it.

    def posted(self) -> list[Any]:
        """Return what the other ranks have posted. Call this on rank 0."""
        keys = (f"post/{self._posts % 2}/{rank}" for rank in range(1, self.world_size))
        with _peer_errors():
            return [json.loads(self._group.get_group_store().get(key)) for key in keys]

    def all_reduce(self, tensor: Tensor) -> Callable[[], None]:
        """Start to replace a tensor with its sum over the ranks. Call the result to wait for it."""
        self.bytes_sent += tensor.nbytes
        with _peer_errors():
            work = dist.all_reduce(tensor, group=self._group, async_op=True)
        return _peer_errors()(work.wait)

    def all_gather(self, result: Tensor, ours: Tensor) -> None:
        """Fill `result` with the bytes that each rank has in `ours`, which may be a part of it."""
        result, ours = (tensor.view(-1).view(torch.uint8) for tensor in (result, ours))
        self.bytes_sent += ours.nbytes * (self.world_size - 1)
        if not result.is_cpu and self.world_size > 1:
            with _peer_errors():
                _all_gather(result, ours, group=self._group)
            return
        # gloo's own all-gather takes a second buffer, and copies twice.
        parts = result.view(self.world_size, -1).unbind()
        if parts[self.rank].data_ptr() != ours.data_ptr():
            parts[self.rank].copy_(ours)
        with _peer_errors():
            for rank, part in enumerate(parts if self.world_size > 1 else ()):
                dist.broadcast(part, rank, group=self._group)

    def reduce_scatter(self, ours: Tensor, parts: Tensor, op: Any = None) -> None:
        """Fill `ours` with the sum over the ranks of this rank's part of `parts`."""
        self.bytes_sent += ours.nbytes * (self.world_size - 1)
        with _peer_errors():
            _reduce_scatter(ours, parts, dist.ReduceOp.SUM if op is None else op, self._group)

    def broadcast(self, doing: str, value: T) -> T:
        """Return rank 0's plain data and tensors on every rank."""
        if self.world_size == 1:
            return value
        tensors: list[Tensor] = []

        def encode(tensor: Tensor) -> Message:
            tensors.append(tensor)
            return {_TENSOR: [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")]}

        def decode(part: Message) -> Any:
            if _TENSOR not in part:
                return part
            tensors.append(torch.empty(part[_TENSOR][0], dtype=getattr(torch, part[_TENSOR][1])))
            return tensors[-1]

        text = self.run_on_main(doing, lambda: json.dumps(value, default=encode))
        value = value if self.is_main else json.loads(text, object_hook=decode)
        for tensor in tensors:
            self.copy_from(0, tensor)
        return value

    def copy_from(self, rank: int, tensor: Tensor) -> None:
        """Give the tensor the bytes that it has on that rank."""
        sent = tensor.detach().contiguous()
        self.bytes_sent += sent.nbytes
        with _peer_errors():
            dist.broadcast(sent.reshape(-1).view(torch.uint8), rank, group=self._group)
        if rank != self.rank:
            tensor.detach().copy_(sent)

    def close(self) -> None:
        group, self._group = self._group, None
        with suppress(AssertionError, ValueError):  # The user has destroyed all groups.
            dist.destroy_process_group(group)

    def _meet(self, doing: str, content: Any) -> list[Any]:
        """Gather the ranks' messages once no request is left, or once our own has its turn."""
        while True:
            received = self._gather([doing, content])
            for rank, (theirs, message) in enumerate(received):
                if theirs == "failing":
                    kind = getattr(errors, message["kind"], TrainingError)
                    raise raised_on_all_ranks(kind(f"On rank {rank}: {message['text']}"))
            requests = [message for theirs, message in received if theirs == _REQUESTING]
            if not requests:
                return received
            _, number, *details = first = min(requests, key=lambda request: request[0])
            if doing == _REQUESTING and received[self.rank][1][1:] == first[1:]:
                return received
            if number >= len(self._servers) or (server := self._servers[number]()) is None:
                raise TrainingError(
                    f"Another rank is using a sharded model that rank {self.rank} does not have. "
                    "Make the same engines on every rank, and keep their models."
                )
            server.serve(*details)

    def _gather(self, value: Any) -> list[Any]:
        """Return every rank's value. What exceeds the agreed size follows in a second collective,
        and raises the size of the next."""
        text = json.dumps(value, separators=(",", ":")).encode()
        sent, size = len(text).to_bytes(_LENGTH_BYTES) + text, self._message_size
        received = self._gather_bytes(sent[:size], size)
        ends = [_LENGTH_BYTES + int.from_bytes(part[:_LENGTH_BYTES]) for part in received]
        if max(ends) > size:
            rest = self._gather_bytes(sent[size:], max(ends) - size)
            received = [head + tail for head, tail in zip(received, rest, strict=True)]
        wanted = max(ends) * 5 // 4
        self._message_size = max(_LEAST_SIZE, wanted) if wanted <= _MOST_SIZE else _LEAST_SIZE
        return [
            json.loads(part[_LENGTH_BYTES:end]) for part, end in zip(received, ends, strict=True)
        ]

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        ours = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        theirs = [torch.empty_like(ours) for _ in range(self.world_size)]
        with _peer_errors():
            dist.all_gather(theirs, ours, group=self._group)
        return [part.numpy().tobytes() for part in theirs]


def raised_on_all_ranks(error: FrostlineError) -> FrostlineError:
    """Mark an error that every rank raises by itself, so that none waits to tell the others."""
    vars(error)["_is_known"] = True
    return error


def _all_gather(*arguments: Any, **keywords: Any) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*arguments, **keywords)


def _reduce_scatter(*arguments: Any) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*arguments)


@cache
def _own_communicator(world_size: Any) -> Communicator:
    """Make a group of our own, which keeps our collectives apart from the user's."""
    with _peer_errors():
        communicator = Communicator(dist.new_group(backend=_backend(), timeout=_timeout()))
    # A group that outlives the interpreter aborts the process, if its threads still hold tensors.
    atexit.register(communicator.close)
    return communicator


def _attempt_name(store: Any, rank: int, world_size: int) -> str:
    """Return a name that the living ranks agree on. After a restart, `torchrun`'s store still has
    the addresses of the dead, and its nodes need not count restarts alike."""
    ours, deadline = uuid.uuid4().hex, time.monotonic() + _timeout().total_seconds()
    if rank:
        store.set(f"frostline/hello/{rank}", ours)
        attempt = store.get(f"frostline/welcome/{ours}").decode()
        store.set(f"{attempt}/here/{rank}", "")
        return attempt
    for other in range(1, world_size):
        while not store.check([f"{ours}/here/{other}"]):
            store.set(f"frostline/welcome/{store.get(f'frostline/hello/{other}').decode()}", ours)
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} did not come")
            time.sleep(0.01)
    return ours


def _backend() -> str:
    """Return gloo for the host's tensors, and the accelerator's own backend for its tensors."""
    kind = device.type if (device := accelerator()) else "cpu"
    own = dist.Backend.default_device_backend_map.get(kind, "gloo")
    return f"cpu:gloo,{kind}:{own}" if own != "gloo" and dist.is_backend_available(own) else "gloo"


def _timeout() -> timedelta:
    text = os.environ.get(_TIMEOUT, str(_DEFAULT_TIMEOUT))
    if not (text.isdecimal() and 0 < int(text) < 10**8):
        raise PlanError(f"{_TIMEOUT} must be a whole number of seconds, such as 600; got {text!r}.")
    return timedelta(seconds=int(text))


def _destroy_groups() -> None:
    _own_communicator.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as cause:
        lines = str(cause).strip().splitlines() or [type(cause).__name__]
        said = " ".join(dict.fromkeys([lines[0], lines[-1]]))  # NCCL gives its reason last.
        text = (
            f"Rank {launched_as()[0]} has lost contact with another: it has ended, or was silent "
            f"for {_timeout().total_seconds():.0f} s. Look at that rank's output; if it is only "
            f"slow, set {_TIMEOUT} to more seconds. PyTorch said: {said}"
        )
        if "nccl" in str(cause).lower() or "nccl" in _backend():
            text += " With NCCL_DEBUG=INFO, NCCL says more."
        raise raised_on_all_ranks(TrainingError(text)) from cause
