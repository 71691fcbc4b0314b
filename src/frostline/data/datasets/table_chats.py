"""Read a table as what a language model learns from: chats, prompts with answers, or texts."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from frostline.codecs.error_list import ErrorList
from frostline.codecs.tables.table import DataTable, RowStore
from frostline.codecs.text import read_text
from frostline.data.datasets.chats import Chat, from_json, is_chat, read_messages
from frostline.data.datasets.columns import (
    Columns,
    choose_columns,
    find_column,
    free_texts,
    is_free_text,
    named_columns,
    quoted_names,
    require_apart,
    usual_target,
)
from frostline.data.datasets.indexed import IndexedDataset
from frostline.data.datasets.table_inputs import cell_text
from frostline.errors import FormatError

Layout = Literal["chats", "prompts", "texts"]

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input", "query", "source", "user")
_ANSWERS = ("completion", "response", "answer", "output", "assistant", "target", "summary")
_CONTEXTS = ("input", "context")
"""Beside a prompt, such a column holds what the prompt is about, as in Alpaca and Dolly."""
_TEXTS = ("text", "content")
_MOST_FAULTS, _LARGEST_TEXT_FILE = 1000, 2**30
_PARAGRAPH = re.compile(r"(?m)^[^\S\n]*\S.*(\n[^\S\n]*\S.*)*")
_LINE = re.compile(r"(?m)^[^\S\n]*\S.*")


def is_for_generation(table: DataTable, asked: Columns, can_generate: Callable[[], bool]) -> bool:
    """Chats always are. Texts are if the model can write, and no column holds labels for them."""
    inputs, target = named_columns(table, asked)
    if target:
        is_answer = _holds_chats(table, target) or is_free_text(table, target)
        return is_answer and can_generate()
    if any(_holds_chats(table, name) for name in inputs or table.columns):
        return True
    if "image" in table.kinds.values() or not can_generate():
        return False
    is_answered = (inputs or _first(table, _PROMPTS)) and _first(table, _ANSWERS, inputs)
    label = usual_target(table)
    # Beside prompts and answers, a category only describes the row.
    if label and label not in inputs and not (is_answered and label == _first(table, ["category"])):
        return label == _first(table, _ANSWERS) and is_free_text(table, label)
    if is_answered:
        return True
    with suppress(FormatError), warnings.catch_warnings(action="ignore"):
        return is_free_text(table, choose_columns(table, asked)[1])
    return bool(free_texts(table))


def from_chat_table(table: DataTable, asked: Columns) -> IndexedDataset:
    """A sample is a `Chat`, or a plain text. Every row is read once, so that all faults show."""
    inputs, target = chat_columns(table, asked)
    rows, errors, faults = ChatRows(table, inputs, target), ErrorList(), 0
    for number in range(len(table)):
        try:
            rows.read(number)
        except FormatError as cause:
            if (faults := faults + 1) <= _MOST_FAULTS:
                errors.add(str(cause))
    errors.require_none()
    return IndexedDataset(
        source=table.source,
        read=lambda key: (rows.read(key), None),
        name=table.place,
        identity=lambda key: str(rows.read(key)),
        group=lambda key: str(getattr(sample := rows.read(key), "question", sample)),
        keys=np.arange(len(table)),
        columns=Columns(inputs, target),
        kind=rows.layout,
        is_checked=True,
    )


def chat_columns(
    table: DataTable, asked: Columns, needs_answers: bool = True
) -> tuple[list[str], str | None]:
    """Return the columns of the chats, prompts or texts, and that of the answers, if any."""
    inputs, target = named_columns(table, asked)
    if not inputs:
        inputs = _usual_inputs(table, target)
    require_apart(table, inputs, [target])
    if target or not needs_answers or _is_answered(table, inputs[0]):
        return inputs, target
    others = [name for name in free_texts(table) if name not in inputs]
    target = _first(table, _ANSWERS, inputs) or _first(table, [asked.target or ""], inputs)
    if target or inputs[0] == _first(table, _TEXTS):
        return inputs, target
    if len(others) > 1 and asked.target is None and asked.are_required:
        either = " or ".join(f'"{name}"' for name in others[:12])
        raise FormatError(f"{table.source}: the answer could be {either}. Choose with --target.")
    return inputs, others[0] if len(others) == 1 else None


class ChatRows:
    """Several columns of a prompt are joined by an empty line. Columns that are called `system`
    and `tools` belong to the chat."""

    def __init__(self, table: DataTable, inputs: Sequence[str], target: str | None) -> None:
        self._table, self._inputs, self._target = table, inputs, target
        self._has_chats = _holds_chats(table, inputs[0])
        self._system = _first(table, ("system", "system_prompt"), [*inputs, target or ""])
        self._tools = _first(table, ("tools",))
        self.layout: Layout = "chats" if self._has_chats else "prompts" if target else "texts"

    def read(self, number: int) -> Chat | str:
        return self._text(number) if self.layout == "texts" else self.chat(number)

    def chat(self, number: int) -> Chat:
        if self._has_chats:
            messages = self._messages(number, self._inputs[0])
        else:
            messages = [*Chat.of(self._text(number)).messages]
        has_system = not self._system or messages[0]["role"] == "system"
        if not has_system and (system := self._cell_text(number, self._system or "")).strip():
            messages.insert(0, {"role": "system", "content": system})
        if self._target:
            messages = [
                one | {"weight": 0} if one["role"] == "assistant" else one for one in messages
            ]
            if is_chat(self._cell(number, self._target)):
                messages += self._messages(number, self._target)
            else:
                answer = self._cell_text(number, self._target)
                messages.append({"role": "assistant", "content": answer})
        tools = from_json(self._cell(number, self._tools)) if self._tools else None
        return Chat(messages, tools if isinstance(tools, list) and tools else None)

    def _text(self, number: int) -> str:
        parts = (self._cell_text(number, column) for column in self._inputs)
        return "\n\n".join(part for part in parts if part.strip())

    def _messages(self, number: int, column: str) -> list[dict[str, Any]]:
        try:
            return read_messages(self._cell(number, column))
        except FormatError as cause:
            raise FormatError(f'{self._table.place(number)}: "{column}" {cause}.') from cause

    def _cell(self, number: int, column: str) -> Any:
        return self._table.row(number, [column])[0]

    def _cell_text(self, number: int, column: str) -> str:
        return cell_text(self._table, self._cell(number, column), column, number)


def paragraph_table(paths: Sequence[Path]) -> DataTable:
    """Return a row for each paragraph of these text files. With no empty line, a line is one."""
    store = RowStore()
    store.use_columns(["text"], paths[0])
    for path in paths:
        text = read_text(path, "text file", _LARGEST_TEXT_FILE)
        pattern = _PARAGRAPH if re.search(r"\S\s*\n[^\S\n]*\n\s*\S", text) else _LINE
        rows, line, counted = [], 1, 0
        for found in pattern.finditer(text):
            line, counted = line + text.count("\n", counted, found.start()), found.start()
            rows.append((line, [found[0]]))
        store.add(f"{path}:", rows)
    source = str(paths[0] if len(paths) == 1 else paths[0].parent)
    if not len(store):
        raise FormatError(f"{source}: has no text. Check the path.")
    return store.as_table(source, paths[0].parent)


def _usual_inputs(table: DataTable, target: str | None) -> list[str]:
    taken = [target or ""]
    chats = [name for name in table.columns if name != target and _holds_chats(table, name)]
    chats = [name for name in chats if name != _first(table, _ANSWERS)] or chats
    if usual := next(
        (n for n in (_first(table, _CHATS), _first(table, _PROMPTS)) if n in chats), ""
    ):
        return [usual]
    if not chats and (prompt := _first(table, _PROMPTS, taken)):
        is_answered = target or _first(table, _ANSWERS)
        if is_answered or not _first(table, _TEXTS):
            return [prompt, *filter(None, [_first(table, _CONTEXTS, [prompt, *taken])])]
    if not chats and (text := _first(table, _TEXTS, taken)):
        return [text]
    taken.append(target or _first(table, _ANSWERS) or "")
    texts = [name for name, kind in table.kinds.items() if kind == "text" and name not in taken]
    likely = chats or [name for name in free_texts(table) if name not in taken] or texts
    if len(likely) == 1:
        return likely
    names = quoted_names(likely or table.columns, 12)
    raise FormatError(
        f"{table.source}: has the columns {names}, and it is not clear which holds the chats, the "
        "prompts or the texts. Name it with --inputs, and a column of answers with --target."
    )


def _first(table: DataTable, names: Sequence[str], taken: Sequence[str] = ()) -> str | None:
    found = (find_column(table, name) for name in names)
    return next((n for n in found if n and n not in taken and table.kinds[n] != "empty"), None)


def _holds_chats(table: DataTable, column: str) -> bool:
    return sum(map(is_chat, values := table.sample(column))) > len(values) / 2


def _is_answered(table: DataTable, column: str) -> bool:
    """A column of chats has its own answers, unless it is called a prompt."""
    return _holds_chats(table, column) and column != _first(table, _PROMPTS)
