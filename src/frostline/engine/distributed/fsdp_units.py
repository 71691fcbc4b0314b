"""Apply `fully_shard` by block, and keep FSDP right while `requires_grad` changes."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import (
    FsdpGroup,
    abandon_fsdp_pass,
    is_fsdp,
    is_recomputing,
    is_view,
    tree_map_only,
)
from frostline.codecs.memory import release_freed_memory
from frostline.errors import PlanError, TrainingError, some
from frostline.nn.attachments import Attachments
from frostline.plan.blocks import blocks
from frostline.plan.model_index import ModelIndex, lineage
from frostline.tensors.deferred import materialize
from frostline.tensors.parts import tensor_leaves
from frostline.tensors.shards import is_shard

_LARGE = 2**24


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_fsdp, model.modules())) or any(map(is_shard, model.parameters()))


def must_stay_whole(model_index: ModelIndex) -> dict[str, str]:
    """Return the parameters that FSDP cannot shard faithfully, each with the reason."""
    refs = model_index.refs
    views = (tie for tie in model_index.ties if len({id(refs[n].tensor) for n in tie}) > 1)
    found = {name: "shares memory with another" for tie in views for name in tie}
    for name, ref in refs.items():
        is_table = isinstance(ref.module, nn.Embedding | nn.EmbeddingBag)
        if name in model_index.untrainable:
            found[name] = "is quantised"
        elif not ref.tensor.ndim or not ref.tensor.numel() or ref.tensor.layout != torch.strided:
            found[name] = "has no dense rows"
        elif is_table and (ref.module.sparse or ref.module.max_norm is not None):
            found[name] = "is an embedding with sparse=True or max_norm"
    return {name: why for name, why in found.items() if refs[name].is_parameter}


def shard_by_block(model: nn.Module, mesh: Any, device: torch.device) -> None:
    """Shard each block, and then the rest. One block at a time is in memory, and on the device."""
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    model_index = ModelIndex(model)
    whole: set[Any] = {model_index.refs[name].tensor for name in must_stay_whole(model_index)}
    del model_index
    if sum(tensor.numel() for tensor in model.parameters()) >= _LARGE:
        gc.collect()  # Nothing may keep the parameters that FSDP replaces.
    outermost = _callable_parts(model)
    units = [*_large_tables(model), *map(model.get_submodule, blocks(model))]
    for unit in _sharing_nothing([*dict.fromkeys([*units, *outermost])], model):
        own = [tensor for tensor in unit.parameters() if not is_shard(tensor)]
        materialize(own)
        for tensor in own:
            if tensor not in whole:
                tensor.data = tensor.data.contiguous()
        own.clear()
        fully_shard(unit, mesh=mesh, ignored_params=whole)
        release_freed_memory()
        if isinstance(unit, nn.Embedding):
            unit.set_unshard_in_backward(False)  # type: ignore[operator]
    for root in (root for root in outermost if is_fsdp(root) and hasattr(root, "generate")):
        register_fsdp_forward_method(root, "generate")
    materialize(model.parameters())
    for module in model.modules():
        for kept in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if not is_shard(kept) and kept.device != device:
                kept.data = kept.data.to(device)


def _large_tables(model: Any) -> list[nn.Module]:
    """Return the embedding and the head of a language model of transformers. Sharded by themselves,
    they are not in memory all through a pass."""
    found = []
    for name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, name)())
    own = set(model.modules())
    tables = (m for m in found if isinstance(m, nn.Embedding | nn.Linear) and m in own)
    return [table for table in tables if table.weight.numel() >= _LARGE]


def _callable_parts(model: nn.Module) -> list[nn.Module]:
    """Return the model or, if it only holds parts as a `ModuleDict` does, those."""
    if type(model).forward is not nn.Module.forward:
        return [model]
    return [part for child in model.children() for part in _callable_parts(child)]


def _sharing_nothing(units: Iterable[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Return the units with no parameter that is also used outside them."""

    def places(module: nn.Module) -> Counter[int]:
        own = (m.named_parameters(recurse=False, remove_duplicate=False) for m in module.modules())
        return Counter(id(tensor) for named in own for _, tensor in named)

    everywhere = places(model)
    return [
        unit
        for unit in units
        if not isinstance(unit, torch.jit.ScriptModule)
        if all(everywhere[key] == count for key, count in places(unit).items())
    ]


class _LastingAttachments(Attachments):
    """Has no finalizer, since the model holds its owner and would so be kept alive for good."""

    def __init__(self) -> None:
        self._undo = []


class FsdpUnits:
    """Watches the sharded modules of a model, for as long as it lives."""

    def __init__(self, model_index: ModelIndex) -> None:
        modules = model_index.modules
        self._units: list[Any] = [m for m in model_index.model.modules() if is_fsdp(m)]
        self.groups = FsdpGroup.all_of(self._units)
        self._names = {id(tensor): name for name, tensor in model_index.parameters.items()}
        self._flags: list[bool] = []
        self.passes = 0
        """This counts the calls of the outermost sharded modules."""
        self._hooks, self._generation = _LastingAttachments(), _LastingAttachments()
        units = set(self._units)
        outermost, outside_blocks = set(), set()
        for name, module in modules.items():
            around = [modules[n] for n in (*lineage(name), "") if modules[n] in units]
            outermost.update(around[-1:])
            if len(set(around)) == 1 and module not in units:
                outside_blocks.add(module)
        self._roots = [unit for unit in self._units if unit in outermost]
        self._outside_blocks = [
            m for m in outside_blocks if any(map(is_shard, m.parameters(False)))
        ]

    def attach(self) -> None:
        self._hooks.remove()
        begin, end = map(_weakly, (self._begin_pass, self._end_pass))
        for unit in self._units:
            self._hooks.after(unit, _without_views, always=True)
            if getattr(next(m for m in unit.modules() if not any(m.children())), "inplace", False):
                self._hooks.before(unit, _with_own_inputs)
        for root in self._roots:
            self._hooks.around(root, begin)
            self._hooks.around(root, end)
            if hasattr(root, "generate") and hasattr(root, "generation_config"):
                _let_generate_alone(root, self._generation)
        for module in self._outside_blocks:
            self._hooks.before(module, _require_gathered)

    def close(self) -> None:
        """From here on no rank waits in the engine, so all must generate together again."""
        self._generation.remove()
        self.reshard()

    def reshard(self) -> None:
        """Free what is gathered. FSDP keeps the outermost unit so until a backward pass."""
        for unit in self._units:
            unit.reshard()

    def follow_flags(self) -> None:
        """Have FSDP take up changes of `requires_grad`, which it reads only when it gathers."""
        flags = [tensor.requires_grad for group in self.groups for tensor in group.parameters]
        if flags != self._flags:
            self.require_one_type({n for g in self.groups for n in self._frozen_in(g)})
            self.reshard()
            for group in self.groups:
                group.follow_flags()
            self._flags = flags

    def require_one_type(self, frozen: Any) -> None:
        for group in self.groups:
            names = {self._names[id(tensor)]: tensor.dtype for tensor in group.parameters}
            kinds = {dtype: name for name, dtype in names.items() if name not in frozen}
            if len(kinds) > 1:
                found = some(f"{name} ({dtype})" for dtype, name in kinds.items())
                raise PlanError(
                    f"FSDP needs one type for all that trains in a block, but has {found}. Convert "
                    "them to one type, or freeze one of them."
                )

    def _frozen_in(self, group: FsdpGroup) -> list[str]:
        return [self._names[id(t)] for t in group.parameters if not t.requires_grad]

    def _begin_pass(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_recomputing():
            self.passes += 1
            self.follow_flags()
        return call(*args, **kwargs)

    def _end_pass(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except BaseException:
            for root in () if is_recomputing() else self._roots:
                abandon_fsdp_pass(root)
            raise


def _let_generate_alone(model: Any, attachments: Attachments) -> None:
    """Under FSDP, transformers has the ranks agree on each token in a collective of its own. That
    would hang while another rank waits in the engine."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    if "generate" not in vars(model):
        register_fsdp_forward_method(model, "generate")
    generate = model.generate
    attachments.on_removal(partial(vars(model).setdefault, "generate", generate))
    attachments.set(model, "generate", wraps(generate)(partial(generate, synced_gpus=False)))


def _weakly(method: Any) -> Any:
    """Return a wrapper for a module's call that does not keep its owner alive."""
    reference = weakref.WeakMethod(method)

    def wrapper(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        alive = reference()
        return alive(call, *args, **kwargs) if alive else call(*args, **kwargs)

    return wrapper


def _is_watched_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and is_view(tensor)


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP hooks a unit's outputs, and a later write in place would lose the hook of a view."""
    if not any(map(_is_watched_view, tensor_leaves(output))):
        return None
    return tree_map_only(Tensor, lambda t: t.clone() if _is_watched_view(t) else t, output)


def _with_own_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """FSDP hands a unit views of its inputs, which autograd does not let it write to."""
    return tree_map_only(Tensor, lambda t: t.clone() if _is_watched_view(t) else t, (args, kwargs))


def _require_gathered(module: nn.Module, args: Any, kwargs: Any) -> None:
    if any(map(is_shard, module.parameters(recurse=False))):
        raise TrainingError(
            f"A {type(module).__name__} of a sharded model was called by itself, but its weights "
            "are gathered only in the model's own forward. Call the model, and let its forward "
            "choose the part; or put the parts in an nn.ModuleDict."
        )
