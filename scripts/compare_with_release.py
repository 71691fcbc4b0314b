"""Play the same seeded scenarios with a release and with the working tree, and compare the bytes.

The scenarios are those of `tests/release`. Weights, checkpoints, the other files of a run, exports
and all that the commands print must be equal, apart from times, paths and added keys. Exits with 1
on a difference.
"""

import argparse
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.release.comparing import differences  # noqa: E402

RELEASE = "c0f7b64"
_PLAYERS = ("inputs.py", "loops.py", "playing.py", "scenarios.py")


def source_of(reference: str, scratch: Path) -> Path:
    """Return the folder that holds the reference's package, unpacking a git ref if need be."""
    for folder in (Path(reference), Path(reference, "src")):
        if (folder / "frostline" / "__init__.py").is_file():
            return folder.resolve()
    done = subprocess.run(["git", "archive", reference, "src"], cwd=ROOT, capture_output=True)
    if done.returncode:
        sys.exit(f"{reference} is neither a folder with frostline in it nor a git ref.")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(scratch, filter="data")
    return scratch / "src"


def fingerprint(source: Path) -> str:
    """Return a digest of the source and the scenarios, under which their results can be kept."""
    players = [ROOT / "tests" / "release" / name for name in _PLAYERS]
    files = [*sorted((source / "frostline").rglob("*.py")), *players]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def play(source: Path, names: list[str], folder: Path) -> list[str]:
    """Play the named scenarios, or all, in one process, and return their names."""
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "COLUMNS": "80"}
    command = [sys.executable, "-m", "tests.release.playing", str(folder), *names]
    if subprocess.run(command, cwd=ROOT, env=environment).returncode:
        sys.exit(f"The scenarios could not be played with {source}.")
    played = sorted(folder.glob("*/said.json"))
    if {json.loads(path.read_text())["source"] for path in played} != {str(source)}:
        sys.exit(f"Another frostline was imported than the one in {source}.")
    return [path.parent.name for path in played]


def reference_results(source: Path, names: list[str], kept: Path, scratch: Path) -> Path:
    """Return the folder of the reference's results, after playing those that it lacks."""
    folder = kept / fingerprint(source)
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in names if not (folder / name).exists()]:
        print("The reference:", end=" ", flush=True)
        # Results appear by a rename, so that several comparisons can share the folder.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for name in play(source, missing, scratch / "theirs"):
                arrived = Path(shutil.move(scratch / "theirs" / name, staging))
                if not (folder / name).exists():
                    arrived.rename(folder / name)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref", nargs="?", default=RELEASE, help="A git ref, or a source folder.")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="These scenarios.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep the reference's results.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="A new folder for our results.")
    parser.add_argument("--show", type=int, default=8, metavar="N", help="Differences to print.")
    asked = parser.parse_args()
    if asked.out and asked.out.exists():
        parser.error(f"{asked.out} exists already.")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        source = source_of(asked.ref, scratch)
        ours = (asked.out or scratch / "ours").resolve()
        print("The working tree:", end=" ", flush=True)
        names = play((ROOT / "src").resolve(), asked.only, ours)
        theirs = reference_results(source, names, asked.keep or scratch / "kept", scratch)
        found = {name: differences(theirs / name, ours / name) for name in names}
    for name, lines in found.items():
        print(f"{name}: {f'DIFFERENT in {len(lines)} places' if lines else 'identical'}")
        for line in lines[: asked.show]:
            print(f"  {line}")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
