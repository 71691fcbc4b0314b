"""A feed for a `DataLoader` over an indexed data set.

Indices are dealt before anything is loaded, so each rank loads only its share, and a resumed run
loads nothing twice. Each batch is loaded with generators seeded by its place, so random
augmentation does not depend on which rank or worker makes it.
"""

import copy
from collections.abc import Callable, Generator, Iterator, Sized
from functools import partial
from itertools import islice
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from frostline.errors import some
from frostline.plan.seeding import Stream, derived, seeded
from frostline.run.epochs import Epochs, Ticket, as_batch, mark_of, origin
from frostline.run.feeds import Batch, Repeats, Turn
from frostline.run.stopping import outlast_signals

_BATCHES_AT_ONCE = 256
_SAMPLES_NAMED = 32


def is_indexed(data: Any) -> bool:
    return _is_stock(data) and not isinstance(data.dataset, IterableDataset)


def _is_stock(data: Any) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__


def count_batches(data: Any, world: int) -> int:
    """Raises TypeError if that cannot be known."""
    return len(_index_sampler(data, world) if is_indexed(data) else data)


class LoaderEpochs(Epochs):
    def __init__(
        self, data: DataLoader[Any], epochs: int | None, accumulate: int, seed: int, world: int
    ) -> None:
        super().__init__(data, epochs, accumulate, seed)
        self._given, self._stream, self._tickets = data, Stream(seed), _Tickets()
        self._sampler = _index_sampler(data, world)
        self._generator = data.generator and data.generator.clone_state()
        if data.generator and data.generator is getattr(data.sampler, "generator", None):
            self._generator = getattr(self._sampler, "sampler", self._sampler).generator
        self._loader = DataLoader(
            _Batches(data, seed),
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_as_is,
            worker_init_fn=partial(_start_worker, data.worker_init_fn),
            generator=torch.Generator(),
            num_workers=data.num_workers,
            pin_memory=data.pin_memory,
            timeout=data.timeout,
            multiprocessing_context=data.multiprocessing_context,
            prefetch_factor=data.prefetch_factor,
            persistent_workers=data.persistent_workers,
        )

    def repeats(self, first: Batch, world: int) -> Repeats | str:
        """Found by loading the first batch again with other seeds, in a loader of its own."""
        if not isinstance(self._sampler, Sized):
            return super().repeats(first, world)
        twin = LoaderEpochs(self._given, 1, 1, self._seed + 1, world)
        (again,) = twin._load(iter([Ticket(0, 0, self._first_item, None)]))
        if again.batch is None or mark_of(again.batch._replace(targets=None)) != mark_of(
            first._replace(targets=None)
        ):
            return "augmentation makes every input new"
        return self._in_passes_of(len(self._sampler), first, world)

    def _go_to(self, epoch: int) -> None:
        """A sampler may carry state from one pass to the next."""
        for number in range(epoch):
            for _ in self._opened or self._items(number):
                pass
            self._opened = None

    def _items(self, epoch: int) -> Iterator[Any]:
        for sampler in (self._sampler, getattr(self._sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        with self._stream.drawing():
            indices = iter(self._sampler)
            # The loader itself would draw a seed for its workers here.
            torch.empty((), dtype=torch.int64).random_(generator=self._generator)
        while True:
            with self._stream.drawing():
                chunk = list(islice(indices, _BATCHES_AT_ONCE))
            yield from chunk
            if len(chunk) < _BATCHES_AT_ONCE:
                return

    def _mark(self, item: Any) -> str:
        count = len(self._given.dataset) if isinstance(self._given.dataset, Sized) else None
        return f"{derived(count, item if ' at 0x' not in repr(item) else None):x}"

    def _load(self, tickets: Iterator[Ticket]) -> Generator[Turn, None, None]:
        self._tickets.waiting = tickets
        for (epoch, number, indices, after), item in self._loader:
            if number is None:
                yield Turn(None, after)
                continue
            numbers = indices if isinstance(indices, list | tuple) else [indices]
            named = f"samples {some(map(str, numbers), _SAMPLES_NAMED)} of the data set"
            yield Turn(as_batch(item, f"{named}, {origin(epoch, number)}"), after)


class _Tickets:
    waiting: Iterator[Ticket]

    def __iter__(self) -> Iterator[Ticket]:
        return self.waiting


class _Batches(Dataset[Any]):
    """Stands for the user's data set, also in `get_worker_info()`."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        vars(self)["_parts"] = loader.dataset, loader.collate_fn, loader.batch_sampler is None, seed

    def __getitem__(self, ticket: Any) -> Any:
        dataset, collate, is_single, seed = self._parts
        if ticket.number is None:
            return ticket, None
        with seeded(derived(seed, ticket.epoch, ticket.number)):
            if is_single:
                return ticket, collate(dataset[ticket.item])
            if fetch := getattr(dataset, "__getitems__", None):
                return ticket, collate(fetch(ticket.item))
            return ticket, collate([dataset[index] for index in ticket.item])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_parts" not in vars(self):
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)


def _index_sampler(loader: DataLoader[Any], world: int) -> Any:
    """A `DistributedSampler` is made to cover the whole set, which is dealt out here. A sampler's
    generator is copied, so that other loaders that share it cannot move this one."""
    outer: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = getattr(outer, "sampler", outer)
    changes: dict[str, Any] = {}
    if isinstance(inner, DistributedSampler) and inner.num_replicas == world > 1:
        count = len(cast(Sized, inner.dataset))
        changes = {"num_replicas": 1, "rank": 0, "num_samples": count, "total_size": count}
    elif isinstance(getattr(inner, "generator", None), torch.Generator):
        changes = {"generator": inner.generator.clone_state()}
    if not changes:
        return outer
    ours = copy.copy(inner)
    vars(ours).update(changes)
    if outer is inner:
        return ours
    outer = copy.copy(outer)
    outer.sampler = ours
    return outer


def _as_is(value: Any) -> Any:
    return value


def shielded(data: Any) -> Any:
    """The same data, with workers that outlast a signal to stop."""
    if not _is_stock(data) or not data.num_workers:
        return data
    twin = copy.copy(data)
    vars(twin).update(worker_init_fn=partial(_start_worker, data.worker_init_fn), _iterator=None)
    return twin


def _start_worker(given: Callable[[int], None] | None, number: int) -> None:
    outlast_signals()
    if given:
        given(number)
