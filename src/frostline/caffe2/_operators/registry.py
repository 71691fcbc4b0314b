"""What an operator is: its arity, where gradients pass, and how its arguments become functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from frostline.caffe2._arguments import Arguments
from frostline.caffe2._errors import NetError
from frostline.caffe2._ops import Op
from frostline.errors import nearest

Function = Callable[..., Any]
MANY = 2**31


@dataclass(frozen=True)
class Kernel:
    """An operator with its arguments read."""

    results: tuple[Function, ...] = ()
    """For each of the first outputs, a function of the inputs that leaves them as they are."""
    notes: Mapping[int, Function] = field(default_factory=dict)
    """For bookkeeping outputs by position, functions of the first result and the inputs. They are
    called only if the blob is read."""
    effect: Function | None = None
    """In place of `results`, for what cannot be a node of a graph: gives all outputs at once."""


Builder = Callable[[Arguments], Kernel | Function]
B = TypeVar("B", bound=Builder)


@dataclass(frozen=True)
class Operator:
    build: Builder
    least: int = 1
    most: int = 1
    """Counts of inputs."""
    outputs: int = 1
    """How many get a generated name if none are given."""
    through: int = MANY
    """How many of the first inputs get a gradient."""
    source: int = 0
    """The output that the gradient comes from."""
    labelled: bool = False
    """Whether the second input holds class numbers."""


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **traits: Any) -> Callable[[B], B]:
    def register(build: B) -> B:
        OPERATORS.update(dict.fromkeys(names, Operator(build, **traits)))
        return build

    return register


def simple(name: str, function: Function, **traits: Any) -> None:
    """Register an operator that has no arguments."""
    OPERATORS[name] = Operator(lambda args: function, **traits)


def unsupported(name: str) -> str:
    return (
        f"The operator {name} is not supported. Replace it, or write that part in PyTorch. "
        f"Nearest supported names: {nearest(name, OPERATORS)}."
    )


def kernel_for(op: Op) -> Kernel:
    if op.type not in OPERATORS:
        raise NetError(unsupported(op.type))
    known, args = OPERATORS[op.type], Arguments(op)
    if not known.least <= len(op.inputs) <= known.most or not op.outputs:
        most = "" if known.most == MANY else f" and at most {known.most}"
        args.refuse(f"give it at least {known.least}{most} inputs, and an output.")
    built = known.build(args)
    kernel = built if isinstance(built, Kernel) else Kernel((built,))
    limit = max(len(kernel.results), *(index + 1 for index in kernel.notes), known.outputs)
    if not kernel.effect and not len(kernel.results) <= len(op.outputs) <= limit:
        args.refuse(f"give it from {len(kernel.results)} to {limit} outputs.")
    return kernel
