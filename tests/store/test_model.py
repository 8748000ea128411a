"""Random histories at the smallest budget equal plain dicts, on every tier and dtype."""

import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import embertier as et
from embertier.kernels import reference
from embertier.kernels.layout import DTYPES
from tests.expected import EDGE_KEYS, as_stored, assert_same_bits, content, rows_for

DIMS = {"narrow": 3, "wide": 1000}  # a few hundred wide rows fill the cache
DEFAULT = 0.25
names = st.sampled_from(list(DIMS))
few = st.lists(st.sampled_from(EDGE_KEYS) | st.integers(0, 30), max_size=12)


def batches(most):
    spans = st.tuples(st.integers(0, most), st.sampled_from([1, 25, 120, most]))
    return (few | spans.map(lambda span: range(span[0], sum(span)))).map(
        lambda keys: np.array(keys, np.int64)
    )


def machine(dtype, most, **options):
    keys_of = batches(most)

    class History(RuleBasedStateMachine):
        """A state is {table: {key: the salt of its row}}."""

        def __init__(self):
            super().__init__()
            self.root = Path(tempfile.mkdtemp())
            self.store = self.open()
            for name, dim in DIMS.items():
                self.store.create_table(name, dim, dtype, DEFAULT)
            self.store.commit()
            self.reader = self.open(readonly=True)
            self.now, self.salt, self.tags = {name: {} for name in DIMS}, 0, {}
            self.versions = {1: copy.deepcopy(self.now)}

        def open(self, **more):
            return et.open(self.root / "store", ram="1MiB", threads=2, **options, **more)

        def teardown(self):
            self.equal(self.store, self.now)
            self.store.rollback()
            self.store.verify()
            self.store.close()
            self.reader.close()
            shutil.rmtree(self.root)

        def rows(self, state, name, keys):
            salts = np.array([state[name].get(key, -1) for key in keys.tolist()], np.int64)
            rows = np.full((len(keys), DIMS[name]), DEFAULT, np.float32)
            for salt in set(salts.tolist()) - {-1}:
                salted = salts == salt
                rows[salted] = as_stored(dtype, rows_for(keys[salted], DIMS[name], salt))
            return rows, salts >= 0

        def equal(self, store, state):
            for name in DIMS:
                keys, rows = content(store[name])
                assert keys.tolist() == sorted(state[name])
                assert_same_bits(rows, self.rows(state, name, keys)[0])

        def committed(self):
            return copy.deepcopy(self.versions[self.store.version])

        @rule(name=names, keys=keys_of, as_tensor=st.booleans())
        def upsert(self, name, keys, as_tensor):
            self.salt += 1
            rows = rows_for(keys, DIMS[name], self.salt)
            if as_tensor:
                rows = torch.from_numpy(rows).to(options.get("device", "cpu"))
            self.store[name].upsert(keys, rows)
            self.now[name].update(dict.fromkeys(keys.tolist(), self.salt))

        @rule(name=names, keys=keys_of)
        def delete(self, name, keys):
            self.store[name].delete(keys)
            for key in keys.tolist():
                self.now[name].pop(key, None)

        @rule(name=names, keys=keys_of, prefetch=st.booleans())
        def read(self, name, keys, prefetch):
            if prefetch:
                self.store[name].prefetch(keys).result()
            keys = np.repeat(keys, 2)[::2]
            keys.flags.writeable = False
            rows, found = self.rows(self.now, name, keys)
            offsets = sorted([0, len(keys) // 3, min(len(keys), 9), len(keys)])
            if len(keys) < 50 or not options.get("gpu"):  # long bags are slow in the interpreter
                pooled = reference.pool(rows, offsets, None, False)
                assert_same_bits(self.store[name].pool(keys, offsets), pooled)
            got, mask = self.store[name].find(keys)
            assert_same_bits(got, rows)
            assert mask.tolist() == found.tolist()

        @rule(tag=st.none() | st.sampled_from("ab"))
        def commit(self, tag):
            self.versions[self.store.commit(tag=tag)] = copy.deepcopy(self.now)
            self.tags |= {tag: self.store.version} if tag else {}

        @rule()
        def rollback(self):
            self.store.rollback()
            self.now = self.committed()

        @precondition(lambda self: self.tags)
        @rule(pick=st.integers(0, 1))
        def restore(self, pick):
            tag = sorted(self.tags)[pick % len(self.tags)]
            self.store.rollback()
            version = self.store.restore(tag)
            self.versions[version] = self.versions[self.tags[tag]]
            self.now = self.committed()

        @rule()
        def compact(self):
            self.store.compact()

        @rule(warm=st.booleans())
        def reopen(self, warm):
            self.rollback()
            self.store.close()
            self.store = self.open()
            if warm:
                self.store.warm()

        @rule(refresh=st.booleans(), keys=keys_of)
        def read_elsewhere(self, refresh, keys):
            before = self.reader.version
            if refresh:
                assert self.reader.refresh() == self.store.version
            state = self.versions[self.reader.version]
            for name, rows in self.reader.lookup(dict.fromkeys(DIMS, keys)).items():
                assert_same_bits(rows, self.rows(state, name, keys)[0])
                self.follow_feed(name, before, state)

        def follow_feed(self, name, since, state):
            try:
                feed, known = self.reader[name].changes(since), set(self.versions[since][name])
            except et.ResyncError:
                feed, known = self.reader[name].changes(0), set()
            fed = set()
            for keys, rows, deleted in feed:
                assert_same_bits(rows, self.rows(state, name, keys)[0])
                known = (known | set(keys.tolist())) - set(keys[deleted].tolist())
                fed |= set(keys.tolist())
            assert known == set(state[name])
            assert {
                k for k, salt in state[name].items() - self.versions[since][name].items()
            } <= fed

        @rule()
        def snapshot(self):
            self.store.snapshot(self.root / "copy")
            with et.open(self.root / "copy", readonly=True) as replica:
                self.equal(replica, self.versions[self.store.version])

        @invariant()
        def counts_and_some_rows_agree(self):
            assert {name: len(self.store[name]) for name in DIMS} == {
                name: len(rows) for name, rows in self.now.items()
            }
            assert self.store.tags == self.tags
            keys = np.array([*EDGE_KEYS, *range(2, 12)])
            assert_same_bits(self.store["wide"].lookup(keys), self.rows(self.now, "wide", keys)[0])

    return History


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "placement", [None, {"narrow": "ram", "wide": "disk"}], ids=["auto", "set"]
)
def test_on_the_host(dtype, placement):
    steps = settings(max_examples=12, stateful_step_count=40)
    run_state_machine_as_test(machine(dtype, 2600, placement=placement), settings=steps)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4"])  # of each kind of layout
def test_on_the_gpu(dtype, device):
    steps = settings(max_examples=10 if device == "cuda" else 3, stateful_step_count=20)
    most = 2600 if device == "cuda" else 260
    run_state_machine_as_test(machine(dtype, most, gpu="1MiB", device=device), settings=steps)
