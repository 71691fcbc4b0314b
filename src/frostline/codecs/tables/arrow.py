"""Read Parquet and Arrow files, and the folders and objects of the `datasets` library."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from frostline.codecs.file_type import reject_placeholder
from frostline.codecs.tables.table import DataTable, Row, RowStore
from frostline.errors import FormatError

_ROWS_AT_ONCE = 256
_PLAIN = (
    *(pa.types.is_null, pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating),
    *(pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    *(pa.types.is_binary, pa.types.is_large_binary),
)


def read_parquet(path: Path, store: RowStore) -> dict[str, Sequence[str]]:
    """Add the file's rows, and return the names of classes that it has for its columns."""
    with (
        _reading(path, "Parquet"),
        pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
    ):
        store.use_columns(file.schema_arrow.names, path)
        batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        store.add(f"{path}, row ", enumerate((r for batch in batches for r in _rows(batch)), 1))
        return _class_names(file.schema_arrow)


def map_arrow(paths: Sequence[Path], source: str) -> DataTable:
    """Arrow files are mapped into memory, so they need no working copy."""
    parts = []
    for path in paths:
        with _reading(path, "Arrow"):
            file = pa.memory_map(str(path))
            opener = pa.ipc.open_file if file.read(6) == b"ARROW1" else pa.ipc.open_stream
            file.seek(0)
            parts.append(opener(file).read_all())
    with _reading(paths[0], "Arrow"):
        whole = pa.concat_tables(parts)
    return _table(source, paths[0].parent, len(whole), lambda start, stop: whole[start:stop])


def is_plain_dataset(value: Any) -> bool:
    """Return whether this is a `datasets.Dataset` with no format or transform of the user's."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", ())
    return isinstance(value, kind) and value.format["type"] is None


def from_dataset(dataset: Any, source: str, folder: Path) -> DataTable:
    """Wrap a `datasets.Dataset`, with any selection or order that it has."""
    plain = dataset.with_format("arrow")
    return _table(source, folder, len(plain), lambda start, stop: plain[start:stop])


def _table(source: str, folder: Path, length: int, part: Callable[[int, int], Any]) -> DataTable:
    schema = part(0, 1).schema
    return DataTable(
        source=source,
        folder=folder,
        columns=schema.names,
        length=length,
        read=lambda start, stop: _rows(part(start, stop)),
        place=lambda number: f"{source}, row {number + 1}",
        class_names=_class_names(schema),
    )


def _rows(batch: Any) -> list[Row]:
    columns = (
        one.to_pylist() if any(test(one.type) for test in _PLAIN) else _plain(one.to_pylist())
        for one in batch.columns
    )
    return list(zip(*columns, strict=True))


def _plain(value: Any) -> Any:
    """Turn dates, decimals and the like into strings."""
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return value if value is None or isinstance(value, int | float | str | bytes) else str(value)


def _class_names(schema: Any) -> dict[str, Sequence[str]]:
    """Return the names of `datasets`' `ClassLabel` features, also where a column lists them."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    found = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        inner = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(inner, dict) and inner.get("_type") == "ClassLabel" and inner.get("names"):
            found[column] = inner["names"]
    return found


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    with path.open("rb") as file:
        reject_placeholder(path, file.read(1024), f"{what} file")
    try:
        yield
    except FormatError:
        raise
    except (pa.ArrowException, OSError, ValueError) as cause:
        raise FormatError(
            f"{path}: cannot be read as {what}: {str(cause)[:200].rstrip('. ')}. It is damaged or "
            "cut short, so save or download it again."
        ) from cause
