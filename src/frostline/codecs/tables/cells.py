"""Read a cell of text: the list that a program has written into it, or its whole characters."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")


def as_list(value: Any) -> list[Any] | None:
    """Return the list that the value is, or spells as JSON, Python or NumPy do, or else None.

    NumPy writes no commas, and Python's own parser would join its strings into one.
    """
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        return None
    with suppress(ValueError, RecursionError):
        return found if isinstance(found := json.loads(text), list) else None
    inner = text[1:-1].strip()
    if inner[:1] not in ("'", '"'):
        parts = inner.split("," if "," in inner else None)
        is_list = text[0] == "[" or not parts
        return [part.strip() for part in parts] if is_list and "[" not in inner else None
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return [ast.literal_eval(item) for item in _ITEM.findall(inner)]
    return None


def whole_characters(text: str) -> str:
    """JSON can hold half of a character, which tokenizers refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()
