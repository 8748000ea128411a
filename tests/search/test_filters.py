import tracemalloc
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embertier as et
from embertier.search import syntax
from embertier.search.values import MAX_VALUES

SIZE = 300
MOMENTS = [datetime(2024, 5, 31), datetime(2024, 5, 31, 18, 30), datetime(1969, 1, 1)]
VALUES = {
    "n": [0, 1, -1, 2, 7, 2**63 - 1, -(2**63)],
    "small": [0, 1, 127, -128],
    "x": [0.0, 1.0, 2.5, -0.1, 1e300],
    "s": ["", "a", "A", "it's", "é", "a' OR 1=1 --", "%", *"bcdefghijk"],
    "u": ["a", "b", "é"],
    "flag": [True, False],
    "moment": MOMENTS,
    "day": [moment.date() for moment in MOMENTS],
    "tags": [[], ["a"], ["a", "é"], ["b", "c", "a"]],
    "ids": [[], [1], [7, 2]],
}
NUMBERS = ["0", "1", "-1", "2.5", "-0.1", "7.0", "127", "300", "1e3", "9223372036854775807", "NULL"]
TEXTS = ["'" + text.replace("'", "''") + "'" for text in VALUES["s"]] + ["NULL"]
TIMES = [
    "TIMESTAMP '2024-05-31 18:30:00'",
    "DATE '2024-05-31'",
    "'2024-05-31'",
    "'1969-01-01'",
    "NULL",
]
FAMILIES = [
    (["n", "small", "N"], NUMBERS[:8] + NUMBERS[9:] + ["small"]),
    (["x", "small"], [*NUMBERS, "x", "small"]),
    (["s", '"u"'], [*TEXTS, "u"]),
    (["flag"], ["TRUE", "false", "NULL"]),
    (["moment", "day"], [*TIMES, "day"]),
    (["1", "NULL"], ["1", "2", "NULL", "n"]),
]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The attributes come in several writes, and some rows after the index."""
    random, keys = np.random.default_rng(0), np.arange(SIZE)

    def table():
        columns = {
            name: [[*choices, None][i] for i in random.integers(len(choices) + 1, size=SIZE)]
            for name, choices in VALUES.items()
        }
        return pa.table({"key": keys, **columns, "small": pa.array(columns["small"], pa.int8())})

    with et.open(tmp_path_factory.mktemp("filters")) as store:
        store.create_table("t", 1).upsert(keys[:200], np.ones((200, 1)))
        index, final = store.create_index("t", attributes=table()), table()
        index.search([1], where=" OR ".join(f"{name} IS NULL" for name in VALUES))
        store["t"].upsert(keys[150:], np.ones((150, 1)))
        for start, stop in ((0, 250), (250, 290), (290, 300)):
            index.set_attributes(final[start:stop])
            index.search([1])
        yield index, final


def matching(index, where, params=None):
    hits = index.search([1], SIZE, where=where, params=params)
    return sorted(hits.keys[0, : hits.counts[0]].tolist())


@st.composite
def predicates(draw):
    """Ours, and the same for DuckDB."""

    def pick(choices):
        return draw(st.sampled_from(choices))

    if not draw(st.integers(0, 4)):
        name, values = pick([("tags", TEXTS[:9]), ("ids", ["1", "2", "3"])])
        a, b = pick(values), pick(values)
        has = f"list_contains({name}, {a})"
        return pick(
            [
                (f"{name} = {a}", has),
                (f"{a} != {name}", f"NOT {has}"),
                (f"{name} IS NULL",) * 2,
                (f"{name} NOT IN ({a}, {b})", f"NOT list_has_any({name}, [{a}, {b}])"),
            ]
        )
    names, values = pick(FAMILIES)
    name, (a, b), negation = pick(names), (pick(values) for _ in range(2)), pick(["", "not "])
    sign = pick(["=", "!=", "<>", "<", "<=", ">", ">="])
    many = ", ".join(draw(st.lists(st.sampled_from(values), min_size=1, max_size=12)))
    forms = [f"{name} {sign} {a}", f"{a} {sign} {name}", f"{name} {negation}In ({many})"]
    forms += [f"{name} {negation}between {a} AND {b}", f"{name} is {negation}null", "flag", "TRUE"]
    forms += [f"flag IS {negation}{pick(['TRUE', 'FALSE'])}"]
    return (pick(forms),) * 2


def combined(inner):
    forms = st.sampled_from(["{} AND {}", "{} or {}", "({}) and NOT ({})", "NOT {} OR ({})"])
    return st.builds(lambda form, a, b: tuple(map(form.format, a, b)), forms, inner, inner)


@pytest.mark.slow
@settings(max_examples=500)
@given(st.recursive(predicates(), combined, max_leaves=5))
def test_a_filter_lets_through_what_duckdb_does(world, texts):
    duckdb = pytest.importorskip("duckdb")
    expected = duckdb.from_arrow(world[1]).query(
        "t", f"SELECT key FROM t WHERE {texts[1]} ORDER BY key"
    )
    assert matching(world[0], texts[0]) == [key for (key,) in expected.fetchall()]


PIECES = [
    *VALUES,
    *NUMBERS,
    *TEXTS[:5],
    *"()',:\"=<>!-.e\\\0\ud800",
    ":p",
    ":list",
    "1e9999",
    "9" * 5000,
]
PIECES += ["AND", "OR", "NOT", "IN", "IS", "BETWEEN", "DATE", "TRUE", "key", "1e-9999"]


@settings(max_examples=1500)
@given(st.one_of(st.text(max_size=20), st.lists(st.sampled_from(PIECES), max_size=7).map(" ".join)))
def test_any_text_is_a_filter_or_is_refused_with_its_place(world, text):
    try:
        outcome = matching(world[0], text, {"p": 1, "list": ["a", None]})
    except et.Error as error:
        outcome = str(error)
    assert isinstance(outcome, list) or outcome.endswith("^")


@pytest.mark.parametrize(
    ("text", "place", "problem"),
    [
        ("n = ", 4, "expected a column or a value, not the end"),
        ("n = 1 AND (x > 2", 16, "expected ')'"),
        ("s = 'a", 4, "never closed"),
        ("s LIKE 'a%'", 2, "expected a comparison"),
        ("n = 1; DROP TABLE t", 5, "not ';'"),
        ("n = 1 AND falg", 10, "did you mean 'flag'"),
        ('s = "word"', 4, "single quotes"),
        ("n = '1'", 4, "'n' has integers, and cannot be compared with a string"),
        ("s IN ('a', 2)", 11, "with a number"),
        ("tags < 'a'", 0, "lists take"),
        ("moment > '31/05/2024'", 9, "expected a time"),
        ("day IN ('2024-05-31', '2024-05-31+02:00')", 22, "expected a time"),
        ("n = :span", 4, "is no number"),
        ("n = :q", 4, "params has no 'q'"),
        ("n = :list", 4, "only after IN"),
        ("n IN :odd", 5, "is no number"),
        ("s = n", 4, "strings cannot be compared with integers"),
        ("(" * 65 + "flag" + ")" * 65, 64, "may nest 64 deep"),
    ],
)
def test_an_error_points_at_its_place(world, text, place, problem):
    with pytest.raises(et.Error) as raised:
        matching(world[0], text, {"list": [1], "odd": [object()], "span": np.timedelta64(1, "ns")})
    said, shown, mark = str(raised.value).splitlines()
    assert problem in said
    assert f"character {place + 1} " in said
    assert shown[len(mark) - 1 :] == text[place : place + 40]


def test_the_limits_hold_at_their_edge(world):
    index, expected = world[0], matching(world[0], "flag")
    assert matching(index, "(flag AND " * 64 + "flag" + ")" * 64) == expected
    assert matching(index, " OR ".join(["flag"] * 8000).ljust(syntax.MAX_LENGTH)) == expected
    with pytest.raises(ValueError, match="the most is 65536"):
        matching(index, "flag".ljust(syntax.MAX_LENGTH + 1))
    with pytest.raises(ValueError, match="a list may have"):
        matching(index, "n IN :p", {"p": np.zeros(MAX_VALUES + 1)})
    ones = np.ones(MAX_VALUES // 16, np.int8)
    assert matching(index, " OR ".join(["n IN :p"] * 64), {"p": ones}) == matching(index, "n = 1")
    for where, value in (("n IN :p", ones), ("s = :p", "x" * 256 * len(ones))):
        with pytest.raises(ValueError, match="as often as it is named"):
            matching(index, " OR ".join([where] * 65), {"p": value})


LONG = syntax.MAX_LENGTH - 40


@pytest.mark.parametrize(
    ("where", "value", "same"),
    [
        ("n < " + "9" * LONG, None, "n IS NOT NULL"),
        ("n >= 1." + "0" * LONG + "1", None, "n > 1"),
        ("n = " + "0" * LONG + "7", None, "n = 7"),
        ("x < 1e" + "9" * LONG, None, "x IS NOT NULL"),
        ("n = -" + " " * LONG + "1", None, "n = -1"),
        ("s != '" + "''" * (LONG // 2) + "'", None, "s IS NOT NULL"),
        ("n IN (" + "7," * (LONG // 2) + "1)", None, "n IN (1, 7)"),
        ("moment = '2024-05-31 18:30:00." + "0" * LONG + "'", None, "moment > '2024-05-31'"),
        ("n < :p", Decimal("1e999999999999"), "n IS NOT NULL"),
        ("n >= :p", Decimal("1e-999999999999"), "n > 0"),
        ("x > :p", -1 << 10**7, "x IS NOT NULL"),
        ("day < :p", np.datetime64(2**62, "Y"), "day IS NOT NULL"),
        ("day > :p", np.datetime64(-(2**62), "D"), "day IS NOT NULL"),
        ("moment >= :p", np.datetime64(1, "as"), "moment > '1970-01-01'"),
    ],
    ids=range(14),
)
def test_the_longest_tokens_and_the_farthest_values_are_exact(world, where, value, same):
    assert matching(world[0], where, {"p": value}) == matching(world[0], same) != []


def test_long_runs_of_any_pieces_are_filters_or_are_refused_with_their_place(world):
    """A pattern that backtracks would take minutes on some of these."""
    random, pieces = Random(0), [*"1.e-+ '\":(,x\u0663", "''", "NOT ", "1e", "n IN (", "DATE '"]
    texts = ["n = " + piece * (LONG // len(piece)) + "x" for piece in pieces]
    for _ in range(100):
        runs = [random.choice(pieces) for _ in range(4)]
        runs = [piece * random.choice([1, LONG // 4 // len(piece)]) for piece in runs]
        texts.append(random.choice(["", "n = ", "n = 1", "moment = '"]) + "".join(runs))
    for text in texts:
        try:
            outcome = matching(world[0], text)
        except et.Error as error:
            outcome = str(error)
        assert isinstance(outcome, list) or (outcome.endswith("^") and len(outcome) < 500)


def test_parsed_filters_are_remembered_in_bounded_memory():
    tracemalloc.start()
    try:
        for number in range(200):
            syntax.parse(f"s = '{number}" + "x" * LONG + "'")
        assert tracemalloc.get_traced_memory()[0] < 20 * LONG
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("where", "value", "same"),
    [
        ("s = :p", "a' OR 1=1 --", "s = 'a'' OR 1=1 --'"),
        ("n IN :p", np.array([1, 7]), "n IN (1, 7)"),
        ("n NOT IN (:p)", {1, None}, "FALSE"),
        ("n NOT IN :p", [], "TRUE"),
        ("n < :p", np.inf, "n IS NOT NULL"),
        ("x != :p", np.nan, "FALSE"),
        ("x = :p", np.float32(2.5), "x = 2.5"),
        ("flag = :p", np.True_, "flag"),
        (":p IS NULL OR s = :p", None, "TRUE"),
        ("moment = DATE '2024-05-31 18:30'", None, "moment = '2024-05-31'"),
        (":p = 0.1", 0.1, "TRUE"),
        ("day IN :p", pa.array([19_874, 10**7], pa.date32()), "day = '2024-05-31'"),
        ("day = :p", date(2024, 5, 31), "day = '2024-05-31'"),
        ("moment = :p", np.datetime64("2024-05-31T18:30"), "moment > DATE '2024-05-31'"),
        (
            "moment = :p",
            MOMENTS[1].replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=2))),
            "moment > '2024-05-31'",
        ),
    ],
)
def test_a_parameter_is_a_value_and_never_text_of_the_filter(world, where, value, same):
    expected = matching(world[0], same)
    assert matching(world[0], where, {"p": value}) == expected
    assert bool(expected) == (same != "FALSE")


def test_a_float32_is_found_by_the_number_that_was_stored_and_nan_is_null(empty):
    empty.create_table("t", 1).upsert([0, 1], [[1], [1]])
    index = empty.create_index(
        "t", attributes=pa.table({"key": [0, 1], "x": np.float32([0.1, np.nan])})
    )
    filters = "x = 0.1", "x > 0.1", "x IS NULL"
    assert [matching(index, where) for where in filters] == [[0], [], [1]]


def test_a_time_is_compared_to_the_nanosecond(empty):
    empty.create_table("t", 1).upsert([0, 1], [[1], [1]])
    index = empty.create_index("t", attributes={"key": [0, 1], "at": np.array([1, 2], "M8[ns]")})
    assert matching(index, "at > '1970-01-01 00:00:00.000000001'") == [1]
    assert matching(index, "at IN :p", {"p": pa.array([2], pa.timestamp("ns"))}) == [1]


def test_uint64_keys_are_found_as_they_were_given_and_have_no_unsigned_order(empty):
    keys = np.uint64([5, 2**63, 2**64 - 1])
    empty.create_table("t", 1).upsert(keys, np.ones((3, 1)))
    index = empty.create_index("t", attributes={"key": keys, "id": keys})
    everything = sorted(keys.view(np.int64).tolist())
    for ids in (keys, keys.tolist(), keys.view(np.int64), pa.array(keys)):
        assert matching(index, "key IN :p", {"p": ids}) == everything
        assert matching(index, "key NOT IN :p", {"p": ids}) == []
    assert matching(index, "key = id") == everything
    assert matching(index, f"key = {2**64 - 1}") == matching(index, f"id > {2**63}") == [-1]
    assert matching(index, f"key IN ({2**64 + 5}, {2**64 - 1}.5)") == []
    assert matching(index, "key < 0") == everything[:2]
    for where in (f"key > {2**63}", f"key BETWEEN 0 AND {2**64 - 1}", "key < id"):
        with pytest.raises(ValueError, match="as a uint64 attribute"):
            matching(index, where)
    empty.create_table("small", 1).upsert([5], [[1]])
    assert matching(empty.create_index("small"), f"key < {2**63}") == [5]


def test_string_keys_are_found_by_text_or_hash_and_by_no_other_number(empty):
    empty.create_table("t", 1, key_type="str").upsert(names := [*"0123456789"], np.ones((10, 1)))
    index = empty.create_index("t", attributes={"key": names, "n": range(10)})
    hashes = et.hash_keys(names)
    for ids in (names, hashes, hashes.view(np.uint64)):
        assert matching(index, "key IN :p", {"p": ids}) == sorted(hashes)
    for where, problem in (("key = 7", "no hashes"), ("key < n", "string keys take")):
        with pytest.raises(ValueError, match=problem):
            matching(index, where)
