"""The reader of text by itself: against Python's csv module, and under random damage."""

import csv
import gzip
import io
import random
from contextlib import suppress

import pytest

import embertier as et
from embertier.formats import json_rows, text
from embertier.formats.click_schema import Roles, infer
from embertier.formats.clicks import ClickLog
from embertier.formats.interactions import Columns, read_interactions
from embertier.formats.items import read_items
from embertier.formats.tabular import TableFile
from embertier.formats.text import Hints
from embertier.formats.traces import read_trace
from embertier.formats.vectors import read_rows


def rows_of(path, **hints):
    blocks = TableFile(path, ["id"], Hints(**hints)).blocks()
    return [
        (int(line), *cells)
        for columns, lines in blocks
        for line, *cells in zip(lines, *(column.to_pylist() for column in columns), strict=True)
    ]


@pytest.mark.parametrize("block", [13, 200, 1 << 20])
@pytest.mark.parametrize("separator", ",;|")
def test_what_csv_writes_comes_back_with_its_lines(tmp_path, monkeypatch, separator, block):
    """Small blocks are mostly regular, and go to Arrow's reader; the large one is not."""
    monkeypatch.setattr(text, "_BLOCK", block)
    rng, file, expected = random.Random(block), io.StringIO(), []
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    writer.writerow(["id", "a", "b"])
    pieces = ["x", "é", "1", "a b", separator, '"', '""', "\\"] + ["\n", "x"] * (separator != "|")
    for number in range(120):
        cells = ["".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(rng.randrange(3))]
        expected.append((file.getvalue().count("\n") + 1, *[str(number), *cells, "", ""][:3]))
        writer.writerow([number, *cells])
        file.write("\n" * (rng.random() < 0.05))
    (tmp_path / "a.txt").write_text(file.getvalue(), "utf-8")
    assert rows_of(tmp_path / "a.txt") == expected


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ('id\tname\n1\t"Slim" Pickaxe\n2\tx\n', ['"Slim" Pickaxe', "x"]),
        ('id\tname\n1\t"Open\n2\t"Shut" up\n', ['"Open', '"Shut" up']),
        ('id\tname\n1\t"a ""b"""\n2\t7" single\n', ['a "b"', '7" single']),
        ('id::name\n1::"Up" Again, The\n2::a|b\n', ['"Up" Again, The', "a|b"]),
        ('id;name\n1;"The \\"Oak\\""\n2;"C:\\"\n', ['The "Oak"', "C:\\"]),
        ('id , name\n1 , " a, b " \n2 ,  c \n', [" a, b ", "c"]),
        ("id  name\n 1  a\n22  b\n", ["a", "b"]),
        ("id,name\n1,a\n2,b\nTotal,2\n\nChecked by Ann\n", ["a", "b"]),
        ("id,name\n1,a\nMean Girls,b\n2,c\n3,d\nTotal Recall,e\n", list("abcde")),
        ("id,name\nUp,a\nEnd of Days,\nTotal,\n(2 rows)\nHeat,b\n", ["a", "", "", "b"]),
        ('id name\n1 "Oak, The"\n2 "Elm, An"\n', ["Oak, The", "Elm, An"]),
        ('id,name\n1,name\n\ufeff"id",name\n2,b\n', ["name", "b"]),
        ("2\n40\n1\ta\n2\tb\n", ["a", "b"]),
        ("ann,a\nann,b\n", ["a", "b"]),
    ],
)
def test_quotes_padding_and_lines_that_are_no_rows(tmp_path, content, cells):
    (tmp_path / "a.txt").write_text(content)
    assert [row[2] for row in rows_of(tmp_path / "a.txt")] == cells


def test_the_end_of_a_block_is_not_the_end_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 20)
    (tmp_path / "a.txt").write_text("id,name\n" + "End of Days,\n" * 9 + "Up,a\n")
    assert len(rows_of(tmp_path / "a.txt")) == 10


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "gb18030"])
def test_an_encoding_is_never_guessed(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("id,name\n1,Tin\n2,Café\n", encoding)
    line = 1 if "16" in encoding else 3
    with pytest.raises(et.Error, match=rf"a\.csv: line {line} is not UTF-8 .* --encoding"):
        rows_of(tmp_path / "a.csv")
    assert rows_of(tmp_path / "a.csv", encoding=encoding) == [(2, "1", "Tin"), (3, "2", "Café")]


@pytest.mark.parametrize(
    ("row", "tail", "message"),
    [
        ("w{} 0.5 0.25\n", b"1" * (1 << 21), "line 301 is longer than 1 MiB"),
        ("w{},0.5,0.25\n", b"1" * (1 << 20) + b"\n", "line 301 is longer than 1 MiB"),
        ('{{"id": {}, "e": [0.5]}}\n', b" " * (1 << 21), "line 301 is longer than 1 MiB"),
        ("w{},0.5,0.25\n", b'"' + b"x\n" * (1 << 21), "line 301 has a quote that never closes"),
        ("w{} 0.5 0.25\n", bytes(99), "line 301 is not UTF-8"),
    ],
    ids=["words", "table", "JSON", "quote", "zeros"],
)
def test_the_limits_hold_on_every_line(tmp_path, monkeypatch, row, tail, message):
    monkeypatch.setattr(json_rows, "_MAX_LINE", 1 << 20)
    content = "".join(map(row.format, range(300))).encode() + tail
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(content, 1))
    with pytest.raises(et.Error, match=message):
        read_rows(tmp_path / "a.txt.gz", 10**6)


def clicks(path):
    return list(ClickLog([path], infer(TableFile(path, ["label"]), Roles()), True).batches(9))


READERS = [
    clicks,
    lambda path: read_rows(path, 99),
    lambda path: read_interactions([path], Columns()),
    lambda path: read_items(path, "int", None),
    lambda path: list(read_trace(path, "int", 9)),
]
SAMPLES = [
    'label,user,item,price,time\n1,7,"a, b",0.5,2024-05-31\n0,8,c|d,,2024-06-01\n',
    "key\tv0\tv1\n1\t0.5\t1.5\n2\t2.5\t-1\n",
    'id;e\n1;"[0.5, 1]"\n2;"[2, 3.5]"\n',
    "2 2\na 0.5 1.5\nb c 2.5 1\n",
    "1 10 20 30\n2 10 30\n",
    "1::10::5::1700000000\n0::20::4::1700000001\n",
    '{"y": 1, "user": 7, "item": 1, "e": [0.5]}\n{"y": 0, "user": 7, "item": 2, "e": [1]}\n',
    '{"1": {"tags": ["a"], "day": "31.05.2024"}, "2": {"tags": [], "day": null}}',
]
DAMAGE = [*'",;|\t \n\r\0[]{}:^\\-.0é\ufeff', "::", '""', "nan", "1e999", "9" * 30, "null", "Total"]


@pytest.mark.parametrize("sample", range(len(SAMPLES)))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, sample):
    rng, path, read_some = random.Random(sample), tmp_path / "a.txt", False
    for turn in range(20):
        content = SAMPLES[sample]
        for _ in range(turn % 4):
            at = rng.randrange(len(content) + 1)
            content = content[:at] + rng.choice(DAMAGE) + content[at + rng.choice([0, 1, 3, 40]) :]
        path.write_bytes(content.encode())
        for read in READERS:
            with suppress(et.Error):
                read(path)
                read_some = True
    assert read_some


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["1", "1,", " ", ',"', '\\"', "[", "1 ", "\n"])
def test_a_long_run_of_one_piece_takes_linear_time(tmp_path, piece):
    """At this length, a quadratic pattern takes minutes."""
    for start in ("key,v0\n", "", '{"id": 1, "e": '):
        (tmp_path / "a.txt").write_text(start + piece * (100_000 // len(piece)) + "x,0.5\n")
        refused = 0
        for read in READERS:
            try:
                read(tmp_path / "a.txt")
            except et.Error:
                refused += 1
        assert refused
