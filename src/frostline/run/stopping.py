"""Ctrl-C and SIGTERM ask a run to stop after its update. A second Ctrl-C stops it at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@dataclass
class Asked:
    number: int = 0
    """Of the signal, once there has been one."""


class Terminated(SystemExit):
    """Raised after the run has saved, with the status that SIGTERM would have left."""


def stop_for(number: int, step: int) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt(f"Stopped after update {step}.")
    return Terminated(128 + number)


@contextmanager
def listening() -> Iterator[Asked]:
    """A signal that the user's program handles or ignores stays theirs."""
    asked = Asked()
    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = [n for n, usual in _USUAL.items() if in_main_thread and signal.getsignal(n) is usual]

    def note(number: int, frame: object) -> None:
        asked.number = number
        if number == signal.SIGINT:  # A launcher and a scheduler may each send one SIGTERM.
            signal.signal(number, _USUAL[number])

    for number in ours:
        signal.signal(number, note)
    try:
        yield asked
    finally:
        for number in ours:
            signal.signal(number, _USUAL[number])


def outlast_signals() -> None:
    """In a loader's worker, which must live to finish the update. Its parent can still end it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()
