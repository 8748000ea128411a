"""Asking all shards at once. The same handler answers on each, for all the ranks that asked.

So a rank that runs none of the user's code can follow along: the verb says which handler is due.
"""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from embertier.distributed import messages
from embertier.distributed.messages import Mail
from embertier.distributed.ranks import Ranks
from embertier.errors import BadTypeError, BadValueError, Error, NotFoundError, StateError
from embertier.store.system.signals import uninterrupted

Handlers = Mapping[str, Callable[..., Mail | None]]
Direct = Callable[[], Handlers] | None  # makes those of asynchronous training, if there is any
CLOSE, STAGE, BACKWARD, _MEET = "close", "stage", "backward", "meet"
_UNANSWERED, _REFUSED = (STAGE, BACKWARD), "refused"


def for_each(answer: Callable[..., Any]) -> Callable[[Mail], Mail]:
    """A handler that answers rank after rank, so of two that write one key the later wins."""
    return lambda mail: Mail([asked and answer(*asked) for asked in mail.messages])


def for_all(answer: Callable[..., Any]) -> Callable[[Mail], Mail]:
    """A handler that answers once, what all ranks must ask alike."""
    return lambda mail: mail.reply(answer(*mail.agreed()))


class Calls:
    """A trainer asks the servers alone for the verbs in `direct`, and waits for no other.

    A server has a set of those handlers for each trainer.
    """

    def __init__(self, ranks: Ranks, servers: int, handlers: Handlers, direct: Direct) -> None:
        self.ranks, self.askers = ranks, ranks.size - servers
        self._handlers = {**handlers, "gather": lambda mail: mail.reply(mail.given())}
        self.is_asynchronous, self._direct = direct is not None, direct or dict
        self._servers = range(self.askers, ranks.size) if direct else range(0)
        self._direct_verbs = set(self._direct())
        self.turn = threading.RLock()
        self._made = 0
        self.is_alone = False  # whether all other ranks only followed, in the last call

    @contextmanager
    def sharing_refusals(self) -> Iterator[None]:
        """If this rank's arguments are refused before it asks anything, the others raise too."""
        before = self._made
        try:
            yield
        except (BadValueError, BadTypeError, NotFoundError) as error:
            if self._made == before:
                with suppress(Error):
                    self.tell(_REFUSED, messages.failure(error, self.ranks.rank))
            raise

    def ask(self, verb: str, mail: Mail, *local: Any) -> Mail:
        """`local` goes to this rank's own handler."""
        with uninterrupted(), self.turn:
            self._made += 1
            if verb in self._direct_verbs:
                return self._ask_directly(verb, mail, local)
            for server in self._servers:
                self.ranks.send(server, CLOSE if verb == CLOSE else _MEET, Mail([None]))
            return self._answer(*self.ranks.start(verb, mail), local)

    def tell(self, verb: str, message: Any = True, *local: Any) -> list[Any]:
        """Ask all shards the same."""
        return self.ask(verb, Mail([message] * self.ranks.size), *local).messages

    def gather(self, message: Any = True) -> list[Any]:
        """What each rank that asks has given."""
        given: list[Any] = self.tell("gather", message)[0]
        return given

    def _answer(self, asked: list[str], finish: Callable[[], Mail], local: Any = ()) -> Mail:
        self.is_alone = len(asked) == 1
        if len(verbs := {*asked}) != 1 or _REFUSED in verbs:
            messages.check(finish().messages)
            raise StateError(
                f"all ranks must make the same calls, and in order they are at {asked}"
            )
        (verb,) = verbs
        if verb in _UNANSWERED:
            return self._handlers[verb](finish if verb == STAGE else finish(), *local) or Mail([])
        replies = self.ranks.exchange(self._reply(self._handlers, verb, finish(), local))
        messages.check(replies.messages)
        return replies

    def _reply(self, handlers: Handlers, verb: str, mail: Mail, local: Any = ()) -> Mail:
        given = (lambda: mail) if verb == STAGE else mail  # that handler waits for its mail itself
        try:
            return handlers[verb](given, *local) or mail.reply(None)
        except Exception as error:
            return mail.reply(messages.failure(error, self.ranks.rank))

    def _ask_directly(self, verb: str, mail: Mail, local: Any) -> Mail:
        ranks = self.ranks
        rows = [] if mail.rows is None else mail.rows.split(mail.sizes)
        parts = [
            Mail([message], rows[i], [len(rows[i])]) if rows else Mail([message])
            for i, message in enumerate(mail.messages)
        ]
        for server in self._servers:
            ranks.send(server, verb, parts[server])
        replies = [Mail([None])] * ranks.size
        replies[ranks.rank] = self._reply(self._handlers, verb, parts[ranks.rank], local)
        for server in self._servers:
            replies[server] = ranks.receive(server)[1]
        got = [r.rows.cpu() for r in replies if r.rows is not None and len(r.rows)]
        result = Mail([reply.messages[0] for reply in replies])
        result.rows = torch.cat(got) if got else torch.empty(0, dtype=torch.uint8)
        result.sizes = [sum(reply.sizes) for reply in replies]
        messages.check(result.messages)
        return result

    def follow(self) -> None:
        """Answer, and ask nothing, until the others close the store."""
        arrivals: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        trainers = range(self.askers if self.is_asynchronous else 0)
        for rank in trainers:
            given = rank, arrivals
            threading.Thread(None, self._listen, "embertier-server", given, daemon=True).start()
        while True:
            for _ in trainers:
                if error := arrivals.get():
                    raise error
            verbs, finish = self.ranks.start("", Mail([None] * self.ranks.size))
            try:
                self._answer(verbs, finish)
            except Error:  # those who asked deal with it
                if self.ranks.lost or {*verbs} & {*_UNANSWERED}:
                    raise
            if {*verbs} == {CLOSE}:
                return

    def _listen(self, rank: int, arrivals: "queue.SimpleQueue[Exception | None]") -> None:
        handlers, verb = self._direct(), ""
        try:
            while verb != CLOSE:
                verb, mail = self.ranks.receive(rank)
                if verb in (_MEET, CLOSE):
                    arrivals.put(None)
                else:
                    self.ranks.send(rank, "", self._reply(handlers, verb, mail))
        except Exception as error:
            arrivals.put(error)
