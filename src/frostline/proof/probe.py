"""Take fingerprints of what frozen modules compute.

Equal bytes are not enough: a module in the wrong mode, or with another epsilon, has the same ones.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from frostline._torch_compat import tree_leaves, tree_map_only, version_of
from frostline.tensors.digests import digest
from frostline.tensors.parts import is_plain_leaf, needs_gradient, tensor_leaves

TOLERANCE = 1e-3
"""This is a share of the output's scale. Another machine or thread count may round differently."""


class Fingerprint(TypedDict):
    given: str
    """A digest of where the inputs came from. Outputs are compared only if this is the same."""
    sha256: str
    sketch: list[float]
    """The output's root mean square, then four projections of the same scale."""


def fingerprint(
    fixed: Mapping[str, nn.Module], inputs: Any, forward: Callable[[], object]
) -> dict[str, Fingerprint]:
    """Watch the outermost `fixed` modules during one pass over the probe `inputs`.

    A module's input is kept if it is the probe, or came straight from another fixed module.
    Any other may depend on something that trains, so seeded noise takes its place.
    """
    recorder = _OutputRecorder(inputs)
    with ExitStack() as hooks:
        for module, name in {module: name for name, module in fixed.items()}.items():
            if not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                enter = module.register_forward_pre_hook(
                    recorder.enter, with_kwargs=True, prepend=True
                )
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(partial(recorder.leave, name)))
        forward()
    return recorder.found


def changed_outputs(
    before: Mapping[str, Fingerprint], after: Mapping[str, Fingerprint]
) -> list[str]:
    """Return the modules that were given the same input and computed another output."""
    return [
        name
        for name, old in before.items()
        if (new := after.get(name)) and new["given"] == old["given"] and not _agree(old, new)
    ]


def _agree(old: Fingerprint, new: Fingerprint) -> bool:
    limit = TOLERANCE * old["sketch"][0]
    pairs = zip(old["sketch"], new["sketch"], strict=True)
    return old["sha256"] == new["sha256"] or all(abs(a - b) <= limit for a, b in pairs)


def _hash(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _sketch(outputs: list[Tensor]) -> list[float]:
    values = torch.cat([output.detach().cpu().double().flatten() for output in outputs])
    values = values.nan_to_num(0, 0, 0) / math.sqrt(max(1, len(values)))
    signs = torch.randint(2, (4, len(values)), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return [float(f"{n:.7g}") for n in (values.norm(), *(signs.double() @ values))]


class _OutputRecorder:
    def __init__(self, inputs: Any) -> None:
        self.found: dict[str, Fingerprint] = {}
        self._depth = 0
        self._given: str | None = None
        self._known_tensors: dict[int, tuple[Tensor, int, str]] = {}
        self._remember(tensor_leaves(inputs), "probe")

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        leaves = tree_leaves((args, kwargs))
        self._given = None  # An object that we cannot look into leaves the module unprobed.
        if all(map(is_plain_leaf, leaves)):
            self._given = _hash(self._describe(leaf) for leaf in leaves)[:16]
        return tree_map_only(Tensor, self._known_or_noise, (args, kwargs))

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth or self._given is None or not (outputs := tensor_leaves(output)):
            return
        if needs_gradient(outputs):
            return  # Something that trains reaches into it, such as an adapter in a hook.
        while name in self.found:  # A shared module is being used again.
            name += "'"
        sha256 = _hash(digest(tensor) for tensor in outputs)
        self.found[name] = {"given": self._given, "sha256": sha256, "sketch": _sketch(outputs)}
        self._remember(outputs, name + self._given)

    def _remember(self, tensors: list[Tensor], source: str) -> None:
        for index, tensor in enumerate(tensors):
            self._known_tensors[id(tensor)] = tensor, version_of(tensor), f"{source}/{index}"

    def _source(self, tensor: Tensor) -> str | None:
        _, version, source = self._known_tensors.get(id(tensor), (None, None, None))
        return source if version == version_of(tensor) else None

    def _describe(self, leaf: Any) -> str:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        if not leaf.is_floating_point():
            return digest(leaf)
        return self._source(leaf) or f"noise{list(leaf.shape)}"

    def _known_or_noise(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or self._source(tensor):
            return tensor
        return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
