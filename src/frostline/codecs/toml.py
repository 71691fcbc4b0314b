"""Parse TOML into plain data, with the line of every key, which `tomllib` does not give."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from frostline.errors import FormatError

KeyPath = tuple[str | int, ...]
"""A place is the keys and list positions that lead to a value."""

_MOST_DEPTH = 64
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5} | \'\'\'.*?'{3,5} | "(?:\\.|[^"\\])*+" | '[^']*+'
    | \#[^\n]*+ | [][{},=\n] | [^][{},=\n"'\#]++''',
    re.VERBOSE | re.DOTALL,
)
_WHERE = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_HINTS = {
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case",
    r"[\u2018\u2019\u201c\u201d]": 'Use straight quotes, as in "text"',
    r'"[^"]*\\': "In a path, write / for each backslash, or put it in 'single quotes'",
    r"=\s*[-+]?\d+,\d": "Write numbers with a decimal point, and without separators",
    r"=\s*[-+]?\.\d": "Write a 0 before the decimal point",
    r"\xa0": "Replace the no-break space with a plain one",
    r"^\s*(;|//)": "Start a comment with #",
    r"^\s*[\w.]+\s*:": "Write key = value",
    r"""=\s*[^\s"'\[{]""": 'Put text in quotes, as in key = "text"',
}


class Parsed(NamedTuple):
    data: dict[str, Any]
    lines: dict[KeyPath, int]


def parse(text: str, path: Path) -> Parsed:
    try:
        return Parsed(tomllib.loads(text), _lines(text, path))
    except RecursionError as cause:
        raise _too_deep(path, 1) from cause
    except ValueError as cause:
        rows, found = text.split("\n"), _WHERE.search(str(cause))
        number = int(found[1]) if found and found[1] else text.rstrip().count("\n") + 1
        problem, row = _WHERE.sub("", str(cause)), rows[number - 1]
        hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, row[:1000]))
        is_repeated = "overwrite" in problem or "twice" in problem
        remedy = "Give it only once" if is_repeated else next(hints, "Correct this line")
        raise FormatError(
            f"{path}:{number}: not valid TOML: {problem}, in: {row.strip()[:80]}. {remedy}."
        ) from cause


def parse_value(text: str) -> Any:
    """Parse the text as it would be read after `key =`. What is no TOML value is plain text."""
    try:
        (value,) = tomllib.loads(f"key = {text}").values()
    except (ValueError, RecursionError):
        if re.fullmatch(r"\.\d+", text):
            return float(text)
        return {"True": True, "False": False}.get(text, text)
    return value


def _tokens(text: str) -> Iterator[tuple[int, str]]:
    line = 1
    for token in (found[0] for found in _TOKEN.finditer(text)):
        if token == "\n" or (token.strip() and token[0] != "#"):
            yield line, token
        line += token.count("\n")


def _lines(text: str, path: Path) -> dict[KeyPath, int]:
    """Return the line of each key and list item. The text must be valid TOML."""
    lines: dict[KeyPath, int] = {}
    lengths: dict[KeyPath, int] = {}
    tokens = _tokens(text)

    def add_keys(base: KeyPath, words: str, line: int) -> KeyPath:
        if len(keys := _keys(words)) > _MOST_DEPTH:
            raise _too_deep(path, line)
        for key in keys:
            base = (*base, lengths[base] - 1, key) if base in lengths else (*base, key)
            lines.setdefault(base, line)
        return base

    def until(end: str, words: str = "") -> str:
        while (token := next(tokens)[1]) != end:
            words += token
        return words

    table: KeyPath = ()
    place: KeyPath | None = None  # This is the place of the value being read, if any.
    enclosing: list[tuple[KeyPath, int | None]] = []  # Of these, only lists have a position.
    for line, token in tokens:
        if token in ("\n", ",") and (token == "," or not enclosing):
            outer, position = enclosing[-1] if enclosing else (table, None)
            place = None if position is None else (*outer, position + 1)
            enclosing[-1:] = [(outer, position + 1)] if position is not None else enclosing[-1:]
        elif token in ("]", "}"):
            place = enclosing.pop()[0] if enclosing else None
        elif token == "\n":
            continue
        elif place is not None:
            lines.setdefault(place, line)
            if token in ("[", "{"):
                enclosing.append((place, 0 if token == "[" else None))
                place = (*place, 0) if token == "[" else None
                if len(enclosing) > _MOST_DEPTH:
                    raise _too_deep(path, line)
        elif token != "[":
            place = add_keys(enclosing[-1][0] if enclosing else table, until("=", token), line)
        elif (words := until("]")).startswith("["):
            lengths[table] = lengths.get(table := add_keys((), words[1:], line), 0) + 1
            lines[table := (*table, lengths[table] - 1)] = line
        else:
            lines[table := add_keys((), words, line)] = line
    return lines


def _keys(dotted: str) -> list[str]:
    if '"' not in dotted and "'" not in dotted:
        return [key.strip() for key in dotted.split(".")]
    keys, inner = [], tomllib.loads(f"{dotted} = 0")
    while inner:
        ((key, inner),) = inner.items()
        keys.append(key)
    return keys


def _too_deep(path: Path, line: int) -> FormatError:
    return FormatError(f"{path}:{line}: values nest more than {_MOST_DEPTH} deep. Flatten them.")


def dotted_items(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a document's values, as JSON would give them back, by the keys that `--set` takes."""
    is_tables = isinstance(value, list) and value and all(isinstance(v, dict) for v in value)
    if not (is_tables or isinstance(value, dict)):
        yield key, json.loads(json.dumps(value, default=str))
        return
    for name, part in enumerate(value) if is_tables else value.items():
        yield from dotted_items(part, f"{key}.{name}" if key else str(name))
