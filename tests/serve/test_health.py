"""gRPC's own health checks, and what a replica says when it gets no updates."""

import json
import os

import numpy as np
import pytest

import embertier as et
from benchmarks import services
from benchmarks.services import until
from tests import processes
from tests.expected import assert_same_bits, fill, rows_for
from tests.serving import Client, grpc, metric, raw

# isort: split
# Without the server's extra, the import above has skipped this file.
from embertier.serve.status import StatusFiles

SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"
TOKEN = (("authorization", "Bearer s3cret"),)


def probe(service):
    """A HealthCheckRequest."""
    return bytes([0x0A, len(service)]) + service.encode()


def check(channel, service, metadata=None):
    call = channel.unary_unary("/grpc.health.v1.Health/Check").future(probe(service), 60, metadata)
    return call.code().name if call.exception() else call.result()


def watch(channel, service):
    return channel.unary_stream("/grpc.health.v1.Health/Watch")(probe(service), 120)


@pytest.mark.slow
def test_grpc_probes_need_no_token_and_watchers_hear_of_changes(path):
    with et.open(path) as store:
        fill(store, "t", [1])
        store.commit()
        with (
            services.server(path, env=os.environ | {"EMBERTIER_TOKEN": "s3cret"}) as server,
            grpc.insecure_channel(server.grpc) as channel,
        ):
            for service in ("", "live", "ready", "updates", "inference.GRPCInferenceService"):
                assert check(channel, service) == SERVING
            assert (check(channel, "store"), check(channel, "store", TOKEN)) == (
                "NOT_FOUND",
                SERVING,
            )
            assert check(channel, "store.search", TOKEN) == "NOT_FOUND"
            method = channel.unary_stream("/grpc.health.v1.Health/Watch")
            whole, model = watch(channel, ""), method(probe("store.search"), 120, TOKEN)
            assert (next(whole), next(model)) == (SERVING, SERVICE_UNKNOWN)
            store.create_index("t")
            store.commit()
            assert next(model) == SERVING
            server.terminate()
            assert (list(whole), list(model)) == ([NOT_SERVING], [NOT_SERVING])
            assert server.wait(60) == 0


@pytest.mark.parametrize("order", ["ours(); theirs()", "theirs(); ours()"])
def test_the_usual_health_messages_can_be_defined_in_the_same_process(order):
    code = f"""
from google.protobuf import descriptor_pb2, descriptor_pool
def ours():
    import embertier.serve.rpc
def theirs():
    file = descriptor_pb2.FileDescriptorProto(name="health.proto", package="grpc.health.v1")
    file.message_type.add(name="HealthCheckRequest")
    file.message_type.add(name="HealthCheckResponse")
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    print(*sorted(added.message_types_by_name))
{order}
"""
    assert processes.run(code) == "HealthCheckRequest HealthCheckResponse\n"


@pytest.mark.slow
def test_a_replica_that_cannot_read_says_so_and_serves_on(path):
    from embertier.stream import Publisher

    def health(name):
        status, body = raw(server, f"/v2/health/{name}")
        return status, json.loads(body)

    def publish(salt):
        fill(source, "t", np.arange(9), salt=salt)
        source.commit()
        publisher.publish()
        until(lambda: metric(server, "update_source_version") == source.version)

    with et.open(path.with_name("source")) as source, services.kafka_cluster() as kafka:
        fill(source, "t", np.arange(9))
        source.commit()
        source.snapshot(path)
        with (
            Publisher(source, kafka.brokers, since=source.version) as publisher,
            services.server(path, "--kafka", kafka.brokers, "--workers", 2) as server,
            grpc.insecure_channel(server.grpc) as channel,
        ):
            publish(1)
            until(lambda: health("updates") == (200, {"updates": True}))
            changes = watch(channel, "updates")
            until(lambda: next(changes) == SERVING)
            kafka.fail("Fetch", "TOPIC_AUTHORIZATION_FAILED")
            assert next(changes) == NOT_SERVING
            until(lambda: metric(server, "update_trouble", model="store") == 2)
            until(lambda: not metric(server, "kafka_up"))
            status, report = health("updates")
            assert (status, report["updates"], list(report["troubles"])) == (503, False, ["store"])
            assert "authoriz" in report["troubles"]["store"].lower()
            assert health("ready")[1].items() >= {"ready": True, "updates": False}.items()
            assert (health("live"), check(channel, "")) == ((200, {"live": True}), SERVING)
            assert_same_bits(Client(server).lookup("store", [5])["OUTPUT0"], rows_for([5], 8, 1)[0])
            kafka.heal("Fetch")
            publish(2)
            assert next(changes) == SERVING
            until(lambda: not metric(server, "update_trouble"))


def test_a_process_that_applies_updates_and_falls_silent_is_trouble(tmp_path, monkeypatch):
    with (tmp_path / "0").open("w+") as first, (tmp_path / "1").open("w+") as last:
        worker, updates = (StatusFiles([first.fileno(), last.fileno()], place) for place in (0, 1))
        assert worker.news(["m"])[0] == {"m": ""}
        updates.post(b"metrics\n", {"m": "one\ntwo"}, {})
        assert worker.news(["m"])[0] == {"m": "one\ntwo"}
        assert list(worker.metrics_of_others()) == [b"metrics\n"]
        monkeypatch.setattr("embertier.serve.status._SILENCE_SECONDS", -1)
        assert "does not answer" in worker.news(["m"])[0]["m"]
