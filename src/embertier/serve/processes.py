"""A server's processes. The first is a worker too; the others end when it does, however it ends."""

import json
import logging
import os
import resource
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial

import uvloop

import embertier
from embertier.api.store import Store
from embertier.errors import BadValueError, Error
from embertier.serve import worker
from embertier.serve.settings import MAX_CONNECTIONS, Model, Settings
from embertier.serve.starting import answering_probes
from embertier.serve.status import StatusFiles
from embertier.serve.updates import feed, follower_of
from embertier.store.bucket.transfers import Progress
from embertier.terminal import LogFormatter

_RESTART_SECONDS = 1.0

_log = logging.getLogger("embertier")


class _Indenting(LogFormatter):
    """So that no line of a user's text can pass for a record."""

    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).replace("\n", "\n  ")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Indenting("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])


def _bound(host: str, port: int, flag: str, shared: bool = False) -> socket.socket:
    try:
        bound = socket.socket(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0])
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except (OSError, UnicodeError) as error:
        where = worker.address(host, port)
        raise BadValueError(f"cannot listen on {where}: {error}; see --host and {flag}") from None
    return bound


def _allow_connections() -> None:
    """The usual soft limit is 1,024 open files, which idle clients alone would use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 3 * MAX_CONNECTIONS  # for both ports, and for the stores
    if 0 <= soft < wanted:  # no limit is -1 on Linux
        with suppress(ValueError, OSError):
            soft = hard if 0 <= hard < wanted else wanted
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _opened(model: Model, workers: int) -> Store:
    if model.ranks is None:
        return embertier.open(model.path, readonly=True, **worker.share_of(model, workers))
    from embertier.serve.ranks import open_shards  # which needs PyTorch

    return open_shards(model)


def _check(settings: Settings) -> ssl.SSLContext | None:
    """Whatever can be refused is, before any other process starts. Gives the context of TLS."""
    for model in settings.models:
        worker.share_of(model, settings.workers)
        if not model.url:
            _check_store(model, settings.workers)
        if model.brokers:
            from embertier.stream import kafka

            kafka.connect(kafka.client.Producer, model.brokers, model.source.get("config"))
    if bool(settings.certificate) != bool(settings.key):
        raise BadValueError("TLS needs both --tls-cert and --tls-key")
    if not settings.certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.certificate, settings.key, "")
    except OSError as error:
        raise BadValueError(
            f"--tls-cert and --tls-key must be a PEM pair with no password: {error}"
        ) from None
    return context


def _check_store(model: Model, workers: int) -> None:
    if model.ranks is None:
        (options := worker.share_of(model, workers)).update(gpu=None, remote=None)
        embertier.open(model.path, readonly=True, **options).close()


class _Child:
    """It is started again whenever it dies."""

    def __init__(self, orders: dict[str, object], files: list[int]) -> None:
        self._orders, self._files = json.dumps(orders).encode() + b"\n", files
        self._stop, self._turn = threading.Event(), threading.Lock()
        self._start()
        self._thread = threading.Thread(target=self._supervise, name="embertier-child", daemon=True)
        self._thread.start()

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "embertier.serve"]
        self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, pass_fds=self._files)
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(self._orders)

    def _supervise(self) -> None:
        while True:
            with self._process as process:  # which closes its input, and so must wait first
                status = process.wait()
            if self._stop.wait(_RESTART_SECONDS):
                return
            _log.error("process %d ended with status %d, and is started again", process.pid, status)
            with self._turn:
                if not self._stop.is_set():
                    self._start()

    def stop(self) -> None:
        with self._turn:
            self._stop.set()
            self._process.terminate()

    def wait(self) -> None:
        self._thread.join(worker.DRAIN_SECONDS + 5)
        self._process.kill()


def serve(
    settings: Settings,
    on_ready: Callable[[Settings], None],
    showing: Callable[[str], AbstractContextManager[Progress]],
) -> None:
    """Until SIGTERM or Ctrl-C. `on_ready` is given the settings with the ports that were chosen."""
    tls = _check(settings)
    _allow_connections()
    with ExitStack() as held:
        listener = held.enter_context(_bound(settings.host, settings.port, "--port"))
        listener.listen(2048)
        # Workers share gRPC's port, which would let them join another server's unnoticed.
        with _bound(settings.host, settings.grpc_port, "--grpc-port") as probe:
            (host, port, *_), grpc_port = listener.getsockname(), probe.getsockname()[1]
        held.enter_context(_bound(settings.host, grpc_port, "--grpc-port", shared=True))
        settings = replace(settings, host=host, port=port, grpc_port=grpc_port)
        for model in (model for model in settings.models if model.url):
            try:
                with answering_probes(listener, tls), showing("Fetching") as progress:
                    (follower := follower_of(model)).prepare(progress)
                    model.url_trouble = follower.trouble
            except KeyboardInterrupt:
                return
            _check_store(model, settings.workers)
        count = settings.workers + any(model.is_updated for model in settings.models)
        files = [held.enter_context(tempfile.TemporaryFile()).fileno() for _ in range(count)]
        orders = {"settings": asdict(settings), "files": files, "listener": listener.fileno()}
        children = []
        for number in range(1, count):
            children.append(_Child({**orders, "number": number}, [*files, listener.fileno()]))
            held.callback(children[-1].wait)

        def stop() -> None:
            for child in children:
                child.stop()

        held.callback(stop)
        status_files, announce = StatusFiles(files, 0), partial(on_ready, settings)
        uvloop.run(worker.work(settings, _opened, listener, status_files, 0, announce, stop))


def run_child() -> None:
    log_to_stderr()
    orders = json.loads(sys.stdin.readline())
    settings, number = Settings.from_dict(orders["settings"]), orders["number"]
    status_files = StatusFiles(orders["files"], number)
    listener = socket.socket(fileno=orders["listener"])

    def end_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        if number == settings.workers:
            listener.close()
            feed(settings, status_files)
        else:
            uvloop.run(worker.work(settings, _opened, listener, status_files, number))
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
