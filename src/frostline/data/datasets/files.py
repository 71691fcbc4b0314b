"""Read samples from IDX files, an LMDB of Caffe's, or a list of images."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from frostline.codecs.datum import read_datum
from frostline.codecs.error_list import ErrorList
from frostline.codecs.idx import read_idx
from frostline.codecs.image_list import read_image_list
from frostline.codecs.records import IndexedReader
from frostline.data.datasets.classification import LabelMatcher
from frostline.data.datasets.image_list import entries, find
from frostline.data.datasets.indexed import IndexedDataset, by_names, by_numbers
from frostline.data.images import Pixels, read_image
from frostline.data.transforms import crops
from frostline.errors import FormatError, some

_IDX_IMAGES = re.compile(r"(.*)images([-._]idx)[34](-ubyte)(\.gz)?")
_RECORDS_AT_ONCE = 4096


def is_idx(path: Path) -> bool:
    return bool(_IDX_IMAGES.fullmatch(path.name)) and path.is_file()


def idx_sets(folder: Path) -> tuple[Path, Path | None] | None:
    """Return the files of images for training and for validation, if the folder has IDX files."""
    found = sorted(filter(is_idx, folder.iterdir()))
    valid = [path for path in found if re.search("t10k|test|val", path.name)]
    train = [path for path in found if path not in valid] or valid[:1]
    if len({path.name.removesuffix(".gz") for path in train}) > 1:
        raise FormatError(f"{folder}: has several sets: {some(p.name for p in train)}. Name one.")
    return (train[0], next((p for p in valid if p not in train), None)) if found else None


def idx(path: Path) -> IndexedDataset:
    """Read a file of images, and the file of labels beside it."""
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


def database(folder: Path) -> IndexedDataset:
    table, labels = IndexedReader(folder), list[int]()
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
) -> IndexedDataset:
    """Read a list. Caffe's has a class number after each path. In Darknet's, the class is the one
    of `labels` that the path holds or, without labels, the image's folder."""
    errors, lines = ErrorList(), [one for one in entries(listing) if one[1][0] not in "#;"]
    numbered = read_image_list(listing, errors) if lines and _is_numbered(lines[0][1]) else []
    paths, lines = [], [(one.line, one.path) for one in numbered] or lines
    for number, entry in lines:
        if found := find(entry, listing, *holders):
            paths.append(found[1])
        else:
            errors.add(f"{listing}:{number}: image {entry[:200]} is not found. Correct the path.")
    errors.require_none()
    about = str(listing), lambda key: read_image(paths[key]), lambda key: str(paths[key])
    if numbered:
        listed = by_numbers(*about, [one.label for one in numbered])
    elif labels is None:
        listed = by_names(*about, [path.absolute().parent.name for path in paths])
    else:
        listed = replace(
            by_numbers(*about, _classes_in_paths(listing, lines, labels)), classes=labels
        )
    return replace(listed, identity=lambda key: lines[key][1])


def _classes_in_paths(
    listing: Path, lines: Sequence[tuple[int, str]], labels: Sequence[str]
) -> list[int]:
    """Return each path's class. Of several labels in it, the one that is its folder counts."""
    matcher, errors, kinds = LabelMatcher(labels), ErrorList(), []
    for number, entry in lines:
        found, folder = matcher.within(entry), PureWindowsPath(entry).parent.name
        kinds.append([kind for kind in found if labels[kind] == folder] or found)
        if len(kinds[-1]) != 1:
            errors.add(
                f"{listing}:{number}: {entry[:200]} holds {len(kinds[-1])} of the labels "
                f"({some(labels)}), and needs exactly one. Rename the file or its folder."
            )
    errors.require_none()
    return [own[0] for own in kinds]


def _is_numbered(line: str) -> bool:
    return bool(re.search(r"""[\s,;]"?[-+]?[0-9.]+"?[\s,;]*(#.*)?$""", line[:4096]))
