"""Generation: a language model learns its answers, and is scored by the loss for a token."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frostline.data.pipeline import Batch
from frostline.data.transforms.language import LanguageEncoder, Seq2SeqEncoder
from frostline.data.transforms.tokens import NO_LABEL
from frostline.engine.executor import Select
from frostline.tasks.base import Label, Summary, Task, main_output

_LARGEST_LOSS = 700  # The exponential of a larger one overflows.


class GenerationTask(Task):
    """The targets have, for each position, the token that should follow it, or `NO_LABEL`."""

    head, needs_classes, reads_only_logits = "language", False, True
    metrics = MappingProxyType({"perplexity": "min"})

    def output_size(self, target: Any) -> None:
        return None

    def selection(self, targets: Any) -> Select:
        """The loss is computed within the pass, so that logits without a label are never made."""
        return partial(self.loss, targets=targets)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if (logits := main_output(outputs)).ndim == 0:
            return logits
        if logits.shape[1] != targets.shape[1]:  # An adapter has put its own tokens first.
            logits = logits[:, -targets.shape[1] :]
        rows = logits.float().reshape(-1, logits.shape[-1])
        return F.cross_entropy(rows, targets.reshape(-1), ignore_index=NO_LABEL)

    def count(self, targets: Any) -> float:
        return int((targets != NO_LABEL).sum())

    def measure(self, outputs: Any, targets: Any) -> dict[str, float]:
        tokens = self.count(targets)
        return {"sum": float(self.loss(outputs, targets)) * tokens if tokens else 0, "n": tokens}

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        loss = sum(part["sum"] for part in parts) / max(1, sum(part["n"] for part in parts))
        return {"loss": loss, "perplexity": math.exp(min(loss, _LARGEST_LOSS))}

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        text, data = super().describe(parts, sizes)
        tokens = sum(part["n"] for part in parts)
        return f"{text} The loss is a mean over {tokens:,} tokens.", data | {"tokens": tokens}


class TextGenerator(GenerationTask):
    """Answers the prompts of a batch greedily, so that the same prompt gets the same answer."""

    def __init__(
        self, module: Any, encoder: LanguageEncoder, new_tokens: int, limit: int | None
    ) -> None:
        """A prompt and its answer together have at most `limit` tokens."""
        super().__init__()
        self._module, self._encoder = module, encoder
        self._new_tokens, self._limit = new_tokens, limit
        self.unfinished = 0
        """This many answers were stopped before their end token."""

    @torch.no_grad()
    def infer(self, model: Callable[..., Any], batch: Batch) -> list[str]:
        encoder, width = self._encoder, batch.inputs.kwargs["input_ids"].shape[1]
        start = 1 if isinstance(encoder, Seq2SeqEncoder) else width
        own = self._module.generation_config.eos_token_id
        ends = [*encoder.end_ids, *([own] if isinstance(own, int) else own or ())]
        rows = self._module.generate(
            **batch.inputs.kwargs,
            max_new_tokens=min(self._new_tokens, (self._limit or math.inf) - start),
            max_length=None,
            min_length=0,
            do_sample=False,
            num_beams=1,
            eos_token_id=ends or None,
            pad_token_id=encoder.pad_id,
            synced_gpus=False,  # One rank may answer alone, also with a sharded model.
        )
        answers = []
        for row in rows[:, start:].tolist():
            end = next((at for at, token in enumerate(row) if token in ends), None)
            self.unfinished += end is None
            answers.append(encoder.tokenizer.decode(row[:end], skip_special_tokens=True))
        return answers

    def predict(self, outputs: Any, threshold: float) -> list[list[Label]]:
        return [[Label(answer)] for answer in outputs]
