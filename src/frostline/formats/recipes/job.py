"""A recipe as a Job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from torch import nn

from frostline.codecs.problems import Problems
from frostline.codecs.tensor_files import write_state
from frostline.data.labelled.loading import Loader
from frostline.formats.naming import KEPT, is_function
from frostline.formats.recipes import networks
from frostline.formats.recipes.assembly import Assembly, assemble
from frostline.formats.recipes.choosing import complete
from frostline.formats.recipes.encoding import augmentation
from frostline.formats.recipes.feeding import epoch_length, feed
from frostline.formats.recipes.judging import judge_of, loss_of, main_loss
from frostline.formats.recipes.lengths import Span
from frostline.formats.recipes.recipe import Change, Recipe
from frostline.formats.recipes.resolved import as_text, resolve
from frostline.formats.recipes.rules import Reader
from frostline.formats.recipes.sets import named_classes, open_sets
from frostline.formats.request import Request
from frostline.plan.decision import Planner
from frostline.plan.inventory import Inventory
from frostline.plan.rules import Freeze, Rule
from frostline.plan.updating import Autocast
from frostline.run.job import Job

_INTERVALS = ("validate_every", "checkpoint_every")
FINAL = "final.safetensors"
_MOST_VALIDATIONS, _CHECKPOINT_EVERY, _ASSUMED_SAMPLES = 10, 500, 1000


def job(recipe: Recipe, request: Request) -> Job:
    """The recipe stands for the request's files and `views`."""
    recipe = _with_freezes(recipe, request.freeze)
    if networks.trains_itself(recipe):
        recipe, assembly = recipe.changed(*recipe.waiting), None
        made, span = networks.own_job(recipe, replace(request, freeze=()))
    else:
        recipe, assembly, made, span = _classifier(recipe, request)
    train = recipe["train"]
    lengths: dict[str, Any] = {key: span.updates(train, key) for key in _INTERVALS if key in train}
    for key in (key for key, length in lengths.items() if not length):
        raise train.error(key, f'{key} must be above 0. For once at the end, write "100%".')
    made = replace(
        made,
        rules=rules_for(recipe, span, made.model, made.rules),
        phases=_cycle(recipe),
        last_step=min(span.total, request.steps or span.total),
        best=recipe.train.best,
        patience=recipe.train.patience,
        files={KEPT: as_text(resolve(recipe, assembly))},
        sources={**made.sources, "recipe": recipe.document.name},
        **lengths,
    )
    for key in ("best", "patience", "validate_every"):
        if key in train and made.validate is None:
            raise train.error(key, f"{key} needs a validation set. Give one, or remove this.")
    if made.patience and not made.validate_every:
        raise train.error("patience", "patience counts validations. Add validate_every.")
    return made


class Outline(NamedTuple):
    model: nn.Module
    rules: Sequence[Rule]
    probe: Any
    notes: Sequence[str]


def outline(recipe: Recipe, request: Request) -> Outline:
    """What `explain` needs of a job. That takes no data, unless the network trains by its file."""
    if networks.trains_itself(recipe):
        made = job(recipe, request)
        return Outline(made.model, made.rules, made.probe, ())
    recipe = _with_freezes(recipe, request.freeze)
    sets = open_sets(recipe) if recipe.data.train else None
    samples = len(sets.train) if sets else _ASSUMED_SAMPLES
    assembly = assemble(
        recipe, sets.classes if sets else named_classes(recipe), sets and sets.train
    )
    recipe, chosen = complete(recipe, assembly, samples)
    module, span = assembly.model.module, span_of(recipe, samples)
    rules = rules_for(recipe, span, module, assembly.model.rules)
    data = sets.summary() if sets else f"There is no data, so {samples:,} samples are assumed."
    return Outline(module, rules, assembly.example.map(lambda batch: batch[:1]), [data, *chosen])


def _with_freezes(recipe: Recipe, selectors: Sequence[str]) -> Recipe:
    """No freezes will be chosen then, so changes to them need not wait."""
    if not selectors:
        return recipe
    early = [change for change in recipe.waiting if change.key.startswith("freeze.")]
    recipe = replace(recipe, waiting=[c for c in recipe.waiting if c not in early]).changed(*early)
    tables = recipe.document.data["freeze"] = [
        t.values for t in recipe.document.top.tables("freeze")
    ]
    return recipe.changed(Change(f"freeze.{len(tables)}.select", list(selectors), "--freeze"))


def span_of(recipe: Recipe, samples: int) -> Span:
    epoch = epoch_length(recipe, samples)
    return Span(recipe.train.steps or epoch * (recipe.train.epochs or 1), epoch)


def rules_for(recipe: Recipe, span: Span, model: Any, first: Sequence[Rule] = ()) -> list[Rule]:
    """Checked against the model and each other."""
    top, inventory, precision = recipe.document.top, Inventory(model), recipe.train.precision
    rules = [*first, *Reader(span, inventory.catalog).rules(top)]
    rules += [Autocast(precision)] if precision != "float32" else []
    with top.blaming():
        planner = Planner(inventory, rules, 0)
        for step in planner.turning_points(0):
            frozen = planner.certain(step).frozen
            if step < span.total and frozen.keys() >= inventory.parameters.keys():
                reasons = (repr(rule) for rule in rules if isinstance(rule, Freeze))
                raise top.error(
                    None,
                    f"no parameter is left to train in update {step + 1}, because of "
                    f"{', '.join(reasons) or 'having none'}. Freeze less.",
                )
    return rules


def _classifier(recipe: Recipe, request: Request) -> tuple[Recipe, Assembly, Job, Span]:
    sets, problems = open_sets(recipe), Problems()
    assembly = assemble(recipe, sets.classes, sets.train)
    recipe = recipe.changed(Change("data.fingerprint", sets.fingerprint, "the data"))
    recipe, chosen = complete(recipe, assembly, len(sets.train))
    train, span, module = recipe.train, span_of(recipe, len(sets.train)), assembly.model.module
    rules_for(recipe, span, module, assembly.model.rules)  # Before the wait for the data.
    loader = Loader(sets.train, assembly.encoding, augmentation(recipe), train.seed)
    valid = Loader(sets.valid, assembly.encoding) if sets.valid else None
    for one in filter(None, (loader, valid)):
        one.check(problems)
    problems.require_none()
    phases = {phase.get("name", str): phase for phase in recipe.document.top.tables("phase")}
    tables = {name: p if "loss" in p else recipe["train"] for name, p in phases.items()}
    losses = {name: loss_of(t, assembly, train.label_smoothing) for name, t in tables.items()}
    main = main_loss(recipe)
    judge = judge_of(assembly, valid or loader, main, train.batch)
    if train.best and train.best.removeprefix("-") not in judge.names:
        raise recipe["train"].error("best", f"best should be one of {', '.join(judge.names)}.")
    if train.best == "loss":
        recipe = replace(recipe, train=replace(train, best="-loss"))
    assert span.epoch
    passes = 1 if train.patience else -(-span.total // (span.epoch * _MOST_VALIDATIONS))
    made = Job(
        model=module,
        rules=assembly.model.rules,
        feed=feed(recipe, loader, request.workers),
        loss=losses or loss_of(main, assembly, train.label_smoothing),
        final_name=FINAL,
        write_final=lambda path, _: write_state(path, module.state_dict()),
        probe=assembly.example,
        planned_step=span.total,
        validate=judge.scores if valid else None,
        validate_every=passes * span.epoch if valid else None,
        checkpoint_every=_CHECKPOINT_EVERY,
        samples=judge.samples,
        notes=[sets.summary(), _about(recipe, assembly), *chosen],
        sources={"model": recipe.model.source or "[layers]", "data": sets.train.source},
    )
    return recipe, assembly, made, span


def _cycle(recipe: Recipe) -> list[str]:
    return [
        phase.get("name", str)
        for phase in recipe.document.top.tables("phase")
        for _ in range(phase.get("updates", Annotated[int, Field(ge=1, le=100_000)], 1))
    ]


def _about(recipe: Recipe, assembly: Assembly) -> str:
    model, pictures = assembly.model, assembly.encoding.pictures
    count = sum(parameter.numel() for parameter in model.module.parameters())
    head = (
        f", with its head at {', '.join(model.head)}" if model.head and model.is_pretrained else ""
    )
    takes = f", for {assembly.tokens} tokens" if assembly.tokens else ""
    takes += f", for pictures of {pictures.size[1]} x {pictures.size[0]}" if pictures else ""
    about = f"Model: {count:,} {'pretrained ' * model.is_pretrained}parameters{head}{takes}."
    is_open = "pretrained" not in recipe["model"] and is_function(recipe.model.source)
    doubt = " It counts as untrained; if it is not, set model.pretrained=true."
    return about + doubt * (is_open and not model.is_pretrained)
