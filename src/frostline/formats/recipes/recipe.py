"""Open a recipe, or make an empty one around a model's name, and check all of its keys."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.problems import Problems
from frostline.codecs.toml import parse_value
from frostline.errors import FormatError
from frostline.formats.naming import HUBS, KEPT, REFERENCE, is_model_name, is_network
from frostline.formats.recipes import rules
from frostline.formats.recipes.document import Document, Table, keywords_of
from frostline.formats.recipes.lengths import Span
from frostline.formats.recipes.sections import (
    SECTIONS,
    AugmentKeys,
    DataKeys,
    ModelKeys,
    TrainKeys,
)

FORMAT = 1
_TOP = ("format", "root", *SECTIONS, "layers", *rules.KINDS)
_HOMES = dict.fromkeys(("optimizer", "lr", "schedule", "weight_decay"), "[[optimize]]")
_HOMES |= {key: f"[{name}]" for name, keys in SECTIONS.items() for key in keywords_of(keys)}
_OF_A_CHOICE = re.compile(r"(optimize|multiply|on_thaw)\b|freeze\.\d")
"""Any other rule is a plan of the user's own."""
_PATHS = ("data", "data.train", "data.valid", "model", "model.source", "model.weights")


class Change(NamedTuple):
    key: str
    value: Any
    origin: str

    @classmethod
    def parse(cls, setting: str) -> "Change":
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not re.fullmatch(r"[^.]+(\.[^.]+)*", key):
            raise FormatError(f"--set {setting}: write key=value, as in --set train.epochs=3.")
        is_path = key in _PATHS and not text.startswith(("'", '"', "{"))
        return cls(key, text if is_path else parse_value(text), f"--set {key}")


@dataclass(frozen=True)
class Recipe:
    document: Document
    model: ModelKeys
    data: DataKeys
    augment: AugmentKeys
    train: TrainKeys
    waiting: Sequence[Change] = ()
    """Changes to rules that are yet to be chosen."""

    def __getitem__(self, name: str) -> Table:
        return self.document.top.table(name)

    def changed(self, *changes: Change) -> "Recipe":
        for change in changes:
            self.document.set(*change)
        return _checked(self.document, self.waiting)


def open_recipe(net: Path, changes: Sequence[Change] = ()) -> Recipe:
    """`net` is a recipe, a run's folder, or a model's name."""
    if is_model_name(net) or is_network(net):
        document = Document(str(net), Path.cwd(), {"model": {"source": str(net)}})
    else:
        document = Document.read(net / KEPT if net.is_dir() else net)
    top = document.top
    if (version := top.get("format", int, FORMAT)) > FORMAT:
        raise top.error("format", f"format {version} is newer than this frostline. Upgrade it.")
    if os.path.isdir(root := document.folder / top.get("root", str, ".")):  # noqa: PTH112
        document.folder = root
    waiting = []
    for key, value, origin in changes:
        value = absolute(value) if key in _PATHS and isinstance(value, str) else value
        if _OF_A_CHOICE.match(key) and key.partition(".")[0] not in top:
            waiting.append(Change(key, value, origin))
        else:
            document.set(key, value, origin)
    return _checked(document, waiting)


def absolute(typed: Path | str) -> str:
    """A path on the command line starts from the working directory, and not from the recipe's."""
    is_path = typed and os.path.exists(typed)  # noqa: PTH110
    return str(Path(typed).absolute() if is_path else typed)


def _checked(document: Document, waiting: Sequence[Change]) -> Recipe:
    top, problems, sections = document.top, Problems(), dict[str, Any]()
    with problems.noting():
        top.require_known(_TOP, _HOMES)
    for name, keys in SECTIONS.items():
        with problems.noting():
            top.table(name).require_known(keywords_of(keys), _HOMES)
        with problems.noting():
            sections[name] = keys(**top.table(name).arguments(keys))
    with problems.noting():
        rules.Reader(Span(1, 1)).check(top)
    problems.require_none()
    recipe = Recipe(document, **sections, waiting=waiting)
    if (recipe.model.source is None) == ("layers" not in top):
        raise recipe["model"].error(
            "source",
            'a recipe needs one model: [model] with source = "timm:NAME", "hf:NAME", '
            '"package.module:function" or a .cfg or .prototxt; or else [layers].',
        )
    _require_used(recipe)
    for name, first, second in (("train", "epochs", "steps"), ("data", "valid", "split")):
        table = recipe[name]
        if first in table and second in table:
            typed = [key for key in (first, second) if table.where(key).startswith("--")]
            if len(typed) != 1:
                raise table.error(second, f"give {first} or {second}, and not both.")
            del document.data[name][second if typed == [first] else first]
            return _checked(document, waiting)
    return recipe


def _require_used(recipe: Recipe) -> None:
    """A key that would be ignored is a slip."""
    source, data = recipe.model.source or "", (recipe.data.train, recipe.data.valid)
    is_called = source.startswith(HUBS) or bool(REFERENCE.fullmatch(source))
    for name, key, is_used, purpose in (
        ("model", "outputs", not source, "[layers]"),
        ("model", "arguments", is_called, "timm:, hf: or a function"),
        ("model", "keep_freezes", source and not is_called, "a .cfg or a .prototxt"),
        ("data", "arguments", any(REFERENCE.fullmatch(one or "") for one in data), "a function"),
        ("train", "label_smoothing", recipe.train.loss == "cross_entropy", "cross_entropy"),
    ):
        if key in recipe[name] and not is_used:
            raise recipe[name].error(key, f"{key} is only for {purpose}. Remove it.")
