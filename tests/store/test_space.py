"""Disk follows the rows that are kept, and not the number of tags, deletions or hashed ids."""

import numpy as np
import pytest

import embertier as et
from benchmarks.launching import on_ranks
from embertier import distributed, nn, optim
from embertier.search.loaded import Rebuild
from embertier.store.files import segment
from embertier.store.tiers import merges, watch
from tests.expected import assert_holds, assert_same_bits, content, files_in, fill, rows_for

KEYS = np.arange(5000)


def disk_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*.seg"))


@pytest.mark.parametrize("daily", [False, True], ids=["compacted once", "compacted daily"])
def test_tags_share_their_files_through_compaction(path, daily):
    with et.open(path) as store:
        table = fill(store, "t", KEYS, 32)
        store.commit()
        whole = disk_bytes(path)
        for day in range(9):
            table.delete([day])
            store.commit(tag=f"day-{day}")
            if daily or day == 8:
                store.compact()
        assert disk_bytes(path) < 1.05 * whole
        before = files_in(path / "data")
        store.compact()
        assert files_in(path / "data") == before
        assert store.stats()["t"]["segments"] <= 2
    for day in range(9):
        assert_holds(et.open(path, readonly=True, at=f"day-{day}")["t"], KEYS[day + 1 :])


def _shard_and_copy(rank, _size, path):
    with distributed.open(path) as store:
        store.snapshot(path.with_name("copy"), copy=True)
        layer = nn.Embedding(store.create_table("hashed", 1), hash_rows=10)
        layer(KEYS[rank:1000:2])
        assert layer.collision_rate() == 0.99
        store.rollback()


@pytest.mark.slow
def test_tags_share_their_files_through_sharding(path):
    with et.open(path) as store:
        table = fill(store, "t", KEYS, 32)
        store.commit()
        whole = disk_bytes(path)
        for day in range(9):
            table.delete([day])
            store.commit(tag=f"day-{day}")
    on_ranks(2, _shard_and_copy, path)
    assert disk_bytes(path) < 2.1 * whole
    assert {file.stat().st_nlink for file in path.rglob("*.seg")} == {1}
    for _ in ("sharded", "joined and compacted"):
        for day in range(9):
            assert_holds(et.open(path, readonly=True, at=f"day-{day}")["t"], KEYS[day + 1 :])
        with et.open(path) as store:
            store.compact()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_compaction_keeps_each_tags_rows_and_feed_and_no_other_key(path, monkeypatch, seed):
    def view(source):
        keys, rows = content(source["t"])
        feeds = {}
        for since in range(source.version):
            try:
                batches = list(source["t"].changes(since))
            except et.ResyncError:
                continue
            feeds[since] = {key for keys, _, gone in batches for key in keys[~gone].tolist()}
        return keys, rows, feeds

    def views():
        return [
            view(et.open(path, ram="1MiB", readonly=True, at=tag)) for tag in (None, *store.tags)
        ]

    monkeypatch.setattr(segment, "MAX_RECORDS", 40)
    monkeypatch.setattr(segment, "_BATCH_BYTES", 2000)
    random = np.random.default_rng(seed)
    pool = random.integers(1 << 60, 1 << 62, 150)
    with et.open(path) as store:
        table = fill(store, "t", pool)
        for turn in range(1, 19):
            fill(store, "t", random.choice(pool, 20), salt=int(random.integers(2)))
            table.delete(random.choice(pool, random.choice([0, 12])))
            store.commit(tag=f"tag-{random.integers(7)}" if turn % 4 else None)
            if turn % 7 == 0:
                store.restore(random.choice(list(store.tags)))
            if turn % 6 == 0:
                before = views()
                store.compact()
                for (keys, rows, feeds), old in zip(views(), before, strict=True):
                    assert np.array_equal(keys, old[0])
                    assert_same_bits(rows, old[1])
                    assert feeds.items() <= old[2].items()
        store.verify()
        for tag in [*store.tags, None]:
            kept = {key for keys, _, _ in views() for key in keys.tolist()}
            stored = b"".join(files_in(path / "data").values())
            assert {key for key in pool.tolist() if key.to_bytes(8, "little") in stored} == kept
            if tag:
                store.untag(tag)


def assert_bounded(store, name):
    """Each column may have 1 MiB of waste besides. A merge under way needs spare disk."""
    if merging := store._backend._engine.compactor._thread:
        merging.join()
    columns = store._backend._catalog.table(name).columns.values()
    live = sum((c.count + len(c.dirty)) * (c.width + 23) for c in columns)
    limit = merges.MAX_SPACE * live + len(columns) * (1.2 * 2**20)
    assert store.stats()[name]["bytes"]["disk"] <= limit


@pytest.mark.parametrize("key_type", ["int", "str"])
def test_keys_that_come_and_go_between_commits_leave_the_disk(path, key_type):
    def batch(step):
        keys = KEYS + step * len(KEYS)
        return keys if key_type == "int" else list(map(str, keys.tolist()))

    with et.open(path, ram="1MiB") as store:
        table = store.create_table("t", 64, key_type=key_type)
        table.upsert(batch(0), rows_for(KEYS, 64))
        first = store.commit()
        for step in range(1, 16):
            table.upsert(batch(step), rows_for(KEYS, 64, step))
            table.delete(batch(step - 1))
        # Three records for each of two batches, two of deletions, the commit, and a merge's output.
        assert store.stats()["t"]["bytes"]["disk"] < 11 * len(KEYS) * 350 + (1 << 20)
        assert not any(table.find(batch(step))[1].any() for step in range(15))
        assert_same_bits(table.lookup(batch(15)), rows_for(KEYS, 64, 15))
        store.commit()
        reader = et.open(path, readonly=True)["t"]
        assert (len(content(reader)[0]), reader.find(batch(0))[1].any()) == (len(KEYS), False)
        assert store.version == first + 1


def test_expired_keys_and_counts_leave_the_disk_between_commits(path):
    with et.open(path, ram="1MiB") as store:
        layer = nn.Embedding(store.create_table("t", 32), min_count=2, expire_after=1)
        optimizer = optim.SGD(layer)
        for step in range(20):
            keys = np.arange(12_000) + step * 12_000
            layer(np.append(keys, keys[:3000])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert len(layer.table) == 3000
        assert_bounded(store, "t")


@pytest.mark.parametrize("committed", [False, True], ids=["new index", "committed index"])
def test_an_index_loses_the_keys_that_left_no_tombstone(path, monkeypatch, committed):
    monkeypatch.setattr(watch, "_MAX_KEYS", 100)
    with et.open(path, ram="1MiB") as store:
        table = fill(store, "t", [-1], 64)
        if committed:
            store.create_index("t")
            store.commit()
        fill(store, "t", KEYS[:200], 64)
        index = store.create_index("t", exist_ok=True)
        assert index.stats()["rows"] == 201
        for step in range(8):
            fill(store, "t", KEYS + step * len(KEYS), 64)
            table.delete(KEYS + step * len(KEYS))
        hits = index.search(rows_for([1], 64), k=300, recall=1)
        assert hits.keys[0, : hits.counts[0]].tolist() == [-1]


def test_an_index_is_built_beside_writes_that_leave_no_tombstone(path, monkeypatch):
    def build_during_churn(rebuild, check):
        built = build(rebuild, check)
        for step in range(8):
            fill(store, "t", KEYS + step * len(KEYS), 64)
            table.delete(KEYS + step * len(KEYS))
        return built

    build = Rebuild.run
    monkeypatch.setattr(Rebuild, "run", build_during_churn)
    monkeypatch.setattr(watch, "_MAX_KEYS", 100)
    with et.open(path, ram="1MiB") as store:
        table = fill(store, "t", [-1, *KEYS[:200]], 64)
        hits = store.create_index("t").search(rows_for([1], 64), k=300, recall=1)
        assert hits.keys[0, : hits.counts[0]].tolist() == [-1]


def test_hashed_ids_are_counted_in_bounded_space(path):
    ids, rows = np.arange(400_000), 20_000
    for part in (ids[:30_000], ids[:300_000], ids[200_000:]):
        with et.open(path, ram="8MiB") as store:
            layer = nn.Embedding(store.create_table("t", 1, exist_ok=True), hash_rows=rows)
            for batch in np.array_split(part, 3):
                layer(batch)
            pending = layer.collision_rate()
            store.commit()
            assert layer.collision_rate() == pending
            seen = len(layer.table) / (1 - pending)
            assert seen == pytest.approx(part[-1] + 1, rel=0.04)
            store.compact()
    assert disk_bytes(path) < 27 * (2 * rows + 25_000)
