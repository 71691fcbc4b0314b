"""Define the errors and the warning that frostline raises on purpose, and help to word them."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class FrostlineError(Exception):
    """The user can put this right. The message gives the cause and the remedy."""


class FormatError(FrostlineError, ValueError):
    """A file is missing, damaged, or says something that cannot be done."""


class PlanError(FrostlineError, ValueError):
    """Rules, selectors or arguments do not fit the model or each other."""


class GraphError(FrostlineError, ValueError):
    """A graph is wired wrongly, or one of its nodes cannot take its inputs."""


class TrainingError(FrostlineError, RuntimeError):
    """Training cannot go on."""


class FrozenChangedError(TrainingError):
    """A frozen tensor, or the function of a frozen module, is not what it was."""


class FrostlineWarning(UserWarning):
    """The input has a definite meaning, though probably not the intended one."""


def warn(message: str) -> None:
    warnings.warn(message, FrostlineWarning, stacklevel=3)


def is_out_of_memory(error: Exception) -> bool:
    """Only some of PyTorch's devices raise an `OutOfMemoryError`. The others say it in words."""
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or any(w in str(error) for w in ("out of memory", "can't allocate memory"))


def nearest(word: str, known: Iterable[str]) -> str:
    """Return the known names that are most like `word`, joined for a message."""
    return ", ".join(get_close_matches(word, list(known), n=3, cutoff=0)) or "none"


def some(names: Iterable[str], most: int = 5) -> str:
    """Join the names for a message, and only count those after the first `most`."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def extra(module: str, name: str, purpose: str) -> Any:
    """Import a module that comes with the extra `name`, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as cause:
        raise FrostlineError(
            f"{purpose} needs {cause.name}, which is not installed. Install frostline again, "
            f'adding the extra {name}. In a clone, that is: pip install ".[{name}]"'
        ) from cause
