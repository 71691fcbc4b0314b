"""Selectors name parts of a model. One that matches nothing is a mistake, so it raises."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from frostline.errors import PlanError, nearest, some
from frostline.plan.arguments import is_count
from frostline.plan.dataflow import UntracedError, ancestors, upstream_names
from frostline.plan.depths import depths
from frostline.plan.model_index import NameIndex, join, parent_of
from frostline.plan.roles import ROLES
from frostline.plan.uses import Uses, parts_by_name

_RANGE = re.compile(r"(?:(.+)\.)?(\d+)\.\.(\d+)")
_WRAPPER = "._checkpoint_wrapped_module"
_WILDCARD = re.compile(r"[*?[]")


class Match(NamedTuple):
    """Holds the names that a selector chooses and those that it excludes. Some are neither.

    A role says nothing about modules, and neither does its complement. So freezing `~role("bias")`
    leaves dropout on, while freezing `~select("head")` turns it off.
    """

    chosen: frozenset[str]
    excluded: Callable[[], frozenset[str]]
    """This is computed only on demand, since that takes a pass over all of the model's names."""


class Selector(ABC):
    """A choice of modules and tensors. Combine selectors with `|`, `&` and `~`."""

    def resolve(self, catalog: NameIndex) -> frozenset[str]:
        """Return the chosen names of modules and tensors. Raise if there are none."""
        if self not in catalog.resolved:
            catalog.resolved[self] = self.match(catalog).chosen
        if chosen := catalog.resolved[self]:
            return chosen
        raise PlanError(f"{self!r} matches nothing in this model. Correct it or remove it.")

    @abstractmethod
    def match(self, name_index: NameIndex) -> Match: ...

    def __or__(self, other: "Selector | str") -> "Selector":
        return any_of((self, other))

    def __ror__(self, other: str) -> "Selector":
        return any_of((other, self))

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
    """Choose the named module and all that feeds it, by the flow of data through `forward`."""
    return _Upto(select(name))


def last(n: int) -> Selector:
    """Choose the last `n` of the model's `blocks` and all that follows them. `last(0)` is the head.

    A weight that is tied to an earlier one, as a language model's output layer often is to its
    embedding, is not chosen.
    """
    if not is_count(n):
        raise PlanError(f"last() takes a count of blocks, as in last(2) or last(0); got {n!r}.")
    return _Last(int(n))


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
    first, *others = map(as_selector, selectors)
    parts = first.parts if isinstance(first, _Either) else (first,)
    return _Either((*parts, *others)) if others else first


def resolve_all(selectors: Iterable[Selector | str], name_index: NameIndex) -> frozenset[str]:
    """Return all that the selectors choose. Unlike with `any_of`, each must match something."""
    return frozenset().union(*(as_selector(part).resolve(name_index) for part in selectors))


def outermost(selector: Selector, name_index: NameIndex) -> list[str]:
    """Return the selected modules that are not inside another selected one."""
    chosen = selector.resolve(name_index)
    if found := [n for n in name_index.modules if n in chosen and parent_of(n) not in chosen]:
        return found
    raise PlanError(f"{selector!r} selects only tensors, where modules are needed. Name a module.")


def _with_contents(roots: Iterable[str], name_index: NameIndex) -> Match:
    known = (root for root in roots if root in name_index.names)
    found = ancestors(known, lambda name: name_index.children.get(name, ()))
    return _only(found, name_index.names)


def _only(names: Iterable[str], among: Iterable[str]) -> Match:
    chosen = frozenset(names)
    return Match(chosen, lambda: frozenset(among) - chosen)


@dataclass(frozen=True, repr=False)
class _Glob(Selector):
    pattern: str

    def __repr__(self) -> str:
        return f'"{self.pattern}"'

    def match(self, name_index: NameIndex) -> Match:
        names = name_index.names
        if numbers := _RANGE.fullmatch(self.pattern):
            prefix, first, last = numbers[1] or "", int(numbers[2]), int(numbers[3])
            for end in (join(prefix, str(first)), join(prefix, str(last))):
                if end not in names:
                    raise PlanError(
                        f"{self!r} names layer {end}, which this model does not have. "
                        f"Nearest names: {nearest(end, name_index.modules)}."
                    )
            if first > last:
                raise PlanError(f"{self!r} runs backwards. Put the lower number first.")
            return _with_contents(
                {join(prefix, str(n)) for n in range(first, last + 1)}, name_index
            )
        roots = {self.pattern} if self.pattern in names else set()
        if _WILDCARD.search(self.pattern):
            roots |= {name for name in names if fnmatchcase(name, self.pattern)}
        # A trainer may wrap each block for recomputing, after the rules have been written.
        roots = roots or {n for n in names if fnmatchcase(n.replace(_WRAPPER, ""), self.pattern)}
        if not roots:
            raise PlanError(
                f"{self!r} matches no module or tensor. "
                f"Nearest names: {nearest(self.pattern, names)}."
            )
        return _with_contents(roots, name_index)


@dataclass(frozen=True, repr=False)
class Named(Selector):
    """Chooses tensors, or layers with their tensors, by exact names, which may look like globs."""

    names: tuple[str, ...]

    def __repr__(self) -> str:
        return some(f'"{name}"' for name in self.names)

    def match(self, name_index: NameIndex) -> Match:
        inside = (child for name in self.names for child in name_index.children.get(name, ()))
        return _only((n for n in (*self.names, *inside) if n in name_index.names), name_index.names)


@dataclass(frozen=True, repr=False)
class _Role(Selector):
    name: str

    def __repr__(self) -> str:
        return f'role("{self.name}")'

    def match(self, name_index: NameIndex) -> Match:
        name_index.require_model(self)
        return _only(
            (n for n, found in name_index.roles.items() if found == self.name), name_index.roles
        )


@dataclass(frozen=True, repr=False)
class _Upto(Selector):
    last: Selector

    def __repr__(self) -> str:
        return f"upto({self.last!r})"

    def match(self, name_index: NameIndex) -> Match:
        model = name_index.require_model(self)
        modules = self.last.resolve(name_index).intersection(name_index.modules)
        if not modules:
            raise PlanError(f"{self!r} needs the name of a module in a model, not of a tensor.")
        try:
            named = upstream_names(model, modules)
        except UntracedError:
            uses = Uses(model, modules)
            if uses.unread or not (feeding := {uses.listed[n].part for n in uses.feeding()}):
                raise
            named = {name for name, part in parts_by_name(model).items() if part in feeding}
        chosen = _with_contents(modules | named, name_index).chosen
        ties = (tie for tie in name_index.ties if not chosen.isdisjoint(tie))
        return _only(chosen.union(*ties), name_index.names)


@dataclass(frozen=True, repr=False)
class _Last(Selector):
    count: int

    def __repr__(self) -> str:
        return f"last({self.count})"

    def match(self, name_index: NameIndex) -> Match:
        blocks, depth = depths(name_index, repr(self))
        if (first := len(blocks) - self.count) < 0:
            raise PlanError(
                f"{self!r} asks for more blocks than the {len(blocks)} that this model has "
                f"({some(blocks)}). Give a count from 0 to {len(blocks)}."
            )
        return _only((name for name in depth if depth[name] >= first), name_index.names)


@dataclass(frozen=True, repr=False)
class _Either(Selector):
    """A union. It is kept flat, so that thousands of names do not nest."""

    parts: tuple[Selector, ...]

    def __repr__(self) -> str:
        first, *others = self.parts
        return "(" * len(others) + repr(first) + "".join(f" | {part!r})" for part in others)

    def match(self, name_index: NameIndex) -> Match:
        matches = [part.match(name_index) for part in self.parts]
        chosen = frozenset().union(*(match.chosen for match in matches))
        if all(isinstance(part, _Glob) for part in self.parts):
            return _only(chosen, name_index.names)
        return Match(chosen, lambda: frozenset.intersection(*(m.excluded() for m in matches)))


@dataclass(frozen=True, repr=False)
class _Both(Selector):
    left: Selector
    right: Selector

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"

    def match(self, name_index: NameIndex) -> Match:
        left, right = self.left.match(name_index), self.right.match(name_index)
        return Match(left.chosen & right.chosen, lambda: left.excluded() | right.excluded())


@dataclass(frozen=True, repr=False)
class _Not(Selector):
    inner: Selector

    def __repr__(self) -> str:
        return f"~{self.inner!r}"

    def match(self, name_index: NameIndex) -> Match:
        chosen, excluded = self.inner.match(name_index)
        return Match(excluded(), lambda: chosen)
