import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embertier as et
from embertier.kernels import reference
from embertier.kernels.cpu import hashing, records
from tests.expected import EDGE_KEYS

int64s = st.integers(-(2**63), 2**63 - 1) | st.sampled_from(EDGE_KEYS)


def test_strings_of_every_length_hash_as_xxh64():
    xxhash = pytest.importorskip("xxhash")
    strings = [("aé√😀xyz" * 30)[:length] for length in range(150)] + ["a" * n for n in range(70)]
    wanted = [xxhash.xxh64_intdigest(string.encode()) for string in strings]
    assert et.hash_keys(strings).view(np.uint64).tolist() == wanted


@given(st.lists(int64s))
def test_hashes_equal_the_reference_and_can_be_undone(keys):
    values = np.array(keys, np.int64)
    hashing.to_hashes(values)
    assert values.tolist() == list(map(reference.hash_of, keys))
    hashing.to_keys(values)
    assert values.tolist() == keys


@given(st.lists(int64s))
def test_distinct_equals_a_dict(keys):
    distinct, last = hashing.Distinct(np.array(keys, np.int64)), {k: i for i, k in enumerate(keys)}
    assert distinct.keys.tolist() == list(last)
    assert distinct.last.tolist() == list(last.values())
    assert distinct.repeats.tolist() == [keys.count(key) for key in last]
    assert distinct.keys[distinct.inverse].tolist() == keys


@pytest.mark.parametrize("size", [24, 28, 276])
def test_a_records_checksum_is_crc32c_and_its_place(size):
    assert reference.crc32c(b"123456789") == 0xE3069283
    batch = np.random.default_rng(0).integers(0, 256, (5, size), np.uint8)
    records.seal(batch, 1000, np.empty(5, np.int64))
    for i, record in enumerate(map(bytes, batch)):
        assert int.from_bytes(record[-4:], "little") == reference.crc32c(record[:-4]) ^ (1000 + i)
