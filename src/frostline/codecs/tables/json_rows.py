"""Read JSON Lines, a JSON list of objects, or one JSON object that holds a table."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from frostline.codecs.memory import memory_limit
from frostline.codecs.tables.streams import TextStream, open_text
from frostline.codecs.tables.table import MOST_ROW_BYTES, Row, RowStore, too_long
from frostline.errors import FormatError, some

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_CHAT = re.compile(
    r'\[ *\{ *("content" *: *"([^"\\]|\\.)*+" *, *)?"(role|from)" *: *"(system|user|human)"',
    re.IGNORECASE,
)
"""A list that starts so is one chat, and not the table's rows."""
_CHARACTERS_AT_ONCE, _LOOKAHEAD = 2**20, 2**14
_GROWTH = 16  # JSON takes up to this many times its size once it is parsed.
_DECODER = json.JSONDecoder(strict=False)


def read_json(path: Path, store: RowStore) -> None:
    """Add the file's rows. The columns are all the keys that any row has."""
    is_lines = ".json" not in map(str.lower, path.suffixes)
    with open_text(path) as text:
        values = _values(
            path, text, MOST_ROW_BYTES if is_lines else memory_limit() / _GROWTH, is_lines
        )
        head = list(islice(values, 2))
        is_whole = len(head) == 1 and not is_lines and not head[0][2]
        found: Iterator[tuple[int, Any]]
        if is_whole and (inner := _inner_rows(path, head[0][1])) is not None:
            prefix, found = f"{path}, row ", enumerate(inner, 1)
        else:
            prefix, found = f"{path}:", ((line, value) for line, value, _ in chain(head, values))
        store.add(prefix, _rows(prefix, found, store.columns))


def _rows(
    prefix: str, values: Iterator[tuple[int, Any]], columns: list[str]
) -> Iterator[tuple[int, Row]]:
    """Yield the objects as rows, and add their new keys to `columns`."""
    known = set(columns)
    for line, value in values:
        if isinstance(value, str) and known <= {"1"}:  # A list of texts has one column.
            value = {"1": value}
        if isinstance(value, list) and _CHAT.match(json.dumps(value[:1])):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise FormatError(
                f"{prefix}{line}: {json.dumps(value)[:40]} is no JSON object. Write each row with "
                'the names of its columns: {"text": "...", "label": "..."}.'
            )
        if not known.issuperset(value):
            columns += [key for key in value if key not in known]
            known.update(value)
            if len(columns) > 20_000:
                raise FormatError(
                    f"{prefix}{line}: the rows have too many keys. Use the same ones."
                )
        yield line, [*map(value.get, columns)]


def _values(
    path: Path, text: TextStream, most: float, is_lines: bool
) -> Iterator[tuple[int, Any, bool]]:
    """Yield each value's line, the value, and whether it is in a list. The first may have `most`
    characters, since it may be the whole table."""
    buffer, at, line, is_listed, has_ended = "", 0, 1, False, False
    while True:
        start = _BETWEEN_ROWS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if len(buffer) - at < _LOOKAHEAD and not has_ended:  # A chat's start must be seen whole.
            more = text.read(_CHARACTERS_AT_ONCE)
            buffer, at, has_ended = buffer[at:] + more, 0, not more
            continue
        is_chat = is_lines and _CHAT.match(buffer, at)
        if buffer[at : at + 1] == "[]"[is_listed] and not is_chat:
            is_listed, at, most = not is_listed, at + 1, MOST_ROW_BYTES
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except json.JSONDecodeError as cause:
            if has_ended and at == len(buffer):
                break
            # Only a string, or a token at the very end, can be completed by what follows.
            is_cut = "Unterminated" in cause.msg or cause.pos > len(buffer) - 16
            if has_ended or not is_cut:
                found = line + buffer.count("\n", at, cause.pos)
                raise FormatError(
                    f"{path}:{line}: what starts here is not valid JSON: "
                    f"{cause.msg.removesuffix(' at').lower()} at line {found}. Correct it; names "
                    "and texts take double quotes."
                ) from cause
            if len(buffer) - at > most:
                raise too_long(f"{path}:{line}") from cause
            more = text.read(max(_CHARACTERS_AT_ONCE, len(buffer) - at))
            buffer, at, has_ended = buffer[at:] + more, 0, not more
        except (RecursionError, ValueError) as cause:
            raise _too_deep(path, line) from cause
        else:
            if end - at > 128 and _is_too_deep(value):
                raise _too_deep(path, line)
            yield line, value, is_listed
            line, at, most = line + buffer.count("\n", at, end), end, MOST_ROW_BYTES
    if is_listed:
        raise FormatError(
            f"{path}:{line}: the list never closes, so the file is cut short. Save it again."
        )


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(65):
        inner = chain.from_iterable(one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [one for one in inner if isinstance(one, dict | list)]):
            return False
    return True


def _too_deep(path: Path, line: int) -> FormatError:
    return FormatError(
        f"{path}:{line}: is nested over 64 deep, or has an endless number. Correct it."
    )


def _inner_rows(path: Path, whole: Any) -> list[Any] | None:
    """Return the rows of an object that wraps a list of them, or holds columns as pandas writes
    them. Return None if it is one row."""
    if not isinstance(whole, dict) or not whole:
        return None
    names, data, parts = whole.get("columns"), whole.get("data"), list(whole.values())
    if (
        isinstance(names, list)
        and isinstance(data, list)
        and all(isinstance(r, list) for r in data)
    ):
        return [dict(zip(map(str, names), row, strict=False)) for row in data]
    lists = [k for k, v in whole.items() if v and isinstance(v, list) and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise FormatError(
            f"{path}: holds several tables: {some(lists)}. Save each as a file of its own, and "
            "name them with --data and --valid."
        )
    if lists:
        return whole[lists[0]]
    if all(isinstance(one, list) and len(one) == len(parts[0]) for one in parts):
        return [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
    if not all(isinstance(one, dict) for one in parts):
        return None
    if all(map(str.isdecimal, whole)) or (
        len(parts) > len(parts[0]) and not all(map(str.isdecimal, parts[0]))
    ):
        return parts  # Each row is under its index.
    return [{name: cells.get(index) for name, cells in whole.items()} for index in parts[0]]
