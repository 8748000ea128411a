"""gRPC messages on their way in or out, and the clients that hold them up.

grpcio shows neither how far a message has come, nor lets a server end a call whose reply is not
read: the status waits behind the reply. So both are done on the connection's socket.
"""

import asyncio
import ipaddress
import os
import socket
import stat
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from embertier.serve.memory import Claim
from embertier.serve.refusal import Refusal
from embertier.serve.settings import LEAST_PROGRESS_BYTES, Limits

Peer = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]
_TICK_SECONDS, _FREE_TICKS = 0.125, 3
_TCP_BYTES = struct.Struct("120xQQ")  # acknowledged and received, in Linux's tcp_info


def _peer(host: str, port: int | str) -> Peer:
    address = ipaddress.ip_address(host.strip("[]").partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, int(port)


def _sockets(port: int, peers: Collection[Peer]) -> Iterator[tuple[Peer, socket.socket]]:
    """This process's connections from these peers to that port."""
    for file in [int(entry.name) for entry in Path("/dev/fd").iterdir()]:
        with suppress(OSError):  # it was closed meanwhile, or is not connected
            if stat.S_ISSOCK(os.fstat(file).st_mode):
                with socket.socket(fileno=os.dup(file)) as found:
                    if (
                        found.family in (socket.AF_INET, socket.AF_INET6)
                        and found.getsockname()[1] == port
                        and (peer := _peer(*found.getpeername()[:2])) in peers
                    ):
                        yield peer, found


def _moved_bytes(port: int, peers: Collection[Peer]) -> dict[Peer, tuple[int, int]]:
    """To each peer, and from it. Only Linux tells."""
    moved = {}
    for peer, found in _sockets(port, peers) if sys.platform == "linux" else ():
        with suppress(OSError, struct.error):
            about = found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)
            moved[peer] = _TCP_BYTES.unpack(about)
    return moved


def _sever(port: int, peers: Collection[Peer]) -> None:
    for _, found in _sockets(port, peers):
        with suppress(OSError):
            found.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            found.shutdown(socket.SHUT_RDWR)


@dataclass(eq=False)
class _Transfer:
    context: Any
    claim: Claim | None = None  # of a message that comes in
    reader: asyncio.Task[Any] | None = None
    refusal: Refusal | None = None
    ticks: int = 0
    stalled_ticks: int = 0
    moved_bytes: int | None = None  # of its connection, when it last made progress


class Transfers:
    def __init__(self, limits: Limits, port: int, on_drop: Callable[[str], None]) -> None:
        self._limits, self._port, self._on_drop = limits, port, on_drop
        self._transfers: dict[Any, _Transfer] = {}  # by their calls' contexts

    async def receive(self, context: Any, claim: Claim) -> Any:
        """A message's size is not known before its end, so a slow one counts as the largest."""
        transfer = self._transfers[context] = _Transfer(context, claim, asyncio.current_task())
        try:
            return await context.read()
        except asyncio.CancelledError:
            if transfer.refusal and transfer.reader and not transfer.reader.uncancel():
                raise transfer.refusal from None
            raise
        finally:
            self.end(context)

    def send(self, context: Any) -> None:
        self._transfers[context] = _Transfer(context)

    def end(self, context: Any) -> None:
        self._transfers.pop(context, None)

    async def watch(self) -> None:
        """It counts ticks and not time, which blames no client for a busy server."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            slow = {}
            for transfer in self._transfers.values():
                transfer.ticks += 1
                if transfer.ticks == _FREE_TICKS and transfer.claim and transfer.reader:
                    try:
                        transfer.claim.take(self._limits.request_bytes)
                    except Refusal as refusal:
                        transfer.refusal = Refusal(str(refusal), refusal.status)
                        transfer.reader.cancel()
                elif transfer.ticks > _FREE_TICKS:
                    with suppress(ValueError):  # it has no peer any more
                        address = unquote(transfer.context.peer()).partition(":")[2]
                        slow[transfer] = _peer(*address.rpartition(":")[::2])
            if slow:
                with suppress(OSError):  # no descriptor is free to look with, for now
                    await self._drop_stalled(slow)

    async def _drop_stalled(self, slow: dict[_Transfer, Peer]) -> None:
        moved, stalled = await asyncio.to_thread(_moved_bytes, self._port, {*slow.values()}), set()
        for transfer, peer in slow.items():
            moved_bytes = moved.get(peer, (0, 0))[transfer.claim is not None]
            transfer.stalled_ticks += 1
            before = transfer.moved_bytes
            if before is None or moved_bytes >= before + LEAST_PROGRESS_BYTES:
                transfer.moved_bytes, transfer.stalled_ticks = moved_bytes, 0
            is_late = transfer.stalled_ticks * _TICK_SECONDS > self._limits.timeout_seconds
            if is_late and self._transfers.get(transfer.context) is transfer:
                transfer.stalled_ticks = 0
                stalled.add(peer)
        if stalled:
            for _ in stalled:
                self._on_drop("grpc")
            await asyncio.to_thread(_sever, self._port, stalled)
