"""Describe what an audit found: each finding with its cause and its remedy."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field

from frostline.errors import some

_EVAL = "Call .eval() on the frozen part, again after each model.train(), or use fl.Freeze."
_LEAVE_OUT = (
    "Set requires_grad=False and .grad=None, so that the optimizer skips it, or use fl.Freeze."
)

# For each cause: what happened, and the remedy.
CAUSES = {
    "statistics": ("Statistics moved, because their layer ran in training mode.", _EVAL),
    "batch": (
        "A layer normalised by the batch, so a sample's output depended on its batch-mates.",
        f"{_EVAL} momentum=0 and track_running_stats=False do not stop this, and the layer "
        "needs stored statistics.",
    ),
    "dropout": ("Dropout was active, so the frozen part was not a fixed function.", _EVAL),
    "decay": (
        "Weight decay or momentum moved it on a zero gradient.",
        f"{_LEAVE_OUT} For some rows only, use fl.Freeze(..., rows=...).",
    ),
    "stale_gradient": (
        "The optimizer applied a stale gradient, from before it was frozen.",
        "Set .grad=None when you freeze it: optimizers do not look at requires_grad.",
    ),
    "trains": ("It gets a gradient, and trains.", _LEAVE_OUT),
    "tied": (
        "It is tied to a tensor that trains.",
        "Freeze it under all its names, or give the one that trains a copy of its own.",
    ),
    "self_write": (
        "Its module writes to it in the forward pass, as max_norm and spectral norm do.",
        "Turn that off (max_norm=None; .eval() for spectral norm), or use fl.Freeze, which "
        "undoes such writes.",
    ),
    "write": (
        "Something wrote to it directly, such as a moving average (EMA), load_state_dict or an "
        "assignment through .data.",
        "Leave frozen tensors out of that write. If it is meant, make it outside the audit.",
    ),
    "no_optimizer": (
        "It got gradients, but no optimizer held it, so it did not train.",
        "To train it, call optimizer.add_param_group when you thaw it. To freeze it, set "
        "requires_grad=False.",
    ),
    "replicas": (
        "Replicas differ: the ranks do not hold the same bytes.",
        "Start all ranks from the same weights and freeze the same on each. "
        "DistributedDataParallel averages only what needed a gradient when it was made, so make "
        "it again after a thaw.",
    ),
    "not_compared": (
        "Replicas were not compared, because a rank did not finish its audit.",
        "See what became of that rank.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """Describes one problem. `name` is a key of the `state_dict` or a module's name, `cause` is a
    key of `CAUSES`, and `detail` says why it looked frozen and whatever else is known."""

    name: str
    cause: str
    detail: str

    @property
    def remedy(self) -> str:
        return CAUSES[self.cause][1]

    def __str__(self) -> str:
        return f"{self.name} ({self.detail}): {CAUSES[self.cause][0]} {self.remedy}"


@dataclass(repr=False)
class Findings:
    """Holds the result of an audit. It is complete once the block has ended."""

    leaks: dict[str, Finding] = field(default_factory=dict)
    """The tensors that looked frozen and changed, by `state_dict` key."""
    warnings: list[Finding] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    """The keys of all that looked frozen at some time."""

    def __repr__(self) -> str:
        head = f"Of {len(self.frozen)} tensors that looked frozen, {len(self.leaks)} changed."
        parts = _grouped("Leak", self.leaks.values()), _grouped("Warning", self.warnings)
        return "\n\n".join([head, *parts[0], *parts[1]])


def _grouped(kind: str, findings: Iterable[Finding]) -> list[str]:
    groups: dict[str, dict[str, list[str]]] = {}
    for finding in findings:
        groups.setdefault(finding.cause, {}).setdefault(finding.detail, []).append(finding.name)
    paragraphs = []
    for cause, details in groups.items():
        what, remedy = CAUSES[cause]
        lines = [f"{kind} [{cause}]: {what}"]
        lines += [f"  {some(names)} ({detail})" for detail, names in details.items()]
        lines.append(f"  Remedy: {remedy}")
        wrap = textwrap.TextWrapper(80, subsequent_indent="    ", break_long_words=False)
        paragraphs.append("\n".join(map(wrap.fill, lines)))
    return paragraphs
