"""Set a recipe's tagger up: how it reads words, and how it finds the entities of a text."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.data.datasets.indexed import IndexedDataset
from frostline.data.pipeline import Batch, LoadBatch
from frostline.data.requests import Item
from frostline.data.transforms.words import Sentence, WordEncoder
from frostline.engine.executor import Inputs
from frostline.engine.managed import ManagedEngine
from frostline.errors import FormatError
from frostline.recipes.recipe import Recipe
from frostline.run.evaluation import predict
from frostline.run.samples import Sample, spread
from frostline.sources.base import Model
from frostline.tasks.base import Label
from frostline.tasks.tagging import TaggingTask

_MOST_TOKENS, _TOKENS_AT_ONCE = 512, 4096


def word_encoder(recipe: Recipe, model: Model, tags: Sequence[str]) -> WordEncoder:
    limit = model.token_limit
    length = recipe.data.tokens or min(_MOST_TOKENS, limit or _MOST_TOKENS)
    if limit and length > limit:
        raise recipe["data"].error("tokens", f"this model takes at most {limit} tokens.")
    if not getattr(model.tokenizer, "is_fast", False):
        raise recipe["model"].error(
            "source",
            "its tokenizer does not say where in a text its tokens are, which tagging needs. Use "
            "a model that has a tokenizer.json.",
        )
    return WordEncoder(model.tokenizer, length, model.vocabulary, tags)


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


def entity_batches(
    model: Model,
    tags: Sequence[str] | None,
    encoder: WordEncoder,
    items: Sequence[Item],
    tokens: int | None,
    size: int,
) -> tuple[EntityFinder, list[LoadBatch]]:
    """A window has `tokens` tokens, or else as many as the model takes."""
    limit, encoder = model.token_limit, copy.copy(encoder)
    if tokens and limit and tokens > limit:
        raise FormatError(f"--tokens {tokens}: this model takes at most {limit:,}. Give fewer.")
    encoder.length = tokens or max(encoder.length, min(_MOST_TOKENS, limit or _MOST_TOKENS))

    def load(part: Sequence[Item]) -> Batch:
        sentences = [encoder.sentence(item.words or str(item.text)) for item in part]
        for item, sentence in zip(part, sentences, strict=True):
            try:
                encoder.require_embeddings(sentence.ids)
            except FormatError as cause:
                raise FormatError(f"{item.place}: {cause}") from cause
        return _batch(sentences)

    batches = (partial(load, items[at : at + size]) for at in range(0, len(items), size))
    return EntityFinder(tags, encoder), list(batches)


def entity_samples(
    encoder: WordEncoder, dataset: IndexedDataset, engine: ManagedEngine
) -> list[Sample]:
    """Return a few sentences with their true and their predicted entities, for the report."""
    task, keys = EntityFinder(dataset.classes, encoder), dataset.keys[spread(len(dataset))].tolist()
    read = [dataset.read(key) for key in keys]
    sentences, samples = [encoder.sentence(words) for words, _ in read], []
    found = predict(task, _batch(sentences), engine, 0)
    for key, (words, tags), sentence, labels in zip(keys, read, sentences, found, strict=True):
        truth = [Label(f"{' '.join(words[a:b])} ({name})") for a, b, name in task.entities(tags)]
        guesses = [Label(f"{one.part_of(sentence.text)} ({one.name})", one.score) for one in labels]
        name = Path(dataset.name(key)).name
        samples.append(
            Sample(text=sentence.text, truth=truth, predictions=guesses, source=name, kind="set")
        )
    return samples


def _batch(sentences: Sequence[Sentence]) -> Batch:
    return Batch(Inputs((), {}), list(sentences), len(sentences))
