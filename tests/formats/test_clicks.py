import bz2
import gzip
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embertier as et
from embertier.formats import ids as id_rules
from embertier.formats import text as text_rules
from embertier.formats.click_schema import CRITEO, LABEL_NAMES, Roles, Schema, infer
from embertier.formats.clicks import ClickLog
from embertier.formats.tabular import TableFile, files_in

CLEAN = """user,price,label,tags,item
7,1.5,1,a|b,x y
007,,0,,18446744073709551616
-3,2.25,0,c,
9223372036854775807,-4.0,1,4|a,é
"""


def read(*paths, like=None, labels=True, size=10**5, **order):
    schema = infer(TableFile(like or paths[0], LABEL_NAMES), Roles())
    batches = ClickLog(files_in(paths), schema, labels).batches(size, **order)
    return [[array.tobytes() for array in vars(batch).values()] for batch in batches]


def saved(folder, text, name="log.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def test_a_log_gives_these_values(tmp_path):
    def key(text):
        return et.hash_keys([text])[0]

    ((labels, dense, keys, offsets),) = read(saved(tmp_path, CLEAN))
    assert np.frombuffer(labels, "f4").tolist() == [1, 0, 0, 1]
    np.testing.assert_array_equal(np.frombuffer(dense, "f4"), [1.5, np.nan, 2.25, -4])
    assert np.frombuffer(keys, "i8").tolist() == [
        *(7, key("007"), -3, 2**63 - 1),
        *(key("a"), key("b"), key(""), key("c"), 4, key("a")),
        *map(key, ["x y", "18446744073709551616", "", "é"]),
    ]
    assert np.diff(np.frombuffer(offsets, "i8")).tolist() == [1, 1, 1, 1, 2, 1, 1, 2, 1, 1, 1, 1]


def test_json_keeps_large_ids_and_may_have_numbers_as_strings(tmp_path):
    rows = [(i % 2, 2**63 + i, f"{i}.5") for i in range(4)]
    lines = "".join(f'{{"label": {y}, "ad": {ad}, "x": "{x}"}}\n' for y, ad, x in rows)
    twin = "label,ad,x\n" + "".join(f"{y},{ad},{x}\n" for y, ad, x in rows)
    assert read(saved(tmp_path, lines, "log.jsonl")) == read(saved(tmp_path, twin))


def test_labels_that_are_bytes_and_no_text_are_named(tmp_path):
    pq.write_table(pa.table({"label": [b"1", b"\xff"], "ad": [1, 2]}), tmp_path / "a.pq")
    with pytest.raises(et.Error, match="the label is b'"):
        read(tmp_path / "a.pq")


def test_sparse_vectors_are_no_lists_of_ids(tmp_path):
    log = saved(tmp_path, 'label,ad,e\n1,7,"(3,[2],[9.0])"\n')
    assert infer(TableFile(log, LABEL_NAMES), Roles()).ignored == ["e"]


def quoted(text):
    return "".join(",".join(f'"{c}"' for c in line.split(",")) + "\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: text.replace(",", "\t"),
        lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
        lambda text: "Clicks in May,,,,\n\nExported, by hand\n" + text.replace("\n", "\n,,,,\n\n"),
        lambda text: text.replace(",", " , "),
        lambda text: text + "(4 rows)\n",
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace("c,\n", "c\n"),
        lambda text: text.replace("-3,", text.split("\n")[0] + "\n-3,"),
        lambda text: text.replace("user,price,label", "USER,Price,Label"),
        lambda text: (
            text.replace(",1,", ",TRUE,").replace(",0,", ",0.00e+00,").replace("7,,", "7,NA,")
        ),
        lambda text: text.replace("a|b", "\"['a', 'b']\"").replace("4|a", "{4,a}".join('""')),
        lambda text: "".join(f"{i or ''},{line}\n" for i, line in enumerate(text.splitlines())),
        lambda text: text.replace("\n", ",25/12/2026\n").replace("25/12/2026", "day", 1),
        lambda text: "".join(
            f"{i}," * bool(i) + line for i, line in enumerate(text.splitlines(True))
        ),
        quoted,
        lambda text: text.replace(",", "::"),
        lambda text: text.replace(",0,", ",-1,"),
        lambda text: text + "Total,0.25,2,,\nChecked by Ann\n",
        lambda text: text.replace(
            "user,price,label,tags", "user:token,price:float,label:float,tags"
        ),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, change):
    clean, other = saved(tmp_path, CLEAN), saved(tmp_path, change(CLEAN), "other.txt")
    assert read(other) == read(other, like=clean) == read(clean)


def test_parquet_compression_and_many_files_read_the_same(tmp_path):
    clean, lines = saved(tmp_path, CLEAN), CLEAN.splitlines(keepends=True)
    columns = {
        "item": pa.array(["x y", str(2**64), None, "é"]).dictionary_encode(),
        "tags": [["a", "b"], None, ["c"], ["4", "a"]],
        "label": [True, False, False, True],
        "price": [1.5, None, 2.25, -4.0],
        "user": ["7", "007", "-3", str(2**63 - 1)],
    }
    pq.write_table(pa.table(columns), tmp_path / "log.pq", row_group_size=3)
    with pa.ipc.new_file(tmp_path / "log.feather", pa.table(columns).schema) as file:
        file.write_table(pa.table(columns))
    objects = "\n".join(map(json.dumps, pa.table(columns).to_pylist()))
    forms = tmp_path / "log.pq", tmp_path / "log.feather", saved(tmp_path, objects, "log.json")
    (parts := tmp_path / "parts").mkdir()
    saved(parts, gzip.compress("".join(lines[:2]).encode()), "day_2.GZ")
    saved(parts, bz2.compress("".join(lines[2:]).encode()), "day_10.bz2")
    for name, text in (("_SUCCESS", "x"), ("day_3", ""), ("day_4", lines[0])):
        saved(parts, text, name)
    for other in (*forms, parts):
        assert read(other, like=clean, size=3) == read(clean, size=3)


@given(st.lists(st.none() | st.integers(-(2**65), 2**65) | st.sampled_from([2**63, -(2**63)])))
def test_an_id_has_one_key_in_every_type(ids):
    wanted = [
        i if i is not None and -(2**63) <= i < 2**63 else et.hash_keys([str(i or "")])[0]
        for i in ids
    ]
    forms = [
        (str, pa.string()),
        (lambda i: f"{i}".encode(), pa.binary()),
        (Decimal, pa.decimal128(30)),
    ]
    forms += [(int, pa.uint64())] * all(0 <= (i or 0) < 2**64 for i in ids)
    forms += [(float, pa.float64())] * all(abs(i or 0) < 2**53 for i in ids)
    for convert, kind in forms:
        column = pa.array([None, *(None if i is None else convert(i) for i in ids)], kind)[1:]
        assert id_rules.keys(column, str).tolist() == wanted


@given(st.lists(st.lists(st.text('ab,"\n', max_size=4), min_size=1, max_size=3), max_size=9))
def test_quoted_cells_survive_any_cut_between_reads(tmp_path_factory, rows):
    text = "".join(",".join('"' + c.replace('"', '""') + '"' for c in row) + "\n" for row in rows)
    log = TableFile(
        saved(tmp_path_factory.mktemp("log"), "label,b,c\n" + "1,2,3\n" * 30 + text), ["label"]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_rules, "_BLOCK", 7)
        blocks = [
            zip(*(c.to_pylist() for c in block.columns), strict=True) for block in log.blocks(3)
        ]
    assert [list(row) for b in blocks for row in b][30:] == [
        [*r, "", ""][:3] for r in rows if any(r)
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.25,0", "2.25,maybe", r"row 4 of .*log.csv, column 'label': the label is 'maybe'"),
        ("2.25,0,c,", "2.25", r"row 4 of .*log.csv, column 'label': the label is missing"),
        ("2.25", "2.2x", r"row 4 of .*log.csv, column 'price': '2.2x' is no number"),
        ("2.25", "inf", r"row 4 of .*column 'price'.*not finite"),
        ("2.25", '"2,250"', "thousands or decimals"),
        (".", " 000.", r"row 2 of .*column 'price': '1 000.5' is no number"),
        ("c,\n", "c,,d\n", r"log.csv: line 4 has more than 5 cells"),
        ("c,\n", '"c,\n', "line 4 has a quote that never closes"),
        ("c,\n", '"c"d,\n', "line 4 has text after a closing quote"),
        ("label", "bought", "Name it with --label; those with only 0 and 1 are: bought"),
        ("item", "user", "several columns named 'user'"),
    ],
)
def test_a_fault_is_named(tmp_path, old, new, message):
    with pytest.raises(et.Error, match=message):
        read(saved(tmp_path, CLEAN.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,price,label\n1001,15,5,1\n1002,25,5,0\n", "line 2 has more than 3 cells"),
        ('label\tquery\n1\t"cheap tv\n0\tphone\n0\ttv 55"\n', "line 2 has a quote that runs on"),
        ('label,user_id\n1,"1,001"\n0,"2,002"\n', "may mark thousands or lists"),
        ("label,ad\n-1,5\n1,6\n0,7\n", "row 4 .* the label is '0'; expected -1 or 1"),
        ("1 0:3:1 1:20:0.5\n0 1:20:0.7\n", "sparse format of libffm"),
        ("+1 3:1 20:0.5\n-1 qid:4 20:0.7 # note\n", "sparse format of libsvm"),
        ("1 |u u0 |a ad0 price:0.5\n-1 2 'tag|u u1 |a ad1\n", "sparse format of Vowpal Wabbit"),
        ("label,user_id\n1,1.23457E+15\n0,1.23458E+15\n", "may have lost digits"),
    ],
)
def test_what_could_be_read_as_other_ids_is_refused(tmp_path, text, message):
    with pytest.raises(et.Error, match=message):
        read(saved(tmp_path, text))


def test_an_id_with_a_thousands_separator_is_not_taken_for_another(tmp_path):
    clean = saved(tmp_path, "label,user\n1,7\n0,1000\n")
    with pytest.raises(et.Error, match=r"row 3 .* '1,000' looks like a formatted number"):
        read(saved(tmp_path, 'label,user\n1,7\n0,"1,000"\n', "b.csv"), like=clean)


def test_ids_that_pandas_saved_as_floats_are_ids(tmp_path):
    clean = saved(tmp_path, "label,userId,paid\n1,1001,0.5\n0,,2.0\n")
    assert read(saved(tmp_path, "label,userId,paid\n1,1001.0,0.5\n0,,2.0\n", "b.csv")) == read(
        clean
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(et.Error, match="save it as UTF-8"):
        read(saved(tmp_path, CLEAN.encode(encoding)))


@pytest.mark.parametrize(
    ("cell", "ids"),
    [
        ("['New York']", ["New York"]),
        ("['New York' 'Sci Fi']", ["New York", "Sci Fi"]),
        ('["a, b", "c"]', ["a, b", "c"]),
        ("[New York, Oslo]", ["New York", "Oslo"]),
        ("New York|(x)", ["New York", "(x)"]),
        *[(cell, [15, 102]) for cell in ("15,102", "{15,102}", "(15, 102)", "[ 15 102]")],
        ("(15,)", [15]),
        ("[]", []),
    ],
)
def test_a_list_in_a_cell_has_the_keys_of_the_list(cell, ids):
    assert id_rules.key_lists(pa.array([cell]), str) == id_rules.key_lists(pa.array([ids]), str)


def test_other_spellings_of_an_id_agree_and_a_rounded_one_is_refused():
    written = pa.array(["NA", "\\N", "17,0", "1e+05", "1.700e+01", "a+b"])
    plain = pa.array(["", None, "17", "100000", "17", "a+b"])
    assert id_rules.keys(written, str).tolist() == id_rules.keys(plain, str).tolist()
    for rounded in (["1.23457E+11"], [2.0**60]):
        with pytest.raises(et.Error, match="lost digits"):
            id_rules.keys(pa.array(rounded), str)


@pytest.mark.parametrize(
    ("name", "written", "flags", "lists"),
    [
        ("seen", ["3 1 4", "1"], {}, [[3, 1, 4], [1]]),
        ("seen", ["101 205 333", "205 101 333"], {}, [[101, 205, 333], [205, 101, 333]]),
        ("seen", ["3^1^4", "1"], {}, [[3, 1, 4], [1]]),
        ("seen", ["3|1", "1", "4"], {}, [[3, 1], [1], [4]]),
        ("seen", ["N1 N2", "N3"], {}, [["N1", "N2"], ["N3"]]),
        ("seen:token_seq", ["red big", "red"], {}, [["red", "big"], ["red"]]),
        ("seen", ["red big", "red"], {"lists": ["seen"]}, [["red", "big"], ["red"]]),
        ("seen", ["A4 B5", "A4"], {"ids": ["seen"]}, [["A4 B5"], ["A4"]]),
        ("phone", ["555 1234", "415 555 9999"], {}, [["555 1234"], ["415 555 9999"]]),
        ("context", ["{'a': 1}", "{'a': 2}"], {}, [["{'a': 1}"], ["{'a': 2}"]]),
        ("seen", ["New York", "Oslo"], {}, [["New York"], ["Oslo"]]),
        ("seen", ["Mug | Large", "Cup", "Pot"], {}, [["Mug | Large"], ["Cup"], ["Pot"]]),
    ],
)
def test_which_columns_are_lists(tmp_path, name, written, flags, lists):
    path = saved(tmp_path, f"label,{name}\n" + "".join(f"1,{cell}\n" for cell in written))
    (batch,) = ClickLog([path], infer(TableFile(path, ["label"]), Roles(**flags)), True).batches(9)
    wanted = id_rules.key_lists(pa.array(lists), str)
    assert batch.keys.tolist() == wanted.values.to_pylist()
    assert batch.offsets.tolist() == wanted.offsets.to_pylist()


def test_a_schema_of_the_first_format_reads_cells_as_it_was_trained_on_them(tmp_path):
    names = ["label:float", "price:float", "tags:token_seq", "seen"]
    schema = Schema(names, False, names[0], ids=names[1:], header=names)
    path = saved(tmp_path, "\t".join(names) + "\n1\t10\ta0 b0\t3^1\n")
    (batch,) = ClickLog([path], schema, True).batches(9)
    assert batch.keys.tolist() == [10, *et.hash_keys(["a0 b0", "3^1"])]


@pytest.mark.parametrize("footer", ["(2 rows)", "2 rows selected.", "End of report", "Total"])
def test_a_footer_gets_no_score(tmp_path, footer):
    clean = saved(tmp_path, "user,ad,label\nann,5,1\nbo,6,0\n")
    with_footer = saved(tmp_path, f"user,ad\nann,5\nbo,6\n\n{footer}\n", "b.csv")
    assert read(with_footer, like=clean, labels=False) == read(clean, labels=False)


def test_flags_name_columns(tmp_path):
    log = TableFile(saved(tmp_path, CLEAN.replace("label", "Bought")), ["bought"])
    schema = infer(log, Roles("bought", ["USER"], ["price"], ["item,tags"]))
    assert schema.describe() == [
        "Label: Bought",
        "Dense: user",
        "Ids: price",
        "Ignored: tags, item",
    ]
    with pytest.raises(et.Error, match="--dense names the column 'cost'"):
        infer(log, Roles("bought", ["cost"]))


def test_shuffled_batches_have_every_row_once_and_can_be_skipped(tmp_path):
    path = saved(tmp_path, "label,id\n" + "".join(f"{i % 2},{i}\n" for i in range(150_000)))
    batches = read(path, size=1000, seed=[3, 0])
    keys = np.frombuffer(b"".join(batch[2] for batch in batches), np.int64)
    assert np.array_equal(np.frombuffer(b"".join(batch[0] for batch in batches), "f4"), keys % 2)
    assert np.array_equal(np.sort(keys), np.arange(150_000))
    assert batches[0] != read(path, size=1000, seed=[3, 1])[0]
    for skip in (1, 65, 131, 150):
        assert read(path, size=1000, seed=[3, 0], skip=skip) == batches[skip:]


def test_criteo_is_recognised_in_every_form(data, tmp_path):
    train = data("criteo/kaggle-train.tsv")
    rows = [line.split("\t") for line in train.read_text().splitlines()[:1999]]
    header = ["clicked", *(f"f{i}" for i in range(39))]
    forms = {
        "plain": ["\t".join(row) for row in rows],
        "short": [",".join(row).rstrip(",") for row in rows],
        "spaces": [" ".join(row) for row in rows],
        "named": [";".join(row) for row in (header, *rows)],
        "label-last": ["|".join([*row[1:], row[0]]) for row in (header, *rows)],
    }
    paths = [saved(tmp_path, "\n".join(lines), name) for name, lines in forms.items()]
    wanted = read(paths[0])
    for path in (*paths, data("criteo/kaggle-header-crlf.csv")):
        assert read(path) == read(path, like=train) == wanted, path
    for names in (header, ["Label", *CRITEO]):
        order = np.argsort(names)
        first, mixed = (
            saved(
                tmp_path, "\n".join(",".join(np.take(row, places)) for row in (names, *rows)), name
            )
            for name, places in (("first", range(40)), ("mixed", order))
        )
        assert read(mixed, like=first) == wanted
    for cut in (rows, rows[:1], [rows[0][:20]]):
        whole = saved(tmp_path, "\n".join("\t".join(row) for row in cut), "whole")
        bare = saved(tmp_path, "\n".join("\t".join(row[1:]) for row in cut), "bare")
        assert read(bare, like=train, labels=False) == read(whole, like=train, labels=False)
    for name, count in (("terabyte.gz", 1000), ("terabyte-preprocessed.parquet", 2200)):
        ((_, dense, keys, _),) = read(data(f"criteo/{name}"), like=train)
        assert (len(dense), len(keys)) == (count * 13 * 4, count * 26 * 8)
    with pytest.raises(et.Error, match="no label"):
        read(data("criteo/kaggle-unlabelled.tsv"))
