"""The recipe that a run keeps: with every override and choice written out, so that it can train
again, and so that its weights can be used without the data."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomlkit

from frostline.errors import FormatError
from frostline.formats.naming import KEPT, REFERENCE
from frostline.formats.recipes import networks
from frostline.formats.recipes.assembly import Assembly, hub_name
from frostline.formats.recipes.document import Document
from frostline.formats.recipes.recipe import FORMAT, Recipe
from frostline.formats.recipes.sections import SECTIONS

_ALWAYS = ("batch", "accumulate", "seed", "loss", "precision")
_DECISIVE = {"train": ("batch", "accumulate", "loss", "label_smoothing")}
_MAY_MOVE = ("train", "valid")


def resolve(recipe: Recipe, assembly: Assembly | None) -> dict[str, Any]:
    """`assembly` is None for a network that trains by its own file."""
    found: dict[str, Any] = {"format": FORMAT, "root": str(recipe.document.folder.resolve())}
    found |= {name: {} for name in SECTIONS}
    found |= copy.deepcopy(dict(recipe.document.top.without("format", "root").values))
    if recipe.model.source is not None:
        found["model"]["source"] = str(networks.file_of(recipe) or hub_name(recipe))
    for name, key in (
        ("model", "source"),
        ("model", "weights"),
        ("data", "train"),
        ("data", "valid"),
    ):
        if (text := found[name].get(key)) is not None:
            found[name][key] = _absolute(recipe, name, key, text)
    found["train"] |= {
        key: getattr(recipe.train, key) for key in (_ALWAYS if assembly else ["seed"])
    }
    if assembly:
        pictures, data = assembly.encoding.pictures, found["data"]
        data |= {"seed": recipe.data.seed, "fingerprint": recipe.data.fingerprint} | (
            asdict(pictures) if pictures else {}
        )
        data |= {"tokens": assembly.tokens} if assembly.tokens else {}
        data |= {"classes": list(assembly.classes)} if assembly.classes else {}
    return {name: value for name, value in found.items() if value != {}}


def as_text(resolved: dict[str, Any]) -> bytes:
    return tomlkit.dumps(resolved).encode(errors="replace")


def require_same(folder: Path, resolved: bytes) -> None:
    """Of what the model's layers and the rules do not show."""
    if not (folder / KEPT).is_file():
        return
    before, now = Document.read(folder / KEPT).data, tomlkit.loads(resolved.decode()).unwrap()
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


def _absolute(recipe: Recipe, name: str, key: str, text: str) -> str:
    if parts := REFERENCE.fullmatch(text):
        is_file = parts[1].endswith(".py")
        return f"{recipe[name].path(key, parts[1]).resolve()}:{parts[2]}" if is_file else text
    return text if key == "source" else str(recipe[name].path(key).resolve())
