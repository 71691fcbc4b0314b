"""Encode chats, prompts with answers, and plain texts for a language model."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from frostline.data.datasets.chats import Chat
from frostline.data.pipeline import Pair
from frostline.data.transforms.chat_template import ChatTemplate
from frostline.data.transforms.tokens import NO_LABEL, Encoded, TokenEncoder
from frostline.errors import FormatError


class LanguageEncoder(TokenEncoder):
    """This is for a decoder-only model, whose label at each position is the next token.

    A chat goes through the tokenizer's template. Without one, the answer follows its prompt on a
    new line. A sample is cut after it is encoded, so a cut answer has no end token.
    """

    def __init__(
        self,
        tokenizer: Any,
        length: int,
        vocabulary: int | None,
        uses_template: bool,
        continues_texts: bool,
    ) -> None:
        super().__init__(tokenizer, length, vocabulary)
        self.continues_texts = continues_texts
        has_template = uses_template and not continues_texts and tokenizer.chat_template
        self.template = ChatTemplate(tokenizer) if has_template else None

    @property
    def end_ids(self) -> list[int]:
        """The model is trained to stop with one of these."""
        found = self.template and self.template.end_id, self.tokenizer.eos_token_id
        return [number for number in found if isinstance(number, int)]

    def encode(self, sample: Chat | str, target: Any) -> Encoded:
        ids, spans = self._whole(sample)
        kept, labels = ids[: self.length], [NO_LABEL] * min(len(ids), self.length)
        for position in (at for span in spans for at in span if 0 < at < len(kept)):
            labels[position - 1] = kept[position]
        return Encoded(kept, labels, len(ids) > len(kept))

    def prompt(self, sample: Chat | str) -> list[int]:
        """Return the tokens that the model goes on from. They are never cut."""
        if self.continues_texts:
            return self._opening(str(sample))
        chat = Chat.of(sample) if isinstance(sample, str) else sample
        if self.template:
            return self.template.prompt(chat)
        text = self._prompt_text(chat)
        return self._opening(text if text[-1:].isspace() else f"{text}\n")

    def examples(self) -> Pair:
        texts = "A first text.", "And a second one, which is somewhat longer."
        return [t if self.continues_texts else Chat.of(t, t) for t in texts], [None, None]

    def marked(self, sample: Any, target: Any) -> list[tuple[str, bool]]:
        ids, labels, _ = self.encode(sample, target)
        trained = [False, *(label != NO_LABEL for label in labels[:-1])]
        runs = groupby(zip(ids, trained, strict=False), lambda pair: pair[1])
        return [(self.tokenizer.decode([one for one, _ in run]), mark) for mark, run in runs]

    def _whole(self, sample: Chat | str) -> tuple[list[int], Sequence[range]]:
        if isinstance(sample, str):
            ids = self._opening(sample) + self.end_ids
            return ids, [range(len(ids))] if sample.strip() else []
        if self.template:
            return self.template.encode(sample)
        start, answer = self.prompt(sample.question), self._answer_text(sample)
        ids = start + self._tokenized(answer, add_special_tokens=False) + self.end_ids
        return ids, [range(len(start), len(ids))] if sample.answers else []

    def _prompt_text(self, chat: Chat) -> str:
        if [one["role"] for one in chat.messages] not in (["user"], ["system", "user"]):
            raise FormatError(
                "has more than a prompt and its answer, but the model has no chat template. Use a "
                "model that was tuned for chats, or give a template's file as data.chat_template."
            )
        return "\n\n".join(one["content"] for one in chat.messages)

    def _answer_text(self, chat: Chat) -> str:
        return chat.messages[-1]["content"] if chat.answers else ""

    def _opening(self, text: str) -> list[int]:
        """Return the text's tokens, with the tokenizer's start token but not its end token."""
        ids = self._tokenized(text)
        return ids[:-1] if len(ids) > 1 and ids[-1] == self.tokenizer.eos_token_id else ids

    def _tokenized(self, text: str | None = None, **options: Any) -> list[int]:
        return list(self.tokenizer(text, verbose=False, **options)["input_ids"])


class Seq2SeqEncoder(LanguageEncoder):
    """This is for an encoder-decoder model. The prompt and the answer each have the full length."""

    def __init__(
        self,
        tokenizer: Any,
        length: int,
        vocabulary: int | None,
        uses_template: bool,
        decoder_inputs: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(tokenizer, length, vocabulary, uses_template, False)
        self._decoder_inputs = decoder_inputs

    def encode(self, sample: Chat | str, target: Any) -> Encoded:
        if isinstance(sample, str):
            raise FormatError(
                "is a plain text, but an encoder-decoder model learns answers to prompts. Name "
                "their columns with --inputs and --target."
            )
        ids, labels = self.prompt(sample.question), list[int]()
        if sample.answers[-1:] == [len(sample.messages) - 1]:
            labels = self._tokenized(text_target=self._answer_text(sample))
            labels += [] if {*labels[-2:]} & {*self.end_ids} else self.end_ids[-1:]
        is_cut = max(len(ids), len(labels)) > self.length
        return Encoded(self.cut_prompt(ids, self.length), labels[: self.length], is_cut)

    def prompt(self, sample: Chat | str) -> list[int]:
        chat = Chat.of(sample) if isinstance(sample, str) else sample
        if self.template:
            return self.template.prompt(chat)
        return self._tokenized(self._prompt_text(chat))

    def cut_prompt(self, ids: list[int], length: int) -> list[int]:
        """An encoder's input keeps its closing token, as it does when the tokenizer cuts it."""
        is_closed = len(ids) > length > 1 and ids[-1] in self.tokenizer.all_special_ids
        return [*ids[: length - 1], ids[-1]] if is_closed else ids[:length]

    def batch(self, samples: Sequence[Any], targets: Sequence[Any]) -> Pair:
        inputs, labels = super().batch(samples, targets)
        return inputs | {"decoder_input_ids": self._decoder_inputs(labels.clone())}, labels

    def marked(self, sample: Any, target: Any) -> list[tuple[str, bool]]:
        ids, labels, _ = self.encode(sample, target)
        return [(self.tokenizer.decode(ids), False), (self.tokenizer.decode(labels), True)]
