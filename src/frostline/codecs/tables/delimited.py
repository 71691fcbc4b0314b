"""Read CSV and TSV. The file shows its delimiter, its header and whether its quotes mean anything.

A row's number of cells is never in doubt: one with too many is an error, and so no text is lost.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from frostline.codecs.error_list import ErrorList
from frostline.codecs.tables.streams import open_text
from frostline.codecs.tables.table import MOST_ROW_BYTES, Row, RowStore, too_long
from frostline.codecs.tables.values import kind_of
from frostline.errors import FormatError, warn

_HEAD_LINES, _MOST_TITLES, _MOST_FAULTS = 200, 30, 1000
_MOST_TITLE_ROWS = 6
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')


class _Layout(NamedTuple):
    delimiter: str
    start: int
    """This many lines come before the first row, which may be the header."""
    rows: Sequence[list[str]]
    """These are the first few."""
    is_named: bool
    """If so, the first row has names that were expected."""
    share: float
    """This share of the first lines fits the first row."""


def read_delimited(path: Path, store: RowStore, expected: Collection[str]) -> str:
    """Add the file's rows, and return its delimiter. `expected` has likely names of columns, in
    lower case. A column without a name is called by its number, from 1."""
    limit = csv.field_size_limit(MOST_ROW_BYTES)
    try:
        layout = _layout(path, expected)
        has_header = layout.is_named or _has_header(layout.rows)
        if has_header and _lacks_index_name(layout.rows):
            layout = layout._replace(rows=[["", *layout.rows[0]], *layout.rows[1:]])
        header = layout.rows[0] if has_header else [""] * len(layout.rows[0])
        names = _names(header)
        for cell, name in zip(map(str.strip, header), names, strict=True):
            if cell.lower() in expected and name != cell:
                warn(f'{path}: two columns are named "{cell}". The later one is called "{name}".')
        store.use_columns(names, path)
        store.add(f"{path}:", _rows(path, layout, has_header))
    finally:
        csv.field_size_limit(limit)
    return layout.delimiter


def _layout(path: Path, expected: Collection[str]) -> _Layout:
    with open_text(path, warns=False) as text:
        head = [line[:65536] for line in islice(text.lines(), _HEAD_LINES)]
    start = next((at for at, line in enumerate(head) if line.strip(' \n",;\t')), None)
    if start is None:
        raise FormatError(
            f"{path}: is empty. Give a table with a header and a row for each sample."
        )
    marks = "\t,;|" if {".tsv", ".tab"} & {s.lower() for s in path.suffixes} else ",;\t|"
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', head[start]):
        marks, head[start] = declared[1], "\n"
    found = [one for mark in marks if (one := _with_delimiter(head, mark, expected))]
    best = max(found, key=lambda one: (one.is_named, one.share), default=None)
    first = head[start].strip().strip('"')
    is_named = first.lower() in expected
    if best and (best.is_named or best.start == start or (best.share > 0.7 and not is_named)):
        return best
    rows = [[line.strip().strip('"')] for line in head[start:] if line.strip()]
    return _Layout("\0", start, rows, is_named, 1)  # There is one column.


def _with_delimiter(head: list[str], mark: str, expected: Collection[str]) -> _Layout | None:
    """Lines above the header are titles or comments, which have one cell or start with `#`."""
    reader, rows, start = csv.reader(head, delimiter=mark), dict[int, list[str]](), 0
    for row in reader:
        if "".join(row).strip():
            rows[start] = row
        start = reader.line_num
    early = {at: rows[at] for at in islice(rows, _MOST_TITLES) if len(rows[at]) > 1}
    named = [at for at, row in early.items() if sum(_plain(c) in expected for c in row) > 1]
    wide = [
        at
        for at, row in early.items()
        if not row[0].startswith("# ")
        and (sum(map(bool, map(str.strip, row))) > 1 or any(_plain(c) in expected for c in row))
    ]
    if not (named or wide):
        return None
    start = named[0] if named else _below_title(rows, wide, head, mark)
    kept = [row for at, row in rows.items() if at >= start]
    share = sum(len(row) == len(kept[0]) for row in kept) / len(rows)
    is_named = bool(named) or (share > 0.7 and any(_plain(c) in expected for c in kept[0]))
    return _Layout(mark, start, kept, is_named, share)


def _below_title(rows: dict[int, list[str]], wide: list[int], head: list[str], mark: str) -> int:
    """A title may have several cells too. It is known by a blank line, and a header below that."""
    blank = [at for at, line in enumerate(head) if not line.strip(f" \n{mark}")]
    for at in (at for at in wide[1:_MOST_TITLE_ROWS] if at - 1 in blank):
        body = [row for line, row in rows.items() if line > at]
        is_alone = not any(at < line < max(rows) for line in blank)
        if is_alone and _stands_out(rows[at], body) and _has_header([rows[at], *body]):
            return at
    return wide[0]


def _stands_out(row: list[str], body: Sequence[list[str]]) -> bool:
    """Return whether the row has a short name above numbers, images or a few recurring words."""
    for at, cell in enumerate(map(str.strip, row)):
        below = Counter(one[at].strip() for one in body if at < len(one) and one[at].strip())
        if below.total() < 4 or not cell or cell.lower() in map(str.lower, below):
            continue
        are_words = all(kind_of([value]) == "text" for value in below)
        are_few = len(below) <= 10 and min(below.values()) > 2
        if (are_few and are_words) or all(kind_of([one]) != kind_of([cell]) for one in below):
            return True
    return False


def _lacks_index_name(rows: Sequence[list[str]]) -> bool:
    """R's `write.table` numbers the rows, and gives that column no cell in the header."""
    header, *body = rows
    numbers = {row[0] for row in body if len(row) == len(header) + 1 and row[0].isdecimal()}
    return len(numbers) == len(body) > 2 and any(row[-1] for row in body)


def _has_header(rows: Sequence[list[str]]) -> bool:
    """The first row is a sample if it has a number, an image's path or a value that recurs."""
    first = [cell.strip() for cell in rows[0]]
    if (filled := [*filter(None, first)]) == [str(n) for n in range(len(filled))]:
        return True  # pandas numbers the columns that have no names.
    others = [[cell.strip() for cell in row] for row in rows[1:] if row != rows[0]]
    recurs = any(a and a == b for row in others for a, b in zip(first, row, strict=False))
    is_sentence = any(len(cell.split()) > (8 if len(first) > 1 else 2) for cell in first)
    if is_sentence:  # A name may be long too. A name above numbers or images gives a header away.
        below = ([row[at] for row in others if at < len(row)] for at, c in enumerate(first) if c)
        is_sentence = {"number", "image"}.isdisjoint(map(kind_of, below))
    return not (recurs or is_sentence or any(kind_of([cell]) != "text" for cell in filled))


def _names(header: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip() or str(number)
        while name in names:
            name = f"{name}.{number}"
        names[name] = None
    return list(names)


def _rows(path: Path, layout: _Layout, has_header: bool) -> Iterator[tuple[int, Row]]:
    mark, first, errors, faults = layout.delimiter, layout.rows[0], ErrorList(), 0
    width, repeats, joined = len(first), list[int](), list[str]()
    ends = {row[-1] for row in layout.rows} - {""}, {row[0] for row in layout.rows} - {""}
    with open_text(path) as text:
        lines = islice(text.lines(), layout.start, None)
        records = _records(path, lines, layout, mark == "\t" and _has_plain_quotes(path, layout))
        for line, last, row in islice(records, has_header, None):
            if has_header and row == first and width > 1:
                repeats.append(line)
            elif len(row) > width and "".join(row[width:]).strip():
                errors.add(
                    f"{path}:{line}: has {len(row)} cells, but the table has {width} columns. Put "
                    f"double quotes around a text that holds {mark!r}."
                )
                if (faults := faults + 1) == _MOST_FAULTS:
                    break
            else:
                if last > line and not joined and _holds_rows(row, mark, *ends):
                    joined.append(
                        f"{path}:{line}: a quote makes one text of lines {line} to {last}"
                    )
                yield line, row[:width]
    errors.require_none()
    if repeats:
        warn(f"{path}:{repeats[0]}: repeats the header. Such lines are skipped: {len(repeats):,}.")
    for start in joined:
        warn(
            f"{start}, which look like rows. If they are, put that text in quotes and double the "
            "quote inside it."
        )


def _records(
    path: Path, lines: Iterable[str], layout: _Layout, has_plain_quotes: bool
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line, the last line and the cells of each row that is not blank."""
    reader = csv.reader(
        lines,
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_NONE if has_plain_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=_has_spaced_quotes(layout.rows),
        strict=True,
    )
    last = layout.start
    try:
        for row in reader:
            line, last = last + 1, layout.start + reader.line_num
            if "".join(row).strip():
                yield line, last, row
    except csv.Error as cause:
        if "field limit" in str(cause):
            raise too_long(f"{path}:{last + 1}") from cause
        raise FormatError(
            f"{path}:{last + 1}: a quote opens a text here, and does not close at the end of its "
            'cell. Put the whole text in quotes, and double each quote inside it: "a ""b"" c".'
        ) from cause


def _has_spaced_quotes(rows: Sequence[list[str]]) -> bool:
    """Return whether quotes follow a space in the header, or in a row that needs them."""
    tried = [rows[0], *(row for row in rows if len(row) > len(rows[0]))]
    is_spaced = all(cell.startswith(" ") for cell in rows[0][1:])
    return any(cell.startswith(' "') for row in (tried if is_spaced else rows[:1]) for cell in row)


def _has_plain_quotes(path: Path, layout: _Layout) -> bool:
    """Spreadsheets quote a TSV's cells, but most programs write quotes as they are. A quoted cell
    that holds a line break or a tab always leaves a line with the wrong number of tabs."""
    unpaired = ragged = 0
    with open_text(path, warns=False) as text:
        for line in filter(str.strip, islice(text.lines(), layout.start, None)):
            if len(cells := line[:-1].split("\t")) != len(layout.rows[0]):
                ragged += 1
            elif '"' in line:
                unpaired += any(cell[:1] == '"' and not _QUOTED.fullmatch(cell) for cell in cells)
    return unpaired > ragged


def _holds_rows(row: list[str], mark: str, lasts: set[str], firsts: set[str]) -> bool:
    """Return whether a cell of several lines ends its first as rows do, or so starts its last."""
    for top, *_, bottom in (cell.split("\n") for cell in row if "\n" in cell):
        if mark in top and top.rpartition(mark)[2] in lasts:
            return True
        if mark in bottom and bottom.partition(mark)[0] in firsts:
            return True
    return False


def _plain(cell: str) -> str:
    return cell.strip().strip('"').lower()
