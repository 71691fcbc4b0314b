"""Kill the ranks of a sharded `Engine` that saves after every update, most often while it does.

Each attempt goes on from the checkpoint that the last one left. The script exits with 1 unless the
weights end with the bytes of a run that was never killed.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import frostline as fl
from benchmarks.runner import rank_variables
from frostline.codecs.tensor_files import read_model_tensors

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "frostline.engine.engine"]
)
_RANKS = 2


def train(variables: Mapping[str, str], path: Path, steps: int, saving: Any) -> None:
    os.environ.update(variables)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1)) for _ in range(4)))
    rules = fl.Optimize("*", fl.AdamW()), fl.Freeze("0"), fl.Freeze("1", until=9), fl.EMA()
    engine = fl.Engine(model, rules, shard=True)
    torch.manual_seed(engine.rank)
    if path.exists():
        engine.load(path)
    while engine.steps < steps:
        engine.backward(engine(torch.randn(4, 64)).square().mean())
        engine.step()
        saving.value = engine.steps
        engine.save(path)
        saving.value = 0


def attempt(path: Path, steps: int, rng: random.Random | None) -> bool:
    """Train, or with an `rng` start to and be killed. Return whether that was during a save."""
    saving = _CONTEXT.Value("i", 0, lock=False)
    ranks = [
        _CONTEXT.Process(target=train, args=(variables, path, steps, saving))
        for variables in rank_variables(_RANKS)
    ]
    for process in ranks:
        process.start()
    if rng:
        while not saving.value and all(process.is_alive() for process in ranks):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.3))
        for process in ranks:
            process.kill()
    for process in ranks:
        process.join()
        if process.exitcode != (-9 if rng else 0):
            sys.exit(f"A rank ended with status {process.exitcode}.")
    return bool(saving.value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        killed, whole = Path(name, "killed"), Path(name, "whole")
        while_saving = sum(attempt(killed, 10**6, rng) for _ in range(kills))
        for path in (killed, whole):
            attempt(path, 10 * kills, None)
        ours, theirs = map(read_model_tensors, (killed, whole))
        is_same = all(
            ours[key].numpy().tobytes() == theirs[key].numpy().tobytes() for key in theirs
        )
        is_tidy = len(list(killed.iterdir())) == 2 and not any(Path(name).glob(".*"))
    print(f"{kills} kills, {while_saving} while saving; same bytes: {is_same}; tidy: {is_tidy}")
    sys.exit(not (is_same and is_tidy))


if __name__ == "__main__":
    main()
