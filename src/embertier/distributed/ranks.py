"""Exchanges among a store's ranks, on groups of their own, and the count of their bytes.

Messages go through gloo. Rows go through NCCL if they are on GPUs and the user's group has it.
"""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from embertier.distributed import messages
from embertier.distributed.messages import Mail
from embertier.errors import BadValueError, Error, StateError
from embertier.kernels.layout import Array

T = TypeVar("T")
# Most messages fit in a frame, whose size is known, and so take one collective and not two.
_FRAME = np.dtype(
    [("verb", "S16"), ("size", "<i8"), ("rows", "<i8"), ("more", "<i8", 2), ("start", "u1", 976)]
)
_START = _FRAME["start"].itemsize


def join_launched(timeout: timedelta) -> None:
    """Make the default group from what `torchrun` has set, unless there is one."""
    if dist.is_initialized():
        return
    if "RANK" not in os.environ:
        raise BadValueError("start the ranks with torchrun, or call init_process_group() first")
    try:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
        # The launcher's store outlives a restart, with the addresses of the ranks that died.
        store = PrefixStore(f"embertier{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise StateError(f"the ranks cannot reach each other: {error}") from None


def _tensor(values: Array) -> torch.Tensor:
    return torch.from_numpy(values.view(np.uint8))


def _packed(verb: str, mail: Mail, kept: int = -1) -> tuple[Array, Array]:
    """Frames, and the messages that are too long for theirs. That for rank `kept` is left out."""
    frames, rests = np.zeros(len(mail.messages), _FRAME), [np.empty(0, np.uint8)]
    for rank, message in enumerate(mail.messages):
        pieces = messages.encode(None if rank == kept else message)
        if (size := sum(map(len, pieces))) > _START:
            frames["size"][rank] = size
            rests += pieces
        else:
            np.concatenate(pieces, out=frames["start"][rank, :size])
    frames["verb"], frames["rows"] = verb, mail.sizes or 0
    frames["more"] = frames["size"].any(), mail.rows is not None
    return frames, np.concatenate(rests)


class Ranks:
    """One thread at a time may call the collective methods."""

    def __init__(self, group: Any, timeout: timedelta, device: torch.device | None) -> None:
        self._parent, self.timeout = group, timeout
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.rank, self.size = dist.get_rank(group), len(self._members)
        self.lost = ""  # why, once an exchange has failed
        self._waiting_since = math.inf
        self.sent_bytes = np.zeros(self.size, np.int64)
        self._groups: list[Any] = []
        self._host = self._direct = self.group("gloo")
        nccl = device is not None and device.type == "cuda" and "nccl" in dist.get_backend(group)
        self.device = device if device and nccl else torch.device("cpu")
        self._rows = self.group("nccl") if nccl else None
        hosts = self.gather([socket.gethostname(), os.environ.get("GROUP_RANK")])
        self.on_this_host = np.array([own == hosts[self.rank] for own in hosts])

    def group(self, backend: str, size: int | None = None) -> Any:
        """A new group of the first so many ranks, which ends with the store."""
        with self.guarded():
            local = self._parent is not None and len(self._members) < dist.get_world_size()
            members = self._members[:size]
            own = dist.new_group(members, self.timeout, backend, use_local_synchronization=local)
        self._groups.append(own)
        return own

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
        for own in groups:
            with suppress(RuntimeError, ValueError, AssertionError):  # the user has destroyed all
                dist.destroy_process_group(own)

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

    def waited_seconds(self) -> float:
        """For the exchange under way; for ever if a rank is lost."""
        return math.inf if self.lost else max(time.monotonic() - self._waiting_since, 0)

    def start(self, verb: str, mail: Mail) -> tuple[list[str], Callable[[], Mail]]:
        """Gives the verbs of the ranks that have one, and what waits for the rest of the mail."""
        frames, rests = _packed(verb, mail, self.rank)
        got, works = np.empty_like(frames), []
        self.sent_bytes += _FRAME.itemsize + frames["size"] + frames["rows"]

        def swap(given: torch.Tensor, field: str, group: Any) -> torch.Tensor:
            out = given.new_empty(int(got[field].sum()))
            sizes = got[field].tolist(), frames[field].tolist()
            works.append(dist.all_to_all_single(out, given, *sizes, group, async_op=True))
            return out

        with self.guarded():
            dist.all_to_all_single(_tensor(got), _tensor(frames), group=self._host)
            (longer, with_rows), rest, rows = got["more"].max(0), _tensor(rests), None
            rest = swap(rest, "size", self._host) if longer else rest
            if with_rows:
                rows = torch.empty(0, dtype=torch.uint8) if mail.rows is None else mail.rows
                rows = swap(rows.to(self.device), "rows", self._rows or self._host)

        own = np.concatenate(messages.encode(mail.messages[self.rank]))

        def finish() -> Mail:
            with self.guarded():
                for work in works:
                    work.wait()
            pairs = zip(got["start"], np.split(rest.numpy(), np.cumsum(got["size"])), strict=False)
            parts = [long if len(long) else short for short, long in pairs]
            parts[self.rank] = own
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
        frames, rest = _packed(verb, mail)
        self.sent_bytes[rank] += _FRAME.itemsize + len(rest) + sum(mail.sizes)
        with self.guarded():
            for part in (_tensor(frames), _tensor(rest), mail.rows):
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
