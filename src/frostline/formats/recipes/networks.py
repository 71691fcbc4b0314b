"""A .cfg or .prototxt as a recipe's model.

With its own kind of data, a .data file or a solver's, it trains as it would without a recipe, under
the recipe's further rules. With any other data it is an image classifier like the rest.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from frostline.codecs.problems import Problems
from frostline.data.labelled.pictures import Preparation
from frostline.errors import FormatError
from frostline.formats.caffe import opening as caffe
from frostline.formats.caffe.rules import rules as caffe_rules
from frostline.formats.darknet.freezing import freezing
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.weights import load_weights, save_weights
from frostline.formats.loading import training_job
from frostline.formats.naming import HUBS, REFERENCE, is_caffe, is_network
from frostline.formats.recipes.lengths import Span
from frostline.formats.recipes.model import Model
from frostline.formats.recipes.recipe import Recipe
from frostline.formats.request import Request
from frostline.plan.rules import Freeze, Optimize, Rule
from frostline.run.job import Job

_FILE_DECIDES = {
    "model": ("pretrained", "head", "arguments", "outputs"),
    "train": ("epochs", "batch", "accumulate", "loss", "label_smoothing"),
}
_STILL_OURS = {"data": ("train",), "augment": ("views",)}


def file_of(recipe: Recipe) -> Path | None:
    source = recipe.model.source
    if source is None or source.startswith(HUBS) or REFERENCE.fullmatch(source):
        return None
    if not is_network(Path(source)):
        raise recipe["model"].error(
            "source",
            f'"{source}" is no model. Write "timm:{source}", "hf:{source}", '
            '"package.module:function", or the path of a .cfg or .prototxt.',
        )
    return recipe["model"].path("source")


def trains_itself(recipe: Recipe) -> bool:
    if (path := file_of(recipe)) is None:
        return False
    if is_caffe(path):
        return caffe.stated(path, "TRAIN")[1] is not None
    return (recipe.data.train or ".data").lower().endswith(".data")


def own_job(recipe: Recipe, request: Request) -> tuple[Job, Span]:
    """It starts at update 0, whatever its weights have seen, so that lengths count from there."""
    net, problems = file_of(recipe), Problems()
    assert net is not None
    unused = [(name, key) for name, keys in _FILE_DECIDES.items() for key in keys]
    unused += [(n, k) for n, ours in _STILL_OURS.items() for k in recipe[n].values if k not in ours]
    for table, key in ((recipe[name], key) for name, key in unused if key in recipe[name]):
        remedy = "Give steps" if key == "epochs" else "Remove it here"
        problems.add(str(table.error(key, f"{net.name} and its data decide {key}. {remedy}.")))
    problems.require_none()
    data, weights = (
        recipe[name].path(key) if key in recipe[name] else None
        for name, key in (("data", "train"), ("model", "weights"))
    )
    asked = {"net": net, "data": data, "weights": weights, "views": recipe.augment.views}
    job = training_job(replace(request, **asked, steps=None, clear=True))  # type: ignore[arg-type]
    if not (total := recipe.train.steps or job.planned_step):
        raise recipe["train"].error(None, f"{net.name} sets no end. Give [train] steps.")
    return replace(job, rules=kept(recipe, job.rules), planned_step=total), Span(total, None)


def kept(recipe: Recipe, rules: Sequence[Rule]) -> list[Rule]:
    return [rule for rule in rules if recipe.model.keep_freezes or not isinstance(rule, Freeze)]


def classifier(path: Path, weights: Path | None) -> Model:
    """Darknet's takes RGB from 0 to 1, and Caffe's BGR from 0 to 255."""
    if is_caffe(path):
        net = caffe.load(path, weights, None, "TRAIN", (), None)
        shapes, last = list(net.input_shapes.values()), net.layout.layers[-1]
        if len(shapes) != 1 or len(shapes[0]) != 3 or len(net.output_names) != 1:
            raise FormatError(
                f"{path}: needs one input of images and one output, as a deploy net has. Give "
                "such a net, or its solver."
            )
        learners = [n for n, m in net.named_children() if any(True for _ in m.parameters())]
        model = Model(module=net, head=learners[-1:], save=lambda out, _: net.save(out))
        model = replace(model, pictures=_pictures(shapes[0], std=(1 / 255,), bgr=True))
        rules = [rule for rule in caffe_rules(net, None) if not isinstance(rule, Optimize)]
        return replace(model, gives_probabilities=last.type == "Softmax", rules=rules)
    network = Network(path)
    if network.head_names:
        raise FormatError(f"{path}: is a detector, so its data must be a Darknet .data file.")
    if weights:
        load_weights(network, weights)
    return Model(
        module=network,
        pictures=_pictures((network.channels, *reversed(network.size))),
        head=[str(layer) for layer in network.class_layers],
        gives_probabilities=network.sections[int(network.output_names[0])].name == "softmax",
        rules=list(freezing(network)),
        save=lambda out, _: save_weights(network, out, 0),
    )


def _pictures(shape: Sequence[int], std: tuple[float] = (1.0,), bgr: bool = False) -> Preparation:
    return Preparation(size=(shape[1], shape[2]), channels=shape[0], std=std, bgr=bgr)
