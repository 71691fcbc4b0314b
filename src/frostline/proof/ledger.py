"""Keep the ledger, which records every tensor's SHA-256 at each event of a run.

An entry lists digests under `frozen` and `free`, by the state that the event leaves them in.
Entries are chained by their own digests, so an edited or missing line shows. The chain is not a
signature: whoever can rewrite the whole file can forge it.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from frostline.proof.probe import Fingerprint, changed_outputs

FORMAT = 2
_KEPT_ENTRIES = 100

Entry = dict[str, Any]
Event = Literal[
    "start", "files", "change", "rewrite", "load", "resume", "checkpoint", "end", "breach"
]


class Ledger:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=_KEPT_ENTRIES)
        """Only the latest entries are kept here. The listener gets them all."""
        self.listener: Callable[[Entry], None] | None = None

    def add(
        self, event: Event, step: int, frozen: dict[str, str], free: dict[str, str], **more: Any
    ) -> Entry:
        entry: Entry = {"format": FORMAT, "event": event, "step": step}
        entry |= {"frozen": frozen, "free": free, **more}
        entry["link"] = _link(self.entries[-1]["link"] if self.entries else "", entry)
        self.entries.append(entry)
        if self.listener:
            self.listener(entry)
        return entry


def _link(previous: str, entry: Entry) -> str:
    content = json.dumps({k: v for k, v in entry.items() if k != "link"}, sort_keys=True)
    return hashlib.sha256((previous + content).encode()).hexdigest()


def first_broken_link(entries: Iterable[Entry]) -> int | None:
    """Return the line number at which the chain breaks, if it does."""
    previous = ""
    for number, entry in enumerate(entries, 1):
        if entry.get("link") != _link(previous, entry):
            return number
        previous = entry["link"]
    return None


def attempts(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Yield the entries of each attempt at the run, from its start. A `resume` abandons one
    attempt, and goes on from the entry that it names as `after`."""
    attempt: list[Entry] = []
    for entry in entries:
        if entry["event"] == "resume":
            yield attempt
            links = [earlier["link"] for earlier in attempt]
            kept = links.index(entry["after"]) + 1 if entry["after"] in links else None
            attempt = attempt[:kept]
        attempt.append(entry)
    yield attempt


def contradictions(entries: Iterable[Entry]) -> list[str]:
    """Describe all that the entries themselves show to have changed while it was frozen."""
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
                moved = changed_outputs(probed, entry["probe"])
                found += [
                    f"module {name} answers the probe differently at step {step}" for name in moved
                ]
            else:
                probed = entry["probe"]
    return found
