"""The user's own code, named as `package.module:function` or `file.py:function`."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from frostline.errors import FrostlineError, nearest
from frostline.formats.naming import REFERENCE
from frostline.formats.recipes.document import Table
from frostline.plan.seeding import derived


def find(table: Table, key: str, text: str | None = None) -> Any:
    """Modules are also sought beside the recipe, and in the working directory."""
    text = table.get(key, str) if text is None else text
    if not (parts := REFERENCE.fullmatch(text)):
        raise table.error(key, f'{key} = "{text}" should read "package.module:function".')
    with running(table, key, f"importing {parts[1]}"):
        module = _import(table, key, parts[1])
    try:
        found = reduce(getattr, parts[2].split("."), module)
    except AttributeError:
        names = (name for name in dir(module) if not name.startswith("_"))
        raise table.error(
            key, f"{parts[1]} has no {parts[2]}. Nearest names: {nearest(parts[2], names)}."
        ) from None
    if not callable(found):
        raise table.error(key, f"{text} is not a function or a class. Name one that makes it.")
    return found


@contextmanager
def running(table: Table, key: str | None, doing: str) -> Iterator[None]:
    """A failure in code that is not ours becomes one line, which says where it happened."""
    try:
        with table.blaming(key):
            yield
    except FrostlineError:
        raise
    except Exception as cause:
        frames = traceback.extract_tb(cause.__traceback__)
        folders = str(table.document.folder), str(Path.cwd())
        ours = str(Path(__file__).parents[2]), sys.prefix
        own = [f for f in frames if f.filename.startswith(folders)]
        own = [f for f in own if not f.filename.startswith(ours)]
        at = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        words = " ".join(str(cause).split())[:400].rstrip(".")
        raise table.error(key, f"{doing} failed{at}: {type(cause).__name__}: {words}.") from cause


def _import(table: Table, key: str, name: str) -> ModuleType:
    path = table.path(key, name).resolve() if name.endswith(".py") else None
    for folder in (Path.cwd(), table.document.folder, *([path.parent] if path else [])):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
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
