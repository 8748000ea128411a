"""`serve --module`. This file is also the module that is served."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embertier as et
from benchmarks import services
from embertier import nn, optim
from tests.expected import fill
from tests.processes import ROOT, command
from tests.serving import PROTOCOLS, Client, binary_request, metric, raw

SOURCE, KEYS = "tests.serve.test_module:Model", np.arange(6).reshape(3, 2)


class Model(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        self.bags, self.out = nn.EmbeddingBag(store["t"]), torch.nn.Linear(8, 2)
        self.words = nn.Embedding(store["words"])

    def forward(self, keys, words=None, trick=None, pause=None):
        scores = self.out(self.bags(keys) if words is None else self.words(words))
        if pause is not None:
            time.sleep(0.01)  # so that others gather
        if trick is None:
            return scores
        if trick[0] == 1:
            raise KeyError("a fault of its own")
        if trick[0] == 2:
            raise SystemExit
        return {"centred": scores - scores.mean(0), "keys": keys} if trick[0] else scores @ scores


def trained(store):
    fill(store, "t", range(100))
    store.create_table("words", 8, key_type="str").upsert(["a"], np.ones((1, 8)))
    nn.save(store, model := Model(store), name="ranker")
    return model


def answer(model, keys, **more):
    with torch.no_grad():
        return model(torch.tensor(keys), **more).numpy()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with et.open(tmp_path_factory.mktemp("module") / "m") as store:
        model = trained(store)
        with services.server(store.path, "--module", SOURCE, cwd=ROOT) as server:
            yield server, model, store


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_inputs_go_by_the_names_of_its_arguments(served, protocol):
    server, model, _ = served
    client = Client(server, protocol)
    assert np.allclose(client.infer("m.forward", {"keys": KEYS})["OUTPUT0"], answer(model, KEYS))
    got = client.infer("m.forward", {"keys": KEYS, "words": ["a", "b"]}, ["OUTPUT0"])["OUTPUT0"]
    assert np.allclose(got, answer(model, KEYS, words=["a", "b"]))


def test_a_bad_request_or_a_fault_in_the_model_fails_that_request_alone(served):
    server, model, _ = served
    cases = [
        ({"keys": KEYS, "pause": KEYS}, 200, ""),
        ({}, 400, "the input keys is missing"),
        ({"keys": KEYS, "other": KEYS}, 400, "there are: keys, words"),
        ({"keys": KEYS / 2}, 400, "integers"),
        ({"keys": np.zeros((70_000, 1), np.int32)}, 413, "65536 rows"),
        ({"keys": KEYS, "trick": np.zeros(3)}, 400, "shapes cannot be multiplied"),
        ({"keys": KEYS, "trick": np.ones(3)}, 500, "a fault of its own"),
        ({"keys": KEYS, "trick": np.full(3, 2.0)}, 500, "SystemExit"),
    ] * 4
    with ThreadPoolExecutor(8) as threads:
        requests = (binary_request(tensors) for tensors, *_ in cases)
        replies = threads.map(lambda r: raw(server, "/v2/models/m.forward/infer", *r), requests)
    for (status, body), (_, wanted, text) in zip(replies, cases, strict=True):
        assert status == wanted
        if text:
            assert text in json.loads(body)["error"]
        else:
            assert np.allclose(np.frombuffer(body[-24:], "f4"), answer(model, KEYS).ravel())


def test_requests_are_joined_only_while_that_changes_no_answer(served):
    server, model, _ = served

    def ask(first, **more):
        client, keys = Client(server, "grpc"), KEYS + first
        given = {"keys": keys, "pause": keys, **more}
        return answer(model, keys), client.infer("m.forward", given)

    before = metric(server, "batches_total", model="m.forward")
    with ThreadPoolExecutor(6) as threads:
        for wanted, got in threads.map(ask, range(90)):
            assert np.allclose(got["OUTPUT0"], wanted, atol=1e-5)
        assert metric(server, "batches_total", model="m.forward") - before < 70
        for wanted, got in threads.map(lambda i: ask(i, trick=np.full(3, 3)), range(24)):
            assert np.allclose(got["centred"], wanted - wanted.mean(0), atol=1e-5)


def test_checkpoints_are_swapped_in_whole_and_a_bad_one_raises_an_alarm(served):
    (server, model, store), replies, stop = served, [], threading.Event()
    both = optim.Combined(optim.SGD(model, 0.1), torch.optim.SGD(model.parameters(), 0.1))
    wanted = {store.version: answer(model, KEYS)}

    def ask():
        client = Client(server, "grpc")
        while not stop.is_set():
            replies.append(client.infer("m.forward", {"keys": KEYS}))

    def step():
        model(KEYS).sin().sum().backward()
        both.step()
        both.zero_grad()

    def save():
        wanted[version := nn.save(store, model, name="ranker")] = answer(model, KEYS)
        services.until(lambda: replies and replies[-1]["version"] == version)

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            for _ in range(4):
                step()
                store.commit()  # rows alone, which are never served
                time.sleep(0.06)
                save()
            step()
            with pytest.warns(UserWarning, match="not this model's"):
                nn.save(store, torch.nn.Linear(1, 1), name="ranker")
            services.until(lambda: metric(server, "update_alarm"))
            status, body = raw(server, "/v2/health/updates")
            assert (status, raw(server, "/v2/health/ready")[0]) == (503, 200)
            assert "another model" in json.loads(body)["troubles"]["m"]
            with pytest.warns(UserWarning, match="not this model's"):
                save()
            services.until(lambda: not metric(server, "update_alarm"))
        finally:
            stop.set()
        asking.result()
    assert {reply["version"] for reply in replies} >= set(list(wanted)[1:])
    for reply in replies:
        assert np.allclose(reply["OUTPUT0"], wanted[reply["version"]], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "text"),
    [("model.py", "as a.b:build"), (SOURCE, "no table 't'"), ("builtins:repr", "gave str")],
)
def test_a_module_that_cannot_be_built_stops_the_server_with_a_message(empty, source, text):
    result = command("serve", empty.path, "--port", 0, "--module", source, PYTHONPATH=str(ROOT))
    assert (result.returncode, text in result.stderr, "Traceback" in result.stderr) == (
        1,
        True,
        False,
    )
