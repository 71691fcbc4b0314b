"""Make the `Job` that trains a .cfg on its .data file."""

from functools import partial

from frostline.codecs.error_list import ErrorList
from frostline.data.datasets.image_list import ImageList
from frostline.engine.managed import ManagedEngine
from frostline.errors import PlanError, some, warn
from frostline.plan.model_index import ModelIndex
from frostline.plan.planner import Planner
from frostline.plan.rules import Rule
from frostline.run.config import TrainConfig
from frostline.run.evaluation import Validation, report_samples
from frostline.run.job import Job
from frostline.run.samples import Sample, spread
from frostline.sources.darknet.batches import batches_for
from frostline.sources.darknet.class_files import copies
from frostline.sources.darknet.data import DataSets
from frostline.sources.darknet.data_file import DataFile
from frostline.sources.darknet.keys import warn_of_unused
from frostline.sources.darknet.network import Network
from frostline.sources.darknet.opening import open_network
from frostline.sources.darknet.rules import rules
from frostline.sources.darknet.tasks import Classifier, DarknetTask, Detector, task_of
from frostline.sources.darknet.weights import save_weights

NAMES = "net.names"
"""A run keeps the classes' names in this file, for `predict`."""

_PASSES_BETWEEN, _FEWEST_UPDATES_BETWEEN = 4, 100


class TrainingSettings:
    """Holds all that a .cfg says about training. Making one refuses what cannot be trained."""

    def __init__(self, task: Detector | Classifier, config: TrainConfig, first: int = 0) -> None:
        network, seed = task.network, config.seed or 0
        warn_of_unused(network.net, network.sections, isinstance(task, Detector))
        self.batches = batches_for(task, seed, first)
        self.last_step = _last_step(network, first, config.steps)
        self.rules = rules(network, config.freeze, seed)
        self.frozen = _frozen_layers(network, self.rules, first)


def job(
    config: TrainConfig, task: Detector | Classifier | None = None, track: bool | None = None
) -> Job:
    """The run starts where the weights' count of images seen puts it on the schedule.

    A valid list is scored at the end. With `track` it is scored throughout, or else never.
    """
    task = task or task_of(open_network(config.net, config.weights))
    if config.data is None:
        raise PlanError(
            f"{config.net}: a .cfg does not name its images. Add --data FILE.data, or a "
            "data.yaml or a folder."
        )
    network, first = task.network, config.first_step
    if first is None:
        first = 0 if config.clear else network.seen // network.batch
    settings = TrainingSettings(task, config, first)
    fresh = [layer for layer in network.fresh_layers if layer in settings.frozen]
    if fresh and config.first_step is None:
        warn(
            f"Frozen layers {some(fresh)} were loaded from no file, so they keep their random "
            "initial values. Give weights that cover them, or do not freeze them."
        )
    files, errors = task.data_file(config.data), ErrorList()
    is_scored = bool(config.valid or files.has("valid")) if track is None else track
    data = DataSets(task, files, config.valid, ("train", "valid")[: 1 + is_scored], errors)
    errors.require_none()
    sets, kept = data.sets, copies(task.last_head) if isinstance(task, Detector) else {}
    if data.names:
        kept[NAMES] = "".join(f"{name}\n" for name in data.names).encode()
    every = max(_FEWEST_UPDATES_BETWEEN, _PASSES_BETWEEN * len(sets["train"]) // network.batch)
    return Job(
        model=network,
        rules=settings.rules,
        batches=settings.batches.source(sets["train"], config.workers, config.views),
        loss=task.loss,
        final_name="final.weights",
        write_final=partial(save_weights, network),
        probe=network.probe(),
        first_step=first,
        last_step=settings.last_step,
        planned_step=_last_step(network, first, None),
        validate=Validation(task, task.batches(sets["valid"])) if is_scored else None,
        validate_every=every if track else None,
        samples=partial(_samples, task, files, sets["valid" if is_scored else "train"]),
        network=("net.cfg", network.path.read_bytes()),
        files=kept,
        notes=data.summary(),
        may_change=("max_batches", "subdivisions"),
        sources=config.input_files(),
    )


def _samples(
    task: DarknetTask, files: DataFile, images: ImageList, engine: ManagedEngine
) -> list[Sample]:
    task.classes, pipeline, found = task.class_names(files), task.pipeline(images.__getitem__), []
    for index in spread(len(images), task.images_in_report):
        shown = {0: (images.pixels(index), f"{images.listing.name}: {images.paths[index].name}")}
        found += report_samples(task, pipeline.batch([index]), shown, engine)
    return found


def _last_step(network: Network, first: int, steps: int | None) -> int | None:
    """Return the step at which the run ends. For a classifier, `max_batches=0` sets no end."""
    last, asked = network.net.integer("max_batches", 0), None if steps is None else first + steps
    if not last and not network.head_names:
        return asked
    if first >= last:
        remedy = "Raise it, or start the schedule again with --clear" if last else "Set it above 0"
        raise network.net.error(
            "max_batches",
            f"leaves nothing to do: max_batches is {last}, and the weights have had {first} "
            f"updates. {remedy}.",
        )
    return min(last, asked or last)


def _frozen_layers(network: Network, all_rules: list[Rule], step: int) -> set[str]:
    """Return the layers with a frozen parameter at this step, and check that some are left."""
    model_index = ModelIndex(network)
    frozen = Planner(model_index, all_rules, step).certain(step).frozen
    if frozen.keys() >= model_index.parameters.keys():
        reasons = some(dict.fromkeys(hold.reason for hold in frozen.values())) or "having none"
        raise PlanError(
            f"{network.path}: no parameter is left to train, because of {reasons}. Freeze less."
        )
    return {name.partition(".")[0] for name in model_index.parameters if name in frozen}
