"""Find what a net predicts, and make a deploy net that computes only that."""

from collections.abc import Sequence

from frostline.codecs.prototxt import Block
from frostline.sources.caffe.fillers import Shape
from frostline.sources.caffe.inputs import add_shapes
from frostline.sources.caffe.layer_types import KINDS
from frostline.sources.caffe.layout import InputLayer, Layout, NetLayer, NodeNames
from frostline.sources.caffe.task import size_before_cropping
from frostline.sources.caffe.transform import Transform

_ACTIVATIONS = {"SoftmaxWithLoss": "Softmax", "SigmoidCrossEntropyLoss": "Sigmoid"}


def predictions(layout: Layout) -> list[str]:
    """Return what losses and accuracies read, and what nothing reads. Leave out the labels, and
    whatever is made of labels alone."""
    scores, learnt, scored = set[str](), set[str](), list[str]()
    for layer in layout.layers:
        if _is_score(layout, layer):
            scored += layer.bottoms[: min(2, max(1, KINDS[layer.type].differentiable))]
            scores.update(layer.tops)
        if scores.intersection(layer.bottoms):
            scores.update(layer.tops)
        if layer.spec.blobs or learnt.intersection(layer.bottoms):
            learnt.update(layer.tops)
    ends = dict.fromkeys([*layout.outputs, *scored])
    found = [value for value in ends if value not in scores and value not in layout.inputs]
    if not found:
        raise layout.net.error(None, "it computes nothing but losses. Give a net with layers.")
    return [value for value in found if value in learnt or value not in scored] or found


def deploy_net(layout: Layout) -> Block:
    """Return the layers that the predictions need, behind Input layers. Where a loss applies a
    softmax or a sigmoid, the net ends in that."""
    outputs = predictions(layout)
    scores = [layer for layer in layout.layers if _is_score(layout, layer)]
    main = _main_losses(layout, scores)
    side = {layer.bottoms[0] for layer in scores if layer.bottoms[-1] in main}
    side -= {layer.bottoms[0] for layer in main.values()}
    outputs = [value for value in outputs if value not in side] or outputs
    needed = layout.needed_for(outputs)
    shapes = (layout.of_one_sample() or layout).shapes
    blocks = [
        _input_layer(feeder, {top: shapes[top] for top in feeder.tops if top in needed})
        for feeder in layout.feeders
        if needed.intersection(feeder.tops)
    ]
    blocks += [
        layer.block.without("include", "exclude", "loss_weight", "propagate_down", "blobs")
        for layer in layout.layers
        if needed.intersection(layer.tops)
    ]
    names = NodeNames()
    for name in {name for block in blocks for name in (block["name"], *block["top"])}:
        names.claim(name)
    present = {(x.type, *x.bottoms) for x in layout.layers if needed.intersection(x.tops)}
    for value, loss in {layer.bottoms[0]: layer for layer in main.values()}.items():
        kind = _ACTIVATIONS.get(loss.type)
        if kind and value in outputs and (kind, value) not in present:
            blocks.append(_activation(loss, names.claim("prob")))
    net = layout.net.without("layer", "state", "force_backward")
    for block in blocks:
        net.add("layer", block)
    return net


def _is_score(layout: Layout, layer: NetLayer) -> bool:
    if layer.type == "Python":
        compares = len(layer.bottoms) > 1 or layer.tops[0] in layout.loss_weights
        return compares and all(layout.shapes[top] in ((), (1,)) for top in layer.tops)
    return KINDS[layer.type].is_loss or layer.type == "Accuracy"


def _main_losses(layout: Layout, scores: Sequence[NetLayer]) -> dict[str, NetLayer]:
    """Return the heaviest loss for each target, or the last of them. Others are auxiliary."""
    losses = [layer for layer in scores if layer.type != "Accuracy"]
    losses.sort(key=lambda layer: layout.loss_weights.get(layer.tops[0], 0))
    return {layer.bottoms[-1]: layer for layer in losses}


def _input_layer(feeder: InputLayer, shapes: dict[str, Shape]) -> Block:
    """The layer keeps the preparation of its images, which Caffe ignores there."""
    old, layer = feeder.block, feeder.block.inner("Layer", feeder.block.line)
    layer.add("name", old["name"])
    layer.add("type", "Input")
    for name, top in zip(old["top"], feeder.tops, strict=True):
        if top in shapes:
            layer.add("top", name)
    add_shapes(layer, list(shapes.values()))
    if feeder.has_transform:
        layer.add("transform_param", old["transform_param"].without("mirror"))
        transform = Transform(old, in_training=False)
        if transform.crop and (size := size_before_cropping(feeder, transform)):
            layer.part("image_data_param").add("new_height", size[0])
            layer["image_data_param"].add("new_width", size[1])
    return layer


def _activation(loss: NetLayer, name: str) -> Block:
    layer = loss.block.inner("Layer", loss.block.line)
    fields = {"name": name, "type": _ACTIVATIONS[loss.type], "bottom": loss.block["bottom"][0]}
    for key, value in (fields | {"top": name}).items():
        layer.add(key, value)
    if "softmax_param" in loss.block:
        layer.add("softmax_param", loss.block["softmax_param"])
    return layer
