"""Run `frostline train` with the given arguments, and print where its time went."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from frostline.cli.app import main
from frostline.engine.engine import Engine
from frostline.engine.stepper import Stepper
from frostline.fast.trace import Trace
from frostline.run.accumulation import Accumulator
from frostline.run.loop import Loop
from frostline.sources.darknet.batches import TrainingBatches

SPENT: Counter[str] = Counter()
PARTS = {
    "loading": [
        (TrainingBatches, "batch"),
        (TrainingBatches, "_from_views"),
        (TrainingBatches, "_view"),
    ],
    "frozen part": [(Trace, "_compute"), (Trace, "record")],
    "trainable part": [(Engine, "__call__"), (Engine, "backward")],
    "loss": [(Accumulator, "_forward")],
    "update": [(Stepper, "step")],
    "validation": [(Loop, "validate")],
}
_inside = ["the rest"]
_since = [time.perf_counter()]


def _switch() -> None:
    now = time.perf_counter()
    SPENT["validation" if "validation" in _inside else _inside[-1]] += now - _since[0]
    _since[0] = now


def _timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that its time counts for `part`, except within another part.

    The count is right only while loading has no threads of its own.
    """

    def timed(*args: Any, **kwargs: Any) -> Any:
        _switch()
        _inside.append(part)
        try:
            return function(*args, **kwargs)
        finally:
            _switch()
            _inside.pop()

    return timed


if __name__ == "__main__":
    for part, places in PARTS.items():
        for owner, name in places:
            setattr(owner, name, _timed(part, vars(owner)[name]))
    try:
        main(["train", *sys.argv[1:]])
    finally:
        _switch()
        total, peak = SPENT.total(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        shares = ", ".join(f"{part} {SPENT[part] / total:.0%}" for part in (*PARTS, "the rest"))
        print(f"{total:.0f} s and {peak:.0f} MB: {shares}")
