"""Read the plan of a run that is resumed. What `train` chooses may change between releases, and a
run must end by the plan that it began with."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from frostline.engine.distributed.communicator import Communicator
from frostline.recipes.document import Document
from frostline.recipes.recipe import Override
from frostline.run.folder import describe_modules
from frostline.run.resuming import read_saved_run
from frostline.sources.registry import RUN_RECIPE

CHOSEN = "the chosen plan"
"""Runs store this as the origin of the freezes that were chosen for them."""
_TRAIN_KEYS = "batch", "epochs", "label_smoothing"


def kept_plan(folder: Path, model: nn.Module) -> dict[str, Any]:
    """Return the run's values for the keys that can be chosen, by their dotted names."""
    return Communicator.join().run_on_main("starting a run", partial(_read, folder, model))


def replayed(change: Override, kept: Mapping[str, Any]) -> Override:
    """Return a `--set` as it applies to kept rules. It may omit the number of a rule that was the
    only one chosen, though a later `--set` has added another since."""
    kind, _, rest = change.key.partition(".")
    if isinstance(kept.get(kind), list) and re.match(r"\D", rest):
        return change._replace(key=f"{kind}.0.{rest}")
    return change


def _read(folder: Path, model: nn.Module) -> dict[str, Any]:
    if not (folder / RUN_RECIPE).is_file() or (run := read_saved_run(folder)) is None:
        return {}
    layers = describe_modules(model)
    if run.record.get("layers", layers) != layers:
        return {}  # The run will be refused for its layers, which says more than a selector would.
    top = Document.read(folder / RUN_RECIPE).top
    train, kinds = top.table("train").values, ["optimize", "multiply", "on_thaw"]
    # Freezes that the user wrote are not kept, so that taking them away counts as a change.
    if any(rule.endswith(f" from {CHOSEN}") for rule in run.record["rules"]):
        kinds.append("freeze")
    kept = {f"train.{key}": train[key] for key in _TRAIN_KEYS if key in train}
    return kept | {kind: top.values[kind] for kind in kinds if kind in top}
