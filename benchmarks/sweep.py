"""Hold `frostline sweep` against training every one of its plans to the end.

    python -m benchmarks.sweep [CASE...] [--only sweep|plans] [--keep DIR]

The plans are trained one after another in one process, each with its automatic cache, one
validation and no files. The sweep is timed without its imports, as they are.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from frostline.plan.rng import seeded
from frostline.recipes.job import job
from frostline.recipes.recipe import configured_recipe
from frostline.run.config import TrainConfig
from frostline.run.runner import run
from frostline.sweep.plans import EVERYTHING, plans_for

DATA = Path(os.environ.get("FROSTLINE_SHARED", "../shared")).absolute() / "data"
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"


class Case(NamedTuple):
    model: str
    data: str
    valid: str
    settings: tuple[str, ...] = ()


BANKING = "banking77/train.csv", "banking77/test.csv"
CLOTHING = "clothing/train", "clothing/validation"
CASES = {
    "banking-2000": Case(MINILM, *BANKING, ("data.limit=2000",)),
    "banking": Case(MINILM, *BANKING),
    "clothing-resnet": Case("hf:microsoft/resnet-18", *CLOTHING, ("data.size=128",)),
    "clothing-dinov2": Case("hf:facebook/dinov2-small", *CLOTHING, ("data.size=112",)),
}


def swept(case: Case, out: Path) -> dict[str, Any]:
    words = [sys.executable, "-m", "frostline", "sweep", case.model, "--out", out, "--json"]
    words += ["--data", DATA / case.data, "--valid", DATA / case.valid]
    words += [f"--set={setting}" for setting in case.settings]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def trained(case: Case) -> dict[str, tuple[float, float]]:
    """Return each plan's accuracy and seconds."""
    paths = {"net": Path(case.model), "data": DATA / case.data, "valid": DATA / case.valid}
    config, found = TrainConfig(**paths, settings=case.settings), {}
    recipe = configured_recipe(config)
    for plan in plans_for(recipe, job(EVERYTHING.recipe(recipe), config).model):
        started = time.perf_counter()
        with seeded(0):
            made = replace(job(plan.recipe(recipe), config), validate_every=None, samples=None)
        scores = run(made, replace(config.run_options(), out=None, progress=False)).scores
        found[plan.name] = scores["top1"], time.perf_counter() - started
        print(plan.name, *found[plan.name], file=sys.stderr, flush=True)
    return found


def row(name: str, sweep: dict[str, Any], plans: dict[str, tuple[float, float]]) -> str:
    best, chosen = max(plans, key=lambda plan: plans[plan][0]), sweep["chosen"]
    seconds = sum(own for _, own in plans.values())
    return (
        f"| {name} | {chosen}: {plans[chosen][0]:.3f} | {best}: {plans[best][0]:.3f} "
        f"| {sweep['noise']:.3f} | {sweep['seconds']:.0f} | {seconds:.0f} "
        f"| {sweep['seconds'] / seconds:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--only", choices=["sweep", "plans"])
    parser.add_argument("--keep", type=Path, help="Keep the results here, and reuse them.")
    given = parser.parse_args()
    print("| Case | Chosen | Best | Noise | Sweep, s | All plans, s | Share |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := given.keep or Path(temporary)).mkdir(exist_ok=True)
        for name in given.cases:
            kept = folder / f"{name}.json"
            if given.only != "sweep" and not kept.exists():
                kept.write_text(json.dumps(trained(CASES[name])))
            sweep = None if given.only == "plans" else swept(CASES[name], folder / name)
            if sweep and kept.exists():
                print(row(name, sweep, json.loads(kept.read_text())), flush=True)


if __name__ == "__main__":
    main()
