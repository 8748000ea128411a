"""Binary files of vectors come in exactly, and damaged ones get a message."""

import gzip
import struct
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from pyarrow import feather

import embertier as et
from embertier.formats.batches import Reading
from embertier.formats.vectors import BINARY, about
from tests.expected import rows_for

ROWS = np.array([[0.5, 0, 3], [0, 0, -4.5], [1.5, 8, 0.75]], np.float32)
BYTES = np.array([[1, 2, 200], [3, 128, 0]], np.uint8)
WORDS = ["fig", "café", "</s>"]
TABLE = pa.table({"id": WORDS, "e": ROWS.tolist()})


def read(file, **options):
    """The keys, if the file has any, and the rows."""
    with about(file):
        batches = list(BINARY[file.name.split(".")[1]][0](file, Reading("t", **options)))
    keys = [key for batch in batches if batch.keys is not None for key in batch.keys.tolist()]
    return keys, [row for batch in batches for row in batch.rows.tolist()]


def raw(content):
    return lambda file: file.write_bytes(content)


def word2vec(words=WORDS, rows=ROWS, end=b"\n", encoding="utf-8"):
    pairs = zip(words, rows, strict=True)
    records = [f"{word} ".encode(encoding) + row.tobytes() + end for word, row in pairs]
    return b"%d %d\n" % rows.shape + b"".join(records)


def big_ann(rows):
    return struct.pack("<II", *rows.shape) + rows.tobytes()


def arrow_stream(file):
    with pa.ipc.new_stream(file, TABLE.schema) as stream:
        stream.write_table(TABLE, 2)


def spark(*vectors):
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    column = pa.array(vectors, pa.struct(fields | {"values": pa.list_(pa.float64())}))
    return lambda file: pq.write_table(pa.table({"id": WORDS, "features": column}), file)


def tensor_column(file):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)
    pq.write_table(pa.table({"id": WORDS, "e": column}), file)


def old_torch(file):
    torch.save({"w": torch.from_numpy(ROWS)}, file, _use_new_zipfile_serialization=False)


DENSE = [(1, None, None, row) for row in ROWS.tolist()]
GOOD = {
    "word2vec.bin": (raw(word2vec()), WORDS, ROWS),
    "gensim.bin": (raw(word2vec(end=b"")), WORDS, ROWS),
    "item2vec.bin": (raw(word2vec([7, 8, 9])), [7, 8, 9], ROWS),
    "word2vec.bin.gz": (raw(gzip.compress(word2vec())), WORDS, ROWS),
    "base.fbin": (raw(big_ann(ROWS)), [], ROWS),
    "base.bin": (raw(big_ann(ROWS)), [], ROWS),
    "base.f16bin": (raw(big_ann(ROWS.astype("f2"))), [], ROWS),
    "base.u8bin": (raw(big_ann(BYTES)), [], BYTES),
    "base.i8bin": (raw(big_ann(BYTES)), [], BYTES.view("i1")),
    "base.bvecs": (raw(b"".join(b"\3\0\0\0" + row.tobytes() for row in BYTES)), [], BYTES),
    "rows.feather": (lambda f: feather.write_feather(TABLE, f, chunksize=2), WORDS, ROWS),
    "plain.arrow": (lambda f: feather.write_feather(TABLE, f, "uncompressed"), WORDS, ROWS),
    "stream.arrow": (arrow_stream, WORDS, ROWS),
    "dense.parquet": (spark(*DENSE), WORDS, ROWS),
    "sparse.parquet": (spark((0, 3, [0, 2], [0.5, 3]), (0, 3, [2], [-4.5]), DENSE[2]), WORDS, ROWS),
    "tensor.parquet": (tensor_column, WORDS, ROWS),
    "old.pt": (old_torch, [], ROWS),
    "old.bin": (old_torch, [], ROWS),
    "new.bin": (lambda f: torch.save(torch.from_numpy(ROWS), f), [], ROWS),
    "rows.npy": (lambda f: np.save(f, ROWS), [], ROWS),
    "rows.npz": (lambda f: np.savez(f, key=WORDS, row=ROWS), WORDS, ROWS),
    "rows.safetensors": (lambda f: safetensors.numpy.save_file({"w": ROWS}, f), [], ROWS),
}


@pytest.mark.parametrize("name", GOOD)
def test_a_file_gives_its_keys_and_rows(tmp_path, name):
    write, keys, rows = GOOD[name]
    write(tmp_path / name)
    assert read(tmp_path / name) == (keys, rows.tolist())


def test_word2vec_rows_may_straddle_blocks_and_hold_any_bytes(tmp_path):
    words, rows = [f"w{i}" for i in range(9000)], rows_for(np.arange(9000), 64)
    rows[::3, 0] = np.frombuffer(b"\n \n ", "f4")[0]
    (tmp_path / "a.bin").write_bytes(word2vec(words, rows))
    assert read(tmp_path / "a.bin") == (words, rows.tolist())


def saved_twice(file):
    with file.open("wb") as opened:
        np.save(opened, ROWS)
        np.save(opened, ROWS)


def script(file):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(torch.nn.Linear(2, 2)).save(file)


BAD = {
    "cut.bin": (raw(word2vec()[:-5]), "announces 3 rows, and 2 were read"),
    "text.bin": (raw(b"2 2\nfig 0.5 1.5\nyew 2.5 3.5\n"), "--format vec"),
    "latin.bin": (raw(word2vec(encoding="latin-1")), "row 2: .* --encoding"),
    "bytes.bin": (raw(big_ann(BYTES)), "--format i8bin or u8bin"),
    "fasttext.bin": (raw(struct.pack("<iii", 793712314, 12, 300)), "fastText"),
    "other.bin": (raw(bytes(range(99))), "--format"),
    "cut.fbin": (raw(big_ann(ROWS)[:-4]), "3 rows of dim 3, which take 44 bytes"),
    "cut.feather": (raw(b"ARROW1\0\0" + bytes(20)), "cut short"),
    "twice.npy": (saved_twice, "several arrays"),
    "script.pt": (script, "TorchScript"),
    "ragged.parquet": (spark(*DENSE[:2], (0, 4, [], [])), "row 3, .* expected 3 values, not 4"),
    "null.parquet": (spark(*DENSE[:2], None), "row 3, .* null"),
    "indices.parquet": (spark(*DENSE[:2], (0, 3, [3], [1.0])), "indices do not fit"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_its_cause(tmp_path, name):
    write, message = BAD[name]
    write(tmp_path / name)
    with pytest.raises(et.Error, match=f"{name}: .*{message}"):
        read(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", GOOD)
def test_a_damaged_byte_raises_no_error_but_ours(tmp_path, name):
    GOOD[name][0](file := tmp_path / name)
    whole, random = file.read_bytes(), np.random.default_rng(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] ^= 1 << random.integers(8)
        file.unlink()  # it may still be mapped
        file.write_bytes(damaged)
        with suppress(et.Error):
            keys, rows = read(file)
            assert len(keys) in (0, len(rows))
