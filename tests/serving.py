"""Asking a real server, through the stock Triton client."""

import http.client
import json
import socket
import time
from pathlib import Path

import numpy as np
import pytest

triton_http = pytest.importorskip("tritonclient.http")
triton_grpc = pytest.importorskip("tritonclient.grpc")
grpc = pytest.importorskip("grpc")
PROTOCOLS = "binary", "json", "grpc"


class Client:
    def __init__(self, server, protocol="binary", **options):
        self.module = triton_grpc if protocol == "grpc" else triton_http
        self.stock = self.module.InferenceServerClient(
            server.grpc if protocol == "grpc" else server.http, **options
        )
        self._form = {"binary_data": False} if protocol == "json" else {}

    def infer(self, model, tensors, outputs=(), **options):
        """The outputs by name, and the `version`."""
        inputs = []
        for name, values in tensors.items():
            values = np.asarray(values)
            values = values.astype(object) if values.dtype.kind == "U" else values
            inputs.append(
                self.module.InferInput(
                    name, values.shape, triton_http.np_to_triton_dtype(values.dtype)
                )
            )
            inputs[-1].set_data_from_numpy(values, **self._form)
        wanted = [self.module.InferRequestedOutput(name, **self._form) for name in outputs]
        result = self.stock.infer(model, inputs, outputs=wanted or None, **options)
        reply = (
            result.get_response(as_json=True)
            if self.module is triton_grpc
            else result.get_response()
        )
        arrays = {form["name"]: result.as_numpy(form["name"]) for form in reply["outputs"]}
        return arrays | {"version": int(reply["model_version"])}

    def lookup(self, model, *keys, outputs=(), **options):
        tensors = {
            "KEYS": np.concatenate([np.asarray(part, np.int64) for part in keys])[None],
            "NUMKEYS": np.int32([list(map(len, keys))]),
        }
        return self.infer(model, tensors, outputs, **options)


def raw(server, path, body=None, headers=None):
    """The status and the body."""
    connection = http.client.HTTPConnection(server.http, timeout=120)
    try:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def metric(server, name, **labels):
    """Its sum over all processes."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(raw(server, "/metrics")[1].decode())
    samples = [
        sample
        for family in families
        for sample in family.samples
        if sample.name == f"embertier_{name}"
    ]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def _sized(text):
    return len(encoded := text.encode()).to_bytes(4, "little") + encoded


def binary_request(tensors, **parameters):
    """The body and the headers. Strings are given as a list."""
    forms, raws = [], []
    for name, values in tensors.items():
        values = np.array(values, object) if isinstance(values, list) else values
        is_text = values.dtype == object
        raws.append(b"".join(map(_sized, values)) if is_text else values.tobytes())
        datatype, size = triton_http.np_to_triton_dtype(values.dtype), len(raws[-1])
        form = {"name": name, "datatype": datatype, "shape": values.shape}
        forms.append(form | {"parameters": {"binary_data_size": size}})
    text = json.dumps({"inputs": forms, "parameters": {"binary_data_output": True, **parameters}})
    return b"".join([text.encode(), *raws]), {"Inference-Header-Content-Length": len(text)}


def framed(model, body, headers):
    """A request for inference, as it goes over a connection."""
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


def connect(address, buffer_bytes=None):
    connection = socket.socket()
    connection.settimeout(120)
    if buffer_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
    connection.connect(("127.0.0.1", int(address.split(":")[1])))
    return connection


def read_all(connection, pause_seconds=0):
    """All that comes until the server closes or resets the connection."""
    received = bytearray()
    try:
        while part := connection.recv(256 << 10):
            received += part
            time.sleep(pause_seconds)
    except ConnectionResetError:
        pass
    return bytes(received)


def resident_bytes(server):
    """Of its memory that no file backs."""
    lines = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))
