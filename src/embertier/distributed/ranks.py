"""Exchanges among a store's ranks, on groups of their own, and the count of their bytes.

Messages go through gloo. Rows go through NCCL if every rank has a GPU and the user's group has it.
"""

import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from embertier.distributed import messages
from embertier.distributed.messages import Mail
from embertier.errors import BadValueError, Error, StateError
from embertier.kernels.layout import Array

T = TypeVar("T")
# Most messages fit in a frame, whose size is known, and so take one send and not two.
_FRAME = np.dtype(
    [("verb", "S16"), ("size", "<i8"), ("rows", "<i8"), ("has_rows", "<i8"), ("start", "u1", 984)]
)
_START = _FRAME["start"].itemsize
_FRAMES, _RESTS, _NEVER = range(3)  # tags


@contextmanager
def _unhurried_threads() -> Iterator[None]:
    """Threads that start in here do not take the core from a thread that wakes them.

    Where every core is busy, gloo's exchanges otherwise take two to four times as long.
    """
    with ExitStack() as held:
        with suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                held.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _tensor(values: Array) -> torch.Tensor:
    return torch.from_numpy(values.view(np.uint8))


def _packed(verb: str, mail: Mail, kept: int = -1) -> tuple[Array, dict[int, Array]]:
    """Frames, and by rank the messages that are too long for theirs. Rank `kept` gets none."""
    frames, rests = np.zeros(len(mail.messages), _FRAME), {}
    for rank, message in enumerate(mail.messages):
        pieces = messages.encode(None if rank == kept else message)
        if (size := sum(map(len, pieces))) > _START:
            frames["size"][rank], rests[rank] = size, np.concatenate(pieces)
        else:
            np.concatenate(pieces, out=frames["start"][rank, :size])
    frames["verb"], frames["rows"] = verb, mail.sizes or 0
    frames["has_rows"] = mail.rows is not None
    return frames, rests


class Ranks:
    """One thread at a time may call the collective methods."""

    def __init__(self, group: Any, timeout: timedelta, device: torch.device | None) -> None:
        self._parent, self.timeout = group, timeout
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        if self._members != sorted(self._members):
            raise BadValueError("the group must have its ranks in order; leave out sort_ranks")
        self.rank, self.size = dist.get_rank(group), len(self._members)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self.lost = ""  # why, once an exchange has failed
        self._waiting_since = math.inf
        self.sent_bytes = np.zeros(self.size, np.int64)
        self._groups: list[Any] = []
        self._host = self._direct = self.group("gloo")
        nccl = device is not None and device.type == "cuda" and "nccl" in dist.get_backend(group)
        self.device, self._rows = torch.device("cpu"), None
        about = self.gather([socket.gethostname(), os.environ.get("GROUP_RANK"), nccl])
        self.on_this_host = np.array([host[:2] == about[self.rank][:2] for host in about])
        if device and all(can for *_, can in about):  # one rank with no GPU puts all on gloo
            self.device, self._rows = device, self.group("nccl")

    def group(self, backend: str, size: int | None = None) -> Any:
        """A new group of the first so many ranks, which ends with the store."""
        with self.guarded(), _unhurried_threads():
            local = self._parent is not None and len(self._members) < dist.get_world_size()
            members = self._members[:size]
            made = dist.new_group(members, self.timeout, backend, use_local_synchronization=local)
        self._groups.append(made)
        return made

    def allow_direct(self) -> None:
        self._direct = self.group("gloo")

    def set_timeout(self, seconds: float) -> None:
        self.timeout = timedelta(seconds=seconds)
        self._host = self.group("gloo")

    def close(self) -> None:
        """Ranks that still wait for this one get an error."""
        self.lost = self.lost or "the store is closed"
        groups, self._groups = self._groups, []
        self._host = self._direct = self._rows = None
        for group in groups:
            with suppress(RuntimeError, ValueError, AssertionError):  # the user has destroyed all
                dist.destroy_process_group(group)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        if self.lost:
            raise StateError(self.lost)
        self._waiting_since = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, Error | torch.OutOfMemoryError):
                raise
            self.lost = self.lost or (
                f"rank {self.rank} has lost another, which died or did not answer within "
                f"{self.timeout.total_seconds():g} s. Start all again; the store is at its last "
                f"commit ({str(error).partition(chr(10))[0]:.200})"
            )
            raise StateError(self.lost) from None
        finally:
            self._waiting_since = math.inf

    @contextmanager
    def _exchanging(self) -> Iterator[Any]:
        """Gives the group for messages. An exchange that breaks off ends it, on all ranks."""
        host: Any = None
        try:
            with self.guarded():
                yield (host := self._host)
        except BaseException as error:
            self.lost = self.lost or f"an exchange broke off, so start all ranks again ({error!r})"
            for rank in self._others if host else ():
                with suppress(RuntimeError):  # after a timeout, gloo hangs up
                    host.recv([torch.empty(1)], rank, _NEVER).wait(timedelta(milliseconds=1))
            raise

    def waited_seconds(self) -> float:
        """For the exchange under way; for ever if a rank is lost."""
        return math.inf if self.lost else max(time.monotonic() - self._waiting_since, 0)

    def start(self, verb: str, mail: Mail) -> tuple[list[str], Callable[[], Mail]]:
        """Gives the verbs of the ranks that have one, and what waits for the rest of the mail."""
        frames, rests = _packed(verb, mail, self.rank)
        got, rows = frames.copy(), None
        parts = list(got["start"])
        parts[self.rank] = np.concatenate(messages.encode(mail.messages[self.rank]))
        self.sent_bytes += _FRAME.itemsize + frames["size"] + frames["rows"]
        # Messages go pair by pair, since a collective would first wake a thread of gloo's.
        with self._exchanging() as host:
            arrivals = [host.recv([_tensor(got[r : r + 1])], r, _FRAMES) for r in self._others]
            works = [host.send([_tensor(frames[r : r + 1])], r, _FRAMES) for r in self._others]
            works += [host.send([_tensor(rest)], r, _RESTS) for r, rest in rests.items()]
            for rank, arrival in zip(self._others, arrivals, strict=True):
                arrival.wait()
                if size := got["size"][rank]:
                    parts[rank] = np.empty(size, np.uint8)
                    works.append(host.recv([_tensor(parts[rank])], rank, _RESTS))
            if got["has_rows"].any():
                given = torch.empty(0, dtype=torch.uint8) if mail.rows is None else mail.rows
                given = given.to(self.device)
                rows = given.new_empty(int(got["rows"].sum()))
                sizes = got["rows"].tolist(), frames["rows"].tolist()
                group = self._rows or host
                with torch.cuda.device_of(rows):
                    works.append(dist.all_to_all_single(rows, given, *sizes, group, async_op=True))

        def finish() -> Mail:
            with self._exchanging():
                while works:  # a second wait would be for another message
                    works.pop().wait()
            return Mail(list(map(messages.decode, parts)), rows, got["rows"].tolist())

        return [verb.decode() for verb in got["verb"].tolist() if verb], finish

    def exchange(self, mail: Mail) -> Mail:
        return self.start("", mail)[1]()

    def gather(self, message: Any) -> list[Any]:
        return self.exchange(Mail([message] * self.size)).messages

    def agreed(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If the work fails on one, this raises on all."""
        try:
            result: Any = work()
        except Exception as error:
            result = messages.failure(error, self.rank)
        messages.check(results := self.gather(result))
        return results

    def send(self, rank: int, verb: str, mail: Mail) -> None:
        """To one rank, with one message, and no other rank takes part."""
        frames, rests = _packed(verb, mail)
        self.sent_bytes[rank] += _FRAME.itemsize + frames["size"][0] + sum(mail.sizes)
        with self.guarded():
            for part in (*map(_tensor, (frames, *rests.values())), mail.rows):
                if part is not None and len(part):
                    dist.send(part.cpu(), self._members[rank], self._direct)

    def receive(self, rank: int) -> tuple[str, Mail]:
        def take(size: int) -> torch.Tensor:
            part = torch.empty(size, dtype=torch.uint8)
            if size:
                dist.recv(part, self._members[rank], self._direct)
            return part

        with self.guarded():
            frame = take(_FRAME.itemsize).numpy().view(_FRAME)[0]
            rest, rows = take(int(frame["size"])), take(int(frame["rows"]))
        message = messages.decode(rest.numpy() if len(rest) else frame["start"])
        return frame["verb"].decode(), Mail([message], rows, [len(rows)])
