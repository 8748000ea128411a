"""The work of a commit, a refresh and a miss does not follow the number of segments."""

import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest

import embertier as et
from embertier.store.files import listings, segment, shards
from tests import processes
from tests.disks import Faulty
from tests.expected import assert_holds, assert_same_bits, fill, rows_for

KEYS = np.arange(1200)


def write(path, segments, monkeypatch):
    with monkeypatch.context() as patch, et.open(path) as store:
        patch.setattr(segment, "MAX_RECORDS", len(KEYS) // segments)
        patch.setattr(segment, "_BATCH_BYTES", 2 * 52)
        fill(store, "t", KEYS)
    return path


def calls_in(work):
    """Of Python's functions and of those in C, by name."""
    names = []
    sys.setprofile(lambda frame, _, c: names.append(getattr(c, "__name__", frame.f_code.co_name)))
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


def test_the_calls_and_the_manifest_are_alike_at_any_size(tmp_path, monkeypatch):
    def costs(path):
        with et.open(path) as store, et.open(path, ram="1MiB", readonly=True) as reader:
            reader["t"].lookup(KEYS[::2])
            for _ in range(2):
                fill(store, "t", [1])
                commit, refresh = (
                    calls_in(lambda: store.commit(tag="last")),
                    calls_in(reader.refresh),
                )
            assert "stat" not in calls_in(lambda: reader["t"].lookup(KEYS[1::4]))
            assert reader.stats()["t"]["hits"]["disk"] == 900
            return len(commit), len(refresh), (path / "MANIFEST").stat().st_size

    few, many = (costs(write(tmp_path / str(n), n, monkeypatch)) for n in (12, 600))
    assert many == pytest.approx(few, rel=0.1)


def test_a_long_run_of_format_1_gets_pages_at_its_next_commit(path):
    shutil.copytree(processes.ROOT / "tests/stores/format-1-long", path)
    with et.open(path, readonly=True) as reader, et.open(path) as store:
        for opened in (reader, store):
            opened.verify()
        assert (path / "MANIFEST").read_bytes().startswith(b"embertier 1 ")
        fill(store, "u", [1])
        store.commit()
        assert (path / "MANIFEST").read_bytes().startswith(b"embertier 2 ")
        assert reader.refresh() == 2
        reader.verify()
        assert_holds(reader["t"], KEYS[:24])
    assert_holds(et.open(path, readonly=True, at="old")["t"], KEYS[:24])


def test_a_page_is_as_the_format_says_and_its_damage_is_reported(path, monkeypatch):
    reader = et.open(write(path, 12, monkeypatch), readonly=True)
    head = json.loads((path / "MANIFEST").read_bytes().partition(b"\n")[2])["head"]
    ((entry,),) = head["tables"]["t"]["columns"]["rows"]["runs"]
    sound = (file := path / "data" / entry["name"]).read_bytes()
    listed = {s["name"] for s in json.loads(sound.partition(b"\n")[2])}
    assert listed == {segment.name for segment in path.glob("data/*.seg")}
    for damage in (lambda: file.write_bytes(sound[:-1] + b" "), file.unlink):
        damage()
        with pytest.raises(et.CorruptionError, match=file.name):
            reader.verify()
    with et.open(path) as store:  # which still has the page in memory
        store.commit()
    assert file.read_bytes() == sound


def test_a_reader_whose_page_is_removed_under_it_reads_the_next_manifest(path, monkeypatch):
    def move_on(_):
        if next(opened) == 1:
            with et.open(path) as store:
                store.drop_table("t")

    write(path, 12, monkeypatch)
    monkeypatch.setattr(listings, "_read", {})
    opened, storage = iter(range(99)), et.store.options.Options.storage
    assert shards.read(Faulty(storage, move_on, ["open"]), path, afresh=True)[0].head.number == 2


@pytest.mark.parametrize("left", [0, 0.5, -33, -200, -9001, -19_000])
def test_a_file_that_is_cut_under_a_reader_never_passes_for_one_without_the_key(path, left):
    keys = np.arange(9000)
    with et.open(path) as store:
        fill(store, "t", keys)
        store.commit()
        (older,) = path.glob("data/*.seg")
        fill(store, "t", keys, salt=1)
        fill(store, "other", keys)
        store._backend._engine.compactor.stop()
    reader = et.open(path, ram="1MiB", readonly=True)
    reader["t"].lookup([0])
    file = reader._backend._catalog.table("t").rows.disk.pages[0].files[0].file
    assert file.path != older
    os.truncate(file.path, int(file.size * left) if left >= 0 else file.size + left)
    for read in (
        reader["t"].lookup,
        reader["t"].lookup,
        lambda _: reader.snapshot(path.parent / "s"),
    ):
        with pytest.raises(et.CorruptionError, match=f"{file.path.name}.*bytes instead of"):
            read(keys)
    assert_same_bits(reader["other"].lookup(keys), rows_for(keys, 8))


@pytest.mark.parametrize("how", ["cut", "overwritten"])
def test_zeros_among_the_fingerprints_are_no_missing_keys(path, how):
    keys = np.arange(9000)
    with et.open(path) as store:
        fill(store, "t", keys)
    reader, (file,) = et.open(path, ram="1MiB", readonly=True), path.glob("data/*.seg")
    reader["t"].lookup([0])
    start = file.stat().st_size - 32 - 2 * len(keys)
    place = (start // 4096 + 2) * 4096 + 100  # from here, the rest of a page of memory has zeros
    lost = reader["t"].keys()[(place - start) // 2 + 20 :][:500]
    with file.open("r+b") as opened:
        opened.seek(place)
        opened.truncate() if how == "cut" else opened.write(bytes(2000))
    for check in [reader.verify] * (how != "cut") + [lambda: reader["t"].lookup(lost)]:
        with pytest.raises(et.CorruptionError, match=file.name):
            check()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["os.truncate(name, 0); mapped[0]", "os.kill(os.getpid(), 7)"])
def test_the_guard_outlasts_another_handler_and_passes_on_any_other_sigbus(path, cause):
    script = f"""
        import faulthandler, mmap, os
        from pathlib import Path
        with et.open(sys.argv[1]) as store:
            fill(store, "t", [1, 2])
        (table := et.open(sys.argv[1], readonly=True)["t"]).lookup([1])
        faulthandler.enable(open(os.devnull, "w"))  # which passes the signal on to the one before
        os.truncate(next(Path(sys.argv[1]).glob("data/*")), 0)
        try:
            table.lookup([2])
        except et.CorruptionError:
            print("survived", flush=True)
        name = sys.argv[1] + "/MANIFEST"
        mapped = mmap.mmap(os.open(name, os.O_RDWR), 0)
        {cause}
    """
    with processes.start(script, path) as process:
        assert (process.stdout.readline(), process.wait(60)) == ("survived\n", -signal.SIGBUS)
