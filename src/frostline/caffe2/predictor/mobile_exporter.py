"""Write a net and its parameters as the two messages of `init_net.pb` and `predict_net.pb`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frostline.caffe2._net import recording_of
from frostline.caffe2._ops import Op, external_inputs, to_arguments
from frostline.caffe2._recording import results_of
from frostline.caffe2.proto import caffe2_pb2

_FILLS = {
    "float64": "GivenTensorDoubleFill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
}


def Export(workspace: Any, net: Any, params: Iterable[str]) -> tuple[Any, Any]:
    """Return `(init_net, predict_net)` for the forward pass. Give `model.GetAllParams()` as
    `params`, so that the statistics of batch norms are included."""
    net, names = recording_of(net), [str(param) for param in params]
    ops = net.forward_ops()
    inputs = [blob for blob in external_inputs(ops) if blob not in names]
    values = {name: workspace.FetchBlob(name) for name in names}
    values |= {name: np.zeros((1, 1), np.float32) for name in inputs}
    fills = [op.proto() for name, value in values.items() for op in _filling(name, value)]
    predict_net = caffe2_pb2.NetDef(
        name=net.name,
        op=[op.proto() for op in ops],
        external_input=[*inputs, *names],
        external_output=net.outputs or results_of(ops),
    )
    return caffe2_pb2.NetDef(op=fills), predict_net


def _filling(name: str, value: NDArray[Any]) -> list[Op]:
    kind = _FILLS.get(value.dtype.name, "GivenTensorFill")
    numbers = value if value.dtype.name in _FILLS else value.astype(np.float32)
    args = to_arguments(kind, {"shape": np.array(value.shape, np.int64), "values": numbers.ravel()})
    fill = Op(kind, (), (name,), args)
    return [fill, Op("FloatToHalf", (name,), (name,))] if value.dtype == np.float16 else [fill]
