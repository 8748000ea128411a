"""Encoding, decoding and pooling against the NumPy reference, and against FBGEMM."""

import numpy as np
import pytest
import torch

import embertier as et
from embertier.kernels import reference
from embertier.kernels.cpu.encode import encode
from embertier.kernels.layout import DTYPES, FLOAT16, INT4, INT8, row_bytes
from tests import processes
from tests.expected import as_stored, assert_same_bits, fill, rows_for

DIMS = 1, 3, 16, 87, 300
# Triton's interpreter is slow, so only two sizes of each dtype are among the quick tests.
QUICK, SLOW = [pytest.mark.gpu], [pytest.mark.gpu, pytest.mark.slow]
CASES = [(None, dtype, dim) for dtype in DTYPES for dim in DIMS] + [
    pytest.param("1MiB", dtype, dim, marks=QUICK if (j - i) % 5 in (0, 2) else SLOW)
    for i, dtype in enumerate(DTYPES)
    for j, dim in enumerate(DIMS)
]


def encoded(dtype, rows):
    out = np.zeros((len(rows), row_bytes(dtype, rows.shape[1])), np.uint8)
    assert encode(dtype, rows, out) == -1
    return out


@pytest.mark.parametrize("dtype", range(1, 5))
@pytest.mark.parametrize("dim", [1, 2, 7, 64, 101])
def test_encoding_equals_the_reference(dtype, dim):
    random = np.random.default_rng(dim)
    rows = random.standard_normal((300, dim)) * 10.0 ** random.integers(-9, 4, (300, 1))
    rows[0], rows[1] = 0, 3.25
    rows = rows.astype(np.float32)
    np.testing.assert_array_equal(encoded(dtype, rows), reference.encode(dtype, rows))


def test_every_float16_and_every_tie_rounds_as_numpy_does():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.concatenate([halves, (halves[1:] + halves[:-1]) / 2, -halves[1:]])
    rows = np.stack([values, np.nextafter(values, 0)], axis=1)
    assert encoded(FLOAT16, rows).tobytes() == rows.astype(np.float16).tobytes()


@pytest.mark.parametrize(("dtype", "name"), [(INT8, "byte"), (INT4, "4bit")])
def test_quantized_rows_have_fbgemms_bytes(dtype, name):
    rows = np.random.default_rng(0).standard_normal((500, 64), np.float32)
    prepack = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")
    np.testing.assert_array_equal(encoded(dtype, rows), prepack(torch.from_numpy(rows)).numpy())


@pytest.mark.parametrize(("gpu", "dtype", "dim"), CASES)
def test_lookups_and_pools_equal_the_reference_cold_and_hot(path, gpu, dtype, dim):
    random = np.random.default_rng(dim)
    keys = random.integers(0, 60, 150)
    offsets = np.sort([0, 0, 150, 150, *random.integers(0, 150, 25)])
    weights = random.standard_normal(150, np.float32)
    rows = as_stored(dtype, rows_for(keys, dim))
    rows[keys >= 50] = -0.5
    with et.open(path) as store:
        fill(store, "t", np.arange(50), dim, dtype=dtype, default=-0.5)
    ways = [("sum", None), ("mean", None), ("sum", weights), ("mean", weights)]
    for mode, scales in ways[3:] if gpu and dim == 300 else ways:  # the interpreter is slow
        with et.open(path, gpu=gpu, readonly=True) as store:
            wanted = reference.pool(rows, offsets, scales, mode == "mean")
            for _ in ("cold", "hot"):
                assert_same_bits(store["t"].pool(keys, offsets, mode, scales), wanted)
            assert_same_bits(store["t"].lookup(keys), rows)
            assert_same_bits(
                store["t"].pool(keys % 50, offsets, mode, scales),
                reference.pool(store["t"].lookup(keys % 50), offsets, scales, mode == "mean"),
            )


@pytest.mark.parametrize("dtype", ["float32", "int4"])
@pytest.mark.parametrize(("dim", "size"), [(48, 40_000), (50, 40_000), (4096, 400)])
def test_large_outputs_are_right_at_any_alignment_and_thread_count(path, dtype, dim, size):
    keys = np.random.default_rng(0).integers(0, size, size)
    wanted = as_stored(dtype, rows_for(keys, dim))
    offsets = np.arange(0, size + 1, 20)
    with et.open(path) as store:
        fill(store, "t", np.arange(size), dim, dtype=dtype)
    for threads in (1, 3):
        with et.open(path, ram="2MiB", threads=threads, readonly=True) as store:
            assert_same_bits(store["t"].lookup(keys), wanted)
            out = np.empty(size * dim + 1, np.float32)[1:].reshape(size, dim)
            assert_same_bits(store["t"].lookup(keys, out=out), wanted)
            assert_same_bits(
                store["t"].pool(keys, offsets), reference.pool(wanted, offsets, None, 0)
            )


@pytest.mark.slow
def test_a_cpu_with_no_special_instructions_reads_the_same_bits(path):
    with et.open(path) as store:
        for dtype in ("float16", "int4"):
            fill(store, dtype, np.arange(999), 85, dtype=dtype)
    script = """
        from embertier.kernels.cpu.machine import has_feature
        assert not has_feature("sse4.2") and not has_feature("f16c")
        with et.open(sys.argv[1], readonly=True) as store:
            for name in store:
                assert_holds(store[name], np.arange(999))
        print("same")
    """
    assert processes.run(script, path, NUMBA_CPU_NAME="generic") == "same\n"
