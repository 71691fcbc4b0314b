"""`verify`."""

from dataclasses import asdict
from pathlib import Path

from frostline.cli.output import Outcome
from frostline.codecs.columns import table
from frostline.errors import some
from frostline.formats.loading import reopen
from frostline.run import verify as verification

_MOST_BREACHES_SHOWN = 30


def verify(folder: Path) -> Outcome:
    v = verification.verify(folder, reopen)
    if v.breaches:
        lines = [f"BREACH in {folder}:", *(f"  {b}" for b in v.breaches[:_MOST_BREACHES_SHOWN])]
        if len(v.breaches) > _MOST_BREACHES_SHOWN:
            lines.append(f"  and {len(v.breaches) - _MOST_BREACHES_SHOWN} more")
    else:
        held = v.frozen_throughout + v.frozen_for_a_time
        claim = "every frozen tensor kept every bit" if held else "nothing was frozen"
        ending = "" if v.finished else " (the run has not finished)"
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
                rows.insert(
                    -2,
                    (
                        label,
                        some(f"{name} ({n} update{'s' * (n != 1)})" for name, n in counts.items()),
                    ),
                )
        lines = [f"Verified {folder}: {claim}.", table(rows, "<<")]
    return Outcome("\n".join(lines), {"ok": v.ok} | asdict(v), v.ok)
