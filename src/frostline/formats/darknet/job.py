"""`detector train` and `classifier train` as a Job."""

from functools import partial
from typing import Any

from frostline.codecs.problems import Problems
from frostline.errors import PlanError, some, warn
from frostline.formats.darknet.batches import Batches, BoxBatches, ClassBatches
from frostline.formats.darknet.detector import Detector
from frostline.formats.darknet.keys import require_trainable
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.rules import rules
from frostline.formats.darknet.samples import samples
from frostline.formats.darknet.scoring import Scoring
from frostline.formats.darknet.tasks import Task, open_network, require_kind, task_of
from frostline.formats.darknet.weights import save_weights
from frostline.formats.request import Request
from frostline.plan.decision import Planner
from frostline.plan.inventory import Inventory
from frostline.plan.rules import Rule
from frostline.run.job import Job

_AT_THE_END = Scoring()
_PASSES_BETWEEN, _FEWEST_UPDATES_BETWEEN = 4, 100


class Recipe:
    """All that a .cfg says about training. Making one refuses what cannot be trained."""

    def __init__(self, task: Task, request: Request, first: int = 0) -> None:
        network, seed = task.network, request.seed
        require_trainable(network.net, network.sections, isinstance(task, Detector))
        self.batches: Batches[Any] = (
            BoxBatches(task, seed, first)
            if isinstance(task, Detector)
            else ClassBatches(task, seed, first)
        )
        self.last_step = _last_step(network, first, request.steps)
        self.rules = rules(network, request.freeze, seed)
        self.frozen = _frozen_layers(network, self.rules, first)


def job(request: Request, scoring: Scoring | None = _AT_THE_END, kind: str = "") -> Job:
    """The run starts where the weights' count of images seen puts it on the schedule.
    `kind` is "detector" or "classifier", if only one will do."""
    network = open_network(request.net, request.weights)
    if kind:
        require_kind(network, kind)
    if request.data is None:
        raise PlanError(f"{request.net}: a .cfg does not name its images. Add --data FILE.data.")
    task, first = task_of(network), request.first_step
    if first is None:
        first = 0 if request.clear else network.seen // network.batch
    recipe = Recipe(task, request, first)
    fresh = [layer for layer in network.fresh_layers if layer in recipe.frozen]
    if fresh and request.first_step is None:
        warn(
            f"Frozen layers {some(fresh)} were loaded from no file, so they keep their random "
            "initial values. Give weights that cover them, or do not freeze them."
        )
    files, problems = task.files(request.data), Problems()
    is_scored = scoring is not None and (scoring.throughout or files.has("valid"))
    sets: dict[str, Any] = {}
    for key in ("train", "valid") if is_scored else ("train",):
        with problems.noting():
            sets[key] = task.images(files, key, keep=key == "train")
    problems.require_none()
    every = max(_FEWEST_UPDATES_BETWEEN, _PASSES_BETWEEN * len(sets["train"]) // network.batch)
    return Job(
        model=network,
        rules=recipe.rules,
        feed=recipe.batches.feed(sets["train"], request.workers, request.views),
        loss=recipe.batches.objective,
        final_name="final.weights",
        write_final=partial(save_weights, network),
        probe=network.probe(),
        first_step=first,
        last_step=recipe.last_step,
        planned_step=_last_step(network, first, None),
        validate=task.validation(files, sets["valid"], scoring) if scoring and is_scored else None,
        validate_every=every if scoring and scoring.throughout else None,
        samples=partial(samples, task, files, sets["valid" if is_scored else "train"]),
        network=("net.cfg", network.path.read_bytes()),
        may_change=("max_batches", "subdivisions"),
        sources=request.sources(),
    )


def _last_step(network: Network, first: int, steps: int | None) -> int | None:
    """For a classifier, `max_batches=0` sets no end."""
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


def _frozen_layers(network: Network, plan: list[Rule], step: int) -> set[str]:
    """Those with a frozen parameter at this step. Something must be left."""
    inventory = Inventory(network)
    frozen = Planner(inventory, plan, step).certain(step).frozen
    if frozen.keys() >= inventory.parameters.keys():
        reasons = some(dict.fromkeys(hold.reason for hold in frozen.values())) or "having none"
        raise PlanError(
            f"{network.path}: no parameter is left to train, because of {reasons}. Freeze less."
        )
    return {name.partition(".")[0] for name in inventory.parameters if name in frozen}
