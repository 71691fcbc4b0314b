"""Encode every sample before training, for a task with a label for each token: count those that
are cut, and drop those that are left without a label."""

from typing import NamedTuple

import numpy as np

from frostline.codecs.error_list import ErrorList
from frostline.data.datasets.indexed import IndexedDataset
from frostline.data.transforms.tokens import NO_LABEL, TokenEncoder
from frostline.errors import FormatError, warn

_MOST_FAULTS = 20


class TokenCounts(NamedTuple):
    tokens: int
    labelled: int
    cut: int
    dropped: int


def with_labels(
    encoder: TokenEncoder, dataset: IndexedDataset, limit: int | None
) -> tuple[IndexedDataset, TokenCounts]:
    """Return the samples that have a label, and warn of the others. `limit` is the model's."""
    sizes, errors, faults = np.zeros((len(dataset), 3), np.int64), ErrorList(), 0
    for position, key in enumerate(map(int, dataset.keys)):
        sample = dataset.read(key)
        try:
            ids, labels, is_cut = encoder.checked(*sample)
        except FormatError as cause:
            errors.add(f"{dataset.name(key)}: {cause}")
            if (faults := faults + 1) == _MOST_FAULTS:
                break
        else:
            sizes[position] = len(ids), len(labels) - labels.count(NO_LABEL), is_cut
    errors.require_none()
    cut, empty = np.flatnonzero(sizes[:, 2]), np.flatnonzero(sizes[:, 1] == 0)
    has_room = encoder.length < (limit or np.inf)
    remedy = "To read more, raise data.tokens." if has_room else "The model takes no more."
    cutting = f"cut to {encoder.length:,} tokens"
    if len(empty) == len(dataset):
        why = f" once it is {cutting}. {remedy}" if len(cut) else ". Check that it has answers."
        raise FormatError(f"{dataset.source}: no sample has a token to learn{why}")
    if len(cut):
        warn(f"{_share(dataset, cut, cutting)} {remedy}")
    if len(empty):
        warn(_share(dataset, empty, "dropped, for having no token to learn"))
    kept = np.flatnonzero(sizes[:, 1])
    tokens, labelled, _ = sizes[kept].sum(0).tolist()
    return dataset.subset(kept), TokenCounts(tokens, labelled, len(cut), len(empty))


def _share(dataset: IndexedDataset, positions: np.ndarray, what: str) -> str:
    verb, at = ("is", "at") if len(positions) == 1 else ("are", "the first at")
    first = dataset.name(int(dataset.keys[positions[0]]))
    share = f"{len(positions):,} of {len(dataset):,} samples"
    return f"{dataset.source}: {share} {verb} {what}, {at} {first}."
