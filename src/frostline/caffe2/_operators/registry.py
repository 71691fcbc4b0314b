"""The table of operators: their inputs, their gradients, and how arguments become functions."""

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
    """The functions that compute an operator's outputs, once its arguments have been read."""

    results: tuple[Function, ...] = ()
    """Each gives one of the first outputs from the inputs, and never writes to those."""
    auxiliary: Mapping[int, Function] = field(default_factory=dict)
    """These give bookkeeping outputs, by position, from the first result and the inputs. They are
    called only if the blob is read."""
    side_effect: Function | None = None
    """An operator that cannot be a graph's node has this, which gives all outputs, instead."""
    action: Function | None = None
    """This writes or reads files. It takes the blob store and the inputs, and returns nothing."""


Builder = Callable[[Arguments], Kernel | Function]
B = TypeVar("B", bound=Builder)


@dataclass(frozen=True)
class OperatorSchema:
    build: Builder
    inputs: tuple[int, int] = (1, 1)
    """These are the least and the most inputs that it takes."""
    outputs: int = 1
    """So many outputs get a generated name if none are given."""
    grad_inputs: int = MANY
    """So many of the first inputs get a gradient."""
    grad_output: int = 0
    """The gradient comes from the output at this position."""
    has_labels: bool = False
    """If this is set, the second input holds class numbers."""
    needs_output: bool = True


OPERATORS: dict[str, OperatorSchema] = {}


def operator(*names: str, **traits: Any) -> Callable[[B], B]:
    def register(build: B) -> B:
        OPERATORS.update(dict.fromkeys(names, OperatorSchema(build, **traits)))
        return build

    return register


def simple(name: str, function: Function, **traits: Any) -> None:
    """Register an operator that has no arguments."""
    OPERATORS[name] = OperatorSchema(lambda args: function, **traits)


def unsupported(name: str) -> str:
    return (
        f"The operator {name} is not supported. Replace it, or write that part in PyTorch. "
        f"Nearest supported names: {nearest(name, OPERATORS)}."
    )


def kernel_for(op: Op) -> Kernel:
    if op.type not in OPERATORS:
        raise NetError(unsupported(op.type))
    known, args = OPERATORS[op.type], Arguments(op)
    least, most = known.inputs
    if not least <= len(op.inputs) <= most or (known.needs_output and not op.outputs):
        at_most = "" if most == MANY else f" and at most {most}"
        output = ", and an output" if known.needs_output else ""
        args.refuse(f"give it at least {least}{at_most} inputs{output}.")
    built = known.build(args)
    kernel = built if isinstance(built, Kernel) else Kernel((built,))
    limit = max(len(kernel.results), *(index + 1 for index in kernel.auxiliary), known.outputs)
    takes_any = kernel.side_effect or op.type == "Load"
    if not takes_any and not len(kernel.results) <= len(op.outputs) <= limit:
        wanted = f"from {len(kernel.results)} to {limit} outputs" if limit else "[] as its outputs"
        args.refuse(f"give it {wanted}.")
    return kernel
