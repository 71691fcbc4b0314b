"""Tagging: a tag for each word, scored by F1 over whole entities, as conlleval counts them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.data.pipeline import Batch
from frostline.data.transforms.tokens import NO_LABEL
from frostline.data.transforms.words import Sentence, WordEncoder
from frostline.engine.executor import Select
from frostline.tasks.base import Label, Summary, Task, main_output
from frostline.tasks.scores import by_class, class_table, in_a_line, joined, metric

_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)
_NO_ENTITY = -1
_TOKENS_AT_ONCE = 4096


class Entity(NamedTuple):
    start: int
    stop: int
    """These count words."""
    name: str


class TaggingTask(Task):
    """The targets have a word's tag at its first token, and `NO_LABEL` elsewhere."""

    head, needs_classes, prediction_kind = "token", True, "spans"

    def selection(self, targets: Any) -> Select | None:
        """The loss is computed within the pass, so that no work is done for the padding."""
        return partial(self.loss, targets=targets)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if (logits := main_output(outputs)).ndim == 0:
            return logits
        rows = self.token_logits(logits, targets.shape[1]).reshape(-1, logits.shape[-1])
        return F.cross_entropy(rows, targets.reshape(-1), ignore_index=NO_LABEL)

    def token_logits(self, outputs: Any, width: int) -> Tensor:
        """An adapter may have put tokens of its own first."""
        logits = main_output(outputs).float()
        return logits if logits.shape[1] == width else logits[:, -width:]

    def count(self, targets: Any) -> float:
        return int((targets != NO_LABEL).sum())

    def measure(self, outputs: Any, targets: Any) -> dict[str, Any]:
        """`truth` and `guesses` have a type, or none, for each span that is an entity in either."""
        best, words = self.token_logits(outputs, targets.shape[1]).argmax(-1), self.count(targets)
        truth, guesses = list[int](), list[int]()
        for pair in zip(targets.cpu(), best.cpu(), strict=True):
            found = (self.entities(tags[pair[0] != NO_LABEL].tolist()) for tags in pair)
            true, guessed = ({e[:2]: self._types[e.name] for e in own} for own in found)
            truth += [true.get(span, _NO_ENTITY) for span in true | guessed]
            guesses += [guessed.get(span, _NO_ENTITY) for span in true | guessed]
        loss = float(self.loss(outputs, targets)) * words if words else 0
        sums = {"words": words, "right": int((best == targets).sum()), "loss": loss}
        return sums | {"truth": truth, "guesses": guesses}

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        options = {"labels": [*self._types.values()] or [0], "average": "micro", "zero_division": 0}
        precision, recall, f1, _ = metric(
            "precision_recall_fscore_support", *_pairs(parts), **options
        )
        words, right, loss = (sum(p[key] for p in parts) for key in ("words", "right", "loss"))
        scores = {"f1": float(f1), "precision": float(precision), "recall": float(recall)}
        return scores | {"accuracy": right / max(1, words), "loss": loss / max(1, words)}

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        (truth, guesses), scores = _pairs(parts), self.summarize(parts, sizes)
        each = zip(
            self._types.items(), by_class(truth, guesses, len(self._types) or 1), strict=False
        )
        types = [
            {"name": name, "entities": truth.count(n), **own}
            for (name, n), own in each
            if n in truth or n in guesses
        ]
        text = class_table("type", types, ("entities", "precision", "recall", "f1"))
        count, words = sum(sizes), sum(part["words"] for part in parts)
        data = {**scores, "images": count, "words": words, "classes": types}
        return f"{text}\n\n{in_a_line(scores)} on {count:,} sentences with {words:,} words", data

    def entities(self, tags: Sequence[int]) -> list[Entity]:
        """An inside tag with nothing to continue begins an entity, so IOB1 needs no rule."""
        found, is_open = list[Entity](), False
        for at, (prefix, name) in enumerate(self._parsed[tag] for tag in tags):
            if is_open and prefix in "IMEL" and found[-1].name == name:
                found[-1] = found[-1]._replace(stop=at + 1)
            elif prefix != "O":
                found.append(Entity(at, at + 1, name))
            is_open = prefix in "BIM"
        return found

    @cached_property
    def _parsed(self) -> list[tuple[str, str]]:
        """Return each tag's prefix and type. With a plain tag, each word is an entity."""
        tags = self.classes or ()
        if {"B", "I"} <= {*tags} <= {*"BIESLUMO"}:
            return [(tag, "entity") for tag in tags]
        matches = [_PREFIXED.fullmatch(tag) for tag in tags]
        has_prefixes = sum(map(bool, matches)) >= len({*tags} - {"O", "o"}) / 2
        outside = ("O", "o") if has_prefixes else ("O",)
        return [
            (found[1].upper(), found[2])
            if found and has_prefixes
            else ("O" if tag in outside else "S", tag)
            for tag, found in zip(tags, matches, strict=True)
        ]

    @cached_property
    def _types(self) -> dict[str, int]:
        names = dict.fromkeys(name for prefix, name in self._parsed if prefix != "O")
        return {name: number for number, name in enumerate(names)}


class _Window(NamedTuple):
    sentence: int
    ids: list[int]
    firsts: list[int]
    """These positions give the next words' tags."""


class EntityFinder(TaggingTask):
    """A batch's targets are its `Sentence`s. A long one is read in windows that overlap, so that
    each word has a context on both sides, and none is cut off."""

    def __init__(self, classes: Sequence[str] | None, encoder: WordEncoder) -> None:
        super().__init__(classes)
        self._encoder = encoder

    def infer(self, model: Callable[..., Any], batch: Batch) -> list[tuple[Sentence, Tensor]]:
        """Return each sentence with the probabilities for those of its words that have a token."""
        windows = [w for n, one in enumerate(batch.targets) for w in self._windows(n, one)]
        size = max(1, _TOKENS_AT_ONCE // max((len(one.ids) for one in windows), default=1))
        rows = [[torch.zeros(0, len(self.classes or ()))] for _ in batch.targets]
        for part in (windows[at : at + size] for at in range(0, len(windows), size)):
            inputs = self._encoder.inputs([one.ids for one in part])
            logits = self.token_logits(model(**inputs), inputs["input_ids"].shape[1]).cpu()
            for window, own in zip(part, logits, strict=True):
                rows[window.sentence].append(own[window.firsts].softmax(1))
        return list(zip(batch.targets, map(torch.cat, rows), strict=True))

    def predict(self, outputs: Any, threshold: float) -> list[list[Label]]:
        """An entity's score is the mean of its words'."""
        found = []
        for sentence, probabilities in outputs:
            scores, tags = probabilities.max(1)
            words, labels = [sentence.words[word] for word in sentence.firsts], []
            for start, stop, name in self.entities(tags.tolist()):
                if (score := float(scores[start:stop].mean())) > threshold:
                    labels.append(Label(name, score, (words[start][0], words[stop - 1][1])))
            found.append(labels)
        return found

    def _windows(self, number: int, sentence: Sentence) -> Iterator[_Window]:
        room, body = self._encoder.room(sentence), sentence.body
        waiting, margin = list(sentence.firsts.values())[::-1], room // 4
        while waiting:
            start = max(body.start, min(waiting[-1] - margin, body.stop - room))
            ids, kept = self._encoder.window(sentence, start)
            stop, firsts = kept.stop - (margin if kept.stop < body.stop else 0), []
            while waiting and waiting[-1] < stop:
                firsts.append(waiting.pop() - start + body.start)
            yield _Window(number, ids, firsts)


def _pairs(parts: Sequence[Any]) -> tuple[list[int], list[int]]:
    """scikit-learn takes no empty lists, and a span that neither side has changes no score."""
    return [*joined(parts, "truth"), _NO_ENTITY], [*joined(parts, "guesses"), _NO_ENTITY]
