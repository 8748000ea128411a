"""Damaged bytes raise an error that names the file, and never become a row."""

import json
import struct
import zlib

import numpy as np
import pytest

import embertier as et
from embertier.kernels import reference
from tests.expected import assert_holds, fill, rows_for

KEYS = np.arange(12)


@pytest.fixture
def folder(path):
    with et.open(path) as store:
        fill(store, "t", KEYS, 2).lookup(KEYS)
        store.commit(files={"note": b"hello"}, tag="kept")
    return path


def read_everything(path):
    with et.open(path, ram="1MiB", readonly=True) as store:
        assert_holds(store["t"], KEYS)
        assert store.read_file("note") == b"hello"
        store.warm()
    et.open(path, ram="1MiB", readonly=True, at="kept").close()


def verify(path):
    with et.open(path, ram="1MiB", readonly=True) as store:
        store.verify()


@pytest.mark.parametrize("pattern", ["MANIFEST", "HOT", "data/*.seg", "data/*.bin", "data/*.tag"])
@pytest.mark.parametrize("check", [read_everything, verify])
def test_a_flipped_bit_or_a_cut_anywhere_is_reported(folder, pattern, check):
    (file,) = folder.glob(pattern)
    sound = file.read_bytes()
    flips = [sound[:i] + bytes([sound[i] ^ 1 << i % 8]) + sound[i + 1 :] for i in range(len(sound))]
    for damaged in [*flips[:: 1 + len(flips) // 600], sound[:-1], sound[: len(sound) // 2], b""]:
        file.write_bytes(damaged)
        with pytest.raises(et.CorruptionError, match=file.name):
            check(folder)
    file.write_bytes(sound)
    check(folder)


@pytest.mark.parametrize("pattern", ["MANIFEST", "data/*.seg"])
def test_a_lost_file_is_reported_and_no_writer_tidies_the_rest_away(folder, pattern):
    (file,) = folder.glob(pattern)
    file.unlink()
    left = set(folder.glob("data/*"))
    with pytest.raises(et.CorruptionError, match=file.name):
        et.open(folder)
    assert set(folder.glob("data/*")) == left


def test_a_file_cut_short_under_a_reader_raises_instead_of_killing_it(path):
    with et.open(path) as store:
        fill(store, "t", np.arange(9000))
    table = et.open(path, readonly=True)["t"]
    table.lookup([0])
    (file,) = path.glob("data/*")
    file.write_bytes(b"")
    with pytest.raises(et.CorruptionError, match=file.name):
        table.lookup(np.arange(9000))


def test_compaction_does_not_launder_damage(folder):
    (file,) = folder.glob("data/*.seg")
    with et.open(folder) as store:
        fill(store, "t", [99], 2)
    with file.open("r+b") as damage:
        damage.seek(64 + 17)
        damage.write(b"\xff")
    with et.open(folder) as store:
        store.compact()  # which leaves the file as it is, since the tag shares it
        with pytest.raises(et.CorruptionError, match=file.name):
            store.verify()
        store.untag("kept")
        with pytest.raises(et.CorruptionError, match=file.name):
            store.compact()


def test_a_newer_format_is_refused_by_name(folder):
    body = (folder / "MANIFEST").read_bytes().partition(b"\n")[2]
    (folder / "MANIFEST").write_bytes(b"embertier 3 %08x\n" % zlib.crc32(b"3" + body) + body)
    with pytest.raises(et.Error, match="format version 3"):
        et.open(folder)


def test_the_format_page_is_enough_to_read_a_store(folder):
    line, body = (folder / "MANIFEST").read_bytes().split(b"\n", 1)
    assert line == b"embertier 1 %08x" % zlib.crc32(b"1" + body)
    ((entry,),) = json.loads(body)["head"]["tables"]["t"]["columns"]["rows"]["runs"]
    data = (folder / "data" / entry["name"]).read_bytes()
    magic, version, width, count, first, last, shift, crc = struct.unpack_from("<8sIIqqqII", data)
    assert (magic, version, width, count) == (b"EMBTRSEG", 1, 8, len(KEYS))
    starts, buckets = 64 + count * (width + 20), ((last - first) >> shift) + 1
    assert crc == zlib.crc32(data[starts:])
    assert len(data) == starts + 4 * (buckets + 1) + 2 * count + 32
    for i, key in enumerate(sorted(KEYS.tolist(), key=reference.hash_of)):
        record = struct.pack("<qq", key, 2) + rows_for([key], 2).tobytes()
        hashed = reference.hash_of(key)
        check = reference.crc32c(record) ^ (int(entry["name"][:8], 16) + i) % 2**32
        assert data[64 + i * 28 :][:28] == record + struct.pack("<I", check)
        low, high = struct.unpack_from("<II", data, starts + 4 * ((hashed - first) >> shift))
        assert low <= i < high
        (fingerprint,) = struct.unpack_from("<H", data, starts + 4 * (buckets + 1) + 2 * i)
        assert fingerprint == hashed % 2**16
