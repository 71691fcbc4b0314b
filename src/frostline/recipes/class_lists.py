"""Choose the classes of data that has a list of them for each sample, and their order."""

from frostline.data.datasets.indexed import WORDS, IndexedDataset
from frostline.errors import some, warn
from frostline.recipes.networks import source_of
from frostline.recipes.recipe import Recipe


def listed_classes(
    recipe: Recipe, train: IndexedDataset, valid: IndexedDataset | None
) -> list[str]:
    """A tagger that knows all of the tags keeps its own list, and so its head. A rare class may
    occur only in the validation set, where it then counts as missed."""
    classes = list(train.classes or ())
    is_named = valid and not valid.has_only_numbers_for(classes)
    more = [name for name in (valid and valid.classes) or () if is_named and name not in classes]
    if train.kind == WORDS:
        with recipe["model"].running("source", f"loading {recipe.model.source}"):
            own = source.known_tags() if (source := source_of(recipe)) else ()
        if {*classes, *more} <= {*own}:
            return list(own)
        if all(map(str.isdecimal, classes)):
            warn(
                f"{train.source}: its tags are numbers, so each word is scored as an entity of its "
                """own. Name them in order, as in --set 'data.classes=["O", "B-PER", "I-PER"]'."""
            )
    if valid and more:
        warn(f"{valid.source}: has {some(map(repr, more))}, which no training sample has.")
    return classes + more
