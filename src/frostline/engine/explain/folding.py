"""Fold rows of `explain` that are alike into one, whose name lists them in braces.

A folded row has the sums of its members' sizes. Layers are folded together only if they have the
same state, rules, optimizers and decay.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any, TypeVar

Row = dict[str, Any]
T = TypeVar("T")

SIZES = ("parameters", "forward_flops", "backward_flops")
_NUMBERED = re.compile(r"(.*?)(?<![^./])(\d+|\{[\d,-]+\})(?![^./])(.*)")
_LISTED = re.compile(r'(?<![\w."])("?)\w+(?:\.\w+)+\1(?:, \1\w+(?:\.\w+)+\1)+')


def foldings(layers: list[Row]) -> Iterator[list[Row]]:
    """Yield ever shorter tables: with like blocks folded, then also like layers in a block, and
    last with one row for each state in a block. Yield none if no blocks are alike."""
    folded = layers
    for depth in reversed(range(_depth(layers))):
        folded = _fold_blocks(folded, depth)
    if len(folded) == len(layers):
        return
    yield folded
    yield _fold_siblings(folded)
    yield [
        _summed(rows, f"{_block_of(rows[0])}.*") if len(rows) > 1 else rows[0]
        for rows in _groups(folded, lambda row: (_block_of(row) or row["name"], _treatment(row)))
    ]


def fold_branches(branches: list[Row]) -> list[tuple[str, list[Row]]]:
    """Group the branches whose names differ only in a block's number, and name each group."""

    def key(branch: Row) -> Hashable:
        before, _, after = _around_number(branch["name"])
        return before, after, branch["per_sample"]

    named = []
    for group in _groups(branches, key):
        before, _, after = _around_number(group[0]["name"])
        numbers = _ranges([_around_number(branch["name"])[1] for branch in group])
        named.append((before + numbers + after, group))
    return named


def fold_lists(text: str) -> str:
    """Fold the lists of dotted names in a sentence or a rule."""

    def folded(found: re.Match[str]) -> str:
        quote, names = found[1], found[0].replace('"', "").split(", ")
        rows = [{"name": name} for name in names]
        for depth in reversed(range(1, _depth(rows))):
            groups = _groups(rows, partial(_apart_from, depth))
            rows = [{"name": _joint_name(group, depth)} for group in groups]
        return ", ".join(quote + row["name"] + quote for row in rows)

    return _LISTED.sub(folded, text)


def _fold_blocks(layers: list[Row], depth: int) -> list[Row]:
    """Fold the blocks that have their number at this depth of their names."""

    def start(row: Row) -> tuple[str, ...]:
        parts = _parts(row)
        return parts[: depth + 1] if len(parts) > depth and parts[depth].isdecimal() else parts

    def key(block: list[Row]) -> Hashable:
        inside = [_parts(row)[depth + 1 :] for row in block]
        if not any(inside) or not _parts(block[0])[depth].isdecimal():
            return id(block)
        nameless = (_renamed_rules(row, ".".join(start(row)), "") for row in block)
        facts = [(row["kind"], row["parameters"], _treatment(row)) for row in nameless]
        return start(block[0])[:-1], *inside, *facts

    folded = []
    for blocks in _groups([list(rows) for _, rows in groupby(layers, start)], key):
        for rows in zip(*blocks, strict=True):
            row = _joined(rows, depth)
            first, whole = (".".join(_parts(one)[: depth + 1]) for one in (rows[0], row))
            folded.append(_renamed_rules(row, first, whole))
    return folded


def _renamed_rules(row: Row, block: str, name: str) -> Row:
    """Rename the block in the rules that select it alone."""
    old, new = f'("{block}"', f'("{name}"'
    rules = [rule if f'{old}, "' in rule else rule.replace(old, new) for rule in row["rules"]]
    return row | {"rules": rules}


def _fold_siblings(layers: list[Row]) -> list[Row]:
    """Fold the layers of each block whose names differ in one part."""

    def key(depth: int, row: Row) -> Hashable:
        is_inside = (block := _block_of(row)) and depth > block.count(".")
        return (_apart_from(depth, row), row["kind"], _treatment(row)) if is_inside else id(row)

    for depth in reversed(range(_depth(layers))):
        layers = [_joined(rows, depth) for rows in _groups(layers, partial(key, depth))]
    return layers


def _apart_from(depth: int, row: Row) -> Hashable:
    """Return the rest of the name, if the part at this depth can join others in a list."""
    parts = _parts(row)
    if depth >= len(parts) or "{" in parts[depth]:
        return id(row)
    return parts[:depth], parts[depth + 1 :]


def _joint_name(rows: Sequence[Row], depth: int) -> str:
    parts = list(_parts(rows[0]))
    if len(rows) > 1:
        words = [_parts(row)[depth] for row in rows]
        parts[depth] = _ranges(words) if all(map(str.isdecimal, words)) else _alternatives(words)
    return ".".join(parts)


def _joined(rows: Sequence[Row], depth: int) -> Row:
    return _summed(rows, _joint_name(rows, depth)) if len(rows) > 1 else rows[0]


def _summed(rows: Sequence[Row], name: str) -> Row:
    kinds = {row["kind"] for row in rows}
    return rows[0] | {
        "name": name,
        "kind": kinds.pop() if len(kinds) == 1 else "(several)",
        "rates": list(dict.fromkeys(rate for row in rows for rate in row["rates"])),
        **{size: sum(row[size] or 0 for row in rows) for size in SIZES},
        "is_folded": True,
    }


def _ranges(numbers: list[str]) -> str:
    """Return numbers in a form such as "{0-9,12}"."""
    if len(numbers) == 1:
        return numbers[0]
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), _offset))
    return "{" + ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else r[0] for r in runs) + "}"


def _offset(numbered: tuple[int, str]) -> int:
    place, number = numbered
    return int(number or 0) - place


def _alternatives(words: list[str]) -> str:
    """Return words in a form such as "{q,k,v}_proj"."""
    pieces = [word.split("_") for word in words]
    spare = min(map(len, pieces)) - 1
    start = min(spare, _shared(pieces))
    end = min(spare - start, _shared([own[::-1] for own in pieces]))
    differing = ",".join("_".join(own[start : len(own) - end]) for own in pieces)
    return "_".join([*pieces[0][:start], f"{{{differing}}}", *pieces[0][len(pieces[0]) - end :]])


def _shared(lists: list[list[str]]) -> int:
    """Return the number of items that all the lists start with."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _around_number(name: str) -> tuple[str, str, str]:
    """Split a name at its first part that is a number, or a list of numbers."""
    found = _NUMBERED.fullmatch(name)
    return (found[1], found[2], found[3]) if found else (name, "", "")


def _block_of(row: Row) -> str:
    before, number, _ = _around_number(row["name"])
    return number and before + number


def _treatment(row: Row) -> Hashable:
    return row["state"], tuple(row["rules"]), tuple(row["optimizers"]), row["decay"]


def _parts(row: Row) -> tuple[str, ...]:
    return tuple(row["name"].split("."))


def _depth(layers: list[Row]) -> int:
    return max((len(_parts(row)) for row in layers), default=0)


def _groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the items with the same key together, in the order of each group's first."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())
