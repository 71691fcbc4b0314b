"""Encode words for a tagger. A word's tag belongs to its first token.

The words are tokenized as one text, so each has the blank before it that it has in a real text,
and the tokens' character positions say which word they are part of.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any
from unicodedata import category

from frostline.data.pipeline import Pair
from frostline.data.transforms.tokens import NO_LABEL, Encoded, TokenEncoder

Span = tuple[int, int]


@dataclass(frozen=True)
class Sentence:
    text: str
    words: Sequence[Span]
    ids: Sequence[int]
    body: range
    """The text's own tokens are here, between those that the tokenizer adds."""
    firsts: dict[int, int]
    """This has the position of each word's first token. A word may have no token."""


class WordEncoder(TokenEncoder):
    def __init__(
        self, tokenizer: Any, length: int, vocabulary: int | None, tags: Sequence[str]
    ) -> None:
        super().__init__(tokenizer, length, vocabulary)
        self._tags = tags

    def sentence(self, given: str | Sequence[str]) -> Sentence:
        """Tokenize all of a text, or of a list of words."""
        if isinstance(given, str):
            text, words = given, split_words(given)
        else:
            text, ends = " ".join(given), accumulate(len(word) + 1 for word in given)
            words = [(end - len(word) - 1, end - 1) for word, end in zip(given, ends, strict=True)]
        found = self.tokenizer(text, return_offsets_mapping=True, verbose=False)
        own = [at for at, part in enumerate(found.sequence_ids()) if part is not None]
        stops, offsets, firsts = (
            [end for _, end in words],
            found["offset_mapping"],
            dict[int, int](),
        )
        for at in own:
            start, end = offsets[at]
            word = bisect_left(stops, end)
            is_layout = text[start:end].isspace() and text[start:end] != " "
            if word < len(words) and words[word][0] <= end and not is_layout:
                firsts.setdefault(word, at)
        body = range(own[0], own[-1] + 1) if own else range(0)
        return Sentence(text, words, found["input_ids"], body, firsts)

    def window(self, sentence: Sentence, start: int) -> tuple[list[int], range]:
        """Return as many of the text's tokens as fit from this position on, with those that the
        tokenizer adds, and their positions in the sentence."""
        ids, body = sentence.ids, sentence.body
        kept = range(start, min(body.stop, start + self.room(sentence)))
        return [*ids[: body.start], *ids[kept.start : kept.stop], *ids[body.stop :]], kept

    def room(self, sentence: Sentence) -> int:
        return max(1, self.length - len(sentence.ids) + len(sentence.body))

    def encode(self, sample: Sequence[str], target: Sequence[int]) -> Encoded:
        sentence = self.sentence(sample)
        ids, kept = self.window(sentence, sentence.body.start)
        labels = [NO_LABEL] * len(ids)
        for word, at in sentence.firsts.items():
            if at in kept:
                labels[at] = target[word]
        return Encoded(ids, labels, len(kept) < len(sentence.body))

    def examples(self) -> Pair:
        texts = "A first text .", "And a second one , which is somewhat longer ."
        return [text.split() for text in texts], [[0] * len(text.split()) for text in texts]

    def marked(self, sample: Any, target: Any) -> list[tuple[str, bool]]:
        ids, labels, _ = self.encode(sample, target)
        pieces = []
        for token, label in zip(self.tokenizer.convert_ids_to_tokens(ids), labels, strict=True):
            is_labelled = label != NO_LABEL
            pieces += [(f"{token}/{self._tags[label]}" if is_labelled else token, is_labelled)]
            pieces += [(" ", False)]
        return pieces[:-1]


def split_words(text: str) -> list[Span]:
    """A word is a run of letters and digits. Any other sign is one, as is a Chinese character."""

    def kind(at: int) -> int | str:
        is_letter = category(text[at])[0] in "LMN" and not "\u3040" <= text[at] <= "\u9fff"
        return "blank" if text[at].isspace() else "letter" if is_letter else at

    runs = ([*run] for key, run in groupby(range(len(text)), kind) if key != "blank")
    return [(run[0], run[-1] + 1) for run in runs]
