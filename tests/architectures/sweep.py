"""Compare every architecture, or those named: `python -m tests.architectures.sweep [KIND…]`.

With `--loss` it compares `engine.loss`, for each head that the architecture has.
Each has a process of its own, since a default config can ask for any amount of memory.
"""

import multiprocessing
import resource
import signal
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch
import transformers as hf

from frostline.errors import FrostlineError
from tests.architectures.building import kinds, tiny
from tests.architectures.comparing import Oracle
from tests.architectures.losses import LossOracle, heads_of

MOST_BYTES, MOST_SECONDS = 10 * 2**30, 120
AGREES, CHECKPOINTED = "agrees", "agrees, also under checkpointing"
ILL_CONDITIONED = "agrees with fast=False, and plain float32 is itself off against float64"
SKIPS = "agrees, and leaves work out"
REFUSED = "is refused with a message"
DIFFERS, UNBUILT, STOPPED = "differs", "cannot be made tiny", "ran out of time or memory"


def within_limits(judge, kind):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.alarm(MOST_SECONDS)
    return judge(kind)


def verdict_on_loss(kind):
    verdict, detail = UNBUILT, ""
    for head in heads_of(kind):
        try:
            oracle = LossOracle(kind, head)
        except Exception as cause:
            detail = repr(cause)
            continue
        try:
            if not agrees_on_the_fast_path(oracle):
                return ILL_CONDITIONED, ""
        except FrostlineError as cause:
            return REFUSED, repr(cause)
        except Exception as cause:
            return DIFFERS, f"{head.__name__}: {cause!r}"
        verdict = SKIPS if oracle.leaves_work_out or verdict == SKIPS else AGREES
    return verdict, detail * (verdict == UNBUILT)


def verdict_on(kind):
    verdict, built = UNBUILT, None
    for checkpointing, if_equal in ((False, AGREES), (True, CHECKPOINTED)):
        try:
            oracle = Oracle(*(built := built or tiny(kind)), checkpointing)
        except Exception as cause:
            return verdict, repr(cause)
        try:
            if not agrees_on_the_fast_path(oracle):
                return ILL_CONDITIONED, ""
        except FrostlineError as cause:
            return REFUSED, repr(cause)
        except Exception as cause:
            return DIFFERS, "under checkpointing: " * checkpointing + repr(cause)
        verdict = if_equal
    return verdict, ""


def agrees_on_the_fast_path(oracle):
    """Return False if only rounding is to blame, and raise if anything else is."""
    try:
        oracle.assert_that_frostline_agrees()
    except AssertionError:
        if not oracle.is_ill_conditioned():
            raise
        oracle.assert_that_frostline_agrees(fast=False)
        return False
    return True


def main(chosen):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    torch.set_num_threads(1)
    Oracle(*tiny("bert"), True).assert_that_frostline_agrees()  # Imports what all kinds share.
    found, of_loss = defaultdict(list), "--loss" in chosen
    judge, every = (
        (verdict_on_loss, filter(heads_of, kinds())) if of_loss else (verdict_on, kinds())
    )
    for kind in [name for name in chosen if name != "--loss"] or every:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                verdict, detail = pool.submit(within_limits, judge, kind).result()
            except BrokenProcessPool:
                verdict, detail = STOPPED, ""
        found[verdict].append(kind)
        print(f"{kind}: {verdict}. {detail[:240]}", file=sys.stderr, flush=True)
    for verdict, names in sorted(found.items()):
        print(f"{verdict} ({len(names)}): {' '.join(names)}\n")
    return int(DIFFERS in found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
