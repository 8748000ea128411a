"""The contract of both backends."""

import gc
import json
import os
import pickle
import signal
import sys

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn
from tests import processes
from tests.expected import assert_holds, assert_same_bits, files_in, fill, rows_for

pytestmark = pytest.mark.usefixtures("backend")


def test_only_a_commit_or_a_clean_exit_commits(path):
    with et.open(path) as store:
        fill(store, "t", [1])
    with pytest.raises(ZeroDivisionError), et.open(path) as store:
        fill(store, "t", [2]).delete([1 // 0])
    store = et.open(path)
    assert_holds(store["t"], [1])
    fill(store, "t", [3])
    with pytest.raises(et.Error, match="pending"):
        store.close()
    assert store.commit() == 2
    store.close()
    with pytest.raises(et.Error, match="closed"):
        store["t"].lookup([1])
    assert_holds(et.open(path, readonly=True)["t"], [1, 3])


def test_writes_that_are_dropped_in_silence_get_a_warning(path, caplog, backend):
    fill(et.open(path), "t", [1])
    if backend == "sharded":  # whose parts refer to each other
        gc.collect()
    with pytest.raises(SystemExit), et.open(path) as store:
        sys.exit(len(fill(store, "t", [1])))
    assert [record.getMessage() for record in caplog.records] == [
        f"{path} {why}, so its uncommitted writes are dropped"
        for why in ("was never closed", "was left by sys.exit()")
    ]


def test_meta_and_files_carry_forward_until_replaced(path):
    with et.open(path) as store:
        store.commit({"step": np.int64(7)}, files={"../a": b"1", "b": b""}, tag="first")
        store.commit()
    with et.open(path) as store:
        assert (store.meta, store.read_file("../a"), store.read_file("b")) == (
            {"step": 7},
            b"1",
            b"",
        )
        store.commit({}, files={"../a": None})
        with pytest.raises(KeyError, match="no file"):
            store.read_file("../a")
        store.restore("first")
        assert (store.meta, store.read_file("../a")) == ({"step": 7}, b"1")


def test_tables_are_listed_in_order_and_a_drop_can_be_rolled_back(path):
    with et.open(path) as store:
        for name in "cab":
            fill(store, name, [ord(name)])
        store.commit()
        store.drop_table("a")
        fill(store, "a", [5], dim=3)
        assert list(store) == ["c", "b", "a"]
        store.rollback()
        assert list(store) == ["c", "a", "b"]
        assert_holds(store["a"], [ord("a")])
        with pytest.raises(KeyError, match="c, a, b"):
            store["z"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("../x", 4),
        ("", 4),
        ("a\nb", 4),
        (7, 4),
        ("new", 0),
        ("new", 4097),
        ("new", 4.0),
        ("new", 4, "float64"),
        ("new", 4, "int8", float("nan")),
        ("t", 8),
    ],
)
def test_a_bad_table_is_refused(path, arguments):
    with et.open(path) as store:
        fill(store, "t", [1])
        with pytest.raises(et.Error) as refusal:
            store.create_table(*arguments)
        assert isinstance(refusal.value, ValueError)
        assert list(store) == ["t"]


def test_exist_ok_wants_the_same_form(path):
    with et.open(path) as store, pytest.raises(ValueError, match="exists with"):
        fill(store, "t", [1]).upsert([1], fill(store, "t", [1], dim=9).lookup([1]))


@pytest.mark.parametrize(
    "options",
    [
        {"ram": 1000},
        {"ram": "lots"},
        {"ram": "-4MiB"},
        {"ram": "9TiB"},
        {"gpu": 5},
        {"threads": 0},
        {"at": "live"},
        {"readonly": True},
        {"placement": {"t": "tape"}},
        {"placement": {"t": "gpu"}},
        {"placement": "no-such-plan.json"},
        {"gpu": "4MiB", "device": "cuda:99"},
    ],
    ids=str,
)
def test_bad_options_are_refused_before_the_folder_is_made(path, options):
    with pytest.raises(et.Error) as refusal:
        et.open(path, **options)
    assert isinstance(refusal.value, ValueError)
    assert not path.exists()


def test_a_folder_that_is_no_store_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(ValueError, match="not a store"):
        et.open(tmp_path)
    assert files_in(tmp_path) == {"thesis.tex": b"years of work"}


def test_a_second_writer_is_told_of_the_first(path):
    with et.open(path), pytest.raises(et.LockedError, match=f"process {os.getpid()}"):
        et.open(path)


def test_a_reader_writes_nothing(path):
    with et.open(path) as store:
        fill(store, "t", np.arange(50_000))
    before = files_in(path)
    with et.open(path, ram="1MiB", readonly=True) as reader:
        assert_holds(reader["t"], np.arange(50_000))
        for write in (reader.commit, reader.compact, lambda: reader["t"].delete([1])):
            with pytest.raises(et.Error, match="readonly"):
                write()
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(reader)
    assert files_in(path) == before


def test_a_plan_file_places_tables(path, tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"format": 1, "placement": {"cold": "disk", "pinned": "ram"}}))
    keys = np.arange(2000)
    with et.open(path) as store:
        for name, size in (("cold", 2000), ("pinned", 2000), ("rival", 40_000)):
            fill(store, name, np.arange(size))
    with et.open(path, ram="1MiB", placement=plan, readonly=True) as store:
        store.warm()
        for _ in range(5):
            store.lookup({"cold": keys, "rival": np.arange(40_000)})
        assert_same_bits(store["pinned"].lookup(keys), rows_for(keys, 8))
        stats = store.stats()
        assert (stats["cold"]["hits"]["ram"], stats["pinned"]["hits"]["disk"]) == (0, 0)
    with pytest.raises(ValueError, match="raise ram="):
        et.open(path, ram="1MiB", placement={"rival": "ram"})


def test_500_tables_need_few_descriptors(path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with et.open(sys.argv[1], ram="4MiB") as store:
            for part in range(3):
                for i in range(500):
                    fill(store, f"t{i}", [part, i + 3], dim=1 + i % 40, salt=i)
                store.commit()
        with et.open(sys.argv[1], ram="4MiB", readonly=True) as store:
            for i in range(500):
                assert_holds(store[f"t{i}"], [0, 1, 2, i + 3], salt=i)
            print(len(list(store)))
    """
    assert processes.run(script, path) == "500\n"


def test_a_signal_waits_for_the_end_of_a_save(path):
    """Else its handler could write rows that the saved weights do not go with."""
    model, versions = torch.nn.Linear(1, 1), []
    model.register_state_dict_pre_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    with et.open(path) as store:
        before = signal.signal(signal.SIGUSR1, lambda *_: versions.append(store.version))
        try:
            nn.save(store, model)
        finally:
            signal.signal(signal.SIGUSR1, before)
    assert versions == [1]


def test_neither_a_store_nor_what_refers_to_it_is_pickled(path):
    with et.open(path) as store:
        table = fill(store, "t", [1])
        for thing in (store, table, nn.Embedding(table)):
            with pytest.raises(TypeError, match="cannot be pickled; open it"):
                pickle.dumps(thing)
