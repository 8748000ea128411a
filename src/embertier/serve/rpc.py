"""The protocol over gRPC, and gRPC's own health checks."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from embertier.serve import rpc_messages as messages
from embertier.serve.memory import Claim
from embertier.serve.operation import Job
from embertier.serve.protos import CLASSES, TYPES
from embertier.serve.refusal import Refusal, TooLarge, refusal_for
from embertier.serve.service import ABOUT, REQUEST_BYTES, Service
from embertier.serve.tensors import Call
from embertier.serve.transfers import Transfers

T = TypeVar("T")
_CODES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND", 500: "INTERNAL"}
_CODES |= {**dict.fromkeys((413, 429), "RESOURCE_EXHAUSTED"), 503: "UNAVAILABLE"}
_INFERENCE, _HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
_PROBES = {"": "ready", _INFERENCE: "ready"} | {n: n for n in ("live", "ready", "updates")}
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_MAX_OTHER_BYTES = 16 << 10  # of a message that is not for inference
_MAX_WATCHERS, _WATCH_SECONDS = 1024, 0.25
_Answer = Callable[[Any, Claim], Awaitable[bytes]]


def _authorization(context: Any) -> bytes:
    header = dict(context.invocation_metadata()).get("authorization", "")
    return str(header).encode(errors="replace")


class Methods:
    """All take a stream, as grpcio would read a plain request whole before any check."""

    def __init__(self, service: Service, transfers: Transfers) -> None:
        self._service, self._transfers = service, transfers
        self._watchers = 0

    def handlers(self) -> list[Any]:
        inference = {
            "ServerLive": self._probe("live"),
            "ServerReady": self._probe("ready"),
            "ModelReady": self._guarded("Named", self._model_ready, "Truth"),
            "ServerMetadata": self._guarded("Empty", self._about, "Server"),
            "ModelMetadata": self._guarded("Named", self._metadata, "Metadata"),
            "ModelConfig": self._guarded("Named", self._config, "ConfigReply"),
            "ModelInfer": self._method(self._infer),
        }
        health = {
            "Check": self._method(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        services = {_INFERENCE: inference, _HEALTH: health}
        return [grpc.method_handlers_generic_handler(*entry) for entry in services.items()]

    def _method(self, answer: _Answer) -> Any:
        async def handle(_: Any, context: Any) -> bytes:
            claim = Claim(self._service.memory)

            def end(_: Any) -> None:
                self._transfers.end(context)
                claim.close()

            context.add_done_callback(end)  # which comes once the reply has gone
            reply = await self._or_abort(context, answer(context, claim))
            claim.keep(REQUEST_BYTES + 2 * len(reply))  # grpcio makes a copy
            self._transfers.send(context)
            return reply

        return grpc.stream_unary_rpc_method_handler(handle)

    async def _or_abort(self, context: Any, work: Awaitable[T]) -> T:
        try:
            return await work
        except DecodeError as error:
            error.__traceback__ = None
            refusal = Refusal("the request is not the protocol's message")
        except Exception as error:
            refusal = refusal_for(error)
        self._service.metrics.refused("grpc", refusal.status)
        await context.abort(grpc.StatusCode[_CODES[refusal.status]], str(refusal))
        raise AssertionError("abort() raises")

    async def _received(self, context: Any, claim: Claim) -> bytes:
        data = await self._transfers.receive(context, claim)
        claim.keep(0)
        if not isinstance(data, bytes):
            raise Refusal("the call has no message")
        return data

    async def _small(self, kind: str, context: Any, claim: Claim) -> Any:
        if len(data := await self._received(context, claim)) > _MAX_OTHER_BYTES:
            raise TooLarge(f"this message may have {_MAX_OTHER_BYTES} bytes")
        return CLASSES[kind].FromString(data)

    def _probe(self, name: str) -> Any:
        async def handle(context: Any, claim: Claim) -> Any:
            await self._small("Empty", context, claim)
            return CLASSES["Truth"](value=self._service.is_well(name)).SerializeToString()

        return self._method(handle)

    def _guarded(self, takes: str, answer: Callable[[Any], Awaitable[Any]], gives: str) -> Any:
        async def handle(context: Any, claim: Claim) -> Any:
            self._service.authorise(_authorization(context))
            request = await self._small(takes, context, claim)
            claim.take(REQUEST_BYTES)  # as it may have to wait
            return CLASSES[gives](**await answer(request)).SerializeToString()

        return self._method(handle)

    async def _model_ready(self, request: Any) -> dict[str, Any]:
        with suppress(Refusal):
            if self._service.is_ready and await self._service.find(request.name, request.version):
                return {"value": True}
        return {"value": False}

    async def _about(self, _: Any) -> dict[str, Any]:
        return ABOUT

    async def _metadata(self, request: Any) -> dict[str, Any]:
        return await self._service.describe(request.name, request.version)

    async def _config(self, request: Any) -> dict[str, Any]:
        config = await self._service.configuration(request.name, request.version)
        for tensor in (*config["input"], *config["output"]):
            tensor["data_type"] = TYPES.split().index(tensor["data_type"].removeprefix("TYPE_"))
        return {"config": config}

    async def _infer(self, context: Any, claim: Claim) -> bytes:
        service, offloader = self._service, self._service.offloader
        service.authorise(_authorization(context))
        service.check_room()
        data = await self._received(context, claim)
        claim.take(REQUEST_BYTES + len(data))
        fields, raws = messages.without_raw(data)
        length = sum(map(len, fields))
        await claim.reserve(2 * len(data) + messages.MOST_GROWTH * length)  # and converted copies
        request = await offloader.run(length // 4, claim, partial(messages.parse, fields))
        name, named = request.model_name, request.model_version
        call = Call(claim, service.limits.keys)
        operation = (await service.find(name, named)).operation

        def decode() -> Job:
            messages.decode(call, request, raws)
            return operation.job_for(call)

        job = await offloader.run(length + (len(data) - length) // 4, claim, decode)
        outputs, version = await service.infer(name, named, call, job)
        encode = partial(messages.encode, name, version, call, outputs)
        return await offloader.run(job.reply_bytes // 64, claim, encode)

    def _status(self, name: str, context: Any) -> int:
        """Of a probe, or for a client with the token, of a model."""
        service = self._service
        if name not in _PROBES:
            batcher = service.is_authorised(_authorization(context)) and service.batchers.get(name)
            if not batcher or (service.warm.is_set() and not batcher.operation.is_offered):
                return _SERVICE_UNKNOWN
        return _SERVING if service.is_well(_PROBES.get(name, "ready")) else _NOT_SERVING

    async def _check(self, context: Any, claim: Claim) -> Any:
        name = (await self._small("Probe", context, claim)).service
        if (status := self._status(name, context)) == _SERVICE_UNKNOWN:
            raise Refusal(f"there is no service {name!r:.60}; try live, ready or updates", 404)
        return CLASSES["Health"](status=status).SerializeToString()

    async def _watch(self, _: Any, context: Any) -> None:
        with closing(Claim(self._service.memory)) as claim:
            await self._or_abort(context, self._tell_changes(context, claim))

    async def _tell_changes(self, context: Any, claim: Claim) -> None:
        """Until the server drains, which would otherwise wait for its watchers."""
        name, told = (await self._small("Probe", context, claim)).service, None
        if self._watchers >= _MAX_WATCHERS:
            raise Refusal(f"{_MAX_WATCHERS} clients watch already, which is the most", 429)
        self._watchers += 1
        try:
            while True:
                is_last = self._service.draining
                if told != (status := self._status(name, context)):
                    await context.write(CLASSES["Health"](status=status).SerializeToString())
                if is_last:
                    return
                told = status
                await asyncio.sleep(_WATCH_SECONDS)
        finally:
            self._watchers -= 1
