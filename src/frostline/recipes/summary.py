"""Say what was understood of the data, and warn of texts that are cut or empty."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from frostline.codecs.columns import printable
from frostline.data.datasets.indexed import LABEL_SETS, WORDS, IndexedDataset
from frostline.data.datasets.table_inputs import is_text
from frostline.data.datasets.torch_dataset import is_image
from frostline.data.transforms.language import LanguageEncoder
from frostline.errors import some, warn
from frostline.recipes.datasets import Splits
from frostline.recipes.labelled_tokens import TokenCounts
from frostline.recipes.model import PreparedModel
from frostline.recipes.recipe import Recipe
from frostline.run.samples import spread
from frostline.tasks.regression import RegressionTask

_MOST_TOKENIZED, _TEXTS_AT_ONCE = 50_000, 256
_SPECIAL_TOKENS, _CHARACTERS_FOR_A_TOKEN = 8, 16


class TextCounts(NamedTuple):
    cut: int
    empty: int
    is_exact: bool = True
    """If not, `cut` is estimated from a sample."""


def understood(
    recipe: Recipe, prepared: PreparedModel, splits: Splits, counts: Sequence[TokenCounts] = ()
) -> tuple[list[str], dict[str, Any]]:
    """Return a few lines, and the same facts for `check --json`."""
    train, valid, classes, split = splits
    task, columns = recipe.train.task or ("classify" if classes else "regress"), train.columns
    facts: dict[str, Any] = {"task": task, "classes": classes and list(classes)}
    facts |= {"train_samples": len(train), "valid_samples": len(valid or ()), "split": split}
    facts |= {"inputs": columns and list(columns.inputs), "target": columns and columns.target}
    lines = [f"Task: {task}{_inputs(train)}{_targets(train, classes)}.", _sets(splits)]
    lines = list(map(printable, lines))
    if isinstance(prepared.task, RegressionTask) and (scale := prepared.task.scale):
        mean, std = (some(f"{value:g}" for value in own) for own in scale)
        lines.append(f"Targets: standardised for the loss (mean {mean}; deviation {std}).")
    if encoder := prepared.collator.encoder:
        cut, dropped = sum(one.cut for one in counts), sum(one.dropped for one in counts)
        lines.append(
            f"Tokens: {counts[0].labelled:,} to learn, among {counts[0].tokens:,} that are read. "
            f"{cut:,} samples cut to {encoder.length:,} tokens, and {dropped:,} dropped."
        )
        lines += _prompting(encoder) if isinstance(encoder, LanguageEncoder) else []
        facts |= {"labelled_tokens": counts[0].labelled, "cut_texts": cut, "dropped": dropped}
        pieces = encoder.marked(*train.read(int(train.keys[0])))
        facts["sample"] = [{"text": text, "trained": is_trained} for text, is_trained in pieces]
    elif tokens := prepared.collator.tokens:
        texts = [check_texts(prepared, one) for one in (train, valid) if one]
        cut, empty = sum(one.cut for one in texts), sum(one.empty for one in texts)
        about = "" if all(one.is_exact for one in texts) else "about "
        lines.append(f"Texts: {about}{cut:,} cut to {tokens:,} tokens, and {empty:,} empty.")
        facts |= {"cut_texts": cut, "empty_texts": empty}
    return lines, facts


def marked_sample(facts: Mapping[str, Any]) -> list[str]:
    """Return lines that show a sample as the model reads it, if the facts have one."""
    if not (pieces := facts.get("sample")):
        return []
    text = "".join(f"[[{one['text']}]]" if one["trained"] else one["text"] for one in pieces)
    lines = (f"  | {printable(line)}" for line in text.split("\n"))
    return ["The first sample, with the part that is trained on in [[ ]]:", *lines]


def _prompting(encoder: LanguageEncoder) -> list[str]:
    if encoder.continues_texts:
        return []
    if not encoder.template:
        return ["Prompts: as they are, with no chat template."]
    if encoder.template.end_id is None:
        warn("The chat template ends an answer with no special token, so answers may never stop.")
    return ["Prompts: through the chat template."]


def check_texts(prepared: PreparedModel, dataset: IndexedDataset) -> TextCounts:
    """Count the texts that are cut or empty, and warn of them. A token has at least one byte, so
    only texts with more bytes than the limit has tokens are put through the tokenizer: all of
    the longest, and a sample of the rest if there are very many."""
    if not (tokens := prepared.collator.tokens) or prepared.collator.encoder:
        return TextCounts(0, 0)
    empty, sizes = array("q"), array("q")
    for key in map(int, dataset.keys):
        if not all(map(str.strip, parts := _parts(dataset.read(key)[0]))):
            empty.append(key)
        sizes.append(sum(len(part.encode(errors="replace")) for part in parts))
    longest_first = dataset.keys[np.argsort(sizes, kind="stable")[::-1]]
    long = longest_first[: np.count_nonzero(np.asarray(sizes) + _SPECIAL_TOKENS > tokens)]
    cut, count = list[int](), 0
    for keys in filter(len, (long[:_MOST_TOKENIZED], long[_MOST_TOKENIZED:])):
        tried = keys[spread(len(keys), _MOST_TOKENIZED)].tolist()
        cut += (found := list(_cut(prepared.model.tokenizer, dataset, tried, tokens)))
        count += round(len(found) * len(keys) / len(tried))
    counts = TextCounts(count, len(empty), len(long) <= 2 * _MOST_TOKENIZED)
    if cut:
        has_room = tokens < prepared.model.tokenizer.model_max_length
        warn(
            f"{dataset.source}: {'' if counts.is_exact else 'about '}{_share(counts.cut, dataset)} "
            f"cut to {tokens:,} tokens{_examples(dataset, cut)}. "
            + ("To read more, raise data.tokens." if has_room else "The model takes no more.")
        )
    if empty:
        warn(
            f"{dataset.source}: {_share(len(empty), dataset)} empty{_examples(dataset, empty)}. "
            "Such samples are used as they are, so fill them in or remove them."
        )
    return counts


def _cut(
    tokenizer: Any, dataset: IndexedDataset, keys: Sequence[int], tokens: int
) -> Iterator[int]:
    """Yield the keys of the texts that are cut. A long text's start is usually proof enough."""
    most, waiting = tokens * _CHARACTERS_FOR_A_TOKEN, iter(keys)

    def are_cut(texts: list[list[str]]) -> list[bool]:
        found = tokenizer(
            *map(list, zip(*texts, strict=True)), truncation=True, max_length=tokens + 1
        )
        return [len(own) > tokens for own in found["input_ids"]]

    while batch := list(islice(waiting, _TEXTS_AT_ONCE)):
        starts = [[part[:most] for part in _parts(dataset.read(key)[0])] for key in batch]
        for key, start, is_cut in zip(batch, starts, are_cut(starts), strict=True):
            if is_cut or (most in map(len, start) and are_cut([_parts(dataset.read(key)[0])])[0]):
                yield key


def _parts(text: Any) -> list[str]:
    return [*map(str, text if isinstance(text, tuple) else [text])]


def _share(count: int, dataset: IndexedDataset) -> str:
    return f"{count:,} of {len(dataset):,} texts {'is' if count == 1 else 'are'}"


def _examples(dataset: IndexedDataset, keys: Sequence[int]) -> str:
    return f", {'at' if len(keys) == 1 else 'the first at'} {dataset.name(min(keys))}"


def _inputs(train: IndexedDataset) -> str:
    first = train.read(int(train.keys[0]))[0]
    texts = "texts" if isinstance(first, str) else "pairs of texts"
    kind = "pictures" if is_image(first) else texts if is_text(first) else "samples"
    kind = kind if train.kind in (None, LABEL_SETS) else str(train.kind)
    names = " and ".join(f'"{name}"' for name in train.columns.inputs) if train.columns else ""
    return f", from the {kind} in {names}" if names else f", from {kind}"


def _targets(train: IndexedDataset, classes: Sequence[str] | None) -> str:
    targets = (train.columns.targets or [train.columns.target or ""]) if train.columns else []
    column = " in " + some(f'"{name}"' for name in targets) if targets else ""
    if classes:
        names = some((repr(name[:40])[1:-1] for name in classes), 6)
        unit = {LABEL_SETS: "labels", WORDS: "tags"}.get(train.kind or "", "classes")
        return f" to {len(classes):,} {unit}{column}: {names}"
    if train.values is None:
        return f" to the answers{column}" if train.columns and train.columns.target else ""
    spans = (f"{own.min():g} to {own.max():g}" for own in np.atleast_2d(train.values.T))
    return f" to the numbers{column}, which run from {some(spans)}"


def _sets(splits: Splits) -> str:
    train, valid, _, split = splits
    text = f"Data: {len(train):,} samples to train on from {train.source}, and "
    if not valid:
        return f"{text}none to validate on."
    how = f" from {valid.source}" if split is None else ", held out by a seeded split"
    return f"{text}{len(valid):,} to validate on{how}."
