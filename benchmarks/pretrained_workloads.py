"""Define the workloads on pretrained transformers: their models, samples and batches."""

import csv
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

DATA = Path(os.environ.get("FROSTLINE_SHARED", Path(__file__).parents[2] / "shared")) / "data"
NO_LABEL = -100
Batch = dict[str, Tensor]


@dataclass(kw_only=True)
class Workload:
    model: nn.Module
    frozen: list[str]
    samples: list[Any]
    """They are shuffled, in the same order for every contender."""
    collate: Callable[[Sequence[Any]], Batch]
    batch_size: int
    updates_per_round: int = 1
    gains_from_compiling: bool = False


def _shuffled(samples: Sequence[Any]) -> list[Any]:
    return random.Random(0).sample(samples, len(samples))


def _read_table(name: str) -> list[dict[str, str]]:
    with (DATA / name).open(newline="", encoding="utf-8") as file:
        return _shuffled(list(csv.DictReader(file)))


def _pad(padding_id: int, samples: Sequence[dict[str, Any]]) -> Batch:
    """Pad the texts on the right, to the longest of them."""
    ids = [torch.tensor(sample["input_ids"]) for sample in samples]
    labels = [torch.tensor(sample["labels"]) for sample in samples]
    pad = partial(pad_sequence, batch_first=True)
    return {
        "input_ids": pad(ids, padding_value=padding_id),
        "attention_mask": pad([torch.ones_like(row) for row in ids]),
        "labels": pad(labels, padding_value=NO_LABEL) if labels[0].ndim else torch.stack(labels),
    }


def text(name: str, blocks: str, frozen_blocks: int) -> Workload:
    """Classify banking77 with batch 32. The embeddings and the first blocks are frozen."""
    rows = _read_table("banking77/train.csv")
    classes = sorted({row["category"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(classes), dtype=torch.float32
    )
    texts = tokenizer([row["text"] for row in rows])["input_ids"]
    parts = ["embeddings", *(f"{blocks}.{number}" for number in range(frozen_blocks))]
    return Workload(
        model=model,
        frozen=[f"{model.base_model_prefix}.{part}" for part in parts],
        samples=[
            {"input_ids": ids, "labels": classes.index(row["category"])}
            for ids, row in zip(texts, rows, strict=True)
        ],
        collate=partial(_pad, tokenizer.pad_token_id),
        batch_size=32,
        updates_per_round=4,
        gains_from_compiling=True,
    )


def _chats(tokenizer: Any, count: int) -> list[dict[str, list[int]]]:
    """Return rows of e2e as a question and an answer each, with labels on the answer."""
    samples = []
    for row in _read_table("e2e/devset.csv")[:count]:
        question = {"role": "user", "content": row["mr"]}
        answer = {"role": "assistant", "content": row["ref"]}
        encode = partial(tokenizer.apply_chat_template, return_dict=False)
        start = len(encode([question], add_generation_prompt=True))
        ids = encode([question, answer])
        samples.append({"input_ids": ids, "labels": [NO_LABEL] * start + ids[start:]})
    return samples


def _joined(chats: list[dict[str, list[int]]], longest: int) -> list[dict[str, list[int]]]:
    """Join chats into long ones, which say the system prompt once. Every other has the greatest
    length, so that each batch needs the most memory."""
    first = chats[0]["input_ids"]
    prompt = first.index(first[0], 1)  # Each turn starts with the same token.
    lengths, remaining, samples = random.Random(0), iter(chats), []
    for number, sample in enumerate(remaining):
        length = lengths.randint(longest // 4, longest) if number % 2 else longest
        while len(sample["input_ids"]) < length and (chat := next(remaining, None)):
            sample = {key: sample[key] + chat[key][prompt:] for key in sample}
        samples.append({key: values[:length] for key, values in sample.items()})
    return samples


def lora(batch_size: int, longest: int | None = None) -> Workload:
    """Teach SmolLM2 the answers of e2e, with LoRA of rank 8 in all linear layers."""
    from peft import LoraConfig, get_peft_model

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapter = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    chats = _chats(tokenizer, 800)
    return Workload(
        model=get_peft_model(model, adapter),
        frozen=[],  # PEFT has cleared `requires_grad`, and this model has no dropout.
        samples=_joined(chats, longest) if longest else chats,
        collate=partial(_pad, tokenizer.pad_token_id),
        batch_size=batch_size,
    )


def _read_images(samples: Sequence[tuple[Path, int]]) -> Batch:
    pictures = []
    for path, _ in samples:
        with Image.open(path) as picture:
            pictures.append(np.asarray(ImageOps.fit(picture.convert("RGB"), (224, 224))))
    pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()
    labels = torch.tensor([label for _, label in samples])
    return {"pixel_values": (pixels / 255 - 0.45) / 0.225, "labels": labels}


def images(name: str, frozen: list[str], batch_size: int) -> Workload:
    """Classify clothes at 224 x 224."""
    folders = sorted((DATA / "clothing" / "train").iterdir())
    samples = [
        (path, label) for label, folder in enumerate(folders) for path in sorted(folder.iterdir())
    ]
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, num_labels=len(folders), ignore_mismatched_sizes=True, dtype=torch.float32
    )
    return Workload(
        model=model,
        frozen=frozen,
        samples=_shuffled(samples),
        collate=_read_images,
        batch_size=batch_size,
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "text": partial(text, "distilbert/distilbert-base-uncased", "transformer.layer", 4),
    "text-bert": partial(text, "google-bert/bert-base-uncased", "encoder.layer", 9),
    "text-minilm": partial(text, "sentence-transformers/all-MiniLM-L6-v2", "encoder.layer", 4),
    "lora": partial(lora, batch_size=8),
    "lora-long": partial(lora, batch_size=2, longest=1024),
    "vit": partial(
        images,
        "facebook/dinov2-small",
        ["dinov2.embeddings", *(f"dinov2.encoder.layer.{n}" for n in range(10))],
        16,
    ),
    "resnet50-hf": partial(
        images,
        "microsoft/resnet-50",
        ["resnet.embedder", *(f"resnet.encoder.stages.{n}" for n in range(3))],
        32,
    ),
}
