"""HTTP connections, with the bounds that uvicorn lacks: on heads, pipelines and stalled clients."""

import contextlib
import socket
import struct
from asyncio import Transport
from collections.abc import Callable, Sized
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from embertier.serve.memory import Claim, Memory
from embertier.serve.refusal import Refusal
from embertier.serve.settings import LEAST_PROGRESS_BYTES, MAX_CONNECTIONS, Limits

MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINE = 64 << 10, 256, 4096
_LONG_HEAD = f"The head of a request may have {MAX_HEAD_BYTES} bytes, and {MAX_HEADERS} headers."
_IDLE_SECONDS = 600
_FREE_BYTES = 4096  # so that a health check needs no claim
_PIPELINED_BYTES, _READ_BYTES = 4096, 256 << 10  # of a request's objects; of one read
_CHECKS = 8  # in a timeout. Counting them, and not time, blames no client for a busy server.
_RESET = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)


class _Flow(FlowControl):
    """Nothing more is read while requests that were read already wait for their turn."""

    def __init__(self, transport: Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """The application finds it in its scope, and tells it what it writes and waits for."""

    def __init__(
        self, limits: Limits, memory: Memory, on_drop: Callable[[str], None], **options: Any
    ) -> None:
        super().__init__(**options)
        self._claim, self._on_drop = Claim(memory), on_drop
        self._check_seconds = limits.timeout_seconds / _CHECKS
        self.written_bytes, self.is_awaited, self.is_lost = 0, False, False
        self._active: Any = None  # the request that is being answered
        self._head_bytes = 0  # that have come since the parser last gave anything
        self._read_bytes = self._answers = self._stalled_checks = self._idle_checks = 0
        self._progress = 0, 0  # the answers and the bytes, when the client last did its part

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self._timer = self.loop.call_later(self._check_seconds, self._check)
        if len(self.connections) > MAX_CONNECTIONS:
            self._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._active:  # uvicorn tells only the last request of a pipeline
            self._active.disconnected = True
            self._active.message_event.set()
        super().connection_lost(exc)
        self.is_lost = True
        self._timer.cancel()
        self.pipeline.clear()
        self._active = self.cycle = self.scope = self.headers = None  # type: ignore[assignment]
        self._claim.close()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._read_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            if not self.transport.is_closing():
                self.send_400_response(_LONG_HEAD)
        elif self._head_bytes or self.pipeline:
            self._count()

    def on_headers_complete(self) -> None:
        is_long = self._head_bytes > MAX_HEAD_BYTES and (  # the count has any body of the same read
            len(self.url) + sum(len(n) + len(v) for n, v in self.headers) > MAX_HEAD_BYTES
        )
        if is_long or len(self.headers) > MAX_HEADERS or len(self.pipeline) == MAX_PIPELINE:
            raise ValueError  # which uvicorn answers with 400
        self._head_bytes, self.scope["connection"] = 0, self  # type: ignore[typeddict-unknown-key]
        super().on_headers_complete()
        if not self.pipeline:
            self._active = self.cycle

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:  # with its trailers
            raise ValueError
        self._head_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answers += 1
        self._active = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        if self._claim.size_bytes:
            self._count()

    def _count(self) -> None:
        """Claim what the connection holds apart from the request that is being answered."""
        size_bytes = self._head_bytes - _FREE_BYTES
        if self.pipeline:
            size_bytes += _PIPELINED_BYTES * len(self.pipeline) + _READ_BYTES
        if (more_bytes := size_bytes - self._claim.size_bytes) <= 0:
            return self._claim.keep(max(size_bytes, 0))
        try:
            return self._claim.take(more_bytes)
        except Refusal:
            return self._drop()

    def _check(self) -> None:
        self._timer = self.loop.call_later(self._check_seconds, self._check)
        unsent_bytes = self.transport.get_write_buffer_size()
        is_stalled = unsent_bytes or self.is_awaited or (self._head_bytes and not self._active)
        answers, moved_bytes = self._progress
        progress = self._answers, self._read_bytes + self.written_bytes - unsent_bytes
        has_moved = progress[0] > answers or progress[1] >= moved_bytes + LEAST_PROGRESS_BYTES
        self._idle_checks = 0 if self._active or has_moved else self._idle_checks + 1
        self._stalled_checks = self._stalled_checks + 1 if is_stalled and not has_moved else 0
        if not self._stalled_checks:
            self._progress = progress
        if self._stalled_checks > _CHECKS:
            self._drop()
        elif self._idle_checks * self._check_seconds > _IDLE_SECONDS:
            self.transport.close()

    def _drop(self) -> None:
        """With a reset, so that the kernel lets go of its buffers too."""
        self._on_drop("http")
        with contextlib.suppress(OSError, AttributeError):  # it is closed already
            self.transport.get_extra_info("socket").setsockopt(*_RESET)
        self.transport.abort()


def http_server(
    application: Callable[..., Any],
    limits: Limits,
    memory: Memory,
    on_drop: Callable[[str], None],
    certificate: str | None = None,
    key: str | None = None,
) -> uvicorn.Server:
    options: dict[str, Any] = {"http": partial(Connection, limits, memory, on_drop), "ws": "none"}
    options |= {"lifespan": "off", "interface": "asgi3", "proxy_headers": False}
    options |= {"log_config": None, "log_level": "error", "access_log": False}
    options |= {"timeout_keep_alive": _IDLE_SECONDS, "ssl_certfile": certificate}
    server = uvicorn.Server(uvicorn.Config(application, ssl_keyfile=key, **options))
    server.capture_signals = contextlib.nullcontext  # type: ignore[assignment, method-assign]
    return server
