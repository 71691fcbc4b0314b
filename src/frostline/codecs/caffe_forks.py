"""Recognise the layers and fields of Caffe's best-known forks, so that a refusal can name them."""

# Types have capital letters, and fields have none.
_FORKS = {
    "SSD": """AnnotatedData DetectionEvaluate DetectionOutput MultiBoxLoss Normalize Permute
        PriorBox VideoData ap_version distort_param emit_constraint eval_type expand_param
        noise_param resize_param show_per_class_result""",
    "Fast R-CNN": "ROIPooling SmoothL1Loss scale_train",
    "R-FCN": "BoxAnnotatorOHEM PSROIPooling",
    "DeepLab": "DenseCRF ImageSegData Interp MatWrite SegAccuracy",
    "SegNet": "BN DenseImageData Upsample class_weighting weight_by_label_freqs",
    "OpenPose": "CPMData",
    "ShuffleNet": "ShuffleChannel",
    "MobileNet": "ConvolutionDepthwise DepthwiseConvolution ReLU6",
    "DenseNet": "ceil_mode",
    "NVIDIA": """default_backward_math default_backward_type default_forward_math
        default_forward_type scale_bias""",
}
_HOMES = {name: fork for fork, names in _FORKS.items() for name in names.split()}


def fork_of(name: str) -> str | None:
    """Return a clause that names the fork which this type or field belongs to, if it is known."""
    if name not in _HOMES:
        return None
    return f"{name} belongs to the {_HOMES[name]} fork of Caffe, and forks are not supported"
