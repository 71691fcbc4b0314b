"""Gather what is wrong with many files, so that one error reports it all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from frostline.errors import FormatError

_MOST_SHOWN = 100


class _SeveralError(FormatError):
    each: tuple[str, ...] = ()


class Problems:
    def __init__(self, found: Iterable[str] = ()) -> None:
        self._found = dict.fromkeys(found)

    def add(self, problem: str) -> None:
        self._found[problem] = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A `FormatError` ends the block, and is kept for later."""
        try:
            yield
        except FormatError as error:
            each = error.each if isinstance(error, _SeveralError) else [str(error)]
            self._found.update(dict.fromkeys(each))

    def require_none(self, most: int | None = _MOST_SHOWN) -> None:
        each = tuple(self._found)
        if len(each) == 1:
            raise FormatError(each[0])
        if each:
            lines = [f"{len(each)} problems:", *each[:most]]
            if most and len(each) > most:
                lines.append(f"... and {len(each) - most} more, which `frostline check` lists.")
            error = _SeveralError("\n  ".join(lines))
            error.each = each
            raise error
