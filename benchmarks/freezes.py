"""The worst wait of a small request, while the server is busy with something long."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import embertier as et
from benchmarks import services
from benchmarks.measure import Result
from embertier.formats.synthetic import write_clicks

ROWS, DIM, QUERIES = 400_000, 64, 4096
_TARGET, _PAUSE_SECONDS = 0.05, 0.005


def _clients(server):
    from tritonclient import grpc, http

    return [
        (http, http.InferenceServerClient(server.http, network_timeout=600)),
        (grpc, grpc.InferenceServerClient(server.grpc)),
    ]


def _infer(module, client, model, parameters=None, **tensors):
    from tritonclient.utils import np_to_triton_dtype

    inputs = [
        module.InferInput(name, values.shape, np_to_triton_dtype(values.dtype)).set_data_from_numpy(
            values
        )
        for name, values in tensors.items()
    ]
    return client.infer(model, inputs, parameters=parameters)


def _fill(path, log):
    """A table with an index, beside a click model. Gives the meta that shows the model."""
    write_clicks(log, 2000, 0)
    train = sys.executable, "-m", "embertier", "train", "dlrm", log, "--store", path
    subprocess.run(train, check=True, capture_output=True)
    keys, rows = np.arange(ROWS), np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    with et.open(path) as store:
        store.create_table("t", DIM).upsert(keys, rows)
        sellers = [f"seller-{key // 2}" for key in keys]
        store.create_index("t", attributes={"key": keys, "seller": sellers})
        meta = store.meta
        store.commit({})
    return meta


def _search(server, size=QUERIES):
    """Exact, with a filter for each query. Gives its seconds."""
    params = [json.dumps({"s": f"seller-{number}"}) for number in range(size)]
    tensors = {
        "QUERIES": np.random.default_rng(1).standard_normal((size, DIM), np.float32),
        "WHERE": np.array(["seller != :s"], object),
        "PARAMS": np.array(params, object),
    }
    began = time.perf_counter()
    _infer(*_clients(server)[1], "m.search", {"k": 100, "recall": 1}, **tensors)
    return time.perf_counter() - began


def _worst(server, tables, work):
    """What the work gives, and the seconds of the worst lookup and health check meanwhile."""
    tensors = {"KEYS": np.int64([1, 2]), "NUMKEYS": np.int32([0] * (tables - 1) + [2])}
    clients, lookups, checks = _clients(server), [], []
    for module, client in clients:
        _infer(module, client, "m", **tensors)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            for module, client in clients:
                began = time.perf_counter()
                _infer(module, client, "m", **tensors)
                lookups.append((between := time.perf_counter()) - began)
                assert client.is_server_ready()
                checks.append(time.perf_counter() - between)
            time.sleep(_PAUSE_SECONDS)
    return running.result(), max(lookups), max(checks)


def worst_waits(_work, folder):
    meta = _fill(path := folder / "busy", folder / "busy.tsv")
    with (
        et.open(path, threads=1) as store,
        services.server(path, "--model", "m", "--ram", "512MiB", "--threads", 1) as server,
    ):
        _search(server, 64)
        watcher = _clients(server)[1][1]

        def search_and_commit():
            with ThreadPoolExecutor(1) as pool:
                seconds = pool.submit(_search, server)
                time.sleep(0.3)
                store["t"].upsert([5], np.ones((1, DIM)))
                version = store.commit()
                assert not seconds.done(), "the search is too short"
            services.until(lambda: watcher.get_model_metadata("m").versions == [str(version)])
            _search(server, 1)  # which waits until the index has caught up
            return seconds.result()

        def load_model():
            store.commit(meta)
            services.until(lambda: watcher.is_model_ready("m.predict"))

        seconds, *with_commit = _worst(server, len(list(store)), search_and_commit)
        _, *with_load = _worst(server, len(list(store)), load_model)
    for during, waits in (
        ("a search and a commit", with_commit),
        ("a model's first load", with_load),
    ):
        for what, wait in zip(("lookup", "health check"), waits, strict=True):
            case = f"The worst {what}, during {during}"
            yield Result(case, "the search", wait, seconds, "s", _TARGET, True)
