"""List the fields of Caffe's net and solver files, with their types and defaults."""

from typing import Any

from frostline.codecs.caffe_forks import fork_of
from frostline.codecs.prototxt import Block, FieldSpec, Grammar, quoted
from frostline.codecs.text import MOST_LAYERS

V1_TYPES = (
    *("", "Accuracy", "BNLL", "Concat", "Convolution", "Data", "Dropout", "EuclideanLoss"),
    *("Flatten", "HDF5Data", "HDF5Output", "Im2col", "ImageData", "InfogainLoss", "InnerProduct"),
    *("LRN", "MultinomialLogisticLoss", "Pooling", "ReLU", "Sigmoid", "Softmax"),
    *("SoftmaxWithLoss", "Split", "TanH", "WindowData", "Eltwise", "Power"),
    *("SigmoidCrossEntropyLoss", "HingeLoss", "MemoryData", "ArgMax", "Threshold", "DummyData"),
    *("Slice", "MVN", "AbsVal", "Silence", "ContrastiveLoss", "Exp", "Deconvolution"),
)
"""These are today's names for the values of the old enum `LayerType`, in its order."""
_NEWER_TYPES = """BatchNorm BatchReindex Bias Clip Crop ELU Embed Filter Input Log LSTM Parameter
    PReLU Python Reduction Reshape RNN Scale SPP Swish Tile"""
BVLC_TYPES = {name.lower() for name in (*V1_TYPES[1:], *_NEWER_TYPES.split())}
"""These are all of BVLC Caffe's types, in lower case."""

# The members of each enum are numbered from 0.
_ENUMS = {
    "DB": "LEVELDB LMDB",
    "DimCheckMode": "STRICT PERMISSIVE",
    "EltwiseOp": "PROD SUM MAX",
    "Engine": "DEFAULT CAFFE CUDNN",
    "NormRegion": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "NormalizationMode": "FULL VALID BATCH_SIZE NONE",
    "Phase": "TRAIN TEST",
    "PoolMethod": "MAX AVE STOCHASTIC",
    "RoundMode": "CEIL FLOOR",
    "SnapshotFormat": "HDF5 BINARYPROTO",
    "SolverMode": "CPU GPU",
    "SolverType": "SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM",
    "VarianceNorm": "FAN_IN FAN_OUT AVERAGE",
    "LayerType": """NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN
        HDF5_DATA HDF5_OUTPUT IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN
        MULTINOMIAL_LOGISTIC_LOSS POOLING RELU SIGMOID SOFTMAX SOFTMAX_LOSS SPLIT TANH WINDOW_DATA
        ELTWISE POWER SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX THRESHOLD DUMMY_DATA
        SLICE MVN ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION""",
}

# The settings of these unsupported layer types are skipped. Such a layer is refused by its type,
# and only in a phase that keeps it.
_UNSUPPORTED = """argmax bias clip elu embed exp hdf5_output hinge_loss infogain_loss log mvn
    parameter power recurrent reduction spp swish threshold tile"""

_LAYER_FIELDS = """name:string bottom:string[] top:string[] loss_weight:float[] blobs:Blob[]
    include:Rule[] exclude:Rule[] transform_param:Transform loss_param:Loss accuracy_param:Accuracy
    concat_param:Concat contrastive_loss_param:Contrastive convolution_param:Convolution
    data_param:Data dropout_param:Dropout eltwise_param:Eltwise image_data_param:ImageData
    inner_product_param:InnerProduct lrn_param:LRN pooling_param:Pooling relu_param:ReLU
    sigmoid_param:Plain softmax_param:Softmax slice_param:Slice tanh_param:Plain
    dummy_data_param:DummyData hdf5_data_param:HDF5Data memory_data_param:MemoryData
    window_data_param:WindowData
    """ + " ".join(f"{name}_param:unread" for name in _UNSUPPORTED.split())
_SOURCE_FIELDS = "source:path scale:float=1 mean_file:path crop_size:uint32 mirror:bool"
_WINDOW = """kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32 pad_h:uint32
    pad_w:uint32 engine:Engine"""

# Each field is `name:type`, then `[]` if it is repeated, or `=default` if that is not zero.
_MESSAGES = {
    "Net": """name:string input:string[] input_dim:int32[] input_shape:Shape[] force_backward:bool
        state:State debug_info:bool layer:Layer[] layers:V1Layer[]""",
    "Layer": f"""type:string param:Param[] phase:Phase propagate_down:bool[] {_LAYER_FIELDS}
        prelu_param:PReLU reshape_param:Reshape flatten_param:Flatten batch_norm_param:BatchNorm
        scale_param:Scale input_param:Input crop_param:Crop python_param:Python""",
    "V1Layer": f"""type:LayerType=NONE blobs_lr:float[] weight_decay:float[] param:string[]
        blob_share_mode:DimCheckMode[] layer:unread {_LAYER_FIELDS}""",
    "Param": "name:string share_mode:DimCheckMode=STRICT lr_mult:float=1 decay_mult:float=1",
    "State": "phase:Phase=TEST level:int32 stage:string[]",
    "Rule": "phase:Phase min_level:int32 max_level:int32 stage:string[] not_stage:string[]",
    "Shape": "dim:int64[]",
    "Blob": """num:int32 channels:int32 height:int32 width:int32 shape:Shape data:float[]
        diff:float[] double_data:float[] double_diff:float[]""",
    "Filler": """type:string=constant value:float min:float max:float=1 mean:float std:float=1
        sparse:int32=-1 variance_norm:VarianceNorm=FAN_IN""",
    "Solver": """net:path net_param:Net train_net:path train_net_param:Net test_net:path[]
        test_net_param:Net[] train_state:State test_state:State[] test_iter:int32[]
        test_interval:int32 test_compute_loss:bool test_initialization:bool=true base_lr:float
        display:int32 average_loss:int32=1 max_iter:int32 iter_size:int32=1 lr_policy:string
        gamma:float power:float momentum:float weight_decay:float regularization_type:string=L2
        stepsize:int32 stepvalue:int32[] clip_gradients:float=-1 snapshot:int32
        snapshot_prefix:path snapshot_diff:bool snapshot_format:SnapshotFormat=BINARYPROTO
        snapshot_after_train:bool=true solver_mode:SolverMode=GPU device_id:int32
        random_seed:int64=-1 type:string=SGD solver_type:SolverType=SGD delta:float=1e-8
        momentum2:float=0.999 rms_decay:float=0.99 debug_info:bool layer_wise_reduce:bool=true
        weights:path[]""",
    "Transform": """scale:float=1 mirror:bool crop_size:uint32 mean_file:path mean_value:float[]
        force_color:bool force_gray:bool""",
    "Loss": "ignore_label:int32 normalize:bool normalization:NormalizationMode=VALID",
    "Accuracy": "top_k:uint32=1 axis:int32=1 ignore_label:int32",
    "BatchNorm": "use_global_stats:bool moving_average_fraction:float=0.999 eps:float=1e-5",
    "Concat": "concat_dim:uint32=1 axis:int32=1",
    "Contrastive": "margin:float=1 legacy_version:bool",
    "Convolution": f"""num_output:uint32 bias_term:bool=true pad:uint32[] kernel_size:uint32[]
        stride:uint32[] dilation:uint32[] group:uint32=1 weight_filler:Filler bias_filler:Filler
        axis:int32=1 force_nd_im2col:bool {_WINDOW}""",
    "Crop": "axis:int32=2 offset:uint32[]",
    "Data": f"""{_SOURCE_FIELDS} batch_size:uint32 rand_skip:uint32 backend:DB=LEVELDB
        force_encoded_color:bool prefetch:uint32=4""",
    "Dropout": "dropout_ratio:float=0.5",
    "DummyData": """data_filler:Filler[] shape:Shape[] num:uint32[] channels:uint32[]
        height:uint32[] width:uint32[]""",
    "Eltwise": "operation:EltwiseOp=SUM coeff:float[] stable_prod_grad:bool=true",
    "Flatten": "axis:int32=1 end_axis:int32=-1",
    "HDF5Data": "source:path batch_size:uint32 shuffle:bool",
    "ImageData": f"""{_SOURCE_FIELDS} batch_size:uint32=1 rand_skip:uint32 shuffle:bool
        new_height:uint32 new_width:uint32 is_color:bool=true root_folder:path""",
    "InnerProduct": """num_output:uint32 bias_term:bool=true weight_filler:Filler
        bias_filler:Filler axis:int32=1 transpose:bool""",
    "Input": "shape:Shape[]",
    "LRN": """local_size:uint32=5 alpha:float=1 beta:float=0.75 k:float=1
        norm_region:NormRegion=ACROSS_CHANNELS engine:Engine""",
    "MemoryData": "batch_size:uint32 channels:uint32 height:uint32 width:uint32",
    "Pooling": f"""pool:PoolMethod=MAX kernel_size:uint32 stride:uint32=1 pad:uint32
        global_pooling:bool round_mode:RoundMode=CEIL {_WINDOW}""",
    "PReLU": "filler:Filler channel_shared:bool",
    "Python": "module:string layer:string param_str:string share_in_parallel:bool",
    "ReLU": "negative_slope:float engine:Engine",
    "Reshape": "shape:Shape axis:int32 num_axes:int32=-1",
    "Scale": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool bias_filler:Filler",
    "Plain": "engine:Engine",
    "Softmax": "axis:int32=1 engine:Engine",
    "Slice": "slice_dim:uint32=1 slice_point:uint32[] axis:int32=1",
    "WindowData": f"""{_SOURCE_FIELDS} batch_size:uint32 fg_threshold:float=0.5
        bg_threshold:float=0.5 fg_fraction:float=0.25 context_pad:uint32 crop_mode:string=warp
        cache_images:bool root_folder:path""",
}
# Only its fields show whether a file is a net or a solver.
_MESSAGES["NetOrSolver"] = f"{_MESSAGES['Net']} {_MESSAGES['Solver']}"


def _field(entry: str) -> tuple[str, FieldSpec]:
    name, rest = entry.split(":")
    kind, _, written = rest.removesuffix("[]").partition("=")
    default: Any = written or None
    if written and kind.endswith(("float", "int32", "int64", "bool")):
        default = {"float": float, "bool": "true".__eq__}.get(kind, int)(written)
    field = FieldSpec(kind, rest.endswith("[]"), default)
    return name, field._replace(most=MOST_LAYERS) if kind.endswith("Layer") else field


def foreign_type(kind: str) -> str:
    """Word the refusal of a type that BVLC Caffe does not have."""
    cause = (
        fork_of(kind) or f"the type {quoted(kind)} is not BVLC Caffe's, and forks are not supported"
    )
    return f"{cause}. Remove the layer, or make it a Python layer and map that to an nn.Module."


def _advice(block: Block, name: str) -> str | None:
    newer = {"blobs_lr": "lr_mult", "weight_decay": "decay_mult"}.get(name)
    if block.kind == "Layer" and newer:
        return f"{name} belongs to the old layers {{ }}. Here write param {{ {newer}: ... }}."
    layer: Block | None = block
    while layer and layer.kind != "Layer":
        layer = layer.owner
    kind = layer["type"] if layer else ""
    if fork_of(kind) or (kind and kind.lower() not in BVLC_TYPES and name.endswith("_param")):
        return foreign_type(kind)
    cause = fork_of(name)
    return cause and f"{cause}. Remove it, if the net can do without."


GRAMMAR = Grammar(
    {name: dict(map(_field, fields.split())) for name, fields in _MESSAGES.items()},
    {name: {m: n for n, m in enumerate(members.split())} for name, members in _ENUMS.items()},
    _advice,
)
