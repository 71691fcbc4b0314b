"""Match the names of two state dicts, where a wrapper has put a prefix before one side's.

A prefix is dropped only if that gives more names in common, and never so that two tensors of one
side get the same name. Where two prefixes fit equally, as a teacher's and a student's do, neither
is chosen.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

# Compiling and sharding wrap inner modules too.
_WRAPPERS = re.compile(
    r"^(?:(?:module|model|_orig_mod|_forward_module)\.)+"
    r"|(?<=\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


class Naming(NamedTuple):
    names: dict[str, str]
    """This maps a side's own names to those that it is compared under."""
    dropped: list[str]

    def shared_with(self, other: "Naming") -> int:
        return len(set(self.names.values()).intersection(other.names.values()))

    @property
    def is_distinct(self) -> bool:
        return len(set(self.names.values())) == len(self.names)


def align(a: Sequence[str], b: Sequence[str]) -> tuple[Naming, Naming]:
    """Return the namings that share the most names. Among equals, the one that drops least wins."""
    candidates = []
    for first, second in product(_spellings(a), _spellings(b)):
        candidates.append((first, second))
        candidates += [(shorter, second) for shorter in _without_prefix(first, second)]
        candidates += [(first, shorter) for shorter in _without_prefix(second, first)]
    valid = (pair for pair in candidates if pair[0].is_distinct and pair[1].is_distinct)
    return max(valid, key=lambda pair: pair[0].shared_with(pair[1]))


def _spellings(names: Sequence[str]) -> Iterator[Naming]:
    yield Naming({name: name for name in names}, [])
    if dropped := dict.fromkeys(part for name in names for part in _WRAPPERS.findall(name)):
        yield Naming({name: _WRAPPERS.sub("", name) for name in names}, list(dropped))


def _without_prefix(own: Naming, other: Naming) -> Iterator[Naming]:
    """Yield the naming without the prefix that hides most of the other side's unmatched names."""
    names = set(own.names.values())
    wanted = set(other.names.values()) - names
    ends = ((name, dot.end()) for name in names for dot in re.finditer(r"\.", name))
    votes = Counter(name[:end] for name, end in ends if name[end:] in wanted).most_common(2)
    if not votes or (len(votes) == 2 and votes[0][1] == votes[1][1]):
        return
    prefix, count = votes[0]
    if 2 * count >= min(len(wanted), sum(name.startswith(prefix) for name in names)):
        shorter = {key: name.removeprefix(prefix) for key, name in own.names.items()}
        yield Naming(shorter, [*own.dropped, prefix])
