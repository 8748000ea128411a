"""For tests of buckets: a proxy that notes and spoils requests, and a table to send through it."""

import http.client
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

import embertier as et
from tests.expected import assert_holds, fill

KEYS = np.arange(3000)


class Request(NamedTuple):
    method: str
    key: str  # with its query
    size: int  # of its body, or else of its answer's


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        proxy, key = self.server, unquote(self.path)
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        fault = proxy.spoil(Request(self.command, key, size))
        self.close_connection = bool(fault) or len(body) != size
        if fault in ("403", "503"):
            return self.answer(int(fault), [("Content-Length", "0")], b"")
        if fault == "hang":
            return proxy.released.wait(60)
        if fault == "drop" or len(body) != size:
            return None
        if fault == "flip" and body:
            body = body[:-1] + bytes([body[-1] ^ 1])
        connection = http.client.HTTPConnection("127.0.0.1", proxy.target)
        connection.request(self.command, self.path, body, self.headers)
        content = (reply := connection.getresponse()).read()
        connection.close()
        proxy.done.append(Request(self.command, key, size or len(content)))
        if fault == "lose":  # the answer, when the work is done
            return self.answer(503, [("Content-Length", "0")], b"")
        if fault == "flip" and content and not body:
            content = content[:100] + bytes([content[100] ^ 1]) + content[101:]
        headers = [(n, v) for n, v in reply.getheaders() if n.lower() != "transfer-encoding"]
        if not reply.getheader("Content-Length"):
            headers.append(("Content-Length", str(len(content))))
        return self.answer(reply.status, headers, content[: len(content) // (1 + (fault == "cut"))])

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError):  # a client was killed
            super().handle()


class Proxy(ThreadingHTTPServer):
    """`spoil` gives a request's fault: 403, 503, hang, drop, lose, cut, flip or None."""

    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.done, self.released = target, [], threading.Event()
        self.spoil = lambda _: None

    def moved(self, method):
        """The requests for pieces that were carried out since the last call, or since the start."""
        done, self.done = self.done, []
        return [request for request in done if request.method == method and "/data/" in request.key]


@contextmanager
def proxy_for(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.released.set()
            proxy.shutdown()


def use(variables):
    """In a rank, whose environment is not its test's."""
    os.environ.pop("AWS_PROFILE", None)
    os.environ.update(variables)


def objects(s3, url):
    """Their sizes, by their keys in the bucket."""
    pages = s3.client.get_paginator("list_objects_v2").paginate(
        Bucket="models", Prefix=url.removeprefix("s3://models/") + "/"
    )
    return {entry["Key"]: entry["Size"] for page in pages for entry in page.get("Contents", ())}


def rewrite(store, salt):
    store.drop_table("t")
    fill(store, "t", KEYS, salt=salt)
    store.commit()


def assert_has(url, folder, salt):
    et.fetch(url, folder, replace=True)
    with et.open(folder, readonly=True) as store:
        store.verify()
        assert_holds(store["t"], KEYS, salt)
