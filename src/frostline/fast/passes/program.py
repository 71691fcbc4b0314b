"""The unit of work that a pass rewrites."""

from dataclasses import dataclass, field

from torch import Tensor

from frostline.fast.cache.features import CacheEstimate, FeatureCache
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.node import Node


@dataclass(slots=True)
class Program:
    """Holds the work that must be done now, because the model's code reads the `targets`."""

    nodes: list[Node]
    """The nodes that are left to run, in order. A pass may add, remove and change them."""
    targets: list[Node]
    wanted: set[Node]
    """The nodes whose values are read now or may be read later. A pass must keep their meaning."""
    weights: FrozenWeights
    cache: FeatureCache | CacheEstimate | None
    results: dict[Node, Tensor] = field(default_factory=dict)
    """The values that a pass has already found."""
