"""Let Ctrl-C and SIGTERM stop a run after its update. A second Ctrl-C stops it at once."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@dataclass
class StopRequest:
    signal: int = 0  # This is the signal's number, once there has been one.


class Terminated(SystemExit):
    """Ends the program after the run has saved, with the status that SIGTERM would have left."""


def exception_for(number: int, step: int) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt(f"Stopped after update {step}.")
    return Terminated(128 + number)


@contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """Record stop signals in the request, except those that the program handles or ignores."""
    request = StopRequest()
    is_main = threading.current_thread() is threading.main_thread()
    ours = [n for n, default in _DEFAULTS.items() if is_main and signal.getsignal(n) is default]

    def handle(number: int, frame: object) -> None:
        request.signal = number
        if number == signal.SIGINT:  # A launcher and a scheduler may each send one SIGTERM.
            signal.signal(number, signal.default_int_handler)

    for number in ours:
        signal.signal(number, handle)
    try:
        yield request
    finally:
        for number in ours:
            signal.signal(number, _DEFAULTS[number])


def ignore_stop_signals() -> None:
    """Keep a loader's worker alive to finish the update. Its parent can still end it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return

    # Under `forkserver` the process that started the worker is not its parent in the system.
    starter = multiprocessing.parent_process()

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid not in (
            os.getppid(),
            starter and starter.pid,
        ):
            pass
        os._exit(0)

    # The mask does not reach a thread that a library started earlier, so that needs a handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()
