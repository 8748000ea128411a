"""What goes on while something long is under way. The long thing is held, so no clock decides."""

import gzip
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.services import until
from embertier.formats.synthetic import write_clicks
from tests import processes
from tests.expected import assert_same_bits, fill, rows_for
from tests.serving import Client, binary_request, metric, raw

KEYS, PATIENCE = np.arange(2000), {"client_timeout": 30}
PLACES = {
    "search": "embertier.search.searching:on_host",
    "large-lookup": "embertier.serve.lookups:Lookup._in_pieces",
    "pool": "embertier.store.tiers.ram:RamTier.pool",
    "parse": "embertier.serve.json_text:_InPython.decode",
    "encode": "embertier.serve.http_bodies:_listed",
    "inflate": "embertier.serve.http_bodies:inflated",
    "metrics": "embertier.serve.metrics:Metrics.of_all_processes",
    "index": "embertier.search.loaded:LoadedIndex.follow",
    "rebuild": "embertier.search.loaded:Rebuild.run",
    "model": "embertier.serve.loading:Trained._click_model",
    "move": "embertier.serve.served:Served._move",
}
# Each of those functions notes that it is called, and waits while a file of its name exists.
_GATED = """
import json, pkgutil, sys, threading, time
from pathlib import Path
from embertier.cli.main import main

def gate(file, owner, name):
    function = getattr(owner, name)
    def gated(*given, **named):
        if threading.current_thread().name == "embertier-recall":  # which is no request
            return function(*given, **named)
        file.with_suffix(".entered").touch()
        while file.exists():
            time.sleep(0.005)
        return function(*given, **named)
    setattr(owner, name, gated)

folder, places = Path(sys.argv.pop(1)), json.loads(sys.argv.pop(1))
for title, place in places.items():
    module, _, path = place.partition(":")
    owner, _, name = path.rpartition(".")
    gate(folder / title, pkgutil.resolve_name(f"{module}:{owner}"), name)
main()
"""


class Gates:
    def __init__(self, folder):
        self._folder = folder

    def reached(self, title):
        until((self._folder / f"{title}.entered").exists)

    def forget(self, title):
        (self._folder / f"{title}.entered").unlink(missing_ok=True)

    def close(self, title):
        self.forget(title)
        (self._folder / title).touch()

    def open(self, title):
        (self._folder / title).unlink(missing_ok=True)

    @contextmanager
    def holding(self, title):
        self.close(title)
        try:
            yield
        finally:
            self.open(title)


@contextmanager
def gated_server(path, folder):
    line = sys.executable, "-c", _GATED, folder, json.dumps(PLACES), "serve", path, "--model", "m"
    with services.running(*line, "--port", 0, "--json", stdout=subprocess.PIPE) as server:
        about = json.loads(server.stdout.readline())
        server.http, server.grpc = (f"127.0.0.1:{about[name]}" for name in ("port", "grpc_port"))
        server.gates = Gates(folder)
        yield server


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with et.open(tmp_path_factory.mktemp("held") / "m") as store:
        fill(store, "t", KEYS)
        store.create_index("t")
        store.commit()
        yield store


@pytest.fixture(scope="module")
def server(store, tmp_path_factory):
    with gated_server(store.path, tmp_path_factory.mktemp("gates")) as server:
        yield server


@pytest.fixture
def aside():
    with ThreadPoolExecutor(4) as pool:
        yield pool.submit


def versions_meanwhile(server, tables=1):
    """Of lookups, which must be answered, as must health checks."""
    client, versions = Client(server, "grpc"), set()
    for _ in range(10):
        time.sleep(0.01)
        assert client.stock.is_server_ready(**PATIENCE)
        reply = client.lookup("m", [5], *[[]] * (tables - 1), **PATIENCE)
        assert_same_bits(reply["OUTPUT0"], rows_for([5], 8)[0])
        versions |= {
            reply["version"],
            Client(server).lookup("m", [5], *[[]] * (tables - 1))["version"],
        }
        assert raw(server, "/v2/health/ready")[0] == 200
    return versions


def search(server, queries=1):
    return Client(server).infer("m.search", {"QUERIES": np.ones((queries, 8), np.float32)})


def commit(store, keys=(-1,)):
    store["t"].upsert(keys, np.ones((len(keys), 8)))
    return store.commit()


def settle(server, store):
    until(lambda: search(server)["version"] == store.version)
    return store.version


@pytest.mark.parametrize("queries", [1, 100])
def test_a_commit_waits_for_a_search_but_goes_before_the_next(server, store, aside, queries):
    before, gates = settle(server, store), server.gates
    with gates.holding("search"):
        first = aside(search, server, queries)
        gates.reached("search")
        second = aside(search, server, queries)
        until(lambda: metric(server, "queue_depth", model="m.search") == 1)
        gates.forget("move")
        after = commit(store)
        gates.reached("move")
        assert versions_meanwhile(server) == {before}
        large = Client(server, "grpc").lookup("m", np.tile(KEYS, 100), **PATIENCE)
        assert_same_bits(large["OUTPUT0"], rows_for(np.tile(KEYS, 100), 8).reshape(-1))
    assert (first.result()["version"], second.result()["version"]) == (before, after)


def test_a_search_that_excludes_many_keys_holds_no_short_one_up(server, store, aside):
    settle(server, store)
    tensors = {"QUERIES": np.ones((1, 8), np.float32), "EXCLUDE": np.arange(5, 100_000)}
    with server.gates.holding("search"):
        long = aside(Client(server).infer, "m.search", tensors)
        server.gates.reached("search")
        server.gates.forget("search")
        short = aside(search, server)
        server.gates.reached("search")
    assert (long.result()["KEYS"].max(), short.result()["COUNTS"].tolist()) == (4, [10])


def test_lookups_move_on_while_the_index_catches_up(server, store, aside):
    settle(server, store)
    with server.gates.holding("index"):
        after = commit(store)
        server.gates.reached("index")
        found = aside(search, server)
        assert versions_meanwhile(server) == {after}
    assert found.result()["version"] == after


def test_a_rebuilt_index_waits_for_a_search_and_lookups_do_not(server, store, aside):
    gates = server.gates
    with gates.holding("rebuild"):
        store["t"].upsert(KEYS + 10_000, rows_for(KEYS, 8))
        store.commit()
        version = settle(server, store)
        gates.reached("rebuild")
        gates.close("search")
        found = aside(search, server)
        gates.reached("search")
        gates.forget("index")
    try:
        for _ in range(5):
            assert versions_meanwhile(server) == {version}
    finally:
        gates.open("search")
    gates.reached("index")
    assert found.result()["version"] == version


def _nested(keys):
    form = {"name": "KEYS", "datatype": "INT64", "shape": [len(keys), 1]}
    counts = {"name": "NUMKEYS", "datatype": "INT32", "shape": [1], "data": [len(keys)]}
    return json.dumps({"inputs": [form | {"data": keys[:, None].tolist()}, counts]}, indent=0)


def _lookup(keys, **parameters):
    return binary_request({"KEYS": keys, "NUMKEYS": np.int32([len(keys)])}, **parameters)


@pytest.mark.parametrize("title", ["large-lookup", "pool", "parse", "encode", "inflate", "metrics"])
def test_nothing_large_is_done_on_the_loop_or_ahead_of_small_lookups(server, store, aside, title):
    many, (body, headers) = np.tile(KEYS, 100), _lookup(KEYS)
    request = {
        "large-lookup": ("m/infer", *_lookup(many)),
        "pool": (
            "m.pool/infer",
            *binary_request({"KEYS": many, "OFFSETS": np.int64([0, 200_000])}),
        ),
        "parse": ("m/infer", _nested(many[:20_000])),
        "encode": ("m/infer", *_lookup(KEYS, binary_data_output=False)),
        "inflate": ("m/infer", gzip.compress(body), headers | {"Content-Encoding": "gzip"}),
    }.get(title)
    version = settle(server, store)
    with server.gates.holding(title):
        asked = (f"/v2/models/{request[0]}", *request[1:]) if request else ("/metrics",)
        large = aside(raw, server, *asked)
        server.gates.reached(title)
        if title in ("large-lookup", "pool"):
            server.gates.forget("move")
            commit(store)
            server.gates.reached("move")
        assert versions_meanwhile(server) == {version}
    assert large.result()[0] == 200


def test_a_cancelled_request_counts_for_as_long_as_it_is_held(server, store, aside):
    settle(server, store)
    idle_bytes = metric(server, "request_bytes")
    with server.gates.holding("search"):
        first = aside(search, server, 100)
        server.gates.reached("search")
        one_bytes = metric(server, "request_bytes")
        queries = {"QUERIES": np.ones((4096, 8), np.float32)}
        with pytest.raises(Exception, match="DEADLINE"):
            Client(server, "grpc").infer("m.search", queries, client_timeout=2)
        assert metric(server, "request_bytes") > one_bytes + queries["QUERIES"].nbytes
    first.result()
    until(lambda: metric(server, "request_bytes") == idle_bytes)


def test_an_idle_server_never_refreshes(server, store):
    settle(server, store)
    server.gates.forget("move")
    versions_meanwhile(server)
    assert not (server.gates._folder / "move.entered").exists()


@pytest.mark.slow
def test_lookups_go_on_while_a_model_is_loaded(path, tmp_path, aside):
    from tests.cli.test_train import SMALL, call

    write_clicks(tmp_path / "log.tsv", 300, 0)
    call("train", "dlrm", tmp_path / "log.tsv", "--store", path, *SMALL)
    with et.open(path) as store:
        meta, tables = store.meta, len(list(store))
        store.commit({})
        with gated_server(path, tmp_path) as server, server.gates.holding("model"):
            version, client = store.commit(meta), Client(server, "grpc")
            server.gates.reached("model")
            reply = client.lookup("m", [5], *[[]] * (tables - 1), **PATIENCE)
            assert (reply["version"], raw(server, "/v2/health/ready")[0]) == (version, 200)
            assert not client.stock.is_model_ready("m.predict")
            server.gates.open("model")
            until(lambda: client.stock.is_model_ready("m.predict"))


@pytest.mark.parametrize("value", ["1", "1.5", "{}", "[]", "[7]"])
def test_other_threads_run_all_through_the_parsing_of_large_json(value):
    """Python is entered at least once for each value, and can switch threads there."""
    from embertier.serve import json_text

    text, calls = f"[{','.join([value] * 40_000)}]", []

    def parse():
        sys.setprofile(lambda _, event, __: calls.append(event))
        calls.append(json_text.parse(text))

    (thread := threading.Thread(target=parse)).start()
    thread.join()
    assert json.loads(text) in calls
    assert calls.count("call") >= 40_000


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has this policy")
def test_the_process_that_applies_updates_gives_way_and_keeps_its_niceness():
    script = """
        import os
        from embertier.serve.updates import _give_way
        niceness = os.nice(3)
        _give_way()
        print(os.sched_getscheduler(0) == os.SCHED_BATCH, os.nice(0) == niceness)
    """
    with processes.start(script) as process:
        assert process.stdout.read().split() == ["True", "True"]
