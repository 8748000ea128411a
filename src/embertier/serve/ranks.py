"""A server over several ranks. The first listens and asks; all answer for their shards."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

from embertier import distributed
from embertier.errors import BadValueError
from embertier.kernels.cpu.jit import load_kernels
from embertier.serve.settings import Model
from embertier.serve.updates import feeder_of, follower_of
from embertier.serve.worker import STOPS, share_of
from embertier.store.bucket.transfers import silently
from embertier.store.files.shards import MANIFEST


def open_shards(model: Model) -> distributed.ShardedStore:
    options: dict[str, Any] = share_of(model, 1) | (model.ranks or {})
    options.pop("timeout", None)  # which holds only once all are warm
    store = distributed.open(model.path, readonly=True, **options)
    store._backend.copies_may_differ = bool(model.brokers)
    if model.brokers and not (Path(model.path) / MANIFEST).exists():
        raise BadValueError(
            "--kafka writes to the store, so serve a snapshot of it, which is not sharded"
        )
    return store


def follow(model: Model) -> None:
    """On each rank but the first. Each host's first rank applies updates to that host's copy."""
    writes = os.environ.get("LOCAL_RANK") == "0"
    if follower := follower_of(model) if model.url and writes else None:
        follower.prepare(silently)
    store, stop, feeding = open_shards(model), threading.Event(), None
    for number in STOPS:  # the first rank drains, and needs this one until it has
        signal.signal(number, signal.SIG_IGN)
    load_kernels(training=False, backwards=True)
    if model.brokers and writes:
        feeding = feeder_of(model).start(stop)
    elif follower:
        follower.start(stop)
    try:
        store.follow()
    finally:
        stop.set()
        if feeding:
            feeding.join()
