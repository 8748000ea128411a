"""The memory that requests make a worker hold. Each claims its bytes before it takes them."""

import asyncio
import threading

from embertier.serve.refusal import Refusal, TooLarge

_SMALL_BYTES = 8 << 20
_WAIT_SECONDS = 5.0  # in a line that only clients hold up


class Memory:
    """Large claims leave an eighth of the limit free, so that they never shut small ones out."""

    def __init__(self, limit_bytes: int, most_waiting: int) -> None:
        self.limit_bytes, self.held_bytes, self._most_waiting = limit_bytes, 0, most_waiting
        self.waiting: dict[asyncio.Future[None], tuple[Claim, int]] = {}
        self._small_bytes = min(_SMALL_BYTES, limit_bytes // 16)
        self._large_bytes = limit_bytes - limit_bytes // 8
        self.long_jobs = 0  # under way, and so sure to give their memory back
        self._grants = 0
        self._counting = threading.Lock()

    def grant(self, claim: "Claim", more_bytes: int) -> bool:
        """Whether there was room. Any thread may ask."""
        if (size := claim.size_bytes + more_bytes) > self._large_bytes:
            raise TooLarge(
                f"this request needs over {self._large_bytes} bytes of memory, which is the most; "
                "ask for less at a time, or raise --max-memory"
            )
        most = self.limit_bytes if size <= self._small_bytes else self._large_bytes
        with self._counting:
            if fits := self.held_bytes + more_bytes <= most:
                self.held_bytes += more_bytes
                claim.size_bytes += more_bytes
        return fits

    async def wait_for(self, claim: "Claim", more_bytes: int) -> None:
        if len(self.waiting) >= self._most_waiting:
            raise self.refusal()
        granted = asyncio.get_running_loop().create_future()
        self.waiting[granted] = claim, more_bytes
        try:
            while not granted.done():
                before = self._grants
                await asyncio.wait([granted], timeout=_WAIT_SECONDS)
                if self._grants == before and not self.long_jobs:
                    raise self.refusal()
        finally:
            self.waiting.pop(granted, None)

    def shrink(self, claim: "Claim", size_bytes: int) -> None:
        """On the event loop only."""
        with self._counting:
            self.held_bytes -= claim.size_bytes - size_bytes
            claim.size_bytes = size_bytes
        for granted in list(self.waiting) if self.waiting else ():
            if self.grant(*self.waiting[granted]):
                del self.waiting[granted]
                self._grants += 1
                granted.set_result(None)

    def refusal(self) -> Refusal:
        return Refusal(
            f"requests under way hold {self.held_bytes} bytes, and --max-memory is "
            f"{self.limit_bytes}; try again",
            429,
        )


class Claim:
    """One request's share. It lasts until the request and all work that was begun for it end."""

    __slots__ = "_holders", "_memory", "is_abandoned", "size_bytes"

    def __init__(self, memory: Memory) -> None:
        self._memory, self._holders = memory, 1
        self.size_bytes, self.is_abandoned = 0, False

    def close(self) -> None:
        self.is_abandoned = True
        self.release()

    def retain(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders and self.size_bytes:
            self._memory.shrink(self, 0)

    async def reserve(self, more_bytes: int) -> None:
        """Wait for room, if need be."""
        if not self._memory.grant(self, more_bytes):
            await self._memory.wait_for(self, more_bytes)

    def take(self, more_bytes: int) -> None:
        """For what is found out in the middle of the work, which cannot wait."""
        if not self._memory.grant(self, more_bytes):
            raise self._memory.refusal()

    def keep(self, size_bytes: int) -> None:
        """Give back all but so much."""
        if size_bytes < self.size_bytes:
            self._memory.shrink(self, size_bytes)
