"""Write the recipe of `init` or `sweep`, with all that `train` would choose and with comments."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tomlkit

from frostline.recipes.adapters import describe_adapter
from frostline.recipes.datasets import open_splits, with_reading
from frostline.recipes.defaults import with_defaults
from frostline.recipes.job import rules_for, run_length, usable_splits
from frostline.recipes.last_stage import last_stage
from frostline.recipes.model import PreparedModel, prepare
from frostline.recipes.networks import own_job, self_trained
from frostline.recipes.recipe import FORMAT, Recipe
from frostline.recipes.resolved import with_moved_paths
from frostline.recipes.rules import KINDS
from frostline.recipes.summary import understood
from frostline.run.config import TrainConfig

_ABOVE = {
    "freeze": 'Frozen tensors keep every bit. Selectors are names or globs; "~" means all else.',
    "optimize": "Of several, the later wins. Also: SGD, Adam, RMSProp, or package.module:Class.",
    "multiply": "These train at a multiple of their optimizer's rate.",
    "on_thaw": "After a thaw, the rate climbs from 0.",
}
_BESIDE = {
    "until": 'then it thaws; a length is a count of updates, "2 epochs" or "50%"',
    "epochs": "or steps = 1000",
}
_AUGMENT = """\
# flip = true
# area = 0.6        # crop to at least this share of the picture
# colour = 0.2
# views = 4         # reuse this many versions of each picture, so that the cache still hits"""
_TRAIN = """\
# patience = 3      # stop after this many validations without a better score
# precision = "bfloat16"
# frozen_precision = "int8"
# tensorboard = true"""
_ADAPTER = """\
# modules_to_save = ["norm"]   # these train whole, beside the adapter
# To go without an adapter, remove this table and write adapter = false at the top."""
_FURTHER_RULES = """\
# The file's own optimizer, schedule and freezes apply. Rules here are added to them.
# [[freeze]]
# select = "{select}"
# until = "30%"     # then it thaws; a length is a count of updates, or a share of the run

# [[optimize]]
# optimizer = "AdamW"
# lr = 0.001
# schedule = {{ kind = "cosine", warm_up = "5%" }}"""


def commented(recipe: Recipe, target: Path, has_root: bool = False) -> tuple[str, list[str]]:
    """Return the text, and notes on what it says. Its paths start from the `target`'s folder. If it
    `has_root`, they are absolute like a run's, and the user's code and other files are found."""
    hints: dict[str, str] = {"train": _TRAIN}
    if source := self_trained(recipe):
        recipe = recipe.changed(*recipe.pending)
        job, length = own_job(recipe, source, TrainConfig(net=target))
        rules_for(recipe, length, job.model, job.rules)
        recipe.document.data.setdefault("train", {}).setdefault("steps", length.total)
        hints["model"] = "# keep_freezes = false   # leave out the freezes that the file asks for"
        first = next(name for name, _ in job.model.named_parameters()).rpartition(".")[0]
        notes, ending = [], _FURTHER_RULES.format(select=first)
    else:
        splits = open_splits(recipe)
        recipe = with_reading(recipe, splits)
        prepared = prepare(recipe, splits.classes, splits.train)
        splits, counts = usable_splits(prepared, splits)
        recipe, chosen = with_defaults(recipe, prepared, len(splits.train))
        chosen = [*describe_adapter(recipe, prepared.model), *chosen]
        hints |= {"adapter": _ADAPTER} if prepared.model.adapter else {}
        rules_for(recipe, run_length(recipe, len(splits.train)), prepared.model.module)
        hints["data"] = _about_data(prepared, splits.split)
        hints |= {"augment": _AUGMENT} if prepared.collator.images else {}
        notes = [*understood(recipe, prepared, splits, counts)[0], *chosen]
        ending = _regularisers(prepared)
    values = with_moved_paths(recipe, str if has_root else partial(_near, target.absolute().parent))
    lines = [f"# Train with: frostline train {_one_line(target.name)}", f"format = {FORMAT}"]
    lines += [f"root = {_text(str(recipe.document.folder.resolve()))}"] * has_root
    lines += ["adapter = false"] * recipe.declines_adapter
    for name in ("model", "layers", "adapter", "data", "augment", "train"):
        if name in values or name in hints:
            own = _keys(values.get(name, {}))
            lines += ["", f"[{name}]", *own, *filter(None, [hints.get(name)])]
    for name in KINDS:
        for number, table in enumerate(recipe.document.top.tables(name)):
            above = [f"# {_ABOVE[name]}"] if name in _ABOVE and not number else []
            lines += ["", *above, f"[[{name}]]", *_keys(table.values)]
    return "\n".join([*lines, "", ending]).rstrip() + "\n", notes


def _about_data(prepared: PreparedModel, split: float | None) -> str:
    names = prepared.task.classes or ()
    shown = _one_line(", ".join(names[:8]))[:70] + ", ..." * (len(names) > 8)
    lines = [f"# {len(names)} classes: {shown}"] if names else []
    if split:
        lines.append(f'# split = {split:<10.2g}# held out for validation; or valid = "other/data"')
    if images := prepared.collator.images:
        size = images.size[0] if len(set(images.size)) == 1 else list(images.size)
        lines.append(f"# size = {size!s:<11}# smaller is quicker, if the model allows it")
    if prepared.collator.tokens:
        lines.append(f"# tokens = {prepared.collator.tokens:<9}# longer texts are cut")
    return "\n".join(lines)


def _regularisers(prepared: PreparedModel) -> str:
    if prepared.model.adapter or not (stage := " | ".join(last_stage(prepared))):
        return ""
    return f"# [[stochastic_depth]]\n# select = {_text(stage)}\n# survival = 0.8"


def _near(folder: Path, path: Path) -> str:
    """Make a path within reach of the recipe's folder relative, so that both can be moved."""
    near = os.path.relpath(path.resolve(), folder.resolve())
    return str(path.resolve()) if near.count("..") > 1 else near


def _keys(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        line = f"{tomlkit.key(key).as_string()} = {_text(value)}"
        yield f"{line:<19} # {_BESIDE[key]}" if _BESIDE.get(key) else line


def _text(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(key).as_string()} = {_text(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return tomlkit.item(value).as_string()


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
