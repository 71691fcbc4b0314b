"""Record frozen work while the model's own Python runs, and do it when a value is needed.

A frozen convolution on an input that needs no gradient returns a `Deferred`: a tensor with a
shape and no values yet. Operations that we know extend the record. Any other use turns the
`Deferred`, in place, into an ordinary tensor. So control flow, randomness, hooks and side effects
happen on every call exactly as written, which no trace made once could promise; and a value that
nobody reads is never computed.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from frostline.fast.folds import Folds
from frostline.fast.kernels import has_channels_last
from frostline.fast.operations import Call, Convolution, Normalisation, Rectifier, understand
from frostline.fast.program import Node, evaluate
from frostline.nn.autograd_state import inside_autograd_function
from frostline.nn.operands import tensors_in
from frostline.plan.dataflow import ancestors
from frostline.plan.inventory import address

_DROPOUTS = (F.dropout, F.dropout2d)
_DTYPES = (torch.float32, torch.float64)  # Folding in half precision would miss the 1e-3 bound.


class Deferred(Tensor):
    """Stands for a recorded value until it is computed."""

    _node: Node
    _tape: "Tape"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached from code that Python cannot watch, such as TorchScript."""

        def value(deferred: Deferred) -> Tensor:
            if isinstance(deferred, Deferred):
                deferred._tape.finish()
            return _value_of(deferred)

        args, kwargs = tree_map_only(Deferred, value, (args, kwargs or {}))
        return func(*args, **kwargs)


def _value_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    assert tensor._node.value is not None
    return tensor._node.value


class Tape:
    """The frozen work of one forward pass. `frozen` holds the frozen tensors by `id`."""

    def __init__(self, frozen: Mapping[int, Tensor], folds: Folds, shapes: dict[Any, Any]) -> None:
        self._frozen, self._folds, self._shapes = frozen, folds, shapes
        self._excluded: set[int] = set()
        self._exposed: list[Tensor] = []
        self._pending: list[Node] = []
        self._read: set[int] = set()

    def record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What to return in place of running `func`, or None if it must run now."""
        if not self._pending and func is not F.conv2d:
            return None
        if func in _DROPOUTS and isinstance(args[0], Deferred) and not kwargs["training"]:
            return args[0]
        call = understand(func, args, kwargs)
        if call is None or not self._accepts(call):
            return None
        shape = self._shape_of(call)
        first = call.operands[0]
        if shape is None or (call.in_place and shape != first.shape):
            return None
        operands = tuple(self._node_of(operand) for operand in call.operands)
        node = Node(shape, _is_channels_last(call, operands), call.operation, operands)
        return self._hand_out(node, first.dtype, first.device, first if call.in_place else None)

    def note_result(self, args: Iterable[Any], result: Any) -> None:
        """Of a call that was not recorded."""

    def supply(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Compute the recorded values among the arguments of a call that is about to run."""
        deferred = [t for t in tensors_in((*args, *kwargs.values())) if isinstance(t, Deferred)]
        if deferred:
            self._compute([t._node for t in deferred if t._node.value is None])
            if any(isinstance(t, Deferred) for t in deferred):
                # One that has gained a history goes through autograd, and is unwrapped below it.
                return tree_map_only(
                    Deferred, lambda t: t if t.requires_grad else _value_of(t), (args, kwargs)
                )
        return args, kwargs

    def before_write(self, memory: int, is_frozen: bool) -> None:
        """Recorded work must see the values that its inputs had when it was asked for."""
        if is_frozen or memory in self._read:
            self.finish()
        if is_frozen:
            self._excluded.add(memory)

    def expose(self, tensor: Tensor) -> None:
        """Its memory can now be written out of our sight, so no work may wait to read it."""
        self._excluded.add(address(tensor))
        self._exposed.append(tensor)  # Keeps its address its own.

    def finish(self) -> None:
        """Compute all that anybody still holds."""
        self._compute([node for node in self._pending if is_held(node)])
        self._pending, self._read = [], set()

    def _hand_out(
        self, node: Node, dtype: torch.dtype, device: torch.device, in_place: Any = None
    ) -> Tensor:
        """A stand-in for the node. A call `in_place` passes on that of its first operand."""
        self._pending.append(node)
        node.dtype, node.device, deferred = dtype, device, in_place
        if deferred is None:
            deferred = Tensor._make_wrapper_subclass(
                Deferred, node.shape, dtype=dtype, device=device
            )
            node.holder = weakref.ref(deferred)
        else:
            node.holder, deferred._node.holder = deferred._node.holder, None
        deferred._node, deferred._tape = node, self
        return deferred

    def _may_defer(self, device: torch.device) -> bool:
        return (
            not torch.is_autocast_enabled(device.type)
            and not torch._C._are_functorch_transforms_active()
            and not inside_autograd_function()
        )

    def _accepts(self, call: Call) -> bool:
        first = call.operands[0] if call.operands else None
        if not isinstance(first, Tensor) or first.dtype not in _DTYPES or first.ndim != 4:
            return False
        waiting = [is_waiting(t) for t in call.operands]
        if not (waiting[0] if call.in_place else any(waiting)) and not isinstance(
            call.operation, Convolution
        ):
            return False
        for operand, waits in zip(call.operands, waiting, strict=True):
            ordinary = type(operand) is Tensor and operand.layout == torch.strided
            if not (waits or ordinary) or operand.requires_grad or operand.is_nested:
                return False
            if operand.ndim != 4 or len(operand) != len(first) or not operand.numel():
                return False
        constants = [tensor for tensor in call.constants if tensor is not None]
        read = (t for t in (*call.operands, *constants) if not isinstance(t, Deferred))
        return (
            all(id(t) in self._frozen for t in constants)
            and not (self._excluded and not self._excluded.isdisjoint(map(address, read)))
            and all(
                t.dtype == first.dtype and t.device == first.device
                for t in (*call.operands, *constants)
            )
            and self._may_defer(first.device)
        )

    def _shape_of(self, call: Call) -> torch.Size | None:
        """Found by running on an empty batch. None if that fails: the real call will say why."""
        first, operation = call.operands[0], call.operation
        if isinstance(operation, Normalisation | Rectifier):
            return first.shape
        key: Any = operation
        if isinstance(operation, Convolution):
            key = operation.geometry, *(t is not None and t.shape for t in call.constants)
        key = key, *(operand.shape[1:] for operand in call.operands)
        if key not in self._shapes:
            empty = [
                torch.empty(0, *t.shape[1:], dtype=t.dtype, device=t.device) for t in call.operands
            ]
            try:
                self._shapes[key] = operation(*empty).shape[1:]
            except (RuntimeError, ValueError, TypeError):
                return None
        return torch.Size((len(first), *self._shapes[key]))

    def _node_of(self, tensor: Tensor) -> Node:
        if isinstance(tensor, Deferred):
            return tensor._node
        self._read.add(address(tensor))
        return Node(tensor.shape, has_channels_last(tensor), value=tensor)

    def _compute(self, targets: list[Node]) -> None:
        if not targets:
            return
        now = ancestors(targets, _waiting_operands)
        held = [node for node in self._pending if is_held(node)]
        later = ancestors(held, lambda node: () if node in now else _waiting_operands(node)) - now
        wanted = now.intersection([*targets, *held, *(s for n in later for s in n.operands)])
        batches: dict[Any, list[Node]] = {}
        origin: dict[Node, Any] = {}
        for node in self._pending:
            if node in now:
                source = node.operands[0]
                like = source.value
                origin[node] = (
                    origin[source] if like is None else (len(like), like.dtype, like.device)
                )
                batches.setdefault(origin[node], []).append(node)
        for (_, _, device), nodes in batches.items():
            with quietly(device):
                results = evaluate(nodes, wanted.intersection(nodes), self._folds)
                for node, value in results.items():
                    self._read.add(address(value))
                    deliver(node, value.detach())
        self._pending = [node for node in self._pending if node in later]
        if not self._pending:
            self._read.clear()


@contextmanager
def quietly(device: torch.device) -> Iterator[None]:
    """For work of our own in the middle of the model's."""
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def is_waiting(tensor: Tensor) -> TypeGuard[Deferred]:
    return isinstance(tensor, Deferred) and tensor._node.value is None


def is_held(node: Node) -> bool:
    return node.holder is not None and node.holder() is not None


def _waiting_operands(node: Node) -> Iterator[Node]:
    return (operand for operand in node.operands if operand.value is None)


def _is_channels_last(call: Call, operands: tuple[Node, ...]) -> bool:
    if isinstance(call.operation, Convolution):
        return operands[0].channels_last or has_channels_last(call.operation.weight)
    if call.operation in (torch.add, torch.mul):
        return max(operands, key=lambda node: node.shape.numel()).channels_last
    return all(node.channels_last for node in operands)


def deliver(node: Node, value: Tensor) -> None:
    """Give a node its value, and make the `Deferred` that stood for it that very tensor."""
    deferred = node.holder() if node.holder else None
    node.value, node.operands, node.holder = value, (), None
    if deferred is None or deferred.requires_grad:
        return
    # While C++ or a weak reference holds the stand-in, it stays one and forwards to the value.
    if deferred._use_count() == 1 and not weakref.getweakrefs(deferred):
        attributes = {k: v for k, v in vars(deferred).items() if k not in ("_node", "_tape")}
        vars(deferred).clear()
        torch.utils.swap_tensors(deferred, value)
        vars(deferred).update(attributes)
        node.value = deferred
