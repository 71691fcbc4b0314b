"""Measure what `verify` and `diff` need beyond their imports, beside the largest tensor's size.

The base is stored in bfloat16 and the run in float32, so each tensor is also converted.
"""

import contextlib
import io
import multiprocessing
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import frostline as fl
from benchmarks.runner import peak_megabytes
from frostline.cli.app import main as frostline

_COMMANDS = (
    "verify run",
    "verify run --base base.safetensors",
    "diff base.safetensors run",
    "diff tuned.pt run",
    "diff tuned.pt run --frozen 0.weight[5:60000]",
)


def _prepare() -> float:
    model = nn.Sequential(nn.Embedding(2**16, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 2))
    save_file(model.bfloat16().state_dict(), "base.safetensors")
    rules, batch = [fl.Freeze("0"), fl.Optimize("*", fl.SGD(0.1))], (torch.arange(2),) * 2
    fl.fit(model.float(), rules, [batch], nn.CrossEntropyLoss(), steps=1, out="run", progress=False)
    torch.save(model.state_dict(), "tuned.pt")
    return model[0].weight.nbytes / 2**20


def _measure(command: str) -> str:
    for name in ("frostline.cli.verify_base", "frostline.run.verify"):
        import_module(name)
    before = peak_megabytes()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            frostline(command.split())
    except SystemExit as end:
        command += f" (status {end.code})"
    return f"{command}: {peak_megabytes() - before:.0f} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(Path(folder)):
        context = multiprocessing.get_context("spawn")
        with context.Pool(1, maxtasksperchild=1) as pool:
            print(f"The largest tensor has {pool.apply(_prepare):.0f} MB.")
            for command in _COMMANDS:
                print(pool.apply(_measure, [command]), flush=True)


if __name__ == "__main__":
    main()
