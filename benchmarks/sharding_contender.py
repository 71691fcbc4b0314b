"""Train LoRA on a saved Llama in one way, and answer each line of input with one timed update."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers as hf
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh

import frostline as fl
from benchmarks.runner import peak_megabytes
from frostline.engine.distributed.communicator import Communicator, launched_as
from frostline.sources.hf_files import ModelFiles

TOKENS, TEXTS, RATE = 32, 2, 1e-3
Update = Callable[[Tensor], dict[str, float]]


def with_lora(model: Any) -> nn.Module:
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))


def first_values(name: str, shape: torch.Size) -> Tensor:
    """Every contender starts its adapters alike."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return 0.02 * noise * ("lora_A" in name)


def by_frostline(folder: Path) -> Update:
    """The model is loaded as `frostline train --shard` loads it."""
    files = ModelFiles(str(folder), None, "float32", defers=True)
    model = with_lora(
        files.model(hf.AutoModelForCausalLM, hf.AutoConfig.from_pretrained(folder))[0]
    )
    for name, tensor in model.named_parameters():
        if tensor.requires_grad:
            tensor.data = first_values(name, tensor.shape)
    del tensor
    engine = fl.Engine(model, fl.Optimize("*", fl.AdamW(RATE, weight_decay=0)), shard=True)

    def update(ids: Tensor) -> dict[str, float]:
        before = Communicator.join().bytes_sent
        engine.backward(loss := engine.loss(input_ids=ids, labels=ids, use_cache=False))
        engine.step()
        return {"loss": loss.item(), "bytes": Communicator.join().bytes_sent - before}

    return update


def by_hand(folder: Path) -> Update:
    """The model is built without values, sharded if there are several ranks, and then filled one
    tensor at a time."""
    config, mesh = hf.AutoConfig.from_pretrained(folder), None
    with torch.device("meta"):
        model = with_lora(base := hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    if (world_size := launched_as()[1]) > 1:
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (world_size,))
        for unit in (*base.model.layers, model):
            fully_shard(unit, mesh=mesh)
    model.to_empty(device="cpu")
    base.model.rotary_emb = type(base.model.rotary_emb)(config)
    for name, tensor in base.named_parameters():
        with safe_open(folder / "model.safetensors", "pt") as file, torch.no_grad():
            key = name.replace(".base_layer", "")
            values = first_values(name, tensor.shape) if "lora" in name else file.get_tensor(key)
            if mesh:
                values = distribute_tensor(values, mesh, tensor.placements, src_data_rank=None)
            tensor.copy_(values)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0)

    def update(ids: Tensor) -> dict[str, float]:
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item()}

    return update


CONTENDERS = {"frostline": by_frostline, "plain": by_hand}


def main(model: str, contender: str, stem: str) -> None:
    hf.utils.logging.disable_progress_bar()
    (rank, world_size), started = launched_as(), time.perf_counter()
    update, facts = CONTENDERS[contender](Path(stem).parent / model), []
    ids = torch.randint(1000, (TEXTS, TOKENS), generator=torch.Generator().manual_seed(0))
    while True:
        answer = {"seconds": time.perf_counter() - started, "megabytes": peak_megabytes()}
        print(json.dumps(answer), flush=True)
        if not sys.stdin.readline():
            break
        started = time.perf_counter()
        facts.append(update(ids[rank::world_size]))
    Path(f"{stem}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
