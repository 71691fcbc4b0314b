"""Record frozen work while the model's own Python runs, and do it when a value is needed.

A frozen convolution on an input that needs no gradient returns a `LazyTensor`, and the operations
in `OPS` extend the record. Any other use turns the `LazyTensor`, in place, into an ordinary tensor.
So control flow, randomness, hooks and side effects happen on every call exactly as written, which
no trace made once could promise; and a value that nobody reads is never computed.

Without a cache only calls on images are recorded, since only they can be fused and sliced. With
one, so is every call whose batch axis can be followed, such as those of a frozen transformer.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frostline._torch_compat import (
    inside_autograd_function,
    is_transformed,
    make_wrapper_subclass,
    tree_map_only,
)
from frostline.fast.autocast import PassAutocast
from frostline.fast.axes import Axes, Batched, NotPerSampleError
from frostline.fast.cache.features import CacheEstimate, FeatureCache
from frostline.fast.cache.keys import Fingerprint
from frostline.fast.cache.lazy_batch import LazyBatch, LazyInput
from frostline.fast.evaluator import evaluate_images, outside_model
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.kernels.checks import has_channels_last
from frostline.fast.node import LazyTensor, Node, is_pending, materialize, value_of
from frostline.fast.op_table import OPS, ImageCall, OpSpec
from frostline.fast.operations import BatchNorm, Convolution, TorchCall
from frostline.fast.passes import PASSES
from frostline.fast.passes.program import Program
from frostline.fast.precision.layer_calls import LAYERS, LINEAR, are_of_one_kind
from frostline.fast.shapes import ShapeCache, TensorMeta, TrialResult, is_view_of_one_sample
from frostline.plan.dataflow import ancestors
from frostline.tensors.parts import tensors_in
from frostline.tensors.storage import address

_DROPOUTS = (F.dropout, F.dropout2d)
# Folding in half precision would miss the 1e-3 bound, so it is done only under autocast.
_DTYPES = (torch.float32, torch.float64)


class Trace:
    """Holds the frozen work of one forward pass."""

    def __init__(
        self,
        weights: FrozenWeights,
        shapes: ShapeCache,
        cache: FeatureCache | CacheEstimate | None,
        autocast: PassAutocast,
    ) -> None:
        self.autocast = autocast
        self._weights, self._shapes, self._cache = weights, shapes, cache
        self._frozen = weights.tensors
        self.lock = threading.RLock()
        """It is held during each torch call, since another thread may ask for a value."""
        self._pending: list[Node] = []
        self._read: set[int] = set()
        """The addresses of the memory that pending nodes read."""
        self._excluded: set[int] = set()
        """The addresses of the memory that no recorded work may read."""
        self._exposed: list[Tensor] = []
        self._inputs: dict[object, Node] = {}
        self._from_trainable: dict[int, weakref.ref[Tensor]] = {}

    @property
    def is_idle(self) -> bool:
        """Return whether no work is pending, and only a convolution could start any."""
        return not self._pending and self._cache is None

    def record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what stands for the result of the call, or None if it must run now."""
        if not (self._pending or self._cache or func is F.conv2d):
            return None
        if func is Tensor.type_as and len(args) == 2 and args[0].device == args[1].device:
            func, args = Tensor.to, (args[0], args[1].dtype)
        spec = OPS.get(func)
        if not spec or "out" in kwargs or not (self._pending or spec.starts or func is F.conv2d):
            return None
        if func in _DROPOUTS and isinstance(args[0], LazyTensor) and not kwargs["training"]:
            return args[0]
        in_place = bool(spec.out_of_place or kwargs.get("inplace"))
        call = spec.image_call(func, args, kwargs)
        if call and (recorded := self._record_on_images(func, call, in_place)) is not None:
            return recorded
        if self._cache is None or spec.axes is None:
            return None
        # Whatever goes wrong here, the call itself will run, and say so if it is at fault.
        with suppress(NotPerSampleError, TypeError, ValueError, IndexError, KeyError, RuntimeError):
            return self._record_by_axes(spec, func, args, kwargs, in_place)
        return None

    def stand_in(self, batch: LazyBatch, device: torch.device) -> Tensor:
        """Return a tensor for the batch. With a cache, samples are loaded only when they miss."""
        if self._cache is None:
            return batch.whole().to(device)
        node = Node(batch.shape, torch.get_default_dtype(), device, True, batch.shape[0])
        node.fingerprint = Fingerprint.of_input(LazyInput(batch, device))
        return self._add(node, None)

    def note_result(self, args: Iterable[Any], result: Any) -> None:
        """Note whether an unrecorded call's result depends on something that trains."""
        if self._cache is None:
            return
        outputs = [t for t in tensors_in([result]) if not t.requires_grad]
        if outputs and any(map(self._is_from_trainable, tensors_in(args))):
            self._from_trainable |= {id(t): weakref.ref(t) for t in outputs if type(t) is Tensor}

    def note_uncached(self, tensor: Tensor) -> None:
        """Store nothing that follows from this tensor."""
        if self._cache is not None:
            self._from_trainable[id(tensor)] = weakref.ref(tensor)

    def compute_arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the arguments of a call that is about to run, with the lazy ones computed."""
        lazy = [t for t in tensors_in((*args, *kwargs.values())) if isinstance(t, LazyTensor)]
        if lazy:
            self._compute([t.trace_node for t in lazy if t.trace_value is None])
            if any(isinstance(t, LazyTensor) for t in lazy):
                # One that has gained a history goes through autograd, and is unwrapped below it.
                return tree_map_only(
                    LazyTensor, lambda t: t if t.requires_grad else value_of(t), (args, kwargs)
                )
        return args, kwargs

    def before_write(self, memory: int, is_frozen: bool) -> None:
        """Do the recorded work first if it reads this memory, so that it sees the old values."""
        if is_frozen or memory in self._read:
            self.finish()
        if is_frozen:
            self._excluded.add(memory)

    def expose(self, tensor: Tensor) -> None:
        """Record no more work that reads the tensor, whose memory can now be written unseen."""
        self._excluded.add(address(tensor))
        self._exposed.append(tensor)  # While it lives, no other tensor gets its address.

    def is_intact(self, tensor: Tensor) -> bool:
        """Return whether what was derived from a frozen tensor before this pass still holds."""
        return not self._excluded or address(tensor) not in self._excluded

    def finish(self) -> None:
        """Compute every lazy tensor that is still held."""
        with self.lock:
            self._compute([node for node in self._pending if node.is_held])
            self._pending, self._read, self._inputs = [], set(), {}

    def _record_on_images(self, func: Any, call: ImageCall, in_place: bool) -> Tensor | None:
        if not self._accepts_images(call, in_place):
            return None
        first, result = call.operands[0], self._shapes.of_images(call)
        if result is None or (in_place and result != (first.shape, first.dtype)):
            return None
        shape, dtype = result
        operands = tuple([self._operand(tensor, 0, shape[0]) for tensor in call.operands])
        if type(call.operation) is Convolution:
            channels_last = operands[0].channels_last or has_channels_last(call.operation.weight)
        elif func is torch.cat or len(operands) == 1:
            channels_last = all(node.channels_last for node in operands)
        else:
            channels_last = max(operands, key=lambda node: node.shape.numel()).channels_last
        node = Node(shape, dtype, first.device, channels_last, shape[0])
        node.operation, node.operands = call.operation, operands
        return self._add(node, first if in_place else None)

    def _accepts_images(self, call: ImageCall, in_place: bool) -> bool:
        first, is_conv = call.operands[0], type(call.operation) is Convolution
        if not (is_conv or any(map(is_pending, call.operands[:1] if in_place else call.operands))):
            return False
        if not isinstance(first, Tensor):
            return False
        autocast = self.autocast.type_on(first.device)
        if first.dtype not in (*_DTYPES, autocast):
            return False
        constants = [tensor for tensor in call.constants if tensor is not None]
        if not (self._frozen.keys() >= set(map(id, constants)) and self._may_defer(call.operands)):
            return False
        for tensor in call.operands:
            is_batch = tensor.ndim == 4 and tensor.shape[0] == first.shape[0]
            if not is_batch or type(tensor) is nn.Parameter:
                return False
            if isinstance(tensor, LazyTensor):
                node = tensor.trace_node
                if is_conv and (node.axis, node.samples) != (0, node.shape[0]):
                    return False
                # Other layouts than row-major and channels-last are left to `_record_by_axes`.
                if not is_conv and (node.strides or (in_place and node.has_views)):
                    return False
        if self._excluded and not self._excluded.isdisjoint(map(address, constants)):
            return False
        is_alike = all((t.dtype, t.device) == (first.dtype, first.device) for t in call.operands)
        if autocast and type(call.operation) is BatchNorm:
            is_alike = all(tensor.dtype == torch.float32 for tensor in constants)
        return is_alike and are_of_one_kind(first, *constants)

    def _record_by_axes(
        self, spec: OpSpec, func: Any, args: Any, kwargs: dict[str, Any], in_place: bool
    ) -> Any:
        """Record a call if its rule keeps the samples apart, or raise `NotPerSampleError`."""
        assert spec.axes is not None
        tensors: list[Tensor] = []
        call = TorchCall.capture(spec.out_of_place or func, args, kwargs, tensors)
        batched, first = self._batched_operand(spec, tensors), tensors[0]
        if not self._keeps_precision(func, tensors):
            raise NotPerSampleError
        if in_place and (not is_pending(first) or first.trace_node.shares_memory):
            raise NotPerSampleError
        axes = spec.axes(batched, *args, **kwargs)
        by_tensor = self._operand_axes(axes, batched, tensors_in((*args, *kwargs.values())))
        if axes.shape is not None:
            call = TorchCall.capture(Tensor.reshape, (first, axes.shape), {}, tensors := [])
        operands = tuple([self._operand(t, by_tensor.get(id(t)), batched.samples) for t in tensors])
        trial = self._shapes.of_call(call, operands)

        def add(call: TorchCall, trial: TrialResult, overwritten: Tensor | None = None) -> Tensor:
            node = _node_from_trial(call, operands, trial, axes.result, batched.samples)
            if spec.flops:
                node.flops = spec.flops(node.shape, [o.shape for o in operands]) // node.samples
            return self._add(node, overwritten)

        if isinstance(trial, list):
            parts = enumerate(trial)
            return tuple(part and add(replace(call, output=n), part) for n, part in parts)
        if trial.is_operand:
            return tensors[trial.view_of or 0]
        is_copy_of_one = batched.samples == 1 and trial.view_of is None
        if is_copy_of_one and is_view_of_one_sample(call, operands[0]):
            trial = trial._replace(view_of=0)
        if func is Tensor.view and trial.view_of is None:
            raise NotPerSampleError
        if not in_place:
            return add(call, trial)
        before = TensorMeta.of(operands[0])
        if (trial.meta.shape, trial.meta.dtype) != (before.shape, before.dtype):
            raise NotPerSampleError
        return add(call, trial._replace(meta=before), first)

    def _keeps_precision(self, func: Any, tensors: list[Tensor]) -> bool:
        """Return whether a pass will find each weight among these that has a lower precision."""
        calibrations = self._weights.calibrations
        if not calibrations or calibrations.keys().isdisjoint(map(id, tensors)):
            return True
        return func not in LAYERS or (
            func in LINEAR
            and self._frozen.keys() >= set(map(id, tensors)) - {id(tensors[func is torch.addmm])}
        )

    def _batched_operand(self, spec: OpSpec, tensors: list[Tensor]) -> Batched:
        """Return the lazy operand with the most axes and samples, or else the input of a frozen
        layer. One with fewer axes, such as the embeddings of positions, is the same for all."""
        if not self._may_defer(tensors):
            raise NotPerSampleError
        first = tensors[0]
        if lazy := [tensor for tensor in tensors if isinstance(tensor, LazyTensor)]:
            chosen = max(lazy, key=lambda tensor: (tensor.ndim, tensor.trace_node.samples))
            return Batched(chosen, chosen.trace_node.axis, chosen.trace_node.samples)
        has_frozen_weights = len(tensors) > 1 and all(id(t) in self._frozen for t in tensors[1:])
        if not (spec.starts and has_frozen_weights) or self._is_from_trainable(first):
            raise NotPerSampleError
        return Batched(first, 0, len(first))

    def _operand_axes(self, axes: Axes, batched: Batched, used: Iterable[Tensor]) -> dict[int, int]:
        """Return the batch axis of each operand that has one, by `id`, if they are consistent."""
        uses, batch_uses = list(map(id, used)), [id(tensor) for tensor, _ in axes.operands]
        found: dict[int, int] = {}
        for tensor, axis in axes.operands:
            if uses.count(key := id(tensor)) != batch_uses.count(key):
                raise NotPerSampleError  # It is also used as a weight.
            if key in self._frozen and tensor.shape[axis] > 1:
                raise NotPerSampleError  # It would give each place in the batch its own weights.
            if key not in self._frozen and found.setdefault(key, axis) != axis:
                raise NotPerSampleError
        if id(batched.tensor) not in found:
            raise NotPerSampleError
        return found

    def _may_defer(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether a call on these tensors would give the same result later."""
        for tensor in tensors:
            if type(tensor) in (Tensor, nn.Parameter):
                if tensor.layout != torch.strided or tensor.is_nested:
                    return False
                if not self.is_intact(tensor):
                    return False
            elif not is_pending(tensor):
                return False
            if tensor.requires_grad or not tensor.numel():
                return False
        is_watched = is_transformed() or inside_autograd_function()
        return self.autocast.holds_on(tensors[0].device) and not is_watched

    def _is_from_trainable(self, tensor: Tensor) -> bool:
        known = self._from_trainable.get(id(tensor))
        return tensor.requires_grad or (known is not None and known() is tensor)

    def _operand(self, tensor: Tensor, axis: int | None, samples: int) -> Node:
        """Return the node for a tensor with this batch axis, or with None if all samples share it.

        A lazy tensor whose samples lie otherwise is computed and becomes an input.
        """
        if is_pending(tensor):
            node = tensor.trace_node
            if (node.axis, node.samples) == (axis, samples):
                return node
            self._compute([node])
        tensor = value_of(tensor)
        if (key := (id(tensor), axis, samples)) in self._inputs:
            return self._inputs[key]
        self._read.add(address(tensor))
        channels_last = tensor.ndim == 4 and has_channels_last(tensor)
        node = Node(tensor.shape, tensor.dtype, tensor.device, channels_last, 0, value=tensor)
        node.from_trainable = self._is_from_trainable(tensor)
        if axis is not None:
            node.axis, node.samples = axis, samples
        elif node.from_trainable:
            raise NotPerSampleError
        if self._cache:
            self._inputs[key] = node  # All its uses share one node, so that it is hashed once.
        return node

    def _add(self, node: Node, overwritten: Any) -> Tensor:
        """Return a lazy tensor for a new node. A call in place passes on the `overwritten` one."""
        self._pending.append(node)
        node.is_coarse = self.autocast.type_on(node.device) is not None
        if self._from_trainable:
            node.from_trainable = any(operand.from_trainable for operand in node.operands)
        if (lazy := overwritten) is None:
            lazy = make_wrapper_subclass(
                LazyTensor, node.shape, dtype=node.dtype, device=node.device
            )
            node.lazy_tensor = weakref.ref(lazy)
        else:
            node.lazy_tensor, lazy.trace_node.lazy_tensor = lazy.trace_node.lazy_tensor, None
        lazy.trace_node, lazy.trace_finish = node, self.finish
        return lazy

    def _compute(self, requested: list[Node]) -> None:
        """Give these nodes their values. A view is computed with its base and its other views."""
        if not requested:
            return
        targets = dict.fromkeys([node.base or node for node in requested])
        held = [node for node in self._pending if node.is_held]
        views = [node for node in held if node.base in targets]
        now = _rewritable_ancestors([*targets, *views], ())
        later = _rewritable_ancestors(held, now)
        read_later = [*held, *[n.base for n in held], *[o for n in later for o in n.operands]]
        wanted = now.intersection([*targets, *read_later])
        for program in self._programs(now, targets, wanted):
            device = program.targets[0].device
            with outside_model(device, self.autocast.type_on(device)):
                for rewrite in PASSES:
                    rewrite(program)
                values = program.results
                if program.nodes:
                    values |= evaluate_images(program.nodes, program.wanted)
                for view in views:
                    values[view] = _view_of(view, values)
                for node, value in values.items():
                    self._set_value(node, value.detach())
        self._pending = [node for node in self._pending if node in later or node.is_held]
        if not self._pending and self._cache is None:
            self._read.clear()

    def _programs(
        self, nodes: set[Node], targets: Iterable[Node], wanted: set[Node]
    ) -> Iterable[Program]:
        """Return one program for each batch of images, or a single one if the cache runs them."""
        programs: dict[object, Program] = defaultdict(
            lambda: Program([], [], wanted, self._weights, self._cache)
        )
        for node in filter(nodes.__contains__, self._pending):
            programs[self._cache or (node.samples, node.device)].nodes.append(node)
        for node in targets:
            programs[self._cache or (node.samples, node.device)].targets.append(node)
        return programs.values()

    def _set_value(self, node: Node, value: Tensor) -> None:
        """Give the node its value. Without a cache it becomes an input of what was recorded on it.
        With one it keeps its operands, so that those keys depend on the model's inputs alone."""
        tensor = materialize(node, value)
        if self._cache is None:
            node.value, node.operands = tensor, ()
            self._read.add(address(tensor))
        elif node.from_trainable:
            self._from_trainable[id(tensor)] = weakref.ref(tensor)


def _node_from_trial(
    call: TorchCall, operands: tuple[Node, ...], trial: TrialResult, axis: int, samples: int
) -> Node:
    meta, shape = trial.meta, list(trial.meta.shape)
    axis %= len(shape)
    shape[axis] = shape[axis] // 2 * samples
    node = Node(torch.Size(shape), meta.dtype, meta.device, meta.channels_last, samples)
    node.operation, node.operands, node.axis, node.strides = call, operands, axis, meta.strides
    if trial.view_of is not None:
        viewed = operands[trial.view_of]
        if viewed.value is not None or len(operands) > 1:
            raise NotPerSampleError
        node.base = viewed.base or viewed
        node.base.has_views = True
    return node


def _rewritable_ancestors(nodes: Iterable[Node], known: Collection[Node]) -> set[Node]:
    """Return these nodes and those before them, as far as they are rewritable and not `known`."""
    found = ancestors(nodes, lambda n: n.operands if n.is_rewritable and n not in known else ())
    return {node for node in found if node.is_rewritable and node not in known}


def _view_of(view: Node, values: Mapping[Node, Tensor]) -> Tensor:
    """Take a view from the value that its base is given, so that a write to either reaches both."""
    chain = []
    while view not in values:
        chain.append(view)
        view = view.operands[0]
    value = values[view]
    for node in reversed(chain):
        value = node.operation(value)
    return value
