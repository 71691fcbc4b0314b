"""Initializers, which give a parameter its first value."""

from collections.abc import Sequence
from typing import Any

from frostline.caffe2.core import BlobReference, DataType, Net, ScopedBlobReference
from frostline.caffe2.modeling.parameter_info import ParameterInfo


class Initializer:
    """Fills a parameter by the named operator, such as `XavierFill`, with these arguments."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def create_param(self, param_name: str, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, self._fill(param_name, init_net, shape), shape)

    def _fill(self, name: str, init_net: Net, shape: Sequence[int]) -> BlobReference:
        fill = getattr(init_net, str(self.operator_name))
        return fill([], name, **{"shape": shape} | self.operator_kwargs)


class ExternalInitializer(Initializer):
    """Leaves a parameter to be filled by another net, or by `FeedBlob`."""

    def create_param(self, param_name: str, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, ScopedBlobReference(param_name, init_net), shape)


class PseudoFP16Initializer(Initializer):
    """Fills a float32 master copy, `<name>_fp32`, and rounds that to float16."""

    def create_param(self, param_name: str, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        master = self._fill(param_name + "_fp32", init_net, shape)
        half = init_net.FloatToHalf(master, param_name)
        return ParameterInfo(None, half, shape, blob_copy={DataType.FLOAT: master})


pFP16Initializer = PseudoFP16Initializer
