"""A stand-in accelerator, so that a machine without a GPU can catch device faults.

Its tensors are plain `torch.Tensor`s on PyTorch's `privateuseone` backend, with their bytes in host
memory. A subclass would not do: frostline's fast path leaves subclasses alone. It shows placement
and counts, not speed, streams or cuDNN's choices. Importing it changes `torch.accelerator` for the
rest of the process, so give it a process of its own. Written for PyTorch 2.13's private API.
It has a random generator of its own, recurrent cells, and autocast for the commonest operations.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch.autograd.set_multithreading_enabled(False)
DEVICE, HOST = torch.device("standin", 0), torch.device("cpu")
_generator = torch.Generator().manual_seed(1)
torch.standin.get_rng_state = lambda device=None: _generator.get_state()
torch.standin.set_rng_state = lambda state, device=None: _generator.set_state(state)
torch.standin.manual_seed = torch.standin.manual_seed_all = lambda n: _generator.manual_seed(n + 1)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_COMPOSITE = {"convolution", "convolution_backward", "copy_", "native_layer_norm"}
_FREE = {"empty", "empty_strided", "resize_"}
_INDEXING = {"index", "_index_put_impl_"}  # Their indices may be on the host.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
_WAITING |= {"unique_consecutive", "unique_dim", "repeat_interleave"}
_LOWERED = "linear conv2d matmul mm bmm addmm baddbmm scaled_dot_product_attention"
_WIDENED = "cross_entropy_loss nll_loss mse_loss layer_norm softmax.int log_softmax.int"


@dataclass
class Scope:
    float64: bool = True
    """False refuses it, as MPS does."""
    tf32: bool = False
    """True rounds a forward convolution's operands to 10 bits, while cuDNN's setting allows it."""
    operations: Counter[str] = field(default_factory=Counter)
    """Views, allocations and transfers are not counted."""
    to_host: int = 0
    """Copies, and reads such as `.item()`. On a GPU each waits for all earlier work."""
    to_device: int = 0
    blocking: int = 0
    """Copies to the device without `non_blocking`, indices included. CUDA waits for these too."""
    seconds: float = 0
    """The time spent in kernels, which a real device would spend apart from the host."""


_scopes = [Scope()]


@contextmanager
def scope(*, float64: bool = True, tf32: bool = False) -> Iterator[Scope]:
    _scopes.append(Scope(float64, tf32))
    try:
        yield _scopes[-1]
    finally:
        _scopes.pop()


def as_tf32(x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return x
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _map(function: Any, value: Any) -> Any:
    """PyTorch's own `tree_map` would take most of a test's time."""
    if type(value) in (list, tuple):
        return type(value)([_map(function, each) for each in value])
    if type(value) is dict:
        return {key: _map(function, each) for key, each in value.items()}
    return function(value)


def _is_ours(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _lower(value: Any) -> Any:
    """The same memory, as the host sees it."""
    if not _is_ours(value):
        return HOST if isinstance(value, torch.device) else value
    place = value.untyped_storage().host, value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device=HOST).set_(*place)


def _lift(host: Tensor, into: Tensor | None = None) -> Tensor:
    if host.dtype == torch.float64 and not _scopes[-1].float64:
        raise TypeError("The stand-in device does not support float64. Use float32.")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.host = memory
    into = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    place = storage, host.storage_offset(), host.shape, host.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, into, *place)


def _run(name: str, op: Any, *args: Any, **kwargs: Any) -> Any:
    if name in _METADATA or name in ("set_", "is_set_to"):
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    now, given = _scopes[-1], []
    _map(lambda value: isinstance(value, Tensor) and given.append(value), (args, kwargs))
    checked = [args[0], *args[2:3]] if name in _INDEXING else given
    if name == "copy_" and args[0].device != args[1].device:
        now.to_device += _is_ours(args[0])
        now.to_host += _is_ours(args[1]) and args[0].numel() > 0
        is_queued = any([*args[2:], *kwargs.values()]) or not args[0].numel()
        now.blocking += _is_ours(args[0]) and not is_queued
    elif any(t.dim() and not _is_ours(t) for t in checked):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    elif name not in _FREE:
        now.operations[name] += name != "_local_scalar_dense"
        now.to_host += name in _WAITING and kwargs.get("output_size") is None
        if name in _INDEXING:
            _count_indexing(now, [t for t in args[1] if t is not None], args[2:3])
    hosts = {id(t): _lower(t) for t in given}
    args, kwargs = _map(lambda v: hosts[id(v)] if id(v) in hosts else _lower(v), (args, kwargs))
    if not torch._C._should_allow_numbers_as_tensors(name):  # Python gets them unwrapped.
        args = [
            torch.tensor(v, dtype=torch.result_type(hosts[id(given[0])], v))
            if isinstance(v, int | float) and isinstance(formal.type, torch.TensorType)
            else v
            for v, formal in zip(args, op._schema.arguments, strict=False)
        ]
    if name == "convolution" and now.tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32":
        args = as_tf32(args[0]), as_tf32(args[1]), *args[2:]
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        result = op(*args, **kwargs)
    origins = {id(hosts[id(t)]): t for t in given}

    def back(value: Any) -> Any:
        if (origin := origins.get(id(value))) is None:
            return _lift(value) if isinstance(value, Tensor) else value
        was_resized = (origin.shape, origin.stride()) != (value.shape, value.stride())
        return _lift(value, origin) if was_resized else origin

    if name.startswith("_foreach_") and name.endswith("_"):
        torch.autograd.graph.increment_version([origins[id(host)] for host in args[0]])
    return _map(back, tuple(result) if isinstance(result, tuple) else result)


def _count_indexing(now: Scope, indices: list[Tensor], values: tuple[Tensor, ...]) -> None:
    """A mask is turned into numbers, which takes a read, unless it only fills in one value."""
    masks = [index for index in indices if _is_ours(index) and index.dtype == torch.bool]
    if not (len(masks) == len(indices) == 1 and values and values[0].is_cpu):
        now.to_host += len(masks)
        now.blocking += sum(tensor.is_cpu for tensor in (*indices, *values))


@contextmanager
def _own_generator() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _timed(name: str, op: Any, *args: Any, **kwargs: Any) -> Any:
    now, started = _scopes[-1], time.thread_time()
    before = now.seconds
    with torch._C.DisableTorchFunction():
        result = _run(name, op, *args, **kwargs)
    now.seconds = before + time.thread_time() - started
    return result


def _autocast(op: Any, is_lowered: bool, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(DEVICE.type) if is_lowered else torch.float32
    with torch._C.DisableTorchFunction(), torch.autocast(DEVICE.type, enabled=False):
        args, kwargs = _map(
            lambda v: v.to(dtype) if _is_ours(v) and v.is_floating_point() else v, (args, kwargs)
        )
        return op(*args, **kwargs)


def _operator(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


_library = torch.library.Library("aten", "IMPL")
for _full in torch._C._dispatch_get_all_op_names():
    _space, _, _overload = _full.partition("::")
    _name = _overload.partition(".")[0]
    _has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, _full)
    _is_kernel = _space == "aten" and (_name in _COMPOSITE or "_foreach_" in _name or _has("CPU"))
    if _is_kernel and not _has("CompositeImplicitAutograd"):
        _op = _operator(_overload)
        _library.impl(_op, partial(_timed, _name, _op), "PrivateUse1")

_fallbacks = torch.library.Library("_", "IMPL")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _overload in f"{_LOWERED} {_WIDENED}".split():
    _op = _operator(_overload)
    _library.impl(
        _op, partial(_autocast, _op, _overload in _LOWERED.split()), "AutocastPrivateUse1"
    )


def _gru_cell(of_input: Tensor, of_state: Tensor, state: Tensor, *biases: Any) -> Any:
    """Off the CPU, recurrent layers call fused cells that only accelerators have."""
    (r, z, n), (state_r, state_z, state_n) = (
        gates.chunk(3, 1) for gates in _with_biases([of_input, of_state], biases)
    )
    new = (n + (r + state_r).sigmoid() * state_n).tanh()
    return new + (z + state_z).sigmoid() * (state - new), new.detach()


def _lstm_cell(of_input: Tensor, of_state: Tensor, cell: Tensor, *biases: Any) -> Any:
    i, f, g, o = torch.add(*_with_biases([of_input, of_state], biases)).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, cell.detach()


def _with_biases(gates: list[Tensor], biases: tuple[Tensor, ...]) -> list[Tensor]:
    return list(map(torch.add, gates, biases)) if biases else gates


_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


def _clone(storage: Any, usual: Any = torch.UntypedStorage.clone) -> Any:
    if storage.device.type != DEVICE.type:
        return usual(storage)
    return _lift(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()


# The backend has no allocator, without which `deepcopy` and trainers would crash.
torch.UntypedStorage.clone = _clone
torch.accelerator.empty_cache = torch.standin.empty_cache = lambda: None
