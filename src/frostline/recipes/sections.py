"""The keys of `[model]`, `[data]`, `[augment]` and `[train]`, with their types and defaults."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

Count = Annotated[int, Field(ge=1)]
Side = Annotated[int, Field(ge=1, le=14_000)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Part = Annotated[float, Field(gt=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Length = int | str


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    source: str | None = None
    revision: str | None = None
    storage: Literal["float32", "published"] = "float32"
    new_tokens: tuple[str, ...] | None = None
    loader: str | None = None
    pretrained: bool | None = None
    weights: str | None = None
    head: str | None = None
    arguments: dict[str, Any] | None = None
    outputs: str | tuple[str, ...] | None = None
    keep_freezes: bool = True
    python_layers: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class DataKeys:
    train: str | None = None
    valid: str | None = None
    inputs: tuple[str, ...] | str | None = None
    target: tuple[str, ...] | str | None = None
    target_mean: float | tuple[float, ...] | None = None
    target_std: Positive | tuple[Positive, ...] | None = None
    split_column: str | None = None
    split: Annotated[float, Field(ge=0, lt=1)] | None = None
    seed: Seed = 0
    limit: Count | None = None
    valid_limit: Count | None = None
    classes: tuple[str, ...] | str | None = None
    arguments: dict[str, Any] | None = None
    size: Side | tuple[Side, Side] | None = None
    channels: Literal[1, 3] | None = None
    crop: Part | None = None
    stretch: bool | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    mean: float | tuple[float, ...] | None = None
    std: Positive | tuple[Positive, ...] | None = None
    bgr: bool | None = None
    round_centre: bool | None = None
    processor: str | None = None
    tokens: Count | None = None
    padding: Literal["longest", "fixed"] | None = None
    layout: Literal["chats", "prompts", "texts"] | None = None
    chat_template: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True, kw_only=True)
class AugmentKeys:
    flip: bool = False
    flip_vertical: bool = False
    shift: Annotated[int, Field(ge=0)] = 0
    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    area: Part = 1
    colour: Share = 0
    erase: Share = 0
    views: Count | None = None


@dataclass(frozen=True, kw_only=True)
class TrainKeys:
    epochs: Count | None = None
    steps: Count | None = None
    batch: Count = 32
    accumulate: Count = 1
    seed: Seed = 0
    task: str | None = None
    loss: str = "cross_entropy"
    label_smoothing: Share = 0
    class_weights: Literal["balanced"] | tuple[Weight, ...] | dict[str, Weight] | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    frozen_precision: Literal["float32", "bfloat16", "int8"] = "float32"
    frozen_precision_on: str | None = None
    validate_every: Length | None = None
    best: str | None = None
    patience: Count | None = None
    checkpoint_every: Length | None = None
    keep: Count = 2
    cache: str = "auto"
    cache_gb: Positive | None = None
    cache_half: bool = False
    fast: bool = True
    compile: bool = False
    shard: bool = False
    tensorboard: bool = False
    spike_guard: bool = True


SECTIONS = {"model": ModelKeys, "data": DataKeys, "augment": AugmentKeys, "train": TrainKeys}
