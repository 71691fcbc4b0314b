"""The keys of [yolo] and [region], with Darknet's defaults."""

import math

from frostline.codecs.cfg import Section
from frostline.tasks.boxes import MEASURES
from frostline.tasks.region import RegionSettings
from frostline.tasks.suppression import Suppression
from frostline.tasks.yolo import YoloSettings

_MOST_ANCHORS = 1_000


def yolo_settings(s: Section) -> YoloSettings:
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
    )


def region_settings(s: Section) -> RegionSettings:
    s.integer("coords", 4, least=4, most=4)
    return RegionSettings(
        classes=s.integer("classes", 20, least=1),
        anchors=_anchors(s),
        softmax=s.flag("softmax"),
        bias_match=s.flag("bias_match"),
        rescore=s.flag("rescore"),
        thresh=s.number("thresh", 0.5),
        object_scale=s.number("object_scale", 1),
        noobject_scale=s.number("noobject_scale", 1),
        class_scale=s.number("class_scale", 1),
        coord_scale=s.number("coord_scale", 1),
    )


def suppression(s: Section) -> Suppression:
    """`greedynms` ignores `beta_nms`, as in Darknet."""
    kind = s.word("nms_kind", "default", ("default", "greedynms", "diounms"))
    if s.name != "yolo" or kind == "default":
        return Suppression()
    return Suppression(measure="diou", beta=s.number("beta_nms", 0.6) if kind == "diounms" else 0.6)


def _anchors(s: Section) -> tuple[tuple[float, float], ...]:
    count = s.integer("num", 1, least=1, most=_MOST_ANCHORS)
    if not (sides := s.numbers("anchors")):
        return ((0.5, 0.5),) * count
    if len(sides) != 2 * count or min(sides) <= 0:
        raise s.error(
            "anchors",
            f"has {len(sides)} numbers, but num={count} needs {2 * count}, all above 0: a width "
            "and a height for each anchor. Write decimals with a point.",
        )
    return tuple(zip(sides[::2], sides[1::2], strict=True))
