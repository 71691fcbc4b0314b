"""The ledger: what every tensor's SHA-256 was, whenever that mattered.

An entry lists digests under `frozen` and `free`, by the state that the event leaves them in.
Entries are chained by their own digests, so an edited or missing line shows. The chain is not a
signature: whoever can rewrite the whole file can forge it.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from frostline.proof.probe import Fingerprint, departures

FORMAT = 2
_KEPT_ENTRIES = 100

Entry = dict[str, Any]
Event = Literal[
    "start", "files", "change", "rewrite", "load", "resume", "checkpoint", "end", "breach"
]


class Ledger:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=_KEPT_ENTRIES)
        """The latest. A listener gets them all."""
        self.listener: Callable[[Entry], None] | None = None

    def add(
        self, event: Event, step: int, frozen: dict[str, str], free: dict[str, str], **more: Any
    ) -> Entry:
        entry: Entry
        entry = {"format": FORMAT, "event": event, "step": step, "frozen": frozen, "free": free}
        entry |= more
        entry["link"] = _link(self.entries[-1]["link"] if self.entries else "", entry)
        self.entries.append(entry)
        if self.listener:
            self.listener(entry)
        return entry


def _link(previous: str, entry: Entry) -> str:
    content = json.dumps({k: v for k, v in entry.items() if k != "link"}, sort_keys=True)
    return hashlib.sha256((previous + content).encode()).hexdigest()


def first_broken_link(entries: Iterable[Entry]) -> int | None:
    """The line number at which the chain breaks, if it does."""
    previous = ""
    for number, entry in enumerate(entries, 1):
        if entry.get("link") != _link(previous, entry):
            return number
        previous = entry["link"]
    return None


def courses(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Each course that the run took, from its start. A `resume` leaves one behind, and goes on
    from the entry that it names as `after`."""
    course: list[Entry] = []
    for entry in entries:
        if entry["event"] == "resume":
            yield course
            links = [earlier["link"] for earlier in course]
            course = (
                course[: links.index(entry["after"]) + 1] if entry["after"] in links else course[:]
            )
        course.append(entry)
    yield course


def contradictions(entries: Iterable[Entry]) -> list[str]:
    """All that the entries themselves show to have changed while it was frozen."""
    found = []
    held: dict[str, tuple[str, int]] = {}
    probed: dict[str, Fingerprint] = {}
    for entry in entries:
        step = entry["step"]
        for name, sha256 in (entry["frozen"] | entry["free"]).items():
            if name in held and held[name][0] != sha256:
                found.append(
                    f"{name} was frozen at step {held[name][1]} and differs at step {step}"
                )
                del held[name]
            if name in entry["frozen"]:
                held.setdefault(name, (sha256, step))
            else:
                held.pop(name, None)
        if "probe" in entry:
            if entry["event"] in ("checkpoint", "end", "breach"):
                moved = departures(probed, entry["probe"])
                found += [
                    f"module {name} answers the probe differently at step {step}" for name in moved
                ]
            else:
                probed = entry["probe"]
    return found
