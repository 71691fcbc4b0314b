"""Address samples by position, whatever holds them, and take seeded parts of them."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frostline.data.datasets.columns import Columns
from frostline.errors import FormatError, nearest
from frostline.plan.rng import derived

Numbers = NDArray[np.int64]
LABEL_SETS, WORDS = "label sets", "words"
"""Data sets of these kinds have a list of classes for each sample."""


class ClassLists(NamedTuple):
    """Holds each sample's labels, or the tags of its words."""

    items: "IndexedDataset"
    """This has all the lists, one after another."""
    bounds: Numbers
    """Each key's list starts at its entry here, and ends at the next."""

    def of(self, key: int) -> list[int]:
        assert self.items.labels is not None
        return list(self.items.labels[self.bounds[key] : self.bounds[key + 1]].tolist())


@dataclass(frozen=True, kw_only=True)
class IndexedDataset:
    """Each position has a key, which stays the same in every subset. Functions take keys."""

    source: str
    read: Callable[[int], tuple[Any, Any]]
    """This returns pixels, a text or a model's own input, and the target unless `labels` has it."""
    name: Callable[[int], str]
    """This names a sample in messages."""
    identity: Callable[[int], str] = str
    """This returns what stays the same when the set is moved, or gets more samples."""
    group: Callable[[int], str] | None = None
    """Samples with the same group, such as answers to one prompt, stay on one side of a split."""
    keys: Numbers
    labels: Numbers | None = None
    """This has the class of each position, and is None if the targets are not classes."""
    classes: Sequence[str] | None = None
    """This is None if the classes have only numbers."""
    values: NDArray[np.float32] | None = None
    """This has the number, or the row of numbers, that is each key's target in a table."""
    lists: ClassLists | None = None
    kind: str | None = None
    """This says what a table's rows were read as, if not as classes or numbers."""
    columns: Columns | None = None
    """These were read, if the samples are a table's rows."""
    split_column: str | None = None
    """This column of a table chose the rows."""
    is_deterministic: bool = True
    """If so, `read` returns the same each time, in any thread."""
    is_checked: bool = False
    """If so, the samples are in no files of their own, which would have to be tried."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def fingerprint(self) -> int:
        """A hash that changes when the samples or their targets do. It equals `derived` of the two
        lists, which might not fit in memory."""
        plain = self.labels if self.values is None else self.values[self.keys]
        targets = None if plain is None else plain.tolist()
        if self.lists:
            targets = [self.lists.of(key) for key in self.keys]
        digest = hashlib.blake2b(b"([", digest_size=7)
        for place, key in enumerate(map(int, self.keys)):
            digest.update(f"{', ' * bool(place)}{self.identity(key)!r}".encode())
        digest.update(f"], {targets!r})".encode())
        return int.from_bytes(digest.digest())

    def target(self, key: int) -> Any:
        """Return a target that a table gives, other than a class, without reading the sample."""
        if self.lists and self.kind == LABEL_SETS:
            multi_hot = np.zeros(len(self.classes or ()), np.float32)
            multi_hot[self.lists.of(key)] = 1
            return multi_hot
        if self.values is None:
            return self.lists and self.lists.of(key)
        return self.values[key].copy() if self.values.ndim > 1 else float(self.values[key])

    def with_lists(self, lists: ClassLists) -> "IndexedDataset":
        found = replace(self, lists=lists, classes=lists.items.classes)
        return replace(found, read=lambda key: (self.read(key)[0], found.target(key)))

    def subset(self, positions: Numbers) -> "IndexedDataset":
        labels = None if self.labels is None else self.labels[positions]
        return replace(self, keys=self.keys[positions], labels=labels)

    def split(self, share: float, seed: int) -> tuple["IndexedDataset", "IndexedDataset"]:
        """Return the rest, and this share of each class. A class of two gives one to each."""
        held = []
        for members in self._shuffled(seed):
            count = min(len(members) - 1, max(1, round(share * len(members))))
            held.append(members[:count])
        if self.group:
            held = self._whole_groups(len(held[0]), seed) or held
        chosen = np.sort(np.concatenate(held))
        return self.subset(np.delete(np.arange(len(self)), chosen)), self.subset(chosen)

    def at_most(self, count: int | None, seed: int) -> "IndexedDataset":
        """Return a subset that has the classes in the same proportions."""
        if count is None or count >= len(self):
            return self
        groups = self._shuffled(seed)
        depth = np.concatenate([np.arange(len(members)) / len(members) for members in groups])
        return self.subset(
            np.sort(np.concatenate(groups)[np.argsort(depth, kind="stable")[:count]])
        )

    def numbered_as(self, classes: Sequence[str]) -> "IndexedDataset":
        """Number the classes as in this list. Named ones are matched by name, so that a set which
        lacks a class keeps the numbers of the others."""
        if self.lists:
            return self.with_lists(self.lists._replace(items=self.lists.items.numbered_as(classes)))
        if self.labels is None:
            return self
        if self.classes is None:
            if len(wrong := np.flatnonzero((self.labels < 0) | (self.labels >= len(classes)))):
                raise FormatError(
                    f"{self.name(int(self.keys[wrong[0]]))}: has class {self.labels[wrong[0]]}, "
                    f"but the classes run from 0 to {len(classes) - 1}. Correct it, or name more."
                )
            return replace(self, classes=classes)
        numbers = {name: number for number, name in enumerate(classes)}
        if self.has_only_numbers_for(classes):
            labels = np.array([int(name) for name in self.classes])[self.labels]
            return replace(self, labels=labels, classes=None).numbered_as(classes)
        for name in (self.classes[label] for label in np.unique(self.labels)):
            if name not in numbers:
                raise FormatError(
                    f'{self.source}: has the class "{name}", which the model does not. Nearest: '
                    f"{nearest(name, classes)}. Rename it, or remove it."
                )
        new = np.array([numbers.get(name, -1) for name in self.classes])
        return replace(self, labels=new[self.labels], classes=classes)

    def has_only_numbers_for(self, classes: Sequence[str]) -> bool:
        """Return whether its classes can only be matched with these by their positions."""
        own = self.classes
        return own is not None and _are_numbers(own) and set(classes).isdisjoint(own)

    def _whole_groups(self, count: int, seed: int) -> list[Numbers]:
        """Return about this many positions, or none if the groups are too large for that."""
        assert self.group
        hashes = (derived(seed, self.group(key)) for key in map(int, self.keys))
        groups = np.fromiter(hashes, np.int64, len(self))
        held = np.flatnonzero(groups <= np.sort(groups)[count - 1])
        return [held] if count and len(held) <= (count + len(self)) / 2 else []

    def _shuffled(self, seed: int) -> list[Numbers]:
        """Return each class's positions, sorted by a hash, so that a new sample moves none far."""
        hashes = (derived(seed, self.identity(key)) for key in map(int, self.keys))
        order = np.argsort(np.fromiter(hashes, np.int64, len(self)), kind="stable")
        if self.labels is None:
            return [order]
        order = order[np.argsort(self.labels[order], kind="stable")]
        return np.split(order, np.flatnonzero(np.diff(self.labels[order])) + 1)


def by_names(
    source: str, read: Callable[[int], Any], name: Callable[[int], str], names: Sequence[str]
) -> IndexedDataset:
    """Make a data set from each sample's class name. Classes that are numbers sort as such."""
    classes = sorted(set(names))
    if _are_numbers(classes):
        classes.sort(key=int)
    numbers = {one: number for number, one in enumerate(classes)}
    return replace(by_numbers(source, read, name, [numbers[n] for n in names]), classes=classes)


def by_numbers(
    source: str, read: Callable[[int], Any], name: Callable[[int], str], labels: Any
) -> IndexedDataset:
    if not len(labels):
        raise FormatError(f"{source}: holds no samples. Check the path.")
    keys, labels = np.arange(len(labels)), np.asarray(labels, np.int64)
    return IndexedDataset(
        source=source, read=lambda key: (read(key), None), name=name, keys=keys, labels=labels
    )


def _are_numbers(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names)
