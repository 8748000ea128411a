"""Prometheus metrics. Each process leaves its own in a file, so any of them can show all."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from embertier.serve.batching import Batcher
from embertier.serve.memory import Memory
from embertier.serve.served import Served
from embertier.serve.status import StatusFiles, Times

if TYPE_CHECKING:
    from embertier.serve.following import Follower
    from embertier.stream.feeding import Feeder

_BUCKETS = [scale * 10.0**power for power in range(-4, 1) for scale in (1, 2.5, 5)]
_HELP = {
    "hits_total": "Requested keys, by the tier that had them",
    "bytes": "What a table takes of a tier",
    "rows": "Rows in a table",
    "version": "The store's version in view",
    "refresh_failures_total": "Tries to follow the store that failed",
    "recall": "The mean share of the true best rows that recently checked queries found",
    "recall_asked": "The mean recall that those queries asked for",
    "recall_checks_total": "Queries whose recall was checked",
    "remote_up": "Whether Redis is in use",
    "remote_failures_total": "Calls to Redis that failed",
    "queue_depth": "Requests that wait for their batch",
    "batches_total": "Batches of requests",
    "update_messages_total": "Kafka messages that were applied, or skipped as held",
    "rejected_messages_total": "Kafka messages that were malformed, or of another store",
    "update_rows_total": "Rows that updates wrote or deleted",
    "update_gaps_total": "Times that updates were found to be lost",
    "request_bytes": "What requests under way count against --max-memory",
    "update_trouble": "1 while updates do not arrive, for whatever reason",
    "update_alarm": "1 once updates have stopped for good, or while a checkpoint cannot be loaded",
    "update_lag_seconds": "How far the store may be behind Kafka, or behind its URL",
    "snapshot_age_seconds": "Since the snapshot in the folder was sent to its URL",
    "fetched_bytes_total": "What following the URL has downloaded",
    "update_lag_messages": "Messages that are known and not yet applied",
    "update_source_version": "The source's last commit that is here whole",
    "kafka_up": "Whether updates can be read from Kafka",
}
Sample = tuple[str, dict[str, str], float]


def _of_store(served: Served) -> Iterator[Sample]:
    model = {"model": served.model.name}
    yield "version", model, served.store.version
    yield "refresh_failures_total", model, served.failures
    if served.model.module:
        yield "update_alarm", model, bool(served.problem)
    for name, *values in served.recall.results():
        for title, value in zip(
            ("recall_checks_total", "recall", "recall_asked"), values, strict=True
        ):
            yield title, {**model, "table": name}, value
    if redis := served.status.redis:
        yield "remote_up", model, redis.is_up
        yield "remote_failures_total", model, redis.failures
    for name, stats in served.store.stats().items() if served.is_whole else ():
        table, before = {**model, "table": name}, served.hits_before.get(name, {})
        yield "rows", table, stats["rows"]
        for tier, count in stats["hits"].items():
            yield "hits_total", {**table, "tier": tier}, max(count - before.get(tier, 0), 0)
        for tier, size in stats["bytes"].items():
            yield "bytes", {**table, "tier": tier}, size


def _of_feeder(name: str, feeder: "Feeder") -> Iterator[Sample]:
    model, stats = {"model": name}, feeder.stats
    yield "update_alarm", model, bool(feeder.alarm)
    for outcome in ("applied", "skipped"):
        yield "update_messages_total", {**model, "outcome": outcome}, stats.get(outcome, 0)
    for reason in ("malformed", "foreign"):
        yield "rejected_messages_total", {**model, "reason": reason}, stats.get(reason, 0)
    names = {"rows": "update_rows_total", "lost": "update_gaps_total", "connected": "kafka_up"}
    names |= {"version": "update_source_version", "lag_messages": "update_lag_messages"}
    yield "update_lag_seconds", model, feeder.lag_seconds
    for stat, title in names.items():
        yield title, model, stats.get(stat, 0)


def _of_follower(name: str, follower: "Follower") -> Iterator[Sample]:
    model = {"model": name}
    yield "snapshot_age_seconds", model, time.time() - follower.sent_at
    yield "update_lag_seconds", model, time.time() - follower.current_at
    yield "fetched_bytes_total", model, follower.fetched_bytes


class Metrics:
    def __init__(self, files: StatusFiles, worker: str) -> None:
        self._files, self._worker, self._registry = files, worker, CollectorRegistry()
        options: dict[str, Any] = {"namespace": "embertier", "registry": self._registry}
        text, labels = "From a request's arrival in the queue to its answer", ["model", "worker"]
        seconds = Histogram("request_seconds", text, labels, buckets=_BUCKETS, **options)
        text, labels = "By HTTP status", ["protocol", "status", "worker"]
        self._refused = Counter("refused_requests", text, labels, **options)
        text = "Clients that stopped sending or reading, or sent too much ahead"
        self._dropped = Counter("dropped_clients", text, ["protocol", "worker"], **options)
        self._timer_of = cache(lambda model: seconds.labels(model, worker))
        self._stores: Sequence[Served] = ()
        self._batchers: Mapping[str, Batcher] = {}
        self._memory: Memory | None = None
        self.feeders: dict[str, Feeder] = {}  # in the process that applies updates
        self.followers: dict[str, Follower] = {}  # likewise
        self._times: Times = {}
        self.of_updates: dict[str, str] = {}  # in a worker, the trouble of each model that it feeds
        self._registry.register(self)

    def watch(
        self, stores: Sequence[Served], batchers: Mapping[str, Batcher], memory: Memory
    ) -> None:
        self._stores, self._batchers, self._memory = stores, batchers, memory
        self.of_updates = {served.model.name: "" for served in stores if served.model.is_updated}

    def read_troubles(self) -> None:
        self.of_updates, self._times = self._files.news(list(self.of_updates))

    @property
    def troubles(self) -> dict[str, str]:
        """For each model that gets updates or checkpoints, why it does not, or nothing."""
        known = {s.model.name: s.problem for s in self._stores if s.model.module}
        return known | {name: why or known.get(name, "") for name, why in self.of_updates.items()}

    @property
    def snapshots(self) -> dict[str, dict[str, float]]:
        """For each model that follows a URL, how old it is, and how far behind it may be."""
        now = time.time()
        return {
            name: {"age_seconds": round(now - sent, 1), "lag_seconds": round(now - current, 1)}
            for name, (sent, current) in self._times.items()
        }

    def answered(self, model: str, seconds: float) -> None:
        self._timer_of(model).observe(seconds)

    def refused(self, protocol: str, status: int) -> None:
        self._refused.labels(protocol, status, self._worker).inc()

    def dropped(self, protocol: str) -> None:
        self._dropped.labels(protocol, self._worker).inc()

    def _samples(self) -> Iterator[Sample]:
        if self._memory:
            yield "request_bytes", {}, self._memory.held_bytes
        for name, trouble in self.troubles.items():
            yield "update_trouble", {"model": name}, bool(trouble)
        for served in self._stores:
            yield from _of_store(served)
        for name, batcher in self._batchers.items():
            if batcher.operation.is_offered:
                model = {"model": name}
                yield "queue_depth", model, sum(len(lane.waiting) for lane in batcher.lanes)
                yield "batches_total", model, sum(lane.batches for lane in batcher.lanes)
        for name, feeder in self.feeders.items():
            yield from _of_feeder(name, feeder)
        for name, follower in self.followers.items():
            yield from _of_follower(name, follower)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Any] = {}
        for name, labels, value in self._samples():
            if name not in families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = kind(f"embertier_{name}", _HELP[name], labels=[*labels, "worker"])
            families[name].add_metric([*labels.values(), self._worker], float(value))
        yield from families.values()

    def post(self) -> None:
        troubles = {name: feeder.trouble for name, feeder in self.feeders.items()}
        troubles |= {name: follower.trouble for name, follower in self.followers.items()}
        times = {name: (f.sent_at, f.current_at) for name, f in self.followers.items()}
        self._files.post(generate_latest(self._registry), troubles, times)

    def of_all_processes(self) -> bytes:
        families: dict[str, Metric] = {}
        for text in (generate_latest(self._registry), *self._files.metrics_of_others()):
            for family in text_string_to_metric_families(text.decode()):
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        merged: Any = SimpleNamespace(collect=families.values)
        return generate_latest(merged)
