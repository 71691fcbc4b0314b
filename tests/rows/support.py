"""Tiny transformers with heads, padded batches, and the comparison with plain PyTorch."""

import copy

import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import frostline as fl
from tests.architectures.comparing import assert_near, gradients_of

VOCABULARY, PADDING, LENGTHS, PREFIX = 96, 1, (19, 7, 12, 9), 5
TRAIN_ALL = fl.Optimize("*", fl.SGD(lr=0.05))
ENCODERS = ["bert", "roberta", "distilbert", "mpnet"]
DECODERS = ["gpt2", "llama", "qwen2", "qwen3", "phi3"]
HEADS = {
    "classify": hf.AutoModelForSequenceClassification,
    "tag": hf.AutoModelForTokenClassification,
    "generate": hf.AutoModelForCausalLM,
    "fill": hf.AutoModelForMaskedLM,
}


def model_of(kind, task, dropout=0.0, width=32, attention=None, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "num_hidden_layers": 3, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "pad_token_id": PADDING, "num_labels": 3}
    config = hf.AutoConfig.for_model(
        kind, **sizes | {"bos_token_id": 2, "eos_token_id": 2} | changes
    )
    config.classifier_dropout = dropout
    smaller = {"intermediate_size": 2 * width, "hidden_dim": 2 * width, "num_key_value_heads": 2}
    smaller |= {"head_dim": width // 4, "initializer_range": 0.2}
    for key, value in config.to_dict().items():
        if "drop" in key and not isinstance(value, bool | str):
            setattr(config, key, dropout)
        elif key in smaller:
            setattr(config, key, smaller[key])
    return HEADS[task].from_config(config, attn_implementation=attention).train()


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    transposed = model.config.model_type == "gpt2"
    config = LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=transposed)
    config.init_lora_weights = False
    return get_peft_model(model, config)


def batch_of(task, lengths=LENGTHS, left=False, extra=0, seed=0):
    """Texts that start alike, padded to the longest and by `extra` more."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.full((len(lengths), max(lengths) + extra), PADDING)
    labels = torch.full_like(ids, -100)
    for row, length in enumerate(lengths):
        text = torch.randint(3, VOCABULARY, (length,), generator=generator)
        text[:PREFIX] = torch.arange(3, 3 + PREFIX)
        start = ids.shape[1] - length if left else 0
        ids[row, start : start + length] = text
        labels[row, start + length - 2 : start + length] = text[-2:] % 3
    if task == "classify":
        labels = torch.arange(len(lengths)) % 3
    return {"input_ids": ids, "attention_mask": (ids != PADDING).long(), "labels": labels}


def lower_blocks(model, count=2):
    """The names of the input embeddings and the first blocks."""
    named = dict(model.named_modules())
    blocks = next(n for n, m in named.items() if isinstance(m, torch.nn.ModuleList))
    embeddings = [n for n in named if n.endswith((".embeddings", ".embed_tokens", ".wte", ".wpe"))]
    return [*embeddings, *(f"{blocks}.{number}" for number in range(count))]


def engine_of(model, frozen=(), **options):
    return fl.Engine(model, [*[fl.Freeze(name) for name in frozen], TRAIN_ALL], **options)


def plain_twin(model, frozen=()):
    twin = copy.deepcopy(model)
    for name in frozen:
        twin.get_submodule(name).requires_grad_(False).eval()
    return twin


def assert_same_loss(model, batch, frozen=(), **options):
    """Hold `engine.loss` and its gradients against plain PyTorch's. Return what was left out."""
    twin, engine = plain_twin(model, frozen), engine_of(model, frozen, **options)
    wanted = twin(**batch)
    wanted = getattr(wanted, "loss", wanted)
    wanted.backward()
    loss = engine.loss(**batch)
    assert type(loss) is torch.Tensor
    assert_near({"loss": loss}, {"loss": wanted}, "the")
    engine.backward(loss)
    assert_near(gradients_of(model), gradients_of(twin), "gradient of")
    facts = engine.explain().data["rows"]
    engine.close()
    return facts


def flops_of(run):
    with FlopCounterMode(display=False) as counter:
        run().backward()
    return counter.get_total_flops()
