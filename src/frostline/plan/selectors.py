"""Selectors name parts of a model. One that matches nothing is a mistake, so it raises."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from typing import NamedTuple

from frostline.errors import PlanError, nearest, some
from frostline.plan.dataflow import feeders
from frostline.plan.inventory import Catalog, join, lineage, parent_of
from frostline.plan.roles import ROLES

_RANGE = re.compile(r"(?:(.+)\.)?(\d+)\.\.(\d+)")


class _Verdict(NamedTuple):
    """Names that are chosen, and names that are ruled out. Some are neither.

    A role says nothing about modules, and neither does its complement. So freezing
    `~role("bias")` leaves dropout on, while freezing `~select("head")` turns it off.
    """

    yes: frozenset[str]
    no: frozenset[str]


class Selector(ABC):
    """A choice of modules and tensors. Combine selectors with `|`, `&` and `~`."""

    def resolve(self, catalog: Catalog) -> frozenset[str]:
        """The names chosen, of modules and tensors alike."""
        if self not in catalog.resolved:
            catalog.resolved[self] = self._judge(catalog).yes
        if chosen := catalog.resolved[self]:
            return chosen
        raise PlanError(f"{self!r} matches nothing in this model. Correct it or remove it.")

    @abstractmethod
    def _judge(self, catalog: Catalog) -> _Verdict: ...

    def __or__(self, other: "Selector | str") -> "Selector":
        return _Either(self, as_selector(other))

    def __ror__(self, other: str) -> "Selector":
        return _Either(as_selector(other), self)

    def __and__(self, other: "Selector | str") -> "Selector":
        return _Both(self, as_selector(other))

    def __rand__(self, other: str) -> "Selector":
        return _Both(as_selector(other), self)

    def __invert__(self) -> "Selector":
        return _Not(self)


def select(glob: str) -> Selector:
    """Choose by dotted name: a glob, or a range of numbered layers such as `"0..22"`.

    A module's name takes everything under it, and `*` also matches dots.
    """
    if not isinstance(glob, str):
        raise PlanError(f"select() takes a name or glob as a string, not {glob!r}.")
    return _Glob(glob)


def role(name: str) -> Selector:
    """Choose tensors by what they are for: `weight`, `bias`, `norm_scale`, `norm_shift`,
    `embedding`, `statistic` or `other`."""
    if name not in ROLES:
        raise PlanError(f"There is no role {name!r}. The roles are {', '.join(ROLES)}.")
    return _Role(name)


def upto(name: str) -> Selector:
    """Choose a module and all that feeds it."""
    return _Upto(select(name))


def as_selector(value: Selector | str) -> Selector:
    if isinstance(value, Selector):
        return value
    if isinstance(value, str):
        return _Glob(value)
    raise PlanError(
        f'Expected a name such as "layer1" or a selector such as fl.role("bias"), got a '
        f"{type(value).__name__}. Give several selectors as separate arguments."
    )


def any_of(selectors: Iterable[Selector | str]) -> Selector:
    return reduce(operator.or_, map(as_selector, selectors))


def resolve_all(selectors: Iterable[Selector | str], catalog: Catalog) -> frozenset[str]:
    """Unlike with `any_of`, each must match something."""
    return frozenset().union(*(as_selector(part).resolve(catalog) for part in selectors))


def outermost(selector: Selector, catalog: Catalog) -> list[str]:
    """The selected modules that are not inside another selected one."""
    chosen = selector.resolve(catalog)
    if found := [n for n in catalog.modules if n in chosen and parent_of(n) not in chosen]:
        return found
    raise PlanError(f"{selector!r} selects only tensors, where modules are needed. Name a module.")


def _with_contents(roots: Collection[str], catalog: Catalog) -> _Verdict:
    names = catalog.names
    yes = frozenset(name for name in names if any(outer in roots for outer in lineage(name)))
    return _Verdict(yes, frozenset(names) - yes)


@dataclass(frozen=True, repr=False)
class _Glob(Selector):
    pattern: str

    def __repr__(self) -> str:
        return f'"{self.pattern}"'

    def _judge(self, catalog: Catalog) -> _Verdict:
        names = catalog.names
        if numbers := _RANGE.fullmatch(self.pattern):
            prefix, first, last = numbers[1] or "", int(numbers[2]), int(numbers[3])
            for end in (join(prefix, str(first)), join(prefix, str(last))):
                if end not in names:
                    raise PlanError(
                        f"{self!r} names layer {end}, which this model does not have. "
                        f"Nearest names: {nearest(end, catalog.modules)}."
                    )
            if first > last:
                raise PlanError(f"{self!r} runs backwards. Put the lower number first.")
            return _with_contents({join(prefix, str(n)) for n in range(first, last + 1)}, catalog)
        roots = {name for name in names if name == self.pattern or fnmatchcase(name, self.pattern)}
        if not roots:
            raise PlanError(
                f"{self!r} matches no module or tensor. "
                f"Nearest names: {nearest(self.pattern, names)}."
            )
        return _with_contents(roots, catalog)


@dataclass(frozen=True, repr=False)
class Named(Selector):
    """Tensors, or layers with their tensors, by their very names: these may look like globs."""

    names: tuple[str, ...]

    def __repr__(self) -> str:
        return some(f'"{name}"' for name in self.names)

    def _judge(self, catalog: Catalog) -> _Verdict:
        listed = set(self.names)
        yes = frozenset(n for n in catalog.names if n in listed or parent_of(n) in listed)
        return _Verdict(yes, frozenset(catalog.names) - yes)


@dataclass(frozen=True, repr=False)
class _Role(Selector):
    name: str

    def __repr__(self) -> str:
        return f'role("{self.name}")'

    def _judge(self, catalog: Catalog) -> _Verdict:
        yes = frozenset(name for name, found in catalog.roles.items() if found == self.name)
        return _Verdict(yes, frozenset(catalog.roles) - yes)


@dataclass(frozen=True, repr=False)
class _Upto(Selector):
    last: Selector

    def __repr__(self) -> str:
        return f"upto({self.last!r})"

    def _judge(self, catalog: Catalog) -> _Verdict:
        modules = self.last.resolve(catalog).intersection(catalog.modules)
        if not modules or catalog.model is None:
            raise PlanError(f"{self!r} needs the name of a module in a model, not of a tensor.")
        return _with_contents(modules | feeders(catalog.model, modules), catalog)


@dataclass(frozen=True, repr=False)
class _Either(Selector):
    left: Selector
    right: Selector

    def __repr__(self) -> str:
        return f"({self.left!r} | {self.right!r})"

    def _judge(self, catalog: Catalog) -> _Verdict:
        left, right = self.left._judge(catalog), self.right._judge(catalog)
        return _Verdict(left.yes | right.yes, left.no & right.no)


@dataclass(frozen=True, repr=False)
class _Both(Selector):
    left: Selector
    right: Selector

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"

    def _judge(self, catalog: Catalog) -> _Verdict:
        left, right = self.left._judge(catalog), self.right._judge(catalog)
        return _Verdict(left.yes & right.yes, left.no | right.no)


@dataclass(frozen=True, repr=False)
class _Not(Selector):
    inner: Selector

    def __repr__(self) -> str:
        return f"~{self.inner!r}"

    def _judge(self, catalog: Catalog) -> _Verdict:
        yes, no = self.inner._judge(catalog)
        return _Verdict(no, yes)
