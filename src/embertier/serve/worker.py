"""A process of a server that answers requests, and each process's share of the budgets."""

import asyncio
import gc
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from embertier.api.store import Store
from embertier.errors import BadValueError
from embertier.kernels.cpu.jit import load_kernels
from embertier.serve.connections import http_server
from embertier.serve.http import Application
from embertier.serve.metrics import Metrics
from embertier.serve.rpc import Methods
from embertier.serve.served import Served
from embertier.serve.service import Service
from embertier.serve.settings import MAX_CONNECTIONS, Model, Settings
from embertier.serve.status import StatusFiles
from embertier.serve.transfers import Transfers
from embertier.store.options import MIN_BUDGET_BYTES
from embertier.store.system.workers import in_thread

DRAIN_SECONDS, _REFUSING_SECONDS = 20, 1
STOPS = signal.SIGTERM, signal.SIGINT
_FOLLOW_SECONDS, POST_SECONDS = 0.025, 0.5
_SWITCH_SECONDS = 0.0002  # how long a request may wait for the GIL while a refresh has it
_FEEDER_SHARE, _FEEDER_BYTES = 8, 32 << 20


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def feeder_bytes(model: Model) -> int:
    if not model.brokers:
        return 0
    return int(max(min(model.options["ram"] // _FEEDER_SHARE, _FEEDER_BYTES), MIN_BUDGET_BYTES))


def share_of(model: Model, workers: int) -> dict[str, Any]:
    """The options of one worker's store."""
    options = dict(model.options, ram=(model.options["ram"] - feeder_bytes(model)) // workers)
    options["gpu"] = options.get("gpu") and options["gpu"] // workers
    options["threads"] = max(options["threads"] // workers, 1)
    if min(options["ram"], options["gpu"] or MIN_BUDGET_BYTES) < MIN_BUDGET_BYTES:
        raise BadValueError(
            f"each process needs 1MiB of budget for {model.name}; raise it, or lower --workers"
        )
    return options


def _grpc_server(methods: Methods, settings: Settings) -> Any:
    options = {"grpc.max_receive_message_length": settings.limits.request_bytes}
    options |= {"grpc.max_send_message_length": -1, "grpc.so_reuseport": 1}
    options |= {"grpc.max_allowed_incoming_connections": MAX_CONNECTIONS}
    server = grpc.aio.server(handlers=methods.handlers(), options=list(options.items()))
    where = address(settings.host, settings.grpc_port)
    try:
        if settings.certificate and settings.key:
            pair = Path(settings.key).read_bytes(), Path(settings.certificate).read_bytes()
            server.add_secure_port(where, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(where)
    except RuntimeError:
        raise BadValueError(f"cannot serve gRPC on {where}; choose another --grpc-port") from None
    return server


def _every(seconds: float, work: Callable[[], None], stop: threading.Event) -> threading.Thread:
    def run() -> None:
        while not stop.wait(seconds):
            work()

    (thread := threading.Thread(target=run, name="embertier-serve", daemon=True)).start()
    return thread


async def work(
    settings: Settings,
    open_store: Callable[[Model, int], Store],
    listener: socket.socket,
    status_files: StatusFiles,
    number: int,
    on_ready: Callable[[], None] = lambda: None,
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    """The first worker answers health checks from the start. The others listen once warm."""
    loop, stopping, stop = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    for stop_signal in STOPS:
        loop.add_signal_handler(stop_signal, stopping.set)
    sys.setswitchinterval(_SWITCH_SECONDS)
    stores = [Served(model, open_store(model, settings.workers)) for model in settings.models]
    metrics = Metrics(status_files, str(number))
    service = Service(settings, stores, metrics, status_files.all_posted)
    tls = settings.certificate, settings.key
    web = http_server(Application(service), settings.limits, service.memory, metrics.dropped, *tls)
    transfers = Transfers(settings.limits, settings.grpc_port, metrics.dropped)
    threads: list[threading.Thread] = []

    async def warm_up() -> None:
        load = partial(load_kernels, training=False, backwards=number % 2 == 1)
        await asyncio.wrap_future(in_thread(load))
        for served in stores:
            await asyncio.wrap_future(in_thread(served.warm))
            threads.append(_every(_FOLLOW_SECONDS, served.follow, stop))
        if metrics.of_updates:
            threads.append(_every(POST_SECONDS, metrics.read_troubles, stop))
        gc.freeze()  # or each full collection would stop all requests, to visit the libraries
        service.warm.set()
        service.settled.set()

    async def announce() -> None:
        if not number:
            await warm_up()
        metrics.post()
        if settings.workers > 1:
            threads.append(_every(POST_SECONDS, metrics.post, stop))
        while not service.is_ready:
            await asyncio.sleep(0.02)
        if metrics.of_updates:
            metrics.read_troubles()
        on_ready()
        await stopping.wait()

    stopped = asyncio.ensure_future(stopping.wait())
    if number and not await _until(stopped, warm_up()):
        return
    await (rpc := _grpc_server(Methods(service, transfers), settings)).start()
    watching = asyncio.ensure_future(transfers.watch())
    serving = asyncio.ensure_future(web.serve([listener]))
    try:
        await _until(stopped, announce())
    finally:
        service.draining = web.should_exit = True
        service.settled.set()
        on_stop()
        grace = DRAIN_SECONDS if service.warm.is_set() else _REFUSING_SECONDS
        web.config.timeout_graceful_shutdown = grace
        await asyncio.gather(serving, rpc.stop(grace))
        watching.cancel()
        stop.set()
        for thread in threads:
            thread.join()
        for served in stores:
            served.recall.close()
            if served.model.ranks is not None and service.warm.is_set():
                served.store.close()  # which ends the other ranks


async def _until(stopped: asyncio.Future[Any], work: Awaitable[None]) -> bool:
    """Whether the work ended first."""
    task = asyncio.ensure_future(work)
    await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
    if not task.cancel():
        task.result()
    return not stopped.done()
