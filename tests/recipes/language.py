"""Tiny language models with real kinds of tokenizers and chat templates, and chats for them."""

import json
import random
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

END = "<|end|>"
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES = {
    "llama": _LLAMA | {"num_attention_heads": 2, "max_position_embeddings": 256},
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 256},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
}
_MERGES = [("Ġ", "a"), ("Ċ", "Ċ"), (".", "Ċ"), ("e", "d")]
_WORDS = ("red", "apple", "a", "tall", "tree", "stone.")


def tokenizer(template=CHATML, around="<s> $A"):
    """Bytes with a few merges. It adds a start token, and pads with its end token, on the left."""
    pieces = ["<s>", END, "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += map("".join, _MERGES)
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(pieces[:3])
    core.post_processor = processors.TemplateProcessing(around, None, [("<s>", 0), (END, 1)])
    special = {"bos_token": "<s>", "eos_token": END, "pad_token": END}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, padding_side="left", **special
    )


def save_model(folder="base", kind="llama", template=CHATML, **settings):
    words = tokenizer(template, f"$A {END}" if kind == "t5" else "<s> $A")
    ids = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1}
    ids |= {"decoder_start_token_id": 0, "pad_token_id": 0} if kind == "t5" else {}
    config = hf.AutoConfig.for_model(kind, **ids | SIZES[kind] | settings)
    torch.manual_seed(0)
    auto = hf.AutoModelForSeq2SeqLM if kind == "t5" else hf.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return f"hf:{folder}"


def turns(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def exchanges(count=16):
    """Prompts and answers, of very different lengths."""
    draw = random.Random(0)
    return [
        (f"{n} {draw.choice(_WORDS)}", " ".join(draw.choices(_WORDS, k=draw.choice((1, 2, 8)))))
        for n in range(count)
    ]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"--data={path}"


def write_chats(path="chats.jsonl", count=16):
    return write_lines(path, ({"messages": turns(*pair)} for pair in exchanges(count)))
