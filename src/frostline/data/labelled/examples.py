"""A set of samples by position, whatever holds them, and seeded parts of it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frostline.errors import FormatError, nearest
from frostline.plan.seeding import derived

Numbers = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Examples:
    source: str
    read: Callable[[int], tuple[Any, Any]]
    """From a key: pixels, a text or a model's own input; and its target, unless `labels` has it."""
    name: Callable[[int], str]
    """From a key, for messages."""
    identity: Callable[[int], str] = str
    """From a key: what stays the same when the set is moved, or gets more samples."""
    keys: Numbers
    labels: Numbers | None = None
    """The class of each position. None if the targets are no classes."""
    classes: Sequence[str] | None = None
    """None if the classes have only numbers."""
    is_ours: bool = True
    """Whether `read` gives the same each time, in any thread."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def fingerprint(self) -> int:
        """Of which samples it has, and their classes."""
        labels = None if self.labels is None else self.labels.tolist()
        return derived([self.identity(key) for key in self.keys.tolist()], labels)

    def part(self, positions: Numbers) -> "Examples":
        labels = None if self.labels is None else self.labels[positions]
        return replace(self, keys=self.keys[positions], labels=labels)

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and this share of each class. A class with two samples gives one to each."""
        held = []
        for members in self._shuffled(seed):
            count = min(len(members) - 1, max(1, round(share * len(members))))
            held.append(members[:count])
        chosen = np.sort(np.concatenate(held))
        return self.part(np.setdiff1d(np.arange(len(self)), chosen)), self.part(chosen)

    def at_most(self, count: int | None, seed: int) -> "Examples":
        """With the classes in the same proportions."""
        if count is None or count >= len(self):
            return self
        groups = self._shuffled(seed)
        depth = np.concatenate([np.arange(len(members)) / len(members) for members in groups])
        return self.part(np.sort(np.concatenate(groups)[np.argsort(depth, kind="stable")[:count]]))

    def numbered_as(self, classes: Sequence[str]) -> "Examples":
        """Named classes are matched by name, so that a set which lacks one keeps the others'."""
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
        if _are_numbers(self.classes) and numbers.keys().isdisjoint(self.classes):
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

    def _shuffled(self, seed: int) -> list[Numbers]:
        """Each class, by a hash of its samples' identities. So a new one moves no other far."""
        order = np.argsort(
            [derived(seed, self.identity(key)) for key in self.keys.tolist()], kind="stable"
        )
        if self.labels is None:
            return [order]
        order = order[np.argsort(self.labels[order], kind="stable")]
        return np.split(order, np.flatnonzero(np.diff(self.labels[order])) + 1)


def by_names(
    source: str, read: Callable[[int], Any], name: Callable[[int], str], names: Sequence[str]
) -> Examples:
    """From each sample's class name. Classes go by name, or by number if all are numbers."""
    classes = sorted(set(names))
    if _are_numbers(classes):
        classes.sort(key=int)
    numbers = {one: number for number, one in enumerate(classes)}
    return replace(by_numbers(source, read, name, [numbers[n] for n in names]), classes=classes)


def by_numbers(
    source: str, read: Callable[[int], Any], name: Callable[[int], str], labels: Any
) -> Examples:
    if not len(labels):
        raise FormatError(f"{source}: holds no samples. Check the path.")
    keys, labels = np.arange(len(labels)), np.asarray(labels, np.int64)
    return Examples(
        source=source, read=lambda key: (read(key), None), name=name, keys=keys, labels=labels
    )


def _are_numbers(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names)
