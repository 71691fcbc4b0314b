"""Tell which files are tables, and open them."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from frostline.codecs.files import require_file
from frostline.codecs.tables.arrow import map_arrow, read_parquet
from frostline.codecs.tables.conll import ENDINGS, read_conll
from frostline.codecs.tables.delimited import read_delimited
from frostline.codecs.tables.json_rows import read_json
from frostline.codecs.tables.table import DataTable, RowStore
from frostline.codecs.tables.values import IMAGE_ENDINGS
from frostline.codecs.text import MOST_BYTES, decode_text, read_text
from frostline.errors import FormatError

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys(ENDINGS, "conll"),
}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def is_table(path: Path) -> bool:
    """Return whether this is a file with a table's ending, or a folder that `datasets` saved."""
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        return _ending(path) in (*_FORMATS, *_WORKBOOKS)
    return all(os.path.isfile(path / name) for name in ("state.json", "dataset_info.json"))  # noqa: PTH113


def looks_like_table(path: Path) -> bool:
    """Return whether a file with another ending starts as a table, and not as a list of images."""
    return path.is_file() and _format(path) is not None


def read_table(
    paths: Sequence[Path], expected: Collection[str] = (), is_conll: bool = False
) -> DataTable:
    """Open one table, which may have several files. `expected` has names that its columns are
    likely to have, by which a header is found below a title."""
    first = paths[0]
    source = str(first) if len(paths) == 1 else f"{first} and {len(paths) - 1} more"
    files = [file for path in paths for file in (_saved_files(path) if path.is_dir() else [path])]
    formats = ["conll" if is_conll else _format(require_file(file, "table")) for file in files]
    if set(formats) == {"arrow"}:
        return _with_rows(map_arrow(files, source))
    store, delimiter = RowStore(), None
    class_names: Mapping[str, Sequence[str]] = {}
    for file, kind in zip(files, formats, strict=True):
        if kind == "parquet":
            class_names = read_parquet(file, store)
        elif kind == "conll":
            read_conll(file, store)
        elif kind == "json":
            read_json(file, store)
        else:
            delimiter = read_delimited(file, store, {name.lower() for name in expected})
    table = store.as_table(source, first.parent)
    return _with_rows(replace(table, class_names=class_names, delimiter=delimiter))


def _with_rows(table: DataTable) -> DataTable:
    if not len(table):
        raise FormatError(f"{table.source}: has no rows. Give it a row for each sample.")
    return table


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _format(path: Path) -> str | None:
    if _ending(path) in _WORKBOOKS:
        raise FormatError(f"{path}: is a spreadsheet's own file. Save its sheet as CSV, in UTF-8.")
    with require_file(path).open("rb") as file:
        start = file.read(4096)
    if start.startswith(b"PAR1"):
        return "parquet"
    if kind := _FORMATS.get(_ending(path)):
        return kind
    lines = decode_text(start).lower().strip().split("\n")
    if re.match(r'(\[\s*)?\{\s*"', "".join(lines)):
        return "json"
    first = next((line for line in lines if line[:1] not in "#;"), "")
    is_listing = any(ending in first for ending in IMAGE_ENDINGS) or re.match(r"\S*[/\\]", first)
    has_columns = re.search(r"\S[\t,;] ?\S", first) and first.replace("\t", "").isprintable()
    return "delimited" if has_columns and not is_listing else None


def _saved_files(folder: Path) -> list[Path]:
    state = folder / "state.json"
    try:
        listed = json.loads(read_text(state, "state file", MOST_BYTES))["_data_files"]
        return [folder / one["filename"] for one in listed]
    except (json.JSONDecodeError, KeyError, TypeError) as cause:
        raise FormatError(f"{state}: lists no files. Call save_to_disk() again.") from cause
