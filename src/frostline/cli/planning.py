"""The commands that look at a run before it starts: `check`, `explain` and `init`."""

from pathlib import Path

from frostline.cli.output import Output, note
from frostline.codecs.files import replacing
from frostline.engine.executor import Inputs
from frostline.engine.managed import ManagedEngine
from frostline.errors import FormatError
from frostline.plan.rng import seeded
from frostline.recipes.experiment import open_experiment
from frostline.recipes.recipe import configured_recipe
from frostline.recipes.template import commented
from frostline.run.config import TrainConfig
from frostline.sources.registry import is_model_name, is_recipe


def check(config: TrainConfig) -> Output:
    with seeded(0):
        text, data = open_experiment(config).check(config)
    return Output(f"{text}\nNo problems found.", {"ok": True, **data})


def explain(config: TrainConfig) -> Output:
    with seeded(0):
        setup = open_experiment(config).setup(config)
    for line in setup.notes:
        note(line)
    engine = ManagedEngine(setup.model, config.with_precision(setup.rules), parallel=False)
    explanation = engine.explain_run(Inputs.of(setup.example), setup.batch, setup.select)
    explanation.data["notes"] += setup.footnotes
    return Output("\n".join([explanation, *setup.footnotes]), explanation.data)


def init(config: TrainConfig, out: Path) -> Output:
    model = config.net
    if out.exists():
        raise FormatError(f"{out}: exists already. Remove it, or choose another name with --out.")
    if out.suffix.lower() != ".toml":
        raise FormatError(f"{out}: a recipe's name must end in .toml. Choose another with --out.")
    if is_recipe(model) and not is_model_name(model):
        raise FormatError(f"{model}: is or has a recipe already. Copy that, or name a model.")
    with seeded(0):
        text, notes = commented(configured_recipe(config), out)
    with replacing(out) as unfinished:
        unfinished.write_text(text, encoding="utf-8")
    for line in notes:
        note(line)
    return Output(f"Wrote {out}. Read it, then: frostline train {out}", {"path": str(out)})
