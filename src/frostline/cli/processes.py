"""Carry out `--processes N` by running the same command again under `torchrun`."""

import ctypes
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn

from frostline.cli.output import FAILED, note
from frostline.errors import PlanError

_LAUNCHER = "FROSTLINE_LAUNCHER"
_SET_PARENT_DEATH_SIGNAL = 1


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launch(count: int, arguments: Sequence[str], device: str) -> NoReturn:
    """Start the processes on this machine alone, with its cores shared out, and exit with them."""
    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from frostline.engine.devices import choose_device

    if choose_device(device).type != "cpu" and count > torch.accelerator.device_count():
        raise PlanError(
            f"--processes {count} needs a GPU for each, and there are "
            f"{torch.accelerator.device_count()}. Ask for fewer, or add --device cpu."
        )
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    if loopback := [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback[0])
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")  # An update must end.
    os.environ[_LAUNCHER] = str(os.getpid())
    logging.disable(logging.ERROR)  # The ranks say what went wrong.
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    try:
        run.main([f"--nproc-per-node={count}", *place, "-m", "frostline", *arguments])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        if first.exitcode < 0:
            note(f"error: rank {rank} was ended by {first.signal_name()}. Go on with --resume.")
        sys.exit(first.exitcode if first.exitcode > 0 else FAILED)
    sys.exit(0)


def end_with_launcher() -> None:
    """Make this rank end with `torchrun`, which cannot pass on a SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.environ.get(_LAUNCHER, str(os.getppid())) != str(os.getppid()):
        sys.exit(FAILED)
