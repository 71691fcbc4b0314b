"""The command `verify`."""

from dataclasses import asdict
from pathlib import Path

from frostline.cli.output import Output
from frostline.codecs.columns import table
from frostline.errors import some
from frostline.run import verify as verification
from frostline.sources.loading import reopen

_MOST_PROBLEMS_SHOWN = 30


def verify(folder: Path, base: str | None = None) -> Output:
    v = verification.verify(folder, reopen)
    if problems := v.breaches + v.damage:
        title = f"BREACH in {folder}:" if v.breaches else f"DAMAGED: {folder} cannot be verified:"
        lines = [title, *(f"  {problem}" for problem in problems[:_MOST_PROBLEMS_SHOWN])]
        if len(problems) > _MOST_PROBLEMS_SHOWN:
            lines.append(f"  and {len(problems) - _MOST_PROBLEMS_SHOWN} more")
    elif v.state == "not begun":
        lines = [f"There is nothing to verify in {folder}: {v.caveat}, and has not finished."]
    else:
        held = v.frozen_throughout + v.frozen_for_a_time
        claim = "every frozen tensor kept every bit" if held else "nothing was frozen"
        ending, so_far = ("", "") if v.finished else (f" ({v.caveat})", " as far as it goes")
        for_a_time = f", {v.frozen_for_a_time} for part of the run" if v.frozen_for_a_time else ""
        rows = [
            ("  updates", f"{v.first_step} to {v.last_step}{ending}"),
            ("  frozen", f"{v.frozen_throughout} tensors throughout{for_a_time}"),
            ("  changed", f"{v.moved} tensors, none while frozen"),
            ("  probe", v.probe),
            ("  files", f"{len(v.files)} read again, all as the ledger recorded them"),
        ]
        rows += [("  resumed", f"{v.resumed} time{'s' * (v.resumed > 1)}")] if v.resumed else []
        for label, counts in (("  phases", v.phases), ("  skipped", v.skipped)):
            if counts:
                each = (f"{name} ({n} update{'s' * (n != 1)})" for name, n in counts.items())
                rows.insert(-2, (label, some(each)))
        lines = [f"Verified {folder}{so_far}: {claim}.", table(rows, "<<")]
    return Output("\n".join(lines), {"ok": v.ok} | asdict(v), v.ok)
