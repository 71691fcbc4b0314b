"""The `Task` interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from torch import Tensor

from frostline.codecs.columns import table
from frostline.data.pipeline import Batch
from frostline.engine.executor import Select
from frostline.errors import PlanError
from frostline.tasks.scores import shown

REPORT_THRESHOLD = 0.25
"""A run's report shows the predictions that score above this."""


class Label(NamedTuple):
    """A prediction, or a true label, which has no score."""

    name: str
    score: float | None = None
    box: Sequence[float] | None = None
    """A box is its left, top, width and height, in the image's pixels. In a text, it is the
    positions of an entity's start and end."""
    class_id: int = 0

    def part_of(self, text: str) -> str:
        """Return an entity's own characters."""
        return text[slice(*map(int, self.box or (0,)))]


Annotation = tuple[Sequence[Label], Sequence[Label]]
"""A sample's true labels, and the predictions for it with the likeliest first."""
Summary = tuple[str, dict[str, Any]]
"""A result as text for people, and as data for `--json`."""
Head = Literal["sample", "token", "language"]
"""A head gives scores for a whole sample, for each of its tokens, or for the next token."""
PredictionKind = Literal["ranking", "set", "values", "spans"]
"""A sample's predictions are its likeliest classes, all its labels, its numbers or its entities."""
THRESHOLDS: Mapping[PredictionKind, float] = {"ranking": 0.25, "set": 0.5, "values": 0, "spans": 0}
"""`predict` gives what scores above this, unless it is told otherwise."""


class Task(ABC):
    """Says what a model is trained to do. A subclass needs only `loss`.

    A recipe names a subclass as `[train] task = "file.py:Class"`. Each method gets the model's
    outputs for one batch as they are, and the batch's targets on the same device. For data with
    classes, the targets are positions in `self.classes`.
    """

    metrics: Mapping[str, Literal["min", "max"]] = MappingProxyType({})
    """This says which way each score is better, where its name does not."""
    needs_classes: bool | None = None
    """Data with classes is required if this is true, and refused if it is false."""
    head: Head = "sample"
    """A source with several kinds of head gives the model this one."""
    prediction_kind: PredictionKind = "ranking"
    """`predict` and the report lay the predictions out by this."""
    outputs_are_probabilities = False
    """The model's source sets this, if the model ends with a softmax."""
    reads_only_logits = False
    """If so, the methods get only the main output, and work that it does not need is left out."""

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        self.classes = classes

    def output_size(self, target: Any) -> int | None:
        """Return how many outputs the model's head needs, or None to leave the head as it is.

        `target` is that of the first training sample, or None if the data has classes. By
        default there is an output for each class, or for each value of a number or a vector.
        """
        if self.classes:
            return len(self.classes)
        shape = getattr(target, "shape", () if isinstance(target, float) else None)
        return None if shape is None or len(shape) > 1 else shape[0] if shape else 1

    @abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Return the mean loss of the batch's samples."""

    def count(self, targets: Any) -> float | None:
        """Return how many items the loss is the mean of, if they are not the batch's samples."""
        return None

    def selection(self, targets: Any) -> Select | None:
        """Return what picks the outputs that the other methods get, or None for all of them."""
        return main_output if self.reads_only_logits else None

    def measure(self, outputs: Any, targets: Any) -> Any:
        """Return what `summarize` needs to know of a validation batch, as plain data or tensors.

        By default that is a dict of means over the batch, with the loss as its only entry.
        """
        return {"loss": float(self.loss(outputs, targets))}

    def summarize(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[str, float]:
        """Return the scores, from each batch's measurement and its number of samples.

        The first score picks the best checkpoint, unless the recipe names another.
        """
        each = list(zip(parts, sizes, strict=True))
        return {key: sum(part[key] * size for part, size in each) / sum(sizes) for key in parts[0]}

    def predict(self, outputs: Any, threshold: float) -> Sequence[Sequence[tuple[Any, ...]]]:
        """Return for each sample its predictions, as pairs of a name and a score or value.

        `threshold` is the `--thresh` of `predict`. By default every output is listed.
        """
        return numbered_outputs(self.logits(outputs))

    def logits(self, outputs: Any) -> Tensor:
        """Return the model's main output in float32: the one named `logits`, or else the first."""
        scores = main_output(outputs).float()
        if scores.ndim > 2 and scores[:1].numel() == scores.shape[1]:
            scores = scores.flatten(1)
        return scores.clamp(min=1e-37).log() if self.outputs_are_probabilities else scores

    def infer(self, model: Callable[..., Any], batch: Batch) -> Any:
        """Run the model for validation or prediction, and return the outputs."""
        return model(*batch.inputs.args, **batch.inputs.kwargs)

    def annotate(self, outputs: Any, targets: Any) -> Sequence[Annotation]:
        """Return what a run's report shows of each sample. With nothing, it shows no samples."""
        predictions = [[Label(*p) for p in own] for own in self.predict(outputs, REPORT_THRESHOLD)]
        if not self.classes:
            return [([], own) for own in predictions]
        truth = [[Label(self.classes[number])] for number in targets.tolist()]
        return list(zip(truth, predictions, strict=True))

    def describe(self, parts: Sequence[Any], sizes: Sequence[int]) -> Summary:
        """Return what `eval` prints, from the same arguments as `summarize`."""
        return scores_table(self.summarize(parts, sizes), sum(sizes), "samples")


def main_output(outputs: Any) -> Tensor:
    """Return the output that is named `logits`, or else the first."""
    while not isinstance(outputs, Tensor):
        if isinstance(outputs, Mapping) and outputs:
            outputs = outputs.get("logits", next(iter(outputs.values())))
        elif isinstance(outputs, tuple | list) and outputs:
            outputs = outputs[0]
        else:
            raise PlanError(f"the model gives a {type(outputs).__name__}, and not a tensor.")
    return outputs


def numbered_outputs(values: Tensor) -> list[list[Label]]:
    return [
        [Label(f"output {n}", value, None, n) for n, value in enumerate(row.flatten().tolist())]
        for row in values
    ]


def scores_table(scores: Mapping[str, float], count: int, unit: str) -> Summary:
    rows = [(name, shown(float(value))) for name, value in scores.items()]
    return f"{table(rows, '<>')}\n\nOn {count:,} {unit}.", {**scores, "images": count}


def numbered(count: int) -> list[str]:
    """Return names for classes or outputs that have none."""
    return [str(number) for number in range(count)]


def class_name(number: int, names: Sequence[str] | None) -> str:
    return names[number] if names and 0 <= number < len(names) else f"class {number}"
