"""Choose an export's format and path. It never replaces an input or a run's own file."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from frostline.codecs.files import writing
from frostline.codecs.weight_folders import CHECKPOINTS, LEDGER, RECORD, is_run
from frostline.errors import FormatError, nearest
from frostline.run.saved_run import AVERAGE, FROZEN, METRICS, DamagedError, SavedRun
from frostline.sources.registry import is_model_name

KINDS = ("onnx", "safetensors", "native", "adapter")
_ENDINGS = {".onnx": "onnx", ".safetensors": "safetensors"}
_ENDINGS |= {".weights": "native", ".caffemodel": "native"}


def kind_of(asked: str | None, out: Path | None) -> str | None:
    """Return None if the command leaves the format to the model."""
    if asked is not None:
        if asked.lower() not in KINDS:
            raise FormatError(
                f"--format {asked}: there is no such format. Give one of {nearest(asked, KINDS)}."
            )
        return asked.lower()
    ending = out.suffix.lower() if out else ""
    if ending and ending not in _ENDINGS:
        raise FormatError(
            f"{out}: the ending {ending} names no format. Use {', '.join(_ENDINGS)}, or add "
            "--format."
        )
    return _ENDINGS.get(ending)


def target_for(
    out: Path | None, ending: str, net: Path, weights: Path, name: str = "model"
) -> Path:
    """Return where to write. `ending` is empty for a folder. Without `out`, an existing file is
    replaced only in a run's folder."""
    if out is not None:
        if out.suffix.lower() in _ENDINGS.keys() - {ending}:
            wanted = f"a {ending} file" if ending else "a folder"
            raise FormatError(f"{out}: in this format, {net} is {wanted}. Give --out such a name.")
        return out
    if net.is_dir():
        is_final = weights.stem == "final" and weights.parent.samefile(net)
        return net / f"{name if is_final else f'{name}-{weights.stem}'}{ending}"
    stem = name if is_model_name(net) else net.stem
    if os.path.lexists(target := Path(f"{stem}{ending}")):
        raise FormatError(f"{target}: exists already. Give a name with --out, even to replace it.")
    return target


def require_free(target: Path, is_folder: bool, inputs: Iterable[Path]) -> None:
    with writing(target):
        for source in inputs:
            if target.exists() and source.exists() and target.samefile(source):
                raise FormatError(f"{target}: is an input of this export. Give another --out.")
        for place in {target.resolve(), target.parent.resolve() / target.name}:
            for run in filter(is_run, place.parents):
                if _belongs_to(run, place):
                    raise FormatError(
                        f"{target}: belongs to the run in {run}, whose ledger vouches for its "
                        "files. Give another --out."
                    )
        if is_folder and target.exists() and (target.is_file() or any(target.iterdir())):
            raise FormatError(f"{target}: exists already. Give --out a new or empty folder.")
        if not is_folder and target.exists() and not target.is_file():
            what = "a folder" if target.is_dir() else "no ordinary file"
            raise FormatError(f"{target}: is {what}. Give --out the name of a file.")


def _belongs_to(run: Path, place: Path) -> bool:
    """Return whether the run has this file or will write it. If its ledger is damaged, it may."""
    own = {RECORD, LEDGER, METRICS, AVERAGE, CHECKPOINTS, FROZEN}
    inside = place.relative_to(run)
    try:
        saved_run = SavedRun.read(run)
    except DamagedError:
        return inside.parts[0] in own or place.exists()
    return inside.parts[0] in own or inside.as_posix() in {
        saved_run.record["final"],
        *saved_run.files(),
    }


def write_folder(target: Path, *writers: Callable[[Path], None]) -> None:
    """Write a folder, which gets its name only once it is whole."""
    with writing(target):
        (place := target.resolve()).parent.mkdir(parents=True, exist_ok=True)
        beside = Path(tempfile.mkdtemp(prefix=f".{place.name}.", dir=place.parent))
        try:
            (draft := beside / place.name).mkdir()
            for write in writers:
                write(draft)
            draft.replace(place)
        finally:
            shutil.rmtree(beside)
