"""The record that a model keeps of each of its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from frostline.caffe2._net import BlobReference


class ParameterTags:
    WEIGHT = "WEIGHT"
    BIAS = "BIAS"
    COMPUTED_PARAM = "COMPUTED_PARAM"


@dataclass(eq=False)
class ParameterInfo:
    param_id: int | None
    param: BlobReference
    shape: Sequence[int] | None = None
    grad: Any = None
    blob_copy: dict[int, BlobReference] | None = None
    """Holds the parameter's copies in other dtypes, by `core.DataType`."""
    optimizer: Any = None
    """This is the optimizer that a `UseOptimizer` block gave the parameter, if any."""
    tags: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.name

    @property
    def blob(self) -> BlobReference:
        return self.param

    @property
    def name(self) -> str:
        return str(self.param)
