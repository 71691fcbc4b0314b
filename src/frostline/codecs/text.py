"""The one place where bytes of a typed file become lines, whichever editor saved them."""

import codecs
import re
from pathlib import Path

from frostline.codecs.files import require_file
from frostline.errors import FormatError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


def read_lines(path: Path, what: str, most_bytes: int | None = None) -> list[tuple[int, str]]:
    """Each line's number and its text, without the blanks around it."""
    size = require_file(path, what).stat().st_size
    if most_bytes is not None and size > most_bytes:
        raise FormatError(
            f"{path}: {size:,} bytes is more than a {what} may have ({most_bytes:,}). "
            "Check that this is the right file."
        )
    text = _decode(path.read_bytes())
    if "\0" in text:
        raise FormatError(
            f"{path}: this is not text, so not a {what}. Check the order of the files."
        )
    lines = re.split(r"\r*\n|\r", text.translate(_INVISIBLE))
    return [(number, line.strip()) for number, line in enumerate(lines, 1)]


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and len(data) >= 4:  # UTF-16 without a mark: every other byte is 0.
        zeros = tuple(byte == 0 for byte in data[:4])
        if zeros[:2] == zeros[2:] and zeros[0] != zeros[1]:
            encoding = "utf-16-be" if zeros[0] else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
