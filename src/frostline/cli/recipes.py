"""The commands for a recipe, a run that was made from one, or a model's name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from frostline.cli import findings, training
from frostline.cli.families import command
from frostline.cli.findings import Finding, best_classes
from frostline.cli.output import Outcome, say
from frostline.codecs.columns import table
from frostline.codecs.files import replacing, require_file
from frostline.codecs.problems import Problems
from frostline.codecs.text import MOST_BYTES, read_text
from frostline.data.images import read_image
from frostline.data.labelled.loading import Loader
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.engine.executor import Inputs
from frostline.errors import FormatError
from frostline.formats.naming import KEPT, is_caffe, is_model_name, is_recipe
from frostline.formats.recipes.assembly import Assembly
from frostline.formats.recipes.job import job, outline
from frostline.formats.recipes.judging import chances_of, judge_of, main_loss
from frostline.formats.recipes.recipe import Change, open_recipe
from frostline.formats.recipes.resolved import require_same
from frostline.formats.recipes.sets import to_score
from frostline.formats.recipes.template import commented
from frostline.formats.recipes.trained import network_of, recipe_and_weights, with_weights
from frostline.formats.request import Request
from frostline.plan.rules import Freeze
from frostline.plan.seeding import seeded
from frostline.run.job import Job

_FLAGS = {"data": "data.train", "weights": "model.weights", "views": "augment.views"}
"""The other flags of `train` are keys of [train]."""


def changes(settings: Sequence[str], **flags: Any) -> list[Change]:
    """Flags that were not given are None."""
    given = [
        Change(_FLAGS.get(name, f"train.{name}"), str(v) if isinstance(v, Path) else v, flag)
        for name, v in flags.items()
        if v is not None and (flag := f"--{name.replace('_', '-')}")
    ]
    return [*map(Change.parse, settings), *given]


def train(
    request: Request, out: Path, given: Sequence[Change], device: str, resume: bool
) -> Outcome:
    recipe = open_recipe(request.net, given)
    keys = recipe.train

    def make_job(asked: Request) -> Job:
        made = job(recipe, asked)
        if asked.first_step is not None:
            require_same(out, made.files[KEPT])
        return made

    names = "fast", "cache", "cache_gb", "cache_half", "compile", "keep", "tensorboard"
    options = {name: getattr(keys, name) for name in names}
    request = replace(request, seed=keys.seed)
    return training.train(request, out, device=device, resume=resume, make_job=make_job, **options)


def init(model: Path, out: Path, given: Sequence[Change]) -> Outcome:
    if out.exists():
        raise FormatError(f"{out}: exists already. Remove it, or choose another name with --out.")
    if out.suffix.lower() != ".toml":
        raise FormatError(f"{out}: a recipe's name must end in .toml. Choose another with --out.")
    if is_recipe(model) and not is_model_name(model):
        raise FormatError(f"{model}: is or has a recipe already. Copy that, or name a model.")
    with seeded(0):
        text, notes = commented(open_recipe(model, given), out)
    with replacing(out) as partial:
        partial.write_text(text, encoding="utf-8")
    for note in notes:
        say(note)
    return Outcome(f"Wrote {out}. Read it, then: frostline train {out}", {"path": str(out)})


def explain(net: Path, freeze: Sequence[str], given: Sequence[Change] = ()) -> Outcome:
    with seeded(0):
        plan = outline(open_recipe(net, given), Request(net=net, freeze=training.selectors(freeze)))
    for note in plan.notes:
        say(note)
    example = Inputs.of(plan.probe)
    explanation = Engine(plan.model, plan.rules, parallel=False).explain(
        *example.args, **example.kwargs
    )
    return Outcome(explanation, explanation.data)


def check(
    net: Path, data: Path | None, weights: Path | None, settings: Sequence[str] = ()
) -> Outcome:
    recipe = open_recipe(net, changes(settings, data=data, weights=weights))
    with seeded(0):
        made = job(recipe, Request(net=net))
    lines = [*made.notes, f"{net}: {len(made.rules)} rules, for {made.last_step:,} updates."]
    facts: dict[str, Any] = {"ok": True, "steps": made.last_step}
    facts["parameters"] = sum(parameter.numel() for parameter in made.model.parameters())
    return Outcome("\n".join([*lines, "No problems found."]), facts)


def evaluate(
    net: Path, weights: Path | None, data: Path | None, device: str, fast: bool
) -> Outcome:
    recipe, weights = recipe_and_weights(net, weights, data=data)
    if network := network_of(recipe, net):
        if data is None and not is_caffe(network) and "train" in recipe["data"]:
            data = recipe["data"].path("train")
        return command("evaluate", network)(network, weights, data, device, fast)
    assembly, problems = with_weights(recipe, weights), Problems()
    loader = Loader(to_score(recipe, data, assembly.classes), assembly.encoding)
    loader.check(problems)
    problems.require_none()
    judge = judge_of(assembly, loader, main_loss(recipe), recipe.train.batch)
    scores, accuracy = judge.tally(_engine(assembly, device, fast))
    if judge.has_classes and assembly.classes:
        return findings.accuracy(accuracy, assembly.classes, scores)
    rows = [(name, f"{value:.4f}") for name, value in scores.items()]
    text = f"{table(rows, '<>')}\n\nOn {accuracy.images:,} samples."
    return Outcome(text, scores | {"images": accuracy.images})


def predict(net: Path, images: Sequence[Path], weights: Path | None, **options: Any) -> Outcome:
    """A text model takes text files. A regression gives all of its outputs."""
    names, thresh, save = (options[key] for key in ("names", "thresh", "save"))
    recipe, weights = recipe_and_weights(net, weights)
    if network := network_of(recipe, net):
        return command("predict", network)(network, images, weights, **options)
    for image in images:
        require_file(image, "image or text file")
    if names:
        recipe = recipe.changed(Change("data.classes", str(names.absolute()), "--names"))
    assembly = with_weights(recipe, weights)
    encoding = assembly.encoding
    if not (encoding.pictures or (encoding.texts and not save)):
        what = "texts, which cannot be drawn" if encoding.texts else "its own kind of input"
        raise FormatError(f"{net}: this model takes {what}. Use it from Python, or omit --save.")
    engine = _engine(assembly, options["device"], options["fast"])
    chances = chances_of(main_loss(recipe), assembly)

    @torch.no_grad()
    def look(path: Path) -> list[Finding]:
        if pictures := encoding.pictures:
            sample: Any = pictures.centre(pictures.scaled(read_image(path)))
        else:
            sample = read_text(path, "text", MOST_BYTES)
        inputs = Inputs.of(encoding.batch([sample]))
        scores = chances(engine(*inputs.args, **inputs.kwargs))[0].flatten().cpu()
        if assembly.classes:
            return best_classes(scores, assembly.classes, thresh)
        if main_loss(recipe).get("loss", str, "cross_entropy") == "cross_entropy":
            return best_classes(scores, [str(kind) for kind in range(len(scores))], thresh)
        return [
            Finding(kind, f"output {kind}", value) for kind, value in enumerate(scores.tolist())
        ]

    return findings.of_images(images, look, save, thresh)


def _engine(assembly: Assembly, device: str, fast: bool) -> Engine:
    where = choose_device(device)
    return Engine(assembly.model.module, [Freeze("*")], device=where, fast=fast).eval()
