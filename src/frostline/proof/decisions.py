"""Check the decisions in a ledger against the rule that the run's record describes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from frostline.errors import some
from frostline.plan.adaptive_rules import draw
from frostline.plan.decisions import Decision
from frostline.proof.ledger import Entry

Record = Mapping[str, Any]


def decisions_in(entries: Iterable[Entry]) -> list[Decision]:
    return [entry["decision"] for entry in entries if "decision" in entry]


def in_force(record: Record, decisions: Sequence[Decision], step: int) -> list[Decision]:
    """Return the decisions that a checkpoint of this step must have."""
    made = [decision for decision in decisions if decision["step"] <= step]
    return made[-1:] if _is_drawn(record) else made


def decided_plan(record: Record, decisions: Sequence[Decision]) -> list[dict[str, Any]]:
    """Return what the decisions freeze from which step, in the form of the record's `plan`."""
    stages, first = record["adaptive"]["stages"], record["first_step"]
    plan, settled = {first: list[str]()}, 0
    for decision in decisions:
        settled += len(decision["stages"])
        idle = (stage for stage in stages if stage["name"] not in decision["stages"])
        held = idle if _is_drawn(record) else stages[:settled]
        plan[max(first, decision["step"])] = [key for stage in held for key in stage["tensors"]]
    return [{"step": step, "frozen": frozen} for step, frozen in sorted(plan.items())]


def is_awaiting_draw(record: Record, entries: Sequence[Entry]) -> bool:
    """Return whether the entries end between a draw's change of plan and its own entry."""
    last, made = entries[-1]["step"], decisions_in(entries)
    is_due = _is_drawn(record) and last % record["adaptive"]["every"] == 0
    is_cut = entries[-1]["event"] in ("change", "breach")
    return is_due and is_cut and not any(decision["step"] == last for decision in made[-1:])


def faults(record: Record, entries: Sequence[Entry]) -> Iterator[str]:
    """Describe the decisions of one attempt that its rule cannot have made, and missing draws."""
    made = decisions_in(entries)
    if "adaptive" not in record:
        yield from ["the ledger has decisions, but the run has no rule that makes any"] * bool(made)
    elif _is_drawn(record):
        last = entries[-1]["step"] - is_awaiting_draw(record, entries)
        yield from _wrong_draws(record, made, last)
    else:
        yield from _unfounded_freezes(record["adaptive"], made)


def _is_drawn(record: Record) -> bool:
    return bool(record["adaptive"]["rule"] == "SampleBlocks")


def _wrong_draws(record: Record, made: Sequence[Decision], last: int) -> Iterator[str]:
    rule, recorded = record["adaptive"], {d["step"]: d["stages"] for d in made}
    blocks, every = [stage["name"] for stage in rule["stages"]], rule["every"]
    for step in range(record["first_step"] // every * every, last + 1, every):
        drawn = draw(blocks, rule["count"], record["seed"], step // every)
        if (found := recorded.pop(step, None)) != drawn:
            theirs = some(found) if found else "no draw"
            yield f"the seed draws {some(drawn)} at step {step}, but the ledger has {theirs}"
    yield from (f"the ledger has a draw at step {step}, where none is due" for step in recorded)


def _unfounded_freezes(rule: Record, made: Sequence[Decision]) -> Iterator[str]:
    waiting = [stage["name"] for stage in rule["stages"]]
    for decision in made:
        stages, step = decision["stages"], decision["step"]
        growths = [growth for growth in decision["growth"] if growth is not None]
        if stages != waiting[: len(stages)]:
            yield f"the decision at step {step} freezes {some(stages)} out of turn"
        elif step < rule["since"] or not growths or max(growths) >= rule["threshold"]:
            yield f"the decision at step {step} freezes {some(stages)}, which had not settled"
        del waiting[: len(stages)]
