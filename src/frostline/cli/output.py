"""Results go to standard output; warnings, errors and progress to standard error."""

import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from frostline.errors import FrostlineError, FrostlineWarning, TrainingError, is_out_of_memory

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_SECONDS_FOR_RANK_0 = 5  # It usually has the same error, and its exit ends the ranks beside it.
_OUT_OF_MEMORY = (
    "Out of memory. Use a smaller batch and accumulate more of them (train.batch and "
    "train.accumulate in a recipe, subdivisions in a .cfg), or freeze more layers. A run keeps its "
    "checkpoints, and goes on from the last with --resume."
)


@dataclass(frozen=True)
class Output:
    text: str
    data: Any
    ok: bool = True

    def show(self, as_json: bool) -> None:
        if not _rank():
            print(self._as_json() if as_json else self.text, flush=True)
        if not self.ok:
            sys.exit(FAILED)

    def _as_json(self) -> str:
        """A user's task may give its scores as tensors or as NumPy's numbers."""
        return json.dumps(self.data, indent=1, default=lambda value: value.tolist())


def note(text: str) -> None:
    if not _rank():
        print(text, file=sys.stderr, flush=True)


def _rank() -> int:
    return int(os.environ.get("RANK", 0)) if "MASTER_ADDR" in os.environ else 0


@contextmanager
def reporting() -> Iterator[None]:
    """Turn frostline's errors into one message and an exit status, and show each warning once."""
    shown: set[str] = set()

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", FrostlineWarning)
        warnings.showwarning = show
        try:
            yield
        except FrostlineError as error:
            if _rank() != 0 and os.environ.get("GROUP_RANK") == "0":
                time.sleep(_SECONDS_FOR_RANK_0)
            print(f"error: {error}", file=sys.stderr, flush=True)
            sys.exit(FAILED if isinstance(error, TrainingError) else BAD_INPUT)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            said = "".join(str(error).splitlines()[:1]) or type(error).__name__
            print(f"error: {_OUT_OF_MEMORY} ({said})", file=sys.stderr, flush=True)
            sys.exit(FAILED)
