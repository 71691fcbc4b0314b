"""Set a recipe's tagger up: how it reads words, and how it finds the entities of a text."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path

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
from frostline.tasks.tagging import EntityFinder

_MOST_TOKENS = 512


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
