"""Give access to PyTorch's private names. No other module of frostline uses one.

A release of PyTorch may drop any of them. Each function that is looked up with `_find` then has a
stand-in that is right for plain training, and `fast_path_is_usable` warns and turns the fast path
off. The tables, counters and base classes of `nn.Module` and `Tensor` have no stand-in, since
PyTorch's own layers cannot do without them.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _pytree

from frostline.errors import some, warn

BatchNormBase = _BatchNorm
NormBase = _NormBase
ConvBase = _ConvNd
DropoutBase = _DropoutNd
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_map = _pytree.tree_map

missing_names: list[str] = []


def _find(name: str, stand_in: Any = None) -> Any:
    """Return what `module:attribute` names, or note that it is missing and return the stand-in."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        missing_names.append(name.replace(":", "."))
        return stand_in


def fast_path_is_usable() -> bool:
    """Return whether this PyTorch has every name that is used here, and warn if it has not."""
    if missing_names:
        warn(
            f"PyTorch {torch.__version__} has no {some(missing_names)}, so the fast path and the "
            "cache are off, and layers run as they are written. Update frostline, or use "
            "PyTorch 2.13."
        )
    return not missing_names


# Modules

module_tables = attrgetter("_modules", "_parameters", "_buffers")
COMPILED_ORIGINAL = "_orig_mod"
CALL_ATTRIBUTE = "_call_impl"
"""The method that runs a module with its hooks. An attribute of an instance can shadow it."""
COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"
"""A call of a module goes straight to this attribute, if it is set."""

Table = Callable[[nn.Module], dict[str, Any]]
submodules: Table = attrgetter("_modules")
"""Return the module's own table of children. As in the next two, a value may be None."""
own_parameters: Table = attrgetter("_parameters")
own_buffers: Table = attrgetter("_buffers")


def with_submodules(attributes: dict[str, Any], children: dict[str, Any]) -> dict[str, Any]:
    """Return a module's attributes with another table of children."""
    return attributes | {"_modules": children}


def entry_of(table: dict[str, Any], key: str) -> Any:
    """Return an entry of one of those tables, or None. A scripted module's tables have no `get`."""
    return table[key] if key in table else None  # noqa: SIM401


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


_HOOK_KINDS = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
hook_tables = attrgetter(*(f"_{kind}" for kind in _HOOK_KINDS))
"""Return the tables of the hooks that a call of the module runs or sets up."""
_MODULE_HOOKS = [_find(f"torch.nn.modules.module:_global_{kind}", True) for kind in _HOOK_KINDS]
_OPTIMIZER_HOOKS = [
    _find(f"torch.optim.optimizer:_global_optimizer_{kind}_hooks", True) for kind in ("pre", "post")
]


def has_global_hooks() -> bool:
    """Return whether any hook may be registered for the passes of all modules."""
    return any(_MODULE_HOOKS)


def has_global_optimizer_hooks() -> bool:
    """Return whether any hook may be registered for the step of all optimizers."""
    return any(_OPTIMIZER_HOOKS)


def remove_forward_hook(module: nn.Module, key: int) -> None:
    """Remove a hook or a pre-hook whose handle is lost, as in a copy of the module."""
    module._forward_pre_hooks.pop(key, None)
    module._forward_hooks.pop(key, None)
    module._forward_pre_hooks_with_kwargs.pop(key, None)
    module._forward_hooks_always_called.pop(key, None)


def class_call(module: nn.Module) -> Callable[..., Any]:
    """Return the unbound method that `CALL_ATTRIBUTE` names."""
    return type(module)._call_impl


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """Return what `module.compile()` has put in place of the module's call, if anything."""
    return getattr(module, "_compiled_call_impl", None)


def set_compiled_call(module: nn.Module, call: Callable[..., Any]) -> None:
    module._compiled_call_impl = call


def compiled_original(module: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` has wrapped in this one, if any."""
    return entry_of(module._modules, COMPILED_ORIGINAL)


def custom_state(module: nn.Module) -> dict[str, Any]:
    """Return the module's own entries of its `state_dict`, if its class overrides how they are
    gathered. Of a scripted module, return its packed weights."""
    state: dict[str, Any] = {}
    if isinstance(module, torch.jit.ScriptModule):
        if isinstance(packed := getattr(module, "_packed_params", None), torch.ScriptObject):
            state["_packed_params"] = packed
    elif type(module)._save_to_state_dict is not nn.Module._save_to_state_dict:
        module._save_to_state_dict(state, "", keep_vars=True)
    state.pop("_extra_state", None)
    return state


class PlainStateLoading(nn.Module):
    """Put this first among a layer's bases to load its state without the layer's own upgrades."""

    _load_from_state_dict = nn.Module._load_from_state_dict


class NotifiedOfConversion(nn.Module):
    """Calls `_after_conversion` when `to`, `half` or the like has converted the tensors."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._after_conversion()
        return self

    def _after_conversion(self) -> None:
        raise NotImplementedError


# Tensors

disabled_torch_function = _find("torch._C:_disabled_torch_function_impl")
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
use_count: Callable[[Tensor], int] = _find("torch:Tensor._use_count")
is_view: Callable[[Tensor], bool] = _find("torch:Tensor._is_view")
foreach_norm = _find("torch:_foreach_norm", lambda tensors, p=2: [t.norm(p) for t in tensors])
safe_softmax = _find("torch:_safe_softmax")
"""Return a softmax that gives zeros, and no NaN, where every score is minus infinity."""
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor", lambda tensor: False)
foreach_copy = _find("torch:_foreach_copy_", lambda to, given: list(map(Tensor.copy_, to, given)))
foreach_mul = _find("torch:_foreach_mul_", lambda tensors, by: [t.mul_(by) for t in tensors])
foreach_div = _find("torch:_foreach_div_", lambda tensors, by: [t.div_(by) for t in tensors])
version_of: Callable[[Tensor], int] = attrgetter("_version")
"""Return the count of tracked writes to the tensor."""


# The guards of `torch.compile` compare many objects in C++. They only save time, so the fast path
# stays on without them.
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def dict_versions(tables: list[Any]) -> list[int] | None:
    """Return numbers that change with each write to these tables, or None if there are none, as
    for the tables of a scripted module."""
    try:
        return list(map(_guards.dict_version, tables))  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return None


def layout_check(tensors: list[Tensor]) -> Callable[[], bool]:
    """Return a function that is true only while the tensors have their present shapes and strides.
    It may also be false for other causes, such as autocast."""
    distinct = list({id(tensor): tensor for tensor in tensors}.values())
    try:
        make = _guards.TensorGuards  # type: ignore[union-attr]
        guards = make(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError, RuntimeError):
        return lambda: False
    return partial(guards.check, *distinct)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a `DTensor`, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_torch_shard(tensor: Tensor) -> bool:
    """Return whether a `DTensor` or either version of FSDP has sharded the tensor."""
    return any(hasattr(tensor, m) for m in ("_local_tensor", "_fsdp_flattened", "_is_flat_param"))


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the values of a sparse tensor, coalesced or not."""
    return tensor._values()


def backward_hooks(tensor: Tensor) -> Any:
    """Return the tensor's table of gradient hooks, or None if it has never had one."""
    return tensor._backward_hooks


def drop_backward_hooks(tensor: Tensor) -> None:
    tensor._backward_hooks = None


def has_post_accumulate_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


# oneDNN's kernels, which only builds with oneDNN have

_find_onednn = _find if torch.backends.mkldnn.is_available() else lambda name: None
reorder_convolution_weight: Any = _find_onednn("torch:ops.mkldnn._reorder_convolution_weight")
convolution_pointwise: Any = _find_onednn("torch:ops.mkldnn._convolution_pointwise")
convolution_pointwise_: Any = _find_onednn("torch:ops.mkldnn._convolution_pointwise_")
reorder_linear_weight: Any = _find_onednn("torch:ops.mkldnn._reorder_linear_weight")
linear_pointwise: Any = _find_onednn("torch:ops.mkldnn._linear_pointwise.default")
onednn_has_bfloat16: Any = _find_onednn("torch:ops.mkldnn._is_mkldnn_bf16_supported")

# Only FrozenPrecision needs these, so the fast path stays on without them.
_INT8_KERNELS = "qlinear_prepack", "qlinear_pointwise", "qconv_prepack", "qconv_pointwise"
has_int8_kernels = all(hasattr(torch.ops.onednn, name) for name in _INT8_KERNELS)
_int8_kernels: list[Any] = [
    has_int8_kernels and getattr(torch.ops.onednn, name).default for name in _INT8_KERNELS
]
qlinear_prepack, qlinear_pointwise, qconv_prepack, qconv_pointwise = _int8_kernels


# Modes that intercept torch calls

OPERATOR_TYPES = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)
"""The classes of what `torch.ops` holds, custom operators included."""
disable_torch_function = _find("torch._C:DisableTorchFunction", nullcontext)
disable_subclass_function = _find("torch._C:DisableTorchFunctionSubclass", nullcontext)
current_function_mode = _find("torch.overrides:_get_current_function_mode", lambda: None)
pop_function_mode = _find("torch.overrides:_pop_mode_temporarily", nullcontext)
_dispatch_depth = _find("torch._C:_len_torch_dispatch_stack", lambda: 0)
_disable_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
_clear_function_transforms = _find(
    "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack", nullcontext
)


@contextmanager
def without_interception() -> Iterator[None]:
    """Hide frostline's own work from whatever transforms the model's operations."""
    with (
        disable_torch_function(),
        _clear_function_transforms() if inside_function_transform() else nullcontext(),
        _disable_dispatch_modes() if _is_selectively_checkpointed() else nullcontext(),
    ):
        yield


# Autograd

graph_task_id = _find("torch._C:_current_graph_task_id", lambda: -1)
"""Return a number for the backward pass that is running, or -1."""
next_sequence_number = _find("torch._C:_autograd._get_sequence_nr", itertools.count().__next__)
"""Return the number that autograd will give its next node."""
inside_function_transform = _find("torch._C:_are_functorch_transforms_active", lambda: False)
"""Return whether this code runs under `vmap`, `jvp`, `grad` or the like."""
is_jit_tracing = _find("torch._C:_is_tracing", lambda: False)
_is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled", lambda: True)
_top_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: None)
function_base = _find("torch.autograd.function:_SingleLevelFunction")
"""This is the class whose `apply` that of every `autograd.Function` goes on to call."""
_has_dual_levels = _find("torch.autograd.forward_ad:_current_level") is not None


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def saved_value(node: Any, name: str) -> Any:
    """Return what an autograd node has saved under this name, or None."""
    return getattr(node, f"_saved_{name}", None)


def queue_after_backward(callback: Callable[[], None]) -> None:
    """Run the callback when the running backward pass has computed all of its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_recomputing() -> bool:
    """Return whether this forward code runs inside a backward pass."""
    return graph_task_id() != -1


def inside_autograd_function() -> bool:
    """Return whether this code runs in an `autograd.Function`, such as a reentrant checkpoint.
    There a result is given its history afterwards."""
    return not _is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensor_hooks() -> object:
    """Return the hooks that are in force, as in a checkpoint that is not reentrant, or None."""
    return _top_hooks(True)


def is_transformed() -> bool:
    """Return whether something else derives from each operation as it runs: a function transform,
    forward-mode differentiation, a trace, or selective activation checkpointing."""
    return (
        inside_function_transform()
        or (_has_dual_levels and forward_ad._current_level >= 0)
        or is_jit_tracing()
        or _is_selectively_checkpointed()
    )


def _is_selectively_checkpointed() -> bool:
    """Return whether the operations that run now will be matched, one by one, when recomputed."""
    return _dispatch_depth() > 0 and saved_tensor_hooks() is not None


# torch.compile. Importing `torch._dynamo` takes seconds, so its names are looked up on first use.

_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_skip = _find("torch._C:_dynamo.eval_frame._FrameAction.SKIP")


def never_compile_alone(function: Any) -> None:
    """Let `torch.compile` take a function in as part of a graph, but never start a graph there.

    After a graph break it would compile a `__torch_function__` for one property, such as `shape`,
    and use that code for another.
    """
    if None not in (_set_strategy, _strategy, _skip):
        _set_strategy(function.__code__, _strategy(_skip, _skip))


def recompile_limit(most: int) -> AbstractContextManager[Any]:
    limits: Any = {"recompile_limit": most, "accumulated_recompile_limit": most}
    return torch._dynamo.config.patch(limits)


def compiler_backend(name: Any) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def is_compiler_refusal(error: Exception) -> bool:
    """Return whether `torch.compile` has declined a function, before any of it has run."""
    known = torch._dynamo.exc
    return isinstance(error, known.Unsupported | known.UserError | known.FailOnRecompileLimitHit)


def default_store() -> Any:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def forget_workers(loader: torch.utils.data.DataLoader[Any]) -> None:
    """Make a copy of a loader start workers of its own, and not use the original's."""
    loader._iterator = None


# FSDP2. Importing it takes a second, so its objects are known by their attributes.


def is_fsdp(module: nn.Module) -> bool:
    """Return whether `fully_shard` was applied to this very module."""
    return hasattr(type(module), "_get_fsdp_state")


def class_of(module: nn.Module) -> type[nn.Module]:
    """Return the module's class, as it was before `fully_shard` put a subclass in its place."""
    return type(module).__bases__[-1] if is_fsdp(module) else type(module)


def attributes_without_fsdp(module: nn.Module) -> dict[str, Any]:
    """Return the module's attributes, without FSDP's state, hooks and wrapped methods."""

    def is_added(value: Any) -> bool:
        function = getattr(value, "hook", value)
        code = getattr(getattr(function, "__func__", function), "__globals__", {})
        names = getattr(function, "__module__", None), code.get("__name__")
        return any(str(name).startswith("torch.distributed.fsdp") for name in names)

    found = {}
    for key, value in vars(module).items():
        if key.startswith("_") and key.endswith("hooks") and isinstance(value, dict):
            found[key] = type(value)((k, hook) for k, hook in value.items() if not is_added(hook))
        elif "fsdp" not in key and "__composable" not in key and not is_added(value):
            found[key] = value
    return found


def abandon_fsdp_pass(root: Any) -> None:
    """Make FSDP forget a pass that has raised."""
    if root._get_fsdp_state()._is_root and hasattr(root, "reset_iter_state"):
        root.reset_iter_state()


class FsdpGroup:
    """Gives access to parameters that FSDP gathers together, and whose gradients it reduces."""

    def __init__(self, group: Any) -> None:
        self._group, self._members = group, group.fsdp_params
        for member in self._members:
            member.reset_sharded_param()
            member.init_dtype_attrs(group.mp_policy)

    @classmethod
    def all_of(cls, modules: Any) -> list["FsdpGroup"]:
        states = dict.fromkeys(module._get_fsdp_state() for module in modules if is_fsdp(module))
        lists = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
        return [cls(group) for groups in lists for group in groups if group is not None]

    @property
    def parameters(self) -> list[Tensor]:
        return [member.sharded_param for member in self._members]

    @property
    def padded_shards(self) -> list[Tensor]:
        """Return this rank's flat part of each parameter. All ranks' parts have one size."""
        return [member._sharded_param_data for member in self._members]

    @property
    def is_ordinary(self) -> bool:
        """Return whether the shards stay on the device as plain tensors, over all of the mesh."""
        is_extended = any(type(shard) is not Tensor for shard in self.padded_shards)
        is_offloaded = any(member.offload_to_cpu for member in self._members)
        return not (is_extended or is_offloaded or self._group._use_post_forward_mesh)

    def all_gather_inputs(self) -> list[Tensor]:
        pairs = zip(self.padded_shards, self._members, strict=True)
        return [shard.to(member.param_dtype or shard.dtype) for shard, member in pairs]

    def follow_flags(self) -> None:
        """FSDP works out the gradients' type once, from the parameters that train at the time."""
        self._group._init_mp_dtypes()

    def take_over(self, all_gather: Any, reduce_scatter: Any) -> None:
        """Have the collectives made by these. Before each reduction, `reduce_scatter.members` is
        set to the positions of the parameters that have a gradient on this rank."""
        group = self._group
        group._all_gather_comm, group._reduce_scatter_comm = all_gather, reduce_scatter
        group.reduce_scatter_unused_params = False

        def post_backward(*unused: Any) -> None:
            reduce_scatter.members = [n for n, m in enumerate(self._members) if _has_gradient(m)]
            type(group).post_backward(group)

        group.post_backward = post_backward

    def sum_gradients(self, sums: bool) -> None:
        """Choose between the sum over the ranks and FSDP's usual mean."""
        self._group.gradient_divide_factor = 1.0 if sums else None
        self._group.force_sum_reduction_for_comms = sums


def _has_gradient(member: Any) -> bool:
    whole = getattr(member, "_unsharded_param", None)
    return whole is not None and not (whole.grad is member.unsharded_accumulated_grad is None)
