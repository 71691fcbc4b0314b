"""Results go to standard output; warnings, errors and progress to standard error."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from frostline.errors import FrostlineError, FrostlineWarning, TrainingError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


@dataclass(frozen=True)
class Outcome:
    text: str
    data: Any
    ok: bool = True

    def show(self, as_json: bool) -> None:
        print(json.dumps(self.data, indent=1) if as_json else self.text, flush=True)
        if not self.ok:
            sys.exit(FAILED)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def reporting() -> Iterator[None]:
    """Our errors end in one message and an exit status, and each warning is shown once."""
    shown: set[str] = set()

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            say(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", FrostlineWarning)
        warnings.showwarning = show
        try:
            yield
        except FrostlineError as error:
            say(f"error: {error}")
            sys.exit(FAILED if isinstance(error, TrainingError) else BAD_INPUT)
