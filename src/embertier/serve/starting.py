"""Answering probes while a replica's first snapshot is fetched, which may take long."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Fetching(BaseHTTPRequestHandler):
    timeout = 5

    def do_GET(self) -> None:
        is_live = self.path == "/v2/health/live"
        body = b'{"live":true}' if is_live else b'{"ready":false,"error":"still fetching"}'
        self.send_response(200 if is_live else 503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def answering_probes(listener: socket.socket, tls: ssl.SSLContext | None) -> Iterator[None]:
    with ThreadingHTTPServer(("", 0), _Fetching, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener.dup()
        if tls:
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(
            None, server.serve_forever, "embertier-probes", [0.05], daemon=True
        ).start()
        try:
            yield
        finally:
            server.shutdown()
