"""`detector train` as a Job."""

from functools import partial

from frostline.codecs.files import require_file
from frostline.engine.engine import Engine
from frostline.errors import PlanError, some, warn
from frostline.formats.darknet.batches import Batches
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.detector import Detector, as_tuple
from frostline.formats.darknet.keys import require_trainable
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.rules import rules
from frostline.formats.darknet.weights import load_weights, save_weights
from frostline.formats.request import Request
from frostline.plan.decision import Planner
from frostline.plan.inventory import Inventory
from frostline.plan.rules import Rule
from frostline.run.job import Job
from frostline.tasks import heads


def job(request: Request) -> Job:
    """The run starts where the weights' count of images seen puts it on the schedule."""
    network, data, steps, seed = Network(request.net), request.data, request.steps, request.seed
    if request.weights is not None:
        load_weights(network, require_file(request.weights, "weights file"))
    if data is None:
        raise PlanError(f"{request.net}: a .cfg does not name its images. Add --data FILE.data.")
    detector, first = Detector(network), request.first_step
    if first is None:
        first = 0 if request.clear else network.seen // network.batch
    require_trainable(network.net)
    last = network.net.integer("max_batches", 0)
    if first >= last:
        remedy = "Raise it, or start the schedule again with --clear" if first else "Set it above 0"
        raise network.net.error(
            "max_batches",
            f"leaves nothing to do: max_batches is {last}, and the weights have had {first} "
            f"updates. {remedy}.",
        )
    last = last if steps is None else min(last, first + steps)
    plan = rules(network, request.freeze, seed)
    _review(network, plan, first, resumes=request.first_step is not None)
    files = DataFile(data, detector.classes, network.channels)
    batches = Batches(detector, files.images("train"), seed, first)
    valid = files.images("valid") if files.has("valid") else None

    def validate(engine: Engine) -> dict[str, float]:
        assert valid is not None
        return {"map50": detector.tally(engine, valid).scores().mean}

    return Job(
        model=network,
        rules=plan,
        feed=batches.feed(request.workers),
        loss=lambda outputs, truth: heads.loss(network.heads, as_tuple(outputs), truth),
        final_name="final.weights",
        write_final=partial(save_weights, network),
        probe=network.probe(),
        first_step=first,
        last_step=last,
        validate=None if valid is None else validate,
        network=("net.cfg", network.path.read_bytes()),
        may_change=("max_batches", "subdivisions"),
        sources=request.sources(),
    )


def _review(network: Network, plan: list[Rule], step: int, resumes: bool) -> None:
    inventory = Inventory(network)
    frozen = Planner(inventory, plan, step).certain(step).frozen
    if frozen.keys() >= inventory.parameters.keys():
        reasons = some(dict.fromkeys(hold.reason for hold in frozen.values())) or "having none"
        raise PlanError(
            f"{network.path}: no parameter is left to train, because of {reasons}. Freeze less."
        )
    unloaded = (name for name in inventory.parameters if name not in network.loaded)
    fresh = dict.fromkeys(name.partition(".")[0] for name in unloaded if name in frozen)
    if fresh and not resumes:
        warn(
            f"Frozen layers {some(fresh)} were loaded from no file, so they keep their random "
            "initial values. Give --weights that cover them, or do not freeze them."
        )
