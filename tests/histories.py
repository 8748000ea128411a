"""One seeded state machine for both backends, checked against plain dicts.

On a sharded store every rank runs the same history, and brings its share of each batch. A state is
{table: {key: Row}}, where a key is the one that was given: an integer or a string.
"""

import errno
import random
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import embertier as et
from embertier import distributed, nn, optim
from embertier.store.files import listings, segment
from embertier.store.files.local import LocalStorage
from embertier.store.options import Options
from tests.disks import Faulty, MemoryDisk
from tests.expected import content, rows_for

DIMS = {"trained": 200, "searched": 4, "named": 2}  # a few hundred trained rows fill the cache
KEYS, DEFAULT, RATE, EPS = 1500, 0.25, 0.5, 1e-3
MOVES = {"upsert": 6, "delete": 4, "step": 4, "read": 3, "search": 2, "attribute": 2, "commit": 6}
MOVES |= {"rollback": 2, "tag": 1, "untag": 1, "restore": 2, "compact": 2, "snapshot": 2}
MOVES |= {"follow": 4, "remake": 1, "reopen": 1, "crash": 3}


class Row(NamedTuple):
    values: np.ndarray
    squares: np.ndarray | float = 0.0  # Adagrad's state


class Commit(NamedTuple):
    tables: dict
    colours: dict  # the attribute of "searched"
    note: int  # in its meta, and in a file


def copied(commit):
    tables = {name: dict(rows) for name, rows in commit.tables.items()}
    return Commit(tables, dict(commit.colours), commit.note)


def hashed(keys):
    is_text = len(keys) and isinstance(keys[0], str)
    return et.hash_keys(keys) if is_text else np.array(keys, np.int64)


def assert_rows(got, rows, keys):
    wanted = [rows[key].values if key in rows else np.full(got.shape[1], DEFAULT) for key in keys]
    np.testing.assert_allclose(got, np.reshape(wanted, got.shape), rtol=0, atol=1e-4)


class History:
    def __init__(self, path, seed, in_memory, rank=0, size=0):
        """A `size` of 0 is a local store. In memory, each rank has a disk of its own."""
        self.path, self.rank, self.size, self.is_sharded = path, rank, max(size, 1), bool(size)
        self.dice, self.luck, self.salts = random.Random(seed), random.Random(rank), count(1)
        self.disk = MemoryDisk() if in_memory else LocalStorage()
        self.counted, self.calls_left, self.seen = None, None, Counter()
        self.now = Commit({name: {} for name in DIMS}, {}, 0)
        self.versions, self.tags = {}, {}
        self.store = self.open()
        for name in DIMS:
            self.create(name)
            self.upsert(name, range(0, KEYS, 3))
        self.commit()
        self.reader = self.open(readonly=True)

    def live(self, moves):
        for move in self.dice.choices(list(MOVES), list(MOVES.values()), k=moves):
            getattr(self, move)()
            self.seen[move] += 1
            if self.dice.random() < 0.3:  # not always, so that an index must catch up with much
                assert self.store.index("searched").stats()["rows"] == len(self.store["searched"])
            assert self.store.tags == self.tags
            assert {n: len(self.store[n]) for n in DIMS} == {
                name: len(rows) for name, rows in self.now.tables.items()
            }
        self.assert_holds(self.store, self.now)
        self.reopen()
        self.store.close()
        self.reader.close()
        return self.seen

    def open(self, **options):
        Options.storage = Faulty(self.disk, self.count_down)
        opener = distributed.open if self.is_sharded else et.open
        more = {"timeout": 60} if self.is_sharded else {}
        return opener(self.path, ram="1MiB", threads=2, **options, **more)

    def count_down(self, call):
        if self.calls_left is not None:
            self.calls_left -= self.counted in (call, None)
            if self.calls_left < 0:
                raise OSError(errno.EIO, "the power is off")

    def create(self, name):
        key_type = "str" if name == "named" else "int"
        self.store.create_table(name, DIMS[name], default=DEFAULT, key_type=key_type)
        if name == "searched":
            self.store.create_index(name, attributes={"key": [-1], "colour": [0]})

    def some_keys(self, name, keys=None):
        start, size = self.dice.randrange(KEYS // 3), self.dice.choice([1, 9, 90, KEYS])
        keys = keys or range(start, min(start + size, KEYS), self.dice.choice([1, 2]))
        return [f"{'long ' * (key % 12)}{key}" for key in keys] if name == "named" else [*keys]

    def some_table(self):
        return (name := self.dice.choice(list(DIMS))), self.some_keys(name)

    def mine(self, things):
        return things[self.rank :: self.size]

    def gathered(self, part):
        parts = [part] * self.size
        if self.is_sharded:
            torch.distributed.all_gather_object(parts, part)
        return parts

    def assert_holds(self, store, commit):
        is_sharded = isinstance(store, distributed.ShardedStore)
        for name, rows in commit.tables.items():
            parts = self.gathered(content(store[name])) if is_sharded else [content(store[name])]
            keys, values = map(np.concatenate, zip(*parts, strict=True))
            named = store[name].ids(keys)
            assert Counter(named) == Counter(rows.keys())
            assert_rows(values, rows, named)

    def assert_is(self, store, commit):
        self.assert_holds(store, commit)
        self.search(store, commit)
        assert (store.meta, store.read_file("note")) == ({"note": commit.note}, b"%d" % commit.note)

    def upsert(self, name=None, numbers=None):
        name, keys = (name, self.some_keys(name, numbers)) if name else self.some_table()
        values = rows_for(hashed(keys), DIMS[name], next(self.salts))
        self.store[name].upsert(self.mine(keys), self.mine(values))
        self.now.tables[name].update(zip(keys, map(Row, values), strict=True))

    def delete(self):
        name, keys = self.some_table()
        self.store[name].delete(self.mine(keys))
        for key in keys:
            self.now.tables[name].pop(key, None)

    def attribute(self):
        keys, colour = self.some_keys("searched"), self.dice.randrange(3)
        self.store.index("searched").set_attributes({"key": keys, "colour": [colour] * len(keys)})
        self.now.colours.update(dict.fromkeys(keys, colour))

    def step(self):
        """Ranks average their gradients, and each key is in one rank's batch."""
        keys, rows = self.some_keys("trained"), self.now.tables["trained"]
        gradients = rows_for(keys, DIMS["trained"], next(self.salts))
        layer = nn.Embedding(self.store["trained"], init_range=0)
        optimizer = optim.Adagrad(layer, RATE, EPS)
        given = torch.tensor(self.mine(gradients) * self.size)
        layer(np.array(self.mine(keys), np.int64)).backward(given)
        optimizer.step()
        for key, gradient in zip(keys, gradients, strict=True):
            values, squares = rows.get(key, Row(0.0))
            squares = squares + gradient**2
            rows[key] = Row(values - RATE * gradient / (np.sqrt(squares) + EPS), squares)

    def read(self, store=None, commit=None):
        name, keys = self.some_table()
        table, rows = (store or self.store)[name], (commit or self.now).tables[name]
        if self.dice.random() < 0.3:
            table.prefetch(keys).result()
        values, found = table.find(keys)
        assert found.tolist() == [key in rows for key in keys]
        assert_rows(values, rows, keys)
        assert_rows(table.pool(keys, range(len(keys) + 1)), rows, keys)

    def search(self, store=None, commit=None):
        commit, colour = commit or self.now, self.dice.choice([None, 0, 1])
        query, rows = rows_for([next(self.salts)], DIMS["searched"])[0], commit.tables["searched"]
        k = self.dice.choice([5, KEYS])
        where = None if colour is None else f"colour = {colour}"
        hits = (store or self.store).index("searched").search(query, k, 1, where=where)
        eligible = [key for key in rows if colour in (None, commit.colours.get(key))]
        best = sorted((rows[key].values @ query for key in eligible), reverse=True)[:k]
        np.testing.assert_allclose(hits.scores[0, : hits.counts[0]], best, atol=1e-4)
        assert set(hits.keys[0, : hits.counts[0]].tolist()) <= set(eligible)

    def commit(self):
        tag, note = self.dice.choice([None, None, "a", "b"]), next(self.salts)
        self.now, version = self.now._replace(note=note), self.store.version + 1
        self.versions[version] = copied(self.now)
        self.tags |= {tag: version} if tag else {}
        assert self.store.commit({"note": note}, files={"note": b"%d" % note}, tag=tag) == version

    def rollback(self):
        self.store.rollback()
        self.now = copied(self.versions[self.store.version])

    def tag(self):
        self.tags[name := self.dice.choice("ab")] = self.store.version
        self.store.tag(name)

    def untag(self):
        if self.tags.pop(name := self.dice.choice("ab"), None):
            self.store.untag(name)

    def restore(self):
        if (name := self.dice.choice("ab")) in self.tags:
            self.rollback()
            version = self.store.version + 1
            self.versions[version] = self.versions[self.tags[name]]
            self.now = copied(self.versions[version])
            assert self.store.restore(name) == version

    def compact(self):
        self.store.compact()

    def remake(self):
        self.store.drop_table(name := self.dice.choice(list(DIMS)))
        self.create(name)
        self.now.tables[name].clear()
        if name == "searched":
            self.now.colours.clear()

    def snapshot(self):
        """A rank with a disk of its own does not see all shards, as a snapshot must."""
        options = {name: self.dice.random() < 0.5 for name in ("copy", "optimizer_state")}
        if not (self.is_sharded and isinstance(self.disk, MemoryDisk)):
            self.store.snapshot(target := self.path.with_name("copy"), **options)
            with et.open(target, ram="1MiB", readonly=True) as copy:
                self.assert_is(copy, self.versions[self.store.version])
            self.gathered(None)

    def follow(self):
        """The reader stays at its version until it refreshes, and its feed tells what changed."""
        since, reader = self.reader.version, self.reader
        self.read(reader, self.versions[since])
        assert reader.refresh() == self.store.version
        before, after = self.versions[since], self.versions[reader.version]
        self.read(reader, after)
        self.search(reader, after)
        for name in ("trained", "searched"):
            old, new, feed = before.tables[name], after.tables[name], None
            with suppress(et.ResyncError):
                feed = [(keys, deleted) for keys, _, deleted in reader[name].changes(since)]
            if None not in (feeds := self.gathered(feed)):
                batches = (batch for part in feeds for batch in part)
                fed = {key: gone for batch in batches for key, gone in zip(*batch, strict=True)}
                assert all(gone == (key not in new) for key, gone in fed.items())
                assert {k for k in old | new if old.get(k) is not new.get(k)} <= fed.keys()

    def reopen(self):
        self.rollback()
        self.store.close()
        self.gathered(None)
        self.store = self.open()
        self.store.warm()
        self.check_all()

    def check_all(self):
        self.store.verify()
        self.assert_is(self.store, self.now)
        for name, version in self.tags.items():
            with self.open(readonly=True, at=name) as tagged:
                self.assert_is(tagged, self.versions[version])

    def crash(self):
        """One rank's disk fails for good in the middle of a change, and then all lose power."""
        move = self.dice.choice([self.commit, self.commit, self.restore, self.compact, self.tag])
        victim, self.counted = self.dice.randrange(self.size), self.dice.choice([None, "rename"])
        calls = 0 if self.counted else self.dice.randrange(30)
        before, is_done = (self.store.version, dict(self.tags)), False
        with suppress(et.StorageError, et.StateError, SystemExit), self.store:
            self.calls_left = calls if victim == self.rank else None
            move()
            is_done = True
            self.calls_left = -1
            raise SystemExit
        self.reader.close()
        is_done = any(self.gathered(is_done))
        if isinstance(self.disk, MemoryDisk):
            self.disk = self.disk.after_power_cut(self.luck.choice([0, 0.5]), self.luck)
        self.calls_left = None
        self.store, self.reader = self.open(), self.open(readonly=True)
        found = self.store.version, self.store.tags
        after = max(self.versions), self.tags
        assert found in ([after] if is_done else [before, after]), move.__name__
        self.seen["lost"] += found != after
        self.versions.pop(self.store.version + 1, None)
        self.now, self.tags = copied(self.versions[self.store.version]), self.store.tags
        self.check_all()


@contextmanager
def in_pages():
    """As in a very large store, runs have many segments and several pages."""
    with (
        patch.multiple(listings, PAGE_SEGMENTS=3, INLINE_SEGMENTS=1),
        patch.multiple(segment, MAX_RECORDS=100, _BATCH_BYTES=1 << 16),
    ):
        yield


def live(rank, size, path, seeds, in_memory, moves):
    """Gives how often each move was made, and how many changes a crash undid."""
    storage, seen = Options.storage, Counter()
    try:
        for seed in seeds:
            with in_pages() if seed % 2 else nullcontext():
                seen += History(path / str(seed) / "store", seed, in_memory, rank, size).live(moves)
    finally:
        Options.storage = storage
    return seen
