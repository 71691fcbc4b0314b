"""List the sections and keys of a .cfg, and refuse unsupported ones that would change results."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache

from frostline.codecs.cfg import Section
from frostline.errors import nearest, warn

ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
    "local_avg": "local_avgpool",
}

_ANY_LAYER = (
    "learning_rate dontload dontloadscales stopbackward onlyforward dont_update burnin_update "
    "train_only_bn"
)
_ANY_HEAD = "classes num anchors jitter resize random max"
_ANY_YOLO = (
    f"{_ANY_HEAD} mask ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss "
    "iou_normalizer obj_normalizer cls_normalizer delta_normalizer max_delta scale_x_y "
    "objectness_smooth label_smooth_eps nms_kind beta_nms counters_per_class"
)
_SCALES = "object_scale noobject_scale class_scale coord_scale"
# These steer Darknet's display, its use of memory, and the tracking of objects in a video.
_DISPLAY = "show_receptive_field max_chart_loss optimized_memory workspace_size_limit_mb"
_TRACKING = (
    "embedding_layer track_history_size sim_thresh dets_for_track dets_for_show track_ciou_norm"
)
_KEYS = {
    "net": "width height channels batch subdivisions learning_rate momentum decay max_batches "
    "policy burn_in power steps scales step scale gamma sgdr_cycle sgdr_mult learning_rate_min "
    "ema_alpha loss_scale flip hue saturation exposure angle aspect min_crop max_crop mosaic "
    "mosaic_bound mixup cutmix blur gaussian_noise letter_box resize_step label_smooth_eps "
    f"contrastive contrastive_jit_flip contrastive_color use_cuda_graph {_DISPLAY}",
    "convolutional": "filters size stride stride_x stride_y pad padding groups dilation "
    "batch_normalize activation share_index stream wait_stream",
    "local": "filters size stride pad activation",
    "connected": "output batch_normalize activation",
    "maxpool": "stride stride_x stride_y size padding pad",
    "local_avgpool": "stride stride_x stride_y size padding pad",
    "route": "layers groups group_id",
    "shortcut": "from activation",
    "sam": "from activation",
    "scale_channels": "from scale_wh activation",
    "upsample": "stride scale",
    "reorg": "stride",
    "reorg3d": "stride",
    "avgpool": "",
    "batchnorm": "",
    "activation": "activation",
    "dropout": "probability dropblock dropblock_size_abs dropblock_size_rel",
    "crop": "crop_width crop_height flip noadjust angle saturation exposure shift",
    "softmax": "groups temperature noloss",
    "cost": "type scale",
    "region": f"{_ANY_HEAD} {_SCALES} coords softmax bias_match rescore thresh absolute tree map",
    "yolo": f"{_ANY_YOLO} {_TRACKING} new_coords show_details",
    "gaussian_yolo": f"{_ANY_YOLO} uc_normalizer yolo_point",
    "detection": f"{_SCALES} classes num side coords softmax sqrt rescore jitter resize max",
    "contrastive": "classes yolo_layer temperature cls_normalizer max_delta contrastive_neg_max",
}
KEYS = {
    name: frozenset(f"{keys} {'' if name == 'net' else _ANY_LAYER}".split())
    for name, keys in _KEYS.items()
}

# Each unsupported key maps to the value at which it does nothing, or to None if it has none.
_REFUSED: dict[str, str | None] = {
    **dict.fromkeys(("adam", "adversarial_lr", "track", "dynamic_minibatch"), "0"),
    **dict.fromkeys(("cbn", "antialiasing", "coordconv", "assisted_excitation"), "0"),
    **dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway", "grad_centr", "clip"), "0"),
    **dict.fromkeys(("flipped", "reverse", "maxpool_depth", "spatial", "classfix"), "0"),
    **dict.fromkeys(("focal_loss", "forced", "extra", "flatten"), "0"),
    **dict.fromkeys(("tree", "map")),
    "time_steps": "1",
    "weights_type": "none",
}
_REFUSED_IN = {
    name: {key: neutral for key, neutral in _REFUSED.items() if key not in keys}
    | ({"random": "0"} if name == "detection" else {})
    for name, keys in KEYS.items()
}
_BINARY = dict.fromkeys(("xnor", "binary", "bin_output"), "0")
_RECURRENT = ("rnn", "gru", "lstm", "crnn", "conv_lstm", "history")
_ALL_KEYS = {name: keys.union(_REFUSED_IN[name], _BINARY) for name, keys in KEYS.items()}
# A key of another section is no slip of the pen, nor is one that Darknet's own files set in vain.
_WELL_SPELT = frozenset(("beta1", "max_epochs", "seen", "inputs")).union(*KEYS.values())
_CROP_ON_GPU = {"angle": 0, "saturation": 1, "exposure": 1, "shift": 0}
_LONGEST_NAME = 60


def require_known(sections: Sequence[Section]) -> None:
    """Give the sections their full names, and refuse what is misspelt or not supported."""
    for section in sections:
        if section.name in _RECURRENT:
            raise section.error(
                None,
                "is a recurrent layer, and those are not supported. Use Darknet for this file.",
            )
        _refuse(section, _BINARY, "is not supported, because it makes a binary layer")
    for section in sections:
        name = section.name = ALIASES.get(section.name, section.name)
        if name not in KEYS:
            near = nearest(name[:_LONGEST_NAME], KEYS)
            raise section.error(None, f"is not a supported section. Nearest names: {near}.")
        _refuse(section, _REFUSED_IN[name], "is not supported, and would change the results")
        require_spelt(section, _ALL_KEYS[name], _WELL_SPELT)


def require_spelt(section: Section, known: frozenset[str], unread: Collection[str] = ()) -> None:
    for key in [key for key in section.options if key not in known]:
        if key in unread:
            warn(f"{section.where(key)} is ignored, as Darknet makes no use of it here.")
        elif near := _likely_key(key, known):
            raise section.error(key, f"is not a known key. Did you mean {near}?")
        else:
            warn(f"{section.where(key)} is not a known key, and is ignored.")


def warn_of_unused(net: Section, layers: Sequence[Section], is_detector: bool) -> None:
    """Warn of augmentation that is asked for, and that training leaves out."""
    if is_detector and (net.flag("cutmix") or net.integer("mixup", 0) in (2, 4)):
        where = net.where("cutmix" if net.flag("cutmix") else "mixup")
        warn(f"{where} is for classifiers. As in Darknet, a detector trains without CutMix.")
    if not is_detector and net.flag("gaussian_noise"):
        warn(f"{net.where('gaussian_noise')} is ignored for a classifier, as in Darknet.")
    if not is_detector:
        _refuse(net, {"contrastive": "0"}, "is not supported in training a classifier")
    for crop in (section for section in layers if section.name == "crop"):
        for key, neutral in _CROP_ON_GPU.items():
            if crop.number(key, neutral) != neutral:
                warn(f"{crop.where(key)} is ignored, as by Darknet's CPU build.")


@lru_cache(maxsize=1024)
def _likely_key(key: str, known: frozenset[str]) -> str | None:
    """Return the key that was likely meant. In a short key, one typo defeats any useful cut-off."""
    near = get_close_matches(key, known, n=3, cutoff=0.6)
    likely = (n for n in near if _is_one_typo(key, n) or get_close_matches(key, [n], 1, 0.8))
    return next(likely, None)


def _is_one_typo(typed: str, known: str) -> bool:
    """Return whether the two differ by one wrong letter, or by two swapped neighbours."""
    if len(typed) != len(known):
        return False
    at = [index for index, (a, b) in enumerate(zip(typed, known, strict=True)) if a != b]
    return len(at) == 1 or (at == [at[0], at[0] + 1] and sorted(typed) == sorted(known))


def _refuse(section: Section, neutral_values: Mapping[str, str | None], why: str) -> None:
    for key in section.options:
        if key in neutral_values and not _has_value(section.text(key), neutral_values[key]):
            raise section.error(key, f"{why}. Remove the line.")


def _has_value(text: str, neutral: str | None) -> bool:
    try:
        return neutral is not None and (text.lower() == neutral or float(text) == float(neutral))
    except ValueError:
        return False
