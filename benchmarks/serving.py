"""The server, through the stock Triton client. Clients, servers and brokers share the machine."""

import json
import socket
import subprocess
import sys
import time
from functools import partial
from itertools import cycle

import numpy as np

import embertier as et
from benchmarks import services
from benchmarks.measure import Result, race

ROWS, DIM, KEYS = 1_000_000, 64, 1024
_RATE, _COMMIT_SECONDS, _PHASE_SECONDS, _PROBE = 50_000, 0.1, 4, -1


def _fixed_bytes(port):
    """The same server stack, with no work but to read the request."""
    import uvloop

    from embertier.serve.connections import http_server
    from embertier.serve.memory import Memory
    from embertier.serve.settings import Limits

    output = {"name": "OUTPUT0", "datatype": "FP32", "shape": [KEYS * DIM]}
    text = json.dumps({"outputs": [{**output, "parameters": {"binary_data_size": 4 * KEYS * DIM}}]})
    body = text.encode() + bytes(4 * KEYS * DIM)
    headers = [
        (b"inference-header-content-length", b"%d" % len(text)),
        (b"content-length", b"%d" % len(body)),
    ]

    async def application(_scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    server = http_server(application, Limits(), Memory(Limits.memory_bytes, Limits.queue), print)
    uvloop.run(server.serve([socket.create_server(("127.0.0.1", int(port)))]))


def client_at(address, dim=DIM):
    from tritonclient import http

    client = http.InferenceServerClient(address)

    def infer(model, output, **tensors):
        inputs = [
            http.InferInput(
                name, array.shape, http.np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array)
            for name, array in tensors.items()
        ]
        return client.infer(model, inputs, outputs=[http.InferRequestedOutput(output)]).as_numpy(
            output
        )

    def lookup(keys):
        return infer("m", "OUTPUT0", KEYS=keys[None], NUMKEYS=np.int32([[len(keys)]])).reshape(
            -1, dim
        )

    return lookup, infer


def lookups_at(address, dim=DIM):
    return client_at(address, dim)[0]


def _batches(count, seed=0):
    from embertier.formats.synthetic import power_law

    return (
        power_law(np.random.default_rng(seed), ROWS, count * KEYS).reshape(count, KEYS)
        * 7919
        % ROWS
    )


def _fill(path, indexed=False):
    rows = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    with et.open(path) as store:
        store.create_table("t", DIM).upsert(np.arange(ROWS), rows)
        if indexed:
            store.create_index("t")
        store["t"].lookup(np.arange(ROWS))  # so that all is in the hot set
    return rows


def http_lookups(_work, folder):
    import redis

    rows, port, seeds = _fill(folder / "served"), services.free_port(), iter(range(10**6))
    with (
        services.server(folder / "served", "--model", "m", "--ram", "1GiB") as ours,
        services.running(sys.executable, "-m", "benchmarks.serving", "fixed", port),
        services.redis_server(folder) as theirs,
    ):
        cache = redis.Redis(port=theirs.port)
        for start in range(0, ROWS, 10_000):
            cache.mset(
                {start + i: row.tobytes() for i, row in enumerate(rows[start : start + 10_000])}
            )

        def mget(keys):
            return np.frombuffer(b"".join(cache.mget(keys.tolist())), np.float32).reshape(-1, DIM)

        services.until(lambda: services.is_listening(port))
        contenders = [lookups_at(ours.http), lookups_at(f"127.0.0.1:{port}"), mget]
        (keys,) = _batches(1)
        assert np.array_equal(contenders[0](keys), rows[keys])
        assert np.array_equal(mget(keys), rows[keys])
        rates = [1 / seconds for seconds in race(contenders, lambda: _batches(200, next(seeds)))]
    case = "HTTP binary lookups, 1,024 keys"
    yield Result(case, "the same stack, fixed bytes", rates[0], rates[1], "requests/s", 0.75)
    yield Result(case, "Redis `MGET`", rates[0], rates[2], "requests/s", 3)


def _trainer(path, brokers):
    """For each line of input, a phase of updates. Prints when each commit's publish began."""
    from embertier.stream import Publisher

    random, size, step = np.random.default_rng(1), int(_RATE * _COMMIT_SECONDS), 0
    with (
        et.open(path, ram="64MiB", threads=1) as store,
        Publisher(store, brokers, since=store.version) as publisher,
    ):
        publisher.publish()
        rows = random.standard_normal((size, DIM), np.float32)
        print(flush=True)
        for _ in sys.stdin:
            began, times = time.time(), {}
            for turn in range(int(_PHASE_SECONDS / _COMMIT_SECONDS)):
                time.sleep(max(began + turn * _COMMIT_SECONDS - time.time(), 0))
                step += 1
                store["t"].upsert(random.integers(ROWS, size=size), rows)
                store["t"].upsert([_PROBE], np.full((1, DIM), 100 + step))
                store.commit()
                times[step] = time.time()
                publisher.publish()
            print(json.dumps([times, len(times) * size / (time.time() - began)]), flush=True)


def _latencies(lookup, batches, seconds):
    taken, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        lookup(next(batches))
        taken.append(time.perf_counter() - began)
    return taken


def _phases(folder, name, indexed, watch):
    """Gives what `watch(lookup, infer, update)` gives. `update` runs work beside a phase."""
    _fill(source := folder / name, indexed)
    with et.open(source, readonly=True) as store:
        store.snapshot(replica := folder / f"{name}-replica")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        services.kafka_cluster() as kafka,
        services.running(
            sys.executable, "-m", "benchmarks.serving", "trainer", source, kafka.brokers, **pipes
        ) as trainer,
        services.server(replica, "--model", "m", "--ram", "1GiB", "--kafka", kafka.brokers) as ours,
    ):
        trainer.stdout.readline()
        rates = []

        def update(work):
            print(file=trainer.stdin, flush=True)
            result, (times, rate) = work(), json.loads(trainer.stdout.readline())
            rates.append(rate)
            return result, times

        result = watch(*client_at(ours.http), update)
        assert np.mean(rates) > 0.95 * _RATE, rates
        return result


def _tails(lookup, _infer, update, path):
    """With updates; of a server that gets none but shares the machine with them; and at rest."""
    batches, taken = cycle(_batches(5000)), ([], [], [])
    with services.server(path, "--model", "m", "--ram", "1GiB") as bystander:
        for turn in range(6):
            phases = [
                update(partial(_latencies, call, batches, _PHASE_SECONDS))[0]
                for call in (lookup, lookups_at(bystander.http))
            ]
            _latencies(lookup, batches, 1)
            phases.append(_latencies(lookup, batches, _PHASE_SECONDS))
            for latencies, phase in zip(taken, phases, strict=True):
                latencies += phase if turn else []  # the first warms up
    assert lookup(np.array([_PROBE]))[0, 0] == 100 + 12 * _PHASE_SECONDS / _COMMIT_SECONDS
    return [1e3 * np.quantile(latencies, 0.99) for latencies in taken]


def _delays(lookup, infer, update):
    """Of each commit, in lookups and in search. The probe's row has the highest score by far."""
    query, delays = np.eye(1, DIM, dtype=np.float32), ([], [])

    def look():
        seen, end = ([], []), time.time() + _PHASE_SECONDS + 2
        while time.time() < end:
            seen[0].append((lookup(np.array([_PROBE]))[0, 0] - 100, time.time()))
            seen[1].append((infer("m.search", "SCORES", QUERIES=query)[0, 0] - 100, time.time()))
            time.sleep(0.005)
        return seen

    for turn in range(6):
        seen, times = update(look)
        for waits, sightings in zip(delays, seen, strict=True):
            firsts = (
                next(at for value, at in sightings if value >= int(step)) - sent
                for step, sent in times.items()
            )
            waits += firsts if turn else []
    return [np.quantile(waits, 0.99) for waits in delays]


def updates(_work, folder):
    _fill(other := folder / "bystander")
    busy, beside, calm = _phases(folder, "updated", False, partial(_tails, path=other))
    case = "p99 of lookups under 50,000 updated rows/s"
    yield Result(case, "no updates", busy, calm, "ms", 2, True)
    yield Result(
        "p99 of another server, which gets none of them", "no updates", beside, calm, "ms", None
    )
    for what, delay in zip(
        ("lookups", "search"), _phases(folder, "watched", True, _delays), strict=True
    ):
        yield Result(f"p99 from publish to visible, in {what}", "1 s", delay, 1, "s", 1, True)


if __name__ == "__main__":
    {"fixed": _fixed_bytes, "trainer": _trainer}[sys.argv[1]](*sys.argv[2:])
