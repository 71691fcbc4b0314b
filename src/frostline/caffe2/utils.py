"""Convert between NumPy's arrays and the tensors in a database's records."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frostline.codecs.caffe2_messages import read_tensor, tensor_proto


def NumpyArrayToCaffe2Tensor(arr: ArrayLike, name: str | None = None) -> Any:
    """Return a `TensorProto` with the array's shape, dtype and values."""
    return tensor_proto(np.asarray(arr), name or None)


def Caffe2TensorToNumpyArray(tensor: Any) -> NDArray[Any]:
    return read_tensor(tensor, tensor.name or "The tensor").copy()
