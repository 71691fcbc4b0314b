"""Put a chat through its model's template, and find which tokens are the answers.

No marker is searched for, since a prompt may quote one. An answer is instead replaced by a
placeholder: what the two renderings have in common, before and after, is not the answer.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from frostline.data.datasets.chats import Chat, Message
from frostline.errors import FormatError

_PLACEHOLDER = "\ue000answer\ue001"


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.is_fast:
            raise FormatError(
                "its tokenizer does not say where its tokens are in a text, so the answers cannot "
                'be found in its chat template. Set data.chat_template = "" to do without.'
            )
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._markers = {number for number, token in added if token.content.strip()}
        self._markers = (self._markers | {*tokenizer.all_special_ids}) - {tokenizer.unk_token_id}

    def prompt(self, chat: Chat) -> list[int]:
        """Return the tokens after which the model writes its answer."""
        return self._tokenized(self._render(chat, chat.messages, True))["input_ids"]

    def encode(self, chat: Chat) -> tuple[list[int], list[range]]:
        """Return the chat's tokens, and the positions of each answer with its end token."""
        text = self._render(chat, chat.messages)
        found = self._tokenized(text)
        ids, offsets = found["input_ids"], found["offset_mapping"]
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        spans = []
        for start, end in filter(None, (self._span(chat, at, text) for at in chat.answers)):
            first = min(bisect_right(ends, start), bisect_left(starts, start))
            last = after = bisect_left(starts, end)
            while last < len(ids) and not text[starts[last] : ends[last]].strip():
                last += 1
            if last == len(ids) or ids[last] not in self._markers:
                closed = end + len(self._closing) * text.startswith(self._closing, end)
                last = max(after, bisect_left(starts, closed) - 1)
            spans.append(range(first, min(len(ids), last + 1)))
        return ids, spans

    @cached_property
    def end_id(self) -> int | None:
        """This token ends an answer, unless the template ends answers with ordinary text."""
        ids, spans = self.encode(Chat.of("a", "b"))
        return next((ids[span[-1]] for span in spans if ids[span[-1]] in self._markers), None)

    @cached_property
    def _closing(self) -> str:
        """This text follows an answer."""
        chat = Chat.of("a", _PLACEHOLDER)
        return self._render(chat, chat.messages).rpartition(_PLACEHOLDER)[2].rstrip()

    def _span(self, chat: Chat, at: int, text: str) -> tuple[int, int] | None:
        """Return where an answer's characters are, unless the template leaves it out."""
        before, after = chat.messages[:at], chat.messages[at + 1 :]
        stand_in = {"role": "assistant", "content": _PLACEHOLDER}
        start, found, end = self._render(chat, [*before, stand_in, *after]).rpartition(_PLACEHOLDER)
        if not found:
            return None
        if not text.startswith(start):  # Some templates open an answer by what it holds.
            start = commonprefix([self._render(chat, before, True), text])  # noqa: RUF071
            if len(start) < len(self._render(chat, before).rstrip()):
                raise _unclear(at)
        if not text.endswith(end) and chat.messages[at].get("tool_calls"):
            end = text.removeprefix(self._render(chat, chat.messages[: at + 1]).rstrip())
            end = self._with_marker(text, end)
        if not text.endswith(end):
            raise _unclear(at)
        if len(start + end) >= len(text) and chat.messages[at].get("tool_calls"):
            raise FormatError(
                f"the chat template leaves out the tool calls of message {at + 1}. Write them into "
                "its content, or give another template as data.chat_template."
            )
        return (len(start), len(text) - len(end)) if len(start + end) < len(text) else None

    def _with_marker(self, text: str, end: str) -> str:
        """Return the end of the text from the last token before `end` on."""
        offsets = self._tokenized(text[: len(text) - len(end)])["offset_mapping"]
        return text[offsets[-1][0] :] if offsets else text

    def _render(self, chat: Chat, messages: Sequence[Message], is_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools=chat.tools, add_generation_prompt=is_prompt, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as cause:
            raise FormatError(
                f"the chat template refuses this chat: {str(cause).rstrip('.')}. Change its turns, "
                "or give another template as data.chat_template."
            ) from cause

    def _tokenized(self, text: str) -> Any:
        """The template has written any start token itself."""
        return self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )


def _unclear(at: int) -> FormatError:
    return FormatError(
        f"the chat template changes the other turns with message {at + 1}, so that answer cannot "
        "be told from them. Give another template as data.chat_template."
    )
