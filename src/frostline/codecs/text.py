"""Turn the bytes of a typed file into lines of text, whichever editor saved them."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from bs4.dammit import UnicodeDammit

from frostline.codecs.file_type import reject_binary, reject_placeholder
from frostline.codecs.files import require_file
from frostline.errors import FormatError

MOST_BYTES = 16 * 2**20  # This limits a network's text, and other files that people type.
MOST_LAYERS = 20_000

# The last two are byte-order marks as Windows-1252 reads them: all that an empty file may hold.
_INVISIBLE = dict.fromkeys(("\0", "\x1a", "\u200b", "\ufeff", "\xff\xfe", "\xfe\xff"), "")
_LINE_ENDS = dict.fromkeys(("\r\r\n", "\r\n", "\r"), "\n")
_FILLED_LINE = re.compile(r"\S[^\n]*")

# The library logs that characters were lost for every empty file, and empty label files are common.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def decode_text(data: bytes) -> str:
    """Return the text without invisible characters, and with `\\n` at the end of each line."""
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    for old, new in (_INVISIBLE | _LINE_ENDS).items():
        text = text.replace(old, new)
    return text


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    """Return a file's text. `what` names the kind of file in errors."""
    size = require_file(path, what).stat().st_size
    with path.open("rb") as file:
        start = file.read(4096)
    reject_placeholder(path, start, what)
    if most_bytes is not None and size > most_bytes:
        raise FormatError(
            f"{path}: {size:,} bytes is more than a {what} may have ({most_bytes:,}). "
            "Check that this is the right file."
        )
    reject_binary(path, start, what)
    return decode_text(path.read_bytes())


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that is not blank."""
    number, counted = 1, 0
    for line in _FILLED_LINE.finditer(text):
        number += text.count("\n", counted, line.start())
        counted = line.end()
        yield number, line[0].rstrip()
