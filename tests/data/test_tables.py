"""Tables as programs and people save them give the same rows."""

import csv
import gzip
import io
import json
import tracemalloc
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from frostline.codecs.tables import json_rows
from frostline.codecs.tables.formats import looks_like_table, read_table
from frostline.errors import FormatError, FrostlineWarning

NAMES = ["review", "mood"]
ROWS = [["café, au lait; ok", "pos"], ['a "b"\nc\td', "neg"], ["plain", "pos"], ["more", "neg"]]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
COLUMNS = {name: [row[at] for row in ROWS] for at, name in enumerate(NAMES)}


def written(rows=(NAMES, *ROWS), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def parquet(table):
    pq.write_table(table, file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)
SAVED = {
    "plain.csv": written(),
    "UPPER.CSV": written(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "german.csv": written(delimiter=";"),
    "declared.csv": "sep=|\r\n" + written(delimiter="|"),
    "mac.csv": written().replace("\r\n", "\r"),
    "doubled.csv": written().replace("\r\n", "\r\r\n"),
    "titled.csv": written([["Reviews", ""], ["", ""], NAMES, *ROWS, ["", ""]]),
    "commented.csv": "# made today, by hand\n" + written(),
    "excel.tsv": written(dialect="excel-tab"),
    "unicode.txt": written(dialect="excel-tab").encode("utf-16"),
    "packed.csv.gz": gzip.compress(written().encode()),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\n"),
    "lines.json": LINES.encode("utf-16"),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lists.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(own)) for name, own in COLUMNS.items()}),
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": NAMES, "index": [0, 1, 2, 3], "data": ROWS}),
    "table.parquet": parquet(pa.table(COLUMNS)),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table([Path(name)])

    return read


def rows_of(table):
    return list(table.rows(table.columns))


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_its_rows(read, name, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHARACTERS_AT_ONCE", 7)
    table = read(name, SAVED[name])
    assert (table.columns, rows_of(table), table.row(2, ["mood"])) == (NAMES, ROWS, ["pos"])
    assert looks_like_table(Path(name))


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab ,;"\t\n', max_size=6), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(tmp_path, texts, mark):
    # With a tab and a line break, a quoted cell of a TSV can look like two whole rows.
    rows = [[text, "x"] for text in texts if mark != "\t" or not {"\t", "\n"} <= set(text)]
    rows.append(["c", "x"])
    (path := tmp_path / "t.csv").write_text(written([["text", "label"], *rows], delimiter=mark))
    assert rows_of(read_table([path], ["text", "label"])) == rows


def test_rows_know_their_lines(read):
    assert read("t.csv", SAVED["titled.csv"]).place(2) == "t.csv:7"
    assert read("t.json", SAVED["list.json"]).place(1) == "t.json:6"
    assert read("t.parquet", SAVED["table.parquet"]).place(3) == "t.parquet, row 4"


@pytest.mark.parametrize("texts", [['"good" film', '"open', "c"], ['"open', "b", 'a 12"']])
def test_quotes_in_a_tsv_of_whole_lines_are_characters(read, texts):
    table = read("t.tsv", "text\tlabel\n" + "".join(f"{text}\tpos\n" for text in texts))
    assert rows_of(table) == [[text, "pos"] for text in texts]


@pytest.mark.parametrize(
    ("content", "said", "count"),
    [
        ('text,label\na,pos\n"b,pos\nc,neg\nd 12",neg\n', "t.csv:3: a quote .* lines 3 to 5", 2),
        ("text,label\na,pos\ntext,label\nb,neg\n", "t.csv:3: repeats the header", 2),
        ("text,label\ncafé,pos\n".encode("cp1252"), "t.csv:2: is not UTF-8.*café", 1),
    ],
)
def test_what_may_be_misread_is_named(read, content, said, count):
    with pytest.warns(FrostlineWarning, match=said):
        assert len(read("t.csv", content)) == count


def test_a_table_without_a_header_or_with_one_column(read):
    table = read("t.tsv", "ham\thello\nspam\twin\nham\tbye\n")
    assert (table.columns, len(table)) == (["1", "2"], 3)
    assert rows_of(read("t.csv", 'review\nso, so\n"a, b"\nfine\n')) == [
        ["so, so"],
        ["a, b"],
        ["fine"],
    ]


def test_nested_values_and_kinds(read):
    row = {"chat": [{"role": "user"}], "n": 0.5, "image": {"bytes": b"1", "path": None}}
    table = read("t.parquet", parquet(pa.Table.from_pylist([row | {"day": date(2020, 1, 2)}])))
    assert rows_of(table) == [[*row.values(), "2020-01-02"]]
    assert list(table.kinds.values()) == ["list", "number", "image", "text"]
    assert rows_of(read("t.jsonl", '{"a": 1}\n{"b": {"c": 2}}')) == [[1, None], [None, {"c": 2}]]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("t.csv", "a,b\n1,x\n2,x,y\n", "t.csv:3: has 3 cells"),
        ("t.csv", 'a,b\n1,x\n"2,x\n3,y\n', "t.csv:3: a quote opens"),
        ("t.csv", "\n", "is empty"),
        ("t.csv", "a,b\n", "has no rows"),
        ("t.csv", b"a,b\n\x81\x40,x\n", "t.csv:2: is neither UTF-8"),
        ("t.csv", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("t.csv.gz", SAVED["packed.csv.gz"][:-9], "cut short"),
        ("t.xlsx", b"PK\3\4", "Save its sheet as CSV"),
        ("t.jsonl", LINES + "{'a': 1}\n" + LINES, "t.jsonl:5: .* not valid JSON"),
        ("t.jsonl", LINES + '"a"\n', 't.jsonl:5: "a" is no JSON object'),
        ("t.json", SAVED["list.json"][:-1], "cut short"),
        ("t.json", json.dumps({"train": RECORDS, "test": RECORDS}), "several tables: train, test"),
        ("t.jsonl", '{"a":' + "[" * 70 + "]" * 70 + "}", "t.jsonl:1: is nested"),
        ("t.parquet", SAVED["table.parquet"][:-9], "cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_damaged_table_is_refused_at_its_line(read, name, content, said):
    with pytest.raises(FormatError, match=said):
        read(name, content)


def test_a_name_that_two_columns_have_is_pointed_out(read):
    Path("t.csv").write_text("text,label,label\ngood,a,b\nbad,b,a\n")
    with pytest.warns(UserWarning, match='two columns are named "label".*"label.3"'):
        assert list(read_table([Path("t.csv")], ["text", "label"]).columns)[2] == "label.3"


def test_rows_stay_on_disk_and_have_a_limit(read):
    Path("t.csv").write_text("text,label\n" + f"{'a' * 2000},x\n" * 5000)
    tracemalloc.start()
    table = read_table([Path("t.csv")], ["text", "label"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(table) == 5000 and peak < Path("t.csv").stat().st_size / 2
    assert len(read("t.csv", f"text,label\n{'a' * 200_000},x\n").row(0, ["text"])[0]) == 200_000
    with pytest.raises(FormatError, match=r"t\.csv:2: this row has more than 16 MB"):
        read("t.csv", f"text,label\n{'a' * 2**24},x\n")
