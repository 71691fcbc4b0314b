"""Prepare the config and the tokenizer of a transformers model that is to tag words."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from frostline.errors import FormatError
from frostline.sources.hf_files import ModelFiles, labels_of, set_labels
from frostline.sources.padding import choose_pad_token


def known_tags(config: Any) -> list[str]:
    is_tagger = any(name.endswith("ForTokenClassification") for name in config.architectures or ())
    return labels_of(config) if is_tagger else []


@torch.no_grad()
def fit_head(layer: nn.Linear, tags: Sequence[str], before: Sequence[str]) -> None:
    """A head of the right size is kept if it is for the same tags, in whichever order."""
    if sorted(tags) != sorted(before):
        layer.reset_parameters()
        return
    for tensor in layer.parameters():
        tensor.copy_(tensor[[before.index(tag) for tag in tags]])


def configure(hf: Any, files: ModelFiles, config: Any, tags: Sequence[str]) -> Any:
    """Give the config these tags, and return the tokenizer. One that works on bytes is told to put
    a blank before the first word too, since a word is another token without it."""
    if type(config) not in hf.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise FormatError(
            f"{files.name} is a {config.model_type} model, which cannot tag words. Use a text "
            "encoder, such as BERT."
        )
    set_labels(config, tags)
    tokenizer = files.tokenizer(hf)
    splitter = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    if getattr(splitter, "add_prefix_space", None) is False:
        splitter.add_prefix_space = tokenizer.add_prefix_space = True  # type: ignore[union-attr]
        tokenizer.init_kwargs["add_prefix_space"] = True
    choose_pad_token(tokenizer, config)
    return tokenizer
