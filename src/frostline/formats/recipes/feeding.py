"""Passes over a training set, each in an order of its own.

Every update has the same number of samples, so a pass's last one is filled from its first.
"""

from functools import lru_cache

import numpy as np

from frostline.data.labelled.examples import Numbers
from frostline.data.labelled.loading import Loader
from frostline.engine.executor import Inputs
from frostline.formats.recipes.recipe import Recipe
from frostline.run.feeds import Batch, Drawn


def epoch_length(recipe: Recipe, samples: int) -> int:
    return -(-samples // (recipe.train.batch * recipe.train.accumulate))


def feed(recipe: Recipe, loader: Loader, workers: int) -> Drawn:
    examples, views, train = loader.examples, recipe.augment.views, recipe.train
    count, samples = len(examples), train.batch * train.accumulate
    length, is_fixed = epoch_length(recipe, count), loader.is_fixed()

    @lru_cache(maxsize=2)
    def order(epoch: int) -> Numbers:
        return np.resize(
            np.random.default_rng([train.seed, epoch]).permutation(count), length * samples
        )

    def make(step: int, places: range) -> Batch:
        epoch, within = divmod(step, length)
        positions = order(epoch)[within * samples :][places.start : places.stop].tolist()
        inputs, targets = loader.batch(positions, epoch % views if views else epoch)
        origin = f"the batch of {examples.name(int(examples.keys[positions[0]]))}"
        return Batch(Inputs.of(inputs), targets, len(positions), origin)

    return Drawn(
        with_replacement=False,
        make=make,
        samples=samples,
        batch=train.batch,
        workers=workers if loader.allows_threads else 0,
        distinct=count if is_fixed else count * views if views else None,
    )
