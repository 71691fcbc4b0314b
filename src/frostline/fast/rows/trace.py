"""Record the calls on tokens while the model's own Python runs, and compute what it reads.

Most models read nothing before the pass ends. If one does, that value is computed with all its
rows, and recording goes on from there.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline._torch_compat import inside_autograd_function, is_transformed, saved_tensor_hooks
from frostline.fast.autocast import PassAutocast
from frostline.fast.axes import NotPerSampleError
from frostline.fast.cache.features import CacheEstimate, FeatureCache
from frostline.fast.evaluator import outside_model
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.precision.layer_calls import linear_call
from frostline.fast.rows import layers
from frostline.fast.rows.evaluation import evaluate
from frostline.fast.rows.host_values import HostValues
from frostline.fast.rows.lazy import RowTensor, lazy_tensor, materialize
from frostline.fast.rows.linear import Linear
from frostline.fast.rows.meta import dense_strides
from frostline.fast.rows.node import RowNode, in_running_order
from frostline.fast.rows.operations import Input
from frostline.fast.rows.recorder import NotCheckpointable, Recorder, require
from frostline.fast.rows.report import RowReport
from frostline.fast.rows.rules import RULES, SHAPE_READERS
from frostline.fast.rows.shapes import stand_in_for
from frostline.tensors.parts import tensors_in
from frostline.tensors.storage import address

STARTS = frozenset((F.embedding, F.linear, F.layer_norm, torch.addmm))
"""These are recorded although none of their arguments is lazy."""
LEAST_PRODUCTS = 2**24  # On less work in a layer, recording costs more than it saves.
_LEAST_PACKED_PRODUCTS = 2**22
_MOST_INTERRUPTIONS = 4
_REFUSALS = NotPerSampleError, TypeError, ValueError, IndexError, KeyError, RuntimeError


@dataclass
class RowTrace:
    """Holds the recorded work of one forward pass."""

    weights: FrozenWeights
    cache: FeatureCache | CacheEstimate | None
    is_selective: bool
    """Whether the caller reads only some of the outputs, and accepts other draws of dropout."""
    has_tokens: bool
    """If this is false, nothing is recorded, and frozen linear layers only run packed."""
    autocast: PassAutocast
    lock: AbstractContextManager[Any]
    locate: Callable[[], str]
    on_value: Callable[[Tensor], None]
    host: HostValues

    def __post_init__(self) -> None:
        self.recorder = Recorder(not self.is_selective, self.locate, self.host)
        self.report = RowReport()
        self._hooks: Any = saved_tensor_hooks()
        self._keeps_values = not self.is_selective
        self._interruptions = 0
        self._exposed: list[Tensor] = []

    def record(self, func: Any, args: Any, kwargs: dict[str, Any], is_lazy: bool) -> Any:
        """Return what stands for the result of the call, or None if it must run as written."""
        # Whatever goes wrong here, the call itself will run, and say so if it is at fault.
        with suppress(*_REFUSALS, AttributeError, StopIteration):
            if (place := SHAPE_READERS.get(func)) is not None and place < len(args):
                args = (*args[:place], stand_in_for(args[place]), *args[place + 1 :])
                if type(args[0]) is not RowTensor:
                    return func(*args, **kwargs)
            require(
                func in RULES
                and "out" not in kwargs
                and self.may_defer(next(tensors_in(args)).device)
            )
            result = (
                RULES[func](self.recorder, func, args, kwargs)
                if is_lazy
                else self._start(func, args, kwargs)
            )
            if type(result) is tuple:
                return tuple([lazy_tensor(node, self._compute) for node in result])
            return lazy_tensor(result, self._compute) if type(result) is RowNode else result
        return None

    def may_defer(self, device: torch.device) -> bool:
        """Return whether a call would give the same result, and keep the same tensors, later."""
        is_changed = not self.autocast.holds_on(device) or saved_tensor_hooks() != self._hooks
        return not (is_changed or is_transformed() or inside_autograd_function())

    def before_running(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Leave a checkpointed block before a call that would keep an activation of it."""
        if self.recorder.segment is not None and torch.is_grad_enabled():
            tensors = list(tensors_in((*args, *kwargs.values())))
            has_activation = any(t.ndim > 1 and not isinstance(t, nn.Parameter) for t in tensors)
            if has_activation and any(tensor.requires_grad for tensor in tensors):
                raise NotCheckpointable

    def before_write(self, memory: int, is_frozen: bool) -> None:
        """Do the recorded work first if it reads this memory, so that it sees the old values."""
        if memory in self.recorder.read:
            inputs = (value for node in self.recorder.living_nodes() for value in node.inputs)
            if any(type(value) is not RowNode and address(value) == memory for value in inputs):
                self.finish("a write to a tensor that an earlier layer reads")
        self.host.before_write(memory)
        if is_frozen:
            self.recorder.excluded.add(memory)

    def expose(self, tensor: Tensor) -> None:
        """Record no more work that reads the tensor, whose memory can now be written unseen."""
        self.recorder.excluded.add(address(tensor))
        self._exposed.append(tensor)  # While it lives, no other tensor gets its address.

    def finish(self, cause: str = "") -> None:
        """Compute every lazy tensor that is still held. A `cause` says why the pass needs that."""
        with self.lock:
            self._evaluate([node for node in self.recorder.living_nodes() if node.is_held], cause)

    def _start(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a layer on ordinary tensors, or run a frozen one on its packed weights."""
        is_open = self.has_tokens and self._interruptions < _MOST_INTERRUPTIONS
        if func is F.embedding:
            require(is_open and args[0].ndim == 2 and args[0].shape[1] > 1)
            require(self._pays(args[0].numel() * args[1].shape[-1] ** 2))
            return layers.record_embedding(self.recorder, func, args, kwargs)
        if func is F.layer_norm:
            x = args[0]
            require(
                is_open and x.ndim == 3 and x.shape[1] > 1 and self._pays(x.numel() * x.shape[2])
            )
            tokens = lazy_tensor(layers.tokens_of(self.recorder, x, 1), self._compute)
            return RULES[func](self.recorder, func, (tokens, *args[1:]), kwargs)
        if (call := linear_call(func, args, kwargs)) is None:
            return None
        x, weight, bias, is_transposed = call
        width = weight.shape[is_transposed]
        may_be_logits = self.has_tokens and self.is_selective and width > 4 * x.shape[-1]
        if (is_open or may_be_logits) and x.ndim == 3 and self._pays(x.numel() * width):
            return layers.record_linear(self.recorder, func, args, kwargs)
        require(x.ndim > 1 and x.numel() * width >= _LEAST_PACKED_PRODUCTS)
        require(self.weights.can_pack(weight, bias, is_transposed))
        require(self.recorder.excluded.isdisjoint(map(address, call.constants)))
        return self.weights.pack([(weight, bias)], [is_transposed])(self.recorder.plain(x))

    def _pays(self, products: int) -> bool:
        is_asked_for = self.is_selective or self.cache is not None or self.weights.calibrations
        return bool(is_asked_for) or products >= LEAST_PRODUCTS

    def _compute(self, tensors: list[RowTensor], cause: str) -> None:
        with self.lock:
            self._evaluate([t.row_node for t in tensors if type(t) is RowTensor], cause)

    def _evaluate(self, targets: list[RowNode], cause: str) -> None:
        if not (targets := [node for node in targets if node.is_held]):
            return
        if self.recorder.segment is not None:
            raise NotCheckpointable
        if cause:
            targets = self._interrupt(targets, cause)
        results, views = _with_aliases(targets)
        tensors: dict[RowNode, Tensor] = {}

        def deliver(node: RowNode, table: Tensor) -> Tensor:
            tensors[node] = self._set_value(node, _as_tensor(node, table))
            return tensors[node]

        device = targets[0].meta.device
        with outside_model(device, self.autocast.type_on(device)), self._hooks_of_the_pass():
            evaluate(results, deliver, self.recorder, self.weights, self.cache, self.report)
            for view in views:
                assert view.as_view is not None
                with torch.set_grad_enabled(view.has_grad_mode):
                    tensors[view] = self._set_value(view, view.as_view(tensors[view.inputs[0]]))
                    for hook in view.gradient_hooks if tensors[view].requires_grad else ():
                        tensors[view].register_hook(hook)

    def _interrupt(self, targets: list[RowNode], cause: str) -> list[RowNode]:
        """Return what to compute for a value that is read in the middle of the pass.

        The first is often the loss, so it gets only the rows that it needs. Once work would be done
        twice, all values that may still be read are kept.
        """
        nodes = in_running_order(targets)
        if any(type(node.operation) is Linear for node in nodes):
            self._interruptions += 1
            if any(node.meta.token_axis or node.meta.rows > node.samples > 0 for node in targets):
                self.report.reasons.append(f"{cause} in {self.locate()}")
            self._keeps_values |= any(n.may_run_again and n.operands for n in nodes)
        for node in nodes:
            node.may_run_again = True
        living, now = self.recorder.living_nodes(), set(nodes)
        if not self._keeps_values:
            return targets
        read_later = {o for node in living if node not in now for o in node.operands if o.operands}
        return [node for node in nodes if node.is_held or node in read_later]

    def _hooks_of_the_pass(self) -> AbstractContextManager[Any]:
        """Leave a checkpoint that the model has entered, since it would not repeat this work."""
        if saved_tensor_hooks() == self._hooks:
            return nullcontext()
        hooks = self._hooks or (Tensor.detach, lambda tensor: tensor)
        return torch.autograd.graph.saved_tensors_hooks(*hooks)

    def _set_value(self, node: RowNode, value: Tensor) -> Tensor:
        """Make the node an input of what was recorded on it."""
        if node.requires_grad and not value.requires_grad:
            value.requires_grad_()
        tensor = materialize(node, value)
        node.operation, node.inputs = Input(is_intermediate=True), [tensor]
        node.as_view, node.segment, node.gradient_hooks = None, None, ()
        self.recorder.read.add(address(tensor))
        self.on_value(tensor)
        return tensor


def _with_aliases(targets: Iterable[RowNode]) -> tuple[dict[RowNode, None], list[RowNode]]:
    """Return the nodes to compute, and the views to take from those, so that a write to a held
    tensor reaches all that share its memory."""
    results, views = dict[RowNode, None](), set[RowNode]()
    for node in targets:
        held = node.held_aliases
        if len(held) < 2:
            results[node] = None
            continue
        for alias in (node, *held):
            while alias.as_view:
                views.add(alias)
                alias = alias.inputs[0]
            results[alias] = None
    return results, sorted(views, key=lambda view: view.position)


def _as_tensor(node: RowNode, table: Tensor) -> Tensor:
    """Return the value in memory of its own, with the strides that PyTorch would have given it."""
    meta, value = node.meta, node.meta.as_tensor(table)
    is_new = type(node.operation) is Linear and value.untyped_storage().nbytes() == value.nbytes
    if is_new and value.stride() == meta.strides and value is not table:
        return value
    if not meta.shape:  # The graph of a loss shows `fit` how many labels it is the mean of.
        return value.clone()
    layout = meta.shape, dense_strides(meta.shape, meta.strides)
    return torch.empty_strided(*layout, dtype=meta.dtype, device=meta.device).copy_(value)
