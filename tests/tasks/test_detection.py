"""What the reference cases do not reach."""

import dataclasses

import pytest
import torch

from frostline.tasks.heads import DetectionTargets
from frostline.tasks.mean_ap import DetectionTally
from frostline.tasks.nms import Suppression, detections
from tests.support import Case


def iou(a, b):
    sides = [
        min(a[n] + a[n + 2] / 2, b[n] + b[n + 2] / 2)
        - max(a[n] - a[n + 2] / 2, b[n] - b[n + 2] / 2)
        for n in (0, 1)
    ]
    overlap = max(0, sides[0]) * max(0, sides[1])
    return overlap / (a[2] * a[3] + b[2] * b[3] - overlap)


def test_suppression_across_blocks_matches_the_plain_algorithm():
    boxes, scores = torch.rand(500, 4).double() * torch.tensor([1, 1, 0.3, 0.3]), torch.rand(500, 1)
    kept = []
    for box in boxes[scores[:, 0].argsort(descending=True)].tolist():
        if all(iou(box, other) <= 0.3 for other in kept):
            kept.append(box)
    assert detections(boxes, scores.double(), 0, Suppression(0.3))[:, :4].tolist() == kept


@pytest.fixture(params=["yolo-v4", "region-late"])
def delta(request):
    case = Case(request.param)
    network = case.network()
    raw = case.tensors[f"head.{network.head_names[0]}.input"]
    return lambda rows: network.heads[0].delta(
        raw, DetectionTargets(torch.tensor(rows), network.size, 10**6)
    )[0]


def test_x_of_zero_ends_an_images_labels_and_unknown_classes_are_skipped(delta):
    first, second = [0, 1, 0.4, 0.4, 0.5, 0.5], [1, 2, 0.6, 0.3, 0.5, 0.6]
    end, late, unknown = (
        [0, 0, 0, 0.5, 0.1, 0.1],
        [0, 0, 0.8, 0.8, 0.5, 0.5],
        [1, 9, 0.2, 0.2, 0.5, 0.5],
    )
    assert torch.equal(delta([unknown, first, end, second, late]), delta([first, second]))
    assert not torch.equal(delta([first, second, late]), delta([first, second]))


def test_a_label_on_the_far_edge_stays_in_the_grid(delta):
    assert delta([[1, 0, 1.0, 1.0, 0.5, 0.5]]).isfinite().all()


def test_delta_normalizer_scales_the_delta_and_not_the_cost():
    case = Case("yolo-v3")
    network = case.network()
    head, truth = network.heads[0], DetectionTargets(case.tensors["labels"], network.size, 0)
    head.settings = dataclasses.replace(head.settings, delta_normalizer=3.0)
    delta, cost = head.delta(case.tensors["head.4.input"], truth)
    case.assert_close("loss", delta / 3, case.tensors["head.4.delta"])
    case.assert_close("loss", cost, case.facts["head_cost"]["4"])


def test_darknet_gives_a_label_to_the_first_match_in_its_own_list():
    """The weak detection of class 0 comes first, since its box scores higher for the last class."""
    boxes = torch.tensor([[0.4, 0.5, 0.2, 0.2], [0.5, 0.5, 0.2, 0.2]])
    scores, label = torch.tensor([[0.9, 0.0], [0.1, 0.2]]), torch.tensor([[0, 0.45, 0.5, 0.2, 0.2]])
    tally = DetectionTally(2)
    tally.add(detections(boxes, scores, 0.005, Suppression(), positions=True), label)
    assert (tally.scores().recall, tally.scores(as_darknet=True).recall) == (1, 0)
    tally.add(detections(boxes, scores, 0.005, Suppression()), label)
    with pytest.raises(ValueError, match="with their positions"):
        tally.scores(as_darknet=True)
