"""A rank's side of training on a sharded store: routes, exchanges and steps."""

import copy
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import astuple, dataclass
from itertools import count
from typing import Any, NoReturn

import numpy as np
import torch

from embertier.distributed import wire
from embertier.distributed.calls import BACKWARD, STAGE, Calls
from embertier.distributed.messages import Mail
from embertier.distributed.routes import Route
from embertier.distributed.shard import LocalShard
from embertier.distributed.shard_training import described
from embertier.errors import BadValueError
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.store.files.manifest import EVERYWHERE
from embertier.train.passes import Call, Delivery
from embertier.train.pooling import Group, Pooled, Work, work_for
from embertier.train.stepping import Update
from embertier.train.training import Ids
from embertier.train.vocabulary import Hashing


@dataclass
class _Part:
    """One call's share of an exchange. Its work pools the items of its route."""

    call: Call
    route: Route
    work: Work
    requests: list[Any]  # for each rank; a list is the place of one that was staged


class ShardedTraining:
    """Gradients are averaged over the trainers, as DDP does for dense weights."""

    def __init__(self, shard: LocalShard, calls: Calls, kind: str) -> None:
        self._shard, self._calls, self._layout, self._wire = shard, calls, shard.layout, kind
        self.prepare, self.has_servers = shard.local.training.prepare, shard.layout.servers > 0
        self._tickets, self._released = count(), deque[int]()
        self._staged: deque[tuple[Route, list[int]]] = deque()  # with its call and its place there
        self._stagings = 0

    def _new_route(self, group: Group, ids: Array, bounds: Array, learning: bool) -> Route:
        homes = [self._shard.home(name) for name, _ in group.tables]
        return Route(self._layout, group, np.array(homes), ids, bounds, learning)

    def stage(
        self, groups: Sequence[Group], batches: Sequence[Sequence[Ids]], hold: bool, depth: int
    ) -> list[Future[None]]:
        """Send the keys of coming batches, and keep the routes of the last `depth`."""
        routes = []
        for batch in batches:
            by_table = defaultdict[str, list[Array]](lambda: [np.empty(0, np.int64)])
            for table, _, ids in batch:
                assert not callable(ids)  # as no table has a device
                by_table[table].append(ids)
            for group in groups:
                parts = [np.concatenate(by_table[name]) for name, _ in group.tables]
                bounds = np.cumsum([0, *map(len, parts)])
                routes.append(self._new_route(group, np.concatenate(parts), bounds, hold))
        about = {
            "groups": [described(route.group.tables) for route in routes],
            "hold": depth * hold,
        }
        by_rank = zip(*(route.requests(None) for route in routes), strict=True)
        self._calls.ask(STAGE, Mail([{**about, "requests": requests} for requests in by_rank]))
        self._staged += [(route, [self._stagings, i]) for i, route in enumerate(routes)]
        self._stagings += 1
        while len(self._staged) > depth * len(groups):
            self._staged.popleft()
        return []

    def _route(self, call: Call) -> tuple[Route, list[int] | None]:
        ids, bounds, learning = call.bags.ids, call.group.bounds(call.bags), any(call.learning)
        for i, (route, place) in enumerate(self._staged):
            alike = route.group is call.group and route.learning == learning
            if alike and np.array_equal(route.bounds, bounds) and np.array_equal(route.ids, ids):
                del self._staged[i]
                return route, place
        return self._new_route(call.group, ids, bounds, learning), None

    def _part(self, call: Call, kind: str) -> _Part:
        (route, place), group, bags = self._route(call), call.group, call.bags
        if self._calls.is_asynchronous and route.learning and (route.homes == EVERYWHERE).any():
            raise BadValueError(
                "asynchronous trainers would let replicas drift apart; shard by row"
            )
        row_bytes = wire.row_bytes(kind, group.form.dim) * (1 + route.learning)
        pooled = route.pool_at_shards(bags, row_bytes)
        is_staged = place and not pooled and bags.texts is None
        requests = [place] * self._layout.size if is_staged else route.requests(bags)
        items, workers = route.items, self._shard.status.workers
        if pooled:
            group, bags = copy.copy(group), pooled
            group.mean, items = False, Distinct(bags.ids, group.bounds(bags))
        return _Part(call, route, work_for(group, bags, items, workers), requests)

    def begin(self, calls: Sequence[Call], exact: bool = False) -> "_Exchange":
        """All the calls share one exchange."""
        kind = "float32" if exact else self._wire
        parts, ticket = [self._part(call, kind) for call in calls], None
        if any(part.route.learning for part in parts):
            ticket = next(self._tickets)
            weakref.finalize(parts[0], self._released.append, ticket).atexit = False
        places = [part.requests[0] for part in parts if isinstance(part.requests[0], list)]
        places += [place for _, place in self._staged]
        groups = [[described(c.group.tables), [*map(int, c.learning)], c.makes_rows] for c in calls]
        about = {
            "groups": groups,
            "wire": kind,
            "ticket": ticket,
            "oldest": min((staging for staging, _ in places), default=self._stagings),
            "released": [self._released.popleft() for _ in range(len(self._released))],
        }
        return _Exchange(self._shard, self._calls, parts, about)

    def begin_on_device(self, *_: Any) -> NoReturn:
        raise AssertionError("keys are routed on the host, so no sharded table has a device")

    def step(self, updates: Sequence[Update], finite: bool) -> bool:
        rules, names = defaultdict(list), [update.table for update in updates]
        for update in updates:
            rules[update.rule].append((update.table, update.vocabulary))
        if self.has_servers:
            finite &= False not in self._calls.tell("finite", names)
        about = {"rules": [[astuple(rule), described(tables)] for rule, tables in rules.items()]}
        if done := False not in self._calls.tell("step", {**about, "finite": finite}, updates):
            self._shard.wrote(names)
        return done

    def across(self, table: str, value: torch.Tensor) -> torch.Tensor:
        if self._shard.status.committed(table).home == EVERYWHERE:
            return value.reshape(1)
        return value.new_tensor(self._calls.gather(value.item()))

    def hashing(self, table: str) -> Hashing:
        counted = self._shard.counted(table)
        parts = self._calls.tell("hashing", [table])
        return Hashing(*(sum(parts[rank][field] for rank in counted) for field in (0, 1)))


class _Exchange:
    """The shards keep its batch under the ticket, for as long as this lives."""

    def __init__(self, shard: LocalShard, calls: Calls, parts: list[_Part], about: Any) -> None:
        self._shard, self._calls, self._parts, self._about = shard, calls, parts, about
        self.works = [part.work for part in parts]

    def forward(self, keep_rows: Sequence[bool]) -> list[Pooled]:
        parts, kind = self._parts, self._about["wire"]
        by_rank = zip(*(part.requests for part in parts), strict=True)
        mail = Mail([{**self._about, "requests": requests} for requests in by_rank])
        data = self._calls.ask("forward", mail).rows
        assert data is not None
        makers = [part.call.group for part in parts if part.call.makes_rows]
        self._shard.wrote(name for group in makers for name, _ in group.tables)
        widths = [wire.row_bytes(kind, part.call.group.form.dim) for part in parts]
        counts, pooled = [part.route.answered.sum(1).tolist() for part in parts], []
        for part, piece in zip(parts, wire.parted(data, widths, counts), strict=True):
            items = piece.index_select(0, torch.from_numpy(part.route.places).to(data.device))
            pooled.append(part.work.pool(wire.decode(items, kind, part.call.group.form.dim)))
        return pooled

    def backward(self, gradients: Sequence[torch.Tensor], begun: Collection[str]) -> list[Delivery]:
        """Gives the gradients that all ranks have sent to this one's shard."""
        calls, kind, ticket = self._calls, self._about["wire"], self._about["ticket"]
        share = 1 if calls.is_asynchronous else calls.askers
        data, counts, fresh, got = [], [], [], list[Delivery]()
        for part, given in zip(self._parts, gradients, strict=True):
            if part.route.learning:
                summed = torch.as_tensor(part.work.summed(given))
                summed = summed.index_select(0, part.work.put(part.route.order))
                data.append(wire.encode(summed.div_(share), kind))
                counts.append(part.route.sent.sum(1).tolist())
                if self._shard.layout.servers:
                    fresh += [name for name, _ in part.call.group.tables if name not in begun]
        if ticket is not None:
            about = {"ticket": ticket, "wire": kind, "fresh": fresh}
            calls.ask(BACKWARD, Mail([about] * calls.ranks.size, *wire.joined(data, counts)), got)
        return got
