"""Check that the labels of a net's data are within the classes of the layers that read them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from frostline.codecs.error_list import ErrorList
from frostline.codecs.prototxt import quoted
from frostline.errors import FormatError
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.losses import ByClass


class LabelRange(NamedTuple):
    """Says which labels a layer that reads them allows."""

    limit: int
    ignored: int | None
    reader: str

    def problem(self, label: float) -> str | None:
        if math.isfinite(label) and (int(label) == self.ignored or 0 <= int(label) < self.limit):
            return None
        return (
            f"the class {label:g} is out of range, as {self.reader} has {self.limit} classes, from "
            f"0 to {self.limit - 1}. Correct the label, or num_output."
        )


Allowed = Mapping[str | None, Sequence[LabelRange]]
"""This maps each input to its ranges. `None` stands for labels that the net has no input for."""


class SourceStats(NamedTuple):
    source: str
    samples: int
    counts: Counter[int]
    """Each class has its number of samples here."""


def check_values(
    values: Tensor, allowed: Sequence[LabelRange], origin: str, errors: ErrorList
) -> Counter[int]:
    """Note what is wrong with these values, and return the count of each class among labels."""
    if not values.isfinite().all():
        errors.add(str(not_finite(origin)))
    elif allowed:
        labels, times = values.long().unique(return_counts=True)
        check_labels(labels.tolist(), allowed, origin, errors)
        return Counter(dict(zip(labels.tolist(), times.tolist(), strict=True)))
    return Counter()


def check_labels(
    labels: Iterable[float], allowed: Sequence[LabelRange], origin: str, errors: ErrorList
) -> None:
    found = (classes.problem(label) for label in labels for classes in allowed)
    if problem := next(filter(None, found), None):
        errors.add(f"{origin}: {problem}")


def not_finite(origin: str) -> FormatError:
    return FormatError(f"{origin}: has values that are not finite. Replace them.")


def allowed_labels(layout: Layout) -> Allowed:
    """Return the allowed labels of each input whose values reach a layer as labels, unchanged."""
    origins, found = {top: top for top in layout.inputs}, dict[str | None, list[LabelRange]]()
    for layer in layout.layers:
        if layer.type in ("Split", "Flatten", "Reshape") and layer.bottoms[0] in origins:
            origins[layer.node] = origins[layer.bottoms[0]]
        if layer.type in ("SoftmaxWithLoss", "Accuracy") and layer.bottoms[1] in origins:
            module = layer.module()
            assert isinstance(module, ByClass)
            count = layout.shapes[layer.bottoms[0]][module.axis]
            where = f"{quoted(layer.block['bottom'][0])} at {layer.block.where()}"
            known = found.setdefault(origins[layer.bottoms[1]], [])
            if all(other[:2] != (count, module.ignored) for other in known):
                known.append(LabelRange(count, module.ignored, where))
    return found
