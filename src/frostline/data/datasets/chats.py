"""Read one chat, in the roles that chat templates know, however its file spells them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from frostline.codecs.tables.cells import whole_characters
from frostline.errors import FormatError

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_SPEAKER_KEYS, _TEXT_KEYS = ("role", "from"), ("content", "value", "text")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    """Each has a `role` and a text as its `content`. An answer with a `weight` of 0 is context."""
    tools: Sequence[Any] | None = None

    @classmethod
    def of(cls, prompt: str, answer: str | None = None, system: str = "") -> "Chat":
        turns = {"system": system or None, "user": prompt, "assistant": answer}
        return cls([{"role": r, "content": text} for r, text in turns.items() if text is not None])

    @property
    def answers(self) -> list[int]:
        """These are the positions of the turns to learn. An empty one would teach silence."""
        return [
            at
            for at, one in enumerate(self.messages)
            if one["role"] == "assistant" and one.get("weight") != 0
            if one["content"].strip() or one.get("tool_calls")
        ]

    @property
    def question(self) -> "Chat":
        """This is the chat without the answer that it ends with, if it ends with one."""
        is_answered = len(self.messages) > 1 and self.messages[-1]["role"] == "assistant"
        return Chat(self.messages[:-1], self.tools) if is_answered else self

    def __str__(self) -> str:
        if len(self.messages) == 1:
            return str(self.messages[0]["content"])
        return "\n".join(f"{one['role']}: {one['content']}" for one in self.messages)


def is_chat(value: Any) -> bool:
    """A sample of a column may have only the start of a cell that holds JSON."""
    if isinstance(value, str):
        start = "".join(value[:40].split()).lower().replace("'", '"')
        return start.startswith(tuple(f'[{{"{key}":' for key in (*_SPEAKER_KEYS, *_TEXT_KEYS)))
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(key in _SPEAKER_KEYS for key in map(str.lower, first))


def read_messages(value: Any) -> list[Message]:
    if not isinstance(turns := from_json(value), list) or not turns:
        raise FormatError(
            'is no list of messages. Write JSON such as [{"role": "user", "content": "Hello"}], '
            "or remove the row"
        )
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def from_json(value: Any) -> Any:
    """A flat table holds nested values as JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _message(turn: Any, number: int) -> Message:
    # Parquet gives every message the keys of all the others, as None.
    given = turn.items() if isinstance(turn, dict) else ()
    keys = {key.lower(): value for key, value in given if value is not None}
    speaker = next((str(keys.pop(key)) for key in _SPEAKER_KEYS if key in keys), None)
    if speaker is None:
        raise FormatError(f'has no "role" in message {number}. Give it one')
    if (role := _ROLES.get(speaker.strip().lower())) is None:
        raise FormatError(
            f"has the role {speaker[:40]!r} in message {number}. Use user, assistant, system "
            "or tool"
        )
    content = next((keys.pop(key) for key in _TEXT_KEYS if key in keys), None)
    if content is None and not keys.get("tool_calls"):
        raise FormatError(f'has no "content" in message {number}. Give it a text')
    return {**keys, "role": role, "content": _text("" if content is None else content, number)}


def _text(content: Any, number: int) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise FormatError(f"has something other than text in message {number}. Remove that part")
    return whole_characters("".join(map(str, texts)))
