"""Put back the attributes in which a module notes that it has rearranged its weights.

RWKV rescales its weights in evaluation mode, loralib merges its adapter and bitsandbytes repacks,
each once, and each sets a flag to say so. If only the weights were put back, every later call would
compute with the old weights as if they were the new ones.
"""

import inspect
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from frostline._torch_compat import CALL_ATTRIBUTE
from frostline.plan.model_index import ModelIndex, enclosing, lineage, parent_of
from frostline.tensors.storage import PLAIN_TYPES

_ENTRY_POINTS = ("forward", CALL_ATTRIBUTE, "train")
_FLAGS = (bool, str)
_FLAGS_AND_COUNTERS = (bool, str, int, float, tuple)
_ABSENT = object()


def running_module() -> nn.Module | None:
    """Return the innermost module that is being called, or having its mode set."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in _ENTRY_POINTS:
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module):
                return module
        frame = frame.f_back
    return None


class ModuleFlags:
    def __init__(
        self, model_index: ModelIndex, names: Iterable[str], in_eval: Container[int]
    ) -> None:
        """`names` are the guarded tensors, and `in_eval` has the `id` of each frozen module."""
        self._model_index, self._in_eval = model_index, in_eval
        around = {model_index.modules[name] for name in enclosing(map(parent_of, names))}
        self._modules = [m for m in around if not type(m).__module__.startswith("torch.nn.")]
        self._subclassed = [n for n, t in model_index.tensors(names) if type(t) not in PLAIN_TYPES]
        self._of_modules: dict[nn.Module, dict[str, Any]] = {}
        self._of_tensors: dict[str, list[tuple[object, dict[str, Any]]]] = {}

    def record(self) -> None:
        """Note the attributes as they are before a pass."""
        refs = self._model_index.refs
        self._of_modules = {module: vars(module).copy() for module in self._modules}
        self._of_tensors = {
            name: [(holder, vars(holder).copy()) for holder in _holders(refs[name].tensor)]
            for name in self._subclassed
        }

    def restore(self, writers: Mapping[str, nn.Module | None]) -> set[nn.Module]:
        """Put back the flags around these changed tensors, and end the pass. Return the modules
        whose flags had changed.

        A frozen module is a fixed function, so its counters go back too. A module that trains keeps
        its counters, and loses its flags only if it made the write or lies inside the one that did.
        """
        modules, reset = self._model_index.modules, set()
        for name, writer in writers.items():
            for holder, before in self._of_tensors.get(name, ()):
                vars(holder).clear()
                vars(holder).update(before)
            outwards = [modules[outer] for outer in (*lineage(parent_of(name)), "")]
            inside = outwards.index(writer) if writer in outwards else 0
            for depth, module in enumerate(outwards):
                is_frozen = id(module) in self._in_eval
                kinds = _FLAGS_AND_COUNTERS if is_frozen else _FLAGS
                if (is_frozen or depth <= inside) and self._reset(module, kinds):
                    reset.add(module)
        self.forget()
        return reset

    def forget(self) -> None:
        """End a pass, and put nothing back."""
        self._of_modules, self._of_tensors = {}, {}

    def _reset(self, module: nn.Module, kinds: tuple[type, ...]) -> bool:
        if (before := self._of_modules.pop(module, None)) is None:
            return False
        now = vars(module)
        keys = [
            key
            for key, value in now.items()
            if isinstance(value, kinds) and key != "training"
            if before.get(key, _ABSENT) is not value
        ]
        for key in keys:
            del now[key]
        now.update({key: before[key] for key in keys if key in before})
        return bool(keys)


def _holders(tensor: Tensor) -> Iterator[object]:
    """Yield the tensor and the objects on it that describe its packing, such as a `quant_state`."""
    yield tensor
    for value in vars(tensor).values():
        is_settings = not isinstance(value, Tensor | nn.Module | type) and not callable(value)
        if is_settings and hasattr(value, "__dict__") and not hasattr(value, "_value_"):
            yield value
