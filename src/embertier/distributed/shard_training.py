"""A shard's side of training: rows for the items that ranks ask for, their gradients, and steps."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple
from typing import Any

import numpy as np
import torch

from embertier.api.local import LocalBackend
from embertier.distributed import wire
from embertier.distributed.calls import BACKWARD, STAGE, Handlers
from embertier.distributed.messages import Mail
from embertier.distributed.routes import spans
from embertier.kernels.layout import Array
from embertier.train.bags import Bags
from embertier.train.gradients import RowGradients, are_finite
from embertier.train.passes import Call, Delivery
from embertier.train.pooling import Group
from embertier.train.stepping import Rule, Update
from embertier.train.training import Ids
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
    parsed = [(Vocabulary(*fields), names) for fields, names in runs]
    return [(name, words) for words, names in parsed for name in names]


def _by_table(counts: Array) -> Array:
    """The order that turns things listed by rank and then table into by table and then rank."""
    starts = np.cumsum(counts).reshape(counts.shape) - counts
    return spans(starts.T.ravel(), counts.T.ravel())


class _JointBatch:
    """The items of all ranks in tables of one form, as one local batch with a bag for each."""

    def __init__(
        self,
        local: LocalBackend,
        group: Group,
        requests: list[Any],
        learning: list[bool],
        makes_rows: bool,
    ) -> None:
        blank = {"counts": np.zeros((2, len(learning)), np.int32), "ids": np.empty(0, np.int64)}
        requests = [request or blank for request in requests]
        self.sent, self.answered = np.stack([r["counts"] for r in requests], 1).astype(np.int64)
        self.group, self.learns, self._order = group, any(learning), _by_table(self.sent)
        picks, offsets = self._order, np.arange(len(self._order) + 1)
        if any("lengths" in request for request in requests):
            parts = zip(requests, self.sent.sum(1), strict=True)
            lengths = np.concatenate([r.get("lengths", np.ones(n, np.int64)) for r, n in parts])
            picks = spans((np.cumsum(lengths) - lengths)[self._order], lengths[self._order])
            offsets = np.append(0, np.cumsum(lengths[self._order]))

        def field(name: str, default: Any, dtype: Any) -> Any:
            if not any(name in request for request in requests):
                return None
            parts = (r[name] if name in r else [default] * len(r["ids"]) for r in requests)
            return np.concatenate([np.asarray(part, dtype) for part in parts])[picks]

        device = local.rows.device(group.tables[0][0]) or torch.device("cpu")
        ids, texts = field("ids", 0, np.int64), field("texts", None, object)
        bags = Bags(ids, offsets, 1, device, texts=texts)
        if (weights := field("weights", 1, np.float32)) is not None:
            bags.weights = torch.from_numpy(weights)
        group = copy.copy(group)
        group.feature_bounds = np.append(0, np.cumsum(self.sent.sum(0)))
        call = Call(group, bags, learning, makes_rows, field("uses", 1, np.int64))
        self._pass = local.training.begin([call])

    def rows(self) -> torch.Tensor:
        """Those that are to be answered, rank after rank."""
        places = np.empty_like(self._order)
        places[self._order] = np.arange(len(places))
        places = places[np.repeat(self.answered.ravel() > 0, self.sent.ravel())]
        (pooled,) = self._pass.forward([False])
        return pooled.bags[0].index_select(0, self._pass.works[0].put(places))

    def spread(self, gradients: torch.Tensor) -> list[Delivery]:
        work = self._pass.works[0]
        ordered = gradients.to(work.device).index_select(0, work.put(self._order))
        return self._pass.backward([ordered[None]])


class ShardTraining:
    """A trainer's handlers are given a list for the gradients. A server keeps them itself."""

    def __init__(self, local: LocalBackend) -> None:
        self._local = local
        self._groups: dict[Any, Group] = {}
        self._batches: dict[int, list[_JointBatch]] = {}  # that wait for their gradients
        self._staged: dict[int, Future[Mail]] = {}
        self._gradients: dict[str, RowGradients] = {}
        self._thread = ThreadPoolExecutor(1, "embertier-stage")

    def handlers(self) -> Handlers:
        answered = {"forward": self._forward, "step": self._step, "finite": self._are_finite}
        return {**answered, BACKWARD: self._backward, STAGE: self._stage}

    def _group(self, runs: list[Any]) -> Group:
        tables = _tables(runs)
        form = self._local.status.table(tables[0][0]).form
        if (key := (tuple(tables), form)) not in self._groups:
            self._groups[key] = Group(tables, form, [], False)
        return self._groups[key]

    def _stage(self, finish: Callable[[], Mail]) -> None:
        """Keys that come ahead of their batch travel, and have their rows loaded, meanwhile."""
        self._staged[max(self._staged, default=-1) + 1] = arrival = self._thread.submit(finish)
        self._thread.submit(self._load, arrival)

    def _load(self, arrival: "Future[Mail]") -> None:
        given, wanted = arrival.result().given(), []
        for i, tables in enumerate(map(_tables, given[0]["groups"])):
            for request in (message["requests"][i] for message in given):
                parts = np.split(request["ids"], np.cumsum(request["counts"][0]))
                wanted += [Ids(*table, ids) for table, ids in zip(tables, parts, strict=False)]
        self._local.training.load(wanted, given[0]["hold"])

    def _forward(self, mail: Mail) -> Mail:
        about, batches = mail.agreed("groups", "wire", "ticket"), []
        for ticket in about["released"]:
            self._batches.pop(ticket, None)
        for i, (runs, learning, makes_rows) in enumerate(about["groups"]):
            requests = [message and message["requests"][i] for message in mail.messages]
            for rank, request in enumerate(requests):
                if isinstance(request, list):  # the place of one that was staged
                    staged = self._staged[request[0]].result().messages[rank]
                    requests[rank] = staged["requests"][request[1]]
            group = self._group(runs)
            batches.append(_JointBatch(self._local, group, requests, learning, makes_rows))
        for staging in sorted(self._staged)[:-1]:
            if staging < min(message["oldest"] for message in mail.given()):
                del self._staged[staging]
        parts = [wire.encode(batch.rows(), about["wire"]) for batch in batches]
        if about["ticket"] is not None:
            self._batches[about["ticket"]] = batches
        counts = [batch.answered.sum(1).tolist() for batch in batches]
        return Mail([None] * len(mail.messages), *wire.joined(parts, counts))

    def _backward(self, mail: Mail, delivered: list[Delivery] | None = None) -> None:
        about = mail.agreed("ticket")
        batches = {i: b for i, b in enumerate(self._batches[about["ticket"]]) if b.learns}
        widths = [wire.row_bytes(about["wire"], b.group.form.dim) for b in batches.values()]
        counts = [batch.sent.sum(1).tolist() for batch in batches.values()]
        assert mail.rows is not None
        for name in about["fresh"]:
            self._gradients.pop(name, None)
        pieces = wire.parted(mail.rows, widths, counts)
        for (i, batch), piece in zip(batches.items(), pieces, strict=True):
            for _, j, rows in batch.spread(wire.decode(piece, about["wire"], batch.group.form.dim)):
                if delivered is not None:
                    delivered.append(Delivery(i, j, rows))
                else:
                    before = self._gradients.get(name := batch.group.tables[j][0])
                    self._gradients[name] = before + rows if before else rows

    def _are_finite(self, mail: Mail) -> Mail:
        held = [self._gradients[name] for name in mail.given()[0] if name in self._gradients]
        return mail.reply(are_finite(held))

    def _step(self, mail: Mail, updates: Sequence[Update] = ()) -> Mail:
        rules = mail.agreed("rules")["rules"]
        if finite := all(message["finite"] for message in mail.given()):
            updates = updates or [
                Update(name, words, Rule(*rule), self._gradients[name])
                for rule, runs in rules
                for name, words in _tables(runs)
            ]
            self._local.training.step(updates, True)
        return mail.reply(finite)
