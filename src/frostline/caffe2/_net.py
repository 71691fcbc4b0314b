"""`Net` and `BlobReference`, through which a script records operators. Nothing is run here."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, count
from typing import Any, Self
from weakref import WeakValueDictionary

from frostline.caffe2 import scope
from frostline.caffe2._errors import NetError, UnknownOperatorError
from frostline.caffe2._operators.registry import OPERATORS, unsupported
from frostline.caffe2._ops import Op, to_arguments
from frostline.caffe2._policies import warn_of_missing_gamma
from frostline.caffe2._recording import Recording, differentiate
from frostline.caffe2._scoping import warn_if_no_cuda
from frostline.caffe2.proto import caffe2_pb2
from frostline.codecs.schema import parse

_used_names: set[str] = set()
_recordings: WeakValueDictionary[str, Recording] = WeakValueDictionary()


class BlobReference(str):
    """The full name of a blob, as a string that no name scope changes."""

    _net: "Net | None"

    def __new__(cls, name: str | bytes, net: "Net | None" = None) -> Self:
        reference = super().__new__(cls, name.decode() if isinstance(name, bytes) else name)
        reference._net = net
        return reference

    def __repr__(self) -> str:
        return f'BlobReference("{self}")'

    def __add__(self, other: str) -> "BlobReference":
        return BlobReference(f"{self}{other}", self._net)

    def __radd__(self, other: str) -> "BlobReference":
        return BlobReference(f"{other}{self}", self._net)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlobReference, (str(self),)

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        """Make `blob.Op(others, outputs)` mean `net.Op([blob, *others], outputs)`."""
        if kind.startswith("_") or self._net is None:
            raise AttributeError(kind)
        record = getattr(self._net, kind)
        return lambda others=(), *rest, **args: record([self, *as_list(others)], *rest, **args)

    def GetNameScope(self) -> str:
        return self[: self.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self.rpartition("/")[2]


def ScopedBlobReference(name: str | bytes, net: "Net | None" = None) -> BlobReference:
    """Put the current name scope before a plain string. Return a `BlobReference` as it is."""
    if isinstance(name, BlobReference):
        return name
    if not isinstance(name, str | bytes):
        raise NetError(f"{name!r} cannot name a blob. Give a string or a blob reference.")
    return BlobReference(scope.CurrentNameScope() + BlobReference(name), net)


def as_list(blobs: Any) -> list[Any]:
    return [blobs] if isinstance(blobs, str | bytes) else list(blobs)


def make_op(kind: str, inputs: Any, outputs: Any, keywords: Mapping[str, Any]) -> Op:
    """Return an operator in the current name scope and device scope."""
    args = dict(keywords)
    warn_if_no_cuda(device := args.pop("device_option", None))
    for key in ("name", "engine", "control_input"):
        args.pop(key, None)
    reads, writes = (
        tuple(str(ScopedBlobReference(blob)) for blob in as_list(blobs))
        for blobs in (inputs, outputs)
    )
    device = scope.CurrentDeviceScope() if device is None else device
    return Op(kind, reads, writes, to_arguments(kind, args), device)


class Net:
    """A list of operators. It starts empty if given a name, or is read from a `NetDef`.

    `net.Op(inputs, outputs, **args)` records the operator `Op` and returns its output blobs.
    Nothing is checked against shapes, or run, until the net is given to `workspace`.
    """

    def __init__(self, name_or_proto: Any, _keep_name: bool = False) -> None:
        is_name = isinstance(name_or_proto, str)
        name = name_or_proto if is_name else name_or_proto.name
        self._recording = net = Recording(name if _keep_name else _unique_name(name or "net"))
        self._numbers = count()
        if not _keep_name:
            _recordings[net.name] = net
        if not is_name:
            proto = name_or_proto
            net.inputs, net.outputs = list(proto.external_input), list(proto.external_output)
            net.device = proto.device_option if proto.HasField("device_option") else None
            warn_if_no_cuda(net.device)
            for op in proto.op:
                net.append(Op.of(op))

    def __recording__(self) -> Recording:
        """Answer `recording_of`. A net's ordinary names all belong to Caffe2's interface."""
        return self._recording

    def __str__(self) -> str:
        return self._recording.name

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if kind.startswith("_"):
            raise AttributeError(kind)
        if kind not in OPERATORS:
            raise UnknownOperatorError(unsupported(kind))
        return partial(self._record, kind)

    def Name(self) -> str:
        return self._recording.name

    def Proto(self) -> Any:
        """Return a `NetDef` that lists the operators. Changing it does not change the net."""
        return self._recording.proto()

    def NextName(self) -> str:
        return f"{self._recording.name}_blob_{next(self._numbers)}"

    def BlobIsDefined(self, blob: str) -> bool:
        return blob in self._recording.writers or blob in self._recording.inputs

    def AddExternalInput(self, *inputs: str) -> Any:
        self._recording.inputs += map(str, inputs)
        return self._references(inputs)

    def AddExternalOutput(self, *outputs: str) -> None:
        self._recording.outputs += map(str, outputs)

    def AppendNet(self, net: Any, device_option: Any = None) -> Self:
        """Add the operators that another net has now after this one's, and return this net."""
        warn_if_no_cuda(device_option)
        self._recording.extend(recording_of(net), device_option)
        return self

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        """Put the operators that are in no device scope on this GPU."""
        device = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CUDA, device_id=gpu_id)
        self._recording.device = device
        warn_if_no_cuda(device)

    def AddGradientOperators(self, ys: Any) -> dict[BlobReference, BlobReference]:
        """Record the backward pass, and return the gradient blob of each blob that gets one. `ys`
        lists the losses, or maps each loss to the blob that holds its gradient."""
        net = self._recording
        if net.backward is not None:
            raise NetError("AddGradientOperators was already called. Give all losses in one call.")
        given = dict(ys) if isinstance(ys, Mapping) else dict.fromkeys(as_list(ys))
        seeds = {str(y): str(seed or f"{y}_autogen_grad") for y, seed in given.items()}
        net.backward, gradient_ops = differentiate(net.ops, seeds)
        for y in [str(y) for y, seed in given.items() if not seed]:
            device = net.writers[y].device if y in net.writers else None
            net.append(Op("ConstantFill", (y,), (seeds[y],), {"value": 1.0}, device))
        for op in gradient_ops:
            net.append(op)
        pairs = net.backward.gradients.items()
        return {BlobReference(blob, self): BlobReference(grad, self) for blob, grad in pairs}

    def _record(self, kind: str, inputs: Any = (), outputs: Any = None, **keywords: Any) -> Any:
        known = OPERATORS[kind]
        if outputs is None or (not outputs and known.needs_output):
            outputs = known.outputs
        if isinstance(outputs, int):
            outputs = [self.NextName() for _ in range(outputs)]
        op = make_op(kind, inputs, outputs, keywords)
        if kind == "LearningRate":
            warn_of_missing_gamma(op)
        self._recording.append(op)
        return self._references(op.outputs) if op.outputs else None

    def _references(self, names: Iterable[str]) -> Any:
        references = tuple(BlobReference(name, self) for name in names)
        return references[0] if len(references) == 1 else references


def recording_of(net: Any) -> Recording:
    """Return the recording of a net, a model, a `NetDef` or its bytes. A `NetDef` cannot hold a
    backward pass, so an unchanged `net.Proto()` stands for its net."""
    if isinstance(net, bytes):
        net = parse(caffe2_pb2.NetDef, net, "The net")
    if isinstance(net, caffe2_pb2.NetDef):
        origin = _recordings.get(net.name)
        if origin is not None and origin.backward and origin.proto().op == net.op:
            return origin
        net = Net(net, _keep_name=True)
    found = net if isinstance(net, Net) else getattr(net, "net", None)
    if not isinstance(found, Net):
        raise NetError(f"{net!r} is not a net. Give model.net, a core.Net or a NetDef.")
    return found.__recording__()


def _unique_name(base: str) -> str:
    """Return a name that no net of this process has had."""
    names = chain([base], (f"{base}_{number}" for number in count(1)))
    name = next(name for name in names if name not in _used_names)
    _used_names.add(name)
    return name
