"""A store of each format version, as that version wrote it, opens whole."""

import shutil

import embertier as et
from embertier.kernels.layout import DTYPES
from tests.expected import EDGE_KEYS, assert_holds
from tests.processes import ROOT


def test_format_1(path):
    shutil.copytree(ROOT / "tests/stores/format-1", path)
    words = ["007", "é" * 30]
    with et.open(path) as store:
        store.verify()
        store.warm()
        assert (store.version, store.meta, store.tags) == (2, {"step": 1}, {"first": 1})
        assert store.read_file("note") == b"synthetic"
        assert_holds(store["float32"], EDGE_KEYS[3:])
        assert_holds(store["words"], et.hash_keys(words))
        assert store["words"].ids(words) == words
        store.restore("first")
        for dtype in DTYPES:
            assert_holds(store[dtype], EDGE_KEYS)
            assert (store[dtype].dtype, store[dtype].default) == (dtype, 0.5)
