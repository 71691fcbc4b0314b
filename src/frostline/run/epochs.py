"""Feeds for `fit`: passes over the user's iterable, dealt out to the ranks batch by batch.

The data draws from generators of its own, so the model's draws cannot move it, and a resumed run
finds its place by going through the order again.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, count, islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from frostline.codecs.tensor_bytes import checksum
from frostline.engine.executor import Inputs
from frostline.errors import PlanError, warn
from frostline.fast.caching.unloaded import Unloaded
from frostline.plan.seeding import Stream, derived
from frostline.run.feeds import Batch, Position, Repeats, Turn

_END = object()


class Ticket(NamedTuple):
    """A turn that is dealt, and not yet loaded."""

    epoch: int
    number: int | None
    """Of the batch in its epoch; None if there is none for this rank."""
    item: Any
    after: Position | None


class Epochs:
    """For any iterable. Every rank goes through all of it, and keeps its share."""

    def __init__(self, data: Iterable[Any], epochs: int | None, accumulate: int, seed: int) -> None:
        self._data, self._epochs, self._accumulate, self._seed = data, epochs, accumulate, seed
        self._opened: Iterator[Any] | None = None
        self._dealt = 0
        self._first_item: Any = None
        self.on_first: Callable[[Batch], None] | None = None
        """Is shown the first batch."""

    def first(self) -> Batch:
        items = self._items(0)
        if (item := next(items, _END)) is _END:
            raise _no_batches(0, 0)
        self._opened, self._first_item = chain([item], items), item
        with closing(self._load(iter([Ticket(0, 0, item, None)]))) as turns:
            batch = next(turns).batch
        assert batch is not None
        if self.on_first:
            self.on_first(batch)
        return batch

    def repeats(self, first: Batch, world: int) -> Repeats | str:
        if not isinstance(self._data, list | tuple):
            return "there is no telling whether this kind of data repeats"
        return self._in_passes_of(len(self._data), first, world)

    def _in_passes_of(self, batches: int, first: Batch, world: int) -> Repeats:
        per_update = min(batches, self._accumulate * world) * first.size
        return Repeats(batches * first.size, per_update, with_replacement=False)

    def turns(self, start: Position, rank: int, world: int) -> Generator[Turn, None, None]:
        """A start without an epoch is reached by dealing as many updates."""
        epoch, taken = start.get("epoch", 0), start.get("batch", 0)
        draws = start["draws"] if "epoch" in start else 0
        self._go_to(epoch)
        for number in range(epoch, self._epochs) if self._epochs else count(epoch):
            items = self._opened or self._items(number)
            self._opened = None
            if (head := next(items, _END)) is _END:
                raise _no_batches(number, draws)
            mark = self._mark(head)
            if number == epoch and start.get("mark", mark) != mark:
                warn(
                    f"Pass {epoch + 1} of the data has another start or length than before, "
                    "so this run will differ from one that never stopped."
                )
            numbered = islice(enumerate(chain([head], items)), taken, None)
            tickets = self._deal(numbered, {"epoch": number, "mark": mark}, draws, rank, world)
            wanted = (ticket for made, ticket in tickets if made >= start["draws"])
            yield from self._load(wanted)
            draws, taken = self._dealt, 0

    def _deal(
        self, items: Iterator[tuple[int, Any]], place: Position, draws: int, rank: int, world: int
    ) -> Iterator[tuple[int, Ticket]]:
        """An epoch's last update may have fewer batches; it never mixes with the next epoch's."""
        self._dealt, calls, hand = draws, 0, list(islice(items, world))
        while hand:
            calls += 1
            # Look ahead only where that decides whether this call ends its update.
            is_full = calls % self._accumulate == 0
            following = [] if is_full else list(islice(items, world))
            after = {**place, "draws": self._dealt + 1, "batch": hand[-1][0] + 1}
            number, item = hand[rank] if rank < len(hand) else (None, None)
            yield self._dealt, Ticket(place["epoch"], number, item, None if following else after)
            self._dealt += not following
            hand = list(islice(items, world)) if is_full else following

    def _go_to(self, epoch: int) -> None:
        if epoch:
            self._opened = None
            if getattr(self._data, "persistent_workers", False):
                warn(
                    "Persistent workers of an iterable data set carry their generators from pass "
                    "to pass, so this run may differ from one that never stopped."
                )

    def _items(self, epoch: int) -> Iterator[Any]:
        stream = Stream(derived(self._seed, epoch) if epoch else self._seed)
        with stream.drawing():
            items = iter(self._data)
        while True:
            with stream.drawing():
                item = next(items, _END)
            if item is _END:
                return
            yield item

    def _mark(self, item: Any) -> str:
        count = len(self._data) if isinstance(self._data, list | tuple) else None
        return f"{derived(count, mark_of(as_batch(item, ''))):x}"

    def _load(self, tickets: Iterator[Ticket]) -> Generator[Turn, None, None]:
        for epoch, number, item, after in tickets:
            yield Turn(None if number is None else as_batch(item, origin(epoch, number)), after)


def origin(epoch: int, number: int) -> str:
    return f"batch {number + 1} of pass {epoch + 1}"


def as_batch(item: Any, origin: str) -> Batch:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise PlanError(
            f"fit: each item of data must be (inputs, targets), got a {type(item).__name__}. "
            "Put several inputs in a tuple or a dict."
        )
    inputs = Inputs.of(item[0])
    leaves = tree_leaves((inputs.args, inputs.kwargs))
    size = next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)
    return Batch(inputs, item[1], size, origin)


def mark_of(batch: Batch) -> str:
    """Tells one batch from another."""
    leaves = tree_leaves((batch.inputs.args, batch.inputs.kwargs, batch.targets))
    leaves = [leaf.whole() if isinstance(leaf, Unloaded) else leaf for leaf in leaves]
    return f"{derived(*(checksum(leaf) for leaf in leaves if isinstance(leaf, Tensor))):x}"


def _no_batches(epoch: int, draws: int) -> PlanError:
    return PlanError(
        f"fit: data gave no batches in pass {epoch + 1}, after {draws} updates. "
        "Give a list or a DataLoader that is not empty."
    )
