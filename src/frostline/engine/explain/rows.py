"""Say what a pass over tokens leaves out, what that saves, and what keeps it from saving more."""

from collections.abc import Iterator
from typing import Any

from frostline.codecs.columns import short_count
from frostline.engine.executor import Executor
from frostline.errors import some
from frostline.fast.frozen_weights import packing_budget

_CAUSES = {
    "padding": "padding",
    "unread": "rows that nothing reads",
    "unlabelled": "logits without a label",
    "shared": "a start that rows share",
    "cache": "the cache",
}


def row_facts(executor: Executor) -> dict[str, Any] | None:
    """Return the figures of the last pass, or None if it recorded and packed nothing."""
    report, packed = executor.rows.report, executor.fast.packed_bytes if executor.fast else 0
    if report is None or not (report.as_written or packed):
        return None
    return report.facts() | {"packed_bytes": packed}


def row_notes(facts: dict[str, Any] | None, executor: Executor) -> Iterator[str]:
    if executor.rows.refusal:
        yield f"The model runs as written, with its padding, because {executor.rows.refusal}."
    elif executor.fast and executor.rows.has_tokens and not executor.skips_rows:
        yield "Padding is computed, as it was when this run began."
    if facts is None:
        return
    total = facts["flops_as_written"]
    if left_out := facts["left_out"]:
        parts = [f"{_CAUSES[cause]} {flops / total:.0%}" for cause, flops in left_out.items()]
        yield (
            f"The forward pass computes {short_count(facts['flops_computed'])} of "
            f"{short_count(total)} FLOPs on tokens. Left out: {', '.join(parts)}."
        )
    if reasons := facts["needs_all_rows"]:
        yield (
            f"Every token, padding too, is read by {some(reasons)}, which may mix them. "
            "So the layers before that compute all of their rows."
        )
    if packed := facts["packed_bytes"]:
        budget = f"{packing_budget() / 1e6:,.0f} MB"
        yield f"Frozen linear layers are packed, in {packed / 1e6:,.1f} MB of at most {budget}."
