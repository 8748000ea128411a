"""Real servers on loopback, for benchmarks and tests: ours, Redis, MinIO and librdkafka's own."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

_REQUESTS = {
    "Produce": 0,
    "Fetch": 1,
    "ListOffsets": 2,
    "FindCoordinator": 10,
    "InitProducerId": 22,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.01)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server(*arguments, **options):
    """`embertier serve`, once it is ready, with the addresses `http` and `grpc`."""
    line = sys.executable, "-m", "embertier", "serve", "--port", 0, "--json", *arguments
    with running(*line, stdout=subprocess.PIPE, **options) as process:
        about = json.loads(process.stdout.readline())
        process.http, process.grpc = (f"127.0.0.1:{about[key]}" for key in ("port", "grpc_port"))
        yield process


@contextmanager
def redis_server(folder, *options, port=None):
    port = port or free_port()
    line = "redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""
    with running(*line, *options, stdout=subprocess.DEVNULL) as process:
        until(lambda: is_listening(port))
        process.port, process.url = port, f"redis://127.0.0.1:{port}"
        yield process


@contextmanager
def s3_server(folder):
    """With the bucket `models`, a `client`, and `variables` for it, and a whole `environment`."""
    import boto3
    from botocore.config import Config

    port, key, secret = free_port(), "dummy-key", "dummy-secret"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    line = "minio", "server", folder, "--address", f"127.0.0.1:{port}", "--certs-dir", folder / ".c"
    with running(
        *line, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as process:
        until(lambda: is_listening(port))
        process.port, endpoint = port, f"http://127.0.0.1:{port}"
        process.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        process.environment = others | process.variables
        config = Config(proxies={}, retries={"max_attempts": 9})
        with patch.dict(os.environ, process.variables, clear=True):
            session = boto3.Session(region_name="us-east-1")
            process.client = session.client("s3", config=config)
        process.client.create_bucket(Bucket="models")
        yield process


class KafkaCluster(subprocess.Popen):
    """Three brokers, numbered from 1. They keep about 5 MB of a partition."""

    def __init__(self):
        line = sys.executable, "-P", Path(__file__).with_name("mock_kafka.py")
        super().__init__(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.brokers = self.stdout.readline().strip()

    def call(self, name, *arguments):
        """A function of librdkafka's rdkafka_mock.h, such as `broker_set_down`."""
        print(json.dumps([name, *arguments]), file=self.stdin, flush=True)
        assert self.stdout.readline() == "done\n"

    def fail(self, request, *errors):
        """Answer the next such requests with these errors, or all of them with one."""
        from confluent_kafka import KafkaError

        codes = [getattr(KafkaError, name) for name in errors] * (1 if errors[1:] else 20_000)
        self.call("push_request_errors_array", _REQUESTS[request], len(codes), codes)

    def heal(self, request):
        self.call("clear_request_errors", _REQUESTS[request])


@contextmanager
def kafka_cluster():
    with KafkaCluster() as cluster:
        try:
            yield cluster
        finally:
            cluster.kill()
