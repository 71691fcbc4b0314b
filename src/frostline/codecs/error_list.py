"""Gather what is wrong with many files, so that one error reports it all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from frostline.errors import FormatError

_MOST_SHOWN = 100


class _CombinedError(FormatError):
    messages: tuple[str, ...] = ()


class ErrorList:
    def __init__(self, found: Iterable[str] = ()) -> None:
        self._messages = dict.fromkeys(found)

    def add(self, problem: str) -> None:
        self._messages[problem] = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Catch a `FormatError` from the block, and keep it for `require_none`."""
        try:
            yield
        except FormatError as error:
            messages = error.messages if isinstance(error, _CombinedError) else [str(error)]
            self._messages.update(dict.fromkeys(messages))

    def require_none(self, most: int | None = _MOST_SHOWN) -> None:
        messages = tuple(self._messages)
        if len(messages) == 1:
            raise FormatError(messages[0])
        if messages:
            lines = [f"{len(messages)} problems:", *messages[:most]]
            if most and len(messages) > most:
                lines.append(f"... and {len(messages) - most} more, which `frostline check` lists.")
            error = _CombinedError("\n  ".join(lines))
            error.messages = messages
            raise error
