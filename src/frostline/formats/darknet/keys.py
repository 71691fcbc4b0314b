"""Which sections and keys there are, and which would change results but are not supported."""

from collections.abc import Mapping, Sequence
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
_ALL_KEYS = {name: keys.union(_REFUSED) for name, keys in KEYS.items()}
_NOT_FOR_DETECTORS = dict.fromkeys(("cutmix", "blur", "gaussian_noise"), "0")
_NOT_FOR_CLASSIFIERS = _NOT_FOR_DETECTORS | dict.fromkeys(("mosaic", "mixup"), "0")
_CROP_ON_GPU = {"angle": 0, "saturation": 1, "exposure": 1, "shift": 0}
_LONGEST_NAME = 60


def require_known(section: Section) -> None:
    """Give the section its full name, and refuse what is misspelt or not supported."""
    section.name = ALIASES.get(section.name, section.name)
    if section.name not in KEYS:
        near = nearest(section.name[:_LONGEST_NAME], KEYS)
        raise section.error(None, f"is not a supported section. Nearest names: {near}.")
    _refuse(section, _REFUSED, "is not supported, and would change the results")
    require_spelt(section, _ALL_KEYS[section.name])


def require_spelt(section: Section, known: frozenset[str]) -> None:
    for key in [key for key in section.options if key not in known]:
        if near := _meant(key, known):
            raise section.error(key, f"is not a known key. Did you mean {near}?")
        warn(f"{section.where(key)} is not a known key, and is ignored.")


def require_trainable(net: Section, layers: Sequence[Section], is_detector: bool) -> None:
    refused = _NOT_FOR_DETECTORS if is_detector else _NOT_FOR_CLASSIFIERS
    _refuse(net, refused, f"is not supported in training{'' if is_detector else ' a classifier'}")
    for crop in (section for section in layers if section.name == "crop"):
        for key, idle in _CROP_ON_GPU.items():
            if crop.number(key, idle) != idle:
                warn(f"{crop.where(key)} is ignored, as by Darknet's CPU build.")


@lru_cache(maxsize=1024)
def _meant(key: str, known: frozenset[str]) -> str | None:
    """In a short key, one slip already brings the likeness below any useful cut-off."""
    near = get_close_matches(key, known, n=3, cutoff=0.6)
    return next((n for n in near if _one_slip(key, n) or get_close_matches(key, [n], 1, 0.8)), None)


def _one_slip(typed: str, meant: str) -> bool:
    """One wrong letter, or two neighbours swapped."""
    if len(typed) != len(meant):
        return False
    at = [index for index, (a, b) in enumerate(zip(typed, meant, strict=True)) if a != b]
    return len(at) == 1 or (at == [at[0], at[0] + 1] and sorted(typed) == sorted(meant))


def _refuse(section: Section, idle_values: Mapping[str, str | None], why: str) -> None:
    for key in section.options:
        if key in idle_values and not _means(section.text(key), idle_values[key]):
            raise section.error(key, f"{why}. Remove the line.")


def _means(text: str, idle: str | None) -> bool:
    try:
        return idle is not None and (text.lower() == idle or float(text) == float(idle))
    except ValueError:
        return False
