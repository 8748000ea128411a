"""Key-value stores as embedding tables. Each dedupes a batch and reads it in one call."""

import lmdb
import numpy as np
import rocksdict

from benchmarks.workload import DIM


def _sorted_items(work):
    order = np.argsort(work.keys.view(np.uint64))
    names = work.keys[order].astype(">i8").view("V8").tolist()
    return ((name, work.rows[row].tobytes()) for name, row in zip(names, order, strict=True))


def _lookup(read_many, keys, dedupe=True):
    if not dedupe:
        names = keys.astype(">i8").view("V8").tolist()
        return np.frombuffer(read_many(names), np.float32).reshape(-1, DIM)
    distinct, inverse = np.unique(keys.view(np.uint64), return_inverse=True)
    return _lookup(read_many, distinct, dedupe=False).take(inverse, axis=0)


class Lmdb:
    def __init__(self, work, folder):
        path = folder / "lmdb"
        built = path.exists()
        self._env = lmdb.open(str(path), map_size=8 << 30, readahead=False, sync=False)
        if not built:
            with self._env.begin(write=True) as writing:
                writing.cursor().putmulti(_sorted_items(work), append=True)
        self._reading = self._env.begin(buffers=False)
        self._cursor = self._reading.cursor()

    def _read_many(self, names):
        return b"".join([value for _, value in self._cursor.getmulti(names)])

    def lookup(self, keys, dedupe=True):
        return _lookup(self._read_many, keys, dedupe)

    def close(self):
        self._env.close()


class RocksDb:
    """Fully compacted, with a block cache of the same budget as ours.

    `tuned` turns compression off and reads through mmap. Otherwise it has the default options.
    """

    def __init__(self, work, folder, cache_bytes, tuned):
        blocks = rocksdict.BlockBasedOptions()
        blocks.set_block_cache(rocksdict.Cache(cache_bytes))
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(blocks)
        if tuned:
            options.set_compression_type(rocksdict.DBCompressionType.none())
            options.set_allow_mmap_reads(True)
        path = folder / f"rocksdb-{tuned}"
        built = path.exists()
        self._db = rocksdict.Rdict(str(path), options)
        if not built:
            writer = rocksdict.SstFileWriter(options)
            writer.open(str(folder / "rows.sst"))
            for name, row in _sorted_items(work):
                writer[name] = row
            writer.finish()
            self._db.ingest_external_file([str(folder / "rows.sst")])
            (folder / "rows.sst").unlink()

    def lookup(self, keys):
        return _lookup(lambda names: b"".join(self._db.get(names)), keys)

    def close(self):
        self._db.close()
