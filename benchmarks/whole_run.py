"""Where a real run's time goes. It takes the arguments of `frostline train`."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from frostline.cli.app import main
from frostline.engine.engine import Engine
from frostline.fast.caching.tape import CachingTape
from frostline.fast.tape import Tape
from frostline.formats.darknet.batches import Batches
from frostline.run.loop import Loop

SPENT: Counter[str] = Counter()
PARTS = {
    "loading": [(Batches, "batch"), (Batches, "_of_views"), (Batches, "_view")],
    "frozen part": [
        (Tape, "_compute"),
        (CachingTape, "_compute"),
        (Tape, "record"),
        (CachingTape, "record"),
    ],
    "trainable part": [(Engine, "__call__"), (Engine, "backward")],
    "loss": [(Loop, "_loss")],
    "update": [(Engine, "_step")],
    "validation": [(Loop, "validate")],
}
_inside = ["the rest"]
_since = [time.perf_counter()]


def _switch() -> None:
    now = time.perf_counter()
    SPENT["validation" if "validation" in _inside else _inside[-1]] += now - _since[0]
    _since[0] = now


def _timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Time goes to the innermost part. That holds only while loading has no threads of its own."""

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
