import gzip
import json
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embertier as et
from embertier.formats.interactions import Columns, read_interactions
from embertier.formats.items import read_items
from embertier.formats.text import Hints

ROWS = [
    (2, 30, datetime(2020, 1, 13, 13, 5)),
    (1, 20, datetime(2020, 2, 1)),
    (1, 10, datetime(2020, 1, 13, 9)),
]
ROWS += [(2, 10, datetime(2019, 12, 31)), (1, 30, datetime(2020, 2, 1, 12, 30))]
EXPECTED = {1: [10, 20, 30], 2: [10, 30]}


def log(header="user,item,time", line="{0},{1},{2}"):
    return (
        "\n".join([header, *(line.format(u, i, t, int(t.timestamp())) for u, i, t in ROWS)]).strip()
        + "\n"
    )


def read(tmp_path, text, **columns):
    (tmp_path / "log.csv").write_text(text, "utf-8", newline="")
    return histories([tmp_path / "log.csv"], **columns)


def histories(paths, **columns):
    data = read_interactions(paths, Columns(**columns)).rows
    taken = np.split(data.items[data.taken], data.cuts[1:-1])
    return {user: items.tolist() for user, items in zip(data.users.tolist(), taken, strict=True)}


@pytest.mark.parametrize(
    "text",
    [
        log(),
        log("userId,movieId,rating,timestamp", "{0},{1},4.5,{3}"),
        log("Item ID;Date;CUSTOMER_ID", "{1};{2:%d.%m.%Y %H:%M};{0}"),
        log("user_id:token\titem_id:token\ttimestamp:float", "{0}\t{1}\t{3}.0"),
        log(line="{0}.0,{1},{2:%m/%d/%y %I:%M %p}"),
        log(line="{0},{1},{2:%d/%m/%Y %H:%M:%S}"),
        log(line='{0}, {1} ,"{2:%b %d, %Y %H:%M}"'),
        log(line="{0},{1},{2:%d-%B-%Y %H:%M}"),
        log(line="{0},{1},{2:%Y-%m-%dT%H:%M:%S}+02:00"),
        "\ufeffOrders by day\r\n\r\n" + log().replace("\n", "\r\n") + ",,\r\n",
        log("", "{0}\t{1}\t5\t{3}"),
        "user,item\n1,10\n2,10\n1,20\n2,30\n1,30\n",
        "1 10\n2 10\n1 20\n2 30\n1 30\n",
        log("user,item,rated_at"),
        log("user,item,Date,Time", "{0},{1},{2:%Y-%m-%d},{2:%H:%M:%S}"),
        log("", "{0},{1},{3},5"),
        log("", "{0}::{1}::5::{3}"),
        log().replace("2020-02-01 00:00:00", "2020-02-01T13:00:00+02:00"),
        "1 10 20 30\n2 10 30\n",
        log("user,item,last_seen_dt"),
        log("user,item,released_on,rated_at", "{0},{1},2001-01-01,{2}"),
        log("# User (ID),[item],'time'"),
        log("user,item,date,time_ms", "{0},{1},{2:%Y%m%d},{3}000"),
        log("", "{0:4}{1:6} {3}"),
        "2\n5\n" + log("", "{0}\t{1}\t{3}"),
        log("", '{{"user_id": {0}, "item_id": {1}, "ts": "{2}"}}'),
        "Our users\r\n\r\n2,10,30,\r\n1,10,20,30\r\n,,,\r\n",
    ],
)
def test_a_log_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == EXPECTED


def test_parquet_and_several_files_and_flags(tmp_path):
    table = pa.table(list(zip(*ROWS, strict=True)), ["who", "what", "when"])
    paths = [tmp_path / "a.parquet", tmp_path / "b.csv.gz"]
    pq.write_table(table[:3], paths[0])
    paths[1].write_bytes(gzip.compress(b"when,what,who\n2019-12-31,10,2\n2020-02-01 12:30,30,1\n"))
    assert histories(paths, user="WHO", item="what", time="when") == EXPECTED


def test_one_layout_holds_for_all_files(tmp_path):
    def files(*contents):
        for number, content in enumerate(contents):
            (tmp_path / f"{number}.csv").write_text(content)
        return [tmp_path / f"{number}.csv" for number in range(len(contents))]

    table, last, lines = "1,10,5\n1,20,4\n2,10,3\n", "1,30,5\n2,30,4\n", "1 10 20 30\n2 10 30\n"
    assert histories(files(table, last)) == EXPECTED
    assert histories(files("item,user\n10,1\n20,1\n10,2\n", "30,1\n30,2\n")) == EXPECTED
    assert histories(files("1 10 20\n2 10\n", "1 30\n2 30\n")) == EXPECTED
    for unclear in ((last, last), (table, lines)):
        with pytest.raises(et.Error, match="--user and --item, or pass --format sequences"):
            histories(files(*unclear))
    data = read_interactions(files(last, last), Columns(), Hints("sequences")).rows
    assert data.items[data.taken].tolist() == [30, 5, 30, 5, 30, 4, 30, 4]


@pytest.mark.parametrize(("items", "rest"), [(range(2), ""), (range(0, 10**9, 10**8), ",5")])
def test_ids_of_ten_digits_are_not_taken_for_times(tmp_path, items, rest):
    isbns = [10**9 + item for item in items]
    assert read(tmp_path, "".join(f"1,{isbn}{rest}\n" for isbn in isbns)) == {1: isbns}


def test_ids_that_are_no_plain_integers_stay_strings(tmp_path):
    assert read(tmp_path, "ann 007 7\nbo 7 a b\n") == {"ann": ["007", "7"], "bo": ["7", "a", "b"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log("who,what,when"), "give --user one of: who, what, when"),
        ("who,what,stars\na,x,1\nb,y,2\nc,y,3\n", "give --user"),
        (log() + ",5,2020-01-01\n", r"row 7 of .*'user': the id is missing"),
        (log() + "1,5,soon\n", r"row 7 of .*the time is 'soon'"),
        (log() + "1,5,2020-01-01 25:99\n", "row 7 of .*the time is '2020"),
        ("1:10:5\n2:10:4\n", "separate its cells"),
        (log() + "1,1.23457E+17,2020-01-01\n", "row 7 of .*rounded.*in full$"),
        ("user,item,date\n1,1,01/02/2020\n1,2,02/01/2020\n", "the day or the month first"),
        ("user,item\n", "no rows"),
        (log("", "{0},{2:%Y-%m-%dT%H:%M}Z,{1},0"), "times in column 1, .* give --item"),
        (log("", "{0},{3},{1}"), "times in column 1, .* give --item"),
        ("1\tU7\t3/14/2021 9:05 AM\tS1 S2\n2\tU8\t3/14/2021 1:20 PM\tS2\n", "4 cells a row"),
        (log(line="{0},{1},18-Mar-55"), "row 2 .* of this century or of the last"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, text, message):
    with pytest.raises(et.Error, match=message):
        read(tmp_path, text)


ITEMS = {
    "key": [1, 2],
    "title": ["Heat, The", "NA"],
    "genres": [["Crime", "Drama"], ["Western"]],
    "year": [1995, None],
    "price": [2.5, 3],
    "zip": ["007", "8"],
    "new": [True, False],
    "added": [datetime(2020, 1, 13), datetime(2020, 2, 1)],
}
RECORDS = [dict(zip(ITEMS, row, strict=True)) for row in zip(*ITEMS.values(), strict=True)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.csv",
            "movieId,title,genres,year,price,zip,new,added\n"
            '1,"Heat, The",Crime|Drama,1995,2.5,007,true,2020-01-13\n'
            "2,NA,Western,,3,8,false,2020-02-01\n",
        ),
        (
            "a.CSV",
            "Catalogue\n\ntitle;ID;genres;year;price;zip;new;added\n"
            "Heat, The;1;Crime | Drama;1995;2,5;007;TRUE;13.01.2020\n\n"
            "NA;2;Western;#N/A;3;8;FALSE;01.02.2020\n",
        ),
        ("a.json", json.dumps(RECORDS, default=str)),
        (
            "a.json",
            json.dumps({row["key"]: dict(list(row.items())[1:]) for row in RECORDS}, default=str),
        ),
        ("a.jsonl", "\n".join(json.dumps(row, default=str) for row in RECORDS)),
        (
            "a.json",
            json.dumps({n: dict(enumerate(column)) for n, column in ITEMS.items()}, default=str),
        ),
        (
            "a.csv",
            ",id,title,genres,year,price,zip,new,added\n"
            """0,1,"Heat, The","['Crime', 'Drama']",1995,2.5,007,True,2020-01-13\n"""
            "1,2,NA,['Western'],,3.0,8,False,2020-02-01\n",
        ),
        ("a.parquet", None),
        ("a.json", "\n".join(json.dumps(row, default="{:%d %b %Y}".format) for row in RECORDS)),
        (
            "a.dat",
            "id::title::genres::year::price::zip::new::added\n"
            "1::Heat, The::{Crime,Drama}::1995::2.5::007::true::2020-01-13\n"
            "2::NA::{Western}::\\N::3::8::false::2020-02-01\nPOSTAGE::x::x::x::x::x::x::x\n",
        ),
        (
            "a.item",
            "id:token\ttitle:token\tgenres:token_seq\tyear:token\tprice:float\tzip\tnew\tadded\n"
            "1\tHeat, The\tCrime Drama\t1995\t2.5\t007\ttrue\t2020-01-13\n"
            "2\tNA\tWestern\t\t3\t8\tfalse\t2020-02-01\n",
        ),
    ],
)
def test_items_in_any_form_have_the_same_attributes(tmp_path, name, text):
    if text:
        (tmp_path / name).write_text(text)
    else:
        pq.write_table(pa.table(ITEMS), tmp_path / name)
    assert pa.table(read_items(tmp_path / name, "int", None)[0]).to_pydict() == ITEMS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", ",film,year\n0,7,1999\n", "give --items-key"),
        ("a.csv", "id,genre\n7,a\n7,b\n", "row 3 .*came before"),
        ("a.json", '{"items": [{"id": 7}]}', "lie under items"),
        ("a.jsonl", '{"id": 7}\n\n{"id": 8,}\n', "line 3, column"),
    ],
)
def test_items_that_are_unclear_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(et.Error, match=message):
        read_items(tmp_path / name, "int", None)


@pytest.mark.parametrize(
    ("text", "options", "columns"),
    [
        ("id,maker\n1,NULL\n2,Acme\n", {}, {"maker": [None, "Acme"]}),
        ("id,title\n1,Mug | Large\n2,Cup\n", {}, {"title": ["Mug | Large", "Cup"]}),
        ("id,description\n1,['a b']\n2,[]\n", {}, {"description": [["a b"], []]}),
        ("id,Unnamed: 1\n1,a\n2,b\n", {}, {"Unnamed: 1": ["a", "b"]}),
        ("id,g\n1,War|Noir\n2,(none)\n", {}, {"g": [["War", "Noir"], ["(none)"]]}),
        ("id,g\n1,[{'id': 4}]\n2,[]\n", {}, {"g": ["[{'id': 4}]", "[]"]}),
        ('id,g\n1,"a, b c"\n2,d\n', {"lists": ["g"]}, {"g": [["a", "b c"], ["d"]]}),
        (f'{{"id": 1, "h": {2**63 + 1}}}\n{{"id": 2, "h": 5}}', {}, {"h": [str(2**63 + 1), "5"]}),
        ('{"id": 1, "n": "33.0"}\n{"id": 2, "n": "2.5"}', {}, {"n": ["33.0", "2.5"]}),
        ("1\tTin\n2\tOak\n", {}, {"column1": ["Tin", "Oak"]}),
        ("Tin\t1\nOak\t2\n", {"given_names": ["name", "id"]}, {"name": ["Tin", "Oak"]}),
        ('{"id": 1, "more": {"a": 1}}\n{"id": 2, "n": 5}\n{"id": "x"}\n', {}, {"n": [None, 5]}),
    ],
)
def test_the_cells_of_items(tmp_path, text, options, columns):
    (tmp_path / "a.txt").write_text(text)
    found, _ = read_items(tmp_path / "a.txt", "int", None, **options)
    assert pa.table(found).to_pydict() == {"key": [1, 2], **columns}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ('{"id": "2020-01-01"}\n{"id": "2020-01-02"}\n', ["2020-01-01", "2020-01-02"]),
        ('{"book": "a", "pen": "b"}', ["book", "pen"]),
    ],
)
def test_string_ids_in_json_stay_as_written(tmp_path, text, keys):
    (tmp_path / "a.json").write_text(text)
    assert read_items(tmp_path / "a.json", "str", None)[0]["key"].tolist() == keys


def test_a_line_of_json_may_be_longer_than_one_of_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": 1, "title": "x" * (3 << 20)}))
    assert read_items(tmp_path / "a.jsonl", "int", None)[0]["title"].to_pylist() == [
        "x" * (3 << 20)
    ]


def test_times_that_are_bytes_and_no_text_are_named(tmp_path):
    pq.write_table(pa.table({"user": [1], "item": [2], "time": [b"\xff"]}), tmp_path / "a.pq")
    with pytest.raises(et.Error, match=r"row 1 .* 'time': the time is b'"):
        read_interactions([tmp_path / "a.pq"], Columns())


def test_a_single_row_gets_its_names_from_a_flag(tmp_path):
    (tmp_path / "a.csv").write_text("tin,Tin Cup\n")
    found, _ = read_items(tmp_path / "a.csv", "str", None, given_names=["id", "title"])
    assert pa.table(found).to_pydict() == {"key": ["tin"], "title": ["Tin Cup"]}


def test_formatted_numbers_among_items_are_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text('id,price\n1,9.50\n2,"1,222.78"\n3,4.25\n')
    told = []
    found, _ = read_items(tmp_path / "a.csv", "int", None, Hints(tell=told.append))
    assert found["price"].to_pylist() == ["9.50", "1,222.78", "4.25"]
    assert told[-1].endswith("column 'price': '1,222.78' is no number.")


def test_row_numbers_do_not_make_a_log_look_like_one_user_a_line(tmp_path):
    text = "".join(f"{i}\t{line}\n" for i, line in enumerate(log("", "{0}\t{1}\t{3}").splitlines()))
    assert all(len(items) == 1 for items in read(tmp_path, text).values())
    assert read(tmp_path, text, user="1", item="2") == EXPECTED
