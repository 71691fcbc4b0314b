"""Choose how samples become input: by the recipe's keys, else by the model, else by the data."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from frostline.data.datasets.chats import Chat
from frostline.data.datasets.indexed import WORDS, IndexedDataset
from frostline.data.datasets.table_inputs import is_text
from frostline.data.datasets.torch_dataset import is_image
from frostline.data.loader import Collator
from frostline.data.transforms.images import Augmentation, ImagePreprocessor
from frostline.data.transforms.processors import processor_of
from frostline.data.transforms.tokens import TokenEncoder
from frostline.errors import FormatError, warn
from frostline.recipes.generation import language_encoder
from frostline.recipes.recipe import Recipe
from frostline.recipes.tagging import word_encoder
from frostline.run.samples import spread
from frostline.sources.base import Model
from frostline.tasks.base import Task

IMAGE_KEYS = tuple(field.name for field in fields(ImagePreprocessor))
TEXT_KEYS = "tokens", "padding", "layout", "chat_template"
_SCALING_KEYS = "size", "crop", "stretch", "interpolation"
_LARGEST_AS_IT_IS, _MOST_TOKENS = 256, 128


def collator_for(
    recipe: Recipe, model: Model | None, train: IndexedDataset | None, task: Task
) -> Collator:
    """Without data, the model says what it takes."""
    table, tokenizer = recipe["data"], model and model.tokenizer
    samples = [train.read(int(train.keys[at]))[0] for at in spread(len(train))] if train else []
    are_texts = is_text(samples[0]) or isinstance(samples[0], Chat) if samples else bool(tokenizer)
    are_words = train.kind == WORDS if train else task.head == "token"
    if are_words != (task.head == "token"):
        has = "has" if are_words else "does not have"
        raise recipe["train"].error(
            "task", f"this task does not suit the data, which {has} words with tags. Remove it."
        )
    are_texts |= are_words
    are_images = is_image(samples[0]) if samples else not tokenizer
    if not are_images:
        given = [(table, key) for key in IMAGE_KEYS if key in table]
        given += [(recipe["augment"], key) for key in recipe["augment"].values if key != "views"]
        for holder, key in given:
            raise holder.error(key, f"{key} is for pictures, which this data does not give.")
    for key in TEXT_KEYS:
        if key in table and not are_texts:
            raise table.error(key, f"{key} is for texts, which this data does not give.")
    if (are_texts and not tokenizer) or (are_images and tokenizer):
        has, takes = ("texts", "hf:NAME of a text model") if are_texts else ("pictures", "another")
        if train and train.columns:
            takes += f', or choose another column than "{train.columns.inputs[0]}" with --inputs'
        raise table.error(
            "train", f"this data has {has}, which the model cannot take. Use {takes}."
        )
    for key in ("layout", "chat_template"):
        if key in table and task.head != "language":
            raise table.error(key, f"{key} is only for the task generate. Remove it.")
    if task.head != "sample":
        if not (are_texts and model):
            raise recipe["train"].error("task", "this task needs texts, and a model for them.")
        if recipe.data.padding == "fixed":
            raise table.error("padding", "for this task, a batch is padded to its longest sample.")
        encoder: TokenEncoder = (
            word_encoder(recipe, model, task.classes or ())
            if are_words
            else language_encoder(recipe, model, recipe.data.layout)
        )
        return Collator(encoder=encoder, tokens=encoder.length, pads_to_longest=True)
    if are_texts and model:
        return _texts(recipe, model, train)
    return Collator(_images(recipe, model, samples) if are_images else None)


def augmentation(recipe: Recipe, collator: Collator) -> Augmentation | None:
    """Return the recipe's augmentation, or None if that would change nothing."""
    if collator.images is None:
        return None
    plain = Augmentation(size=collator.images.size)
    asked = replace(plain, **{k: v for k, v in vars(recipe.augment).items() if k != "views"})
    return None if asked == plain else asked


def _texts(recipe: Recipe, model: Model, train: IndexedDataset | None) -> Collator:
    """Return a collator that pads all texts to one length, until it is told otherwise."""
    tokenizer, vocabulary = model.tokenizer, model.vocabulary or math.inf
    length, most = recipe.data.tokens, tokenizer.model_max_length
    if length is None:
        texts = (
            [train.read(int(train.keys[at]))[0] for at in spread(len(train), 2000)] if train else []
        )
        lengths = [len(tokenizer([text], truncation=True)["input_ids"][0]) for text in texts]
        length = min(_MOST_TOKENS, most, -(-max(lengths, default=_MOST_TOKENS) // 8) * 8)
    if length > most:
        raise recipe["data"].error("tokens", f"this model takes at most {most} tokens.")
    may_refuse = len(tokenizer) > vocabulary
    return Collator(tokenize=encoder(model, length), tokens=length, may_refuse=may_refuse)


def encoder(model: Model, length: int) -> Callable[[list[str], bool], dict[str, Tensor]]:
    """Return a collator's `tokenize`, which cuts texts to this length."""
    tokenizer, vocabulary = model.tokenizer, model.vocabulary or math.inf

    def encode(texts: list[str], to_longest: bool) -> dict[str, Tensor]:
        padding = "longest" if to_longest else "max_length"
        cut = {"truncation": True, "max_length": length}
        batch = dict(tokenizer(texts, padding=padding, **cut, return_tensors="pt"))
        if to_longest and not batch["input_ids"].numel():  # All of the texts are empty.
            return encode(texts, False)
        if (highest := int(batch["input_ids"].max())) >= vocabulary:
            raise FormatError(
                f'a text has the token "{tokenizer.convert_ids_to_tokens(highest)}", which is '
                f"number {highest} of the tokenizer, but the model has embeddings for only "
                f"{vocabulary} tokens. Call resize_token_embeddings(), and save the model again."
            )
        return batch

    return encode


def _images(recipe: Recipe, model: Model | None, samples: list[Any]) -> ImagePreprocessor:
    given = {k: v for k in IMAGE_KEYS if (v := getattr(recipe.data, k)) is not None}
    if isinstance(given.get("size"), int):
        given["size"] = given["size"], given["size"]
    own = _pretraining(recipe, model, given) if model else None
    if own is None:
        own, sizes = ImagePreprocessor(), {pixels.shape[:2] for pixels in samples}
        own = replace(own, channels=max((pixels.shape[2] for pixels in samples), default=3))
        if len(sizes) == 1 and max(size := sizes.pop()) <= _LARGEST_AS_IT_IS:
            own = replace(own, size=size)
    modules = model.module.modules() if model else ()
    first = next((m.in_channels for m in modules if isinstance(m, nn.Conv2d)), None)
    channels = given.setdefault("channels", first if first in (1, 3) else own.channels)
    for key in ("mean", "std"):
        values = tuple(np.atleast_1d(given.get(key, getattr(own, key))).astype(float).tolist())
        if len(values) not in (1, channels) and key in given:
            raise recipe["data"].error(key, f"{key} needs one number, or {channels}.")
        given[key] = values if len(values) in (1, channels) else (sum(values) / len(values),)
    images = replace(own, **given)
    if given.get("processor"):
        with recipe["data"].blaming("processor"):
            size = processor_of(images.processor).size
            if size != images.size:
                raise FormatError(
                    f"this processor gives pictures of {size[1]} x {size[0]}, which is not "
                    'data.size. For another size, set processor = "".'
                )
    return images


def _pretraining(recipe: Recipe, model: Model, given: dict[str, Any]) -> ImagePreprocessor | None:
    """Return the model's own preprocessing. A run's recipe has every key, and takes none of it."""
    if given.keys() >= ImagePreprocessor().as_keys().keys():
        return None
    with recipe["model"].running("source", "reading the model's preprocessing"):
        own = model.read_images(given) if model.read_images else model.images
    changed = [
        key for key in _SCALING_KEYS if key in given and own and given[key] != getattr(own, key)
    ]
    if own and own.processor and changed:
        warn(
            f"data.{changed[0]} replaces the way in which the model's own image processor scales "
            "and cuts. Pictures are prepared by data.size, crop, stretch and interpolation instead."
        )
        return replace(own, processor="")
    return own
