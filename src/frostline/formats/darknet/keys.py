"""Which sections and keys there are, and which would change results but are not supported."""

from collections.abc import Mapping
from difflib import get_close_matches

from frostline.codecs.cfg import Section
from frostline.errors import nearest, warn

ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
}

_ANY_LAYER = (
    "learning_rate dontload dontloadscales stopbackward onlyforward dont_update burnin_update "
    "train_only_bn"
)
_ANY_HEAD = "classes num anchors jitter resize random max"
_KEYS = {
    "net": "width height channels batch subdivisions learning_rate momentum decay max_batches "
    "policy burn_in power steps scales step scale gamma sgdr_cycle sgdr_mult learning_rate_min "
    "ema_alpha loss_scale flip hue saturation exposure angle aspect min_crop max_crop mosaic "
    "mosaic_bound mixup cutmix blur gaussian_noise letter_box resize_step label_smooth_eps",
    "convolutional": "filters size stride stride_x stride_y pad padding groups dilation "
    "batch_normalize activation",
    "connected": "output batch_normalize activation",
    "maxpool": "stride stride_x stride_y size padding pad",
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
    "region": f"{_ANY_HEAD} coords softmax bias_match rescore thresh object_scale noobject_scale "
    "class_scale coord_scale absolute",
    "yolo": f"{_ANY_HEAD} mask ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss "
    "iou_normalizer obj_normalizer cls_normalizer delta_normalizer max_delta scale_x_y new_coords "
    "objectness_smooth label_smooth_eps nms_kind beta_nms",
}
KEYS = {
    name: frozenset(f"{keys} {'' if name == 'net' else _ANY_LAYER}".split())
    for name, keys in _KEYS.items()
}

# Each with the value at which it does nothing; None if there is no such value.
_REFUSED: dict[str, str | None] = {
    **dict.fromkeys(("adam", "adversarial_lr", "track", "dynamic_minibatch", "xnor"), "0"),
    **dict.fromkeys(("binary", "cbn", "antialiasing", "coordconv", "assisted_excitation"), "0"),
    **dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway", "grad_centr", "clip"), "0"),
    **dict.fromkeys(("flipped", "reverse", "maxpool_depth", "spatial", "classfix"), "0"),
    **dict.fromkeys(("share_index", "tree", "map", "counters_per_class")),
    "focal_loss": "0",
    "time_steps": "1",
    "weights_type": "none",
}
_ON_ANY_LAYER = dict.fromkeys(("onlyforward", "dont_update", "burnin_update", "train_only_bn"), "0")
_REFUSED_IN_TRAINING: dict[str, Mapping[str, str | None]] = {
    "net": dict.fromkeys(("ema_alpha", "mosaic", "mixup", "cutmix", "blur", "gaussian_noise"), "0"),
}


def require_known(section: Section) -> None:
    """Give the section its full name, and refuse what is misspelt or not supported."""
    section.name = ALIASES.get(section.name, section.name)
    if section.name not in KEYS:
        raise section.error(
            None, f"is not a supported section. Nearest names: {nearest(section.name, KEYS)}."
        )
    _refuse(section, _REFUSED, "is not supported, and would change the results")
    require_spelt(section, KEYS[section.name] | _REFUSED.keys())


def require_spelt(section: Section, known: frozenset[str]) -> None:
    for key in [key for key in section.options if key not in known]:
        if near := get_close_matches(key, known, n=1, cutoff=0.8):
            raise section.error(key, f"is not a known key. Did you mean {near[0]}?")
        warn(f"{section.where(key)} is not a known key, and is ignored.")


def require_trainable(section: Section) -> None:
    refused = {**_ON_ANY_LAYER, **_REFUSED_IN_TRAINING.get(section.name, {})}
    _refuse(section, refused, "is not supported in training")


def _refuse(section: Section, idle_values: Mapping[str, str | None], why: str) -> None:
    for key in section.options:
        if key in idle_values and not _means(section.text(key), idle_values[key]):
            raise section.error(key, f"{why}. Remove the line.")


def _means(text: str, idle: str | None) -> bool:
    try:
        return idle is not None and (text.lower() == idle or float(text) == float(idle))
    except ValueError:
        return False
