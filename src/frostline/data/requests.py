"""List the images or texts that `predict` is asked about: files, folders, tables and `--text`."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import require_file
from frostline.codecs.tables.formats import is_table, read_table
from frostline.codecs.tables.values import IMAGE_ENDINGS
from frostline.codecs.text import MOST_BYTES, decode_text, read_text
from frostline.data.datasets.chats import Chat
from frostline.data.datasets.columns import Columns
from frostline.data.datasets.folders import walk
from frostline.data.datasets.table_chats import ChatRows, chat_columns
from frostline.data.datasets.table_inputs import TableInputs, Text, read_inputs
from frostline.data.datasets.table_words import read_words, word_column
from frostline.data.images import Pixels, read_image
from frostline.errors import FormatError, some, warn

DRAWING_ENDING = ".boxes.jpg"
_LONGEST_NAME = 40


class Item(NamedTuple):
    name: str
    """This is a file's path, a table's file and row, or a typed text itself."""
    text: Text | None = None
    stored: Callable[[], Pixels] | None = None
    """This reads an image that a table holds itself."""
    subfolder: Path = Path()
    """A file is here, within the folder that was named."""
    chat: Chat | None = None
    """A language model answers this in place of the text, if there is one."""
    words: Sequence[str] = ()
    """The text is these words with blanks between them, if a table lists them."""

    @property
    def place(self) -> str:
        """This names the item in messages."""
        if self.name != self.text:
            return self.name
        return f"--text {self.name[:_LONGEST_NAME]!r}{'...' * (len(self.name) > _LONGEST_NAME)}"

    @property
    def parts(self) -> Sequence[str]:
        """These are a text, or the two of a pair."""
        return [self.text] if isinstance(self.text, str) else self.text or ()

    def pixels(self) -> Pixels:
        return self.stored() if self.stored else read_image(Path(self.name))

    def file(self) -> Path:
        if self.stored:
            raise FormatError(
                f"{self.name}: the table holds the picture itself, but --save and Darknet's and "
                "Caffe's networks need files. Give pictures, or a table of their paths."
            )
        return Path(self.name)


@dataclass(frozen=True, kw_only=True)
class Request:
    paths: Sequence[Path] = ()
    typed: Sequence[str] = ()
    columns: Columns = Columns()  # noqa: RUF009 - It cannot be changed.
    tokens: int | None = None
    new_tokens: int | None = None

    def images(self) -> list[Item]:
        flags = {"--text": self.typed, "--tokens": self.tokens, "--new-tokens": self.new_tokens}
        for flag, value in flags.items():
            if value:
                raise FormatError(f"{flag} is for texts, but this model takes pictures. Omit it.")
        return self._items(self._images)

    def texts(self, may_be_words: bool = False) -> list[Item]:
        if self.new_tokens:
            raise FormatError("--new-tokens is for a model that writes texts. Omit it.")
        return self._items(self._sentences if may_be_words else self._texts) + self._typed()

    def prompts(self) -> list[Item]:
        """Of a chat that ends with an answer, the rest is the prompt."""
        return self._items(self._prompts) + self._typed()

    def _typed(self) -> list[Item]:
        # Bytes of another encoding arrive as halves of characters, which tokenizers refuse.
        typed = [os.fsencode(text).decode(errors="replace") for text in self.typed]
        return [Item(text, text) for text in typed]

    def _items(self, of: Callable[[Path], Iterator[Item]]) -> list[Item]:
        if (
            self.columns.inputs
            and self.columns.are_required
            and not any(map(self._is_table, self.paths))
        ):
            raise FormatError("--inputs names a table's column, but no input is a table. Omit it.")
        errors, items = ErrorList(), list[Item]()
        for path in self.paths:
            with errors.catching():
                items += of(path)
        errors.require_none()
        return items

    def _is_table(self, path: Path) -> bool:
        """A file with another ending is a table only if its first line names the input's column."""
        if is_table(path) or path.suffix.lower() in IMAGE_ENDINGS or not os.path.isfile(path):  # noqa: PTH113
            return is_table(path)
        with path.open("rb") as file:
            first = decode_text(file.read(4096)).strip().partition("\n")[0]
        cells = {cell.strip('" ').lower() for cell in re.split("[\t,;]", first)}
        names = {name.strip().lower() for one in self.columns.inputs for name in one.split(",")}
        return len(cells) > 1 and bool(names) and names <= cells

    def _images(self, path: Path) -> Iterator[Item]:
        if self._is_table(path):
            rows = self._rows(path, "pictures")
            assert rows.images
            for number in range(len(rows)):
                if file := rows.images.path(number):
                    yield Item(str(file))
                else:
                    yield Item(rows.table.place(number), stored=partial(rows.images.read, number))
        elif os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
            for file in _files(path, IMAGE_ENDINGS, "pictures"):
                yield Item(str(file), subfolder=file.parent.relative_to(path))
        else:
            yield Item(str(require_file(path, "image")))

    def _texts(self, path: Path) -> Iterator[Item]:
        if self._is_table(path):
            rows = self._rows(path, "texts")
            yield from (Item(rows.table.place(n), rows.text(n)) for n in range(len(rows)))
        elif not os.path.exists(path):  # noqa: PTH110
            raise FormatError(
                f"{str(path)[:200]}: there is no such file. Correct the path; or, if this is the "
                "text itself, put --text before it."
            )
        elif path.is_file() and path.suffix.lower() in IMAGE_ENDINGS:
            raise FormatError(f"{path}: is a picture, but this model takes texts. Give a text.")
        else:
            for file in _files(path, (".txt",), ".txt files") if path.is_dir() else [path]:
                yield Item(str(file), read_text(file, "text file", MOST_BYTES))

    def _sentences(self, path: Path) -> Iterator[Item]:
        table = read_table([path], self.columns.expected) if self._is_table(path) else None
        if not table or not (column := word_column(table, self.columns)):
            yield from self._texts(path)
            return
        for number in range(len(table)):
            words = read_words(table, column, number)
            yield Item(table.place(number), " ".join(words), words=words)

    def _prompts(self, path: Path) -> Iterator[Item]:
        if not self._is_table(path):
            yield from self._texts(path)
            return
        table = read_table([path], self.columns.expected)
        rows = ChatRows(table, chat_columns(table, self.columns, needs_answers=False)[0], None)
        for number in range(len(table)):
            yield Item(table.place(number), str(chat := rows.chat(number).question), chat=chat)

    def _rows(self, path: Path, wanted: str) -> TableInputs:
        rows = read_inputs(path, self.columns)
        if (held := "pictures" if rows.images else "texts") != wanted:
            raise FormatError(
                f'{path}: "{rows.columns[0]}" holds {held}, but this model takes {wanted}. Choose '
                "another column with --inputs."
            )
        return rows


def _files(folder: Path, endings: Sequence[str], kind: str) -> list[Path]:
    """Return the files of this kind at any depth, apart from what `--save` has drawn."""
    found = sorted(file for file in walk(folder) if not file.name.endswith(DRAWING_ENDING))
    kept = [file for file in found if file.suffix.lower() in endings]
    others = [str(file.relative_to(folder)) for file in found if file.suffix.lower() not in endings]
    if not kept:
        has = f", only {some(others, 3)}" if others else ""
        raise FormatError(
            f"{folder}: has no {kind}{has}. Give a folder that has some, or name a table itself."
        )
    if others:
        warn(f"{folder}: left out, since the model takes {kind}: {some(others, 3)}.")
    return kept
