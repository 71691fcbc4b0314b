"""Write a solver's `<snapshot_prefix>_iter_<n>.caffemodel` files. None is ever overwritten: an
earlier one may be the only copy of a model that Caffe trained."""

import os
from collections.abc import Mapping
from pathlib import Path

from frostline.codecs.prototxt import Block
from frostline.engine.managed import ManagedEngine
from frostline.errors import FormatError, warn
from frostline.sources.caffe.network import Net


def write_if_due(
    solver: Block, net: Net, engine: ManagedEngine, scores: Mapping[str, float]
) -> None:
    step, every, prefix = engine.steps, solver["snapshot"], solver["snapshot_prefix"]
    is_last = step == solver["max_iter"] and solver["snapshot_after_train"]
    if not (prefix and (is_last or (every > 0 and step % every == 0))):
        return
    path = Path(f"{prefix}_iter_{step}.caffemodel".replace("\\", "/"))
    if os.path.lexists(path):
        warn(f"{path} is there already, and stays as it is. Set another snapshot_prefix.")
        return
    try:
        net.save(path)
    except (FormatError, ValueError) as error:
        warn(f"{error} The run goes on without this snapshot.")
