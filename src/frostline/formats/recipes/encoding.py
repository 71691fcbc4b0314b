"""How samples become input: by the recipe's keys, else the model's own way, else the data's."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from frostline.data.labelled.datasets import is_picture
from frostline.data.labelled.examples import Examples
from frostline.data.labelled.loading import Encoding
from frostline.data.labelled.pictures import Augmentation, Preparation
from frostline.formats.recipes.model import Model
from frostline.formats.recipes.recipe import Recipe
from frostline.run.samples import spread

PICTURE_KEYS = tuple(field.name for field in fields(Preparation))
_LARGEST_AS_IT_IS, _MOST_TOKENS = 256, 128


def encoding_for(
    recipe: Recipe, model: Model | None, train: Examples | None
) -> tuple[Encoding, int | None]:
    """With the length of a text in tokens. Without data, the model says what it takes."""
    table, tokenizer = recipe["data"], model and model.tokenizer
    some = [train.read(int(train.keys[at]))[0] for at in spread(len(train))] if train else []
    are_texts = isinstance(some[0], str) if some else bool(tokenizer)
    are_pictures = is_picture(some[0]) if some else not tokenizer
    if not are_pictures:
        given = [(table, key) for key in PICTURE_KEYS if key in table]
        given += [(recipe["augment"], key) for key in recipe["augment"].values if key != "views"]
        for holder, key in given:
            raise holder.error(key, f"{key} is for pictures, which this data does not give.")
    if "tokens" in table and not are_texts:
        raise table.error("tokens", "tokens is for texts, which this data does not give.")
    if (are_texts and not tokenizer) or (are_pictures and tokenizer):
        has, takes = ("texts", "hf:NAME of a text model") if are_texts else ("pictures", "another")
        raise table.error(
            "train", f"this data has {has}, which the model cannot take. Use {takes}."
        )
    if are_texts:
        return _texts(recipe, tokenizer, train)
    return Encoding(_pictures(recipe, model, some) if are_pictures else None), None


def augmentation(recipe: Recipe) -> Augmentation | None:
    """None if it would change nothing."""
    asked = Augmentation(**{f.name: getattr(recipe.augment, f.name) for f in fields(Augmentation)})
    return None if asked == Augmentation() else asked


def _texts(recipe: Recipe, tokenizer: Any, train: Examples | None) -> tuple[Encoding, int]:
    """All have one length, so that a text's features do not depend on its batch, and the cache
    can serve it."""
    length, most = recipe.data.tokens, tokenizer.model_max_length
    if length is None:
        texts = (
            [train.read(int(train.keys[at]))[0] for at in spread(len(train), 2000)] if train else []
        )
        lengths = [len(tokenizer(text, truncation=True)["input_ids"]) for text in texts]
        length = min(_MOST_TOKENS, most, -(-max(lengths, default=_MOST_TOKENS) // 8) * 8)
    if length > most:
        raise recipe["data"].error("tokens", f"this model takes at most {most} tokens.")

    def encode(texts: list[str]) -> dict[str, Tensor]:
        fixed = {"padding": "max_length", "truncation": True, "max_length": length}
        return dict(tokenizer(texts, **fixed, return_tensors="pt"))

    return Encoding(texts=encode), length


def _pictures(recipe: Recipe, model: Model | None, some: list[Any]) -> Preparation:
    own = model.pictures if model else None
    if own is None:
        own, sizes = Preparation(), {pixels.shape[:2] for pixels in some}
        own = replace(own, channels=max((pixels.shape[2] for pixels in some), default=3))
        if len(sizes) == 1 and max(size := sizes.pop()) <= _LARGEST_AS_IT_IS:
            own = replace(own, size=size)
    modules = model.module.modules() if model else ()
    first = next((m.in_channels for m in modules if isinstance(m, nn.Conv2d)), None)
    given = {k: v for k in PICTURE_KEYS if (v := getattr(recipe.data, k)) is not None}
    channels = given.setdefault("channels", first if first in (1, 3) else own.channels)
    if isinstance(given.get("size"), int):
        given["size"] = given["size"], given["size"]
    for key in ("mean", "std"):
        values = tuple(np.atleast_1d(given.get(key, getattr(own, key))).astype(float).tolist())
        if len(values) not in (1, channels) and key in given:
            raise recipe["data"].error(key, f"{key} needs one number, or {channels}.")
        given[key] = values if len(values) in (1, channels) else (sum(values) / len(values),)
    return replace(own, **given)
