"""The one place where bytes of a typed file become lines, whichever editor saved them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from frostline.codecs.files import require_file
from frostline.codecs.impostors import require_genuine
from frostline.errors import FormatError

MOST_BYTES = 16 * 2**20
"""For a network's text, and for other files that people type."""

MOST_LAYERS = 20_000
"""Of a network, in any format."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]+")
_REPLACED = {"\ufeff": "", "\u200b": "", "\x1a": "", "\r\r\n": "\n", "\r\n": "\n", "\r": "\n"}
_FILLED_LINE = re.compile(r"\S[^\n]*")


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    """With `\\n` at each line's end, and no byte-order mark."""
    size = require_file(path, what).stat().st_size
    with path.open("rb") as file:
        start = file.read(4096)
    require_genuine(path, start, what)
    if most_bytes is not None and size > most_bytes:
        raise FormatError(
            f"{path}: {size:,} bytes is more than a {what} may have ({most_bytes:,}). "
            "Check that this is the right file."
        )
    _decode(start, path, what)  # So that a large binary file is refused without reading it.
    text = _decode(path.read_bytes(), path, what)
    if not text.isascii():
        text = _NOT_UTF8.sub(_as_windows_1252, text)
    for old, new in _REPLACED.items():
        text = text.replace(old, new)
    return text


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Of each line that is not blank: its number, and its text without the blanks around it."""
    number, counted = 1, 0
    for line in _FILLED_LINE.finditer(text):
        number += text.count("\n", counted, line.start())
        counted = line.end()
        yield number, line[0].rstrip()


def _as_windows_1252(run: re.Match[str]) -> str:
    """Only the bytes that are not UTF-8: one file may have been edited on several systems."""
    return run[0].encode("utf-8", "surrogateescape").decode("cp1252", "replace")


def _decode(data: bytes, path: Path, what: str) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and len(data) >= 4:  # UTF-16 without a mark: every other byte is 0.
        zeros = tuple(byte == 0 for byte in data[:4])
        if zeros[:2] == zeros[2:] and zeros[0] != zeros[1]:
            encoding = "utf-16-be" if zeros[0] else "utf-16-le"
    text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")
    if "\0" in text:
        raise FormatError(
            f"{path}: this is not text, so not a {what}. Check the order of the files."
        )
    return text
