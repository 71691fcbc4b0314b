"""Recognise a `forward` that only passes values between its module's children.

Code can write to a frozen tensor only if it can name a way to it. So the test is of the names that
the code uses, and any name that is not known to be harmless fails it.
"""

import dis
from collections.abc import Container
from functools import cache
from types import CodeType, FunctionType

import torch
import torch.nn.functional as F
from torch import nn

from frostline._torch_compat import submodules

_OPERATIONS = frozenset(
    """add cat chunk contiguous dropout flatten gelu mean mul permute relu reshape shape sigmoid
    silu size squeeze sum tanh transpose unsqueeze view adaptive_avg_pool2d avg_pool2d max_pool2d
    training""".split()  # noqa: SIM905
)
_CONSTANTS = (bool, int, float, type(None))


def only_wires(module: nn.Module, tensor_names: Container[str]) -> bool:
    """`tensor_names` has every name under which any module of the model keeps a tensor."""
    kind, seen = type(module), set[str]()
    if kind.__call__ is not nn.Module.__call__ or kind.__getattr__ is not nn.Module.__getattr__:
        return False
    if hasattr(kind, "__del__"):  # It would run for the copies that `DirectCalls` makes.
        return False

    def is_harmless(name: str) -> bool:
        if name in tensor_names:
            return False
        if name in vars(module):
            return isinstance(vars(module)[name], _CONSTANTS)
        if name in seen:
            return True
        seen.add(name)
        if name != "forward" and hasattr(nn.Module, name):
            return False
        if hasattr(kind, name):
            names = _attributes_named_by(getattr(kind, name))
            return names is not None and all(map(is_harmless, names))
        return name in _OPERATIONS or name in submodules(module)

    return is_harmless("forward")


def _attributes_named_by(method: object) -> frozenset[str] | None:
    """Return None unless it is a plain function that reaches nothing but `self` and PyTorch."""
    if not isinstance(method, FunctionType) or method.__closure__ or method.__kwdefaults__:
        return None
    names = _names_in(method.__code__)
    if names is None or not all(isinstance(d, _CONSTANTS) for d in method.__defaults__ or ()):
        return None
    found = map(method.__globals__.get, names[0])
    return names[1] if all(value is torch or value is F for value in found) else None


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]] | None:
    """Return the globals and the attributes that the code reads, or None if it does more."""
    if any(isinstance(constant, CodeType) for constant in code.co_consts):
        return None
    named = [step for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    if not {step.opname for step in named} <= {"LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"}:
        return None
    return (
        frozenset(step.argval for step in named if step.opname == "LOAD_GLOBAL"),
        frozenset(step.argval for step in named if step.opname != "LOAD_GLOBAL"),
    )
