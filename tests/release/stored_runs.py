"""The runs that the release stopped half-way, and how each is trained.

A folder `release-KIND` of `tests/fixtures/formats` holds the stopped `run`, the final file that the
release reached from there as `reached.*`, and in `said.json` what its commands made of that.
"""

import json
import shutil
from pathlib import Path

from tests.release import loops
from tests.release.playing import succeed
from tests.release.scenarios import HALF, STEPS, TRAININGS

FORMATS = Path(__file__).parents[1] / "fixtures" / "formats"
COMMANDS = "detector", "classifier", "caffe-lmdb", "recipe-layers", "recipe-text"
KINDS = *COMMANDS, "fit"
ENGINE = FORMATS / "release-engine"


def folder_of(kind):
    return FORMATS / f"release-{kind}"


def prepare(kind):
    """Write the inputs of a kind of run into the current directory."""
    if kind in COMMANDS:
        TRAININGS[kind].prepare()


def train(kind, until=STEPS, out="run"):
    """Start the run, or go on with it, and return the path of its final weights."""
    if kind == "fit":
        return Path(loops.fit_thaw(out, steps=until, resume=True).final)
    steps = until if until < STEPS else None
    return Path(TRAININGS[kind].train(succeed, out=out, steps=steps, resume=True).data["weights"])


def trained(kind):
    """Name the finished run. A text model's own recipe points at where the model used to be."""
    return "recipe.toml --weights run" if kind == "recipe-text" else "run"


def results(kind):
    """Return the JSON of `verify`, `eval` and `predict` for the finished run."""
    lines = {"verify": "verify run"}
    if kind in COMMANDS:
        training = TRAININGS[kind]
        data = "--data photos" if kind == "recipe-layers" else training.data
        lines["eval"] = f"eval {trained(kind)} {data} --device cpu"
        lines["predict"] = f"predict {trained(kind)} {training.sample} --thresh 0.15 --device cpu"
    return {name: succeed(f"{line} --json").data for name, line in lines.items()}


def write(kind):
    """Write one stored run, working in the current directory."""
    folder = folder_of(kind)
    prepare(kind)
    train(kind, until=HALF)
    if kind == "recipe-text":
        Path("run", "diary.jsonl").unlink()  # It is large, and a run resumes without it.
    shutil.copytree("run", folder / "run")
    final = train(kind)
    shutil.copy(final, folder / f"reached{final.suffix}")
    (folder / "said.json").write_text(json.dumps(results(kind), indent=1) + "\n")


def write_engine():
    """Write the file of `Engine.save` from half-way, and the one that it leads to."""
    ENGINE.mkdir()
    loops.small_engine(until=HALF).save(ENGINE / "half.safetensors")
    loops.small_engine(start=ENGINE / "half.safetensors").save(ENGINE / "reached.safetensors")
