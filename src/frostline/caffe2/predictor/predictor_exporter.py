"""Save a net and its parameters in one database, and make that net ready to run again.

Beside the parameters, the database has a `MetaNetDef` with three nets: one loads the parameters,
one fills the inputs and outputs with zeros, and one predicts.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from frostline.caffe2 import scope, workspace
from frostline.caffe2._errors import NetError
from frostline.caffe2._net import Net, as_list, recording_of
from frostline.caffe2._ops import Op, external_inputs, to_arguments
from frostline.caffe2._store import STORE
from frostline.caffe2.predictor_constants import predictor_constants as keys
from frostline.caffe2.proto import caffe2_pb2
from frostline.codecs.caffe2_messages import MESSAGES
from frostline.codecs.files import PathLike
from frostline.codecs.schema import parse
from frostline.errors import some, warn

__all__ = ["PredictorExportMeta", "load_from_db", "prepare_prediction_net", "save_to_db"]


@dataclass
class PredictorExportMeta:
    """Says what to save. `predict_net` is a net or a `NetDef`, of which the forward pass is kept.
    `shapes` is needed only for the inputs and outputs that have no value in the workspace."""

    predict_net: Any
    parameters: Sequence[str]
    inputs: Sequence[str]
    outputs: Sequence[str]
    shapes: Mapping[str, Sequence[int]] | None = None
    name: str = ""
    extra_init_net: Any = None
    global_init_net: Any = None
    net_type: str | None = None
    num_workers: int | None = None

    def __post_init__(self) -> None:
        self.parameters, self.inputs, self.outputs = (
            list(dict.fromkeys(map(str, as_list(blobs))))
            for blobs in (self.parameters, self.inputs, self.outputs)
        )
        if both := [blob for blob in (*self.inputs, *self.outputs) if blob in self.parameters]:
            raise NetError(
                f"{some(both)} cannot be both a parameter and an input or output. List it once."
            )


def save_to_db(
    db_type: str, db_destination: PathLike, predictor_export_meta: PredictorExportMeta
) -> None:
    """Write the net, and the values that its parameters have in the workspace."""
    meta = predictor_export_meta
    STORE.put(keys.META_NET_DEF, _meta_net_def(meta).SerializeToString())
    blobs = [keys.META_NET_DEF, *meta.parameters]
    _run("Save", blobs, [], db=db_destination, db_type=db_type, absolute_path=True)


def load_from_db(filename: PathLike, db_type: str, device_option: Any = None) -> Any:
    """Return the stored `MetaNetDef`, with its operators on this device or the current one."""
    _run("CreateDB", [], [keys.PREDICTOR_DBREADER], db=filename, db_type=db_type)
    STORE.put(keys.META_NET_DEF, None)
    _run("Load", [keys.PREDICTOR_DBREADER], [keys.META_NET_DEF], allow_incomplete=True)
    if not isinstance(stored := STORE.blobs[keys.META_NET_DEF], bytes):
        raise NetError(
            f"{filename} has blobs but no net, so save_to_db did not write it. Read it with the "
            "Load operator."
        )
    found = parse(MESSAGES["MetaNetDef"], stored, str(filename))
    device = scope.CurrentDeviceScope() if device_option is None else device_option
    for entry in found.nets if device is not None else ():
        for op in entry.value.op:
            op.device_option.CopyFrom(device)
    return found


def prepare_prediction_net(filename: PathLike, db_type: str, device_option: Any = None) -> Net:
    """Load the parameters into the workspace, and return the net, which is already created."""
    stored = load_from_db(filename, db_type, device_option).nets

    def net_under(key: str) -> Any:
        for entry in stored:
            if entry.key.startswith(key):
                return entry.value
        raise NetError(f"{filename} has no net under {key}. Write it again with save_to_db.")

    workspace.RunNetOnce(net_under(keys.GLOBAL_INIT_NET_TYPE))
    workspace.RunNetOnce(net_under(keys.PREDICT_INIT_NET_TYPE))
    net = Net(net_under(keys.PREDICT_NET_TYPE))
    workspace.CreateNet(net)
    return net


def _meta_net_def(meta: PredictorExportMeta) -> Any:
    net, ends = recording_of(meta.predict_net), list(dict.fromkeys([*meta.inputs, *meta.outputs]))
    load = Op("Load", (keys.PREDICTOR_DBREADER,), tuple(meta.parameters))
    loading = [*([load] if meta.parameters else []), *_ops_of(meta.global_init_net)]
    filling = [*(_zeros(blob, meta) for blob in ends), *_ops_of(meta.extra_init_net)]
    if unsaved := list(
        external_inputs([*loading, *filling, *net.forward_ops()]).keys() - {*load.inputs}
    ):
        warn(
            f"The net {net} reads {some(sorted(unsaved))}, which will not be saved. Add these to "
            "inputs or to parameters; model.GetAllParams() includes batch norm's statistics."
        )
    predicting = _net_def(
        net.name or "predict", net.forward_ops(), [*meta.inputs, *meta.parameters], meta.outputs
    )
    predicting.MergeFrom(caffe2_pb2.NetDef(type=meta.net_type, num_workers=meta.num_workers))
    nets = {
        keys.PREDICT_INIT_NET_TYPE: _net_def("predict-init", filling, ends, []),
        keys.GLOBAL_INIT_NET_TYPE: _net_def("global-init", loading, load.inputs, load.outputs),
        keys.PREDICT_NET_TYPE: predicting,
    }
    blobs = {
        keys.PARAMETERS_BLOB_TYPE: meta.parameters,
        keys.INPUTS_BLOB_TYPE: meta.inputs,
        keys.OUTPUTS_BLOB_TYPE: meta.outputs,
    }
    suffix = f"_{meta.name}" if meta.name else ""
    return MESSAGES["MetaNetDef"](
        nets=[{"key": key + suffix, "value": value} for key, value in nets.items()],
        blobs=[{"key": key + suffix, "value": value} for key, value in blobs.items()],
    )


def _net_def(name: str, ops: Iterable[Op], inputs: Iterable[str], outputs: Iterable[str]) -> Any:
    protos = [op.proto() for op in ops]
    return caffe2_pb2.NetDef(name=name, op=protos, external_input=inputs, external_output=outputs)


def _ops_of(net: Any) -> list[Op]:
    return [] if net is None else recording_of(net).ops


def _zeros(blob: str, meta: PredictorExportMeta) -> Op:
    shape = (meta.shapes or {}).get(blob)
    if shape is None and STORE.blobs.get(blob) is None:
        raise NetError(
            f"The shape of {blob} is saved with the net, but the workspace has no such value. Run "
            f"the net once, or give shapes={{{blob!r}: [...]}}."
        )
    shape = STORE.get(blob).shape if shape is None else shape
    args = {"shape": [int(side) for side in shape] or None, "value": 0.0}
    return Op("ConstantFill", (), (blob,), to_arguments("ConstantFill", args))


def _run(kind: str, inputs: Iterable[str], outputs: Iterable[str], **args: Any) -> None:
    """Run one operator on the CPU, whatever the current scopes are."""
    op = Op(kind, tuple(inputs), tuple(outputs), to_arguments(kind, args))
    workspace.RunOperatorOnce(op.proto())
