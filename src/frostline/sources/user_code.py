"""Import the user's own code, named as `package.module:function` or `file.py:function`."""

import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from frostline.errors import FormatError, FrostlineError, nearest
from frostline.plan.rng import derived

REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)")


def import_object(reference: str, folder: Path) -> Any:
    """Return a function or class. Modules are also sought in `folder` and the working directory."""
    where, _, name = reference.rpartition(":")
    with user_errors(f"importing {where}", folder):
        module = _import(where, folder)
    try:
        found = reduce(getattr, name.split("."), module)
    except AttributeError:
        names = (name for name in dir(module) if not name.startswith("_"))
        raise FormatError(
            f"{where} has no {name}. Nearest names: {nearest(name, names)}."
        ) from None
    if not callable(found):
        raise FormatError(f"{reference} is not a function or a class. Name one that makes it.")
    return found


@contextmanager
def user_errors(doing: str, folder: Path) -> Iterator[None]:
    """Turn a failure in code that is not ours into one line, which says where it happened."""
    try:
        yield
    except FrostlineError:
        raise
    except Exception as cause:
        folders, ours = (str(folder), str(Path.cwd())), (str(Path(__file__).parents[1]), sys.prefix)
        frames = traceback.extract_tb(cause.__traceback__)
        own = [f for f in frames if f.filename.startswith(folders)]
        own = [f for f in own if not f.filename.startswith(ours)]
        at = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        words = " ".join(str(cause).split())[:400].rstrip(".")
        raise FormatError(f"{doing} failed{at}: {type(cause).__name__}: {words}.") from cause


def find_path(entry: str, folder: Path) -> Path:
    """Return what the entry names in `folder` or, if nothing is there, in the working directory."""
    starts = dict.fromkeys((folder, Path.cwd()))
    for start in starts:
        for spelling in (entry, entry.replace("\\", "/")):
            found = start / os.path.expanduser(spelling)  # noqa: PTH111
            if entry and os.path.exists(found):  # noqa: PTH110 - Path's raises on long names.
                return found
    sought = "" if Path(entry).is_absolute() else f" in {' or '.join(map(str, starts))}"
    raise FormatError(f'"{entry}" does not exist{sought}. Correct the path.')


def relocated(reference: str, folder: Path, move: Callable[[Path], str]) -> str:
    """Return the reference, with the path of a `file.py` in it replaced by `move(path)`."""
    where, _, name = reference.rpartition(":")
    return (
        f"{move(find_path(where, folder).resolve())}:{name}" if where.endswith(".py") else reference
    )


@cache
def keywords_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters that can be given by name."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # It is written in C.
        return {}
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def _import(name: str, folder: Path) -> ModuleType:
    path = find_path(name, folder).resolve() if name.endswith(".py") else None
    for place in (Path.cwd(), folder, *([path.parent] if path else [])):
        if str(place) not in sys.path:
            sys.path.insert(0, str(place))
    invalidate_caches()
    if path is None:
        return import_module(name)
    label = f"{path.stem}_{derived(str(path)):x}"  # Files of one name may be in several folders.
    if label not in sys.modules:
        spec = importlib.util.spec_from_file_location(label, path)
        assert spec and spec.loader
        sys.modules[label] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[label])
        except BaseException:
            del sys.modules[label]
            raise
    return sys.modules[label]
