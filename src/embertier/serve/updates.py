"""The process that writes the stores which the workers read, from Kafka or from a URL."""

import contextlib
import ctypes
import os
import platform
import signal
import struct
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from embertier.kernels.cpu.jit import load_kernels
from embertier.serve.metrics import Metrics
from embertier.serve.settings import Model, Settings
from embertier.serve.status import StatusFiles
from embertier.serve.worker import POST_SECONDS, STOPS, feeder_bytes

if TYPE_CHECKING:
    from embertier.serve.following import Follower
    from embertier.stream.feeding import Feeder

_SCHED_SETATTR, _TURN_NANOSECONDS = {"x86_64": 314, "aarch64": 274}, 100_000


def follower_of(model: Model) -> "Follower":
    from embertier.serve.following import Follower  # each of these needs an extra

    return Follower(model)


def feeder_of(model: Model) -> "Feeder":
    from embertier.stream.feeding import Feeder

    assert model.brokers
    return Feeder(Path(model.path), model.brokers, model.source, (), feeder_bytes(model))


def _give_way() -> None:
    """Keep a fair share of the CPU, but take no request's turn, and only short ones.

    Threads that start later inherit this. Linux heeds the length of a turn from 6.12 on.
    """
    with contextlib.suppress(AttributeError, OSError, KeyError):  # only speed is lost
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        wanted = struct.pack("IIQiIQ16x", 48, os.SCHED_BATCH, 0, os.nice(0), 0, _TURN_NANOSECONDS)
        ctypes.CDLL(None).syscall(_SCHED_SETATTR[platform.machine()], 0, wanted, 0)


def feed(settings: Settings, status_files: StatusFiles) -> None:
    _give_way()
    load_kernels(training=False, backwards=True)  # the server is not ready before the first post
    stop, metrics, asked = threading.Event(), Metrics(status_files, "updates"), list[int]()
    for stop_signal in STOPS:
        signal.signal(stop_signal, lambda number, _: asked.append(number))
    for model in settings.models:
        if model.brokers:
            metrics.feeders[model.name] = feeder_of(model)
        elif model.url:  # a fetch may end at any moment, so nothing waits for it
            metrics.followers[model.name] = follower_of(model)
            metrics.followers[model.name].start(stop)
    threads = [feeder.start(stop) for feeder in metrics.feeders.values()]
    while not asked:
        metrics.post()
        stop.wait(POST_SECONDS / 2)
    stop.set()
    for thread in threads:
        thread.join()
