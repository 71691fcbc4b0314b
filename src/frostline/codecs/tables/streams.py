"""Read a table's text piece by piece, in whichever encoding it was saved, packed or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from frostline.codecs.file_type import reject_binary, reject_placeholder
from frostline.codecs.tables.table import MOST_ROW_BYTES, too_long
from frostline.errors import FormatError, warn

_MARKS = (
    *((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")),
    *((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]+")
_INVISIBLE = re.compile("[\0\x1a\u200b\ufeff]")


class TextStream:
    """Bytes that are not UTF-8 are read as Windows-1252, which is what Excel saves."""

    def __init__(self, path: Path, file: io.TextIOBase, warns: bool) -> None:
        self._path, self._file, self._warns = path, file, warns

    def read(self, count: int) -> str:
        return self._repaired(self._file.read(count), str(self._path))

    def lines(self) -> Iterator[str]:
        """Yield the lines without invisible characters, each with `\\n` at its end."""
        number, previous = 0, ""
        while line := self._file.readline(MOST_ROW_BYTES + 1):
            is_doubled, previous = line == "\r\n" and previous.endswith("\r"), line
            if is_doubled:  # Python's csv module writes \r\r\n on Windows.
                continue
            number += 1
            if len(line) > MOST_ROW_BYTES:
                raise too_long(f"{self._path}:{number}")
            if not line.isascii():
                line = self._repaired(line, f"{self._path}:{number}")
            yield _INVISIBLE.sub("", line).rstrip("\r\n") + "\n"

    def _repaired(self, text: str, place: str) -> str:
        if not (first := _NOT_UTF8.search(text)):
            return text
        text = _NOT_UTF8.sub(lambda run: _as_windows(run[0], place), text)
        if self._warns:
            self._warns, shown = False, text[max(0, first.start() - 15) : first.start() + 15]
            warn(
                f"{place}: is not UTF-8, so it is read as Windows-1252: {shown.strip()!r}. If that "
                "looks wrong, save the table as UTF-8."
            )
        return text


@contextmanager
def open_text(path: Path, warns: bool = True) -> Iterator[TextStream]:
    opener: Callable[..., io.BufferedReader] = gzip.open if path.suffix.lower() == ".gz" else open  # type: ignore[assignment]
    try:
        with opener(path, "rb") as file:
            start = file.read(4096)
            file.seek(0)
            reject_placeholder(path, start, "table")
            marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
            if not marked:
                reject_binary(path, start, "table")
            errors = "strict" if marked else "surrogateescape"
            with io.TextIOWrapper(file, marked or "utf-8-sig", errors, newline="") as text:
                yield TextStream(path, text, warns)
    except (OSError, EOFError, UnicodeError, zlib.error) as cause:
        raise FormatError(f"{path}: is damaged or cut short: {cause}. Save it again.") from cause


def _as_windows(run: str, place: str) -> str:
    try:
        return run.encode(errors="surrogateescape").decode("windows-1252")
    except UnicodeDecodeError as cause:
        raise FormatError(
            f"{place}: is neither UTF-8 nor Windows-1252. Save the table as UTF-8."
        ) from cause
