"""Doing together the requests that wait together. Nothing is held back to fill a batch."""

import asyncio
import time
from asyncio import AbstractEventLoop
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from embertier.serve.operation import BATCH_BYTES, Job, Operation
from embertier.serve.refusal import Refusal, refusal_for
from embertier.serve.served import NO_RANK, Moved
from embertier.serve.tensors import Outputs
from embertier.serve.turns import Kind

Answer = tuple[Outputs, int]  # and the store's version
Result = Answer | Refusal
_Entry = tuple[Job, asyncio.Future[Result]]
_BATCH_JOBS = 256
# Handing a batch to a thread and back costs more than a lookup that hits.
_INLINE_BYTES, _INLINE_SECONDS = 2 << 20, 0.002


class Batcher:
    """Long jobs have a lane of their own, so that no short one waits for them."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.lanes = _Lane(operation, is_long=False), _Lane(operation, is_long=True)

    def submit(self, job: Job) -> asyncio.Future[Result]:
        return self.lanes[job.is_long].submit(job)


class _Lane:
    """It lives on the event loop, and has one batch under way at a time."""

    def __init__(self, operation: Operation, is_long: bool) -> None:
        self._operation, served = operation, operation.served
        self.waiting: deque[_Entry] = deque()
        self.batches = 0
        self._is_brief = not is_long and operation.kind in (Kind.POOL, Kind.LOOKUP)
        is_local = not served.model.options.get("remote") and served.model.ranks is None
        self._may_inline = self._is_brief and is_local
        self._turn = served.turns.new(Kind.LOOKUP if self._is_brief else operation.kind, is_long)
        self._thread = ThreadPoolExecutor(1, "embertier-batch")
        self._busy, self._pace_seconds = False, 0.0

    def submit(self, job: Job) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        job.claim.retain()
        self.waiting.append((job, future := loop.create_future()))
        if not self._busy:
            self._busy = True
            loop.call_soon(self._start, loop)
        return future

    def _start(self, loop: AbstractEventLoop) -> None:
        batch, others, size = list[_Entry](), [], 0
        while self.waiting and len(batch) < _BATCH_JOBS:
            job, future = entry = self.waiting.popleft()
            if future.cancelled():
                job.claim.release()
            elif batch and job.group != batch[0][0].group:
                others.append(entry)
            elif batch and size + job.work_bytes > BATCH_BYTES:
                others.append(entry)
                break
            else:
                batch.append(entry)
                size += job.work_bytes
        self.waiting.extendleft(reversed(others))
        self.batches += 1
        jobs = [job for job, _ in batch]
        if self._may_inline and size <= _INLINE_BYTES and self._pace_seconds < _INLINE_SECONDS:
            try:
                return self._end(loop, batch, self._timed(jobs, may_wait=False))
            except Moved:
                pass
        done = loop.run_in_executor(self._thread, self._timed, jobs, True)
        return done.add_done_callback(lambda ended: self._end(loop, batch, ended.result()))

    def _end(self, loop: AbstractEventLoop, batch: list[_Entry], results: list[Result]) -> None:
        for (job, future), result in zip(batch, results, strict=True):
            if not future.cancelled():
                future.set_result(result)
            job.claim.release()
        self._busy = bool(self.waiting)
        if self._busy:
            loop.call_soon(self._start, loop)

    def _timed(self, jobs: list[Job], may_wait: bool) -> list[Result]:
        began, results = time.perf_counter(), self._run(jobs, may_wait) if jobs else []
        seconds = min(time.perf_counter() - began, 10 * _INLINE_SECONDS)
        self._pace_seconds += (seconds - self._pace_seconds) / 8
        return results

    def _run(self, jobs: list[Job], may_wait: bool) -> list[Result]:
        """One request's fault must not fail the others, so a failed batch is halved."""
        try:
            outputs, version = self._read(jobs, may_wait)
            return [(share, version) for share in outputs]
        except Moved:
            raise
        except Exception as error:
            if len(jobs) == 1:
                is_whole = self._operation.served.is_whole
                return [refusal_for(error) if is_whole else Refusal(NO_RANK, 503)]
        half = len(jobs) // 2
        return self._run(jobs[:half], may_wait) + self._run(jobs[half:], may_wait)

    def _read(self, jobs: list[Job], may_wait: bool) -> tuple[list[Outputs], int]:
        served, read = self._operation.served, partial(self._operation.run, jobs)
        if not may_wait:
            return served.unless_moved(read)
        if self._is_brief:
            with suppress(Moved):
                return served.unless_moved(read)
        return served.in_turn(self._turn, read)
