"""Measure `FreezeSettled` and `SampleBlocks` beside fixed plans, in whole runs of `train`.

    python -m benchmarks.adaptive_plans settled
    python -m benchmarks.adaptive_plans sampled --plan lora

Each run is a process of its own on one thread. Its CPU time and peak memory include the imports,
the loading, one validation at the end, and the saving.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks import page
from benchmarks.finetuning import write_chats
from benchmarks.pretrained_workloads import DATA

_SAMPLED = ["sample_blocks.count=2", "sample_blocks.every=4", "optimize.lr=5e-4"]
_RATES = ["optimize.lr=0.001", "multiply.lr=0.1"]
# Each plan has its rates, and the other settings by which it differs from what `train` chooses.
PLANS = {
    "settled": {
        "everything": ["freeze=[]"],
        "settled": ["freeze_settled=[{}]"],
        "everything, lower rates": ["freeze=[]", *_RATES],
        "settled, lower rates": ["freeze_settled=[{}]", *_RATES],
        "settled sooner, lower rates": ["freeze_settled.threshold=0.3", *_RATES],
    },
    "sampled": {
        "everything": ["adapter=false", "optimize.lr=5e-5"],
        "lora": ["optimize.lr=0.002"],
        "sampled, state dropped": [*_SAMPLED, "sample_blocks.drop_state=true"],
        "sampled, state kept": _SAMPLED,
    },
}
SEEDS = {"settled": [0, 1, 2], "sampled": [0]}
SCORES = {"settled": "top1", "sampled": "loss"}


def job(rule: str, folder: Path) -> list[object]:
    if rule == "settled":
        model, settings = "sentence-transformers/all-MiniLM-L6-v2", ["data.limit=2000"]
        train, valid = (DATA / "banking77" / name for name in ("train.csv", "test.csv"))
    else:
        model, settings = "HuggingFaceTB/SmolLM2-135M-Instruct", ["train.epochs=1", "train.batch=8"]
        train = write_chats(DATA / "e2e" / "devset.csv", 320, folder / "train.jsonl")
        valid = write_chats(DATA / "e2e" / "testset_w_refs.csv", 64, folder / "valid.jsonl")
    settings += ["train.validate_every=100%", "train.checkpoint_every=100%"]
    return [f"hf:{model}", "--data", train, "--valid", valid, *(f"--set={s}" for s in settings)]


def measure(rule: str, plan: str, seed: int, folder: Path) -> dict[str, Any]:
    options = [*job(rule, folder), *(f"--set={setting}" for setting in PLANS[rule][plan])]
    options += ["--seed", seed, "--out", folder / "run", "--device=cpu", "--json"]
    command = [sys.executable, "-m", "frostline", "train", *map(str, options)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"train failed with status {os.waitstatus_to_exitcode(status)}.")
    entries = map(json.loads, (folder / "run" / "ledger.jsonl").read_text().splitlines())
    made = [entry["decision"] for entry in entries if "decision" in entry]
    return {
        "plan": plan,
        "seed": seed,
        "score": json.loads(said)[SCORES[rule]],
        "seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "megabytes": round(usage.ru_maxrss / 1024),
        "decisions": {decision["step"]: len(decision["stages"]) for decision in made},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rule", choices=list(PLANS))
    parser.add_argument("--plan", action="append")
    parser.add_argument("--seed", action="append", type=int)
    options = parser.parse_args()
    runs: dict[str, list[dict[str, Any]]] = {p: [] for p in options.plan or PLANS[options.rule]}
    for seed in options.seed or SEEDS[options.rule]:
        for plan, found in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                found.append(measure(options.rule, plan, seed, Path(folder)))
            print(json.dumps(found[-1]), flush=True)
    table = ["| Plan | Score, by seed | Mean | CPU seconds | Peak MB |", "|---|---|---|---|---|"]
    for plan, found in runs.items():
        scores = ", ".join(f"{run['score']:.3f}" for run in found)
        score, seconds, megabytes = (
            mean(run[key] for run in found) for key in ("score", "seconds", "megabytes")
        )
        table.append(f"| {plan} | {scores} | {score:.4f} | {seconds:.0f} | {megabytes:.0f} |")
    print("", page.hardware(), "", *table, sep="\n")


if __name__ == "__main__":
    main()
