"""The protocol over HTTP, as an ASGI application."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from embertier.serve import http_bodies as bodies
from embertier.serve.connections import Connection
from embertier.serve.http_bodies import Body, Parts
from embertier.serve.json_text import MOST_GROWTH
from embertier.serve.memory import Claim
from embertier.serve.offloading import on_thread
from embertier.serve.operation import BATCH_BYTES, Job
from embertier.serve.refusal import Refusal, TooLarge, refusal_for
from embertier.serve.service import ABOUT, REQUEST_BYTES, Service
from embertier.serve.tensors import PIECE_BYTES, Call, pieces_of

Headers = dict[bytes, bytes]
Reply = tuple[int, list[tuple[bytes, bytes]], Parts]
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/config|/infer|)")
_PROBES = "/v2/health/live", "/v2/health/ready", "/v2/health/updates"
_JSON, _LENGTH = (b"content-type", b"application/json"), b"inference-header-content-length"
_SHORT_JSON_BYTES = 1024
_BINARY = b"content-type", b"application/octet-stream"
_METRICS = b"content-type", b"text/plain; version=0.0.4; charset=utf-8"


def _json(content: Any, status: int = 200) -> Reply:
    return status, [_JSON], [bodies.dumps(content)]


class Application:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._scraper = ThreadPoolExecutor(1, "embertier-metrics")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with closing(Claim(self._service.memory)) as claim:
            try:
                status, headers, parts = await self._route(scope, receive, claim)
            except Exception as error:
                refusal = refusal_for(error)
                self._service.metrics.refused("http", refusal.status)
                status, headers, parts = _json({"error": str(refusal)}, refusal.status)
                headers += [(b"www-authenticate", b"Bearer")] * (status == 401)
            size_bytes = sum(map(len, parts))
            if size_bytes <= BATCH_BYTES:  # a view would hold the replies of its whole batch
                parts = [b"".join(parts)]
            headers.append((b"content-length", b"%d" % size_bytes))
            await send({"type": "http.response.start", "status": status, "headers": headers})
            connection: Connection = scope["connection"]
            if size_bytes <= PIECE_BYTES:
                connection.written_bytes += size_bytes
                await send({"type": "http.response.body", "body": parts[0]})
                if not connection.flow.write_paused:
                    return
            claim.keep(REQUEST_BYTES + size_bytes)
            self._service.queued += 1
            try:
                if size_bytes > PIECE_BYTES:
                    await self._send_in_pieces(parts, connection, send)
                await connection.flow.drain()
            finally:
                self._service.queued -= 1

    @staticmethod
    async def _send_in_pieces(parts: Parts, connection: Connection, send: Any) -> None:
        """As copies, so that what lingers in the connection's buffer holds nothing else."""
        for piece in pieces_of(parts):
            await send({"type": "http.response.body", "body": bytes(piece), "more_body": True})
            connection.written_bytes += len(piece)
            await asyncio.sleep(0)
            if connection.is_lost:
                return
        await send({"type": "http.response.body"})

    async def _route(self, scope: Any, receive: Any, claim: Claim) -> Reply:
        service, path, headers = self._service, scope["path"], dict(scope["headers"])
        if path in _PROBES:
            return self._health(path.rpartition("/")[2], headers)
        service.authorise(headers.get(b"authorization", b""))
        if match := _MODEL.fullmatch(path):
            name, version, action = match[1], match[2] or "", match[3]
            if (method := "POST" if action == "/infer" else "GET") != scope["method"]:
                raise Refusal(f"this path takes {method}", 405)
            if action == "/infer":
                return await self._infer(name, version, headers, scope, receive, claim)
            if action != "/ready":
                claim.take(REQUEST_BYTES)  # as it may have to wait
                describe = service.configuration if action else service.describe
                return _json(await describe(name, version))
            ready = service.is_ready and bool(await service.find(name, version))
            return _json({"name": name, "ready": ready}, 200 if ready else 503)
        if path == "/metrics":
            claim.take(REQUEST_BYTES)
            text = await on_thread(self._scraper, claim, service.metrics.of_all_processes)
            claim.take(len(text))
            return 200, [_METRICS], [text]
        if path in ("/v2", "/v2/"):
            return _json(ABOUT)
        if path == "/v2/repository/index":
            return _json([{"name": name, "state": "READY"} for name in service.offered()])
        raise Refusal("there is no such path", 404)

    def _health(self, probe: str, headers: Headers) -> Reply:
        service, troubles = self._service, self._service.metrics.troubles
        state = service.is_well(probe)
        report: dict[str, Any] = {probe: state}
        if probe != "live" and troubles:
            report["updates"] = service.is_well("updates")
            if snapshots := service.metrics.snapshots:  # of one model, whose name is not shown
                report |= next(iter(snapshots.values()))
            if not report["updates"] and service.is_authorised(headers.get(b"authorization", b"")):
                report["troubles"] = {name: why for name, why in troubles.items() if why}
        return _json(report, 200 if state else 503)

    async def _body(self, receive: Any, connection: Connection, claim: Claim, size: int) -> Body:
        most, body = self._service.limits.request_bytes, bytearray()
        while True:
            connection.is_awaited = True
            message = await receive()
            connection.is_awaited = False
            if message["type"] != "http.request":
                raise Refusal("the body is cut short")
            part, has_more = message.get("body", b""), message.get("more_body")
            if len(body) + len(part) > most:
                raise TooLarge(f"a request may have {most} bytes")
            if not size:  # it comes in chunks
                await claim.reserve(len(part))
            if not (body or has_more):
                return part  # type: ignore[no-any-return]
            body += part
            if not has_more:
                return body

    async def _inflated(self, body: Body, encoding: bytes, claim: Claim) -> bytes:
        most, held = self._service.limits.request_bytes, claim.size_bytes
        # zlib joins its blocks at the end, so for a moment it has the whole twice.
        await claim.reserve(2 * (largest := min(bodies.MOST_INFLATION * len(body), most)))
        inflate = partial(bodies.inflated, body, encoding, most)
        whole = await self._service.offloader.run(largest // 32, claim, inflate)
        claim.keep(held + len(whole))
        return whole

    async def _infer(
        self, name: str, version: str, headers: Headers, scope: Any, receive: Any, claim: Claim
    ) -> Reply:
        service, limits = self._service, self._service.limits
        service.check_room()
        if (size := int(headers.get(b"content-length", 0))) > limits.request_bytes:
            raise TooLarge(f"a request may have {limits.request_bytes} bytes")
        await claim.reserve(REQUEST_BYTES + size)
        operation = (await service.find(name, version)).operation
        body = await self._body(receive, scope["connection"], claim, size)
        if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            body = await self._inflated(body, encoding, claim)
        length = bodies.json_length(body, headers.get(_LENGTH, b"0"))
        await claim.reserve(2 * len(body) + MOST_GROWTH * length)  # and converted copies
        call = Call(claim, limits.keys)

        def decode() -> tuple[dict[str, bool], Job]:
            return bodies.decode(call, body, length), operation.job_for(call)

        binary, job = await service.offloader.run(length + (len(body) - length) // 4, claim, decode)
        if length > _SHORT_JSON_BYTES:
            claim.keep(claim.size_bytes - (MOST_GROWTH - 8) * length)  # only its strings are left
        outputs, now = await service.infer(name, version, call, job)
        about = {"model_name": name} | ({} if call.id is None else {"id": call.id})
        about["model_version"] = str(now)
        usual = call.parameters.get("binary_data_output", False)
        as_json = [output for output in outputs if not binary.get(output, usual)]
        cost = len(call.id or "") + (bodies.json_cost(outputs, as_json) if as_json else 0)
        encode = partial(bodies.encode, about, outputs, as_json, claim)
        text, raws = await service.offloader.run(cost, claim, encode)
        if len(as_json) == len(outputs):
            return 200, [_JSON], text
        return 200, [_BINARY, (_LENGTH, b"%d" % sum(map(len, text)))], text + raws
