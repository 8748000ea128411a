"""The memory that requests hold, and clients that stall."""

import asyncio
import gzip
import json
import os
import resource
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.services import until
from tests.expected import assert_same_bits, fill, rows_for
from tests.serving import (
    PROTOCOLS,
    Client,
    binary_request,
    connect,
    framed,
    grpc,
    metric,
    raw,
    read_all,
    resident_bytes,
    triton_grpc,
    triton_http,
)

# isort: split
# Without the server's extra, the import above has skipped this file.
from embertier.serve import memory
from embertier.serve.memory import Claim, Memory
from embertier.serve.refusal import Refusal

KEYS, DIM, MIB = np.arange(1000), 1024, 1 << 20
IDS = [f"{key:04}é" + "x" * 4000 for key in KEYS]
INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with et.open(tmp_path_factory.mktemp("limited") / "m") as store:
        fill(store, "t", KEYS, dim=DIM)
        store.create_table("w", 4, key_type="str").upsert(IDS, rows_for(KEYS, 4))
        store.create_index("w", attributes={"key": IDS, "n": KEYS})
        store.commit()
        yield store


@pytest.fixture(scope="module")
def running(store):
    limits = "--max-memory", "128MiB", "--client-timeout", 2, "--max-request", "16MiB"
    # Left to itself, glibc keeps tens of freed MiB, which would look like memory that is held.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(MIB)}
    with services.server(store.path, "--ram", "32MiB", *limits, env=env) as server:
        server.idle_bytes = metric(server, "request_bytes")
        yield server


@pytest.fixture
def server(running):
    """Whatever a test has done, all is given back."""
    yield running
    until(lambda: metric(running, "request_bytes") == running.idle_bytes)
    assert not metric(running, "refused_requests_total", status="500")


def keys_for(reply_bytes):
    return np.arange(reply_bytes // (4 * DIM)) % len(KEYS)


def http_lookup(reply_bytes, **headers):
    keys = keys_for(reply_bytes)
    body, length = binary_request({"KEYS": keys, "NUMKEYS": np.int32([len(keys), 0])})
    return framed("m", body, length | headers)


def grpc_lookup(reply_bytes):
    keys = keys_for(reply_bytes)
    raws = keys.tobytes(), np.int32([len(keys), 0]).tobytes()
    request = triton_grpc.service_pb2.ModelInferRequest(model_name="m", raw_input_contents=raws)
    request.inputs.add(name="KEYS", datatype="INT64", shape=[len(keys)])
    request.inputs.add(name="NUMKEYS", datatype="INT32", shape=[2])
    return request.SerializeToString()


def narrow_channel(server):
    """It has its own connection, and takes no more of a reply than its program reads."""
    options = {"grpc.http2.bdp_probe": 0, "grpc.use_local_subchannel_pool": 1}
    return grpc.insecure_channel(server.grpc, list(options.items()))


def assert_answers(server):
    for protocol in PROTOCOLS:
        reply = Client(server, protocol).lookup("m", [5], [], outputs=["OUTPUT0"])
        assert_same_bits(reply["OUTPUT0"], rows_for([5], DIM)[0])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["binary", "grpc"])
def test_large_requests_that_do_not_fit_together_take_turns(server, protocol):
    keys = keys_for(24 * MIB)

    def ask(_):
        reply = Client(server, protocol).lookup("m", keys, et.hash_keys(IDS[:3]))
        return reply["OUTPUT0"][-12 - DIM :], reply["FOUND"].sum()

    with ThreadPoolExecutor(6) as pool:
        for tail, found in pool.map(ask, range(6)):
            assert_same_bits(tail, np.append(rows_for(keys[-1:], DIM), rows_for(KEYS[:3], 4)))
            assert found == len(keys) + 3


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_ids_count_by_their_true_size(server, store, protocol):
    client, queries = Client(server, protocol), rows_for(KEYS[:40], 4)
    reply = client.infer(
        "m.search", {"QUERIES": queries[:2]}, ["KEYS", "IDS"], parameters={"k": 999}
    )
    ids = [text.decode() if isinstance(text, bytes) else text for text in reply["IDS"].flat]
    assert ids == store["w"].ids(reply["KEYS"])
    with pytest.raises(triton_http.InferenceServerException, match="raise --max-memory"):
        client.infer("m.search", {"QUERIES": queries}, ["IDS"], parameters={"k": 1000})
    assert client.infer("m.search", {"QUERIES": queries}, ["KEYS"], parameters={"k": 1000})


@pytest.mark.slow
def test_the_largest_reply_is_given_and_one_with_more_ids_is_not(store):
    with services.server(store.path, "--ram", "32MiB") as server:
        request = binary_request({"QUERIES": rows_for(KEYS[:128], 4)}, k=1000)
        status, body = raw(server, "/v2/models/m.search/infer", *request)
        assert (status, "over 268435456 bytes" in json.loads(body)["error"]) == (413, True)
        with grpc.insecure_channel(
            server.grpc, [("grpc.max_receive_message_length", -1)]
        ) as channel:
            assert len(channel.unary_unary(INFER)(grpc_lookup(256 * MIB))) > 256 * MIB


def test_parsed_and_inflated_data_count(server):
    def refusal(model, *request):
        status, body = raw(server, f"/v2/models/{model}/infer", *request)
        return status, "raise --max-memory" in json.loads(body)["error"]

    lists = b"[" + b"[]," * MIB + b"[]]"
    assert refusal("m", lists) == (413, True)
    assert refusal("m", gzip.compress(lists, 1), {"Content-Encoding": "gzip"}) == (413, True)
    tensors = {"QUERIES": rows_for([1], 4), "PARAMS": [lists.decode()]}
    assert refusal("m.search", *binary_request(tensors)) == (413, True)
    tensors = {name: ["ab"] * (MIB // 2) for name in ("KEYS", "WHERE", "PARAMS")}
    assert refusal("m.search", *binary_request(tensors)) == (413, True)
    with grpc.insecure_channel(server.grpc) as channel:
        empty_strings = triton_grpc.service_pb2.ModelInferRequest(model_name="m")
        empty_strings.inputs.add(contents={"bytes_contents": [b""] * (4 * MIB)})
        call = channel.unary_unary(INFER).future(empty_strings.SerializeToString())
        assert "raise --max-memory" in call.details()
        assert "4096 each" in channel.unary_unary(INFER).future(b"\x2a\0" * MIB).details()


def test_one_list_of_values_counts_once_for_all_queries(server, store):
    queries, params = rows_for(np.arange(4096), 4), {"some": list(range(0, 100_000, 7))}
    tensors = {"QUERIES": queries, "WHERE": ["n IN :some"], "PARAMS": [json.dumps(params)]}
    found = Client(server).infer("m.search", tensors, ["KEYS"])["KEYS"]
    assert np.array_equal(
        found, store.index("w").search(queries, where="n IN :some", params=params).keys
    )


@pytest.mark.slow
def test_clients_that_stop_reading_are_counted_and_then_dropped(server):
    before, dropped = resident_bytes(server), metric(server, "dropped_clients_total")
    with ExitStack() as held:
        stalled = [held.enter_context(connect(server.http, 4096)) for _ in range(2)]
        for connection in stalled:
            connection.sendall(http_lookup(20 * MIB))
            assert connection.recv(12).endswith(b"200")
        call = held.enter_context(narrow_channel(server)).unary_stream(INFER)(grpc_lookup(20 * MIB))
        assert call.initial_metadata() is not None
        held_bytes = metric(server, "request_bytes")
        assert held_bytes > 60 * MIB or metric(server, "dropped_clients_total") > dropped
        assert_answers(server)
        until(lambda: metric(server, "dropped_clients_total") == dropped + 3)
        until(lambda: resident_bytes(server) < before + 20 * MIB)
        assert all(len(read_all(connection)) < 20 * MIB for connection in stalled)
        with pytest.raises(grpc.RpcError):
            next(call)


@pytest.mark.slow
def test_unread_replies_fill_the_queue(store):
    with services.server(store.path, "--max-queue", 2) as server, ExitStack() as held:
        statuses = []
        for _ in range(4):
            (connection := held.enter_context(connect(server.http, 4096))).sendall(
                http_lookup(16 * MIB)
            )
            statuses.append(int(connection.recv(12)[-3:]))
        assert statuses == [200, 200, 429, 429]
        held.close()
        until(lambda: metric(server, "request_bytes") < MIB)
        assert_answers(server)


@pytest.mark.slow
def test_clients_that_stop_sending_or_trickle_are_dropped_and_idle_ones_are_not(server):
    request, dropped = http_lookup(MIB), metric(server, "dropped_clients_total")
    with ExitStack() as held:
        idle, head, body, trickle = (held.enter_context(connect(server.http)) for _ in range(4))
        head.sendall(request[:20])
        body.sendall(request[:-1])
        trickle.sendall(request[:-2000])
        pool, silence = held.enter_context(ThreadPoolExecutor(1)), []

        def nothing():
            until(lambda: silence)
            yield from ()

        held.callback(silence.append, "over")
        call = held.enter_context(narrow_channel(server)).stream_unary(INFER).future(nothing())
        ended = pool.submit(read_all, trickle)
        with pytest.raises(OSError):  # noqa: PT011, PT012
            for byte in request[-2000:-1]:
                trickle.sendall(bytes([byte]))
                time.sleep(0.05)
        assert (ended.result(), read_all(head), read_all(body)) == (b"", b"", b"")
        assert call.code() == grpc.StatusCode.UNAVAILABLE
        assert metric(server, "dropped_clients_total") == dropped + 4
        idle.sendall(request)
        assert idle.recv(12).endswith(b"200")


@pytest.mark.slow
def test_slow_grpc_senders_count_as_the_largest_and_shut_no_lookup_out(server):
    silence = []

    def nothing():
        until(lambda: silence)
        yield from ()

    with narrow_channel(server) as channel:
        calls = [channel.stream_unary(INFER).future(nothing()) for _ in range(10)]
        try:
            assert_answers(server)
            codes = [call.code().name for call in calls]
        finally:
            silence.append("over")
    assert codes.count("RESOURCE_EXHAUSTED") >= 3  # seven eighths of the memory hold seven
    assert set(codes) == {"RESOURCE_EXHAUSTED", "UNAVAILABLE"}


@pytest.mark.slow
def test_a_slow_reader_that_keeps_reading_gets_its_whole_reply(server):
    with connect(server.http, 128 << 10) as connection:
        connection.sendall(http_lookup(24 * MIB, Connection="close"))
        reply = read_all(connection, pause_seconds=0.03)
    assert rows_for(keys_for(24 * MIB), DIM).tobytes() in reply


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a socket's progress")
def test_a_grpc_client_on_a_slow_link_gets_its_whole_reply(server):
    def relay(source, target, pause_seconds):
        with suppress(OSError):
            while part := source.recv(64 << 10):
                target.sendall(part)
                time.sleep(pause_seconds)

    with ThreadPoolExecutor(2) as pool, socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
            call = channel.unary_unary(INFER).future(grpc_lookup(16 * MIB))
            with listener.accept()[0] as near, connect(server.grpc, 128 << 10) as far:
                pool.submit(relay, near, far, 0)
                pool.submit(relay, far, near, 0.02)
                try:
                    assert rows_for(keys_for(16 * MIB), DIM).tobytes() in call.result()
                finally:
                    for end in (near, far):
                        end.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped_under_tls_too(store, certificate):
    flags = "--tls-cert", certificate[0], "--tls-key", certificate[1], "--client-timeout", 2
    context = ssl.create_default_context(cafile=certificate[0])
    with services.server(store.path, *flags) as server:

        def dropped():
            url = f"https://{server.http}/metrics"
            opener = build_opener(ProxyHandler({}), HTTPSHandler(context=context))
            with opener.open(url) as reply:
                return b'dropped_clients_total{protocol="http",worker="0"} 1' in reply.read()

        with context.wrap_socket(
            connect(server.http, 4096), server_hostname="127.0.0.1"
        ) as stalled:
            stalled.sendall(http_lookup(20 * MIB))
            assert stalled.recv(12).endswith(b"200")
            until(dropped)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has prlimit")
def test_stalled_grpc_clients_are_dropped_after_a_lack_of_file_descriptors(server):
    dropped = metric(server, "dropped_clients_total")
    with narrow_channel(server) as channel:
        call = channel.unary_stream(INFER)(grpc_lookup(20 * MIB))
        assert call.initial_metadata() is not None
        usual = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
        time.sleep(1)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, usual)
        until(lambda: metric(server, "dropped_clients_total") > dropped, 20)


@pytest.mark.slow
def test_idle_connections_do_not_use_up_a_low_soft_limit_of_open_files(store):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with services.server(store.path, preexec_fn=lower) as server, ExitStack() as held:
        for _ in range(200):
            held.enter_context(connect(server.http))
        assert raw(server, "/v2/health/live")[0] == 200
        assert_answers(server)


@pytest.mark.slow
def test_the_ids_in_a_click_models_lists_count(path, tmp_path):
    from tests.cli.test_train import SMALL, call

    rows = [f"{row % 2},a|b{row % 7}" for row in range(300)]
    (log := tmp_path / "log.csv").write_text("\n".join(["label,tags", *rows]))
    call("train", "dlrm", log, "--store", path, "--lists", "tags", *SMALL)
    with services.server(path, "--max-memory", "128MiB") as server:
        client = Client(server)
        assert client.infer("store.predict", {"tags": ["a|" * 1000, "b" * MIB]})["SCORES"].all()
        for cell in ("a|" * MIB, "1 " * MIB):
            with pytest.raises(triton_http.InferenceServerException, match="raise --max-memory"):
                client.infer("store.predict", {"tags": [cell]})


def test_claims_wait_for_room_and_large_ones_leave_some_to_small_ones(monkeypatch):
    monkeypatch.setattr(memory, "_WAIT_SECONDS", 0.05)

    async def run():
        pool = Memory(1600, 1)
        first, second, third, small = (Claim(pool) for _ in range(4))
        with pytest.raises(Refusal, match="over 1400 bytes") as raised:
            await first.reserve(1401)
        assert raised.value.status == 413
        await first.reserve(1400)
        await small.reserve(100)
        with pytest.raises(Refusal, match="hold 1500 bytes") as raised:
            await second.reserve(101)
        assert raised.value.status == 429
        pool.long_jobs, waiting = 1, asyncio.ensure_future(second.reserve(700))
        await asyncio.sleep(0.2)
        with pytest.raises(Refusal):
            await third.reserve(700)
        first.retain()
        first.close()
        assert (pool.held_bytes, waiting.done()) == (1500, False)
        first.release()
        await waiting
        assert (pool.held_bytes, second.size_bytes, pool.waiting) == (800, 700, {})

    asyncio.run(run())
