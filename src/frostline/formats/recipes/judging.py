"""A recipe's loss, and how its model does on the validation set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostline.data.labelled.datasets import is_picture
from frostline.data.labelled.loading import Loader
from frostline.engine.engine import Engine
from frostline.engine.executor import Inputs
from frostline.formats.recipes import code
from frostline.formats.recipes.assembly import Assembly, calls_of
from frostline.formats.recipes.document import Table
from frostline.formats.recipes.recipe import Recipe
from frostline.run.job import Loss
from frostline.run.samples import Label, Sample, likeliest, spread
from frostline.tasks.classes import Accuracy, rank

_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "mse": F.mse_loss,
    "l1": F.l1_loss,
}
_TOP = 5


def main_loss(recipe: Recipe) -> Table:
    """The table whose loss is validated: [train], unless only a phase names one."""
    tables = (recipe["train"], *recipe.document.top.tables("phase"))
    return next((table for table in tables if "loss" in table), tables[0])


def loss_of(table: Table, assembly: Assembly, smoothing: float = 0) -> Loss:
    """The table's key `loss`. A function of the user's gets the model's outputs as they are."""
    if ":" in table.get("loss", str, ""):
        found = code.find(table, "loss")
        return found() if isinstance(found, type) else found
    logits = assembly.model.logits
    function = table.choice("loss", {"cross_entropy": None, **_ELEMENTWISE}, "cross_entropy")
    if function is None:
        return lambda out, targets: F.cross_entropy(logits(out), targets, label_smoothing=smoothing)

    def loss(outputs: Any, targets: Tensor) -> Tensor:
        values = logits(outputs)
        if assembly.classes and targets.numel() != values.numel():
            targets = F.one_hot(targets, len(assembly.classes))
        return function(values, targets.to(values).view(values.shape))

    return loss


def chances_of(table: Table, assembly: Assembly) -> Callable[[Any], Tensor]:
    """From outputs to probabilities, as the table's loss means them. A regression's stay as they
    are."""
    name, logits = table.get("loss", str, "cross_entropy").lower(), assembly.model.logits
    if "binary" in name or "bce" in name:
        return lambda outputs: logits(outputs).sigmoid()
    if name in _ELEMENTWISE or (":" in name and not assembly.classes):
        return logits
    return lambda outputs: logits(outputs).softmax(1)


@dataclass(frozen=True)
class Judge:
    assembly: Assembly
    loader: Loader
    loss: Loss
    chances: Callable[[Any], Tensor]
    batch: int
    has_classes: bool
    """Whether the model gives a score for each class."""

    @property
    def names(self) -> list[str]:
        """Of its scores."""
        tops = {1, _TOP if len(self.assembly.classes or ()) > 2 * _TOP else 1}
        return [*(f"top{top}" for top in sorted(tops) if self.has_classes), "loss"]

    def scores(self, engine: Engine) -> dict[str, float]:
        return self.tally(engine)[0]

    @torch.no_grad()
    def tally(self, engine: Engine) -> tuple[dict[str, float], Accuracy]:
        """Processes share out the batches."""

        def judge(start: int) -> tuple[float, list[list[int]]]:
            positions = range(count)[start : start + self.batch]
            outputs, targets = self._run(engine, positions)
            total = float(self.loss(outputs, targets)) * len(positions)
            if not self.has_classes:
                return total, []
            each = zip(self.assembly.model.logits(outputs).cpu(), targets.tolist(), strict=True)
            return total, [[kind, rank(row, kind)] for row, kind in each]

        count = len(self.loader.examples)
        parts = engine._replicas.shared_out(range(0, count, self.batch), judge)
        accuracy = Accuracy([one for _, part in parts for one in part], count)
        scores = {name: top for name, top in accuracy.scores(_TOP).items() if name in self.names}
        return scores | {"loss": sum(total for total, _ in parts) / count}, accuracy

    @torch.no_grad()
    def samples(self, engine: Engine) -> list[Sample]:
        examples, names = self.loader.examples, self.assembly.classes
        if not (self.has_classes and names):
            return []
        outputs, targets = self._run(engine, positions := spread(len(examples)))
        chances, found = self.chances(outputs), []
        for key, row, kind in zip(examples.keys[positions].tolist(), chances, targets, strict=True):
            raw = examples.read(key)[0]
            found.append(
                Sample(
                    picture=raw if is_picture(raw) else None,
                    text=raw if isinstance(raw, str) else None,
                    truth=[Label(names[kind])],
                    predictions=likeliest(row, names),
                    source=Path(examples.name(key)).name,
                )
            )
        return found

    def _run(self, engine: Engine, positions: Sequence[int]) -> tuple[Any, Any]:
        given, targets = self.loader.batch(positions)
        inputs = Inputs.of(given)
        outputs = engine(*inputs.args, **inputs.kwargs)
        return outputs, tree_map_only(Tensor, lambda t: t.to(engine._device), targets)


def judge_of(assembly: Assembly, loader: Loader, table: Table, batch: int) -> Judge:
    """Tries the loss on a batch, so that a misfit shows now and at its line."""
    loss, module = loss_of(table, assembly), assembly.model.module
    given, targets = loader.batch([0, len(loader.examples) - 1])
    with code.running(table, "loss", "computing the loss"):
        outputs, _ = calls_of(module, Inputs.of(given))
        if not isinstance(value := loss(outputs, targets), Tensor) or value.numel() != 1:
            raise table.error("loss", "the loss must be a tensor of one value, the batch's mean.")
        shape = assembly.model.logits(outputs).shape[1:] if assembly.classes else None
    return Judge(
        assembly,
        loader,
        loss,
        chances_of(table, assembly),
        batch,
        shape == (len(assembly.classes or ()),),
    )
