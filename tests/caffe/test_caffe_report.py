import json
from pathlib import Path

import pytest

from tests.caffe.support import pictures
from tests.caffe.test_caffe_commands import FINAL, logits


def test_samples_are_the_test_nets_predictions(small, cli):
    cli(*small.train, "--steps", 2)
    images, labels = pictures(10, seed=1)
    samples = json.loads(Path("run/samples.json").read_text())["samples"]
    assert len(samples) > 1
    for sample, chances, label in zip(
        samples, logits(FINAL, images).softmax(1), labels, strict=False
    ):
        assert sample["truth"] == [{"name": f"class {label}"}]
        best = {
            "name": f"class {chances.argmax()}",
            "score": pytest.approx(float(chances.max()), abs=1e-4),
        }
        assert sample["predictions"][0] == best
    assert cli("report", "run", "--json").data["missing"] == []
