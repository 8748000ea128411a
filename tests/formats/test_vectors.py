"""Files that other programs wrote come in exactly, and ours are read back by those programs."""

import gzip
import json
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import embertier as et
from embertier.formats.batches import Export, Reading
from embertier.formats.text import Hints
from embertier.formats.vectors import export_file, import_file
from tests.expected import EDGE_KEYS, assert_holds, assert_same_bits, fill, rows_for

ROWS = np.array([[0.5, -1.25, 3], [2, 0.125, -4.5], [1.5, 8, 0.75]], np.float32)
KEYS, NUMBERS = [7, -1, 2**63 - 1], [0, 1, 2]
WORDS = ["007", 'a "b", c', "=1+1", "é√😀", "nan", "x\ny", "x\r\ny", " pad "]


@pytest.fixture
def store(path):
    with et.open(path, ram="4MiB") as store:
        yield store


def load(store, file, name="t", **options):
    import_file(store, file, Reading(name, **options), None, lambda _: None)
    return store[name]


def save(table, file, as_hashes=False):
    export_file(Export(table, as_hashes, lambda _: None), file)
    return file


def assert_is(table, keys, rows=ROWS):
    assert (len(table), table.key_type) == (len(keys), type(keys[0]).__name__)
    assert_same_bits(table.lookup(keys), rows)


@pytest.mark.parametrize(
    "name",
    [
        "a.npy",
        "a.NPZ",
        "a.parquet",
        "a.arrow",
        "a.csv",
        "a.tsv.gz",
        "a.safetensors",
        "a.pt",
        "a.txt",
        "a.vec.zst",
        "hps",
    ],
)
@pytest.mark.parametrize(
    ("keys", "dim"),
    [(EDGE_KEYS, 5), ([3], 2), (range(70_000), 1), (range(5, 30), 4096)],
    ids=["edges", "one row", "many rows", "wide"],
)
def test_an_export_imports_as_the_same_table(store, tmp_path, name, keys, dim):
    table = fill(store, "source", np.array(keys), dim)
    assert_holds(load(store, save(table, tmp_path / name)), keys)


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet", "csv", "tsv", "safetensors", "pt"])
def test_an_export_keeps_string_keys(store, tmp_path, suffix):
    rows = rows_for(et.hash_keys(WORDS), 3)
    store.create_table("source", 3, key_type="str").upsert(WORDS, rows)
    table = load(store, save(store["source"], tmp_path / f"a.{suffix}"))
    assert_is(table, WORDS, rows)
    assert table.ids(WORDS) == WORDS


def test_other_programs_read_the_exports(store, tmp_path):
    store.create_table("t", 3).upsert(NUMBERS, ROWS)

    def saved(name):
        return save(store["t"], tmp_path / name)

    assert_same_bits(np.load(saved("a.npy")), ROWS)
    assert_same_bits(np.fromfile(saved("a.fvecs"), "f4").reshape(3, 4)[:, 1:], ROWS)
    assert saved("a.fbin").read_bytes() == np.array([3, 3], "<u4").tobytes() + ROWS.tobytes()
    assert_same_bits(np.fromfile(saved("hps") / "emb_vector", "f4").reshape(3, 3), ROWS)
    assert saved("a.csv").read_text().splitlines()[:2] == ["key,v0,v1,v2", "0,0.5,-1.25,3"]
    assert saved("a.vec").read_text().splitlines()[:2] == ["3 3", "0 0.5 -1.25 3"]
    for found in (
        np.load(saved("a.npz")),
        safetensors.numpy.load_file(saved("a.safetensors")),
        torch.load(saved("a.pt"), weights_only=True),
        pq.read_table(saved("a.parquet")).to_pydict(),
    ):
        assert [np.asarray(found[n]).tolist() for n in ("key", "row")] == [NUMBERS, ROWS.tolist()]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("a.fvecs", [5], "no place for keys"),
        ("a.txt", ["two words"], "not one word"),
        ("hps", ["a"], "--key-type int"),
        ("a.xlsx", [5], "format"),
    ],
)
def test_a_failed_export_leaves_nothing(store, tmp_path, name, keys, message):
    store.create_table("t", 3, key_type=type(keys[0]).__name__).upsert(keys, ROWS[:1])
    with pytest.raises(ValueError, match=message):
        save(store["t"], tmp_path / name)
    assert [entry.name for entry in tmp_path.iterdir()] == ["store"]


def parquet(**columns):
    return lambda file: pq.write_table(pa.table(columns), file)


def spark_parts(folder):
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    for i, key in enumerate(KEYS):
        parquet(id=[key], features=[ROWS[i].tolist()])(folder / f"part-{i}.snappy.parquet")


TENSOR = torch.from_numpy(ROWS)
BINARY = {
    "float64.npy": (lambda f: np.save(f, ROWS.astype(">f8")), NUMBERS),
    "fortran.npy": (lambda f: np.save(f, np.asfortranarray(ROWS)), NUMBERS),
    "plain.npz": (lambda f: np.savez_compressed(f, np.asfortranarray(ROWS)), NUMBERS),
    "named.npz": (lambda f: np.savez(f, item_ids=KEYS, vectors=ROWS, counts=[1, 1, 1]), KEYS),
    "bytes.npz": (lambda f: np.savez(f, vocab=[b"a", b"b", b"c"], e=ROWS), list("abc")),
    "lists.parquet": (parquet(title=list("abc"), ID=KEYS, e=ROWS.tolist()), KEYS),
    "wide.parquet": (parquet(a=ROWS[:, 0], b=ROWS[:, 1], c=ROWS[:, 2], key=KEYS), KEYS),
    "keyless.parquet": (parquet(e=ROWS.tolist()), NUMBERS),
    "spark.parquet": (spark_parts, KEYS),
    "bfloat16.safetensors": (
        lambda f: safetensors.torch.save_file({"w": TENSOR.bfloat16(), "b": TENSOR[0]}, f),
        NUMBERS,
    ),
    "tensor.pt": (lambda f: torch.save(torch.nn.Parameter(TENSOR.half()), f), NUMBERS),
    "vocabulary.pt": (lambda f: torch.save(({"b": 1, "a": 0, "c": 2}, TENSOR), f), list("abc")),
    "tuple.pt": (lambda f: torch.save({"ids": tuple("abc"), "e": TENSOR}, f), list("abc")),
    "by-row.pt": (lambda f: torch.save(({1: "b", 0: "a", 2: "c"}, TENSOR), f), list("abc")),
    "column.npz": (lambda f: np.savez(f, e=ROWS, ids=np.array(KEYS)[:, None]), KEYS),
    "decimal.parquet": (parquet(id=list(map(Decimal, KEYS)), e=ROWS.tolist()), KEYS),
    "checkpoint.pth": (
        lambda f: torch.save({"model": {"bags.t.weight": TENSOR, "bags.u.weight": -TENSOR}}, f),
        NUMBERS,
    ),
}


@pytest.mark.parametrize("name", BINARY)
def test_binary_files_as_programs_write_them(store, tmp_path, name):
    write, keys = BINARY[name]
    write(tmp_path / name)
    assert_is(load(store, tmp_path / name), keys)


def by_column(index):
    return {
        name: dict(zip(index, ROWS[:, i].tolist(), strict=True)) for i, name in enumerate("xyz")
    }


BODY = "7,0.5,-1.25,3\n-1,2,0.125,-4.5\n9223372036854775807,1.5,8,0.75\n"
CLEAN, BARE = "key,v0,v1,v2\n" + BODY, "0.5,-1.25,3\n2,0.125,-4.5\n1.5,8,0.75\n"
SPACED = BODY.replace(",", " ")
TEXT = {
    "tabs": (CLEAN.replace(",", "\t"), KEYS),
    "semicolons and decimal commas": (CLEAN.replace(",", ";").replace(".", ","), KEYS),
    "pipes": (CLEAN.replace(",", "|"), KEYS),
    "padded": (CLEAN.replace(",", " , "), KEYS),
    "a BOM and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), KEYS),
    "upper case": (CLEAN.upper(), KEYS),
    "titles": ("Item vectors, March\nRun 7,,,\n\n" + CLEAN, KEYS),
    "empty rows": (CLEAN.replace("\n", "\n\n,,,\n \n"), KEYS),
    "trailing separators": (CLEAN.replace("\n", ",\n"), KEYS),
    "quoted": ('"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1], KEYS),
    "no final newline": (CLEAN[:-1], KEYS),
    "pandas with an index": (",0,1,2\n" + BODY, KEYS),
    "pandas with a key": ("item_id,0,1,2\n" + BODY, KEYS),
    "pandas with neither": ("0,1,2\n0.5,-1.25,3.0\n2.0,0.125,-4.5\n1.5,8.0,0.75\n", NUMBERS),
    "an index beside the key": (",key,a,b,c\n0," + BODY[:-1].replace("\n", "\n1,"), KEYS),
    "no keys": (BARE, NUMBERS),
    "no keys, a header": ("x,y,z\n" + BARE, NUMBERS),
    "unsigned keys": (CLEAN.replace("\n-1,", f"\n{2**64 - 1},"), KEYS),
    "keys saved as floats": (CLEAN.replace("\n7,", "\n7.0,"), KEYS),
    "leading zeros": (CLEAN.replace("\n7,", "\n007,"), ["007", "-1", str(KEYS[2])]),
    "lists": ('id,e\na,"[0.5, -1.25, 3]"\nb,"[2 0.125\n -4.5]"\nc,"{1.5,8,0.75}"\n', list("abc")),
    "lists with pipes": ("id,e\na,0.5|-1.25|3\nb,2|0.125|-4.5\nc,1.5|8|0.75\n", list("abc")),
    "tabs and decimal commas": (CLEAN.replace(",", "\t").replace(".", ","), KEYS),
    "columns sorted by name": ("d_1,d_10,d_2\n0.5,3,-1.25\n2,-4.5,0.125\n1.5,0.75,8\n", NUMBERS),
    "padded strings": (
        "id, x, y, z\n a , 0.5, -1.25, 3\nb,2,0.125,-4.5\nc,1.5,8,0.75",
        list("abc"),
    ),
    "pandas with any name": (
        "asin,0,1,2\n" + BODY.replace("\n-1", "\nB"),
        ["7", "B", str(KEYS[2])],
    ),
    "pandas with no index label": (
        "0,1,2\na,0.5,-1.25,3.0\nb,2.0,0.125,-4.5\nc,1.5,8.0,0.75",
        list("abc"),
    ),
    "two files joined": (CLEAN.replace("\n-1,", "\nkey,v0,v1,v2\n-1,"), KEYS),
    "bare lists": ("id,e\n0,0.5 -1.25 3\n1,2 0.125 -4.5\n2,1.5 8 0.75\n", NUMBERS),
    "lists of NumPy numbers": ("e\n" + "".join(f'"{list(row)}"\n' for row in ROWS), NUMBERS),
    "a count beside the values": ("key,v0,v1,v2,n\n" + BODY.replace("\n", ",9\n"), KEYS),
    "GloVe": ('" 0.5 -1.25 3\n. . . 2 0.125 -4.5\n, 1.5 8 0.75\n', ['"', ". . .", ","]),
    "word2vec": ("3 3\n" + SPACED.replace("\n", " \n"), KEYS),
    "spaces and a header": ("key v0 v1 v2\n" + SPACED, KEYS),
    "spaces and decimal commas": (
        "a 0,5 -1,25 3\nb 2 0,125 -4,5\nc 1,5 8 0,75\n",
        list("abc"),
    ),
    "word2vec with titles": (
        "3 3\nLow Tide 0.5 -1.25 3\nWeb 2.0 2 0.125 -4.5\n  1.5 8 0.75\n",
        ["Low Tide", "Web 2.0", " "],
    ),
    "two colons": (CLEAN.replace(",", "::"), KEYS),
    "a usual name beside a title": (
        "title,productId,f0,f1,f2\n" + "".join(f"t,{line}\n" for line in BODY.split()),
        KEYS,
    ),
    "RecBole": (
        "iid:token\te:float_seq\n0\t0.5 -1.25 3\n1\t2 0.125 -4.5\n2\t1.5 8 0.75\n",
        NUMBERS,
    ),
    "JSON lines": (
        "".join(f'{{"id": {k}, "e": {row}}}\n' for k, row in zip(KEYS, ROWS.tolist(), strict=True)),
        KEYS,
    ),
    "a JSON object": (json.dumps(dict(zip("abc", ROWS.tolist(), strict=True))), list("abc")),
    "pandas' JSON": (json.dumps({"item_id": dict(enumerate(KEYS))} | by_column(NUMBERS)), KEYS),
    "pandas' JSON with lists": (
        json.dumps({"item_id": dict(enumerate(KEYS)), "e": dict(enumerate(ROWS.tolist()))}),
        KEYS,
    ),
    "unsigned keys in JSON": (
        "".join(
            f'{{"id": {key % 2**64}, "e": {row}}}\n'
            for key, row in zip(KEYS, ROWS.tolist(), strict=True)
        ),
        KEYS,
    ),
    "Spark's JSON": (
        '{"e": {"type": 1, "values": [0.5, -1.25, 3]}}\n'
        '{"e": {"type": 0, "size": 3, "indices": [0, 1, 2], "values": [2, 0.125, -4.5]}}\n'
        '{"e": {"type": 1, "values": [1.5, 8, 0.75]}}\n',
        NUMBERS,
    ),
    "psql": (" id | x | y | z\n----+---+---+---\n" + BODY.replace(",", " | ") + "(3 rows)\n", KEYS),
    "a title as wide as the header": ("Vectors of our items\nkey 0 1 2\n" + SPACED, KEYS),
    **{
        f"a first word of {word}": (word + SPACED[1:], [word, "-1", str(KEYS[2])])
        for word in ("{}", '{"a')
    },
    "aligned values": ("".join(f"{a:8.3f} {b:8.3f} {c:8.3f}\n" for a, b, c in ROWS), NUMBERS),
    **{
        f"the mark {mark} in every word": (
            "3 3\n" + "".join(f"w{mark}{line}\n" for line in SPACED.splitlines()),
            [f"w{mark}{key}" for key in KEYS],
        )
        for mark in ("|N", ",_", "::x", ";x")
    },
    **{
        f"a first key of {word}": (word + BODY[1:], [word, "-1", str(KEYS[2])])
        for word in ("ARROW1", "PAR1")
    },
    "a row above the header": ("Items,Values,Values,\n" + CLEAN.replace("key", "ID"), KEYS),
    "decimal commas in one column": (
        "id\tx\ty\tz\n0\t5e-1\t-1,25\t3\n1\t2\t0,125\t-45e-1\n2\t15e-1\t8\t75e-2\n",
        NUMBERS,
    ),
    "a stray quote beside the values": (
        "key,v0,v1,v2,title\n" + BODY.replace("\n", ',"Slim" Pickaxe\n'),
        KEYS,
    ),
    "a number among the names": ("key,x,y,2024\n" + BODY, KEYS),
    "a footer": (CLEAN + "(3 rows)\n", KEYS),
    "numpy.savetxt": ("".join(f"{a:e} {b:e} {c:e}\n" for a, b, c in ROWS), NUMBERS),
}


@pytest.mark.parametrize("case", TEXT)
def test_text_as_people_save_it(store, tmp_path, case):
    text, keys = TEXT[case]
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert_is(load(store, tmp_path / "a.csv"), keys)


def test_flags_settle_what_a_file_leaves_open(store, tmp_path):
    (tmp_path / "a.data").write_text("a\t1,2\nb\t3,4\n", "utf-16")
    with pytest.raises(et.Error, match="--format 'xls' is unknown here; give one of csv, tsv"):
        load(store, tmp_path / "a.data", hints=Hints("xls"))
    table = load(store, tmp_path / "a.data", hints=Hints("tsv", "utf-16"), tensor="column1")
    assert_is(table, ["a", "b"], [[1, 2], [3, 4]])


def test_a_flag_says_which_names_of_a_json_object_are_keys(store, tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps(by_column([10, 20, 30])))
    with pytest.raises(et.Error, match=r"--key-column outer.* --key-column inner"):
        load(store, file)
    assert_is(load(store, file, key_column="inner"), [10, 20, 30])
    assert_is(load(store, file, "u", key_column="outer"), list("xyz"), ROWS.T)


@pytest.mark.parametrize("write", [parquet(id=KEYS, e=ROWS.tolist()), None])
def test_first_bytes_tell_a_format_that_the_name_does_not(store, tmp_path, write):
    (write or text(TEXT["JSON lines"][0]))(tmp_path / "part-0000")
    assert_is(load(store, tmp_path / "part-0000"), KEYS)


def test_a_format_with_another_separator_is_refused(store, tmp_path):
    (tmp_path / "a.csv").write_text("id;x;y\n1;0,5;1,25\n")
    with pytest.raises(et.Error, match="cut at semicolons; pass --format txt"):
        load(store, tmp_path / "a.csv", hints=Hints("tsv"))


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", b"0,1,2\n0.5,1,2.0\n2.0,3,4.5\n", "if it is a header"),
        ("a.txt", b"a 0.5\nb 1.5 2.5 3.5\nc 1.5 2.5 4.5\n", "may be a short row"),
        ("a.bin", b"1 3\na " + ROWS[0].tobytes(), "as binary word2vec"),
        ("a.bin", b"\3\0\0\0" * 2 + ROWS.tobytes(), "big-ann's rows, taking the values for float"),
    ],
)
def test_a_reading_that_is_not_the_only_one_is_told(store, tmp_path, name, content, note):
    (tmp_path / name).write_bytes(content)
    told = []
    load(store, tmp_path / name, hints=Hints(tell=told.append))
    assert note in told[0]


def test_a_total_among_string_keys_is_pointed_out(store, tmp_path):
    (tmp_path / "a.csv").write_text("id,v0,v1\na,0.5,1.5\nTotal,0.5,1.5\n")
    told = []
    assert len(load(store, tmp_path / "a.csv", hints=Hints(tell=told.append))) == 2
    assert told[-1].endswith("is read as data, though 'Total' may be a summary.")


def test_a_string_late_in_the_file_makes_all_keys_strings(store, tmp_path):
    lines = ["id,v0,v1,rating", *(f"{key},0.5,0.5,4.5" for key in [*range(200_000), "last"])]
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    table = load(store, tmp_path / "a.csv.gz", notes=(notes := []))
    assert (len(table), table.ids(["0", "last"])) == (200_001, ["0", "last"])
    assert notes == ["The rows include 'rating', though the other values are numbered."]


def test_ids_are_read_as_an_existing_tables_type(store, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    store.create_table("t", 3, key_type="str")
    assert_is(load(store, tmp_path / "a.csv"), list(map(str, KEYS)))
    np.savez(tmp_path / "a.npz", key=list(map(str, KEYS)), row=ROWS)
    store.create_table("u", 3)
    assert_is(load(store, tmp_path / "a.npz", "u"), KEYS)


def flipped(file):
    pq.write_table(pa.table({"e": ROWS.tolist()}), file, compression=None, write_page_checksum=True)
    file.write_bytes(file.read_bytes().replace(ROWS[0].astype("f8").tobytes(), bytes(24)))


def text(content):
    return lambda file: file.write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )


def cut(write):
    return lambda file: (write(file), file.write_bytes(file.read_bytes()[:-9]))


class Trap:
    def __reduce__(self):
        return pytest.exit, ("a file's code was run",)


IDS_FIRST = np.c_[np.arange(100, 110), rows_for(np.arange(10), 3)]
BAD = {
    "empty.csv": (text(""), "empty"),
    "header.csv": (text("key,v0\n"), "no rows"),
    "word.csv": (text(CLEAN.replace("0.125", "n/a")), "row 2, column 'v1': 'n/a' is no number"),
    "first.csv": (text(CLEAN.replace("0.5", "")), "row 1, column 'v0'"),
    "short.csv": (text(CLEAN.replace(",-4.5", "")), "line 3 has 3 cells, not 4"),
    "nan.csv": (text(CLEAN.replace("8,", "NaN,")), "row 3 .* NaN"),
    "keyless.csv": (text(CLEAN.replace("\n-1,", "\n,")), "row 2, .* empty"),
    "rounded.csv": (text(CLEAN.replace(str(KEYS[2]), "9.22E+18")), "rounded"),
    "grouped.csv": (text('key,a,b\n"1,001",-0.5,0.2\n"1,002",0.3,-0.4\n'), "'1,001' .* formatted"),
    "dotted.csv": (text("key;a;b\n1.001;-0,5;0,2\n1.002;0,3;-0,4\n"), "'1.001' .* formatted"),
    "mixed.csv": (text("key;a;b\n1;2.975;0,2\n2;5,5;-0,4\n"), "thousands or decimals"),
    "quotes.tsv": (text('a\t0.1\n"\t0.3\nb\t0.5\n"\t0.7\n'), "line 2 has a quote"),
    "late.tsv": (
        text("".join(f"w{i}\t0.1\n" for i in range(300)) + '"\t0.3\nb\t0.5\n"\t0.7\n'),
        "line 301 has a quote",
    ),
    "gap.csv": (text("key,v0,v1,v2\n1,NA,0.2,0.3\n2,NA,0.4,0.5\n"), "'v0': 'NA' is no number"),
    "elided.csv": (text("id,e\n1,[0.1 0.2 ... 0.3]\n"), "cut short"),
    "total.csv": (text(CLEAN + "Total,4,6.875,-0.75\n"), "row 4, .* summary"),
    "last-total.csv": (text(CLEAN + "Total,4,6.875,-0.75"), "row 4, .* summary"),
    "beside.csv": (
        text("title,ref,x,y\na,701,0.1,0.2\nb,702,0.3,0.4\n"),
        "'title', 'ref' could be",
    ),
    "pair.tsv": (text("a\t1,2\nb\t3,4\n"), "'1,2' may be one number or two.* --tensor"),
    "brackets.csv": (text("id,x,y\na,(0.5),1.5\nb,(0.25),(2)\n"), r"'\(0.5\)' is no number"),
    "minus.csv": (text("id,x,y\na,\u22120.5,\u22121\n"), "'\u22120.5' is no number"),
    "ledger.csv": (text("id,x\na,0.5-\nb,1.5-\n"), "'0.5-' is no number"),
    "names.jsonl": (text("".join(f'{{"w{i}": [0.5]}}\n' for i in range(5000))), "5,000 different"),
    "ragged.jsonl": (text('{"e": [1, 2]}\n{"e": [1]}\n'), "row 2, .* expected 2 values"),
    "columns.json": (text('{"item_id": [10, 20], "x": [0.5, 1.5]}'), "lie under item_id, x"),
    "sparse.csv": (text('id,e\n1,"(4,[0,3],[0.5,0.25])"\n'), "row 1, .* sparse vector"),
    "some-sparse.csv": (text('id,e\n1,"[1.0,2.0,3.0]"\n2,"(3,[2],[9.0])"\n'), "row 2, .* sparse"),
    "short-first.csv": (text("a,0.5\nb,1.5,2.5,3.5\nc,1.5,2.5,4.5\n"), "short first row"),
    "binary.w2v": (text(b"1 3\na " + ROWS[0].tobytes()), "--format bin"),
    "neighbours.bin": (text(np.int32([2, 2, 0, 1, 2, 3]).tobytes()), "int32"),
    "no-ids.csv": (text("id,x\n,0.5\n,1.5\n"), "row 1, .* empty"),
    "sku.csv": (text(",sku,e0,e1\n0,101,0.1,0.2\n1,205,0.3,0.4\n"), "'sku' holds whole numbers"),
    "title.csv": (text("title,e0,e1\nUp,0.1,0.2\nUp,0.3,0.4\n"), "repeat in the column 'title'"),
    "savetxt.csv": (lambda f: np.savetxt(f, IDS_FIRST, delimiter=","), "--key-column 0"),
    "savetxt.txt": (lambda f: np.savetxt(f, IDS_FIRST), "--key-column 0"),
    "labels.npz": (lambda f: np.savez(f, e=ROWS, labels=[0, 1, 2]), "'labels' may hold the keys"),
    "users.npz": (lambda f: np.savez(f, user_ids=KEYS, user=ROWS, t=ROWS), "'user_ids' may hold"),
    "ambiguous.csv": (text(BODY), "--key-column 0 or --key-column none"),
    "two-ids.csv": (text("user_id,item_id,v\n1,2,0.5\n"), "name one with --key-column"),
    "latin.csv": (text("key,v\ncafé,1\n".encode("latin-1")), "UTF-8"),
    "long-line.csv": (text("1," * 600_000), "longer than 1 MiB"),
    "short.txt": (text("a 1.5 2.5\nb 1.5\nc 1.5 2.5\n"), "line 2: expected 2 values"),
    "long.txt": (text("a 1.5 2.5\nb 1.5 2.5 3.5\nc 1.5 2.5\n"), "line 2: expected 2 values"),
    "cut.vec": (text("4 3\n" + SPACED), "announces 4 rows"),
    "cut.npy": (cut(lambda f: np.save(f, ROWS)), "cut short"),
    "cut.npz": (cut(lambda f: np.savez(f, ROWS)), "cut short"),
    "cut.fvecs": (text(b"\2\0\0\0" + bytes(9)), "cut short"),
    "cut.pt": (cut(lambda f: torch.save(TENSOR, f)), "cut short"),
    "cut.parquet": (cut(parquet(e=ROWS.tolist())), "Parquet"),
    "cut.safetensors": (cut(lambda f: safetensors.numpy.save_file({"w": ROWS}, f)), "cut short"),
    "flat.npy": (lambda f: np.save(f, ROWS[0]), r"matrix .* \(3,\)"),
    "bool.npy": (lambda f: np.save(f, ROWS > 0), "of bool"),
    "deep.npz": (lambda f: np.savez(f, t=ROWS[:, None], u=ROWS), r"'t' is \(3, 1, 3\)"),
    "float8.safetensors": (
        lambda f: safetensors.torch.save_file({"t": TENSOR.to(torch.float8_e5m2), "u": TENSOR}, f),
        "'t' .* F8_E5M2",
    ),
    "meta.pt": (lambda f: torch.save({"t": TENSOR.to("meta"), "u": TENSOR}, f), "no data"),
    "padded.pt": (lambda f: torch.save({"v": {"a": 1, "b": 2}, "e": TENSOR}, f), "'v' may hold"),
    "float-ids.npz": (lambda f: np.savez(f, item_ids=ROWS[0], e=ROWS), "'item_ids' may hold"),
    "regrouped": (
        lambda f: pq.write_to_dataset(pa.table({"e": ROWS.tolist(), "d": [0, 1, 0]}), f, ["d"]),
        "regrouped into folders such as d=0",
    ),
    "flipped.parquet": (flipped, "checksum"),
    "wide.npy": (lambda f: np.save(f, np.zeros((1, 4097))), "4096"),
    "two.npz": (lambda f: np.savez(f, a=ROWS, b=ROWS), "--tensor"),
    "keys.npz": (lambda f: np.savez(f, key=[1, 2], row=ROWS), "3 rows, but 2 keys"),
    "floats.parquet": (parquet(key=[1.0], e=[[1.0]]), "integers"),
    "null.parquet": (parquet(key=[1, None], e=[[1.0], [2.0]]), "row 2, column 'key' is null"),
    "ragged.parquet": (parquet(e=[[1.0], [2.0, 3.0]]), "row 2, .* expected 1 values"),
    "trap.npy": (lambda f: np.save(f, np.array([[Trap()]])), "unpickling"),
    "trap.npz": (lambda f: np.savez(f, key=np.array([Trap()]), row=ROWS[:1]), "unpickling"),
    "trap.pt": (lambda f: torch.save({"w": TENSOR, "x": Trap()}, f), "unpickling"),
    "trap.pkl": (text(pickle.dumps(Trap())), "format"),
    "absent.npy": (lambda _: None, "No such file"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_a_message_that_names_it_and_the_cause(store, tmp_path, name):
    write, message = BAD[name]
    write(tmp_path / name)
    with pytest.raises(et.Error, match=f"{name}: .*{message}"):
        load(store, tmp_path / name)


@pytest.mark.parametrize("delimiter", ", ")
def test_whole_values_that_numpy_saved_are_no_keys(store, tmp_path, delimiter):
    rows = np.arange(40.0).reshape(10, 4)
    np.savetxt(tmp_path / "a.txt", rows, delimiter=delimiter)
    assert_is(load(store, tmp_path / "a.txt"), range(10), rows)


@pytest.mark.parametrize("delimiter", ", ")
def test_keys_that_numpy_saved_as_floats(store, tmp_path, delimiter):
    np.savetxt(tmp_path / "a.txt", IDS_FIRST, delimiter=delimiter)
    assert_is(load(store, tmp_path / "a.txt", key_column="0"), range(100, 110), IDS_FIRST[:, 1:])


@pytest.mark.parametrize("name", [None, "sku"])
@pytest.mark.parametrize("index", [range(101, 107, 2), KEYS, list("abc")], ids=str)
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_pandas_index_is_the_key(store, tmp_path, suffix, index, name):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(ROWS, pandas.Index(index, name=name), ["e0", "e1", "e2"])
    getattr(frame, f"to_{suffix}")(tmp_path / f"a.{suffix}")
    unmarked = suffix == "csv" and name and index != list("abc")
    assert_is(load(store, tmp_path / f"a.{suffix}", key_column=name if unmarked else None), index)


@pytest.mark.parametrize(("keys", "name"), [(range(12), None), (range(100, 112), "item_id")])
def test_parts_go_by_number_and_keep_their_pandas_index(store, tmp_path, keys, name):
    pandas, rows = pytest.importorskip("pandas"), rows_for(np.arange(12), 3)
    frame = pandas.DataFrame({"e": list(rows)}, pandas.Index(keys, name=name))
    (folder := tmp_path / "parts").mkdir()
    frame[:0].to_parquet(folder / "empty.parquet")
    for i in range(12):
        frame[i : i + 1].to_parquet(folder / f"part-{i}.parquet")
    assert_is(load(store, folder), keys, rows)


def test_real_files(store, data):
    file = data("vectors/sift-dataset-5k.tsv")
    sift = np.loadtxt(file)
    assert_is(
        load(store, file, "sift", key_column="-1"), sift[:, -1].astype(int).tolist(), sift[:, :-1]
    )
    file = data("vectors/siftsmall_query.fvecs")
    assert_is(
        load(store, file, "query"), range(100), np.fromfile(file, "f4").reshape(100, -1)[:, 1:]
    )
    file = data("vectors/test_glove.txt")
    lines = [line.split(" ") for line in file.read_text().splitlines()]
    assert_is(
        load(store, file, "glove"), [f[0] for f in lines], [list(map(float, f[1:])) for f in lines]
    )
