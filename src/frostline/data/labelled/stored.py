"""Samples in IDX files, an LMDB of Caffe's records, a list of images, or a table of texts."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from frostline.codecs.datum import read_datum
from frostline.codecs.idx import read_idx
from frostline.codecs.image_list import read_image_list
from frostline.codecs.problems import Problems
from frostline.codecs.records import Table
from frostline.codecs.text import read_text
from frostline.data import crops
from frostline.data.classification import Matcher
from frostline.data.images import Pixels, read_image
from frostline.data.labelled.examples import Examples, by_names, by_numbers
from frostline.data.listing import entries, find
from frostline.errors import FormatError, some

_IDX_IMAGES = re.compile(r"(.*)images([-._]idx)[34](-ubyte)(\.gz)?")
_RECORDS_AT_ONCE = 4096
_TEXT_COLUMNS, _LABEL_COLUMNS = ("text", "sentence"), ("label", "class", "category")


def is_idx(path: Path) -> bool:
    return bool(_IDX_IMAGES.fullmatch(path.name)) and path.is_file()


def idx_sets(folder: Path) -> tuple[Path, Path | None] | None:
    """The images for training and for validation, if the folder has such files."""
    found = sorted(filter(is_idx, folder.iterdir()))
    valid = [path for path in found if re.search("t10k|test|val", path.name)]
    train = [path for path in found if path not in valid] or valid[:1]
    if len({path.name.removesuffix(".gz") for path in train}) > 1:
        raise FormatError(f"{folder}: has several sets: {some(p.name for p in train)}. Name one.")
    return (train[0], next((p for p in valid if p not in train), None)) if found else None


def idx(path: Path) -> Examples:
    """The labels are in the file beside it."""
    name = _IDX_IMAGES.sub(r"\1labels\g<2>1\3", path.name)
    beside = [path.with_name(name + ending) for ending in ("", ".gz")]
    images, labels = read_idx(path), read_idx(next(filter(Path.is_file, beside), beside[0]))
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or images.shape[3] not in (1, 3) or labels.shape != images.shape[:1]:
        raise FormatError(
            f"{path}: images of shape {list(images.shape)} do not go with labels of shape "
            f"{list(labels.shape)}. Check that both files are of one set of grey or RGB images."
        )
    return by_numbers(str(path), images.__getitem__, lambda key: f"{path}, image {key}", labels)


def database(folder: Path) -> Examples:
    table, labels = Table(folder), list[int]()
    for start in range(0, len(table), _RECORDS_AT_ONCE):
        records = table.read(range(start, min(len(table), start + _RECORDS_AT_ONCE)))
        labels += [read_datum(*record).label for record in records]

    def read(key: int) -> Pixels:
        (record,) = table.read([key])
        stored = read_datum(*record).image
        image = crops.decode(stored, 3) if isinstance(stored, bytes) else stored.transpose(1, 2, 0)
        if image is None or image.dtype != np.uint8 or image.shape[2] not in (1, 3):
            raise FormatError(f"{record.origin}: is not a grey or colour image of bytes.")
        return np.ascontiguousarray(image[..., ::-1])

    return by_numbers(str(folder), read, lambda key: table.read([key])[0].origin, labels)


def image_list(
    listing: Path, labels: Sequence[str] | None, holders: Sequence[Path] = ()
) -> Examples:
    """Caffe's has a class number after each path. In Darknet's the class is the one of `labels`
    that the path holds or, without labels, the image's folder."""
    problems, lines = Problems(), [one for one in entries(listing) if one[1][0] not in "#;"]
    numbered = read_image_list(listing, problems) if lines and _is_numbered(lines[0][1]) else []
    paths, lines = [], [(one.line, one.path) for one in numbered] or lines
    for number, entry in lines:
        if found := find(entry, listing, *holders):
            paths.append(found[1])
        else:
            problems.add(f"{listing}:{number}: image {entry[:200]} is not found. Correct the path.")
    problems.require_none()
    about = str(listing), lambda key: read_image(paths[key]), lambda key: str(paths[key])
    if numbered:
        listed = by_numbers(*about, [one.label for one in numbered])
    elif labels is None:
        listed = by_names(*about, [path.absolute().parent.name for path in paths])
    else:
        listed = replace(by_numbers(*about, _held(listing, lines, labels)), classes=labels)
    return replace(listed, identity=lambda key: lines[key][1])


def _held(listing: Path, lines: Sequence[tuple[int, str]], labels: Sequence[str]) -> list[int]:
    """Of several labels in a path, the one that is its folder's name counts."""
    matcher, problems, kinds = Matcher(labels), Problems(), []
    for number, entry in lines:
        found, folder = matcher.within(entry), PureWindowsPath(entry).parent.name
        kinds.append([kind for kind in found if labels[kind] == folder] or found)
        if len(kinds[-1]) != 1:
            problems.add(
                f"{listing}:{number}: {entry[:200]} holds {len(kinds[-1])} of the labels "
                f"({some(labels)}), and needs exactly one. Rename the file or its folder."
            )
    problems.require_none()
    return [own[0] for own in kinds]


def _is_numbered(line: str) -> bool:
    return bool(re.search(r"""[\s,;]"?[-+]?[0-9.]+"?[\s,;]*(#.*)?$""", line[:4096]))


def text_table(path: Path) -> Examples:
    """CSV or TSV, whose header names a `text` and a `label` column."""
    text = read_text(path, "table of texts")
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        columns = next(filter(None, map(_columns, _rows(reader, path, lenient=True))), None)
        if columns:
            break
    else:
        raise FormatError(f"{path}:1: has no header with the columns text and label. Add one.")
    (text_at, label_at, width), problems = columns, Problems()
    texts, names, lines = [], [], []
    for row in _rows(reader, path):
        if len(row) <= max(text_at, label_at) or any(row[width:]) or not row[label_at].strip():
            problems.add(
                f"{path}:{reader.line_num}: needs a text and a label, in {width} columns. Fill "
                f"them in, and put quotes around a text that holds {delimiter!r}."
            )
        else:
            texts.append(row[text_at])
            names.append(row[label_at].strip())
            lines.append(reader.line_num)
    problems.require_none()
    found = by_names(str(path), texts.__getitem__, lambda key: f"{path}:{lines[key]}", names)
    return replace(found, identity=texts.__getitem__)


def _rows(reader: Any, path: Path, lenient: bool = False) -> Any:
    """Those that are not blank."""
    try:
        yield from (row for row in reader if "".join(row).strip())
    except csv.Error as cause:
        if not lenient:
            raise FormatError(f"{path}:{reader.line_num}: {cause}. Check the quotes.") from cause


def _columns(row: list[str]) -> tuple[int, int, int] | None:
    names = [cell.strip().lower() for cell in row]
    text, label = (
        [names.index(n) for n in c if n in names] for c in (_TEXT_COLUMNS, _LABEL_COLUMNS)
    )
    return (text[0], label[0], len(row)) if text and label else None
