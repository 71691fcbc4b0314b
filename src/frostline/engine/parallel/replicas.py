"""The processes of one run, and the messages between them.

All that ranks do together opens with `exchange`, a collective of a size that all of them know. So
ranks that have come to different points find that out, where mismatched collectives would hang.
"""

import atexit
import json
import os
import time
import uuid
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
from frostline.errors import FrostlineError, PlanError, TrainingError

T = TypeVar("T")
Message = dict[str, Any]

_TIMEOUT = "FROSTLINE_TIMEOUT"
_USUAL_TIMEOUT = 600
_LENGTH = 4
_TENSOR = "frostline/tensor"
_LEAST_ROOM, _MOST_ROOM = 128, 2048


def launched_as() -> tuple[int, int]:
    """This process's rank and the count of processes, whether or not they have met yet."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


class Replicas:
    """Without a group, one process alone."""

    def __init__(self, group: Any = None) -> None:
        self._group, self._room, self._posts = group, _LEAST_ROOM, 0
        self.rank, self.world = (0, 1) if group is None else launched_as()
        self.bytes_sent = 0
        """Of tensors, not counting the messages."""

    @classmethod
    def join(cls) -> "Replicas":
        """The processes that `torchrun` started, or those of the user's own process group."""
        if launched_as()[1] == 1:
            return cls()
        if not dist.is_initialized():
            with _contact():
                store, rank, world = next(rendezvous("env://", timeout=_timeout()))
                store = dist.PrefixStore(_this_attempt(store, rank, world), store)  # type: ignore[attr-defined]
                dist.init_process_group(_backend(), None, _timeout(), world, rank, store)
            atexit.register(_leave)
        return _beside(dist.group.WORLD)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(self, doing: str, /, **content: Any) -> list[Message]:
        """Every rank's `content`, as plain JSON data. All must be `doing` the same."""
        if self.world == 1:
            return [content]
        heard = self._gather([doing, content])
        for rank, (theirs, said) in enumerate(heard):
            if theirs == "failing":
                kind = getattr(errors, said["kind"], TrainingError)
                raise known_to_all(kind(f"On rank {rank}: {said['text']}"))
        for rank, (theirs, _) in enumerate(heard):
            if theirs != heard[0][0]:
                text = (
                    f"The ranks are out of step: rank 0 is {heard[0][0]} while rank {rank} is "
                    f"{theirs}. Make the same calls to the engine on every rank."
                )
                raise known_to_all(TrainingError(text))
        return [said for _, said in heard]

    def led(self, doing: str, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result, which is plain data."""
        return self.exchange(doing, result=work() if self.leads else None)[0]["result"]

    def shared_out(self, items: Sequence[T], work: Callable[[T], Any]) -> list[Any]:
        """`map(work, items)` on every rank, with each item done by one. Results are plain data."""
        done = [work(item) for item in items[self.rank :: self.world]]
        shares = self.exchange("evaluating", done=done)
        return [shares[n % self.world]["done"][n // self.world] for n in range(len(items))]

    @contextmanager
    def together(self) -> Iterator[None]:
        """One rank's error is raised on the others too, at their next exchange."""
        try:
            yield
        except FrostlineError as error:
            if self.world > 1 and not hasattr(error, "_is_known"):
                with suppress(TrainingError):
                    self._gather(["failing", {"kind": type(error).__name__, "text": str(error)}])
                known_to_all(error)
            raise

    def post(self, make: Callable[[], Any]) -> None:
        """Leave plain data, which rank 0 can fetch by itself after the next exchange. Two places
        take turns, since this rank may post again while rank 0 reads."""
        self._posts += 1
        if not self.leads:
            key, store = f"post/{self._posts % 2}/{self.rank}", self._group.get_group_store()
            with _contact():
                store.set(key, json.dumps(make()))
                store.check([key])  # Returns once the store has it.

    def posted(self) -> list[Any]:
        """What the other ranks left, on rank 0."""
        keys = (f"post/{self._posts % 2}/{rank}" for rank in range(1, self.world))
        with _contact():
            return [json.loads(self._group.get_group_store().get(key)) for key in keys]

    def add_up(self, tensor: Tensor) -> Callable[[], None]:
        """Start to replace it with its sum over the ranks. Returns what waits for that."""
        self.bytes_sent += tensor.nbytes
        with _contact():
            work = dist.all_reduce(tensor, group=self._group, async_op=True)
        return _contact()(work.wait)

    def hand_out(self, doing: str, value: T) -> T:
        """Rank 0's plain data and tensors, on every rank."""
        if self.world == 1:
            return value
        tensors: list[Tensor] = []

        def described(tensor: Tensor) -> Message:
            tensors.append(tensor)
            return {_TENSOR: [list(tensor.shape), dtype_name(tensor)]}

        def made(part: Message) -> Any:
            if _TENSOR not in part:
                return part
            tensors.append(torch.empty(part[_TENSOR][0], dtype=getattr(torch, part[_TENSOR][1])))
            return tensors[-1]

        text = self.led(doing, lambda: json.dumps(value, default=described))
        value = value if self.leads else json.loads(text, object_hook=made)
        for tensor in tensors:
            self.copy_from(0, tensor)
        return value

    def copy_from(self, rank: int, tensor: Tensor) -> None:
        """Give the tensor the bytes that it has on that rank."""
        sent = tensor.detach().contiguous()
        self.bytes_sent += sent.nbytes
        with _contact():
            dist.broadcast(sent.reshape(-1).view(torch.uint8), rank, group=self._group)
        if rank != self.rank:
            tensor.detach().copy_(sent)

    def _gather(self, value: Any) -> list[Any]:
        """What does not fit the room follows in a second collective, and widens the next."""
        text = json.dumps(value, separators=(",", ":")).encode()
        sent, room = len(text).to_bytes(_LENGTH) + text, self._room
        heard = self._gather_bytes(sent[:room], room)
        ends = [_LENGTH + int.from_bytes(part[:_LENGTH]) for part in heard]
        if max(ends) > room:
            rest = self._gather_bytes(sent[room:], max(ends) - room)
            heard = [head + tail for head, tail in zip(heard, rest, strict=True)]
        wanted = max(ends) * 5 // 4
        self._room = max(_LEAST_ROOM, wanted) if wanted <= _MOST_ROOM else _LEAST_ROOM
        return [json.loads(part[_LENGTH:end]) for part, end in zip(heard, ends, strict=True)]

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        ours = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        theirs = [torch.empty_like(ours) for _ in range(self.world)]
        with _contact():
            dist.all_gather(theirs, ours, group=self._group)
        return [part.numpy().tobytes() for part in theirs]


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def known_to_all(error: FrostlineError) -> FrostlineError:
    """Mark an error that every rank raises by itself, so that none waits to tell the others."""
    vars(error)["_is_known"] = True
    return error


@cache
def _beside(world: Any) -> Replicas:
    """A group of our own keeps our collectives apart from the user's."""
    with _contact():
        replicas = Replicas(dist.new_group(backend=_backend(), timeout=_timeout()))
    # A group that outlives the interpreter aborts the process, if its threads still hold tensors.
    atexit.register(_let_go, replicas)
    return replicas


def _let_go(replicas: Replicas) -> None:
    group, replicas._group = replicas._group, None
    with suppress(AssertionError, ValueError):  # The user has destroyed all groups.
        dist.destroy_process_group(group)


def _this_attempt(store: Any, rank: int, world: int) -> str:
    """A name that the living ranks agree on. After a restart, `torchrun`'s store still has the
    addresses of the dead, and its nodes need not count restarts alike."""
    ours, deadline = uuid.uuid4().hex, time.monotonic() + _timeout().total_seconds()
    if rank:
        store.set(f"frostline/hello/{rank}", ours)
        attempt = store.get(f"frostline/welcome/{ours}").decode()
        store.set(f"{attempt}/here/{rank}", "")
        return attempt
    for other in range(1, world):
        while not store.check([f"{ours}/here/{other}"]):
            store.set(f"frostline/welcome/{store.get(f'frostline/hello/{other}').decode()}", ours)
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} did not come")
            time.sleep(0.01)
    return ours


def _backend() -> str:
    has_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if has_gpus else "gloo"


def _timeout() -> timedelta:
    text = os.environ.get(_TIMEOUT, str(_USUAL_TIMEOUT))
    if not (text.isdecimal() and 0 < int(text) < 10**8):
        raise PlanError(f"{_TIMEOUT} must be a whole number of seconds, such as 600; got {text!r}.")
    return timedelta(seconds=int(text))


def _leave() -> None:
    _beside.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as cause:
        text = (
            f"Rank {launched_as()[0]} has lost contact with another: it has ended, or was silent "
            f"for {_timeout().total_seconds():.0f} s. Look at that rank's output; if it is only "
            f"slow, set {_TIMEOUT} to more seconds."
        )
        raise known_to_all(TrainingError(text)) from cause
