"""Redis, single or cluster, as nodes that are each given up quickly and come back by themselves.

redis-py's client for clusters is not used: it asks every node for the slots, in the caller's
thread, whenever one fails.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from embertier.store.tiers import redis_node
from embertier.store.tiers.redis_node import Address, Command, Node, receive, redis, send

_RETRY_SECONDS, _OPEN_SECONDS = 1.0, 5.0


class Link:
    """A command's first argument is its key."""

    def __init__(self, url: object) -> None:
        addresses, self._options = redis_node.read_url(url)
        self._known: dict[Address, Node] = {}
        self._seeds = [self._node(address) for address in addresses]
        self._owners: dict[int, Node] = {}  # by slot, in a cluster
        self._default: Node | None = None  # for any other slot
        self._in_use: list[Node] = []
        self._is_stale, self._closed, self._survey_at = True, False, 0.0
        self._start_survey()
        self._surveying.join(_OPEN_SECONDS)

    @property
    def failures(self) -> int:
        return sum(node.failures for node in list(self._known.values()))

    @property
    def is_up(self) -> bool:
        """Whether any node is. For the others this starts a new try, which nobody waits for."""
        are_up = [node.is_up for node in self._in_use]
        is_due = time.monotonic() > self._survey_at and not self._closed
        if is_due and (self._is_stale or not all(are_up)) and not self._surveying.is_alive():
            self._start_survey()
        return any(are_up)

    @property
    def takes_writes(self) -> bool:
        return any(node.is_up and time.monotonic() > node.write_at for node in self._in_use)

    def read(self, commands: Sequence[Command]) -> list[Any]:
        """The replies, with None or an exception for each command that has none."""
        places = defaultdict[Node, list[int]](list)
        for place, command in enumerate(commands):
            if node := self._owner(command[1]):
                places[node].append(place)
        replies: list[Any] = [None] * len(commands)
        batches = {node: [commands[place] for place in places[node]] for node in places}
        for node, answers in self._exchange(batches):
            for place, answer in zip(places[node], answers, strict=True):
                replies[place] = answer
                if isinstance(answer, redis.exceptions.NoPermissionError) and node.is_up:
                    node.fail(answer)
        return replies

    def write(self, groups: Sequence[Sequence[Command]]) -> None:
        """A group has one key, and is done whole or not at all if the user may call MULTI."""
        batches = defaultdict[Node, list[Command]](list)
        for group in groups:
            if (node := self._owner(group[0][1])) and time.monotonic() > node.write_at:
                batches[node] += [("MULTI",), *group, ("EXEC",)] if node.has_transactions else group
        for node, answers in self._exchange(batches):
            for answer in filter(redis_node.is_refusal, answers):  # it is full, or read-only
                if not isinstance(answer, redis.exceptions.ExecAbortError):
                    node.stop_writing(answer)

    def close(self) -> None:
        self._closed = True
        for node in list(self._known.values()):
            node.rest()

    def _node(self, address: Address) -> Node:
        known = self._known
        return known.get(address) or known.setdefault(address, Node(address, self._options))

    def _owner(self, key: str) -> Node | None:
        if not self._owners:
            return self._default
        return self._owners.get(redis.crc.key_slot(key.encode()), self._default)

    def _exchange(
        self, batches: Mapping[Node, Sequence[Command]]
    ) -> Iterator[tuple[Node, list[Any]]]:
        """All nodes work at once, so any number of them that hang cost one timeout."""
        asked, deadline = {}, time.monotonic() + self._options["socket_connect_timeout"]
        for node, commands in batches.items():
            if connection := node.take(deadline):
                try:
                    send(connection, commands)
                    asked[node] = connection
                except Exception as error:
                    node.fail(error)
        deadline = time.monotonic() + self._options["socket_timeout"]
        for node, connection in asked.items():
            try:
                if not connection.can_read(max(deadline - time.monotonic(), 0)):
                    raise redis.TimeoutError("it gave no answer in time")
                answers = [receive(connection) for _ in batches[node]]
            except Exception as error:
                connection.disconnect()
                node.fail(error)
                continue
            node.give_back(connection)
            for answer in answers:
                if isinstance(answer, redis.exceptions.MovedError):
                    self._owners[answer.slot_id] = self._announced(node, answer.host, answer.port)
                    self._is_stale = True
            yield node, answers

    def _announced(self, by: Node, host: str, port: int) -> Node:
        """A cluster may leave the host out, and means the one that was asked."""
        return self._node((host if host not in ("", "?") else by.address[0], port))

    def _start_survey(self) -> None:
        self._survey_at = time.monotonic() + _RETRY_SECONDS
        thread = threading.Thread(target=self._survey, name="embertier-redis", daemon=True)
        thread.start()
        self._surveying = thread

    def _survey(self) -> None:
        """Learn the slots from the first node that answers, and try those that are down."""
        tried, self._is_stale = set(), False
        alive = [node for node in self._in_use if node.is_up]
        for node in dict.fromkeys([*alive, *self._seeds, *self._in_use]):
            tried.add(node)
            if (ranges := self._ask_slots(node)) is not None:
                self._place(node, ranges)
                break
        else:
            self._is_stale = True
        for node in self._in_use:
            if not node.is_up and node not in tried:
                self._ask_slots(node)
        for node in set(self._known.values()).difference(() if self._closed else self._in_use):
            node.rest()

    def _ask_slots(self, node: Node) -> list[Any] | None:
        """None if it fails. There are no ranges if it is single, or will not tell them."""
        try:
            connection = node.take_idle() or node.connect()
            send(connection, [("CLUSTER", "SLOTS")])
            ranges = receive(connection)
        except Exception as error:
            node.fail(error)
            return None
        node.revive(connection)
        return ranges if isinstance(ranges, list) else []

    def _place(self, asked: Node, ranges: list[Any]) -> None:
        owners: dict[int, Node] = {}
        for first, last, (host, port, *_), *_ in ranges:
            node = self._announced(asked, (host or b"").decode(), port)
            owners |= dict.fromkeys(range(first, last + 1), node)
        if ranges:
            self._owners, self._default, self._in_use = owners, None, list({*owners.values()})
        else:  # replies tell where slots are, and tell it again once a node has lost them
            learned = self._owners.copy()
            self._owners = {slot: node for slot, node in learned.items() if not node.has_failed}
            self._default, self._in_use = asked, list({asked, *learned.values()})
