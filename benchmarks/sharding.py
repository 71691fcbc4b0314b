"""Measure the peak memory and the update of a sharded Llama of 1.1 billion parameters, frozen but
for LoRA, beside one process and a hand-written FSDP2 loop. It needs 8 GB of memory for each side.

With `--commands` it measures the peak memory of `train --shard` and of the commands that follow.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.runner import Runner, time_in_turns

_MODEL, _PROGRAM = "llama", "benchmarks.sharding_contender"
_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}


def save_llama(folder: Path, layers: int) -> None:
    """Write random weights in bfloat16, as most models are published, and a tokenizer of bytes."""
    import torch
    import transformers as hf

    from tests.recipes.language import tokenizer

    config = hf.LlamaConfig(num_hidden_layers=layers, bos_token_id=0, eos_token_id=1, **_SIZES)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(2**26 + 2**12)).bfloat16()
    for number, tensor in enumerate(model.to_empty(device="cpu").parameters()):
        values = noise[number : number + tensor.numel()].view(tensor.shape)
        tensor.data.copy_(values + (tensor.ndim == 1))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def updates(folder: Path, processes: int, rounds: int) -> list[str]:
    alone = Runner(_MODEL, "plain", folder, program=_PROGRAM)
    time_in_turns([alone], 1)
    sides = [
        Runner(_MODEL, name, folder, processes, 1, _PROGRAM) for name in ("plain", "frostline")
    ]
    print("Timing the updates.", file=sys.stderr)
    time_in_turns(sides, rounds)
    table = ["| Contender | Peak, MB | Against one | Update, s | Range, s | Set-up, s | Loss |"]
    table.append("|---|---|---|---|---|---|---|")
    labels = "PyTorch, one process", "FSDP2 by hand", "frostline, `shard=True`"
    for label, runner in zip(labels, (alone, *sides), strict=True):
        facts = [json.loads(path.read_text()) for path in folder.glob(f"{runner.stem.name}-*.json")]
        table.append(
            f"| {label} | {runner.megabytes:,.0f} | {runner.megabytes / alone.megabytes:.2f} "
            f"| {runner.median:.1f} | {min(runner.seconds):.1f} to {max(runner.seconds):.1f} "
            f"| {runner.first:.0f} | {mean(rank[1]['loss'] for rank in facts):.4f} |"
        )
    return [*table, "", f"Each rank of frostline sends {facts[0][-1]['bytes']:,} bytes an update."]


def commands(folder: Path, processes: int) -> list[str]:
    """The texts are longer than `data.tokens`, so that the report has no answers to generate."""
    text = json.dumps({"text": "a tall tree and a red apple, " * 4})
    (data := folder / "texts.jsonl").write_text(
        "".join(text.replace("red", str(n)) + "\n" for n in range(4))
    )
    run, table = folder / "run", ["| Command | Peak of a process, MB |", "|---|---|"]
    train = "train", f"hf:{folder / _MODEL}", f"--data={data}", f"--out={run}", "--task=generate"
    keys = (
        f"--set={key}"
        for key in ("train.steps=2", "train.batch=2", "data.tokens=16", "data.split=0")
    )
    for label, words in {
        "train --shard": (*train, *keys, "--shard", f"--processes={processes}"),
        "verify --base": ("verify", run, f"--base=hf:{folder / _MODEL}"),
        "export --format adapter": ("export", run, "--format=adapter", f"--out={run}-adapter"),
        "export --format native": ("export", run, "--format=native", f"--out={run}-native"),
    }.items():
        process = subprocess.Popen([sys.executable, "-m", "frostline", *words], stdout=sys.stderr)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            sys.exit(f"{label} failed.")
        table.append(f"| `{label}` | {usage.ru_maxrss / 1024:,.0f} |")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--commands", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        # A child's peak starts at its parent's, so this process must stay small.
        call = f"save_llama(Path({name!r}, {_MODEL!r}), {options.layers})"
        code = f"from benchmarks.sharding import Path, save_llama; {call}"
        subprocess.run([sys.executable, "-c", code], check=True)
        if options.commands:
            print("\n".join(commands(Path(name), options.processes)))
        else:
            print("\n".join(updates(Path(name), options.processes, options.rounds)))


if __name__ == "__main__":
    main()
