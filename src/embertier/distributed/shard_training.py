"""A shard's side of training: rows for the items that ranks ask for, their gradients, and steps."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple
from typing import Any

import numpy as np
import torch

from embertier.distributed import wire
from embertier.distributed.calls import BACKWARD, STAGE, Handlers
from embertier.distributed.messages import Mail
from embertier.distributed.routes import spans
from embertier.kernels.layout import Array
from embertier.nn.bags import Bags
from embertier.nn.pooling import Group
from embertier.store.engine import Engine
from embertier.train import stepping
from embertier.train.gradients import RowGradients, are_finite
from embertier.train.stepping import Rule, Update
from embertier.train.vocabulary import Vocabulary


def described(tables: Sequence[tuple[str, Vocabulary]]) -> list[Any]:
    """Neighbours with one vocabulary are listed together, to keep messages small."""
    runs: list[Any] = []
    for i, (name, words) in enumerate(tables):
        if not i or words != tables[i - 1][1]:
            runs.append([astuple(words), []])
        runs[-1][1].append(name)
    return runs


def _tables(runs: list[Any]) -> list[tuple[str, Vocabulary]]:
    return [(name, own) for own, names in ((Vocabulary(*w), n) for w, n in runs) for name in names]


def _by_table(counts: Array) -> Array:
    """The order that turns things listed by rank and then table into by table and then rank."""
    starts = np.cumsum(counts).reshape(counts.shape) - counts
    return spans(starts.T.ravel(), counts.T.ravel())


class _JointBatch:
    """The items of all ranks in tables of one form, as one local batch with a bag for each."""

    def __init__(
        self, group: Group, requests: list[Any], learning: list[bool], training: bool
    ) -> None:
        blank = {"counts": np.zeros((2, len(learning)), np.int32), "ids": np.empty(0, np.int64)}
        requests = [own or blank for own in requests]
        self.sent, self.answered = np.stack([own["counts"] for own in requests], 1).astype(np.int64)
        self.learning, self.order = learning, _by_table(self.sent)
        picks, offsets = self.order, np.arange(len(self.order) + 1)
        if any("lengths" in own for own in requests):
            parts = zip(requests, self.sent.sum(1), strict=True)
            lengths = np.concatenate([own.get("lengths", np.ones(n, np.int64)) for own, n in parts])
            picks = spans((np.cumsum(lengths) - lengths)[self.order], lengths[self.order])
            offsets = np.append(0, np.cumsum(lengths[self.order]))

        def field(name: str, default: Any, dtype: Any) -> Any:
            if any(name in own for own in requests):
                parts = (
                    own[name] if name in own else [default] * len(own["ids"]) for own in requests
                )
                return np.concatenate([np.asarray(own, dtype) for own in parts])[picks]
            return None

        gpu, first = group.engine.catalog.gpu, group.tables[0][0]
        on_gpu = gpu and group.engine.catalog.options.placement(first).gpu
        device = gpu.device.where if gpu and on_gpu else torch.device("cpu")
        bags = Bags(
            field("ids", 0, np.int64), offsets, 1, device, None, field("texts", None, object)
        )
        group = copy.copy(group)
        group.feature_bounds = np.append(0, np.cumsum(self.sent.sum(0)))
        batch, weights = group.batch(bags, learning, training), field("weights", 1, np.float32)
        if (uses := field("uses", 1, np.int64)) is not None:
            batch.uses = np.bincount(batch.distinct.inverse, uses).astype(np.int64)
        self.work = group.work(bags, batch)
        self.weights = None if weights is None else self.work.put(weights)

    def rows(self) -> torch.Tensor:
        """Those that are to be answered, rank after rank."""
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places))
        places = places[np.repeat(self.answered.ravel() > 0, self.sent.ravel())]
        return self.work.pool(self.weights, False)[0][0].index_select(0, self.work.put(places))

    def spread(self, gradients: torch.Tensor) -> list[RowGradients]:
        ordered = gradients.to(self.work.device).index_select(0, self.work.put(self.order))
        return self.work.spread(ordered[None], self.weights)


class ShardTraining:
    """A trainer's handlers are given where to leave the gradients. A server keeps them itself."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._groups: dict[Any, Group] = {}
        self._loans: dict[int, list[_JointBatch]] = {}  # that wait for their gradients
        self._staged: dict[int, Future[Mail]] = {}
        self._gradients: dict[str, RowGradients] = {}
        self._thread = ThreadPoolExecutor(1, "embertier-stage")

    def handlers(self) -> Handlers:
        own = {"forward": self._forward, "step": self._step, "finite": self._are_finite}
        return {**own, BACKWARD: self._backward, STAGE: self._stage}

    def _group(self, runs: list[Any]) -> Group:
        tables = _tables(runs)
        key = tuple(tables), self._engine.catalog.table(tables[0][0]).rows.form
        if key not in self._groups:
            self._groups[key] = Group(self._engine, tables, [], False)
        return self._groups[key]

    def _stage(self, finish: Callable[[], Mail]) -> None:
        """Keys that come ahead of their batch travel, and have their rows loaded, meanwhile."""
        self._staged[max(self._staged, default=-1) + 1] = own = self._thread.submit(finish)
        self._thread.submit(self._load, own)

    def _load(self, staged: "Future[Mail]") -> None:
        catalog, given, wanted = self._engine.catalog, staged.result().given(), []
        for i, runs in enumerate(given[0]["groups"]):
            parts = [
                np.split(own["ids"], np.cumsum(own["counts"][0]))
                for own in (m["requests"][i] for m in given)
            ]
            for (name, words), *ids in zip(_tables(runs), *parts, strict=False):
                if not catalog.holds_all(column := catalog.table(name).rows):
                    wanted.append((column, words.keys_for(np.concatenate(ids))))
        if wanted:
            self._engine.warmer.prefetch(wanted, given[0]["hold"])

    def _forward(self, mail: Mail) -> Mail:
        given, loans = mail.given(), []
        mail.agreed("groups", "wire", "ticket")
        for ticket in given[0]["released"]:
            self._loans.pop(ticket, None)
        for i, (runs, learning, training) in enumerate(given[0]["groups"]):
            requests = [own and own["requests"][i] for own in mail.messages]
            for rank, own in enumerate(requests):
                if isinstance(own, list):  # the place of one that was staged
                    requests[rank] = (
                        self._staged[own[0]].result().messages[rank]["requests"][own[1]]
                    )
            loans.append(
                _JointBatch(self._group(runs), requests, list(map(bool, learning)), training)
            )
        for ticket in sorted(self._staged)[:-1]:
            if ticket < min(own["oldest"] for own in given):
                del self._staged[ticket]
        parts = [wire.encode(own.rows(), given[0]["wire"]) for own in loans]
        if given[0]["ticket"] is not None:
            self._loans[given[0]["ticket"]] = loans
        counts = [own.answered.sum(1).tolist() for own in loans]
        return Mail([None] * len(mail.messages), *wire.joined(parts, counts))

    def _backward(
        self, mail: Mail, deliver: Callable[[int, int, RowGradients], None] | None = None
    ) -> None:
        given = mail.agreed("ticket")
        loans = [
            (i, own) for i, own in enumerate(self._loans[given["ticket"]]) if any(own.learning)
        ]
        dims, kind = [own.work.shape[2] for _, own in loans], given["wire"]
        widths = [wire.row_bytes(kind, dim) for dim in dims]
        counts = [own.sent.sum(1).tolist() for _, own in loans]
        assert mail.rows is not None
        for name in given["fresh"]:
            self._gradients.pop(name, None)
        for (i, loan), dim, data in zip(
            loans, dims, wire.parted(mail.rows, widths, counts), strict=True
        ):
            for j, rows in enumerate(loan.spread(wire.decode(data, kind, dim))):
                if loan.learning[j] and deliver:
                    deliver(i, j, rows)
                elif loan.learning[j]:
                    before = self._gradients.get(name := loan.work.group.tables[j][0])
                    self._gradients[name] = before + rows if before else rows

    def _are_finite(self, mail: Mail) -> Mail:
        held = [self._gradients[name] for name in mail.given()[0] if name in self._gradients]
        return Mail([are_finite(held)] * len(mail.messages))

    def _step(self, mail: Mail, updates: list[Update] | None = None) -> Mail:
        rules = mail.agreed("rules")["rules"]
        if finite := all(own["finite"] for own in mail.given()):
            stepping.step(
                self._engine,
                updates
                or [
                    Update(name, words, Rule(*rule), self._gradients[name])
                    for rule, runs in rules
                    for name, words in _tables(runs)
                ],
            )
        return Mail([finite] * len(mail.messages))
