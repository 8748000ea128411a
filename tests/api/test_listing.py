"""Ways to see all that a table and its index hold."""

import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import embertier as et
from tests.expected import EDGE_KEYS, assert_same_bits, fill, rows_for


def test_keys_and_samples_are_those_that_are_live_and_cost_no_row_of_memory(path):
    with et.open(path, ram="1MiB") as store:
        table = fill(store, "t", np.arange(60_000), 128)
        store.commit()
        fill(store, "t", EDGE_KEYS, 128).delete(np.arange(2, 30_000))
        live = sorted({*EDGE_KEYS, *range(30_000, 60_000)})
        tracemalloc.start()
        keys, drawn = table.keys(), table.sample(100_000, seed=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 30_000 * 512
        assert sorted(keys) == live
        assert np.isin(drawn, live).all()
        assert np.allclose(np.histogram(drawn, 10, (30_000, 60_000))[0], 10_000, rtol=0.05)
        store.commit()
        store.compact()
        assert np.array_equal(table.sample(100_000, seed=1), drawn)
        assert not np.array_equal(table.sample(100_000, seed=2), drawn)
        with pytest.raises(ValueError, match="no key to draw"):
            store.create_table("none", 1).sample(1)


def test_arrow_has_the_original_ids_their_rows_and_their_attributes(empty):
    table, ids = empty.create_table("t", 4, key_type="str"), ["007", "é", "c"]
    table.upsert(ids, rows_for(et.hash_keys(ids), 4))
    got = table.to_arrow().read_all().to_pydict()
    assert sorted(got["key"]) == sorted(ids)
    assert_same_bits(np.float32(got["row"]), rows_for(et.hash_keys(got["key"]), 4))
    index = empty.create_index("t", attributes={"key": ids[:2], "tags": [["a", "b"], []]})
    wanted = {"key": ["é", "other", "007"], "tags": [[], None, ["a", "b"]]}
    assert index.attributes(wanted["key"]).to_pydict() == wanted
    assert sorted(index.attributes()["key"].to_pylist()) == sorted(ids)
    assert (
        empty.create_table("none", 2).to_arrow().read_all().schema.field("key").type == pa.int64()
    )


def test_a_cell_that_opens_its_store_again_is_told_how_to_go_on(empty):
    fill(empty, "t", [1])
    with pytest.raises(et.LockedError, match="reuse=True"):
        et.open(empty.path)
    again = et.open(empty.path, ram="64MiB", reuse=True)
    assert_same_bits(again["t"].lookup([1]), rows_for([1], 8))
    again.commit()
    again.close()
    assert len(et.open(empty.path, reuse=True)["t"]) == 1


def test_a_cell_that_removes_its_folder_starts_afresh(path):
    (old := et.open(path, reuse=True)).create_table("t", 2)
    shutil.rmtree(path)
    with et.open(path, reuse=True) as store:
        assert (list(store), store.commit(), repr(old).endswith("closed>")) == ([], 1, True)
