"""The command `verify`."""

import os
from dataclasses import asdict
from pathlib import Path

from frostline.cli.output import Output
from frostline.cli.verify_base import run_against, weights_against
from frostline.codecs.columns import table
from frostline.codecs.weight_folders import LEDGER, RECORD, adapter_config
from frostline.errors import FormatError, some
from frostline.run import verify as verification
from frostline.sources.loading import reopen
from frostline.sources.published import Weights, find_weights

_MOST_PROBLEMS_SHOWN = 30


def verify(folder: Path, base: str | None = None) -> Output:
    if base is None:
        return _verify_run(folder)
    if not any(os.path.isfile(folder / name) for name in (RECORD, LEDGER)):  # noqa: PTH113
        found = weights_against(find_weights(folder), _find_base(base))
        return Output(found.text, {"ok": found.ok, "base": found.data}, found.ok)
    published = _find_base(base)
    own, found = _verify_run(folder), run_against(folder, published)
    parts = (found, own) if own.ok and not found.ok else (own, found)
    ok = own.ok and found.ok
    return Output("\n".join(p.text for p in parts), own.data | {"ok": ok, "base": found.data}, ok)


def _find_base(name: str) -> Weights:
    if not name.strip():
        raise FormatError("--base is empty. Give hf:NAME, timm:NAME, a folder or a file.")
    base = find_weights(name)
    if config := adapter_config(base.file):
        named = config.get("base_model_name_or_path") or "NAME"
        raise FormatError(f"--base {name} is an adapter. Give its base, as in --base hf:{named}.")
    return base


def _verify_run(folder: Path) -> Output:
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
        if v.not_stored:
            rows.append(("  not read", f"{v.not_stored}: the run has only their digests"))
        if v.decisions:
            rows.insert(-2, ("  decisions", f"{v.decisions}, each by its rule, and all followed"))
        rows += [("  resumed", f"{v.resumed} time{'s' * (v.resumed > 1)}")] if v.resumed else []
        for label, counts in (("  phases", v.phases), ("  skipped", v.skipped)):
            if counts:
                each = (f"{name} ({n} update{'s' * (n != 1)})" for name, n in counts.items())
                rows.insert(-2, (label, some(each)))
        lines = [f"Verified {folder}{so_far}: {claim}.", table(rows, "<<")]
    return Output("\n".join(lines), {"ok": v.ok} | asdict(v), v.ok)
