"""Whatever bytes come, they get an answer or a refusal, and the next client is served."""

import gzip
import json
import re
import socket
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from tests.expected import assert_same_bits, fill, rows_for
from tests.serving import (
    Client,
    binary_request,
    connect,
    framed,
    grpc,
    metric,
    raw,
    read_all,
    triton_grpc,
    triton_http,
)

# isort: split
# Without the server's extra, the import above has skipped this file.
from embertier.serve import json_text, rpc_messages

NAME = 'm"{a=1},é #%'
QUOTED = "m%22%7Ba%3D1%7D%2C%C3%A9%20%23%25"
LOOKUP = binary_request({"KEYS": np.int64([5]), "NUMKEYS": np.int32([1, 0])})
SEARCH = binary_request(
    {"KEYS": ["x", "é"], "WHERE": ["n IN :n OR n < 2.5"], "PARAMS": ['{"n": [1, 7]}']}, k=2
)
LAST = b"GET /v2/health/live HTTP/1.1\r\nConnection: close\r\n\r\n"
SNIPPETS = (
    b"null",
    b"-1",
    b"1e999",
    b"[[",
    b"\\ud800",
    b"\r\n",
    b"9" * 30,
    b"\xff" * 4,
    b'""',
    b"{}",
)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("framed")
    with et.open(folder / "m") as store:
        fill(store, "a", np.arange(10))
        store.create_table(NAME, 2, key_type="str").upsert(["x", "é"], [[1, 0], [2, 0]])
        store.create_index(NAME, attributes={"key": ["x", "é"], "n": [1, 2]})
    with (
        (folder / "log").open("wb") as log,
        services.server(folder / "m", "--model", NAME, stderr=log) as server,
    ):
        server.log, server.idle_bytes = folder / "log", metric(server, "request_bytes")
        yield server


@pytest.fixture
def server(running):
    yield running
    assert_same_bits(Client(running, "grpc").lookup(NAME, [5], [])["OUTPUT0"], rows_for([5], 8)[0])
    services.until(lambda: metric(running, "request_bytes") == running.idle_bytes)
    assert running.log.read_text() == ""


def mutated(random, sound):
    data = bytearray(sound)
    for _ in range(random.integers(3)):
        start = random.integers(len(data) + 1)
        other = random.integers(len(sound))
        choices = random.bytes(1), b"", sound[other : other + 9], random.choice(SNIPPETS).item()
        data[start : start + random.choice([0, 1, 1, 4])] = choices[random.integers(4)]
    return bytes(data)


def statuses(server, data):
    with connect(server.http) as connection:
        with suppress(OSError):  # it has refused already
            connection.sendall(data)
        return list(map(int, re.findall(rb"HTTP/1\.1 (\d{3}) ", read_all(connection))))


def chunked(model, body, headers):
    head = framed(model, b"", headers).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    parts = [body[start : start + 50] for start in range(0, len(body), 50)]
    return head + b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


def test_spoilt_bodies_are_answered_or_refused(server):
    random, seen = np.random.default_rng(0), set()
    tensors = [{"name": "KEYS", "datatype": "INT64", "shape": [2, 1], "data": [[1], [2]]}]
    tensors.append({"name": "OFFSETS", "datatype": "INT32", "shape": [2], "data": [0, 2]})
    pool = json.dumps({"id": "1", "inputs": tensors, "parameters": {"table": "a"}}).encode(), {}
    for turn in range(1500):
        suffix, (body, headers) = [("", LOOKUP), (".search", SEARCH), (".pool", pool)][turn % 3]
        body = mutated(random, body)
        if not turn % 5:
            name, compress = [("gzip", gzip.compress), ("deflate", zlib.compress)][turn % 2]
            body, headers = mutated(random, compress(body)), headers | {"Content-Encoding": name}
        status, reply = raw(server, f"/v2/models/{QUOTED}{suffix}/infer", body, headers)
        assert status == 200 or (400 <= status < 500 and json.loads(reply)["error"]), body
        seen.add((suffix, status))
    assert seen >= {(suffix, n) for suffix in ("", ".search", ".pool") for n in (200, 400)}


def test_spoilt_framing_is_answered_or_refused(server):
    random, seen = np.random.default_rng(1), set()
    for turn in range(600):
        data = mutated(random, [framed, chunked][turn % 2](QUOTED, *LOOKUP))
        with connect(server.http) as connection:
            connection.sendall(data + LAST)
            connection.settimeout(0.05)  # it may rightly wait for more
            try:
                reply = connection.recv(12)
            except TimeoutError:
                connection.settimeout(120)
                connection.shutdown(socket.SHUT_WR)
                reply = read_all(connection)[:12]
        seen.add(int(reply[-3:] or 0))
    assert {200, 400} <= seen
    assert max(seen) < 500


def test_spoilt_grpc_messages_of_any_size_are_answered_or_refused(server):
    Request, random = triton_grpc.service_pb2.ModelInferRequest, np.random.default_rng(2)
    typed = Request(model_name=f"{NAME}.search", parameters={"k": {"int64_param": 2}})
    typed.inputs.add(name="KEYS", datatype="BYTES", shape=[1], contents={"bytes_contents": [b"x"]})
    binary = Request(model_name=NAME, raw_input_contents=[bytes(8), np.int32([1, 0]).tobytes()])
    binary.inputs.add(name="KEYS", datatype="INT64", shape=[1])
    binary.inputs.add(name="NUMKEYS", datatype="INT32", shape=[2])
    padding, codes = Request(id="x" * 40_000).SerializeToString(), set()
    with grpc.insecure_channel(server.grpc) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for turn in range(500):
            message = mutated(random, [typed, binary][turn % 2].SerializeToString())
            small, large = (infer.future(start + message).code().name for start in (b"", padding))
            assert small == large or large == "INVALID_ARGUMENT", message  # as for a proto2 group
            codes |= {small, large, check.future(message).code().name}
        assert check.future(padding).code().name == "RESOURCE_EXHAUSTED"
        nothing = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer").future(
            iter([])
        )
        assert nothing.code().name == "INVALID_ARGUMENT"
    assert {"OK", "INVALID_ARGUMENT"} <= codes
    assert codes <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"}


def test_raw_tensors_are_found_among_any_other_fields():
    raws = [b"", bytes(range(256)) * 200, b"\x3a\x01"]
    request = triton_grpc.service_pb2.ModelInferRequest(model_name="m", raw_input_contents=raws)
    unknown = b"\xf8\x01\xac\x02" + b"\x79" + bytes(8) + b"\x7d" + bytes(4)  # varint, 64, 32 bits
    fields, found = rpc_messages.without_raw(unknown + request.SerializeToString() + unknown)
    assert (list(map(bytes, found)), rpc_messages.parse(fields).model_name) == (raws, "m")


def test_large_json_is_read_as_small_json_is():
    random = np.random.default_rng(3)
    sound = (
        b'{"a": [1, -2.5e3, "x\\n\\u00e9", null, true, NaN, [[], {}]], "b": 18446744073709551616}'
    )

    def outcome(parse, text):
        try:
            return repr(parse(text))
        except ValueError:
            return "refused"

    for turn in range(60):
        filling = (b"[]," * 16_400 + b" " * 20_000) if turn % 2 else b" " * 70_000
        text = b"[" + filling + mutated(random, sound) + b"]"
        assert outcome(json_text.parse, text) == outcome(json.loads, text)


@pytest.mark.parametrize(
    "head",
    [
        b"GET /" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n",
        b"GET /v2 HTTP/1.1\r\nA: " + b"a" * 400_000,
        b"GET /v2 HTTP/1.1\r\n" + b"A: a\r\n" * 300 + b"\r\n",
        chunked(QUOTED, *LOOKUP)[:-2] + b"A: " + b"a" * 400_000,
    ],
    ids=["path", "value", "count", "trailer"],
)
def test_a_head_has_a_limit(server, head):
    assert statuses(server, head) in ([400], [])  # a reset may overtake the answer


def test_pipelined_and_chunked_requests_are_answered_in_order(server):
    sound, unknown = chunked(QUOTED, *LOOKUP), framed("other", *LOOKUP)
    assert statuses(server, (sound + unknown) * 300 + LAST) == [200, 404] * 300 + [200]
    with connect(server.http) as connection:  # and one that leaves in the middle harms nothing
        connection.sendall(sound * 300)


def test_nulls_stand_for_fields_that_are_left_out(server):
    def answer(**fields):
        keys = {"name": "KEYS", "datatype": "BYTES", "shape": [1], "data": ["x"]}
        request = {"inputs": [keys | {"parameters": fields.pop("of_keys", None)}], **fields}
        status, body = raw(server, f"/v2/models/{QUOTED}.search/infer", json.dumps(request))
        assert status == 200, body
        return json.loads(body)

    plain = answer()
    assert answer(id=None, parameters=None, outputs=None) == plain
    nulls = dict.fromkeys(["k", "recall", "table", "binary_data_output"])
    assert answer(parameters=nulls, of_keys={"binary_data_size": None}) == plain
    for parameters in (None, {"binary_data": None}):
        outputs = answer(outputs=[{"name": "IDS", "parameters": parameters}])["outputs"]
        assert outputs[0]["data"] == ["é", *[""] * 9]


def test_names_ids_and_errors_stay_text(server):
    text = "a\r\nSet-Cookie: \x1b[2J\0%s {} é😀"
    body = json.loads(LOOKUP[0][: LOOKUP[1]["Inference-Header-Content-Length"]])
    head = json.dumps(body | {"id": text, "parameters": None}).encode()
    headers = {"Inference-Header-Content-Length": len(head)}
    reply = raw(server, f"/v2/models/{QUOTED}/infer", head + LOOKUP[0][-16:], headers)[1]
    assert (json.loads(reply)["id"], json.loads(reply)["model_name"]) == (text, NAME)
    assert metric(server, "rows", model=NAME, table=NAME) == 2
    for where in (f"n = '{text}' AND", "'" + "😀" * 5000):
        with pytest.raises(triton_http.InferenceServerException) as raised:
            Client(server, "grpc").infer(f"{NAME}.search", {"KEYS": ["x"], "WHERE": [where]})
        assert raised.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_a_log_shows_control_codes_and_indents_further_lines():
    code = (
        "import logging; from embertier.serve.processes import log_to_stderr; log_to_stderr();"
        "logging.error('%s', 'a\\x1b[2J\\r\\n2030-01-01 ERROR b')"
    )
    log = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr
    assert log.endswith(b" ERROR a\\x1b[2J\\r\n  2030-01-01 ERROR b\n")
