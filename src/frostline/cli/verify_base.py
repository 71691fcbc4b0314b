"""The part of `verify` that `--base` adds."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from frostline.cli.diff import Comparison, compare_weights
from frostline.cli.output import Output
from frostline.codecs.columns import table
from frostline.errors import some
from frostline.proof.base import Finding, Status, shows_descent
from frostline.proof.diff import Difference
from frostline.proof.names import is_added, is_derived, is_head
from frostline.run.saved_run import DamagedError
from frostline.sources.published import Weights, find_weights
from frostline.sources.weight_pairs import hold_run

_MOST_SHOWN = 10


def run_against(folder: Path, base: Weights) -> Output:
    try:
        findings, tensors = hold_run(folder, base)
    except DamagedError:
        title = f"NOT COMPARED with {base}: the run has no ledger that can be trusted."
        return _output(base, "not_compared", [title], [])
    frozen = [f for f in findings if f.frozen]
    # Where what was frozen cannot tell one model from another, the run's start must.
    is_telling = shows_descent(frozen, tensors)
    held = frozen if is_telling or _having(frozen, "different") else findings
    different, unknown = _having(held, "different"), _having(held, "not_compared")
    compared = len(different) + len(_having(held, "same"))
    if different:
        verdict = "different"
        kind = "frozen tensors" if held is not findings else "tensors that the run started with"
        title = f"DIFFERENT from {base}: {len(different)} of {compared} {kind} have other values."
        if not shows_descent(findings, tensors):
            title += " No weights are as published. Is it another model?"
    elif not (is_telling or shows_descent(held, tensors)):
        verdict = "not_compared"
        title = f"NOT COMPARED: the run has no weights in common with {base}. Is it another model?"
    elif unknown:
        verdict = "not_compared"
        title = f"NOT COMPARED with {base}: {_count(unknown, 'frozen tensor')} cannot be checked."
    else:
        verdict, claim = "same", "what was frozen from the start has the published values"
        if not is_telling:
            claim = "the run started from the published values, but held no weights to them"
        elif any(f.moved for f in frozen):
            claim = "what was frozen from the start had the published values until it trained"
        title = f"Matches {base}: {claim}."
    same = _having(findings, "same")
    kept = [f for f in same if not f.moved]
    others = [f for f in findings if not f.frozen] if held is frozen else []
    groups = {
        "published": ([f for f in kept if f.frozen], "frozen, with the published values"),
        "unmoved": ([f for f in kept if not f.frozen], "not frozen, and last recorded with them"),
        "thawed": ([f for f in same if f.moved and f.frozen], "frozen with them, then moved"),
        "moved": ([f for f in same if f.moved and not f.frozen], "trained, starting from them"),
        "other start": (
            _having(others, "different") + _having(others, "not_compared"),
            "trained, and not shown to start from them",
        ),
        "new": (_having(findings, "new"), "not in the published model"),
    }
    groups |= {"not compared": (unknown, "that cannot be checked")} if different else {}
    lines = [title, *_rounded(different), *_details(different or unknown), *_rows(groups)]
    lines += _details([f for f in same if f.frozen and "rows" in f.note])
    return _output(base, verdict, lines, findings)


def weights_against(tuned: Weights, base: Weights) -> Output:
    """Weights without a ledger make no claim, so a tensor that moved is no failure."""
    found = compare_weights(base, tuned, None)
    findings = [f for d in found.differences if (f := _finding(d))]
    same, unknown = _having(findings, "same"), _having(findings, "not_compared")
    moved, doubts = _having(findings, "different"), _doubts(found, base)
    if not shows_descent(same, found.tensors[0]) and not (found.adapter and not doubts):
        verdict = "different" if moved else "not_compared"
        title = (
            f"{verdict.upper().replace('_', ' ')}: no weights in {tuned} have the values of "
            f"{base}. It is another model, or all of it was changed."
        )
    elif unknown or doubts:
        verdict, title = "not_compared", f"NOT COMPARED in full: {tuned} with {base}."
    else:
        verdict = "compared"
        title = f"Compared {tuned} with {base}: {len(moved)} of {len(same + moved)} tensors moved."
    groups = {
        "published": (same, "with the published values"),
        "moved": (moved, "changed by the adapter" if found.adapter else "with other values"),
        "new": (_having(findings, "new"), "not in the published model"),
    }
    lines = [title, *doubts, *_rounded(moved), *_details(unknown), *_rows(groups)]
    lines += [*_kinds(moved), *found.notes]
    lines.append("No ledger says what was meant to be frozen. To check that, use diff --frozen.")
    return _output(base, verdict, lines, findings)


def _finding(d: Difference) -> Finding | None:
    if d.status == "only_in_a" or (d.status == "only_in_b" and is_derived(d.name)):
        return None
    if d.status == "only_in_b":
        status: Status = "new" if is_added(d.name) else "not_compared"
        return Finding(d.name, status, "the published model has no such tensor")
    if d.status == "same" or (d.shared_rows and not d.changed):
        return Finding(d.name, "same", d.note, d.name)
    if d.status == "reshaped" and is_head(d.name):
        return Finding(d.name, "new", d.note, d.name)
    if d.status == "reshaped" and not d.changed:
        return Finding(d.name, "not_compared", d.note, d.name)
    return Finding(d.name, "different", d.describe(), d.name, moved=True)


def _doubts(found: Comparison, base: Weights) -> list[str]:
    """An adapter holds none of its base's values, so only its config can say which that was."""
    if found.adapter is None:
        return []
    if found.adapter.merged.unfit or found.adapter.merged.unknown:
        return ["  Not all of the adapter could be merged into this model."]
    if not (named := str(found.adapter.config.get("base_model_name_or_path") or "")):
        return []
    if os.path.isdir(named):  # noqa: PTH112
        own = find_weights(named)
        is_same = own.file.samefile(base.file) or all(
            d.status == "same" for d in compare_weights(base, own, None).differences
        )
    else:
        given = base.name.removeprefix("hf:").removeprefix("timm:").partition("@")[0]
        is_same = Path(named).name.lower() in (part.lower() for part in Path(given).parts[-2:])
    return [] if is_same else [f"  The adapter names another base. Give --base hf:{named}."]


def _having(findings: Sequence[Finding], status: str) -> list[Finding]:
    return [finding for finding in findings if finding.status == status]


def _count(findings: Sequence[Finding], noun: str = "tensor") -> str:
    return f"{len(findings)} {noun}{'s' * (len(findings) != 1)}"


def _rounded(different: Sequence[Finding]) -> list[str]:
    rounded = [f for f in different if "rounded to" in f.note]
    return [f"  In {_count(rounded)}, the only change is a narrower type."] if rounded else []


def _details(findings: Sequence[Finding]) -> list[str]:
    lines = [f"  {f.name}: {f.note}" for f in findings[:_MOST_SHOWN]]
    return lines + [f"  and {len(findings) - _MOST_SHOWN} more"] * (len(findings) > _MOST_SHOWN)


def _kinds(moved: Sequence[Finding]) -> list[str]:
    """The rarest come first, so that one stray tensor is not lost among the adapted layers."""
    kinds = Counter(re.sub(r"\.\d+\.", ".*.", finding.name) for finding in moved)
    rarest = (f"{kind} ({kinds[kind]})" for kind in sorted(kinds, key=kinds.__getitem__))
    return [f"  What moved: {some(rarest, 2 * _MOST_SHOWN)}"] if len(moved) > 2 else []


def _rows(groups: dict[str, tuple[list[Finding], str]]) -> list[str]:
    rows = []
    for label, (findings, meaning) in groups.items():
        names = "" if label == "published" else f": {some((f.name for f in findings), 2)}"
        rows += [(f"  {label}", f"{_count(findings)} {meaning}{names}")] if findings else []
    return [table(rows, "<<")] if rows else []


def _output(base: Weights, verdict: str, lines: list[str], findings: Sequence[Finding]) -> Output:
    ok = verdict in ("same", "compared")
    facts = {"model": base.name, "revision": base.revision, "ok": ok, "verdict": verdict}
    return Output("\n".join(lines), facts | {"tensors": [asdict(f) for f in findings]}, ok)
