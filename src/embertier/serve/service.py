"""What HTTP and gRPC both ask: the models, their answers, and who may have them."""

import asyncio
import hmac
import time
from collections.abc import Callable, Mapping
from typing import Any

import embertier
from embertier.serve.batching import Answer, Batcher, Result
from embertier.serve.forwarding import Forward
from embertier.serve.lookups import Lookup, Pool
from embertier.serve.memory import Memory
from embertier.serve.metrics import Metrics
from embertier.serve.offloading import Offloader
from embertier.serve.operation import Job, Operation, Spec
from embertier.serve.predicting import Predict
from embertier.serve.recommending import Recommend
from embertier.serve.refusal import Refusal
from embertier.serve.scoring import Search
from embertier.serve.served import NO_RANK, Served
from embertier.serve.settings import Settings
from embertier.serve.tensors import Call

REQUEST_BYTES = 32 << 10  # what any request holds, besides its body
ABOUT = {
    "name": "embertier",
    "version": embertier.__version__,
    "extensions": ["binary_tensor_data", "parameters"],
}
_OPERATIONS: dict[str, type[Operation]] = {"": Lookup, ".pool": Pool, ".search": Search}
_OPERATIONS |= {".recommend": Recommend, ".predict": Predict, ".forward": Forward}


def _check_version(name: str, named: str, current: int) -> None:
    """Version 1, which Triton's clients often name, stands for the current one."""
    if named not in ("", "1", str(current)):
        raise Refusal(f"{name} is at version {current}; name none, to get the current one", 404)


def _forms(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
    return [{"name": n, "datatype": spec.usual, "shape": spec.shape} for n, spec in specs.items()]


class Service:
    def __init__(
        self,
        settings: Settings,
        stores: list[Served],
        metrics: Metrics,
        others_ready: Callable[[], bool],
    ) -> None:
        self.limits, self.metrics, self._others_ready = settings.limits, metrics, others_ready
        self.warm, self.draining = asyncio.Event(), False
        self.settled = asyncio.Event()  # it is warm, or will never be
        self._token = settings.token and settings.token.encode()
        self.batchers: dict[str, Batcher] = {}
        for suffix, kind in reversed(_OPERATIONS.items()):  # a model's own name wins
            for served in stores:
                self.batchers[served.model.name + suffix] = Batcher(kind(served, self.limits))
        self.memory, self.offloader = (
            Memory(self.limits.memory_bytes, self.limits.queue),
            Offloader(),
        )
        self.queued, self._stores = 0, stores
        metrics.watch(stores, self.batchers, self.memory)

    @property
    def is_ready(self) -> bool:
        is_serving = self.warm.is_set() and not self.draining and self._others_ready()
        return is_serving and all(served.is_whole for served in self._stores)

    def is_well(self, probe: str) -> bool:
        """As "live", "ready" or "updates" asks. Old rows are served on if no updates arrive."""
        if probe == "updates":
            return not any(self.metrics.troubles.values())
        return probe == "live" or self.is_ready

    def is_authorised(self, header: bytes) -> bool:
        if not self._token:
            return True
        scheme, _, token = header.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)

    def authorise(self, header: bytes) -> None:
        if not self.is_authorised(header):
            raise Refusal("this server needs the header 'Authorization: Bearer <token>'", 401)

    def offered(self) -> list[str]:
        return sorted(n for n, batcher in self.batchers.items() if batcher.operation.is_offered)

    async def find(self, name: str, version: str) -> Batcher:
        if not self.warm.is_set():
            await self.settled.wait()
            if not self.warm.is_set():
                raise Refusal("this server was stopped before it was ready; ask another", 503)
        if not (batcher := self.batchers.get(name)) or not batcher.operation.is_offered:
            known = ", ".join(self.offered())
            raise Refusal(f"there is no model {name!r:.60}; there are: {known}", 404)
        _check_version(name, version, batcher.operation.store.version)
        return batcher

    async def describe(self, name: str, version: str) -> dict[str, Any]:
        operation = (await self.find(name, version)).operation
        about = {"name": name, "versions": [str(operation.store.version)], "platform": "embertier"}
        return about | {"inputs": _forms(operation.inputs), "outputs": _forms(operation.outputs)}

    async def configuration(self, name: str, version: str) -> dict[str, Any]:
        """In the form of Triton's own."""

        def form(title: str, spec: Spec) -> dict[str, Any]:
            datatype = "TYPE_" + spec.usual.replace("BYTES", "STRING")
            return {"name": title, "data_type": datatype, "dims": spec.shape}

        operation = (await self.find(name, version)).operation
        about = {"name": name, "platform": "embertier", "backend": "embertier", "max_batch_size": 0}
        inputs = [form(n, s) | {"optional": s.optional} for n, s in operation.inputs.items()]
        outputs = [form(n, spec) for n, spec in operation.outputs.items()]
        return about | {"input": inputs, "output": outputs}

    def check_room(self) -> None:
        if (waiting := self.queued + len(self.memory.waiting)) >= self.limits.queue:
            raise Refusal(f"{waiting} requests are waiting, which is the most; try again", 429)

    async def infer(self, name: str, named: str, call: Call, job: Job) -> Answer:
        began, batcher = time.perf_counter(), self.batchers[name]
        self.check_room()
        await call.claim.reserve(job.needed_bytes)
        served = batcher.operation.served
        self.queued += 1
        self.memory.long_jobs += job.is_long
        try:
            is_alone = served.model.ranks is None
            answer = await (batcher.submit(job) if is_alone else _unless_silent(batcher, job))
        finally:
            self.queued -= 1
            self.memory.long_jobs -= job.is_long
        if isinstance(answer, Refusal):
            raise answer
        outputs, version = answer
        _check_version(name, named, version)  # the store may have moved on meanwhile
        self.metrics.answered(name, time.perf_counter() - began)
        return {n: outputs[n] for n in call.outputs} if call.outputs else outputs, version


async def _unless_silent(batcher: Batcher, job: Job) -> Result:
    """A request does not wait for a silent rank for as long as the exchange does."""
    if not (served := batcher.operation.served).is_whole:
        raise Refusal(NO_RANK, 503)
    answer = batcher.submit(job)
    try:
        while not (await asyncio.wait([answer], timeout=0.25))[0]:
            if not served.is_whole:
                raise Refusal(NO_RANK, 503)
        return answer.result()
    finally:
        answer.cancel()
