"""Turn samples into tokens with a label for each, and pad those into batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frostline.data.pipeline import Pair
from frostline.errors import FormatError

NO_LABEL = -100


class Encoded(NamedTuple):
    ids: Sequence[int]
    labels: Sequence[int]
    """Each is the target of the output at its position, or `NO_LABEL`."""
    is_cut: bool


class TokenEncoder(ABC):
    """Padding is on the right, and is masked by position, so any token can serve for it."""

    def __init__(self, tokenizer: Any, length: int, vocabulary: int | None) -> None:
        """Samples are cut to `length` tokens. The model has embeddings for `vocabulary` tokens."""
        self.tokenizer, self.length, self._vocabulary = tokenizer, length, vocabulary
        pad = tokenizer.pad_token_id
        self.pad_id: int = pad if pad in range(vocabulary or len(tokenizer)) else 0

    @abstractmethod
    def encode(self, sample: Any, target: Any) -> Encoded:
        """Raise a `FormatError`, without the sample's name, if it cannot be encoded."""

    @abstractmethod
    def examples(self) -> Pair:
        """Return two samples and their targets, for trying a model without any data."""

    def marked(self, sample: Any, target: Any) -> list[tuple[str, bool]]:
        """Return the sample in pieces as the model reads it, and whether each is trained on."""
        return []

    def checked(self, sample: Any, target: Any) -> Encoded:
        encoded = self.encode(sample, target)
        self.require_embeddings([*encoded.ids, *encoded.labels])
        return encoded

    def require_embeddings(self, ids: Sequence[int]) -> None:
        if self._vocabulary and (highest := max(ids, default=0)) >= self._vocabulary:
            raise FormatError(
                f'has the token "{self.tokenizer.convert_ids_to_tokens(highest)}". The tokenizer '
                f"has {len(self.tokenizer)} tokens, but the model has embeddings for only "
                f"{self._vocabulary}. Call resize_token_embeddings(), and save the model again."
            )

    def batch(self, samples: Sequence[Any], targets: Sequence[Any]) -> Pair:
        """Return the model's keyword arguments, and the labels."""
        encoded = [self.checked(*pair) for pair in zip(samples, targets, strict=True)]
        labels = padded([one.labels for one in encoded], NO_LABEL)
        return self.inputs([one.ids for one in encoded]), labels

    def inputs(self, rows: Sequence[Sequence[int]], on_left: bool = False) -> dict[str, Tensor]:
        mask = padded([[1] * len(row) for row in rows], 0, on_left)
        return {"input_ids": padded(rows, self.pad_id, on_left), "attention_mask": mask}


def padded(rows: Sequence[Sequence[int]], value: int, on_left: bool = False) -> Tensor:
    width = max(1, *map(len, rows))
    fills = ([value] * (width - len(row)) for row in rows)
    each = zip(rows, fills, strict=True)
    return torch.tensor([[*fill, *row] if on_left else [*row, *fill] for row, fill in each])
