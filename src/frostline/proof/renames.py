"""Pair the tensors that two state dicts hold under different names.

Libraries rename tensors as they load or wrap a model, and store a tied tensor only once. A pair is
made only on evidence: a known spelling, equal values, or a renaming that equal values have shown
for another layer. What stays unpaired is reported as not compared.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache

import torch
from torch import Tensor

from frostline.plan.model_index import lineage
from frostline.proof.names import REPLACED, pair_names, usual_spelling
from frostline.tensors.raw_bytes import checksum
from frostline.tensors.slices import slices

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Side:
    """Holds the names that are still to be paired. Equal tensors have an equal `content`."""

    def __init__(
        self,
        unpaired: Iterable[str],
        content: Callable[[str], Hashable],
        shape: Callable[[str], tuple[int, ...]] = lambda name: (),
    ) -> None:
        self.unpaired = dict.fromkeys(unpaired)
        self.content, self.shape = cache(content), cache(shape)


def _side(tensors: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Side:
    unpaired = (name for name in tensors if name not in other)
    return Side(unpaired, lambda n: _content(tensors[n]), lambda n: tuple(tensors[n].shape))


def find_renamed(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> dict[str, str]:
    """Return, for names that only `b` has, the name of the same tensor in `a`."""
    old, new, found = _side(a, b), _side(b, a), dict[str, str]()
    spelt = _unique_matches(old.unpaired, usual_spelling, new.unpaired, usual_spelling)
    _pair(spelt, old, new, found)
    if old.unpaired and new.unpaired:  # A prefix may hide behind other spellings.
        names = pair_names(a, (name for name in b if REPLACED not in name))
        _pair(_unique_matches(old.unpaired, str, names, names.get), old, new, found)
    return pair_by_values(old, new, found)


def pair_by_values(old: Side, new: Side, known: Mapping[str, str] = {}) -> dict[str, str]:
    """Add to the `known` pairs those that equal values show, and those that follow by analogy."""
    found = dict(known)
    if old.unpaired and new.unpaired:
        equal = _unique_matches(old.unpaired, old.content, new.unpaired, new.content)
        olds, news = ({match[side] for match in equal} for side in (0, 1))
        old_copies, new_copies = _with_copies(old, olds), _with_copies(new, news)
        sure = (m for m in equal if m[0] not in old_copies and m[1] not in new_copies)
        _pair(sure, old, new, found)
        for _ in ("a layer's tensors", "the same tensors in other layers"):
            _pair(_by_analogy(found, old, new), old, new, found)
    return found


def _pair(matches: Iterable[tuple[str, str]], old: Side, new: Side, found: dict[str, str]) -> None:
    for before, after in list(matches):
        if before in old.unpaired and after in new.unpaired:
            found[after] = before
            del old.unpaired[before], new.unpaired[after]


def find_tied(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> dict[str, str]:
    """Return, for matrices that only `a` names, a name that both have and `a` has them under."""
    side = _side(a, b)
    kept = {outer for name in b for outer in lineage(name)}
    sizes = Counter(outer for name in side.unpaired for outer in lineage(name))
    # A whole part that is missing, such as a teacher, was left out and not tied.
    left_out = {outer for outer, size in sizes.items() if size > 2 and outer not in kept}
    candidates = [
        n for n in side.unpaired if len(side.shape(n)) > 1 and left_out.isdisjoint(lineage(n))
    ]
    shapes = {side.shape(name) for name in candidates}
    shared = [n for n in a if n in b and side.shape(n) in shapes] if candidates else []
    return dict(_unique_matches(candidates, side.content, shared, side.content)) if shared else {}


def is_varied(tensor: Tensor) -> bool:
    """One value repeated is no evidence that two tensors are the same."""
    first = None
    for part in _values(tensor):
        first = part[:1] if first is None else first
        if (part != first).any():
            return True
    return False


def _values(tensor: Tensor) -> Iterator[Tensor]:
    return slices(tensor, torch.float32 if tensor.is_floating_point() else None)


def _content(tensor: Tensor) -> Hashable:
    """Return what equal tensors share, in any precision."""
    return (tensor.shape, *map(checksum, _values(tensor))) if is_varied(tensor) else object()


def _unique_matches(
    old: Iterable[str],
    old_key: Callable[[str], Hashable],
    new: Iterable[str],
    new_key: Callable[[str], Hashable],
) -> list[tuple[str, str]]:
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (names, key) in enumerate(((old, old_key), (new, new_key))):
        for name in names:
            groups[key(name)][side].append(name)
    return [(olds[0], news[0]) for olds, news in groups.values() if len(olds) == len(news) == 1]


def _with_copies(side: Side, matched: set[str]) -> set[str]:
    """Return the matched names that have a changed namesake under another prefix. Of a teacher and
    a student, the one that stayed the same must not speak for both."""

    def tail(name: str) -> Hashable:
        return name.partition(".")[2], side.shape(name)

    others = {tail(name) for name in side.unpaired if name not in matched and name.count(".") > 1}
    return {name for name in matched if tail(name) in others}


def _by_analogy(found: Mapping[str, str], old: Side, new: Side) -> Iterable[tuple[str, str]]:
    """Rename what is left as its layer, or the same tensor of another layer, was renamed."""
    patterns, layers = defaultdict(set), defaultdict(set)
    for after, before in found.items():
        layers[before.rpartition(".")[0]].add(after.rpartition(".")[0])
        if _NUMBER.findall(before) == _NUMBER.findall(after):
            patterns[_NUMBER.sub("#", before)].add(_NUMBER.sub("#", after))
    for name in old.unpaired:
        (layer, _, last), numbers = name.rpartition("."), _NUMBER.findall(name)
        guesses = {f"{renamed}.{last}" for renamed in layers[layer]}
        guesses |= {_numbered(p, numbers) for p in patterns[_NUMBER.sub("#", name)]}
        fitting = [g for g in guesses if g in new.unpaired and new.shape(g) == old.shape(name)]
        if len(fitting) == 1:
            yield name, fitting[0]


def _numbered(pattern: str, numbers: Iterable[str]) -> str:
    for number in numbers:
        pattern = pattern.replace("#", number, 1)
    return pattern
