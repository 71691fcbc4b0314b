"""Turn the iterable or `DataLoader` that `fit` was given into a source of batches for each rank.

The data draws from generators of its own, so the model's draws cannot change it, and a resumed run
finds its place by going through the same order again.
"""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from functools import partial
from itertools import chain, count, islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from frostline._torch_compat import forget_workers, tree_leaves
from frostline.data.pipeline import Batch
from frostline.engine.executor import Inputs
from frostline.errors import PlanError, some, warn
from frostline.fast.cache.lazy_batch import LazyBatch
from frostline.plan.rng import Stream, derived, seeded
from frostline.run.batches import MicroBatch, Position, Repeats
from frostline.run.signals import ignore_stop_signals
from frostline.tensors.raw_bytes import checksum

_END = object()
_BATCHES_AT_ONCE = 256
_SAMPLES_NAMED = 32

_Read = Callable[[Any, str], Batch]
"""It makes a batch of an item of the data, and of the words that name the item."""


def batches_from(
    data: Iterable[Any],
    epochs: int | None,
    accumulate: int,
    seed: int,
    world_size: int,
    are_mappings: bool = False,
) -> "IterableBatches":
    """The items are pairs of inputs and targets, unless they `are_mappings` with their labels."""
    read = _from_mapping if are_mappings else _from_pair
    if isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__:
        if not isinstance(data.dataset, IterableDataset):
            return DataLoaderBatches(data, epochs, accumulate, seed, read, world_size)
        if data.num_workers:
            data = copy.copy(data)
            data.worker_init_fn = partial(_start_worker, data.worker_init_fn)
            forget_workers(data)
    return IterableBatches(data, epochs, accumulate, seed, read)


class _Request(NamedTuple):
    """Names a micro-batch that is assigned to this rank, and not yet loaded."""

    epoch: int
    number: int | None
    """This is the batch's number in its epoch, or None if there is no batch for this rank."""
    item: Any
    after: Position | None

    @property
    def origin(self) -> str:
        return f"batch {(self.number or 0) + 1} of pass {self.epoch + 1}"


class IterableBatches:
    """Reads any iterable. Every rank goes through all of it, and keeps its share."""

    def __init__(
        self, data: Iterable[Any], epochs: int | None, accumulate: int, seed: int, read: _Read
    ) -> None:
        self._read = read
        self._data, self._epochs, self._accumulate, self._seed = data, epochs, accumulate, seed
        self._opened: Iterator[Any] | None = None
        self._draws = 0
        self._first_item: Any = None
        self.on_first: Callable[[Batch], None] | None = None

    def first(self) -> Batch:
        items = self._items(0)
        if (item := next(items, _END)) is _END:
            raise _no_batches(0, 0)
        self._opened, self._first_item = chain([item], items), item
        batch = self.load(item)
        if self.on_first:
            self.on_first(batch)
        return batch

    def load(self, item: Any) -> Batch:
        """Load an item as if it were the first of all."""
        ((batch, _),) = self._load(iter([_Request(0, 0, item, None)]))
        assert batch is not None
        return batch

    def count_updates(self, world_size: int) -> int | None:
        """Return how many updates the epochs make, or None if that cannot be known."""
        try:
            return (
                self._epochs
                and -(-self._length() // (self._accumulate * world_size)) * self._epochs
            )
        except TypeError:
            return None

    def repeats(self, first: Batch, world_size: int) -> Repeats | str:
        if not isinstance(self._data, list | tuple):
            return "there is no telling whether this kind of data repeats"
        return self._repeats_each_epoch(first, world_size)

    def micro_batches(
        self, start: Position, rank: int, world_size: int
    ) -> Generator[MicroBatch, None, None]:
        """Yield this rank's micro-batches. A start without an epoch is found by counting."""
        epoch, taken = start.get("epoch", 0), start.get("batch", 0)
        self._draws = start["draws"] if "epoch" in start else 0
        self._skip_to(epoch)
        for number in range(epoch, self._epochs) if self._epochs else count(epoch):
            items = self._opened or self._items(number)
            self._opened = None
            if (head := next(items, _END)) is _END:
                raise _no_batches(number, self._draws)
            mark = self._fingerprint(head)
            if number == epoch and start.get("mark", mark) != mark:
                warn(
                    f"Pass {epoch + 1} of the data has another start or length than before, "
                    "so this run will differ from one that never stopped."
                )
            numbered = islice(enumerate(chain([head], items)), taken, None)
            requests = self._assign(numbered, {"epoch": number, "mark": mark}, rank, world_size)
            yield from self._load(request for request in requests if self._draws >= start["draws"])
            taken = 0

    def _assign(
        self, items: Iterator[tuple[int, Any]], place: Position, rank: int, world_size: int
    ) -> Iterator[_Request]:
        """Yield this rank's share. An epoch's last update may be short, so epochs never mix."""
        calls, group = 0, list(islice(items, world_size))
        while group:
            calls += 1
            # Look ahead only where that decides whether this call ends its update.
            is_full = calls % self._accumulate == 0
            following = [] if is_full else list(islice(items, world_size))
            after = {**place, "draws": self._draws + 1, "batch": group[-1][0] + 1}
            number, item = group[rank] if rank < len(group) else (None, None)
            yield _Request(place["epoch"], number, item, None if following else after)
            self._draws += not following
            group = list(islice(items, world_size)) if is_full else following

    def _repeats_each_epoch(self, first: Batch, world_size: int) -> Repeats:
        per_update = min(self._length(), self._accumulate * world_size) * first.size
        return Repeats(self._length() * first.size, per_update, with_replacement=False)

    def _length(self) -> int:
        return len(cast(Sized, self._data))

    def _skip_to(self, epoch: int) -> None:
        if epoch:
            self._opened = None
            if getattr(self._data, "persistent_workers", False):
                warn(
                    "Persistent workers of an iterable data set carry their generators from pass "
                    "to pass, so this run may differ from one that never stopped."
                )

    def _items(self, epoch: int) -> Iterator[Any]:
        if type(self._data) in (list, tuple):  # These draw nothing, and swapping states takes time.
            yield from self._data
            return
        stream = Stream(derived(self._seed, epoch) if epoch else self._seed)
        with stream.drawing():
            items = iter(self._data)
        while True:
            with stream.drawing():
                item = next(items, _END)
            if item is _END:
                return
            yield item

    def _fingerprint(self, item: Any) -> str:
        length = len(self._data) if isinstance(self._data, list | tuple) else None
        return f"{derived(length, batch_fingerprint(self._read(item, ''))):x}"

    def _load(self, requests: Iterator[_Request]) -> Generator[MicroBatch, None, None]:
        for request in requests:
            batch = None if request.number is None else self._read(request.item, request.origin)
            yield MicroBatch(batch, request.after)


class DataLoaderBatches(IterableBatches):
    """Reads a `DataLoader` over an indexed data set.

    Indices are assigned before anything is loaded, so each rank loads only its share, and a resumed
    run loads nothing twice. Each batch is loaded with generators seeded by its place, so random
    augmentation does not depend on which rank or worker makes it.
    """

    def __init__(
        self,
        data: DataLoader[Any],
        epochs: int | None,
        accumulate: int,
        seed: int,
        read: _Read,
        world_size: int,
    ) -> None:
        super().__init__(data, epochs, accumulate, seed, read)
        self._given, self._stream, self._requests = data, Stream(seed), _RequestSampler()
        self._sampler = _index_sampler(data, world_size)
        self._generator = data.generator and data.generator.clone_state()
        if data.generator and data.generator is getattr(data.sampler, "generator", None):
            self._generator = getattr(self._sampler, "sampler", self._sampler).generator
        self._loader = DataLoader(
            _BatchDataset(data, seed),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_identity,
            worker_init_fn=partial(_start_worker, data.worker_init_fn),
            generator=torch.Generator(),
            num_workers=data.num_workers,
            pin_memory=data.pin_memory,
            timeout=data.timeout,
            multiprocessing_context=data.multiprocessing_context,
            prefetch_factor=data.prefetch_factor,
            persistent_workers=data.persistent_workers,
        )

    def repeats(self, first: Batch, world_size: int) -> Repeats | str:
        """Load the first batch with other seeds, in another loader, to see whether it changes."""
        if not isinstance(self._sampler, Sized):
            return super().repeats(first, world_size)
        again = DataLoaderBatches(self._given, 1, 1, self._seed + 1, self._read, world_size)
        both = first, again.load(self._first_item)
        before, now = (batch_fingerprint(batch._replace(targets=None)) for batch in both)
        if before != now:
            return "augmentation makes every input new"
        return self._repeats_each_epoch(first, world_size)

    def _length(self) -> int:
        return len(self._sampler)

    def _skip_to(self, epoch: int) -> None:
        """Go through the earlier epochs' indices, as a sampler may carry state between epochs."""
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

    def _fingerprint(self, item: Any) -> str:
        length = len(self._given.dataset) if isinstance(self._given.dataset, Sized) else None
        return f"{derived(length, item if ' at 0x' not in repr(item) else None):x}"

    def _load(self, requests: Iterator[_Request]) -> Generator[MicroBatch, None, None]:
        self._requests.pending = requests
        for request, item in self._loader:
            indices = request.item if isinstance(request.item, list | tuple) else [request.item]
            named = some(map(str, indices), _SAMPLES_NAMED)
            origin = f"samples {named} of the data set, {request.origin}"
            batch = None if request.number is None else self._read(item, origin)
            yield MicroBatch(batch, request.after)


class _RequestSampler:
    pending: Iterator[_Request]

    def __iter__(self) -> Iterator[_Request]:
        return self.pending


class _BatchDataset(Dataset[Any]):
    """Loads a whole batch for each request. In `get_worker_info()` it acts as the user's set."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        parts = loader.dataset, loader.collate_fn, loader.batch_sampler is None, seed
        super().__setattr__("_parts", parts)

    def __getitem__(self, request: Any) -> Any:
        dataset, collate, is_single, seed = self._parts
        if request.number is None:
            return request, None
        with seeded(derived(seed, request.epoch, request.number)):
            if is_single:
                return request, collate(dataset[request.item])
            if fetch := getattr(dataset, "__getitems__", None):
                return request, collate(fetch(request.item))
            return request, collate([dataset[index] for index in request.item])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_parts":
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)


def batch_fingerprint(batch: Batch) -> str:
    """Return a checksum of the batch's tensors, which tells it from other batches."""
    leaves = tree_leaves((batch.inputs.args, batch.inputs.kwargs, batch.targets))
    leaves = [leaf.whole() if isinstance(leaf, LazyBatch) else leaf for leaf in leaves]
    return f"{derived(*(checksum(leaf) for leaf in leaves if isinstance(leaf, Tensor))):x}"


def _from_pair(item: Any, origin: str) -> Batch:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise PlanError(
            f"fit: each item of data must be (inputs, targets), got a {type(item).__name__}. "
            "Put several inputs in a tuple or a dict, or leave out loss to use the model's own."
        )
    return _as_batch(Inputs.of(item[0]), item[1], origin)


def _from_mapping(item: Any, origin: str) -> Batch:
    """The whole mapping is the input, and also stands for the targets."""
    if not hasattr(item, "keys"):
        raise PlanError(
            "fit: without a loss, each batch must be a mapping of the model's arguments with the "
            f"labels among them, got a {type(item).__name__}. Give a list or a DataLoader of such "
            "batches or, for (inputs, targets), give a loss."
        )
    inputs = Inputs.of(item)
    return _as_batch(inputs, inputs.kwargs, origin)


def _as_batch(inputs: Inputs, targets: Any, origin: str) -> Batch:
    leaves = tree_leaves((inputs.args, inputs.kwargs))
    size = next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)
    return Batch(inputs, targets, size, origin)


def _no_batches(epoch: int, draws: int) -> PlanError:
    return PlanError(
        f"fit: data gave no batches in pass {epoch + 1}, after {draws} updates. "
        "Give a list or a DataLoader that is not empty."
    )


def _index_sampler(loader: DataLoader[Any], world_size: int) -> Any:
    """Return the loader's sampler, with a `DistributedSampler` made to cover the whole set. A
    sampler's generator is copied, so that other loaders that share it cannot change this one."""
    outer: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = getattr(outer, "sampler", outer)
    if isinstance(inner, DistributedSampler) and inner.num_replicas == world_size > 1:
        ours = copy.copy(inner)
        ours.num_replicas, ours.rank = 1, 0
        ours.num_samples = ours.total_size = len(cast(Sized, inner.dataset))
    elif isinstance(getattr(inner, "generator", None), torch.Generator):
        ours = copy.copy(inner)
        vars(ours)["generator"] = inner.generator.clone_state()
    else:
        return outer
    if outer is inner:
        return ours
    outer = copy.copy(outer)
    outer.sampler = ours
    return outer


def _identity(value: Any) -> Any:
    return value


def _start_worker(given: Callable[[int], None] | None, number: int) -> None:
    ignore_stop_signals()
    if given:
        given(number)
