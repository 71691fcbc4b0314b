"""Run one job of `benchmarks.finetuning` in the Trainer of transformers, with PEFT for the chats.

It shares no code with frostline. It computes in float32 with fused AdamW, pads each batch to its
longest text, validates after each epoch, and saves the model only at the end. As is usual with the
Trainer, dropout stays on in the frozen layers.
"""

import argparse
import csv
import json
import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from torch import Tensor, nn

NO_LABEL = -100
THAW, THAW_WARM_UP = 0.5, 0.1


@dataclass(frozen=True, kw_only=True)
class Job:
    kind: Literal["texts", "images", "chats"]
    model: str
    train: str
    valid: str
    epochs: int
    batch: int = 32
    rate: float
    warm_up: float = 0.03
    smoothing: float = 0
    stage: tuple[str, ...] = ()
    """These modules train beside the head, at `multiplier` times its rate."""
    multiplier: float = 1
    thaws: bool = False
    """If so, the stage is frozen for the first half of the run."""

    @property
    def score(self) -> str:
        return "loss" if self.kind == "chats" else "top1"


_CLOTHING = {"kind": "images", "train": "clothing/train", "valid": "clothing/validation"}
_CLOTHING |= {"epochs": 6, "smoothing": 0.1, "thaws": True}
JOBS = {
    "banking77": Job(
        kind="texts",
        model="distilbert/distilbert-base-uncased",
        train="banking77/train.csv",
        valid="banking77/test.csv",
        epochs=4,
        rate=0.001,
        warm_up=0.1,
        smoothing=0.1,
        stage=tuple(f"distilbert.transformer.layer.{number}" for number in (4, 5)),
        multiplier=0.3,
    ),
    "clothing-resnet": Job(
        **_CLOTHING,
        model="microsoft/resnet-50",
        rate=0.01,
        stage=("resnet.encoder.stages.3",),
        multiplier=0.1,
    ),
    "clothing-dinov2": Job(
        **_CLOTHING,
        model="facebook/dinov2-small",
        rate=0.0008,
        stage=(*(f"dinov2.encoder.layer.{number}" for number in (9, 10, 11)), "dinov2.layernorm"),
        multiplier=0.2,
    ),
    "e2e": Job(
        kind="chats",
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        train="e2e/devset.csv",
        valid="e2e/testset_w_refs.csv",
        epochs=1,
        batch=8,
        rate=0.002,
    ),
}
Parts = tuple[nn.Module, list[list[Any]], Callable[..., Any]]
"""These are the model, the samples of each split, and what makes a batch of them."""


def texts(name: str, splits: list[Path]) -> Parts:
    tables = []
    for path in splits:
        with path.open(newline="", encoding="utf-8") as file:
            tables.append(list(csv.DictReader(file)))
    classes = sorted({row["category"] for row in tables[0]})
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(classes), dtype=torch.float32
    )

    def encoded(row: dict[str, str]) -> dict[str, Any]:
        # frostline cuts this table's texts to the same length.
        tokens = tokenizer(row["text"], truncation=True, max_length=72)
        return {**tokens, "labels": classes.index(row["category"])}

    return model, [[*map(encoded, rows)] for rows in tables], hf.DataCollatorWithPadding(tokenizer)


def images(name: str, splits: list[Path]) -> Parts:
    classes = sorted(folder.name for folder in splits[0].iterdir())
    processor = hf.AutoImageProcessor.from_pretrained(name)
    model = hf.AutoModelForImageClassification.from_pretrained(
        name, num_labels=len(classes), ignore_mismatched_sizes=True, dtype=torch.float32
    )

    def collate(paths: list[Path]) -> dict[str, Tensor]:
        batch = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
        labels = torch.tensor([classes.index(path.parent.name) for path in paths])
        return {"pixel_values": batch["pixel_values"], "labels": labels}

    return model, [sorted(folder.glob("*/*")) for folder in splits], collate


def chats(name: str, splits: list[Path]) -> Parts:
    from peft import LoraConfig, get_peft_model

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")

    def encoded(line: str) -> dict[str, list[int]]:
        messages, encode = json.loads(line)["messages"], tokenizer.apply_chat_template
        start = len(encode(messages[:-1], add_generation_prompt=True, return_dict=False))
        ids = encode(messages, return_dict=False)
        ids = ids[: ids.index(tokenizer.eos_token_id, start) + 1]
        return {"input_ids": ids, "labels": [NO_LABEL] * start + ids[start:]}

    samples = [[*map(encoded, path.read_text(encoding="utf-8").splitlines())] for path in splits]
    return get_peft_model(model, adapter), samples, hf.DataCollatorForSeq2Seq(tokenizer)


def summed_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """The Trainer's own `eval_loss` is a mean over batches, and the score is one over tokens."""
    losses = F.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="none"
    )
    return losses.view(len(labels), -1).sum(1)


def loss_per_token(found: hf.EvalPrediction) -> dict[str, float]:
    return {"score": float(found.predictions.sum() / (found.label_ids != NO_LABEL).sum())}


def accuracy(found: hf.EvalPrediction) -> dict[str, float]:
    return {"score": float((found.predictions.argmax(1) == found.label_ids).mean())}


def follow_plan(job: Job, model: nn.Module, total: int) -> tuple[Any, Any, hf.TrainerCallback]:
    """Freeze the model. Return its optimizer, its schedule, and the callback that thaws it."""
    stage = [p for name in job.stage for p in model.get_submodule(name).parameters()]
    if stage:
        model.base_model.requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # The Trainer calls `train()` before each update.
            module.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))
    groups = [{"params": [p for p in model.parameters() if p.requires_grad]}]
    groups += [{"params": stage, "lr": job.rate * job.multiplier}] if stage else []
    optimizer = torch.optim.AdamW(groups, job.rate, fused=True)
    warm_up, thaw = round(job.warm_up * total), round(THAW * total) if job.thaws else 0

    def cosine(step: int) -> float:
        if step < warm_up:
            return step / warm_up
        return (1 + math.cos(math.pi * (step - warm_up) / (total - warm_up))) / 2

    def after_thaw(step: int) -> float:
        return cosine(step) * min(1, max(0, 1 + step - thaw) / round(THAW_WARM_UP * total))

    class Thaw(hf.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            for parameter in stage if state.global_step == thaw else ():
                parameter.requires_grad_()

    factors = [cosine, after_thaw if job.thaws else cosine][: len(groups)]
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factors), Thaw()


def train(job: Job, splits: list[Path], out: Path, steps: int | None) -> dict[str, Any]:
    hf.set_seed(0)
    load = {"texts": texts, "images": images, "chats": chats}[job.kind]
    model, (samples, held_out), collate = load(job.model, splits)
    total = job.epochs * math.ceil(len(samples) / job.batch)
    optimizer, schedule, thaw = follow_plan(job, model, total)
    settings = hf.TrainingArguments(
        str(out),
        max_steps=steps or total,
        per_device_train_batch_size=job.batch,
        per_device_eval_batch_size=job.batch,
        label_smoothing_factor=job.smoothing,
        max_grad_norm=0,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        label_names=["labels"],
        use_cpu=True,
    )
    trainer = hf.Trainer(
        model,
        settings,
        data_collator=collate,
        train_dataset=samples,
        eval_dataset=held_out[: job.batch] if steps else held_out,
        compute_metrics=loss_per_token if job.kind == "chats" else accuracy,
        preprocess_logits_for_metrics=summed_losses if job.kind == "chats" else None,
        callbacks=[thaw],
        optimizers=(optimizer, schedule),
    )
    trainer.train()
    trainer.save_model()
    scores = [line["eval_score"] for line in trainer.state.log_history if "eval_score" in line]
    return {"steps": trainer.state.global_step, "validations": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=list(JOBS))
    for flag in ("--data", "--valid", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--steps", type=int, help="stop after this many, and score one batch")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    with redirect_stdout(sys.stderr):
        found = train(JOBS[options.job], [options.data, options.valid], options.out, options.steps)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
