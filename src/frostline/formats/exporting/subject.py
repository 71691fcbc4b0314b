"""What is exported, whichever kind of file described it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from frostline.engine.executor import Inputs
from frostline.errors import FormatError, some


@dataclass(frozen=True)
class Deployed:
    """The model as it is used after training."""

    model: nn.Module
    example: Inputs
    """A batch of two, unless the model is tied to another size."""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    """Names, where the model's code does not give them."""
    about: Mapping[str, Any] = field(default_factory=dict)
    """Plain data that its user needs, such as the classes."""


@dataclass(frozen=True)
class Native:
    ending: str
    """Empty for a folder."""
    write: Callable[[Path], None]


@dataclass(frozen=True)
class Subject:
    state: Mapping[str, Any]
    """Its `state_dict`."""
    deployed: Callable[[], Deployed]
    native: Native | None = None
    sources: Sequence[Path] = ()
    """Further files that it was read from."""


def require_loaded(fresh: Sequence[str], weights: Path) -> None:
    if fresh:
        raise FormatError(
            f"{weights}: has nothing for layers {some(fresh)}, which would be exported with random "
            "values. Give weights for the whole network, such as a run's final ones."
        )
