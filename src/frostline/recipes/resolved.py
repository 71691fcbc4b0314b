"""Write out the recipe that a run keeps, with every override and choice in it. It can then train
again, and its weights can be used without the data."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlkit

from frostline.errors import FormatError
from frostline.recipes.document import Document, Table
from frostline.recipes.generation import chat_template
from frostline.recipes.model import PreparedModel
from frostline.recipes.networks import source_of
from frostline.recipes.preprocessing import IMAGE_KEYS
from frostline.recipes.recipe import FORMAT, Recipe
from frostline.recipes.rules import KINDS
from frostline.recipes.sections import SECTIONS
from frostline.sources.registry import RUN_RECIPE
from frostline.sources.user_code import REFERENCE, relocated

_ALWAYS = ("batch", "accumulate", "seed", "loss", "precision")
_DECISIVE = {"train": ("batch", "accumulate", "task", "loss", "label_smoothing", "class_weights")}
_MAY_MOVE = ("train", "valid", "inputs", "target", "split_column")
"""These only say where the samples are, and the fingerprint says whether they are the same."""


def resolve(recipe: Recipe, prepared: PreparedModel | None) -> dict[str, Any]:
    """`prepared` is None for a network that trains by its own file."""
    found: dict[str, Any] = {"format": FORMAT, "root": str(recipe.document.folder.resolve())}
    found |= {name: {} for name in SECTIONS} | with_moved_paths(recipe, str)
    keys = [key for key in _ALWAYS if key != "loss" or not recipe.train.task]
    found["train"] |= {key: getattr(recipe.train, key) for key in (keys if prepared else ["seed"])}
    if prepared and prepared.model.base and prepared.model.base.revision:
        found["model"]["revision"] = prepared.model.base.revision
    if recipe.declines_adapter or (prepared and prepared.task.head == "language"):
        found.setdefault("adapter", False)
    if prepared:
        collator, classes, data = prepared.collator, prepared.task.classes, found["data"]
        if data.get("split_column") == "":  # Beside a fingerprint, that is the default.
            del data["split_column"]
        data |= {"seed": recipe.data.seed, "fingerprint": recipe.data.fingerprint}
        data |= collator.images.as_keys() if collator.images else {}
        if collator.tokens:
            data["tokens"] = collator.tokens
            data["padding"] = "longest" if collator.pads_to_longest else "fixed"
        if template := chat_template(recipe):
            data["chat_template"] = template
        data |= {"classes": list(classes)} if classes else {}
    return {name: value for name, value in found.items() if value != {} or name in KINDS}


def with_moved_paths(recipe: Recipe, move: Callable[[Path], str]) -> dict[str, Any]:
    """Return a copy of the recipe's tables, with `move(path)` for each path of a model or data."""
    found = copy.deepcopy(dict(recipe.document.top.without("format", "root").values))
    if source := source_of(recipe):
        found["model"]["source"] = source.relocated(move)
    for name, key in (("model", "weights"), ("data", "train"), ("data", "valid")):
        if REFERENCE.fullmatch(text := recipe[name].values.get(key, "")):
            found[name][key] = relocated(text, recipe.document.folder, move)
        elif text:
            found[name][key] = move(recipe[name].path(key).resolve())
    return found


def as_text(resolved: dict[str, Any]) -> bytes:
    return tomlkit.dumps(resolved).encode(errors="replace")


def kept_padding(data: Table) -> dict[str, str]:
    """Return the key by which a run pads any texts. One that does not say has one length."""
    return {"padding": data.get("padding", str, "fixed")} if "tokens" in data else {}


def kept_reading(folder: Path) -> dict[str, Any]:
    """Return the keys of [data] by which the run in this folder reads its samples, if there is
    one. A `split_column` of "" says that no column split its table."""
    if not (folder / RUN_RECIPE).is_file():
        return {}
    data = Document.read(folder / RUN_RECIPE).top.table("data")
    return {
        **kept_padding(data),
        **{key: data.values[key] for key in IMAGE_KEYS if key in data},
        "split_column": data.get("split_column", str, ""),
        "classes": list(data.get("classes", tuple, ())),
    }


def require_same(folder: Path, resolved: bytes) -> None:
    """Refuse to resume after a change that the model's layers and the rules do not show."""
    if not (folder / RUN_RECIPE).is_file():
        return
    kept, now = Document.read(folder / RUN_RECIPE), tomlkit.loads(resolved.decode()).unwrap()
    before = kept.data
    before.get("data", {}).update(kept_padding(kept.top.table("data")))
    changes = [
        "the data has other samples"
        if key == "fingerprint"
        else f"{name}.{key} was {old.get(key, 'absent')} and is {new.get(key, 'absent')}"
        for name in ("data", "augment", "train")
        for old, new in [(before.get(name, {}), now.get(name, {}))]
        for key in _DECISIVE.get(name, old | new)
        if key not in _MAY_MOVE and old.get(key) != new.get(key)
    ]
    if changes:
        raise FormatError(
            f"{folder}: cannot resume, because this is not the run that it holds: "
            f"{'; '.join(change[:200] for change in changes)}. Undo the change, or start a new run."
        )
