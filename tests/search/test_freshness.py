import threading

import numpy as np
import pytest

import embertier as et
from embertier import nn, optim
from embertier.search import build, loaded
from embertier.store.tiers import watch
from tests.searching import assert_exact, indexed, recall_of, topics

DIM, KEYS = 6, 1500


class World:
    """A writer and a reader beside plain dicts of (rows, attributes)."""

    def __init__(self, path, seed, **options):
        self.path, self.random, self.options = path, np.random.default_rng(seed), options
        self.metric = ["dot", "cosine"][seed % 2]
        self.writer = et.open(path, **options)
        self.writer.create_table("t", DIM)
        self.now = {}, {}
        self.upsert()
        self.writer.create_index("t", self.metric, {"key": [], "n": [], "tags": []})
        self.upsert()
        self.tag()
        self.reader = et.open(path, readonly=True, **options)
        self.read = self.committed

    def keys(self):
        return self.random.integers(KEYS, size=self.random.choice([1, 20, 900])).tolist()

    def upsert(self):
        rows = self.random.normal(size=(len(keys := self.keys()), DIM)).astype(np.float32)
        self.writer["t"].upsert(keys, rows)
        self.now = self.now[0] | dict(zip(keys, rows, strict=True)), self.now[1]

    def delete(self):
        self.writer["t"].delete(keys := self.keys())
        self.now = {k: self.now[0][k] for k in self.now[0].keys() - keys}, self.now[1]

    def describe(self):
        numbers = self.random.integers(4, size=len(keys := self.keys())).tolist()
        tags = [["a", "b", "c"][:n] for n in numbers]
        self.writer.index("t").set_attributes({"key": keys, "n": numbers, "tags": tags})
        self.now = self.now[0], self.now[1] | dict(zip(keys, numbers, strict=True))

    def calibrate(self):
        self.writer.index("t").calibrate(self.random.normal(size=(3, DIM)))

    def commit(self):
        self.writer.commit()
        self.committed = self.now

    def tag(self):
        self.writer.commit(tag="kept")
        self.tagged = self.committed = self.now

    def rollback(self):
        self.writer.rollback()
        self.now = self.committed

    def restore(self):
        self.writer.rollback()
        self.writer.restore("kept")
        self.now = self.committed = self.tagged

    def reopen(self):
        self.rollback()
        self.writer.close()
        self.writer = et.open(self.path, **self.options)

    def compact(self):
        self.writer.compact()

    def erase(self):
        """As the background does: tombstones go, and the index knows nothing of it."""
        self.writer._backend._engine.compact()

    def refresh(self):
        self.reader.refresh()
        self.read = self.committed
        self.check(self.reader, self.read)

    def search(self):
        self.check(self.writer, self.now)
        self.check(self.reader, self.read)

    def check(self, store, state):
        keys, queries = list(state[0]), self.random.normal(size=(2, DIM))
        numbers = np.array([state[1].get(key, -1) for key in keys])
        eligible = [numbers < 9, (numbers == 3) | (numbers == 0)]
        k = int(self.random.choice([5, KEYS]))
        hits = self.ask(store.index("t"), queries, k, 1, where=[None, "tags = 'c' OR n < 1"])
        rows = np.array(list(state[0].values())).reshape(-1, DIM)
        assert_exact(hits, queries, keys, rows, self.metric, np.array(eligible))

    def ask(self, index, *arguments, **options):
        return index.search(*arguments, **options)

    def live(self, steps):
        acts = [self.upsert, self.delete, self.describe, self.commit, self.refresh, self.search] * 3
        acts += [
            self.calibrate,
            self.tag,
            self.rollback,
            self.restore,
            self.reopen,
            self.compact,
            self.erase,
        ]
        for _ in range(steps):
            acts[self.random.integers(len(acts))]()
        self.search()
        self.writer.verify()
        self.rollback()
        self.writer.close()
        self.reader.close()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_histories_equal_brute_force(path, monkeypatch, caplog, seed):
    monkeypatch.setattr(build, "_FLAT_ROWS", 300)
    monkeypatch.setattr(loaded, "_LEAST_DRIFT", 100)
    monkeypatch.setattr(loaded, "_ROW_QUERIES", 4)
    monkeypatch.setattr(watch, "_MAX_KEYS", 1000)
    World(path, seed, ram=["1MiB", "64MiB"][seed // 2 % 2]).live(250)
    assert not caplog.records


def test_an_index_opens_without_a_rebuild_even_if_writes_followed_it(path, monkeypatch):
    rows = topics().items(20_000)
    with et.open(path) as store:
        indexed(store, rows)
        store["t"].upsert([5], rows[:1] * 9)
        store["t"].delete([0])
        store.commit()
        store.snapshot(path.with_name("copy"), optimizer_state=False)
    monkeypatch.delattr(build.Builder, "build")
    with et.open(path.with_name("copy"), readonly=True) as store:
        assert store.index("t").stats()["changed_rows"] == 2
        assert store.index("t").search(rows[0], 1).keys == 5


def test_training_steps_show_in_the_next_search(empty):
    index = indexed(empty, np.eye(2))
    layer = nn.Embedding(index.table)
    assert index.search([1, 0], 1).keys == 0
    layer([0, 7]).backward(layer.table_0.new_tensor([[5, 0], [-5, 0]]))
    optim.SGD(layer, lr=1).step()
    assert index.search([1, 0], 3).keys.tolist() == [[7, 1, 0]]


@pytest.mark.parametrize("who", ["writer", "committed writer", "reader"])
def test_upkeep_restores_the_lists_after_every_row_is_replaced_while_searches_go_on(path, who):
    old, new = topics(), topics(seed=1)
    rows, queries = new.items(30_000), new.queries(300)
    with et.open(path) as store:
        indexed(store, old.items(30_000)).calibrate(queries[100:])
    with et.open(path) as writer, et.open(path, readonly=True) as reader:
        index = (reader if who == "reader" else writer).index("t")
        writer["t"].upsert(range(30_000), rows)
        if who != "writer":
            writer.commit()
        reader.refresh()
        version, searches = writer.version, 0
        while not searches or index.stats()["rebuilding"]:
            assert recall_of(index.search(queries[:100], 100), queries[:100], rows) >= 0.93
            searches += 1
        assert index.stats()["changed_rows"] == 0
        assert 0.93 <= recall_of(index.search(queries[:100], 100), queries[:100], rows) < 1
        assert writer.version == version
        if who != "writer":
            writer.close()  # upkeep left nothing pending
    with et.open(path, readonly=True) as store:
        assert store.index("t")._indexes.live("t").loaded.view.drift == (
            30_000 if who == "reader" else 0
        )


def test_searches_beside_a_writer_see_whole_writes(empty):
    """Each write gives all rows one value, so a search must see one score."""
    index, scores, done = (
        indexed(empty, np.ones((3000, 8)), n=np.arange(3000)),
        [],
        threading.Event(),
    )

    def search():
        while not done.is_set():
            scores.append(index.search(np.ones((20, 8)), 1500, 1, where="n >= 0").scores)

    threads = [threading.Thread(target=search) for _ in range(2)]
    for thread in threads:
        thread.start()
    for step in range(2, 40):
        empty["t"].upsert(range(3000), np.full((3000, 8), step))
        index.set_attributes({"key": [step], "n": [step]})
        assert index.search(np.ones(8), 1).scores == 8 * step
    done.set()
    for thread in threads:
        thread.join()
    assert len({answer[0, 0] for answer in scores}) > 1
    assert all(answer.min() == answer.max() for answer in scores)


def test_compact_leaves_no_code_or_old_attribute_of_a_deleted_row(path):
    def stored():
        return b"".join(file.read_bytes() for file in (path / "data").iterdir())

    key = 0x1122334455667788
    with et.open(path) as store:
        store.create_table("t", 4).upsert([key, 1], np.ones((2, 4)))
        index = store.create_index("t", attributes={"key": range(9), "name": ["secret"] + [""] * 8})
        index.set_attributes({"key": [0], "name": [None]})
    with et.open(path) as store:
        store["t"].delete([key])
        store.commit(tag="now")
        assert b"secret" in stored()
        store.compact()
        assert b"secret" not in stored()
        assert key.to_bytes(8, "little") not in stored()


def test_an_index_takes_its_memory_from_the_budget_or_stays_on_disk(path):
    rows = topics().items(100_000)
    with et.open(path) as store:
        expected = indexed(store, rows).search(rows[:9], 300).keys
    for budget, fits in ((16 << 20, True), (4 << 20, False)):
        with et.open(path, ram=budget, readonly=True) as store:
            store["t"].lookup(range(100_000))
            index = store.index("t")
            assert np.array_equal(store["t"].lookup(range(100_000)), rows)
            assert np.array_equal(index.search(rows[:9], 300).keys, expected)
            sizes = index.stats()["bytes"]
            assert (sizes["ram"] > rows.size) == fits
            assert sizes["disk"] > rows.size
            assert 0.7 * budget < store.stats()["t"]["bytes"]["ram"] <= budget
