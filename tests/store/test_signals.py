"""A signal's handler may raise or call the store, whatever call its thread is in the middle of."""

import itertools
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch

import embertier as et
from embertier import nn, optim
from tests.expected import assert_holds, assert_same_bits, fill, rows_for

KEYS = np.arange(40)
_MOST_MOMENTS = 60  # of one call, evenly spread; the slow tier tries many more


@contextmanager
def handling(handler, number=signal.SIGUSR1):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@contextmanager
def signal_at(moment, number=signal.SIGUSR1):
    """Python runs handlers as a function begins and after a built-in one. This counts those."""
    moments = itertools.count()

    def profile(frame, event, _):
        inside = "embertier" in frame.f_code.co_filename or "concurrent" in frame.f_code.co_filename
        if event in ("call", "c_return") and inside and next(moments) == moment:
            signal.raise_signal(number)

    sys.setprofile(profile)
    try:
        yield moments
    finally:
        sys.setprofile(None)


def moments_of(call, most):
    call()  # which loads its kernels
    with signal_at(-1) as moments:
        call()
    total = next(moments)
    return range(0, total, total // most + 1)


def is_at_rest(store):
    """Whether another thread can have all the locks, as the compactor and a prefetch may want."""

    def take_all():
        with store._backend._engine.at_rest(), store._backend._catalog.ram.latch.exclusive():
            pass

    thread = threading.Thread(target=take_all, daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


def calls_on(store):
    table = fill(store, "t", KEYS)
    index = store.create_index("t")
    layer = nn.EmbeddingBag(fill(store, "trained", KEYS))
    optimizer, bags = optim.SGD(layer), torch.from_numpy(KEYS).view(4, -1)
    store.commit(files={"note": b"1"}, tag="kept")

    def step():
        layer(bags).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def search():
        fill(store, "t", KEYS[:1])  # so that the index has to catch up
        index.search(rows_for([1], 8))
        index.search(rows_for([1], 8))

    def compact():
        fill(store, "t", KEYS[:5])
        store.commit()
        store.compact()

    return {
        "lookup": lambda: (table.find(KEYS + 5), store.lookup({"t": KEYS})),
        "pool": lambda: table.pool(KEYS + 5, [0, len(KEYS)]),
        "scan": lambda: (list(table.scan()), list(table.changes(0))),
        "prefetch": lambda: table.prefetch(KEYS),
        "upsert": lambda: fill(store, "t", KEYS),
        "predict": lambda: torch.no_grad()(layer)(bags),
        "step": step,
        "search": search,
        "commit": store.commit,
        "compact": compact,
        "describe": lambda: (store.stats(), store.read_file("note"), store.verify(), store.warm()),
        "snapshot": lambda: store.snapshot(store.path.with_name("copy")),
    }


CALLS = "lookup pool scan prefetch upsert predict step search commit compact describe snapshot"
TIERS = [_MOST_MOMENTS // 4, pytest.param(4 * _MOST_MOMENTS, marks=pytest.mark.slow)]


@pytest.mark.slow
@pytest.mark.parametrize("most", TIERS)
@pytest.mark.parametrize("name", CALLS.split())
def test_a_handler_commits_at_any_moment_of_a_call(path, name, most):
    def save(*_):
        if name != "compact":  # which keeps other threads out between its steps too
            assert is_at_rest(store)
        store["t"].prefetch(KEYS).result(20)
        fill(store, "saved", KEYS, salt=len(versions))
        versions.append(store.commit())

    with et.open(path, ram="2MiB") as store, handling(save):
        call, versions = calls_on(store)[name], []
        for moment in moments_of(call, most):
            with signal_at(moment):
                call()
        assert len(versions) >= 5
        assert_holds(store["t"], KEYS)
    with et.open(path, readonly=True) as reader:
        reader.verify()
        assert_holds(reader["saved"], KEYS, salt=len(versions) - 1)


@pytest.mark.slow
@pytest.mark.parametrize("most", TIERS)
@pytest.mark.parametrize("name", CALLS.split())
def test_ctrl_c_at_any_moment_of_a_call_leaves_the_store_usable(path, name, most):
    with et.open(path, ram="2MiB") as store, handling(signal.default_int_handler, signal.SIGINT):
        call, interrupts = calls_on(store)[name], 0
        for moment in moments_of(call, most):
            try:
                with signal_at(moment, signal.SIGINT):
                    call()
            except KeyboardInterrupt:
                interrupts += 1
            assert is_at_rest(store)
        assert interrupts >= 5
        assert_holds(store["t"], KEYS)
    assert_holds(et.open(path, readonly=True)["t"], KEYS)


READS = {
    "lookup": lambda table: table.lookup(KEYS),
    "pool": lambda table: table.pool(KEYS, np.arange(len(KEYS) + 1)),
    "scan": lambda table: (batch := next(table.scan()))[1][np.argsort(batch[0])],
    "refresh": lambda table: (et.Store(table._backend).refresh(), table.lookup(KEYS))[1],
}


@pytest.mark.parametrize("name", READS)
def test_a_handler_refreshes_at_any_moment_of_a_read(path, name):
    def write():
        fill(writer, "t", KEYS, salt=writer.version + 1)
        writer.commit()

    def half_cached():
        write()
        reader.refresh()
        reader["t"].lookup(KEYS[::2])
        write()

    with et.open(path) as writer, et.open(path, readonly=True) as reader:
        half_cached()
        moments = moments_of(lambda: (half_cached(), READS[name](reader["t"])), 1 << 30)
        with handling(lambda *_: reader.refresh()):
            for moment in moments[:: 1 if name == "lookup" else 3]:
                half_cached()
                table, before = reader["t"], reader.version
                with signal_at(moment) as seen:
                    rows = READS[name](table)
                if next(seen) <= moment:
                    break
                assert any(np.array_equal(rows, rows_for(KEYS, 8, before + n)) for n in (0, 1))
                assert_same_bits(table.lookup(KEYS), rows_for(KEYS, 8, writer.version))
        assert moment > 10


@pytest.mark.parametrize("name", ["lookup", "search", "compact", "close"])
def test_a_handler_closes_at_any_moment_of_a_call(path, name):
    def close(*_):
        with suppress(et.Error):  # the call has closed it
            store.commit()
        store.close()
        successors.append(successor := et.open(path, ram="1MiB"))
        fill(successor, "late", np.arange(50_000))  # which spills to files that nothing names yet

    with handling(close):
        for moment in itertools.count():
            store, successors = et.open(path := path.with_name(str(moment)), ram="2MiB"), []
            call = {**calls_on(store), "close": store.close}[name]
            try:
                with signal_at(int(1.9**moment)):
                    call()
            except et.Error as error:
                assert "closed" in str(error)  # noqa: PT017
            if not successors:
                break
            with successors[0]:
                assert_holds(successors[0]["t"], KEYS)
            et.open(path, readonly=True).verify()
        store.rollback() if name != "close" else None
    assert moment > 4


def test_a_timer_commits_beside_lookups_and_prefetches(path):
    keys = np.arange(100_000)

    def save(*_):
        fill(store, "t", KEYS, 16)
        store.commit()

    def send():
        for _ in range(20):
            version = store.version
            time.sleep(0.002)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            while store.version == version:
                time.sleep(0.001)

    with et.open(path, ram="4MiB", threads=1) as store, handling(save):
        table, random = fill(store, "t", keys, 16), np.random.default_rng(0)
        (timer := threading.Thread(target=send, daemon=True)).start()
        while timer.is_alive():
            table.prefetch(random.choice(keys, 5000))
            asked = random.choice(keys, 20_000)
            assert_same_bits(table.lookup(asked), rows_for(asked, 16))
        assert store.version == 20
