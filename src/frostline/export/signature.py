"""Present any model as a function from named tensors to named tensors, as ONNX needs."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import tree_flatten, tree_unflatten
from frostline.errors import FormatError
from frostline.nn.attention import plain_attention
from frostline.nn.graph import Graph
from frostline.sources.experiment import OnnxModel


class FlatModel(nn.Module):
    """Computes in float32, which every runtime has. Other arguments than tensors are constants."""

    def __init__(self, subject: OnnxModel) -> None:
        super().__init__()
        self.model = subject.model.float().cpu()
        self.eval()
        example = subject.example.map(lambda x: (x.float() if x.is_floating_point() else x).cpu())
        self._leaves, self._tree = tree_flatten((example.args, example.kwargs))
        # These are copies, since the exporter takes one tensor given twice for one input.
        self.example = tuple(
            leaf.clone(memory_format=torch.contiguous_format)
            for leaf in self._leaves
            if isinstance(leaf, Tensor)
        )
        given = dict(zip(_parameters(self.model, len(example.args)), example.args, strict=True))
        inputs = subject.inputs or [name for name, _ in _named(given | example.kwargs, "")]
        try:
            with torch.no_grad():
                found = [name for name, _ in _named(self._call(self.example), "")]
        except (RuntimeError, TypeError, IndexError) as cause:
            raise FormatError(
                f"The model cannot take its example batch: {cause}. Check that the data and the "
                "model belong together."
            ) from cause
        if not found:
            raise FormatError("The model returns no tensor, so there is nothing to export.")
        own = self.model.output_names if isinstance(self.model, Graph) else ()
        outputs = subject.outputs or (own if len(own) == len(found) else found)
        names = _distinct([*inputs, *outputs])
        self.inputs, self.outputs = names[: len(inputs)], names[len(inputs) :]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in _named(self._call(tensors), ""))

    def takes(self, size: int) -> bool:
        """Return whether the model itself runs on a batch of this size."""
        try:
            with torch.no_grad():
                self(*(resized(x, size) for x in self.example))
        except Exception:  # Its own code may object in any way.
            return False
        return True

    def _call(self, tensors: Iterable[Tensor]) -> Any:
        given = iter(tensors)  # Copied below, since the model may write to them.
        leaves = [next(given).clone() if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._tree)
        # Attention's fast path is not what gets exported, and differs where a text is padded.
        with plain_attention():
            return self.model(*args, **kwargs)


def resized(batch: Tensor, size: int) -> Tensor:
    """Return a batch of this size, which takes the samples in turn from the second on."""
    return batch[torch.arange(1, size + 1) % len(batch)] if batch.ndim else batch


def _parameters(model: nn.Module, count: int) -> list[str]:
    """Return the names of the model's first positional arguments."""
    names = list(model.input_names) if isinstance(model, Graph) else []
    if not isinstance(model, Graph | torch.jit.ScriptModule):
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if count == 1 and names[:1] in ([], ["x"]):
        return ["input"]
    return [*names, *(f"input_{n}" for n in range(len(names), count))][:count]


def _named(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors inside a value, named by their keys, fields or positions."""
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        parts = value.items()
    elif is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in fields(value))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = zip(value._fields, value, strict=True)
    elif isinstance(value, tuple | list):
        parts, name = enumerate(value), name or "output"
    for key, part in parts:
        yield from _named(part, f"{name}_{key}" if name else str(key))


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_out"
        found[name] = None
    return list(found)
