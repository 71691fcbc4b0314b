"""Caffe2's messages and device constants."""

from operator import attrgetter

from frostline.codecs.caffe2_messages import MESSAGES, DataType

CPU = PROTO_CPU = 0
CUDA = PROTO_CUDA = 1

Argument = MESSAGES["Argument"]
DeviceOption = MESSAGES["DeviceOption"]
NetDef = MESSAGES["NetDef"]
OperatorDef = MESSAGES["OperatorDef"]
TensorProto = MESSAGES["TensorProto"]
TensorProtos = MESSAGES["TensorProtos"]

DeviceOption.cuda_gpu_id = property(attrgetter("device_id"))
for _type in DataType:
    setattr(TensorProto, _type.name, _type.value)
