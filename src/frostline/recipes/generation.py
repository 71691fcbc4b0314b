"""Set a recipe's language model up: how it reads its samples, and how it answers prompts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from frostline.codecs.text import MOST_BYTES, read_text
from frostline.data.datasets.chats import Chat
from frostline.data.datasets.indexed import IndexedDataset
from frostline.data.pipeline import Batch, LoadBatch
from frostline.data.requests import Item, Request
from frostline.data.transforms.language import LanguageEncoder, Seq2SeqEncoder
from frostline.engine.devices import move_model
from frostline.engine.distributed.fsdp_units import is_sharded
from frostline.engine.executor import Inputs
from frostline.engine.managed import ManagedEngine
from frostline.errors import FormatError, warn
from frostline.recipes.recipe import Recipe
from frostline.run.samples import Sample, spread
from frostline.sources.base import Model
from frostline.tasks.base import Label
from frostline.tasks.generation import TextGenerator

_MOST_TOKENS, _NEW_TOKENS = 1024, 256
_SAMPLES_IN_REPORT, _NEW_TOKENS_IN_REPORT = 4, 48


def language_encoder(recipe: Recipe, model: Model, layout: str | None) -> LanguageEncoder:
    table, tokenizer, limit = recipe["data"], model.tokenizer, model.token_limit
    length = recipe.data.tokens or min(_MOST_TOKENS, limit or _MOST_TOKENS)
    if limit and length > limit:
        raise table.error("tokens", f"this model takes at most {limit} tokens.")
    if template := chat_template(recipe):
        tokenizer.chat_template = template
    common = tokenizer, length, model.vocabulary, template != ""
    with recipe["model"].blaming("source"):
        if model.decoder_inputs:
            return Seq2SeqEncoder(*common, model.decoder_inputs)
        return LanguageEncoder(*common, continues_texts=layout == "texts")


def chat_template(recipe: Recipe) -> str | None:
    """Return the recipe's own template, which it holds or names the file of."""
    if not (given := recipe.data.chat_template) or "{" in given:
        return given
    return read_text(recipe["data"].path("chat_template"), "chat template", MOST_BYTES)


def prompt_batches(
    model: Model, encoder: LanguageEncoder, items: Sequence[Item], request: Request, size: int
) -> tuple[TextGenerator, list[LoadBatch]]:
    """A decoder's prompt is never cut, since the model would answer something else."""
    limit, rows = model.token_limit, []
    for item in items:
        try:
            ids = encoder.prompt(item.chat or "\n\n".join(item.parts))
            encoder.require_embeddings(ids)
        except FormatError as cause:
            raise FormatError(f"{item.place}: {cause}") from cause
        if isinstance(encoder, Seq2SeqEncoder):
            if (most := min(filter(None, (request.tokens, limit, len(ids))), default=0)) < len(ids):
                warn(f"{item.place}: is cut from {len(ids):,} tokens to {most:,}.")
            ids = encoder.cut_prompt(ids, most)
        elif len(ids) > (most := min(request.tokens or len(ids), (limit or len(ids) + 1) - 1)):
            raise FormatError(
                f"{item.place}: has {len(ids):,} tokens, but only {most:,} fit. Shorten it."
            )
        if not ids:
            raise FormatError(f"{item.place}: is empty. Give a text to go on from.")
        rows.append(ids)
    new_tokens = request.new_tokens or _NEW_TOKENS
    if limit and max(map(len, rows), default=0) + new_tokens > limit:
        size = 1  # Otherwise a long prompt would leave its batch-mates no room for their answers.
    parts = (rows[at : at + size] for at in range(0, len(rows), size))
    task = TextGenerator(model.module, encoder, new_tokens, limit)
    return task, [partial(_batch, encoder, part) for part in parts]


class AnswerSamples:
    """Answers a few prompts before training and after it, for the report."""

    def __init__(self, model: Model, encoder: LanguageEncoder, dataset: IndexedDataset) -> None:
        self._module, self._encoder = model.module, encoder
        self._task = TextGenerator(model.module, encoder, _NEW_TOKENS_IN_REPORT, model.token_limit)
        self._shown: list[tuple[Chat | str, str, str]] = []
        for key in dataset.keys[spread(len(dataset), _SAMPLES_IN_REPORT)].tolist():
            prompt, answer = _divided(dataset.read(key)[0])
            if 0 < len(encoder.prompt(prompt)) < encoder.length:
                self._shown.append((prompt, answer, Path(dataset.name(key)).name))
        self._before: Sequence[str | None] = [None] * len(self._shown)

    def before_training(self, device: torch.device) -> None:
        modes = {inner: inner.training for inner in self._module.modules()}
        try:
            self._module.eval()
            if not is_sharded(self._module):
                move_model(self._module, device)
            self._before = self._answers(device)
        except Exception as cause:  # The model may still train.
            warn(f"The report will have no answers from before the training: {cause!r}.")
        for inner, mode in modes.items():
            inner.training = mode

    def __call__(self, engine: ManagedEngine) -> list[Sample]:
        each = zip(self._shown, self._before, self._answers(engine.device), strict=True)
        return [
            Sample(text=str(prompt), truth=[Label(answer)], before=old, answer=new, source=name)
            for (prompt, answer, name), old, new in each
        ]

    def _answers(self, device: torch.device | None) -> list[str]:
        if not self._shown:
            return []
        batch = _batch(self._encoder, [self._encoder.prompt(one) for one, _, _ in self._shown])
        inputs = batch.inputs.to(device)
        return self._task.infer(self._module, batch._replace(inputs=inputs))


def _divided(sample: Any) -> tuple[Chat | str, str]:
    """Return a prompt and its answer. A plain text is cut in the middle."""
    if isinstance(sample, Chat):
        last = sample.answers[-1]
        return Chat(sample.messages[:last], sample.tools), sample.messages[last]["content"]
    middle = max(1, sample.rfind(" ", 0, min(200, len(sample) // 2) + 1))
    return sample[:middle], sample[middle:]


def _batch(encoder: LanguageEncoder, rows: Sequence[Sequence[int]]) -> Batch:
    inputs = encoder.inputs(rows, on_left=not isinstance(encoder, Seq2SeqEncoder))
    return Batch(Inputs.of(inputs), None, len(rows))
