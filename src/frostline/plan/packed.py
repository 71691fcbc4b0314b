"""Find the weights of a model that are not plain parameters or buffers.

Quantised layers keep theirs inside a tensor subclass (torchao), beside the parameter
(bitsandbytes) or in an opaque object (`torch.ao`). The ledger must cover all of them, so each
plain tensor that they are made of gets a key of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from frostline._torch_compat import (
    custom_state,
    local_shard,
    non_persistent_buffers,
    own_buffers,
    own_parameters,
)
from frostline.errors import PlanError
from frostline.tensors.parts import flatten
from frostline.tensors.storage import storage_of

_SHARDED_KINDS = {"ShardedTensor", "FullyShardedDataParallel"}


@dataclass(frozen=True)
class PackedPart:
    """Refers to one plain tensor among the packed weights of a module, by its key there."""

    module: nn.Module
    key: str
    owner: str | None
    """The parameter or buffer that it belongs to and is frozen with, if there is one."""

    @property
    def is_writable(self) -> bool:
        """Return whether `read` gives the model's own memory, and not an unpacked copy."""
        return self.owner is not None and storage_of(getattr(self.module, self.owner)).is_wrapper

    def read(self) -> Tensor:
        """Return the tensor, or an empty one if the module no longer has it."""
        own = {} if self.owner is None else {self.owner: getattr(self.module, self.owner)}
        found = flatten(own).get(self.key)
        return _extra_tensors(self.module).get(self.key, torch.empty(0)) if found is None else found


def find_packed(module: nn.Module) -> Iterator[PackedPart]:
    """Yield the module's own packed weights, without those of its children."""
    members = {**own_parameters(module), **own_buffers(module)}
    own = {name: tensor for name, tensor in members.items() if tensor is not None}
    for name, tensor in own.items():
        if storage_of(local_shard(tensor)).has_parts and name not in non_persistent_buffers(module):
            yield from (PackedPart(module, key, name) for key in flatten({name: tensor}))
    fixed = [name for name in own if name in own_parameters(module) and not can_train(own[name])]
    for key in _extra_tensors(module):
        first = key.partition(".")[0]
        yield PackedPart(module, key, first if first in own else next(iter(fixed), None))


def can_train(parameter: Tensor) -> bool:
    """Return False for integer and quantised weights, which take no gradient."""
    has_state = getattr(parameter, "quant_state", None) is not None
    is_quantised = has_state or storage_of(local_shard(parameter)).has_parts
    is_real = parameter.is_floating_point() or parameter.is_complex()
    return parameter.requires_grad or (is_real and not is_quantised)


def require_whole(name: str, module: nn.Module) -> None:
    """Refuse a module that is sharded in a way that hides its parameters."""
    for member in (module, *own_parameters(module).values()):
        kinds = {kind.__name__ for kind in type(member).__mro__}
        if kinds & _SHARDED_KINDS or (isinstance(member, Tensor) and hasattr(member, "ds_id")):
            raise PlanError(
                f"{name or 'The model'} is sharded by DeepSpeed or the first FSDP, whose weights "
                "frostline cannot train or prove. Give it the whole model with shard=True, or one "
                "that fully_shard has sharded."
            )


def _kept_on_parameters(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, parameter in module.named_parameters(recurse=False):
        quant_state = getattr(parameter, "quant_state", None)
        parts = vars(parameter) | (quant_state.as_dict() if quant_state else {})
        yield from ((f"{name}.{key}", part) for key, part in parts.items())


def _extra_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return what the module adds to its `state_dict` beyond its parameters and buffers."""
    try:
        state = custom_state(module)
    except NotImplementedError:  # The quantised embeddings of bitsandbytes raise this.
        state = dict(_kept_on_parameters(module))
    own = {*own_parameters(module).keys(), *own_buffers(module).keys()}
    return flatten({key: value for key, value in state.items() if key not in own})
