"""Darknet's detection losses on an accelerator, against the numbers of Darknet itself."""

import pytest

from frostline.tasks.heads import DetectionTargets
from frostline.tensors.transfers import to_device
from tests.support import Case


def picks_by_prediction(head):
    """Return whether the predictions, and not only the labels, decide which get a delta."""
    settings = vars(head.settings)
    is_smooth = settings.get("objectness_smooth") and hasattr(head, "gaussian")
    return settings.get("truth_thresh", 1) < 1 or is_smooth or not settings.get("bias_match", True)


@pytest.mark.parametrize("case", Case.having("loss"))
def test_deltas_need_no_wait(device, counting, case):
    network, tensors = case.network(), case.tensors
    truth = DetectionTargets(tensors["labels"], network.size, case.facts["seen_during_loss"])
    for name, head in zip(network.head_names, network.heads, strict=True):
        raw = tensors[f"head.{name}.input"].to(device)
        with counting() as used:
            delta, _ = head.delta(raw, to_device(truth, device))
        assert bool(used.waits()) == picks_by_prediction(head)
        case.assert_close("loss", delta.cpu(), tensors[f"head.{name}.delta"])
