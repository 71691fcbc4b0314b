"""A few images with the classes that a net gives them, for a run's report."""

from frostline.engine.engine import Engine
from frostline.formats.caffe.feeding import Feed
from frostline.formats.caffe.network import Net
from frostline.formats.caffe.scoring import image_verdict_of
from frostline.formats.caffe.testing import Tests
from frostline.run.samples import (
    Label,
    Sample,
    as_picture,
    as_probabilities,
    likeliest,
    name_of,
    spread,
)


def samples(trained: Net, feed: Feed, tests: Tests, engine: Engine) -> list[Sample]:
    """From the first batch of the first test net, which the last validation has brought up to
    date, or else of the training net. None unless that classifies images."""
    net, feed, _ = tests.nets[0] if tests.nets else (trained, feed, 0)
    if not (verdict := image_verdict_of(net.layout)):
        return []
    shape = net.layout.shapes[net.layout.inputs[0]]
    inputs, labels = feed.batch(0)
    pictures = {at: as_picture(inputs[0][at].flip(0)) for at in spread(shape[0])}  # From BGR.
    device, call = next(trained.parameters()).device, net if tests.nets else engine
    given = [x.to(device) for x in inputs]
    if verdict.labels:
        scores, labels = call(*given, outputs=[verdict.scores, verdict.labels])
    else:
        scores = call(*given, outputs=[verdict.scores])
    kinds = [] if labels is None else labels.flatten().long().tolist()
    return [
        Sample(
            picture=picture,
            truth=[Label(name_of(kind, None)) for kind in kinds[at : at + 1]],
            predictions=likeliest(as_probabilities(scores.reshape(shape[0], -1)[at])),
            source=f"{'test' if tests.nets else 'training'} sample {at + 1}",
        )
        for at, picture in pictures.items()
    ]
