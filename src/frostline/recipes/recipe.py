"""Open a recipe, or make an empty one around a model's name, and check all of its keys."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from frostline.codecs.error_list import ErrorList
from frostline.codecs.toml import parse_value
from frostline.errors import FormatError
from frostline.recipes import rules
from frostline.recipes.document import Document, Table
from frostline.recipes.lengths import RunLength
from frostline.recipes.moved import read_recipe
from frostline.recipes.sections import (
    SECTIONS,
    AugmentKeys,
    DataKeys,
    ModelKeys,
    TrainKeys,
)
from frostline.run.config import TrainConfig
from frostline.sources.registry import RUN_RECIPE, is_model_name, is_network_file
from frostline.sources.user_code import REFERENCE, keywords_of

FORMAT = 1
_TOP = ("format", "root", *SECTIONS, "layers", "adapter", *rules.KINDS)
_HOMES = dict.fromkeys(("optimizer", "lr", "schedule", "weight_decay"), "[[optimize]]")
_HOMES |= {key: f"[{name}]" for name, keys in SECTIONS.items() for key in keywords_of(keys)}
_CHOSEN_RULES = re.compile(r"(optimize|multiply|on_thaw)\b|freeze\.\d")
"""These rules may be chosen for the user. Any other is a plan of the user's own."""
_PATHS = ("data", "data.train", "data.valid", "model", "model.source", "model.weights")
RUN_OPTIONS = (
    *("seed", "cache", "cache_gb", "fast", "checkpoint_every", "validate_every", "spike_guard"),
    *("cache_half", "compile", "tensorboard", "keep", "shard"),
)
"""These keys of [train] are also fields of a `TrainConfig`."""
_FLAGS = {"data": "data.train", "weights": "model.weights", "views": "augment.views"}
_FLAGS |= {key: f"data.{key}" for key in ("valid", "inputs", "target")}
_COLUMN_KEYS = ("data.inputs", "data.target", "data.split_column")
_FLAGS |= {key: f"train.{key}" for key in (*RUN_OPTIONS, "task", "frozen_precision")}


class Override(NamedTuple):
    key: str
    value: Any
    origin: str

    @classmethod
    def parse(cls, setting: str) -> "Override":
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not re.fullmatch(r"[^.]+(\.[^.]+)*", key):
            raise FormatError(f"--set {setting}: write key=value, as in --set train.epochs=3.")
        is_path = key in _PATHS and not text.startswith(("'", '"', "{"))
        is_column = key in _COLUMN_KEYS and not text.startswith(("'", '"', "["))
        return cls(key, text if is_path or is_column else parse_value(text), f"--set {key}")


@dataclass(frozen=True)
class Recipe:
    document: Document
    model: ModelKeys
    data: DataKeys
    augment: AugmentKeys
    train: TrainKeys
    pending: Sequence[Override] = ()
    """These override rules that are yet to be chosen."""
    declines_adapter: bool = False
    """The recipe said `adapter = false`. That key is not left in the document."""

    def __getitem__(self, name: str) -> Table:
        return self.document.top.table(name)

    def changed(self, *changes: Override) -> "Recipe":
        for change in changes:
            self.document.set(*change)
        made = _checked(self.document, self.pending)
        return replace(made, declines_adapter=self.declines_adapter)


def configured_recipe(config: TrainConfig) -> Recipe:
    """Open the configuration's recipe, overridden by its `--set` and its other flags."""
    overrides, usual = [*map(Override.parse, config.settings)], TrainConfig(net=config.net)
    for name, key in _FLAGS.items():
        if (value := getattr(config, name)) != getattr(usual, name):
            value = str(value) if isinstance(value, Path) else value
            value = list(value) if name == "inputs" else value
            overrides.append(Override(key, value, f"--{name.replace('_', '-')}"))
    recipe = open_recipe(config.net, overrides)
    if not config.freeze:
        return recipe
    # No freezes will be chosen now, so their overrides need not wait.
    early = [one for one in recipe.pending if one.key.startswith("freeze.")]
    recipe = replace(recipe, pending=[one for one in recipe.pending if one not in early])
    document = recipe.changed(*early).document
    tables = document.data["freeze"] = [table.values for table in document.top.tables("freeze")]
    document.origins["freeze", len(tables)] = "--freeze"
    return recipe.changed(Override(f"freeze.{len(tables)}.select", [*config.freeze], "--freeze"))


def with_run_options(config: TrainConfig, recipe: Recipe) -> TrainConfig:
    """Return the configuration with the recipe's values for the keys that both have."""
    options = {key: getattr(recipe.train, key) for key in RUN_OPTIONS}
    # These two may be in epochs, so the job works them out.
    return replace(replace(config, **options), checkpoint_every=None, validate_every=None)


def open_recipe(net: Path, changes: Sequence[Override] = ()) -> Recipe:
    """Open a recipe or a run's recipe, or make one around a model's name or file."""
    if is_model_name(net) or is_network_file(net):
        document = Document(str(net), Path.cwd(), {"model": {"source": str(net)}})
    else:
        document = read_recipe(net / RUN_RECIPE if net.is_dir() else net)
    top = document.top
    if (version := top.get("format", int, FORMAT)) > FORMAT:
        raise top.error("format", f"format {version} is newer than this frostline. Upgrade it.")
    if os.path.isdir(root := document.folder / top.get("root", str, ".")):  # noqa: PTH112
        document.folder = root
    pending = []
    for key, value, origin in changes:
        value = absolute(value) if key in _PATHS and isinstance(value, str) else value
        if _CHOSEN_RULES.match(key) and key.partition(".")[0] not in top:
            pending.append(Override(key, value, origin))
        else:
            if key.startswith("adapter."):
                _as_adapter_table(document)
            document.set(key, value, origin)
    if declines := document.data.get("adapter") is False:
        del document.data["adapter"]
    _as_adapter_table(document)
    return replace(_checked(document, pending), declines_adapter=declines)


def _as_adapter_table(document: Document) -> None:
    """`adapter = true` and `adapter = "ia3"` stand for tables."""
    if isinstance(given := document.data.get("adapter"), bool | str):
        document.data["adapter"] = {"kind": given} if isinstance(given, str) else {}


def absolute(typed: Path | str) -> str:
    """Make a path absolute, since on the command line it starts from the working directory."""
    is_path = typed and os.path.exists(typed)  # noqa: PTH110
    return str(Path(typed).absolute() if is_path else typed)


def _checked(document: Document, pending: Sequence[Override]) -> Recipe:
    top, errors, sections = document.top, ErrorList(), dict[str, Any]()
    with errors.catching():
        top.require_known(_TOP, _HOMES)
    for name, keys in SECTIONS.items():
        with errors.catching():
            top.table(name).require_known(keywords_of(keys), _HOMES)
        with errors.catching():
            sections[name] = keys(**top.table(name).arguments(keys))
    with errors.catching():
        rules.RuleReader(RunLength(1, 1)).check(top)
    errors.require_none()
    recipe = Recipe(document, **sections, pending=pending)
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
            return _checked(document, pending)
    return recipe


def _require_used(recipe: Recipe) -> None:
    """Refuse a key that would be ignored."""
    source, data = recipe.model.source or "", (recipe.data.train, recipe.data.valid)
    is_called = bool(source) and (bool(recipe.model.loader) or not is_network_file(source))
    for name, key, is_used, purpose in (
        ("model", "outputs", not source, "[layers]"),
        ("model", "revision", is_model_name(Path(source)) or recipe.model.loader, "hf: or timm:"),
        ("model", "storage", source or recipe.model.storage == "float32", "a source"),
        ("model", "loader", source, "a source"),
        ("model", "arguments", is_called, "timm:, hf: or a function"),
        ("model", "keep_freezes", source and not is_called, "a .cfg or a .prototxt"),
        ("model", "python_layers", source and not is_called, "a .prototxt"),
        ("data", "arguments", any(REFERENCE.fullmatch(one or "") for one in data), "a function"),
        ("train", "label_smoothing", recipe.train.loss == "cross_entropy", "cross_entropy"),
    ):
        if key in recipe[name] and not is_used:
            raise recipe[name].error(key, f"{key} is only for {purpose}. Remove it.")
