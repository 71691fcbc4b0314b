"""Time whole fine-tuning jobs in frostline and in the Trainer of transformers, by the same plan.

    python -m benchmarks.finetuning --job banking77 --contender frostline

frostline runs its own command with the plan that it chooses. Each run is a process of its own, and
its time and peak memory include the imports, the loading, every validation and the saving.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

from benchmarks import page
from benchmarks.finetuning_trainer import JOBS, Job
from benchmarks.pretrained_workloads import DATA

CONTENDERS = "frostline", "trainer"


def write_chats(table: Path, count: int, target: Path) -> Path:
    with table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    with target.open("w", encoding="utf-8") as file:
        for row in rows[:count]:
            turns = {"user": row["mr"], "assistant": row["ref"]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    return target


def data_for(job: Job, folder: Path) -> tuple[Path, Path]:
    train, valid = DATA / job.train, DATA / job.valid
    if job.kind != "chats":
        return train, valid
    return (
        write_chats(train, 800, folder / "train.jsonl"),
        write_chats(valid, 128, folder / "valid.jsonl"),
    )


def run(*arguments: object) -> tuple[dict[str, Any], dict[str, float]]:
    """Run a module, and return the JSON that it prints and what the whole process cost."""
    command = [sys.executable, "-m", *map(str, arguments)]
    print(*command, file=sys.stderr)
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed with status {os.waitstatus_to_exitcode(status)}.")
    seconds, megabytes = time.perf_counter() - started, usage.ru_maxrss / 1024
    return json.loads(said), {"seconds": round(seconds, 1), "megabytes": round(megabytes)}


def require_same_plan(job: Job, out: Path) -> None:
    """The Trainer's plan is written by hand, so it must be held against what frostline chose."""
    recipe = tomllib.loads((out / "recipe.toml").read_text(encoding="utf-8"))
    train, [optimize] = recipe["train"], recipe["optimize"]
    [body] = recipe.get("multiply", [{"select": "", "lr": 1}])
    chosen = {
        "epochs": train["epochs"],
        "batch": train["batch"],
        "smoothing": train.get("label_smoothing", 0),
        "rate": optimize["lr"],
        "warm_up": float(optimize["schedule"]["warm_up"].removesuffix("%")) / 100,
        "stage": tuple(filter(None, body["select"].split(" | "))),
        "multiplier": body["lr"],
        "thaws": "on_thaw" in recipe,
    }
    if other := {key: value for key, value in chosen.items() if value != getattr(job, key)}:
        sys.exit(f"frostline chose {other}. Put that into JOBS in finetuning_trainer.py.")


def measure(name: str, contender: str, folder: Path, updates: int | None) -> dict[str, Any]:
    job, out = JOBS[name], folder / "run"
    train, valid = data_for(job, folder)
    options = ["--data", train, "--valid", valid, "--out", out]
    options += ["--steps", updates] if updates else []
    if contender == "trainer":
        said, cost = run("benchmarks.finetuning_trainer", name, *options)
    else:
        if job.kind == "chats":
            options += ["--set", f"train.epochs={job.epochs}", "--set", f"train.batch={job.batch}"]
        if job.thaws:
            options += ["--set", "freeze.1.until=50%"]
        said, cost = run(
            "frostline", "train", f"hf:{job.model}", *options, "--device=cpu", "--json"
        )
        require_same_plan(job, out)
        lines = map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
        said["validations"] = [line["scores"][job.score] for line in lines if "scores" in line]
    scores = said["validations"]
    facts = {"job": name, "contender": contender, "metric": job.score, "score": scores[-1]}
    return facts | cost | {"updates": said["steps"], "validations": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", action="append", choices=list(JOBS))
    parser.add_argument("--contender", action="append", choices=CONTENDERS)
    parser.add_argument("--updates", type=int, help="stop after this many, to see that it works")
    options = parser.parse_args()
    table = ["| Job | Contender | Score | Time, s | Peak MB |", "|---|---|---|---|---|"]
    for name in options.job or JOBS:
        for contender in options.contender or CONTENDERS:
            with tempfile.TemporaryDirectory() as folder:
                found = measure(name, contender, Path(folder), options.updates)
            print(json.dumps(found), flush=True)
            table.append(
                f"| `{name}` | {contender} | {found['metric']} {found['score']:.3f} "
                f"| {found['seconds']:.0f} | {found['megabytes']} |"
            )
    print("", page.hardware(), "", *table, sep="\n")


if __name__ == "__main__":
    main()
