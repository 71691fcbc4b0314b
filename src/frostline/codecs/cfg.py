"""Read Darknet's `key=value` syntax, for .cfg and .data files.

What Darknet reads with a definite meaning keeps it. What it would silently read as 0 is refused.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.text import MOST_BYTES, MOST_LAYERS, filled_lines, read_text
from frostline.errors import FormatError, nearest, warn

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_LARGEST_INTEGER = 2**31 - 1
_KEY = re.compile(r"\w{1,100}", re.ASCII)
_OPENING = re.compile(r"\n[^\S\n]*\[")
_COMMENT = re.compile(r"\s(?:;|#(?!\d))")  # A path such as "set #2" keeps its number.


class Option(NamedTuple):
    value: str
    line: int


@dataclass
class Section:
    path: Path
    line: int
    name: str
    options: dict[str, Option] = field(default_factory=dict)

    def where(self, key: str | None = None) -> str:
        """Return the file, the line and the words on it, to begin a message with."""
        section = f" [{self.name[:60]}]" if self.name else ""
        if key is None or key not in self.options:
            return f"{self.path}:{self.line}:{section}"
        value, line = self.options[key]
        return f"{self.path}:{line}:{section} {key[:60]}={value[:60]}"

    def error(self, key: str | None, problem: str) -> FormatError:
        return FormatError(f"{self.where(key)} {problem}")

    def text(self, key: str) -> str:
        return self.options[key].value if key in self.options else ""

    def word(self, key: str, default: str, known: Collection[str]) -> str:
        word = self.text(key).lower().strip("\"';,") or default
        if word not in known:
            raise self.error(key, f"is not known. Nearest names: {nearest(word[:60], known)}.")
        return word

    def number(
        self, key: str, default: float, least: float = -math.inf, most: float = math.inf
    ) -> float:
        if key not in self.options:
            return default
        return self._within(key, self._parse(key, self.text(key)), least, most)

    def integer(
        self, key: str, default: int | None, least: float = 0, most: float = _LARGEST_INTEGER
    ) -> int:
        if key in self.options:
            return int(self._within(key, self._whole(key, self.text(key)), least, most))
        if default is None:
            raise self.error(None, f"has no {key}. Add a line {key}=...")
        return default

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.integer(key, int(default)))

    def numbers(self, key: str) -> list[float]:
        return [self._parse(key, item) for item in self._items(key)]

    def integers(self, key: str) -> list[int]:
        return [self._whole(key, item) for item in self._items(key)]

    def _items(self, key: str) -> list[str]:
        return self.text(key).rstrip(",").split(",") if key in self.options else []

    def _parse(self, key: str, text: str) -> float:
        found = _NUMBER.match(text)
        if not found or not math.isfinite(float(found[0])):
            raise self.error(key, f"needs a number where it has {text[:20]!r}. Write it in digits.")
        rest = text[found.end() :]
        if re.match(r"[,.;_']\d", rest):
            raise self.error(
                key,
                "is ambiguous. Write decimals with a point and no other separator, as in 0.001, "
                "and put commas only between the items of a list.",
            )
        if rest.strip(";,"):
            warn(f"{self.where(key)} is read as {found[0][:20]}; the rest is ignored.")
        return float(found[0])

    def _whole(self, key: str, text: str) -> int:
        if len(text) < 10 and text.isascii() and text.isdigit():
            return int(text)
        number = self._parse(key, text)
        if re.match(r"[^eE]*\d[eE][+-]?\d", text) or abs(number) > _LARGEST_INTEGER:
            raise self.error(key, "needs a whole number below 2^31. Write it out in digits.")
        if number != int(number):
            warn(
                f"{self.where(key)} takes a whole number, so {text[:20]} is read as {int(number)}."
            )
        return int(number)

    def _within(self, key: str, number: float, least: float, most: float) -> float:
        if not least <= number <= most:
            bound = f"at least {least:g}" if number < least else f"at most {most:g}"
            raise self.error(key, f"is out of range. It must be {bound}.")
        return number

    def add_line(self, line: int, text: str) -> None:
        key, _, value = text.partition("=")
        key, value = "".join(key.split()).lower(), value.strip()
        # Without "=", more than one word or a number at the end is a setting that would be lost.
        is_bare = "=" in text or (key == text.lower() and not key[-1].isdigit())
        if not (is_bare and _KEY.fullmatch(key)):
            raise FormatError(
                f"{self.path}:{line}: cannot read {text[:60]!r}. Write key=value, or start the "
                "line with # to make it a comment."
            )
        if not value:
            warn(f"{self.path}:{line}: {key} has no value, so the line is ignored.")
        elif key in self.options:
            first = self.options[key].line
            warn(f"{self.path}:{line}: {key} is also set on line {first}; the first one counts.")
        else:
            self.options[key] = Option(value, line)


def read_sections(path: Path) -> list[Section]:
    text = read_text(path, "network file", MOST_BYTES)
    for surplus in islice(_OPENING.finditer(f"\n{text}"), MOST_LAYERS + 1, None):
        number = text.count("\n", 0, surplus.start()) + 1
        raise FormatError(
            f"{path}:{number}: more than {MOST_LAYERS:,} layers, which is the limit. "
            "Use a smaller network."
        )
    sections: list[Section] = []
    for number, line in _statements(text):
        line = line.partition("#")[0].rstrip()
        if line.startswith("["):
            name, closed, rest = "".join(line.split())[1:].partition("]")
            if not closed or rest[:1] not in ("", ";"):
                raise FormatError(f"{path}:{number}: write the section as [name], alone on a line.")
            sections.append(Section(path, number, name.lower()))
        elif sections:
            sections[-1].add_line(number, "".join(line.split()) if "=" in line else line)
        else:
            raise FormatError(
                f"{path}:{number}: {line[:40]!r} stands before any section. A Darknet .cfg begins "
                "with [net]; check that this is the right file."
            )
    return sections


def read_options(path: Path) -> Section:
    """Read a .data file, which has no sections. Its values are paths, and keep inner spaces."""
    section = Section(path, 1, "")
    for number, line in _statements(read_text(path, ".data file", MOST_BYTES)):
        if line.startswith("["):
            raise FormatError(
                f"{path}:{number}: a .data file has no sections, so this may be the .cfg. "
                "Check the order of the files."
            )
        section.add_line(number, line)
    return section


def _statements(text: str) -> Iterator[tuple[int, str]]:
    for number, line in filled_lines(text):
        if line[0] not in "#;":
            yield number, _COMMENT.split(line, maxsplit=1)[0].rstrip()
