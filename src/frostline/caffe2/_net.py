"""A net records operators. Nothing is checked against shapes, or run, here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, Self
from weakref import WeakValueDictionary

from frostline.caffe2 import scope
from frostline.caffe2._errors import NetError, UnknownOperatorError
from frostline.caffe2._gradients import Backward, differentiate
from frostline.caffe2._operators import OPERATORS, unsupported
from frostline.caffe2._ops import Op, external_inputs, recorded
from frostline.caffe2._policies import warn_of_missing_gamma
from frostline.caffe2._scoping import warn_if_absent
from frostline.caffe2.proto import caffe2_pb2
from frostline.codecs.schema import parse

_used_names: set[str] = set()
_nets: "WeakValueDictionary[str, Net]" = WeakValueDictionary()


class BlobReference(str):
    """A blob's full name, which no name scope changes."""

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
        """`blob.Op(others, outputs)` means `net.Op([blob, *others], outputs)`."""
        if kind.startswith("_") or self._net is None:
            raise AttributeError(kind)
        record = getattr(self._net, kind)
        return lambda others=(), *rest, **args: record([self, *listed(others)], *rest, **args)

    def GetNameScope(self) -> str:
        return self[: self.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self.rpartition("/")[2]


def ScopedBlobReference(name: str | bytes, net: "Net | None" = None) -> BlobReference:
    """The current name scope goes before a plain string. A reference is left as it is."""
    if isinstance(name, BlobReference):
        return name
    if not isinstance(name, str | bytes):
        raise NetError(f"{name!r} cannot name a blob. Give a string or a blob reference.")
    return BlobReference(scope.CurrentNameScope() + BlobReference(name), net)


def listed(blobs: Any) -> list[Any]:
    return [blobs] if isinstance(blobs, str | bytes) else list(blobs)


def make_op(kind: str, inputs: Any, outputs: Any, keywords: Mapping[str, Any]) -> Op:
    """An operator in the current scopes."""
    args = dict(keywords)
    warn_if_absent(device := args.pop("device_option", None))
    for key in ("name", "engine", "control_input"):
        args.pop(key, None)
    reads, writes = (
        tuple(str(ScopedBlobReference(blob)) for blob in listed(blobs))
        for blobs in (inputs, outputs)
    )
    device = scope.CurrentDeviceScope() if device is None else device
    return Op(kind, reads, writes, recorded(kind, args), device)


class Net:
    """A list of operators, empty or from a `NetDef`. `net.Op(inputs, outputs, **args)` adds one."""

    def __init__(self, name_or_proto: Any, _keep_name: bool = False) -> None:
        is_name = isinstance(name_or_proto, str)
        self._name: str = name_or_proto if is_name else name_or_proto.name
        if not _keep_name:
            self._name = _claim(self._name or "net")
            _nets[self._name] = self
        self._ops: list[Op] = []
        self._written: dict[str, Op] = {}
        self._inputs: list[str] = []
        self._outputs: list[str] = []
        self._backward: Backward | None = None
        self._device: Any = None
        self._numbers = count()
        if not is_name:
            self._read(name_or_proto)

    def __str__(self) -> str:
        return self._name

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if kind.startswith("_"):
            raise AttributeError(kind)
        if kind not in OPERATORS:
            raise UnknownOperatorError(unsupported(kind))
        return partial(self._record, kind)

    def Name(self) -> str:
        return self._name

    def Proto(self) -> Any:
        """A listing of what runs. Changing it does not change the net."""
        ops = self._listing()
        return caffe2_pb2.NetDef(
            name=self._name,
            op=[op.proto() for op in ops],
            external_input=list(dict.fromkeys([*self._inputs, *external_inputs(ops)])),
            external_output=self._outputs,
        )

    def NextName(self) -> str:
        return f"{self._name}_blob_{next(self._numbers)}"

    def BlobIsDefined(self, blob: str) -> bool:
        return blob in self._written or blob in self._inputs

    def AddExternalInput(self, *inputs: str) -> Any:
        self._inputs += map(str, inputs)
        return self._references(inputs)

    def AddExternalOutput(self, *outputs: str) -> None:
        self._outputs += map(str, outputs)

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        """The device of the operators that are in no device scope."""
        self._device = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CUDA, device_id=gpu_id)
        warn_if_absent(self._device)

    def AddGradientOperators(self, ys: Any) -> dict[BlobReference, BlobReference]:
        """`ys` lists the losses, or maps each to the blob that holds its gradient."""
        if self._backward is not None:
            raise NetError("AddGradientOperators was already called. Give all losses in one call.")
        given = dict(ys) if isinstance(ys, Mapping) else dict.fromkeys(listed(ys))
        seeds = {str(y): str(seed or f"{y}_autogen_grad") for y, seed in given.items()}
        self._backward, listing = differentiate(self._ops, seeds)
        for y in [str(y) for y, seed in given.items() if not seed]:
            device = self._written[y].device if y in self._written else None
            self._append(Op("ConstantFill", (y,), (seeds[y],), {"value": 1.0}, device))
        for op in listing:
            self._append(op)
        pairs = self._backward.gradients.items()
        return {BlobReference(blob, self): BlobReference(grad, self) for blob, grad in pairs}

    def _record(self, kind: str, inputs: Any = (), outputs: Any = None, **keywords: Any) -> Any:
        if not outputs or isinstance(outputs, int):
            outputs = [self.NextName() for _ in range(outputs or OPERATORS[kind].outputs)]
        op = make_op(kind, inputs, outputs, keywords)
        if kind == "LearningRate":
            warn_of_missing_gamma(op)
        self._append(op)
        return self._references(op.outputs)

    def _append(self, op: Op) -> None:
        self._ops.append(op)
        self._written.update(dict.fromkeys(op.outputs, op))

    def _references(self, names: Iterable[str]) -> Any:
        references = tuple(BlobReference(name, self) for name in names)
        return references[0] if len(references) == 1 else references

    def _listing(self) -> list[Op]:
        return [replace(op, device=self._device) if op.device is None else op for op in self._ops]

    def _forward(self) -> list[Op]:
        ops = self._listing()[: self._backward.forward if self._backward else None]
        return [op for op in ops if op.update is None]

    def _read(self, proto: Any) -> None:
        self._inputs, self._outputs = list(proto.external_input), list(proto.external_output)
        self._device = proto.device_option if proto.HasField("device_option") else None
        warn_if_absent(self._device)
        for op in proto.op:
            self._append(Op.of(op))


def as_net(net: Any) -> Net:
    """From a net, a model, a `NetDef` or its bytes. A net's own listing stands for that net."""
    if isinstance(net, bytes):
        net = parse(caffe2_pb2.NetDef, net, "The net")
    if isinstance(net, caffe2_pb2.NetDef):
        origin = _nets.get(net.name)
        if origin is not None and origin._backward and origin.Proto().op == net.op:
            return origin
        return Net(net, _keep_name=True)
    found = net if isinstance(net, Net) else getattr(net, "net", None)
    if not isinstance(found, Net):
        raise NetError(f"{net!r} is not a net. Give model.net, a core.Net or a NetDef.")
    return found


def _claim(base: str) -> str:
    """A name that no net of this process has had."""
    names = chain([base], (f"{base}_{number}" for number in count(1)))
    name = next(name for name in names if name not in _used_names)
    _used_names.add(name)
    return name
