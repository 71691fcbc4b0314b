"""What `frostline init` writes: the plan that `train` would choose, with comments."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from frostline.formats.recipes import networks
from frostline.formats.recipes.assembly import Assembly, assemble
from frostline.formats.recipes.choosing import complete, last_stage
from frostline.formats.recipes.job import rules_for, span_of
from frostline.formats.recipes.recipe import FORMAT, Recipe
from frostline.formats.recipes.rules import KINDS
from frostline.formats.recipes.sets import open_sets
from frostline.formats.request import Request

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
# tensorboard = true"""
_FURTHER_RULES = """\
# The file's own optimizer, schedule and freezes apply. Rules here are added to them.
# [[freeze]]
# select = "{select}"
# until = "30%"     # then it thaws; a length is a count of updates, or a share of the run

# [[optimize]]
# optimizer = "AdamW"
# lr = 0.001
# schedule = {{ kind = "cosine", warm_up = "5%" }}"""


def commented(recipe: Recipe, target: Path) -> tuple[str, list[str]]:
    """The text, and notes on what it says. Its paths start from the `target`'s folder."""
    hints: dict[str, str] = {"train": _TRAIN}
    if networks.trains_itself(recipe):
        recipe = recipe.changed(*recipe.waiting)
        job, span = networks.own_job(recipe, Request(net=target))
        rules_for(recipe, span, job.model, job.rules)
        recipe.document.data.setdefault("train", {}).setdefault("steps", span.total)
        hints["model"] = "# keep_freezes = false   # leave out the freezes that the file asks for"
        first = next(name for name, _ in job.model.named_parameters()).rpartition(".")[0]
        notes, ending = [], _FURTHER_RULES.format(select=first)
    else:
        sets = open_sets(recipe)
        assembly = assemble(recipe, sets.classes, sets.train)
        recipe, chosen = complete(recipe, assembly, len(sets.train))
        rules_for(recipe, span_of(recipe, len(sets.train)), assembly.model.module)
        hints["data"] = _about_data(assembly, sets.split)
        hints |= {"augment": _AUGMENT} if assembly.encoding.pictures else {}
        notes, ending = [sets.summary(), *chosen], _regularisers(assembly)
    values = recipe.document.data
    lines = [f"# Train with: frostline train {_one_line(target.name)}", f"format = {FORMAT}"]
    for name in ("model", "data", "augment", "train"):
        if name in values or name in hints:
            own = _moved(recipe, values.get(name, {}), target.absolute().parent)
            lines += ["", f"[{name}]", *_keys(own), *filter(None, [hints.get(name)])]
    for name in KINDS:
        for number, table in enumerate(recipe.document.top.tables(name)):
            above = [f"# {_ABOVE[name]}"] if name in _ABOVE and not number else []
            lines += ["", *above, f"[[{name}]]", *_keys(table.values)]
    return "\n".join([*lines, "", ending]).rstrip() + "\n", notes


def _about_data(assembly: Assembly, split: float | None) -> str:
    names = assembly.classes or ()
    shown = _one_line(", ".join(names[:8]))[:70] + ", ..." * (len(names) > 8)
    lines = [f"# {len(names)} classes: {shown}"] if names else []
    if split:
        lines.append(f'# split = {split:<10.2g}# held out for validation; or valid = "other/data"')
    if pictures := assembly.encoding.pictures:
        size = pictures.size[0] if len(set(pictures.size)) == 1 else list(pictures.size)
        lines.append(f"# size = {size!s:<11}# smaller is quicker, if the model allows it")
    if assembly.tokens:
        lines.append(f"# tokens = {assembly.tokens:<9}# longer texts are cut")
    return "\n".join(lines)


def _regularisers(assembly: Assembly) -> str:
    if not (stage := " | ".join(last_stage(assembly))):
        return ""
    return f"# [[stochastic_depth]]\n# select = {_text(stage)}\n# survival = 0.8"


def _moved(recipe: Recipe, values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A path within reach of the recipe becomes relative to it, so that both can be moved."""
    found = dict(values)
    for key in values.keys() & {"source", "weights", "train", "valid"}:
        text = values[key]
        start = "hf:" if text.startswith("hf:") else ""
        path, _, function = text.partition(".py:")
        path = f"{path}.py" if function else path.removeprefix(start)
        if os.path.exists(place := recipe.document.folder / path):  # noqa: PTH110
            near = os.path.relpath(place.resolve(), folder.resolve())
            near = str(place.resolve()) if near.count("..") > 1 else near
            found[key] = start + near + f":{function}" * bool(function)
    return found


def _keys(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        line = f"{key} = {_text(value)}"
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
