"""`report`."""

import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from frostline.cli.output import Outcome
from frostline.codecs.files import replacing
from frostline.codecs.weight_folders import LEDGER
from frostline.errors import FormatError, FrostlineError, some
from frostline.formats.loading import reopen
from frostline.run.report.page import page
from frostline.run.verify import Verdict, verify

_NAME, _TRIES = "report.html", 5


def report(folder: Path, out: Path | None) -> Outcome:
    """The page is the result, so a breach is told and does not change the exit status."""
    out = out or folder / _NAME
    _require_place(out, folder)
    verdict = _verdict(folder)
    html, missing = page(folder, verdict)
    with replacing(out) as partial:
        partial.write_text(html, encoding="utf-8", errors="backslashreplace")
    so_far = "" if verdict.finished else " as far as it goes; it has not finished"
    said = (
        f"The run is verified{so_far}." if verdict.ok else f"BREACH: {some(verdict.breaches, 3)}."
    )
    facts = {"report": str(out), "ok": verdict.ok, "verdict": asdict(verdict), "missing": missing}
    return Outcome("\n".join([f"Wrote {out}. {said}", *(f"  {line}" for line in missing)]), facts)


def _require_place(out: Path, folder: Path) -> None:
    """Only a page is ever replaced, and no name that the run may need is taken."""
    if os.path.isdir(out):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        raise FormatError(f"{out}: is a folder. Give a file's name, such as {out / _NAME}.")
    is_taken = os.path.lexists(out) or out.resolve().is_relative_to(folder.resolve())
    if is_taken and out.suffix.lower() not in (".html", ".htm"):
        raise FormatError(
            f"{out}: the page could take the place of another file. Give a name that ends in .html."
        )


def _verdict(folder: Path) -> Verdict:
    """A run that is training may delete a checkpoint while we read, which is no breach."""
    for _ in range(_TRIES):
        before = _ledger_size(folder)
        try:
            verdict = verify(folder, reopen)
        except FormatError:  # It holds no run, or one from a later version.
            raise
        except (FrostlineError, OSError, RuntimeError) as cause:
            verdict = Verdict([f"the run cannot be checked: {cause}"])
        if verdict.ok or _ledger_size(folder) == before:
            break
    return verdict


def _ledger_size(folder: Path) -> int | None:
    with suppress(OSError):
        return (folder / LEDGER).stat().st_size
    return None
