"""Rows that follow from their keys, so that a row served for the wrong key cannot pass."""

import numpy as np

from embertier.kernels import reference
from embertier.kernels.layout import DTYPES

EDGE_KEYS = [0, -1, 1, 2**63 - 1, -(2**63), 1 << 32, 2 << 32, 1 << 62, 3 << 61, -(1 << 40)]


def rows_for(keys, dim, salt=0):
    seeds = np.asarray(keys, np.int64).view(np.uint64)[..., None]
    mixed = (seeds ^ seeds >> 29) * 0x9E3779B97F4A7C15 + np.arange(dim, dtype=np.uint64) * 2**54
    mixed = (mixed + salt * 0x632BE59BD9B4E019 % 2**64) * 0xD6E8FEB86659FD93
    return (mixed >> 40).astype(np.float32) / 2**22 - 2


def as_stored(dtype, rows):
    """What a table of this dtype gives back."""
    code = DTYPES.index(dtype)
    return reference.decode(code, rows.shape[1], reference.encode(code, rows))


def assert_same_bits(got, wanted):
    got = got.cpu().numpy() if hasattr(got, "cpu") else got
    assert got.dtype == np.float32
    np.testing.assert_array_equal(
        got.view(np.uint32), np.asarray(wanted, np.float32).view(np.uint32), strict=True
    )


def content(table):
    """A table's keys, sorted, and their rows."""
    batches = [(np.empty(0, np.int64), np.empty((0, table.dim), np.float32)), *table.scan()]
    keys, rows = map(np.concatenate, zip(*batches, strict=True))
    return np.sort(keys), rows[np.argsort(keys)]


def assert_holds(table, keys, salt=0):
    """The table has exactly these keys, by each way of reading it."""
    keys = np.sort(np.asarray(keys, np.int64))
    wanted = as_stored(table.dtype, rows_for(keys, table.dim, salt))
    scanned_keys, scanned_rows = content(table)
    np.testing.assert_array_equal(scanned_keys, keys)
    assert_same_bits(scanned_rows, wanted)
    assert_same_bits(table.lookup(keys), wanted)
    assert len(table) == len(keys)


def fill(store, name, keys, dim=8, salt=0, **form):
    table = store.create_table(name, dim, exist_ok=True, **form)
    table.upsert(keys, rows_for(keys, dim, salt))
    return table


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
