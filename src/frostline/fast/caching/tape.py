"""A tape that takes its values from the cache.

It records every operation that `rowwise` knows, so that a frozen transformer is one record just as
a frozen convolutional trunk is. Only what the rest really reads is looked up and stored.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from frostline.fast.caching import rowwise
from frostline.fast.caching.calls import Form, Replay, Yield
from frostline.fast.caching.compiler import Describe, shared, write_recipes
from frostline.fast.caching.features import Features, Survey
from frostline.fast.caching.recipes import Recipe, Source
from frostline.fast.caching.rowwise import Flow, Lead, Mixes
from frostline.fast.caching.unloaded import Unloaded, UnloadedSource
from frostline.fast.folds import Folds
from frostline.fast.kernels import has_channels_last
from frostline.fast.operations import Call, Convolution
from frostline.fast.program import Node
from frostline.fast.tape import Deferred, Tape, deliver, is_held, is_waiting, quietly
from frostline.nn.operands import tensors_in
from frostline.plan.dataflow import ancestors
from frostline.plan.inventory import address

_KEPT_TRIALS = 20_000


class CachingTape(Tape):
    def __init__(
        self,
        frozen: Mapping[int, Tensor],
        folds: Folds,
        shapes: dict[Any, Any],
        features: Features | Survey,
        describe: Describe,
    ) -> None:
        super().__init__(frozen, folds, shapes)
        self._features, self._describe = features, describe
        self._given: dict[object, Node] = {}
        self._trained: dict[int, weakref.ref[Tensor]] = {}
        """Values that depend on something that trains, though they need no gradient."""

    def stand_in(self, batch: Unloaded, device: torch.device) -> Tensor:
        source = UnloadedSource(batch, device)
        node = Node(batch.shape, True, recipe=Recipe(source.digest, source, sources=(source,)))
        return self._hand_out(node, torch.get_default_dtype(), device)

    def record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (recorded := super().record(func, args, kwargs)) is not None:
            return recorded
        if func is Tensor.type_as and len(args) == 2 and args[0].device == args[1].device:
            func, args = Tensor.to, (args[0], args[1].dtype)
        rule = rowwise.RULES.get(func)
        if rule is None or not (self._pending or func in rowwise.STARTS) or "out" in kwargs:
            return None
        # Whatever goes wrong here, the call itself will run, and say so if it is at fault.
        with suppress(Mixes, TypeError, ValueError, IndexError, KeyError, RuntimeError):
            replay, tensors = Replay.of(rowwise.IN_PLACE.get(func, func), args, kwargs)
            lead = self._lead(func, tensors)
            flow = rule(lead, *args, **kwargs)
            uses = [id(tensor) for tensor in tensors_in((*args, *kwargs.values()))]
            by_sample = [id(tensor) for tensor, _ in flow.operands]
            if any(uses.count(key) != by_sample.count(key) for key in by_sample):
                raise Mixes  # It is also a weight.
            in_place = func in rowwise.IN_PLACE or bool(kwargs.get("inplace"))
            return self._record_rowwise(replay, tensors, lead, flow, in_place)
        return None

    def note_result(self, args: Iterable[Any], result: Any) -> None:
        outputs = [t for t in tensors_in([result]) if not t.requires_grad]
        if outputs and any(map(self._is_trained, tensors_in(args))):
            self._trained.update({id(t): weakref.ref(t) for t in outputs if type(t) is Tensor})

    def finish(self) -> None:
        super().finish()
        self._given.clear()

    def _is_trained(self, tensor: Tensor) -> bool:
        known = self._trained.get(id(tensor))
        return tensor.requires_grad or (known is not None and known() is tensor)

    def _accepts(self, call: Call) -> bool:
        """Layouts other than row-major and channels-last are `_record_rowwise`'s."""
        nodes = [t._node for t in call.operands if is_waiting(t)]
        if isinstance(call.operation, Convolution):
            fits = all(node.axis == 0 and node.samples == node.shape[0] for node in nodes)
        else:
            fits = not any(node.strides or (call.in_place and node.has_views) for node in nodes)
        return fits and super()._accepts(call)

    def _lead(self, func: Any, tensors: list[Tensor]) -> Lead:
        first = tensors[0]
        for tensor in tensors:
            ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if not (ordinary or is_waiting(tensor)) or tensor.requires_grad or tensor.is_nested:
                raise Mixes
            if not tensor.numel() or (self._excluded and address(tensor) in self._excluded):
                raise Mixes
        if not self._may_defer(first.device):
            raise Mixes
        if waiting := [tensor._node for tensor in tensors if is_waiting(tensor)]:
            node = max(waiting, key=lambda node: node.samples)
            tensor = next(t for t in tensors if is_waiting(t) and t._node is node)
            return Lead(tensor, node.axis, node.samples)
        weights = [id(tensor) in self._frozen for tensor in tensors[1:]]
        if func not in rowwise.STARTS or not (weights and all(weights)) or self._is_trained(first):
            raise Mixes
        return Lead(first, 0, len(first))

    def _record_rowwise(
        self, replay: Replay, tensors: list[Tensor], lead: Lead, flow: Flow, in_place: bool
    ) -> Any:
        first, must_be_view = tensors[0], replay.function is Tensor.view
        if in_place and not (is_waiting(first) and first._node.is_alone):
            raise Mixes
        if flow.shape is not None:
            replay, tensors = Replay.of(Tensor.reshape, (first, flow.shape), {})
        axes = {id(t): axis for t, axis in flow.operands if id(t) not in self._frozen}
        if any(id(t) in self._frozen and t.shape[axis] > 1 for t, axis in flow.operands):
            raise Mixes
        if id(lead.tensor) not in axes or any(axes.get(id(t), a) != a for t, a in flow.operands):
            raise Mixes
        operands = tuple(self._operand(t, axes.get(id(t)), lead.samples) for t in tensors)
        outcome = self._trial(replay, operands)
        if isinstance(outcome, list):
            parts = ((replay.picking(n), part) for n, part in enumerate(outcome))
            return tuple(part and self._add(r, operands, part, flow, lead) for r, part in parts)
        if outcome.is_same:
            return tensors[outcome.view_of or 0]
        if lead.samples == 1 and outcome.view_of is None and _views_one_sample(replay, operands[0]):
            outcome = outcome._replace(view_of=0)
        if must_be_view and outcome.view_of is None:
            raise Mixes
        if in_place:
            was = _form(operands[0])
            if (outcome.form.shape, outcome.form.dtype) != (was.shape, was.dtype):
                raise Mixes
            outcome = outcome._replace(form=was)
        return self._add(replay, operands, outcome, flow, lead, first if in_place else None)

    def _add(
        self,
        replay: Replay,
        operands: tuple[Node, ...],
        outcome: Yield,
        flow: Flow,
        lead: Lead,
        in_place: Tensor | None = None,
    ) -> Tensor:
        form, shape = outcome.form, list(outcome.form.shape)
        axis = flow.axis % len(shape)
        shape[axis] = shape[axis] // 2 * lead.samples
        like = (
            torch.empty_strided(form.shape, form.strides, device="meta")
            if len(shape) == 4
            else None
        )
        node = Node(
            torch.Size(shape), like is not None and has_channels_last(like), replay, operands
        )
        node.axis, node.samples, node.strides = axis, lead.samples, form.strides
        if outcome.view_of is not None:
            viewed = operands[outcome.view_of]
            if viewed.value is not None or len(operands) > 1:
                raise Mixes
            node.base = viewed.base or viewed
            node.base.has_views = True
        return self._hand_out(node, form.dtype, form.device, in_place)

    def _operand(self, tensor: Tensor, axis: int | None, samples: int) -> Node:
        if is_waiting(tensor):
            node = tensor._node
            if (node.axis, node.samples) == (axis, samples):
                return node
            self._compute([node])
            assert node.value is not None
            tensor = node.value
        return self._node_for(tensor, axis, samples)

    def _node_of(self, tensor: Tensor) -> Node:
        return (
            tensor._node if isinstance(tensor, Deferred) else self._node_for(tensor, 0, len(tensor))
        )

    def _node_for(self, tensor: Tensor, axis: int | None, samples: int) -> Node:
        """For a tensor that has its values."""
        if (key := (id(tensor), axis, samples)) not in self._given:
            self._read.add(address(tensor))
            node = Node(tensor.shape, tensor.ndim == 4 and has_channels_last(tensor), value=tensor)
            if axis is None:
                if self._is_trained(tensor):
                    raise Mixes
                node.recipe, node.samples = shared(tensor, self._describe), 0
            else:
                source = Source(tensor, axis, samples, is_steady=not self._is_trained(tensor))
                node.recipe = Recipe(source.digest, source, sources=(source,))
                node.axis, node.samples = axis, samples
            self._given[key] = node
        return self._given[key]

    def _trial(self, replay: Replay, operands: tuple[Node, ...]) -> Yield | list[Yield | None]:
        """Shapes, strides and aliasing are found by running the call on two samples of zeros."""
        forms = tuple(map(_form, operands))
        if (key := (repr(replay), forms)) not in self._shapes:
            if len(self._shapes) > _KEPT_TRIALS:
                self._shapes.clear()
            with quietly(forms[0].device):
                pairs = zip(operands, forms, strict=True)
                tensors: Any = [
                    form.zeros() if node.samples else node.value for node, form in pairs
                ]
                self._shapes[key] = replay.tried_on(tensors)
        return self._shapes[key]

    def _compute(self, targets: list[Node]) -> None:
        if not targets:
            return
        bases = list(dict.fromkeys(node.base or node for node in targets))
        held = [node for node in self._pending if is_held(node)]
        now = {node for node in ancestors(bases, _unwritten_operands) if node.recipe is None}
        later = ancestors(held, lambda node: () if node in now else _unwritten_operands(node)) - now
        wanted = [*bases, *held, *(s for node in later for s in node.operands)]
        wanted += [node.base for node in held if node.base]
        nodes = [node for node in self._pending if node in now]
        write_recipes(nodes, now.intersection(wanted), self._describe)
        views = [node for node in held if node.base in bases]
        with quietly(bases[0].device):
            values = {base: self._value(base) for base in bases}
            for view in views:
                values[view] = _view_of(view, values)
                # What was recorded on the view must not see later writes to its value.
                write_recipes(_unwritten_chain(view), (), self._describe)
            for node, value in values.items():
                deliver(node, value.detach())
                if not all(source.is_steady for source in node.recipe.sources):
                    self._trained[id(node.value)] = weakref.ref(cast(Tensor, node.value))
        alive = later.union(held)
        self._pending = [node for node in self._pending if node in alive and node.value is None]

    def _value(self, node: Node) -> Tensor:
        recipe, order = node.recipe, _form(node).strides
        dims = sorted(range(len(order)), key=lambda dim: -order[dim])
        batch = torch.empty_permuted(node.shape, dims, dtype=node.dtype, device=node.device)
        is_steady = all(source.is_steady for source in recipe.sources)
        if is_steady and any(step.flops for step in recipe.steps()):
            self._features.fill(batch, node.axis, node.samples, recipe, self._folds)
        else:
            batch.copy_(recipe.compute(0, node.samples, self._folds))
        return batch


def _unwritten_operands(node: Node) -> Iterator[Node]:
    return iter(node.operands if node.recipe is None else ())


def _unwritten_chain(view: Node) -> list[Node]:
    chain = []
    while view.recipe is None:
        chain.append(view)
        view = view.operands[0]
    return chain[::-1]


def _views_one_sample(replay: Replay, operand: Node) -> bool:
    """What is a copy for two samples may be a view for one."""
    if replay.function not in (Tensor.reshape, Tensor.contiguous):
        return False
    like = torch.empty_strided(operand.shape, _form(operand).strides, device="meta")
    return (result := replay(like)) is like or result._is_view()


def _view_of(view: Node, values: Mapping[Node, Tensor]) -> Tensor:
    """Taken from the value that its base is given, so that a write to either reaches both."""
    chain = []
    while view not in values:
        chain.append(view)
        view = view.operands[0]
    value = values[view]
    for node in reversed(chain):
        value = node.operation(value)
    return value


def _form(node: Node) -> Form:
    shape = list(node.shape)
    if node.samples:
        shape[node.axis] = 2 * shape[node.axis] // node.samples
    if (value := node.value) is not None:
        strides = list(value.stride())
        if node.samples == 1 and node.shape[node.axis] == 1:
            strides[node.axis] = max(n * s for n, s in zip(value.shape, strides, strict=True))
        return Form(tuple(shape), tuple(strides), value.dtype, value.device)
    if node.strides is None:
        _, channels, rows, columns = shape
        inner = (
            (1, columns * channels, channels)
            if node.channels_last
            else (rows * columns, columns, 1)
        )
        return Form(tuple(shape), (channels * rows * columns, *inner), node.dtype, node.device)
    return Form(tuple(shape), node.strides, node.dtype, node.device)
