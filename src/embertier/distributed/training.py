"""A rank's side of training on a sharded store: what layers, optimizers and look-ahead call."""

import copy
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import count, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from embertier.distributed import wire
from embertier.distributed.calls import BACKWARD, STAGE, Calls
from embertier.distributed.layout import Layout
from embertier.distributed.messages import Mail
from embertier.distributed.routes import Route
from embertier.distributed.shard_training import described
from embertier.errors import BadValueError
from embertier.kernels.cpu.hashing import Distinct
from embertier.kernels.layout import Array
from embertier.nn.bags import Bags
from embertier.nn.gradients import Link, accumulate, rows_of, target_of
from embertier.nn.pooling import Group, Work
from embertier.store.engine import Engine
from embertier.store.files.manifest import EVERYWHERE
from embertier.train.stepping import Update


@dataclass
class _Part:
    """One group's share of an exchange. `bags` are of its route's items."""

    group: Group
    bags: Bags
    route: Route
    items: Distinct
    learning: list[bool]
    training: bool
    requests: list[Any]

    def work(self, rows: torch.Tensor) -> Work:
        shares = [slice(*span) for span in pairwise(self.items.bounds.tolist())]
        batch = SimpleNamespace(distinct=self.items, shares=shares, found=None, on_gpu=True)
        batch.rows = lambda: rows
        return self.group.work(self.bags, batch)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, peers: "ShardedTraining", parts: list[_Part], kind: str, *tensors: Any
    ) -> Any:
        wanted = any(any(own.learning) for own in parts)
        ctx.peers, ctx.parts, ctx.ticket = peers, parts, next(peers.tickets) if wanted else None
        ctx.works, results, saved = [], [], []
        for i, rows in enumerate(peers.rows(parts, kind, ctx.ticket)):
            ctx.works.append(work := parts[i].work(rows))
            results.append(work.pool(tensors[i], False)[0].to(parts[i].bags.device))
            saved += [tensors[i], work.put(rows) if ctx.needs_input_grad[3 + i] else None]
            del work.batch.rows
        if wanted:
            weakref.finalize(parts[0], peers.released.append, ctx.ticket).atexit = False
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sums, of_weights, saved = [], [], ctx.saved_tensors
        for i, (part, work) in enumerate(zip(ctx.parts, ctx.works, strict=True)):
            gradients = given[i].to(work.device).contiguous()
            weights, rows = saved[2 * i : 2 * i + 2]
            if any(part.learning):
                own = torch.as_tensor(work.summed(gradients, weights))
                sums.append(own.index_select(0, work.put(part.route.order)))
            of_weights.append(None if rows is None else work.of_weights(gradients, rows))
        if sums:
            ctx.peers.send_gradients(ctx.parts, sums, ctx.ticket)
        return (
            None,
            None,
            None,
            *of_weights,
            *[None] * sum(len(own.group.handles) for own in ctx.parts),
        )


class ShardedTraining:
    """Gradients are averaged over the trainers, as DDP does for dense weights."""

    def __init__(
        self,
        engine: Engine,
        calls: Calls,
        layout: Layout,
        kind: str,
        wrote: Callable[[Iterable[str]], None],
    ) -> None:
        self._engine, self._calls, self._layout, self._wire = engine, calls, layout, kind
        self._wrote = wrote
        self.has_servers = calls.askers < layout.size
        self.tickets, self.released = count(), deque[int]()
        self._staged: deque[tuple[Route, list[int]]] = deque()  # with its call and its place there
        self._stagings = 0

    def stage(
        self,
        groups: Sequence[Group],
        batches: list[list[tuple[Link, Array]]],
        hold: bool,
        depth: int,
    ) -> None:
        """Send the keys of coming batches, and keep the routes of the last `depth`."""
        groups, routes = [own for own in groups if own.engine is self._engine], []
        for batch in batches:
            ids = defaultdict(list)
            for link, own in batch:
                if link.table._engine is self._engine:
                    ids[link.table.name].append(own)
            for group in groups:
                parts = [
                    np.concatenate([np.empty(0, np.int64), *ids[name]]) for name, _ in group.tables
                ]
                bounds = np.cumsum([0, *map(len, parts)])
                routes.append(Route(self._layout, group, np.concatenate(parts), bounds, hold))
        about = {"groups": [described(own.group.tables) for own in routes], "hold": hold}
        requests = zip(*(own.requests(None) for own in routes), strict=True)
        self._calls.ask(STAGE, Mail([{**about, "requests": own} for own in requests]))
        self._staged += [(own, [self._stagings, i]) for i, own in enumerate(routes)]
        self._stagings += 1
        while len(self._staged) > depth * len(groups):
            self._staged.popleft()

    def _route(self, group: Group, bags: Bags, learning: bool) -> tuple[Route, list[int] | None]:
        bounds = bags.offsets[group.feature_bounds * bags.size]
        for i, (own, place) in enumerate(self._staged):
            alike = own.group is group and own.learning == learning
            if alike and np.array_equal(own.bounds, bounds) and np.array_equal(own.ids, bags.ids):
                del self._staged[i]
                return own, place
        return Route(self._layout, group, bags.ids, bounds, learning), None

    def _part(self, group: Group, bags: Bags, training: bool, kind: str) -> _Part:
        learning, training = group.learning(training, True) if group.handles else ([False], False)
        route, place = self._route(group, bags, any(learning))
        if self._calls.is_asynchronous and any(learning) and (route.homes == EVERYWHERE).any():
            raise BadValueError(
                "asynchronous trainers would let replicas drift apart; shard by row"
            )
        row_bytes = wire.row_bytes(kind, group.form[1]) * (1 + any(learning))
        if not (pooled := route.pool_at_shards(bags, row_bytes)):
            fresh = place is None or bags.texts is not None
            requests = route.requests(bags) if fresh else [place] * self._layout.size
            return _Part(group, bags, route, route.items, learning, training, requests)
        summing = copy.copy(group)
        summing.mean, bounds = False, pooled.offsets[group.feature_bounds * pooled.size]
        items = Distinct(pooled.ids, bounds)
        return _Part(summing, pooled, route, items, learning, training, route.requests(bags))

    def pool(
        self, calls: Sequence[tuple[Group, Bags]], training: bool, exact: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """For each call, float32 [batch, features, dim]."""
        kind = "float32" if exact else self._wire
        parts = [self._part(group, bags, training, kind) for group, bags in calls]
        devices = [own.bags.device if own.bags.device.type == "cuda" else "cpu" for own in parts]
        weights = [
            None if own.bags.weights is None else own.bags.weights.to(device).contiguous()
            for own, device in zip(parts, devices, strict=True)
        ]
        handles = [handle for own in parts for handle in own.group.handles]
        return _Exchange.apply(self, parts, kind, *weights, *handles)  # type: ignore[no-untyped-call,no-any-return]

    def rows(self, parts: list[_Part], kind: str, ticket: int | None) -> list[torch.Tensor]:
        """For each part, a row for each of its items."""
        groups = [
            [described(p.group.tables), list(map(int, p.learning)), p.training] for p in parts
        ]
        places = [own.requests[0] for own in parts if isinstance(own.requests[0], list)]
        oldest = min(
            [own[0] for own in places] + [own[0] for _, own in self._staged], default=self._stagings
        )
        released = [self.released.popleft() for _ in range(len(self.released))]
        about = {
            "groups": groups,
            "wire": kind,
            "ticket": ticket,
            "oldest": oldest,
            "released": released,
        }
        requests = zip(*(own.requests for own in parts), strict=True)
        data = self._calls.ask(
            "forward", Mail([{**about, "requests": own} for own in requests])
        ).rows
        self._wrote(name for own in parts if own.training for name, _ in own.group.tables)
        assert data is not None
        dims = [own.group.form[1] for own in parts]
        counts = [own.route.answered.sum(1).tolist() for own in parts]
        pieces = wire.parted(data, [wire.row_bytes(kind, dim) for dim in dims], counts)
        return [
            wire.decode(
                own.index_select(0, torch.from_numpy(part.route.places).to(own.device)), kind, dim
            )
            for own, part, dim in zip(pieces, parts, dims, strict=True)
        ]

    def send_gradients(self, parts: list[_Part], sums: list[torch.Tensor], ticket: int) -> None:
        learners = [own for own in parts if any(own.learning)]
        share = 1 if self._calls.is_asynchronous else self._calls.askers
        data = [wire.encode(own.div_(share), self._wire) for own in sums]
        fresh = [
            name
            for own in (learners if self.has_servers else ())
            for (name, _), handle in zip(own.group.tables, own.group.handles, strict=True)
            if not rows_of(target_of(handle))
        ]
        about = [{"ticket": ticket, "wire": self._wire, "fresh": fresh}] * self._layout.size
        mail = Mail(about, *wire.joined(data, [own.route.sent.sum(1).tolist() for own in learners]))
        self._calls.ask(
            BACKWARD, mail, lambda i, j, rows: accumulate(parts[i].group.handles[j], rows)
        )

    def step(self, updates: list[Update], finite: bool) -> bool:
        """No row changes unless the gradients are finite on all shards. Says whether they were."""
        rules = defaultdict(list)
        for own in updates:
            rules[own.rule].append((own.table, own.vocabulary))
        if self.has_servers:
            finite &= False not in self._calls.tell("finite", [own.table for own in updates])
        about = {"rules": [[astuple(rule), described(own)] for rule, own in rules.items()]}
        if done := False not in self._calls.tell("step", {**about, "finite": finite}, updates):
            self._wrote(own.table for own in updates)
        return done

    def across(self, table: str, value: torch.Tensor) -> torch.Tensor:
        if self._engine.catalog.table(table).rows.state.home == EVERYWHERE:
            return value.reshape(1)
        return value.new_tensor(self._calls.tell("gather", value.item())[0])
