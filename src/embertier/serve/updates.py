"""The process that writes the stores which the workers read, from Kafka or from a URL."""

import contextlib
import os
import signal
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


def follower_of(model: Model) -> "Follower":
    from embertier.serve.following import Follower  # each of these needs an extra

    return Follower(model)


def feeder_of(model: Model) -> "Feeder":
    from embertier.stream.feeding import Feeder

    assert model.brokers
    return Feeder(Path(model.path), model.brokers, model.source, (), feeder_bytes(model))


def feed(settings: Settings, status_files: StatusFiles) -> None:
    with contextlib.suppress(AttributeError, OSError):  # its fair share, but never a request's turn
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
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
