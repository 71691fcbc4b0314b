"""Have the `Trainer` shard a model itself, on CPUs. accelerate does that only for accelerators, so
it is told that the ranks have GPUs. All the rest is its own code and that of transformers."""

import os
from unittest import mock

import torch
import transformers as hf
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model

import frostline as fl
from frostline.integrations.transformers import FreezeCallback
from tests.parallel.test_sharding import whole

STEPS, RATE = 6, 0.01
EPSILON = 1e-5
"""With the usual one, Adam would magnify the rounding of gradients that are nearly zero."""
IDS = torch.randint(16, (2 * STEPS, 2, 5), generator=torch.Generator().manual_seed(0))
RULES = (
    fl.freeze_bottom_up(every=3),
    fl.Freeze(~fl.last(1), until=2),
    fl.Freeze("*.2.mlp", since=1, until=5),
)


def is_frozen(name, step):
    frozen = {"embed": step != 2, ".0.": step < 2, ".1.": step < 2, ".2.mlp.": 1 <= step < 5}
    return any(is_now for part, is_now in frozen.items() if part in name)


def language_model(tied=True, lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=3, tie_word_embeddings=tied, use_cache=False)
    model = hf.LlamaForCausalLM(config)
    adapter = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    return get_peft_model(model, adapter) if lora else model


def by_hand(accumulate=1, **kind):
    """Return the weights that plain PyTorch ends with. Both ranks see these same batches."""
    model = language_model(**kind)
    trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), RATE, eps=EPSILON, weight_decay=0)
    for step, batches in enumerate(IDS.split(accumulate)[:STEPS]):
        for name, tensor in trained.items():
            tensor.requires_grad_(not is_frozen(name, step))
        for ids in batches:
            (model(input_ids=ids, labels=ids).loss / accumulate).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def by_trainer(out, resume=None, config=None, accumulate=1, arguments=None, **kind):
    """Return the weights that the Trainer ends with. `config` is its `fsdp_config`."""
    samples = [{"input_ids": ids, "labels": ids} for ids in IDS.flatten(0, 1)]
    given = {"max_steps": STEPS, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    given |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.1}
    given |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "optim": "adamw_torch"}
    given |= {
        "adam_epsilon": EPSILON,
        "gradient_accumulation_steps": accumulate,
        **(arguments or {}),
    }
    with mock.patch.dict(os.environ):
        try:
            args = hf.TrainingArguments(out, fsdp=True, fsdp_config=config, **given)
            PartialState().distributed_type = DistributedType.MULTI_GPU
            callback = FreezeCallback(RULES, ledger=f"{out}/ledger")
            trainer = hf.Trainer(
                language_model(**kind), args, None, samples, samples[:4], callbacks=[callback]
            )
            trainer.remove_callback(hf.PrinterCallback)
            trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(samples, 2)
            assert trainer.accelerator.is_fsdp2
            trainer.train(resume and f"{out}/checkpoint-{resume}")
            return whole(trainer.model)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
