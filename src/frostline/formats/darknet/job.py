"""`detector train` as a Job."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from frostline.engine.engine import Engine
from frostline.errors import PlanError, some, warn
from frostline.formats.darknet.batches import Batches
from frostline.formats.darknet.dataset import DataFile
from frostline.formats.darknet.detector import Detector, as_tuple
from frostline.formats.darknet.keys import require_trainable
from frostline.formats.darknet.network import Network
from frostline.formats.darknet.rules import rules
from frostline.formats.darknet.weights import save_weights
from frostline.plan.decision import Planner
from frostline.plan.inventory import Inventory
from frostline.plan.rules import Rule
from frostline.run.job import Job
from frostline.tasks import heads


def detector_job(
    network: Network,
    data: Path,
    *,
    freeze: Sequence[str] = (),
    steps: int | None = None,
    seed: int = 0,
    workers: int = 0,
    sources: dict[str, str] | None = None,
) -> Job:
    """The run starts where the weights' count of images seen puts it on the schedule."""
    detector, first = Detector(network), network.seen // network.batch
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
    plan = rules(network, freeze, seed)
    _review(network, plan, first)
    files = DataFile(data, detector.classes, network.channels)
    batches = Batches(detector, files.images("train"), seed, first)
    valid = files.images("valid") if files.has("valid") else None

    def validate(engine: Engine) -> dict[str, float]:
        assert valid is not None
        return {"map50": detector.tally(engine, valid).scores().mean}

    return Job(
        model=network,
        rules=plan,
        batches=batches.until(last, workers),
        loss=lambda outputs, truth: heads.loss(network.heads, as_tuple(outputs), truth),
        final_name="final.weights",
        write_final=partial(save_weights, network),
        probe=network.probe(),
        first_step=first,
        last_step=last,
        validate=None if valid is None else validate,
        network=("net.cfg", network.path.read_bytes()),
        sources=sources or {},
    )


def _review(network: Network, plan: list[Rule], step: int) -> None:
    inventory = Inventory(network)
    frozen = Planner(inventory, plan, step).certain(step).frozen
    if frozen.keys() >= inventory.parameters.keys():
        reasons = some(dict.fromkeys(hold.reason for hold in frozen.values())) or "having none"
        raise PlanError(
            f"{network.path}: no parameter is left to train, because of {reasons}. Freeze less."
        )
    unloaded = (name for name in inventory.parameters if name not in network.loaded)
    if fresh := dict.fromkeys(name.partition(".")[0] for name in unloaded if name in frozen):
        warn(
            f"Frozen layers {some(fresh)} were loaded from no file, so they keep their random "
            "initial values. Give --weights that cover them, or do not freeze them."
        )
