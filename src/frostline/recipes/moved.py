"""Follow a run's recipe to the new place of its files, after they were moved together with it."""

import os
from pathlib import Path, PurePath

from frostline.recipes.document import Document
from frostline.sources.user_code import REFERENCE

_PATHS = (("data", "train"), ("data", "valid"), ("model", "source"), ("model", "weights"))
_LEVELS = 4


def read_recipe(path: Path) -> Document:
    """A run's recipe has absolute paths, `root` among them. One that is gone is sought around the
    run, by its longest ending that exists there. The fingerprint guards against other data."""
    document = Document.read(path)
    data, root = document.data, document.data.get("root")
    if not isinstance(root, str) or not PurePath(root).is_absolute():
        return document
    run = path.resolve().parent
    around, moves = [run, *run.parents][1 : _LEVELS + 1], list[tuple[Path, Path]]()
    for name, key in _PATHS:
        if isinstance(table := data.get(name), dict) and isinstance(text := table.get(key), str):
            prefix = "hf:" if text.startswith("hf:") else ""
            where = text.removeprefix(prefix)
            where = where.rpartition(":")[0] if REFERENCE.fullmatch(where) else where
            if move := _move(Path(where), around):
                moves.append(move)
                table[key] = text.replace(where, str(move[1] / Path(where).relative_to(move[0])), 1)
    if not os.path.isdir(root):  # noqa: PTH112
        moves += filter(None, [_move(Path(root), around)])
        places = (
            new / Path(root).relative_to(old)
            for old, new in moves
            if Path(root).is_relative_to(old)
        )
        data["root"] = str(next(filter(os.path.isdir, places), run.parent))
    return document


def _move(old: Path, around: list[Path]) -> tuple[Path, Path] | None:
    """Return the folder that held a missing file, and the one that holds it now."""
    if not old.is_absolute() or os.path.exists(old):  # noqa: PTH110
        return None
    pairs = ((start, folder) for start in reversed(old.parents) for folder in around)
    return next(((a, b) for a, b in pairs if os.path.exists(b / old.relative_to(a))), None)  # noqa: PTH110
