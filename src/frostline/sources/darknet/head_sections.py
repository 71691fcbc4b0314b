"""Read the keys of the detection heads, with Darknet's defaults."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from frostline.codecs.cfg import Section
from frostline.errors import warn
from frostline.sources.darknet.class_files import read_tree
from frostline.tasks.boxes import MEASURES
from frostline.tasks.gaussian_yolo import POINTS, GaussianSettings, GaussianYolo
from frostline.tasks.heads import Head
from frostline.tasks.nms import Suppression
from frostline.tasks.region import Region, RegionSettings
from frostline.tasks.yolo import Yolo, YoloSettings
from frostline.tasks.yolo_v1 import Detection, DetectionSettings

_MOST_ANCHORS = 1_000


def _yolo(s: Section) -> tuple[Head, int]:
    settings = _yolo_settings(s)
    return Yolo(settings), len(settings.mask)


def _gaussian_yolo(s: Section) -> tuple[Head, int]:
    settings = replace(_yolo_settings(s), new_coords=False)
    point = POINTS[s.word("yolo_point", "center", POINTS)]
    gaussian = GaussianSettings(uc_normalizer=s.number("uc_normalizer", 1), point=point)
    return GaussianYolo(settings, gaussian), len(settings.mask)


def _yolo_settings(s: Section) -> YoloSettings:
    anchors = _anchors(s)
    mask = tuple(s.integers("mask") or range(len(anchors)))
    if not all(0 <= index < len(anchors) for index in mask):
        raise s.error("mask", f"must name anchors from 0 to {len(anchors) - 1}. Check it, and num.")
    return YoloSettings(
        classes=s.integer("classes", 20, least=1),
        anchors=anchors,
        mask=mask,
        ignore_thresh=s.number("ignore_thresh", 0.5),
        truth_thresh=s.number("truth_thresh", 1),
        iou_thresh=s.number("iou_thresh", 1),
        iou_thresh_kind=s.word("iou_thresh_kind", "iou", MEASURES),
        iou_loss=s.word("iou_loss", "mse", ("mse", *MEASURES)),
        iou_normalizer=s.number("iou_normalizer", 0.75),
        obj_normalizer=s.number("obj_normalizer", 1),
        delta_normalizer=s.number("delta_normalizer", 1),
        max_delta=s.number("max_delta", math.inf, least=0),
        scale_x_y=s.number("scale_x_y", 1),
        new_coords=s.flag("new_coords"),
        objectness_smooth=s.flag("objectness_smooth"),
        label_smooth_eps=s.number("label_smooth_eps", 0, least=0, most=1),
        class_weights=_class_weights(s),
        cls_normalizer=s.number("cls_normalizer", 1),
    )


def _class_weights(s: Section) -> tuple[float, ...]:
    """Weigh each class by how much rarer it is than the commonest, up to `max_delta`."""
    counts, classes = (
        [max(1, n) for n in s.integers("counters_per_class")],
        s.integer("classes", 20),
    )
    if counts and len(counts) != classes:
        raise s.error(
            "counters_per_class",
            f"has {len(counts)} numbers. Give the count of boxes of each of the {classes} classes, "
            "as `frostline check` lists them, or remove the line.",
        )
    most, limit = max(counts, default=1), s.number("max_delta", math.inf)
    return tuple(min(most / count, limit) for count in counts)


def _region(s: Section) -> tuple[Head, int]:
    s.integer("coords", 4, least=4, most=4)
    classes = s.integer("classes", 20, least=1)
    settings = RegionSettings(
        classes=classes,
        anchors=_anchors(s),
        softmax=s.flag("softmax"),
        bias_match=s.flag("bias_match"),
        rescore=s.flag("rescore"),
        thresh=s.number("thresh", 0.5),
        tree=read_tree(s, classes),
        **_scales(s),
    )
    return Region(settings), len(settings.anchors)


def _detection(s: Section) -> tuple[Head, int]:
    s.integer("coords", None, least=4, most=4)
    settings = DetectionSettings(
        classes=s.integer("classes", 1, least=1),
        side=s.integer("side", 7, least=1),
        num=s.integer("num", 1, least=1),
        softmax=s.flag("softmax"),
        sqrt=s.flag("sqrt"),
        rescore=s.flag("rescore"),
        **_scales(s),
    )
    return Detection(settings), settings.side**2


def _scales(s: Section) -> dict[str, Any]:
    keys = "object_scale", "noobject_scale", "class_scale", "coord_scale"
    return {key: s.number(key, 1) for key in keys}


HEADS: dict[str, Callable[[Section], tuple[Head, int]]] = {
    "yolo": _yolo,
    "gaussian_yolo": _gaussian_yolo,
    "region": _region,
    "detection": _detection,
}
"""Each gives the head, and the count of its anchors or, for [detection], of its cells."""


def suppression(s: Section) -> Suppression:
    """Read the settings of suppression. As in Darknet, `greedynms` ignores `beta_nms`."""
    kind = s.word("nms_kind", "default", ("default", "greedynms", "diounms", "cornersnms"))
    if s.name not in ("yolo", "gaussian_yolo") or kind in ("default", "cornersnms"):
        return Suppression()
    return Suppression(measure="diou", beta=s.number("beta_nms", 0.6) if kind == "diounms" else 0.6)


def _anchors(s: Section) -> tuple[tuple[float, float], ...]:
    count = s.integer("num", 1, least=1, most=_MOST_ANCHORS)
    if not (sides := s.numbers("anchors")):
        return ((0.5, 0.5),) * count
    if len(sides) > 2 * count and not len(sides) % 2:
        listed = len(sides) // 2
        if count <= max(s.integers("mask"), default=0) < listed <= _MOST_ANCHORS:
            warn(f"{s.where('num')} is read as {listed}, since mask names anchors beyond it.")
            count = listed
        else:
            warn(f"{s.where('anchors')} has {listed} anchors; only the first num={count} count.")
        sides = sides[: 2 * count]
    if len(sides) != 2 * count or min(sides) <= 0:
        raise s.error(
            "anchors",
            f"has {len(sides)} numbers, but num={count} needs {2 * count}, all above 0: a width "
            "and a height for each anchor. Use commas between all, and a point in decimals.",
        )
    return tuple(zip(sides[::2], sides[1::2], strict=True))
