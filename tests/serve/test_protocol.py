import gzip
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embertier as et
from benchmarks import services
from tests import processes
from tests.expected import EDGE_KEYS, as_stored, assert_same_bits, fill, rows_for
from tests.serving import PROTOCOLS, Client, metric, raw, triton_grpc, triton_http

KEYS, INFER = [*EDGE_KEYS, *range(2, 3000)], "/v2/models/m/infer"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with et.open(tmp_path_factory.mktemp("served") / "m") as store:
        fill(store, "a", KEYS, dim=8, default=0.5)
        fill(store, "b", KEYS, dim=3, dtype="int8")
        store.create_table("w", 2, key_type="str").upsert(
            ["x", "é", "007"], [[1, 0], [2, 0], [3, 0]]
        )
        store.create_index("a", attributes={"key": KEYS, "n": np.arange(len(KEYS)) % 5})
        store.create_index("w")
        store.commit()
        yield store


@pytest.fixture(scope="module")
def server(store):
    with services.server(
        store.path, "--max-request", "1MiB", "--max-keys", 50_000, "--max-k", 100
    ) as server:
        yield server


@pytest.fixture(params=PROTOCOLS)
def client(request, server):
    return Client(server, request.param)


def assert_answers(client, keys=(5,)):
    assert_same_bits(client.lookup("m", keys, [], [])["OUTPUT0"], rows_for(keys, 8).reshape(-1))


def test_lookups_have_hps_layout_and_name_their_version(client):
    tensors = {
        "KEYS": np.array([[*EDGE_KEYS, -7, 9]]),
        "NUMKEYS": np.int32([[len(EDGE_KEYS) + 1, 1, 0]]),
    }
    reply = client.infer("m", tensors, ["FOUND", "OUTPUT0"], model_version="1", request_id="7")
    parts = rows_for(EDGE_KEYS, 8), np.full(8, 0.5), as_stored("int8", rows_for([9], 3))
    assert_same_bits(reply["OUTPUT0"], np.concatenate([part.reshape(-1) for part in parts]))
    assert (reply["FOUND"].tolist(), reply["version"]) == (
        [True] * len(EDGE_KEYS) + [False, True],
        1,
    )
    assert client.lookup("m", [], [], [], outputs=["OUTPUT0"])["OUTPUT0"].shape == (0,)
    words = client.infer(
        "m", {"KEYS": [["é", "007"]], "NUMKEYS": np.int32([[0, 0, 2]])}, ["OUTPUT0"]
    )
    assert words["OUTPUT0"].tolist() == [2, 0, 3, 0]


def test_health_and_metadata(client):
    stock, form = client.stock, {"as_json": True} if client.module is triton_grpc else {}
    assert all([stock.is_server_live(), stock.is_server_ready(), stock.is_model_ready("m.search")])
    assert not any([stock.is_model_ready("m.predict"), stock.is_model_ready("m", "9")])
    assert stock.get_server_metadata(**form)["name"] == "embertier"
    assert [form["datatype"] for form in stock.get_model_metadata("m", **form)["inputs"]] == [
        "INT64",
        "INT32",
    ]
    config = stock.get_model_config("m.search", **form)
    assert config.get("config", config)["input"][2]["data_type"] == "TYPE_STRING"


def test_pooling_and_search_equal_the_stores(client, store):
    keys, offsets, weights = np.array([4, 5, -9]), np.array([0, 2, 2, 3]), np.float32([1, 2, 3])
    tensors, options = (
        {"KEYS": keys, "OFFSETS": offsets, "WEIGHTS": weights},
        {"table": "b", "mode": "mean"},
    )
    assert_same_bits(
        client.infer("m.pool", tensors, ["OUTPUT0"], parameters=options)["OUTPUT0"],
        store["b"].pool(keys, offsets, "mean", weights),
    )
    queries, outputs = rows_for([1, 2], 8), ["KEYS", "SCORES", "COUNTS"]
    tensors = {
        "QUERIES": queries,
        "WHERE": ["n = :n", "key < 0"],
        "PARAMS": ['{"n": 3}'],
        "EXCLUDE": [-1],
        "EXCLUDE_OFFSETS": [0, 0, 1],
    }
    reply = client.infer(
        "m.search", tensors, outputs, parameters={"table": "a", "k": 4, "recall": 1}
    )
    hits = store.index("a").search(queries, 4, 1, where=["n = 3", "key < 0"], exclude=[[], [-1]])
    assert (reply["KEYS"].tolist(), reply["COUNTS"].tolist()) == (hits.keys.tolist(), [4, 2])
    assert_same_bits(reply["SCORES"][0], hits.scores[0])
    similar = client.infer("m.search", {"KEYS": ["x"]}, ["IDS"], parameters={"table": "w", "k": 3})[
        "IDS"
    ]
    assert [text.decode() if isinstance(text, bytes) else text for text in similar[0]] == [
        "007",
        "é",
        "",
    ]


@pytest.mark.parametrize("codec", ["gzip", "deflate"])
def test_compressed_requests(server, codec):
    for protocol, option in (
        ("binary", "request_compression_algorithm"),
        ("grpc", "compression_algorithm"),
    ):
        reply = Client(server, protocol).lookup("m", [5], [], [], **{option: codec})
        assert_same_bits(reply["OUTPUT0"], rows_for([5], 8)[0])


def test_grpc_with_typed_contents(server):
    request = triton_grpc.service_pb2.ModelInferRequest(model_name="m")
    request.inputs.add(
        name="KEYS", datatype="INT64", shape=[1, 1], contents={"int64_contents": [5]}
    )
    request.inputs.add(
        name="NUMKEYS", datatype="INT32", shape=[1, 3], contents={"int_contents": [1, 0, 0]}
    )
    client = Client(server, "grpc")
    assert (
        client.stock._client_stub.ModelInfer(request).raw_output_contents[0]
        == rows_for([5], 8).tobytes()
    )


ONE, NONE = np.int32([[1, 0, 0]]), {}


@pytest.mark.parametrize(
    ("model", "tensors", "parameters", "status", "message"),
    [
        ("m", {"KEYS": [[1, 2]], "NUMKEYS": ONE}, NONE, 400, "add up"),
        ("m", {"KEYS": [[1]], "NUMKEYS": np.int32([[2, -1, 0]])}, NONE, 400, "add up"),
        ("m", {"KEYS": [[1]], "NUMKEYS": np.int32([[1]])}, NONE, 400, "tables a, b, w"),
        ("m", {"KEYS": [[1.0]], "NUMKEYS": ONE}, NONE, 400, "must be INT64"),
        ("m", {"KEYS": [["1"]], "NUMKEYS": ONE}, NONE, 400, "integer keys"),
        ("m", {"KEYS": [[1]]}, NONE, 400, "NUMKEYS is missing"),
        ("m", {"KEYS": [[1]], "NUMKEYS": ONE}, {"table": "b"}, 400, "no parameter 'table'"),
        ("m", {"KEYS": np.zeros(50_001, int), "NUMKEYS": ONE}, NONE, 413, "the most is 50000"),
        ("m", {"KEYS": np.full(400_000, 2**40), "NUMKEYS": ONE}, NONE, 413, "1048576"),
        ("n", {"KEYS": [[1]], "NUMKEYS": ONE}, NONE, 404, "there are: m, m.pool, m.search"),
        ("m.pool", {"KEYS": [1], "OFFSETS": [0, 1]}, NONE, 400, "'table'"),
        ("m.pool", {"KEYS": [1], "OFFSETS": [0, 2]}, {"table": "a"}, 400, "offsets"),
        ("m.search", {"KEYS": [5]}, {"table": "a", "k": 101}, 413, "k up to 100"),
        ("m.search", {"KEYS": [-5]}, {"table": "a"}, 400, "no key -5"),
        ("m.search", {"KEYS": [5], "WHERE": ["m = 1"]}, {"table": "a"}, 400, "character 1"),
        ("m.search", {"QUERIES": np.float32([[1]])}, {"table": "a"}, 400, "shape"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_works(
    client, model, tensors, parameters, status, message
):
    with pytest.raises(triton_http.InferenceServerException, match=message) as raised:
        client.infer(model, tensors, parameters=parameters)
    codes = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 413: "RESOURCE_EXHAUSTED"}
    assert raised.value.status() in (str(status), f"StatusCode.{codes[status]}")
    assert_answers(client)


def test_a_small_body_that_inflates_past_the_limit_is_refused(server):
    assert (
        raw(server, INFER, gzip.compress(bytes(200 << 20), 1), {"Content-Encoding": "gzip"})[0]
        == 413
    )
    assert metric(server, "refused_requests_total", status="413")


SOUND = {
    "id": "1",
    "parameters": {"table": "a", "k": 3, "recall": 0.5, "mode": "sum"},
    "inputs": [
        {
            "name": "KEYS",
            "datatype": "INT64",
            "shape": [1, 1],
            "parameters": {"binary_data_size": 8},
        },
        {"name": "NUMKEYS", "datatype": "INT32", "shape": [1, 3], "data": [[1, 0, 0]]},
    ],
    "outputs": [{"name": "OUTPUT0", "parameters": {"binary_data": False}}],
}
VALUES = st.recursive(
    st.sampled_from(
        [
            None,
            True,
            -1,
            0,
            1,
            2**31,
            2**70,
            1.5,
            1e400,
            "",
            "\ud800",
            "BYTES",
            "FP16",
            "KEYS",
            "OFFSETS",
            "WHERE",
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "data"]), inner)
    ),
    max_leaves=4,
)


def spoilt(data, value):
    if not isinstance(value, list | dict) or not data.draw(st.integers(0, 7)):
        return data.draw(VALUES)
    place = data.draw(
        st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))
    )
    (copy := value.copy())[place] = spoilt(data, value[place])
    return copy


@settings(max_examples=800)
@given(
    st.data(), st.sampled_from(["m", "m.pool", "m.search"]), st.sampled_from([0, 0, 0, 1, 9, 99])
)
def test_any_http_request_is_answered_or_refused(server, data, model, cut):
    second = {
        "m": SOUND["inputs"][1],
        "m.pool": {"name": "OFFSETS", "datatype": "INT64", "shape": [2], "data": [0, 1]},
    }
    second["m.search"] = {"name": "WHERE", "datatype": "BYTES", "shape": [1], "data": ["n = 1"]}
    sound = SOUND | {
        "inputs": [SOUND["inputs"][0], second[model]],
        "outputs": [{"name": "KEYS" if model == "m.search" else "OUTPUT0"}],
    }
    text = json.dumps(spoilt(data, sound)).encode()
    body, headers = text + bytes(8), {"Inference-Header-Content-Length": len(text)}
    status, reply = raw(server, f"/v2/models/{model}/infer", body[: len(body) - cut], headers)
    assert (status == 200 and not cut) or (400 <= status < 500 and json.loads(reply)["error"])


def test_any_grpc_message_is_answered_or_refused(server):
    grpc, random = pytest.importorskip("grpc"), np.random.default_rng(0)
    request = triton_grpc.service_pb2.ModelInferRequest(
        model_name="m.search", raw_input_contents=[bytes(8), b"\5\0\0\0n = 1"]
    )
    request.inputs.add(name="KEYS", datatype="INT64", shape=[1])
    request.inputs.add(name="WHERE", datatype="BYTES", shape=[1])
    request.parameters["table"].string_param, request.parameters["k"].int64_param = "a", 3
    sound, codes = np.frombuffer(request.SerializeToString(), np.uint8), set()
    with grpc.insecure_channel(server.grpc) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for _ in range(1500):
            message = np.where(
                random.random(len(sound)) < 0.015, random.integers(256, size=len(sound)), sound
            )
            codes.add(infer.future(message.astype(np.uint8).tobytes()).code().name)
    assert (
        {"OK", "INVALID_ARGUMENT"}
        <= codes
        <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"}
    )


def test_100_clients_get_exact_answers_in_batches_beside_bad_requests(server, store):
    def ask(seed):
        client, random = Client(server, PROTOCOLS[seed % 3]), np.random.default_rng(seed)
        for _ in range(5):
            assert_answers(client, random.choice(KEYS, 1 + seed))
            tensors = {"KEYS": [seed + 2], "WHERE": [f"{'n' if seed % 10 else 'bad'} = {seed % 5}"]}
            try:
                found = client.infer("m.search", tensors, parameters={"table": "a"})["KEYS"]
                assert np.array_equal(
                    found, store.index("a").similar([seed + 2], where=tensors["WHERE"]).keys
                )
            except triton_http.InferenceServerException:
                assert not seed % 10

    def saved():
        return metric(server, "request_seconds_count") - metric(server, "batches_total")

    before, hits = saved(), metric(server, "hits_total", table="a")
    with ThreadPoolExecutor(100) as pool:
        list(pool.map(ask, range(100)))
    assert saved() > before
    assert metric(server, "hits_total", table="a") >= hits + 5 * 5050
    assert metric(server, "bytes", table="a", tier="ram") > 0


@pytest.mark.parametrize("order", [1, -1])
def test_it_imports_beside_tritonclient_in_either_order(order):
    modules = ["embertier.serve.rpc", "tritonclient.grpc"][::order]
    assert processes.run(f"import {', '.join(modules)}; print(len(sys.argv))") == "1\n"
    assert sys.modules["tritonclient.grpc"]
