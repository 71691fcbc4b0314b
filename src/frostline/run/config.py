"""What the user has asked of `train`, and of the commands that look at a run before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from frostline.engine.devices import choose_device
from frostline.engine.distributed.communicator import launched_as
from frostline.fast.cache.settings import Cache
from frostline.plan.rules import Rule
from frostline.plan.update_rules import FrozenPrecision
from frostline.run.job import RunOptions
from frostline.tensors.digests import file_digest


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The fields are named after the flags. One that is not at its default overrides a recipe."""

    net: Path
    data: Path | None = None
    valid: Path | None = None
    task: str | None = None
    inputs: Sequence[str] = ()
    target: str | None = None
    weights: Path | None = None
    out: Path = Path("run")
    steps: int | None = None
    """The run stops this many updates after its first, and the schedule stays as it is."""
    freeze: Sequence[str] = ()
    settings: Sequence[str] = ()
    clear: bool = False
    resume: bool = False
    checkpoint_every: int | None = None
    validate_every: int | None = None
    keep: int = 2
    cache: str | None = None
    cache_gb: float | None = None
    cache_half: bool = False
    views: int | None = None
    frozen_precision: str | None = None
    compile: bool = False
    shard: bool = False
    tensorboard: bool = False
    spike_guard: bool = True
    seed: int | None = None
    device: str = "auto"
    fast: bool = True

    workers: int = 0
    """`train` sets this to the number of threads that may load batches."""
    first_step: int | None = None
    """`train` sets this when it resumes a run, whose checkpoint will replace all weights."""

    @property
    def needs_recipe(self) -> bool:
        """Whether a flag was given that a network file cannot take by itself."""
        return bool(self.settings or self.task or self.inputs or self.target)

    def with_precision(self, rules: Sequence[Rule]) -> Sequence[Rule]:
        """Add the rule for `frozen_precision`, unless a recipe has already made it."""
        has_rule = any(isinstance(rule, FrozenPrecision) for rule in rules)
        if has_rule or self.frozen_precision is None or self.frozen_precision == "float32":
            return rules
        return [*rules, FrozenPrecision(self.frozen_precision)]

    @property
    def is_sharded(self) -> bool:
        return self.shard and launched_as()[1] > 1

    def run_options(self) -> RunOptions:
        is_automatic = self.cache in (None, "auto")
        place = "memory" if is_automatic else str(self.cache)
        is_off = self.cache == "off"
        return RunOptions(
            out=self.out,
            cache=None if is_off else Cache(place, gigabytes=self.cache_gb, half=self.cache_half),
            if_it_pays=is_automatic,
            device=choose_device(self.device),
            seed=self.seed or 0,
            fast=self.fast,
            resume=self.resume,
            keep=self.keep,
            compile=self.compile,
            tensorboard=self.tensorboard,
            spike_guard=self.spike_guard,
            shard=self.shard,
        )

    def input_files(self) -> dict[str, str]:
        """Return where the run's inputs came from, for its record."""
        paths = {"net": self.net, "data": self.data, "weights": self.weights}
        found = {key: str(path) for key, path in paths.items() if path}
        return found | ({"weights_sha256": file_digest(self.weights)} if self.weights else {})
