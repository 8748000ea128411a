"""What becomes of attributes' values: as they are read, stored, and joined by other types."""

from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import embertier as et
from tests.searching import indexed

PRICE, FAR = Decimal("19.99"), datetime(9999, 12, 31)


def keys_where(index, where, value=None):
    hits = index.search([1], 100, where=where, params={"p": value})
    return hits.keys[0, : hits.counts[0]].tolist()


def attach(index, table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as file:
        file.write_table(table)
    index._backend.records.attach("t", {"attributes.00": memoryview(sink.getvalue())})


PAIRS = [
    ((PRICE, pa.decimal128(10, 2)), (Decimal("0.007"), None)),
    ((PRICE, pa.decimal128(10, 2)), (2**63 - 1, None)),
    ((PRICE, pa.decimal128(10, 2)), (0.07, None)),
    ((PRICE, pa.decimal128(38, 2)), (Decimal(10**35 + 1), pa.decimal128(38, 2))),
    ((PRICE, pa.decimal128(38, 18)), (Decimal(10**37 + 1), pa.decimal128(38, 0))),
    ((PRICE, None), (0.5, pa.float32())),
    ((2**64 - 1, pa.uint64()), (7, None)),
    ((2**64 - 1, pa.uint64()), (PRICE, None)),
    ((2**53 + 1, None), (7.0, None)),
    ((-1, pa.int8()), (2**32 - 1, pa.uint32())),
    ((FAR, None), (datetime(2024, 5, 31), pa.timestamp("ns"))),
    ((date.max, None), (date.min, pa.date64())),
]


@pytest.mark.parametrize("in_lists", [False, True])
def test_each_value_is_still_found_after_another_type_has_joined_its_column(empty, in_lists):
    index = indexed(empty, np.ones((9, 1)))
    for number, pair in enumerate(PAIRS + [pair[::-1] for pair in PAIRS]):
        name, expected = f"c{number}", [[0, 1, 2, 3, 4, 5, 6, 7], []]
        for (value, kind), keys in zip(pair, (range(8), [8]), strict=True):
            column = pa.array([value] * len(keys), kind)
            if in_lists:
                column = pa.ListArray.from_arrays(np.arange(len(keys) + 1), column)
            index.set_attributes({"key": keys, name: column})
            assert [keys_where(index, f"{name} = :p", given[0]) for given in pair] == expected, pair
            expected[1] = [8]
        empty.commit()
        empty.compact()
        assert [keys_where(index, f"{name} = :p", given[0]) for given in pair] == expected, pair


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.uint64([2**64 - 1]), [-1]),
        ([2**53 + 1], [0.5]),
        ([FAR], np.array([1], "M8[ns]")),
        ([PRICE], ["19.99"]),
        ([PRICE], [[PRICE]]),
        ([True], [1]),
    ],
)
def test_values_that_no_one_type_holds_are_refused(empty, old, new):
    index = indexed(empty, np.ones((1, 1)), c=old)
    with pytest.raises(TypeError, match="give them another name"):
        index.set_attributes({"key": [1], "c": new})
    assert keys_where(index, "c = :p", old[0]) == [0]


def test_float32_widens_only_for_a_value_that_it_cannot_hold(empty):
    index = indexed(empty, np.ones((2, 1)), x=np.float32([0.1, 0.1]))
    for value in (3, 0.5):
        index.set_attributes({"key": [1], "x": [value]})
        assert keys_where(index, "x IN (0.1, :p)", value) == [0, 1]
    index.set_attributes({"key": [1], "x": [1e300]})
    assert keys_where(index, "x IN (1e300, :p)", np.float32(0.1)) == [0, 1]


def test_decimals_are_stored_whole_and_shown_as_their_nearest_floats(path):
    close = [PRICE, PRICE + Decimal("1e-20")]
    hundreds = pa.array([Decimal(300), None], pa.decimal128(3, -2))
    with et.open(path) as store:
        indexed(store, np.ones((2, 1)), close=close, lists=[close, None], hundreds=hundreds)
    with et.open(path, readonly=True) as store:
        index = store.index("t")
        assert keys_where(index, "close = 19.99") == keys_where(index, "hundreds = 300") == [0]
        assert index.search([1]).to_arrow().drop(["query", "key", "score"]).to_pydict() == {
            "close": [19.99, 19.99],
            "lists": [[19.99, 19.99], None],
            "hundreds": [300, None],
        }


def test_decimals_that_format_1_kept_as_floats_are_mended_by_setting_them_again(empty):
    index, prices = indexed(empty, np.ones((2, 1))), pa.array([PRICE, Decimal("0.50")])
    attach(index, pa.table({"key": [0, 1], "price": [19.990000000000002, 0.5]}))
    assert keys_where(index, "price = :p", Decimal("0.5")) == [1]
    index.set_attributes({"key": [0, 1], "price": prices})
    assert keys_where(index, "price = 19.99") == [0]


def test_attributes_of_a_newer_format_are_refused(empty):
    index = indexed(empty, np.ones((1, 1)))
    attach(index, pa.table({"key": [0]}, metadata={"format": "3"}))
    with pytest.raises(et.Error, match="format version 3"):
        index.search([1])
    empty.rollback()


def test_no_time_in_a_list_is_cut_short(empty):
    pd = pytest.importorskip("pandas")
    times = [pd.Timestamp(1), None, pd.Timestamp(2)]
    index = indexed(empty, np.ones((3, 1)), at=times, ats=[times[:1], None, times])
    for name in ("at", "ats"):
        assert keys_where(index, f"{name} = :p", pd.Timestamp(2)) == [2]
    with pytest.raises(TypeError, match="both dates and timestamps"):
        index.set_attributes({"key": [0, 1], "day": [date.min, datetime(2024, 5, 31, 18, 30)]})


def test_a_key_whose_attributes_are_all_null_is_erased(empty):
    key = int.from_bytes(b"forgetme", "little")
    (table := empty.create_table("t", 2)).upsert([1, key], np.ones((2, 2)))
    index = empty.create_index("t", attributes={"key": [1, key], "n": [7, 8]})
    for gone, left in ((key, [1]), (1, [])):
        empty.commit()
        table.delete([gone])
        index.set_attributes({"key": [gone], "n": [None]})
        empty.commit()
        empty.compact()
        assert not any(b"forgetme" in file.read_bytes() for file in empty.path.rglob("*.*"))
        assert index.search([1, 1], where="n = 7").to_arrow()["key"].to_pylist() == left
