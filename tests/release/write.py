"""Writes the snapshot and the stored runs that are missing, with the frostline on the path.

They record commit c0f7b64, so a test that fails is no reason to write them again. To add to them:

    mkdir /tmp/c0f7b64 && git archive c0f7b64 src | tar -x -C /tmp/c0f7b64
    PYTHONPATH=/tmp/c0f7b64/src python -m tests.release.write
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import frostline
from tests.release import stored_runs, surface

# A recipe's run records where it was made, so this place says nothing about the machine.
PLACE = Path("/tmp/example")


@contextlib.contextmanager
def _in_an_empty_place():
    PLACE.mkdir()
    try:
        with contextlib.chdir(PLACE):
            yield
    finally:
        shutil.rmtree(PLACE)


def main():
    if Path(frostline.__file__).is_relative_to(Path(__file__).parents[2] / "src"):
        sys.exit("This is the working tree's frostline. Put the release's source on PYTHONPATH.")
    snapshot = json.loads(surface.SNAPSHOT.read_text()) if surface.SNAPSHOT.exists() else {}
    for name, describe in surface.parts(declared_only=True).items():
        if name not in snapshot:
            with _in_an_empty_place():
                snapshot[name] = describe()
    surface.SNAPSHOT.write_text(surface.as_text(snapshot) + "\n")
    for kind in stored_runs.KINDS:
        if not stored_runs.folder_of(kind).exists():
            with _in_an_empty_place():
                stored_runs.write(kind)
    if not stored_runs.ENGINE.exists():
        stored_runs.write_engine()


if __name__ == "__main__":
    main()
