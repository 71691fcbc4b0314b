"""Hold a recipe as tables that know their lines, with overrides from the command line.

A table is read by calling a function with its keys as arguments. So the keys, their types and
their defaults are those of the Python signature, and cannot drift apart from it.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from frostline.codecs import toml
from frostline.codecs.error_list import ErrorList
from frostline.codecs.text import MOST_BYTES, read_text
from frostline.codecs.toml import KeyPath
from frostline.errors import FormatError, FrostlineError, some
from frostline.sources.user_code import (
    REFERENCE,
    find_path,
    import_object,
    keywords_of,
    user_errors,
)

_CHECKING = ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)
_SHORT_FOR = {"model": "source", "data": "train"}
"""`model = "..."` stands for a table with this one key."""


class RecipeError(FormatError):
    """An error whose message already names its place in the recipe."""


@dataclass
class Document:
    name: str
    folder: Path
    """Relative paths start here."""
    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Document":
        data, lines = toml.parse(read_text(path, "recipe", MOST_BYTES), path)
        for key, inner in _SHORT_FOR.items():
            if isinstance(data.get(key), str):
                data[key] = {inner: data[key]}
        origins = {place: f"{path}:{line}" for place, line in lines.items()}
        return cls(str(path), path.absolute().parent, data, origins)

    @property
    def top(self) -> "Table":
        return Table(self, (), self.data)

    def where(self, place: KeyPath) -> str:
        outer = (place[:length] for length in range(len(place), 0, -1))
        return next((self.origins[part] for part in outer if part in self.origins), self.name)

    def set(self, dotted: str, value: Any, origin: str) -> None:
        """Set a dotted key. A list of tables takes a position from 0, unless it has only one."""
        keys = [key.strip() for key in dotted.split(".")]
        if dotted in _SHORT_FOR and isinstance(value, str):
            keys.append(_SHORT_FOR[dotted])
        holder: Any = self.data
        place: KeyPath = ()
        for key, following in zip(keys, [*keys[1:], None], strict=True):
            if isinstance(holder, list) and len(holder) == 1 and not key.isdecimal():
                holder, place = holder[0], (*place, 0)
            at = _slot(holder, key, ".".join(map(str, place)), origin)
            place = (*place, at)
            if following is None:
                break
            if isinstance(holder, dict) and at not in holder:
                holder[at], self.origins[place] = [] if following.isdecimal() else {}, origin
            holder = holder[at]
        holder[at] = value
        self.origins = {p: o for p, o in self.origins.items() if p[: len(place)] != place}
        self.origins[place] = origin


def _slot(holder: Any, key: str, name: str, origin: str) -> str | int:
    """Return the key or position in the holder. One past a list's end adds a table to it."""
    if isinstance(holder, dict):
        return key
    if not isinstance(holder, list):
        raise RecipeError(f"{origin}: {name} is a single value, and has no {key}. Set it whole.")
    if not key.isdecimal() or int(key) > len(holder):
        raise RecipeError(
            f"{origin}: there are {len(holder)} of {name}. Say which by its number from 0, as in "
            f"{name}.0."
        )
    holder += [{}] * (int(key) == len(holder))
    return int(key)


@dataclass(frozen=True)
class Table:
    document: Document
    place: KeyPath
    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self.values

    @property
    def title(self) -> str:
        keys = ".".join(key for key in self.place if isinstance(key, str))
        depth = 1 + isinstance(self.place[-1], int) if self.place else 0
        return f"{'[' * depth}{keys or 'a recipe'}{']' * depth}"

    def where(self, key: str | None = None) -> str:
        return self.document.where(self.place if key is None else (*self.place, key))

    def error(self, key: str | None, problem: str) -> RecipeError:
        return RecipeError(f"{self.where(key)}: {problem}")

    @contextmanager
    def blaming(self, key: str | None = None) -> Iterator[None]:
        """Put the key's place in the recipe before any error that has no place yet."""
        try:
            yield
        except RecipeError:
            raise
        except FrostlineError as cause:
            raise self.error(key, str(cause)) from cause

    def table(self, key: str) -> "Table":
        """Return the inner table, which is empty if it is absent."""
        if not isinstance(values := self.values.get(key, {}), dict):
            raise self.error(key, f"{key} must be one table. Write [{key}], with its keys below.")
        return Table(self.document, (*self.place, key), values)

    def tables(self, key: str) -> list["Table"]:
        """Return a list of tables. `[key]` counts as one `[[key]]`."""
        if isinstance(values := self.values.get(key, []), dict):
            return [self.table(key)]
        if not isinstance(values, list) or not all(isinstance(one, dict) for one in values):
            raise self.error(key, f"{key} must be tables. Write [[{key}]], with its keys below.")
        return [Table(self.document, (*self.place, key, n), one) for n, one in enumerate(values)]

    def without(self, *keys: str) -> "Table":
        rest = {key: value for key, value in self.values.items() if key not in keys}
        return Table(self.document, self.place, rest)

    def get(self, key: str, kind: Any, default: Any = inspect.Parameter.empty) -> Any:
        if key not in self.values:
            if default is inspect.Parameter.empty:
                raise self.error(None, f"{self.title} needs the key {key}. Add it.")
            return default
        value = self.values[key]
        try:
            return _adapter(kind).validate_python(_with_tuples(value))
        except ValidationError as faults:
            wanted = dict.fromkeys(map(_expectation, faults.errors()))
            raise self.error(
                key, f"{key} = {_shown(value)} should {' or '.join(filter(None, wanted))}."
            ) from faults

    def choice(self, key: str, known: Mapping[str, Any], default: str | None = None) -> Any:
        """Return the entry that the key names, in any letter case."""
        word = self.get(key, str, *filter(None, [default]))
        by_name = {name.lower(): value for name, value in known.items()}
        if word.lower() not in by_name:
            raise self.error(key, f'there is no {key} "{word}". {_suggestion(word, known)}')
        return by_name[word.lower()]

    @contextmanager
    def running(self, key: str | None, doing: str) -> Iterator[None]:
        """Turn any failure of the user's code into an error at the key's place."""
        with self.blaming(key), user_errors(doing, self.document.folder):
            yield

    def path(self, key: str) -> Path:
        with self.blaming(key):
            return find_path(self.get(key, str), self.document.folder)

    def function(self, key: str) -> Any:
        """Import the function or class that the key names."""
        if not REFERENCE.fullmatch(text := self.get(key, str)):
            raise self.error(key, f'{key} = "{text}" should read "package.module:function".')
        with self.blaming(key):
            return import_object(text, self.document.folder)

    def subclass(self, key: str, base: type) -> Any:
        """Import the class that the key names, which must derive from one of frostline's."""
        if not (isinstance(found := self.function(key), type) and issubclass(found, base)):
            problem = f"{self.values[key]} is no subclass of frostline.{base.__name__}"
            raise self.error(key, f"{problem}. Name a class that derives from it.")
        return found

    def require_known(self, known: Collection[str], homes: Mapping[str, str] | None = None) -> None:
        """Refuse any other key. `homes` says which tables other keys belong in."""
        errors = ErrorList()
        for key in self.values:
            if key not in known:
                home = (homes or {}).get(key)
                remedy = f"It belongs in {home}." if home else _suggestion(key, known)
                errors.add(str(self.error(key, f'{self.title} has no key "{key}". {remedy}')))
        errors.require_none()

    def arguments(
        self, function: Callable[..., Any], given: Collection[str] = ()
    ) -> dict[str, Any]:
        """Check and return the keys that are parameters of `function`, apart from those `given`."""
        errors, found = ErrorList(), {}
        for name, parameter in keywords_of(function).items():
            if name not in given and (name in self or parameter.default is parameter.empty):
                kind = Any if parameter.annotation is parameter.empty else parameter.annotation
                with errors.catching():
                    found[name] = self.get(name, kind)
        errors.require_none()
        return found


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=_CHECKING)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _expectation(fault: Any) -> str:
    """Say what pydantic expected, in TOML's terms."""
    if fault["type"] in ("callable_type", "is_instance_of"):
        return ""
    if fault["type"] in ("missing", "too_long", "too_short"):
        return "have another number of items"
    text = fault["msg"].partition("should ")[2] or f"be otherwise ({fault['msg']})"
    for theirs, ours in (
        ("a valid integer", "a whole number"),
        ("a valid boolean", "true or false"),
        ("a valid string", "text in quotes"),
        ("a valid tuple", "a list"),
        ("a valid dictionary", "a table"),
        ("a valid number", "a number"),
    ):
        text = text.replace(theirs, ours)
    is_item = any(isinstance(part, int) for part in fault["loc"])
    return f"have items that each {text.replace('be ', 'are ', 1)}" if is_item else text


def _shown(value: Any) -> str:
    text = f'"{value}"' if isinstance(value, str) else str(value)
    return text.lower() if isinstance(value, bool) else text[:60]


def _suggestion(word: str, known: Collection[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    starts = [name for name in by_lower if word.lower().startswith(name) and len(name) > 2]
    close = get_close_matches(word.lower(), list(by_lower), n=1) or starts[-1:]
    nearest = close or get_close_matches(word.lower(), list(by_lower), n=1, cutoff=0)
    listed = "" if close else f" It takes {some(known, 24) or 'none'}."
    return (f'The nearest is "{by_lower[nearest[0]]}".' if nearest else "") + listed
