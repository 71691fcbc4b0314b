"""An engine's state as one safetensors file.

The model's tensors keep their `state_dict` keys. Optimizer and generator state have keys under
`frostline/`, and all else is JSON in the header.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frostline.codecs.tensor_files import PRIVATE, read_safetensors, write_safetensors
from frostline.errors import FormatError, some
from frostline.proof.digests import digest

FORMAT = 1
_OPTIMIZER = f"{PRIVATE}optimizer/"
_COPIES = f"{PRIVATE}copies/"
_RANDOM = f"{PRIVATE}random/"
_FACTS = ("steps", "seed", "manual", "frozen", "optimizers")


@dataclass(frozen=True)
class Checkpoint:
    steps: int
    seed: int
    manual: dict[str, bool]
    frozen: list[str]
    optimizers: dict[str, str]
    """The kind of optimizer that each parameter has."""
    thaws: dict[str, int | None]
    loss_scale: list[float] | None
    model: dict[str, Tensor]
    state: dict[str, dict[str, Any]]
    """Tensors, or plain values."""
    copies: dict[str, Tensor]
    """Master copies and averages."""
    random: dict[str, Tensor]

    def write(self, path: Path) -> None:
        tensors = dict(self.model)
        state = {f"{name}/{k}": v for name, kept in self.state.items() for k, v in kept.items()}
        plain = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        _require_plain(plain)
        tensors |= {_OPTIMIZER + key: value for key, value in state.items() if key not in plain}
        tensors |= {_COPIES + key: value for key, value in self.copies.items()}
        tensors |= {_RANDOM + device: state for device, state in self.random.items()}
        about: dict[str, Any] = {"format": FORMAT} | {key: getattr(self, key) for key in _FACTS}
        about |= {"thaws": self.thaws, "loss_scale": self.loss_scale, "state": plain}
        about["sha256"] = {name: digest(tensor) for name, tensor in tensors.items()}
        write_safetensors(path, tensors, about)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        tensors, about = read_safetensors(path)
        if isinstance(about, dict) and about.get("format", FORMAT) != FORMAT:
            raise FormatError(
                f"{path}: checkpoint format {about['format']} is newer than this frostline, which "
                f"reads format {FORMAT}. Upgrade frostline."
            )
        if not isinstance(about, dict) or not about.keys() >= {*_FACTS, "sha256"}:
            raise FormatError(
                f"{path}: not a frostline checkpoint. Load plain weights with "
                "model.load_state_dict(safetensors.torch.load_file(path))."
            )
        found = {name: digest(tensor) for name, tensor in tensors.items()}
        if damaged := [
            n for n in about["sha256"] | found if found.get(n) != about["sha256"].get(n)
        ]:
            raise FormatError(
                f"{path}: damaged: {some(damaged)} does not match its digest. "
                "Use an earlier checkpoint."
            )
        state: dict[str, dict[str, Any]] = {}
        for key, value in (_under(_OPTIMIZER, tensors) | about.get("state", {})).items():
            name, _, part = key.rpartition("/")
            state.setdefault(name, {})[part] = value
        model = {name: tensor for name, tensor in tensors.items() if not name.startswith(PRIVATE)}
        facts = {key: about[key] for key in _FACTS} | {"thaws": about.get("thaws", {})}
        facts |= {"loss_scale": about.get("loss_scale"), "copies": _under(_COPIES, tensors)}
        return cls(**facts, model=model, state=state, random=_under(_RANDOM, tensors))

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
                f"{optimizers.get(odd[0])}. Give the Engine the rules that it was saved with."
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


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def random_state(model: dict[str, Tensor]) -> dict[str, Tensor]:
    devices = {tensor.device for tensor in model.values() if tensor.is_cuda}
    return {"cpu": torch.get_rng_state()} | {str(d): torch.cuda.get_rng_state(d) for d in devices}


def restore_random_state(saved: dict[str, Tensor], model: dict[str, Tensor]) -> None:
    torch.set_rng_state(saved["cpu"].clone())
    for device in random_state(model).keys() & saved.keys() - {"cpu"}:
        torch.cuda.set_rng_state(saved[device].clone(), device)
