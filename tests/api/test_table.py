"""The contract of both backends."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

import embertier as et
from tests.expected import EDGE_KEYS, assert_holds, assert_same_bits, fill, rows_for

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def store(path):
    with et.open(path, ram="4MiB") as store:
        yield store


def test_a_missing_key_gives_the_default_and_is_never_stored(store):
    table = fill(store, "t", [5], default=-1.5)
    rows, found = table.find([[5, 6], [6, 5]])
    assert found.tolist() == [[True, False], [False, True]]
    assert_same_bits(rows, np.where(found[..., None], rows_for(5 * np.ones((2, 2), int), 8), -1.5))
    store.commit()
    assert_holds(table, [5])
    assert store.stats()["t"]["cached_rows"]["ram"] == 1


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        lambda keys: np.array(keys).view(np.uint64),
        lambda keys: np.array(keys, ">i8"),
        lambda keys: np.repeat(keys, 2)[::2],
        lambda keys: np.frombuffer(np.array(keys).tobytes(), np.int64),
        lambda keys: [key % 2**64 if i % 2 else key for i, key in enumerate(keys)],
        lambda keys: pytest.importorskip("pandas").Series(keys),
        lambda keys: pytest.importorskip("pandas").Series(keys, dtype="Int64"),
        pa.array,
        lambda keys: pa.chunked_array([keys[:3], keys[3:]]),
        lambda keys: pytest.importorskip("polars").Series(keys),
        lambda keys: pytest.importorskip("polars").Series(np.array(keys).view(np.uint64)),
        lambda keys: SimpleNamespace(__arrow_c_array__=pa.array(keys).__arrow_c_array__),
        torch.tensor,
    ],
)
def test_every_form_of_keys_finds_the_same_rows(store, convert):
    table = fill(store, "t", EDGE_KEYS)
    assert_same_bits(table.lookup(convert(EDGE_KEYS)), rows_for(EDGE_KEYS, 8))


def test_a_tensor_in_gives_tensors_out(store):
    table, keys = fill(store, "t", [1, 2]), torch.tensor([2, 1], dtype=torch.int32)
    results = *table.find(keys), table.pool(keys, [0, 2]), store.lookup({"t": keys})["t"]
    assert all(isinstance(result, torch.Tensor) for result in results)
    out = torch.empty(2, 8)
    assert table.lookup(keys, out=out) is out
    assert_same_bits(out, rows_for([2, 1], 8))


def test_the_shape_follows_the_keys(store):
    table = fill(store, "t", [1])
    shapes = [table.lookup(keys).shape for keys in (1, [], [[]], np.ones((2, 3, 4), np.int8))]
    assert shapes == [(8,), (0, 8), (1, 0, 8), (2, 3, 4, 8)]
    assert table.pool([], [0]).shape == (0, 8)
    assert_same_bits(table.pool([], [0, 0], "mean"), np.zeros((1, 8)))


@pytest.mark.parametrize("size", [3, 200_000], ids=["cached", "straight to disk"])
def test_of_duplicate_keys_the_last_wins(store, size):
    keys = np.arange(size)
    rows = np.concatenate([rows_for(keys, 8, salt=1), rows_for(keys[::-1], 8)])
    store.create_table("t", 8).upsert(np.concatenate([keys, keys[::-1]]), rows)
    assert_holds(store["t"], keys)


def test_one_call_reads_tables_of_mixed_forms(store):
    forms = {"a": (3, "float32"), "b": (64, "int8"), "c": (5, "float32"), "d": (1, "float16")}
    for name, (dim, dtype) in forms.items():
        fill(store, name, np.arange(30_000), dim, dtype=dtype, default=dim)
    request = {"d": [], "a": np.arange(29_000, 49_000), "b": [[7, -1]], "c": np.arange(5)}
    for _ in ("cold", "hot"):
        got = store.lookup(request)
        assert list(got) == list(request)
        for name, keys in request.items():
            assert_same_bits(got[name], store[name].lookup(keys))


def test_one_call_reads_many_tables_of_one_form_with_keys_in_any_layout(store):
    random, request = np.random.default_rng(0), {}
    for i, size in enumerate([0, 0, 1, 17, 128, 0, 15, 20_000, 33, 0]):
        fill(store, name := f"t{i}", np.arange(100), salt=i, default=i)
        request[name] = random.integers(0, 120, 2 * size)[:: -2 if i % 2 else 2]
        request[name].flags.writeable = False
    for name, rows in store.lookup(request).items():
        keys, i = request[name], int(name[1:])
        assert_same_bits(rows, np.where(keys[:, None] < 100, rows_for(keys, 8, i), np.float32(i)))
    with pytest.raises(TypeError, match="table 't3': keys must be integers"):
        store.lookup(request | {"t3": np.ones(2)})


def test_string_keys_keep_their_originals(path):
    words = ["007", "7", "", "é√😀", "x" * 4096, "a\0", "a"]
    with et.open(path) as store:
        table = store.create_table("t", 8, key_type="str")
        table.upsert(words, rows_for(et.hash_keys(words), 8))
        table.delete(["7"])
    table = et.open(path, readonly=True)["t"]  # a table keeps its store open
    assert table.ids(et.hash_keys(words)) == [None if word == "7" else word for word in words]
    assert_holds(table, et.hash_keys([word for word in words if word != "7"]))
    assert table.find(pa.array(["007", "7"]))[1].tolist() == [True, False]


def test_string_keys_may_be_utf8_bytes(store):
    table = store.create_table("t", 1, key_type="str")
    table.upsert(np.array([b"fig", "é".encode()]), [[1], [2]])
    assert table.lookup(["é", "fig"]).tolist() == table.lookup([b"\xc3\xa9", b"fig"]).tolist()
    assert (table.lookup("é").tolist(), table.ids([b"fig"])) == ([2], ["fig"])
    for keys, message in ([b"\xe9"], "UTF-8"), ([b"a", "b"], "all be strings"):
        with pytest.raises(et.Error, match=message):
            table.lookup(keys)


def test_a_polars_frame_gives_keys_rows_queries_and_attributes(store):
    polars, rows = pytest.importorskip("polars"), np.eye(2, dtype=np.float32)
    frame = polars.DataFrame({"key": ["a", "b"], "array": rows, "list": rows.tolist()})
    table = store.create_table("t", 2, key_type="str")
    for given in (frame["array"], frame["list"], polars.DataFrame(rows)):
        table.upsert(frame["key"], given)
        assert_same_bits(table.lookup(frame["key"].cast(polars.Categorical)), rows)
    assert table.lookup(frame.select("key")).shape == (2, 1, 2)
    assert table.pool(frame["key"], polars.Series([0, 2])).tolist() == [[1, 1]]
    index = store.create_index("t", attributes=polars.DataFrame({"key": ["a", "b"], "n": [1, 2]}))
    for queries in (frame["array"], frame["list"], polars.DataFrame(rows)):
        assert index.search(queries, 1, where="n = 2").scores.tolist() == [[0], [1]]


ROW = np.ones((1, 2))
BAD_CALLS = {
    "float keys": (lambda t: t.lookup([1.0]), "integers"),
    "a float array": (lambda t: t.delete(np.ones(1)), "integers"),
    "bool keys": (lambda t: t.lookup([True]), "integers"),
    "a null key": (lambda t: t.lookup(pa.array([1, None])), "null"),
    "a null in Polars": (
        lambda t: t.lookup(pytest.importorskip("polars").Series([1, None])),
        "null",
    ),
    "bytes": (lambda t: t.lookup([b"a"]), "key_type"),
    "None": (lambda t: t.lookup([1, None]), "integers"),
    "ragged keys": (lambda t: t.lookup([[1], [1, 2]]), "integers"),
    "a key of 65 bits": (lambda t: t.lookup([2**64]), "64 bits"),
    "string keys": (lambda t: t.upsert(["a"], ROW), "key_type"),
    "too few rows": (lambda t: t.upsert([1, 2], ROW), "shape"),
    "a wrong dim": (lambda t: t.upsert([1], np.ones((1, 3))), "shape"),
    "NaN": (lambda t: t.upsert([1, 9], [[1, 1], [1, np.nan]]), r"rows\[1, 1\]"),
    "infinity": (lambda t: t.upsert([1], ROW * np.inf), "finite"),
    "above float32": (lambda t: t.upsert([1], ROW * 1e39), "overflows float32"),
    "above float16": (lambda t: t.upsert([9, 1], [[0, 0], [0, 65520]]), "key 1.*float16"),
    "no leading 0": (lambda t: t.pool([1, 2], [1, 2]), "offsets"),
    "no end": (lambda t: t.pool([1, 2], [0, 1]), "offsets"),
    "falling offsets": (lambda t: t.pool([1, 2], [0, 9, 2]), "decrease"),
    "no offsets": (lambda t: t.pool([], []), "offsets"),
    "too few weights": (lambda t: t.pool([1, 2], [0, 2], weights=[1]), "weights"),
    "a mode": (lambda t: t.pool([1], [0, 1], "max"), "mode"),
    "a small out": (lambda t: t.lookup([1, 2], out=np.empty((1, 2), np.float32)), "out"),
    "a float64 out": (lambda t: t.lookup([1], out=np.empty((1, 2))), "out"),
    "a future version": (lambda t: t.changes(since=9), "since"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_is_refused_and_changes_nothing(store, case):
    call, message = BAD_CALLS[case]
    table = fill(store, "t", [1, 2], 2, dtype="float16")
    store.commit()
    with pytest.raises(et.Error, match=message) as refusal:
        call(table)
    assert isinstance(refusal.value, ValueError | TypeError)
    assert_holds(table, [1, 2])
    store.close()  # raises if anything is pending


@pytest.mark.parametrize(
    ("dtype", "row"), [("bfloat16", [0, 3.4e38]), ("int8", [-3e38, 3e38]), ("int4", [-7e4, 0])]
)
def test_values_that_overflow_the_dtype_are_refused(store, dtype, row):
    with pytest.raises(ValueError, match=f"overflow {dtype}"):
        store.create_table("t", 2, dtype).upsert([1], [row])
