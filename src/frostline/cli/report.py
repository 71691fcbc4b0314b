"""The command `report`."""

import os
from dataclasses import asdict
from pathlib import Path

from frostline.cli.output import Output
from frostline.codecs.files import replacing
from frostline.errors import FormatError, FrostlineError, some
from frostline.run.report.page import page
from frostline.run.verify import Verdict, verify
from frostline.sources.loading import reopen

_NAME = "report.html"


def report(folder: Path, out: Path | None) -> Output:
    """Write the page. Since that is the result, a breach does not change the exit status."""
    out = out or folder / _NAME
    _require_place(out, folder)
    verdict = _verdict(folder)
    html, missing = page(folder, verdict)
    with replacing(out) as partial:
        partial.write_text(html, encoding="utf-8", errors="backslashreplace")
    summary = _in_words(verdict)
    facts = {"report": str(out), "ok": verdict.ok, "verdict": asdict(verdict), "missing": missing}
    return Output("\n".join([f"Wrote {out}. {summary}", *(f"  {line}" for line in missing)]), facts)


def _require_place(out: Path, folder: Path) -> None:
    """Check that nothing but a page is replaced, and that no name of the run's is taken."""
    if os.path.isdir(out):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        raise FormatError(f"{out}: is a folder. Give a file's name, such as {out / _NAME}.")
    is_taken = os.path.lexists(out) or out.resolve().is_relative_to(folder.resolve())
    if is_taken and out.suffix.lower() not in (".html", ".htm"):
        raise FormatError(
            f"{out}: the page could take the place of another file. Give a name that ends in .html."
        )


def _verdict(folder: Path) -> Verdict:
    try:
        return verify(folder, reopen)
    except FormatError:  # It holds no run, or one from a later version.
        raise
    except (FrostlineError, OSError, RuntimeError) as cause:
        return Verdict(damage=[f"the run cannot be checked: {cause}"])


def _in_words(verdict: Verdict) -> str:
    if verdict.breaches:
        return f"BREACH: {some(verdict.breaches, 3)}."
    if verdict.damage:
        return f"DAMAGED: {some(verdict.damage, 3)}."
    if verdict.state == "not begun":
        return f"There is nothing to verify: {verdict.caveat}."
    return "The run is verified" + ("." if verdict.finished else f" so far, but {verdict.caveat}.")
