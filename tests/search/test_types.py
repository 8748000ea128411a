"""Every pair of types compares as in DuckDB, or is refused.

DuckDB cannot answer where its common type overflows, so a model in fractions is held to it wherever
it does answer, and the index is held to the model everywhere.
"""

import math
import operator
import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest

import embertier as et

SIZE = 48
SIGNS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt}
SIGNS |= {"<=": operator.le, ">": operator.gt, ">=": operator.ge}
TICKS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
WHOLES = [0, 1, -1, 20, 127, -128, 255, 2**15, 2**24 + 1, 2**31, -(2**31), 2**32 - 1, 2**53]
WHOLES += [2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1, 10**30, 10**30 + 1, -(10**37)]
FRACTIONS = [
    "0.1",
    "-0.1",
    "0.5",
    "19.99",
    "0.07",
    "19.990000000000000001",
    "-0.000000000000000001",
]
NUMBERS = [*map(Fraction, WHOLES + FRACTIONS)]
FLOATS = [-0.0, math.inf, -math.inf, math.nan, 1e300, -1e300, 1e-50, 5e-324]
NOON = 1_717_156_800 * 10**9
TIMES = [0, -1, -(10**9), NOON, *(NOON + tick for tick in TICKS.values()), 2**63 - 2]
TIMES += [TICKS["D"] * days for days in (19_874, -1, 2_932_896, -719_162, 10**7)]
TEXTS = ["", "a", "A", "ab", "it's", "é", "\U0001f600", "\uffff", " a", "1"]
PLAIN = [pa.type_for_alias(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
PLAIN += [pa.float32(), pa.float64(), pa.bool_(), pa.string(), pa.large_string()]
PLAIN += [pa.decimal128(*form) for form in ((10, 2), (18, 0), (20, 2), (38, 0), (38, 18))]
PLAIN += [pa.decimal256(60, 20), pa.date32(), pa.date64()]
PLAIN += [pa.timestamp(unit, zone) for unit in [*TICKS][1:] for zone in (None, "Asia/Tokyo")]
TYPES = PLAIN + [
    pa.dictionary(pa.int8(), kind) for kind in (pa.string(), pa.float64(), pa.date32())
]
LISTS = [pa.list_(kind) for kind in TYPES]


class Typed(NamedTuple):
    family: str
    value: object  # a Fraction, a float, nanoseconds, a string, a bool or None
    is_narrow: bool = False  # whether it is of a float32 column


def tick_of(kind):
    return TICKS[kind.unit if pa.types.is_timestamp(kind) else "D"]


def held_by(kind):
    """The family of a type, and those of the values above that it holds."""
    if pa.types.is_dictionary(kind):
        return held_by(kind.value_type)
    if pa.types.is_floating(kind):
        with np.errstate(all="ignore"):
            floats = np.array([*map(float, NUMBERS), *FLOATS]).astype(f"f{kind.byte_width}")
        return "number", floats.tolist()
    if pa.types.is_integer(kind):
        ends = np.iinfo(str(kind))
        return "number", [Fraction(n) for n in WHOLES if ends.min <= n <= ends.max]
    if pa.types.is_decimal(kind):
        digits = [n * 10**kind.scale for n in NUMBERS]
        fitting = [n for n in digits if n.denominator == 1 and abs(n) < 10**kind.precision]
        return "number", [n / 10**kind.scale for n in fitting]
    if pa.types.is_temporal(kind):
        tick, most = tick_of(kind), 2**63 * (1 if tick_of(kind) == 1 else 1000)
        return "time", [n for n in TIMES if n % tick == 0 and abs(n) < most]
    return ("boolean", [False, True]) if kind == pa.bool_() else ("text", TEXTS)


def as_decimal(number):
    return Context(100).divide(number.numerator, number.denominator)


def as_arrow(values, kind):
    def each(convert):
        return [None if value is None else convert(value) for value in values]

    if pa.types.is_dictionary(kind):
        return as_arrow(values, kind.value_type).dictionary_encode().cast(kind)
    if pa.types.is_temporal(kind):
        tick = TICKS["ms"] if kind == pa.date64() else tick_of(kind)
        return pa.array(each(lambda n: n // tick), f"int{kind.bit_width}").view(kind)
    if pa.types.is_decimal(kind) or pa.types.is_integer(kind):
        return pa.array(each(as_decimal if pa.types.is_decimal(kind) else int), kind)
    return pa.array(values, kind)


def compared(a, sign, b):
    x, y = a.value, b.value
    if x is None or y is None or x != x or y != y:
        return None
    if isinstance(x, float) != isinstance(y, float) and (a.is_narrow or b.is_narrow):
        x, y = np.float32(x), np.float32(y)
    elif isinstance(x, float) or isinstance(y, float):
        x, y = float(x), float(y)
    return bool(SIGNS[sign](x, y))


def any_of(truths):
    return True in (truths := list(truths)) or (None if None in truths else False)


class Given(NamedTuple):
    typed: Typed
    sql: str
    literals: list
    parameters: list


def given_numbers():
    for number in NUMBERS:
        exact = as_decimal(number)
        forms = [exact, pa.scalar(exact)]
        if number.denominator == 1:
            fitting = [t for t in (np.int8, np.int64, np.uint64) if np.iinfo(t).min <= number]
            forms += [int(number), *(t(int(number)) for t in fitting if number <= np.iinfo(t).max)]
        yield Given(Typed("number", number), f"{exact:f}", [f"{exact:f}"], forms)
    for number in dict.fromkeys([*map(float, NUMBERS), *FLOATS, float(np.float32(0.1))]):
        forms = [number, np.float64(number)]
        with np.errstate(all="ignore"):
            forms += [np.float32(number)] if float(np.float32(number)) == number else []
        sql = "NULL" if math.isnan(number) else f"'{number}'::DOUBLE"
        literals = [f"{number:.17e}"] if math.isfinite(number) else []
        yield Given(Typed("number", number), sql, literals, forms)


def given_times():
    for time in TIMES:
        unit, tick = next(pair for pair in TICKS.items() if time % pair[1] == 0)
        forms, literals = [moment := np.datetime64(time // tick, unit)], []
        kind = {"D": "DATE", "ns": "TIMESTAMP_NS"}.get(unit, "TIMESTAMP")
        if len(str(moment).split("-")[0]) == 4:
            literals = [f"'{moment}'", f"{kind.removesuffix('_NS')} '{moment}'"]
        if isinstance(native := moment.item(), datetime):
            zoned = native.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=-3.5)))
            forms, literals = [*forms, native, zoned], [*literals, f"'{zoned}'"]
        elif isinstance(native, date):
            forms.append(native)
        forms.append(as_arrow([time], pa.date32() if unit == "D" else pa.timestamp(unit))[0])
        yield Given(Typed("time", time), f"{kind} '{moment}'", literals, forms)


def given_others():
    for text in TEXTS:
        literal = "'" + text.replace("'", "''") + "'"
        yield Given(Typed("text", text), literal, [literal], [text, np.str_(text)])
    for flag in (False, True):
        yield Given(Typed("boolean", flag), str(flag), [str(flag)], [flag, np.bool_(flag)])
    nulls = [None, Decimal("NaN"), Decimal("sNaN"), np.datetime64("NaT", "s")]
    for family in ("number", "time", "text", "boolean"):
        yield Given(Typed(family, None), "NULL", ["NULL"], nulls)


GIVEN = [*given_numbers(), *given_times(), *given_others()]


class World:
    """A column of each type. Half of the rows get their last values after filters have run."""

    def __init__(self, store):
        self.random, self.cells, keys = random.Random(0), {}, np.arange(SIZE)
        self.names = {kind: f"c{i}" for i, kind in enumerate(TYPES + LISTS)}
        store.create_table("t", 1).upsert(keys, np.ones((SIZE, 1)))
        first = pa.table(
            {"key": keys, **{name: self._column(k, 4) for k, name in self.names.items()}}
        )
        self.index = store.create_index("t", attributes=first)
        self.table = pa.table({"key": keys, **{n: self._column(k) for k, n in self.names.items()}})
        self.index.set_attributes(self.table[: SIZE // 2])
        self.passing([" OR ".join(f"{name} IS NULL" for name in self.names.values())], None)
        self.index.set_attributes(self.table[SIZE // 2 :])

    def _column(self, kind, choices=None):
        item_type = kind.value_type if kind in LISTS else kind
        family, values = held_by(item_type)
        values = [None, *values[:choices]]
        lengths = [self.random.randrange(4) if kind in LISTS else 1 for _ in range(SIZE)]
        rows = [self.random.choices(values, k=length) for length in lengths]
        column = as_arrow([item for row in rows for item in row], item_type)
        cells = [[Typed(family, item, item_type == pa.float32()) for item in row] for row in rows]
        if kind not in LISTS:
            self.cells[kind] = [cell for (cell,) in cells]
            return column
        nulls = [self.random.random() < 0.1 for _ in rows]
        self.cells[kind] = [None if null else row for null, row in zip(nulls, cells, strict=True)]
        return pa.ListArray.from_arrays(np.cumsum([0, *lengths]), column, mask=pa.array(nulls))

    def passing(self, texts, params):
        hits = self.index.search(np.ones((len(texts), 1)), SIZE, where=texts, params=params)
        return [keys[:count].tolist() for keys, count in zip(hits.keys, hits.counts, strict=True)]

    def check(self, truths, params=None):
        """Each filter, and its NOT, lets through the rows for which it is true."""
        texts = [form.format(text) for text in truths for form in ("{}", "NOT ({})")]
        expected = [
            [key for key, truth in enumerate(column) if truth is wanted]
            for column in truths.values()
            for wanted in (True, False)
        ]
        for text, found, keys in zip(texts, self.passing(texts, params), expected, strict=True):
            assert found == keys, (text, params)

    def spelled(self, given, params):
        form = self.random.choice([*given.literals, *([value] for value in given.parameters)])
        if isinstance(form, str):
            return form
        params[name := f"p{len(params)}"] = form[0]
        return f":{name}"

    def values_for(self, kind):
        """The index rounds a float to a float32 column's type and DuckDB does not, so only those
        that this leaves alone are given to one."""
        kind = kind.value_type if kind in LISTS else kind
        values = [given for given in GIVEN if given.typed.family == held_by(kind)[0]]
        if kind != pa.float32():
            return values
        safe = [*held_by(kind)[1], *FLOATS]
        return [g for g in values if not isinstance(g.typed.value, float) or g.typed.value in safe]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with et.open(tmp_path_factory.mktemp("types")) as store:
        yield World(store)


@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_a_column_compares_with_any_value_of_its_family(world, kind):
    name, cells, values = world.names[kind], world.cells[kind], world.values_for(kind)
    truths, params = {}, {}
    for given in values:
        for sign in ("=", *world.random.sample([*SIGNS][1:], 2)):
            value = world.spelled(given, params)
            if world.random.random() < 0.5:
                truths[f"{name} {sign} {value}"] = [compared(c, sign, given.typed) for c in cells]
            else:
                truths[f"{value} {sign} {name}"] = [compared(given.typed, sign, c) for c in cells]
    for _ in range(5):
        low, high = world.random.choices(values, k=2)
        text = f"{name} NOT BETWEEN {world.spelled(low, params)} AND {world.spelled(high, params)}"
        truths[text] = [
            any_of([compared(cell, "<", low.typed), compared(cell, ">", high.typed)])
            for cell in cells
        ]
    world.check(truths, params)


@pytest.mark.parametrize("kind", TYPES + LISTS, ids=str)
def test_in_is_any_of_several_equalities_and_a_list_is_any_of_its_items(world, kind):
    def is_in(cell, members):
        if cell is None or kind not in LISTS:
            return cell and any_of(compared(cell, "=", given.typed) for given in members)
        truths = [compared(item, "=", given.typed) is True for item in cell for given in members]
        return any_of([*truths, *(compared(g.typed, "=", g.typed) and False for g in members)])

    name, truths, params = world.names[kind], {}, {}
    for size in (1, 1, 3, 12, 90):
        members = world.random.choices(world.values_for(kind), k=size)
        expected = [is_in(cell, members) for cell in world.cells[kind]]
        truths[f"{name} IN ({', '.join(world.spelled(g, params) for g in members)})"] = expected
        forms = [world.random.choice(given.parameters) for given in members]
        params[f"list{len(truths)}"] = forms
        truths[f"{name} IN :list{len(truths)}"] = expected
    world.check(truths, params)


@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_two_columns_of_one_family_compare_and_all_else_is_refused(world, kind):
    name, family, truths = world.names[kind], held_by(kind)[0], {}
    for other in TYPES:
        if held_by(other)[0] != family:
            with pytest.raises(et.Error, match="cannot be compared"):
                world.passing([f"{name} = {world.names[other]}"], None)
            continue
        pairs = list(zip(world.cells[kind], world.cells[other], strict=True))
        for sign in ("=", "<", ">"):
            truths[f"{name} {sign} {world.names[other]}"] = [compared(a, sign, b) for a, b in pairs]
    world.check(truths)
    for other, value in {"number": 1, "time": date.min, "text": "x", "boolean": True}.items():
        if other != family:
            with pytest.raises(et.Error, match=r"cannot be compared|expected a time"):
                world.passing([f"{name} = :p"], {"p": value})


def test_the_model_is_duckdbs(world):
    duckdb = pytest.importorskip("duckdb")
    kinds = [kind for kind in TYPES if not pa.types.is_decimal256(kind)]
    # It cuts nanoseconds that have a zone to microseconds.
    kinds.remove(pa.timestamp("ns", "Asia/Tokyo"))
    database, answers, asked = duckdb.connect(), 0, 0
    database.execute("SET threads = 1; SET TimeZone = 'UTC'")
    database.from_arrow(world.table.select([world.names[kind] for kind in kinds])).create("t")

    def column(kind):
        name = world.names[kind]
        return f"nullif({name}, 'nan')" if float in map(type, held_by(kind)[1]) else name

    for kind in kinds:
        others = {given.sql: [given.typed] * SIZE for given in world.values_for(kind)}
        others |= {column(k): world.cells[k] for k in kinds if held_by(k)[0] == held_by(kind)[0]}
        for other, cells in others.items():
            asked += 1
            tests = ", ".join(f"{column(kind)} {sign} {other}" for sign in SIGNS)
            try:
                found = database.execute(f"SELECT {tests} FROM t").fetchall()
            except (duckdb.ConversionException, duckdb.BinderException):
                continue
            answers += 1
            for a, b, truths in zip(world.cells[kind], cells, found, strict=True):
                assert truths == tuple(compared(a, sign, b) for sign in SIGNS), (kind, a, other, b)
    assert answers > 0.8 * asked
