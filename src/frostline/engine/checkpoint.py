"""Store an engine's state as a safetensors file, or as a folder of shards.

The model's tensors keep their `state_dict` keys. Optimizer and generator state have keys under
`frostline/`, and all else is JSON in the header.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from frostline.codecs import sharded_folders
from frostline.codecs.tensor_files import (
    ELSEWHERE,
    PRIVATE,
    StoredTensors,
    commit_shards,
    open_checkpoint,
    write_safetensors,
)
from frostline.errors import FormatError, some, warn
from frostline.plan import descriptions
from frostline.plan.decisions import require_known_format
from frostline.plan.planner import Planner
from frostline.plan.rng import Generators, as_tensor, as_text
from frostline.tensors.digests import digest

FORMAT = 3
"""A checkpoint that has the whole model is still written in format 2."""
_OPTIMIZER = f"{PRIVATE}optimizer/"
_COPIES = f"{PRIVATE}copies/"
_RANDOM = f"{PRIVATE}random/"
_REQUIRED = ("steps", "seed", "manual", "frozen", "optimizers")
_OPTIONAL = ("base", "decisions")
_NOT_IN_HEADER = ("model", "state", "copies", "generators")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Holds an engine's state. The names and the order of the fields are those of the header."""

    steps: int
    seed: int
    manual: dict[str, bool]
    frozen: list[str]
    optimizers: dict[str, str]
    """The kind of optimizer that each parameter has."""
    model: Mapping[str, Tensor]
    state: Mapping[str, Mapping[str, Any]]
    """Each parameter's optimizer state, as tensors or plain values."""
    copies: Mapping[str, Tensor]
    """Master copies, averages, and the buffers outside the `state_dict` that have changed."""
    generators: list[Generators]
    """The state of each rank's random generators."""
    thaws: dict[str, int | None] = field(default_factory=dict)
    loss_scale: list[float] | None = None
    rules: list[str] | None = None
    """Format 1 has neither the rules nor the fields that follow."""
    rates: dict[str, list[float | None]] = field(default_factory=dict)
    answers: list[tuple[str, list[bool]]] = field(default_factory=list)
    ledger: dict[str, Any] = field(default_factory=dict)
    """The ledger's last link, and its counts of phases and skipped branches."""
    run: dict[str, Any] = field(default_factory=dict)
    """What the loop needs, such as the position in the data."""
    flags: dict[str, bool] = field(default_factory=dict)
    """The values of `requires_grad` that the user changed after the start."""
    packed: list[str] = field(default_factory=list)
    """The keys of the frozen parts of packed weights."""
    skips_rows: bool = False
    """Whether rows that nothing reads are left out, which changes rounding and dropout's draws."""
    base: dict[str, Any] | None = None
    """The `BaseRecord` of an adapter's run. It has the digests of what `model` lacks."""
    decisions: dict[str, Any] | None = None
    """What `FreezeSettled` or `SampleBlocks` has decided, and measured so far."""

    def write(
        self,
        path: Path,
        digests: Mapping[str, str],
        elsewhere: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Write the file. `digests` are those already known. `elsewhere` lists the tensors that
        other files hold, by the path of each from this one's folder."""
        tensors, about = self.contents(digests, elsewhere)
        if sharded_folders.is_sharded_folder(path):
            place = sharded_folders.make_place(path)
            write_safetensors(place / "whole.safetensors", tensors)
            commit_shards(path, place, {n: list(t.shape) for n, t in tensors.items()}, about)
        else:
            write_safetensors(path, tensors, about)

    def contents(
        self, digests: Mapping[str, str], elsewhere: Mapping[str, Sequence[str]] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors to store, and the header."""
        tensors = dict(self.model)
        state = {f"{name}/{k}": v for name, kept in self.state.items() for k, v in kept.items()}
        plain = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        _require_plain(plain)
        tensors |= {_OPTIMIZER + key: value for key, value in state.items() if key not in plain}
        tensors |= {_COPIES + key: value for key, value in self.copies.items()}
        first = dict(self.generators[0])
        for device in [key for key, value in first.items() if isinstance(value, str)]:
            tensors[_RANDOM + device] = as_tensor(first.pop(device))
        about: dict[str, Any] = {"format": FORMAT if self.base else 2}
        header = {key: getattr(self, key) for key in _header_fields()}
        about |= {key: value for key, value in header.items() if value or key not in _OPTIONAL}
        about |= {"state": plain, "generators": [first, *self.generators[1:]]}
        about["sha256"] = {n: digests.get(n) or digest(tensor) for n, tensor in tensors.items()}
        about[ELSEWHERE] = elsewhere or {}
        about["seal"] = _seal(about)
        away = {name for names in about[ELSEWHERE].values() for name in names}
        return {n: t for n, t in tensors.items() if n not in away}, about

    @classmethod
    def read(cls, path: Path, lazily: bool = False) -> "Checkpoint":
        """Read and check a checkpoint. `lazily`, a tensor is read again whenever it is used."""
        tensors, about = open_checkpoint(path, low_memory=lazily)
        table: Any = StoredTensors if lazily else lambda readers: dict(StoredTensors(readers))
        _require_intact(path, tensors, about)
        require_known_format(about.get("decisions"), path)
        state: dict[str, dict[str, Any]] = {}
        plain = {key: partial(lambda v: v, value) for key, value in about.get("state", {}).items()}
        for key, read in (tensors.under(_OPTIMIZER) | plain).items():
            name, _, part = key.rpartition("/")
            state.setdefault(name, {})[part] = read
        first, *others = about.get("generators", [{}])
        first |= {device: as_text(read()) for device, read in tensors.under(_RANDOM).items()}
        return cls(
            **{key: about[key] for key in _header_fields() if key in about},
            model=table({n: r for n, r in tensors.under("").items() if not n.startswith(PRIVATE)}),
            state={name: table(readers) for name, readers in state.items()},
            copies=table(tensors.under(_COPIES)),
            generators=[first, *others],
        )

    def require_fit(self, path: Path, model: dict[str, Tensor], optimizers: dict[str, str]) -> None:
        ours, theirs = ({n: (t.shape, t.dtype) for n, t in m.items()} for m in (model, self.model))
        if odd := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise FormatError(
                f"{path}: saved from another network: {some(odd)} is missing on one side, or has "
                "another shape or type. Build the model that it was saved from."
            )
        saved = self.optimizers
        if odd := [name for name in optimizers | saved if optimizers.get(name) != saved.get(name)]:
            raise FormatError(
                f"{path}: {some(odd)} was saved with optimizer {saved.get(odd[0])}, but now has "
                f"{optimizers.get(odd[0])}. Give the rules that it was saved with."
            )

    def changes(self, planner: Planner) -> list[str]:
        """Describe how the planner's rules differ from those that this was saved with."""
        if self.rules is None:
            return []
        rules = descriptions.describe_rules(planner)
        before, now = Counter(self.rules), Counter(rules)
        found = [f"{rule} is gone" for rule in before - now]
        found += [f"{rule} is new" for rule in now - before]
        if not found and _sorted_by_kind(rules) != _sorted_by_kind(self.rules):
            found.append("the rules are in another order")
        return found or [
            f"the schedule of the rate of {name} gives other values"
            for name, values in descriptions.rates_so_far(planner, self.steps).items()
            if not all(map(_are_close, values, self.rates.get(name, ())))
        ]

    def warn_of_other_answers(self, planner: Planner) -> None:
        """Warn if a `when` has changed. That is no error, since it may follow outside state."""
        now = descriptions.answers_so_far(planner, self.steps)
        for (rule, before), (same, answers) in zip(self.answers, now, strict=False):
            if rule == same and before != answers:
                warn(
                    f"The when of {rule} now answers otherwise than when the checkpoint was saved."
                )


def _header_fields() -> list[str]:
    return [each.name for each in fields(Checkpoint) if each.name not in _NOT_IN_HEADER]


def _sorted_by_kind(rules: Sequence[str]) -> list[str]:
    """Sort rules by kind only, since their order counts only among those of one kind."""
    return sorted(rules, key=lambda rule: rule.partition("(")[0])


def _are_close(a: float | None, b: float | None) -> bool:
    """Compare learning rates. Another machine's cosine may differ in the last bit."""
    return a is None or b is None or abs(a - b) <= 1e-12 * max(a, b)


def _seal(about: Mapping[str, Any]) -> str:
    content = json.dumps({key: value for key, value in about.items() if key != "seal"})
    return hashlib.sha256(content.encode()).hexdigest()


def _require_intact(path: Path, tensors: Mapping[str, Tensor], about: Any) -> None:
    if isinstance(about, dict) and about.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise FormatError(
            f"{path}: checkpoint format {about['format']} is newer than this frostline, which "
            f"reads up to format {FORMAT}. Upgrade frostline."
        )
    if not isinstance(about, dict) or not about.keys() >= {*_REQUIRED, "sha256"}:
        raise FormatError(
            f"{path}: not a frostline checkpoint. Load plain weights with "
            "model.load_state_dict(safetensors.torch.load_file(path))."
        )
    found, recorded = {name: digest(tensor) for name, tensor in tensors.items()}, about["sha256"]
    damaged = [name for name in recorded | found if found.get(name) != recorded.get(name)]
    if (about.get("format") != 1 or "seal" in about) and about.get("seal") != _seal(about):
        damaged.append("its header")
    if damaged:
        raise FormatError(
            f"{path}: damaged: {some(damaged)} does not match its digest. "
            "Use an earlier checkpoint."
        )


def _require_plain(values: dict[str, Any]) -> None:
    for key, value in values.items():
        try:
            json.dumps(value)
        except TypeError:
            raise FormatError(
                f"Optimizer state {key} is a {type(value).__name__}, which a checkpoint cannot "
                "hold. Use an optimizer whose state is tensors and plain values."
            ) from None
