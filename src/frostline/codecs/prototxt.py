"""Read protobuf's text form into blocks that know the line of each field.

Protobuf's own reader keeps no positions, so a value that parses but makes no sense could not be
traced to its line. Nothing here recurses over the input, and each token is looked at once.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.text import MOST_BYTES, filled_lines, read_text
from frostline.errors import FormatError, nearest

MOST_DEPTH = 64

_TOKEN = re.compile(
    r"""\#.*
    | "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
    | "[^"]*+"(?![^"]*")  # A Windows folder ends in a backslash.
    | [\u201c\u201d\u201e][^"\u201c\u201d]*+["\u201c\u201d]
    | [\w.+-]++ | \S""",
    re.VERBOSE,
)
_COMMENT_OR_STRING = re.compile(r"""#.*|"(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?""")
_QUOTES = "\"'\u201c\u201d\u201e"
_CLOSERS = {"{": "}", "<": ">"}
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|[0-7]{1,2}|x[0-9a-fA-F]{1,2}|.)")
_ESCAPE_IN_PATH = re.compile(rb"""\\([\\"']|[23][0-7]{2}(?=\\[23])|(?<=\\[23]..\\)2[0-7]{2})""")
_LETTERS = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_INTEGER = re.compile(r"[+-]?(?:0x[0-9a-f]{1,16}|[0-9]{1,20})")
_REAL = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?f?")
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_RANGES = {"int32": (-(2**31), 2**31), "uint32": (0, 2**32), "int64": (-(2**63), 2**63)}
_LARGEST_FLOAT = 3.4028235e38
_ZEROS = {"string": "", "path": "", "bool": False, "float": 0.0, **dict.fromkeys(_RANGES, 0)}


class FieldSpec(NamedTuple):
    kind: str
    """The kind is a scalar type such as `int32`, an enum or a message. A `path` is a string in
    which a lone backslash stands for itself, and the contents of an `unread` block are skipped."""
    repeated: bool = False
    default: Any = None
    most: int | None = None
    """A file may have at most this many blocks of the field."""


class Grammar(NamedTuple):
    messages: Mapping[str, Mapping[str, FieldSpec]]
    enums: Mapping[str, Mapping[str, int]]
    advice: Callable[["Block", str], str | None]
    """This may explain a field that people write in a block, but that its message lacks."""


class Block:
    """Holds one message. `name in block` tells a field that was written from a default."""

    __slots__ = ("grammar", "kind", "line", "lines", "owner", "path", "values")

    def __init__(
        self, grammar: Grammar, kind: str, path: Path, line: int, owner: "Block | None" = None
    ) -> None:
        self.grammar, self.kind, self.path, self.line, self.owner = grammar, kind, path, line, owner
        self.values: dict[str, list[Any]] = {}
        self.lines: dict[str, list[int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        """Return a field's value or default: a list if it is repeated, a `Block` for a message."""
        field = self.fields[name]
        if field.repeated:
            return self.values.get(name, [])
        if name in self.values:
            return self.values[name][0]
        if field.kind in self.grammar.messages:
            return self.inner(field.kind, self.line)
        return _ZEROS.get(field.kind) if field.default is None else field.default

    def get(self, name: str, otherwise: Any = None) -> Any:
        """Return a single value if it was written, or else `otherwise`."""
        return self.values[name][0] if name in self.values else otherwise

    @property
    def fields(self) -> Mapping[str, FieldSpec]:
        return self.grammar.messages[self.kind]

    def inner(self, kind: str, line: int) -> "Block":
        return Block(self.grammar, kind, self.path, line, self)

    def add(self, name: str, value: Any, line: int | None = None) -> None:
        self.values.setdefault(name, []).append(value)
        self.lines.setdefault(name, []).append(line or self.line)

    def take(self, name: str) -> list[tuple[Any, int]]:
        """Remove a field, and return each of its values with its line."""
        return list(zip(self.values.pop(name, ()), self.lines.pop(name, ()), strict=True))

    def part(self, name: str) -> "Block":
        """Return a single inner message to write to, and add it if it is absent."""
        if name not in self:
            self.add(name, self[name])
        return self[name]

    def without(self, *names: str) -> "Block":
        """Return a copy without these fields. It shares the blocks inside it."""
        copy = Block(self.grammar, self.kind, self.path, self.line, self.owner)
        for name in [name for name in self.values if name not in names]:
            copy.values[name], copy.lines[name] = [*self.values[name]], [*self.lines[name]]
        return copy

    def where(self, name: str | None = None, index: int = 0) -> str:
        return f"{self.path}:{self.lines[name][index] if name in self.lines else self.line}"

    def error(self, name: str | None, text: str, index: int = 0) -> FormatError:
        """Return an error that names the layer, and the line of this field or else of the block."""
        holder: Block | None = self
        while holder is not None and not ("bottom" in holder.fields and "name" in holder):
            holder = holder.owner
        layer = "" if holder is None else f"layer {quoted(holder['name'])}: "
        return FormatError(f"{self.where(name, index)}: {layer}{text}")

    def at_least(self, name: str, least: float) -> Any:
        if (value := self[name]) < least:
            found = f"is {value:g}" if name in self else "is missing"
            raise self.error(name, f"{name} {found}. Set it to at least {least:g}.")
        return value

    def word(self, name: str, known: Collection[str]) -> str:
        """Return the member of `known` that a string field names, in any letter case."""
        if (found := _match_ignoring_case(self[name], known)) is not None:
            return found
        if name not in self:
            raise self.error(name, f"{name} is missing. Give one of {', '.join(known)}.")
        raise self.error(name, _unknown(f"{name} {quoted(self[name])}", self[name], known))


def read_prototxt(path: Path, grammar: Grammar, kind: str) -> Block:
    return _Parser(path, grammar).read(kind)


def as_text(block: Block, indent: str = "") -> str:
    lines = []
    for name, values in block.values.items():
        kind = block.fields[name].kind
        for value in values:
            if isinstance(value, Block):
                lines.append(f"{indent}{name} {{\n{as_text(value, indent + '  ')}{indent}}}\n")
            elif kind in ("string", "path"):
                escaped = re.sub(r"""[\\"]""", r"\\\g<0>", value)
                escaped = re.sub(r"[\0-\x1f]", lambda found: f"\\{ord(found[0]):03o}", escaped)
                lines.append(f'{indent}{name}: "{escaped}"\n')
            elif kind != "unread":
                lines.append(f"{indent}{name}: {str(value).lower() if kind == 'bool' else value}\n")
    return "".join(lines)


def quoted(text: str) -> str:
    """Return the text in quotes, and cut short enough for a message."""
    return f'"{text}"' if len(text) <= 200 else f'"{text[:200]}..."'


def _too_many(name: str, most: int) -> str:
    return f"more than {most:,} {name} blocks, which is the limit. Make the network smaller."


def _match_ignoring_case(word: str, known: Collection[str]) -> str | None:
    return word if word in known else next((k for k in known if k.lower() == word.lower()), None)


def _unknown(what: str, word: str, known: Collection[str]) -> str:
    spellings = {name.lower(): name for name in known}
    near = (spellings.get(name, name) for name in nearest(word[:60].lower(), spellings).split(", "))
    return f"{what} is not known. Nearest names: {', '.join(near)}."


class _OpenBlock(NamedTuple):
    block: Block
    closer: str
    listed: str | None = None
    """If this block is in a list in square brackets, this is the name of the list's field."""


class _Parser:
    def __init__(self, path: Path, grammar: Grammar) -> None:
        self._path, self._grammar = path, grammar
        self._tokens = self._scan()
        self._open: list[_OpenBlock] = []
        self._token, self._line, self._last_line = "", 1, 1

    def read(self, kind: str) -> Block:
        root = Block(self._grammar, kind, self._path, 1)
        self._open.append(_OpenBlock(root, ""))
        self._advance()
        while self._token or len(self._open) > 1:
            if self._token == self._open[-1].closer:
                self._close()
            else:
                self._field(self._open[-1].block)
        return root

    def _scan(self) -> Iterator[tuple[str, int]]:
        text = read_text(self._path, ".prototxt file", MOST_BYTES)
        self._check_block_counts(text)
        for number, line in filled_lines(text):
            for found in _TOKEN.finditer(line):
                if len(token := found[0]) == 1 and token in _QUOTES:
                    raise FormatError(
                        f"{self._path}:{number}: a quote is not closed on its line. Close it."
                    )
                if token[0] != "#":
                    yield token, number

    def _check_block_counts(self, text: str) -> None:
        """Refuse a file with too many blocks by a quick count, without parsing it."""
        fields = (each for message in self._grammar.messages.values() for each in message.items())
        lower = text.lower()
        for name, most in {name: f.most for name, f in fields if f.most is not None}.items():
            if lower.count(name) > most:
                lower = _COMMENT_OR_STRING.sub("", lower)
                openings = re.finditer(rf"{name}\s*+:?\s*+[{{<]", lower)
                if beyond := next(islice(openings, most, None), None):
                    line = lower.count("\n", 0, beyond.start()) + 1
                    raise FormatError(f"{self._path}:{line}: {_too_many(name, most)}")

    def _advance(self) -> str:
        taken, self._last_line = self._token, self._line
        self._token, self._line = next(self._tokens, ("", self._line))
        return taken

    def _accept(self, *tokens: str) -> bool:
        return self._token in tokens and bool(self._advance())

    def _error(self, text: str) -> FormatError:
        """Return an error at the line of the token that was taken last."""
        block = self._open[-1].block
        return block.inner(block.kind, self._last_line).error(None, text)

    def _field(self, block: Block) -> None:
        name = self._name(block)
        field = block.fields[name]
        if name in block and not field.repeated:
            raise self._error(
                f"{name} is given twice, here and on line {block.lines[name][0]}. Remove one."
            )
        if self._accept("="):
            raise self._error(f"{name} is followed by =. Write a colon, as in {name}: ...")
        self._accept(":")
        listed = self._accept("[")
        if listed and not field.repeated:
            raise self._error(f"{name} takes one value, not a list. Remove the brackets.")
        if listed and self._accept("]"):
            self._accept(",", ";")
        elif field.kind in self._grammar.messages:
            self._enter(block, name, listed)
        elif field.kind == "unread":
            block.add(name, None, self._last_line)
            self._skip_block(name)
        else:
            self._scalars(block, name, listed)

    def _name(self, block: Block) -> str:
        word = self._advance()
        if (name := word.lower()) in block.fields:
            return name
        if not word:
            raise block.error(None, "the block that opens here is never closed. Add its }.")
        if word in "}>":
            raise self._error(f"this {word} closes nothing. Remove it, or look for a missing {{.")
        if word == "/":
            raise self._error("a comment starts with #, not with /. Change it.")
        if not name.isidentifier():
            raise self._error(f"{quoted(word)} stands where a field's name should. Remove it.")
        raise self._error(self._misplaced(block, name))

    def _misplaced(self, block: Block, name: str) -> str:
        messages = self._grammar.messages
        if advice := self._grammar.advice(block, name):
            return advice
        holders = [key for key, f in block.fields.items() if name in messages.get(f.kind, ())]
        # A new block of the same name as an open one comes from a missing brace.
        if holders and not (self._token in _CLOSERS and name in self._open[0].block):
            return f"{name} does not belong here. Move it into {' or '.join(holders[:4])} {{ }}."
        if any(name in outer.block.fields for outer in self._open):
            return (
                f"{name} does not belong in the block that opens on line {block.line}. Close that "
                "block first with }, or move this field."
            )
        return _unknown(f"the field {quoted(name)}", name, block.fields)

    def _enter(self, block: Block, name: str, listed: bool) -> None:
        closer, field = _CLOSERS.get(self._advance()), block.fields[name]
        if closer is None:
            raise self._error(f"{name} is a block. Write it as {name} {{ ... }}.")
        inner = block.inner(field.kind, self._last_line)
        block.add(name, inner, inner.line)
        if field.most is not None and len(block.values[name]) > field.most:
            raise self._error(_too_many(name, field.most))
        self._open.append(_OpenBlock(inner, closer, name if listed else None))

    def _close(self) -> None:
        self._advance()
        name = self._open.pop().listed
        if name is not None and self._list_continues(name):
            self._enter(self._open[-1].block, name, listed=True)
        else:
            self._accept(",", ";")

    def _list_continues(self, name: str) -> bool:
        if (mark := self._advance()) not in (",", "]"):
            raise self._error(f"the list of {name} needs a comma or a ] here. Add it.")
        return mark == "," and not self._accept("]")

    def _skip_block(self, name: str) -> None:
        if self._advance() not in _CLOSERS:
            raise self._error(f"{name} is a block. Write it as {name} {{ ... }}.")
        depth = 1
        while depth:
            if not (token := self._advance()):
                raise self._error(f"{name} is never closed. Add its }}.")
            depth += (token in _CLOSERS) - (token in _CLOSERS.values())
            if len(self._open) + depth > MOST_DEPTH:
                raise self._error(f"blocks nest more than {MOST_DEPTH} deep. Look for missing }}.")
        self._accept(",", ";")

    def _scalars(self, block: Block, name: str, listed: bool) -> None:
        while True:
            typed = self._token
            block.add(name, self._scalar(name, block.fields[name].kind), self._last_line)
            if not (listed and self._list_continues(name)):
                break
        if self._accept(",", ";") and self._token[:1].isdigit():
            remedy = "Write a decimal point, and no mark between thousands"
            if block.fields[name].repeated:
                remedy += f"; or for several values, {name}: [{typed[:20]}, {self._token[:20]}]"
            raise self._error(
                f"{name} has a comma in its value, {typed[:20]},{self._token[:20]}. {remedy}."
            )

    def _scalar(self, name: str, kind: str) -> Any:
        word = self._advance()
        if not word or word in "{}<>[],;:" or self._token == ":":
            raise self._error(f"{name} needs one value, as in {name}: ... Give it one.")
        if kind in ("string", "path"):
            return self._string(name, word, _ESCAPE if kind == "string" else _ESCAPE_IN_PATH)
        word = word[1:-1] if word[0] in _QUOTES else word
        if kind in self._grammar.enums:
            return self._member(name, word, self._grammar.enums[kind])
        plain = word.lower()
        if kind == "bool":
            if plain not in _BOOLEANS:
                raise self._error(f"{name} is {quoted(word)}. Write true or false.")
            return _BOOLEANS[plain]
        if kind != "float" and _INTEGER.fullmatch(plain):
            octal = re.fullmatch(r"[+-]?0[0-7]+", plain)
            value: float = int(plain, 16 if "x" in plain else 8 if octal else 10)
        elif _REAL.fullmatch(plain):
            value = float(plain.removesuffix("f"))
        else:
            raise self._error(f"{name} is {quoted(word)}. Write a finite number, in digits.")
        if kind == "float":
            if abs(value) > _LARGEST_FLOAT:
                raise self._error(f"{name} is {quoted(word)}, too large for float32. Lower it.")
            return value
        least, beyond = _RANGES[kind]
        if not least <= value < beyond or value != int(value):
            raise self._error(
                f"{name} is {quoted(word)}. Write a whole number from {least:,} to {beyond - 1:,}."
            )
        return int(value)

    def _string(self, name: str, word: str, escape: re.Pattern[bytes]) -> str:
        if word[0] not in _QUOTES:
            raise self._error(f"{name} takes text. Put it in quotes, as in {name}: {quoted(word)}.")
        parts = [word]
        while self._token and self._token[0] in _QUOTES:
            parts.append(self._advance())
        raw = (part[1:-1].encode(errors="replace") for part in parts)
        return b"".join(escape.sub(_unescaped, part) for part in raw).decode(errors="replace")

    def _member(self, name: str, word: str, members: Mapping[str, int]) -> str:
        numbered = (member for member, number in members.items() if str(number) == word)
        if (found := _match_ignoring_case(word, members) or next(numbered, None)) is None:
            raise self._error(_unknown(f"{name} {quoted(word)}", word, members))
        return found


def _unescaped(found: re.Match[bytes]) -> bytes:
    code = found[1]
    if code[0] in b"01234567":
        return bytes([int(code, 8)])
    return bytes([int(code[1:], 16) if len(code) > 1 else _LETTERS.get(code[0], code[0])])
