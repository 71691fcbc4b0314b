"""Read CoNLL files, which have a word and its tags on each line, and an empty line after each
sentence. A sentence becomes a row, with a list in each column."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from frostline.codecs.tables.streams import open_text
from frostline.codecs.tables.table import Row, RowStore
from frostline.codecs.text import decode_text
from frostline.errors import FormatError

ENDINGS = (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio")
_TAG = re.compile(r"O|[BIESLUM]-\S+")
_COMMENT = re.compile(r"#\s*[\w ]+ = |#\s*new(doc|par)\b")
_NO_WORD = re.compile(r"\d+[-.]\d+")
_HEADERS = ("word", "words", "token", "tokens")
_HEAD_LINES, _CONLLU_COLUMNS = 500, 10

_Line = tuple[int, list[str]]


def looks_like_conll(path: Path, has_any_tags: bool) -> bool:
    """Unless any tags will do, they must be such as `B-PER`, which no other table has."""
    with path.open("rb") as file:
        start = file.read(16384)
    lines = decode_text(start).splitlines()
    sentences = list(_sentences(lines if len(start) < 16384 else lines[:-1]))
    rows = [cells for sentence in sentences for _, cells in sentence]
    widths = Counter(map(len, rows)).most_common(1)
    least = 1 if has_any_tags and path.suffix.lower() not in (".tsv", ".tab") else 2
    if len(sentences) < least or widths[0][0] < 2 or widths[0][1] < 0.8 * len(rows):
        return False
    is_json = rows[0][0].startswith(('{"', "[{"))
    return not is_json and (has_any_tags or _tag_column(rows, widths[0][0]) is not None)


def read_conll(path: Path, store: RowStore) -> None:
    """Add the file's sentences. Columns other than `tokens` and `tags` have their numbers."""
    with open_text(path, warns=False) as text:
        head = list(_sentences(islice(text.lines(), _HEAD_LINES)))
    if not (rows := [cells for sentence in head for _, cells in sentence]):
        return
    width = max(2, Counter(map(len, rows)).most_common(1)[0][0])
    is_numbered = width > 2 and all(re.match(r"1\b", one[0][1][0]) for one in head)
    names, tags = [str(number + 1) for number in range(width)], _tag_column(rows, width)
    if tags is None:
        tags = 3 if is_numbered and width == _CONLLU_COLUMNS else -1
    names[tags] = "tags"
    names[is_numbered or tags == 0] = "tokens"
    store.use_columns(names, path)
    with open_text(path) as text:
        store.add(f"{path}:", _rows(path, _sentences(text.lines()), width, is_numbered))


def _rows(
    path: Path, sentences: Iterable[list[_Line]], width: int, is_numbered: bool
) -> Iterator[tuple[int, Row]]:
    for sentence in sentences:
        words: list[list[str]] = []
        for line, cells in sentence:
            if len(cells) != width and cells[0].startswith("#") and not words:
                continue
            if len(cells) != width:
                raise FormatError(
                    f"{path}:{line}: should have {width} columns, as the other lines do, but has "
                    f"{len(cells)}. Write one word and its tag on each line."
                )
            if not (is_numbered and _NO_WORD.fullmatch(cells[0])):
                words.append(cells)
        if words:
            yield sentence[0][0], [*map(list, zip(*words, strict=True))]


def _sentences(lines: Iterable[str]) -> Iterator[list[_Line]]:
    sentence: list[_Line] = []
    for number, line in enumerate(lines, 1):
        text = line.rstrip(" \t\n")
        cells = [c.strip(" ") for c in text.split("\t")] if "\t" in text else text.split(" ")
        cells = cells if "\t" in text else [*filter(None, cells)]
        is_header = number == 1 and text and cells[0].lower() in _HEADERS
        if not text.strip() or cells[0] == "-DOCSTART-":
            yield from filter(None, [sentence])
            sentence = []
        elif not (_COMMENT.match(text) or (is_header and re.search("(?i)tag|label", cells[-1]))):
            sentence.append((number, cells))
    yield from filter(None, [sentence])


def _tag_column(rows: Sequence[list[str]], width: int) -> int | None:
    """Return the last column that has the tags of entities."""
    for at in reversed(range(width)):
        tags = [row[at] for row in rows if at < len(row) and _TAG.fullmatch(row[at])]
        # A table's first column may have the likes of `S-12`, so there some tags must be `O`.
        if len(tags) > 0.8 * len(rows) and (at or "O" in tags):
            return at
    return None
