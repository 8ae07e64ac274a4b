"""The HTTP application: routes, reading a body within the limits, and waiting for the judge."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from aurora.common.errors import CheckFailed, InputError
from aurora.common.records import to_json
from geneval2.judges.remote.connection import MODELS_PATH
from geneval2.judges.remote.reward_server import ANSWERS_PATH, CHECK_PATH, SERVER_INFO_KEY
from geneval2.serving import validation
from geneval2.serving.access import AccessPolicy
from geneval2.serving.batcher import Batcher, Job
from geneval2.serving.protocols import REWARD_NAME, ItemResult, NativeProtocol, ParsedRequest, TrainerProtocols
from geneval2.serving.validation import HttpError, QueueFullError, validate_limit

BodyParser = Callable[[Any], ParsedRequest]


def create_app(access: AccessPolicy, batcher: Batcher, trainers: TrainerProtocols, native: NativeProtocol) -> FastAPI:
    async def check_access(request: Request) -> None:
        access.validate_request(request.method, request.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_access)])
    for error_type in (InputError, CheckFailed, ClientDisconnect):
        app.add_exception_handler(error_type, _create_error_response)

    @app.get("/health")
    async def get_health() -> Response:
        health = {
            "status": "ok",
            "rewards": {REWARD_NAME: ["ready"]},
            "mean": trainers.mean,
            "scorer_version": trainers.scorer_version,
            "judge": to_json(native.server_info.judge),
            "queued": batcher.queued_count,
        }
        return _create_json_response(health | asdict(batcher.counts))

    @app.get("/rewards")
    async def list_rewards() -> Response:
        return _create_json_response({"rewards": [REWARD_NAME]})

    @app.get(MODELS_PATH)
    async def list_models() -> Response:
        return _create_json_response({SERVER_INFO_KEY: to_json(native.server_info)})

    handler = RequestHandler(batcher)
    app.post("/score")(handler.create_endpoint(trainers.parse_score_request))
    app.post("/compute")(handler.create_endpoint(trainers.parse_compute_request))
    app.post(CHECK_PATH)(handler.create_endpoint(native.parse_check_request))
    app.post(ANSWERS_PATH)(handler.create_endpoint(native.parse_answers_request))
    return app


class RequestHandler:
    """Serves POST requests, and tracks their buffered bytes. It runs on the event loop, so it needs no lock."""

    def __init__(self, batcher: Batcher) -> None:
        self.batcher = batcher
        self.buffered_bytes = 0

    def create_endpoint(self, parse_body: BodyParser) -> Callable[[Request], Awaitable[Response]]:
        async def handle_request(request: Request) -> Response:
            request.state.buffered_bytes = 0
            try:
                parsed = await asyncio.to_thread(_parse_json_body, parse_body, await self._read_body(request))
                results = await _wait_for_jobs(self.batcher.submit_items(parsed.items), request)
                return _create_json_response(parsed.build_response(results))
            finally:
                self.buffered_bytes -= request.state.buffered_bytes

        return handle_request

    async def _read_body(self, request: Request) -> bytearray:
        """Check Content-Length before reading, and the actual size while reading: a chunked body declares no length."""
        content_length = int(request.headers.get("content-length", 0))
        self._validate_size(content_length, content_length)
        body = bytearray()
        try:
            async with asyncio.timeout(validation.READ_TIMEOUT_SECONDS) as timeout:
                async for chunk in request.stream():
                    self._validate_size(len(body) + len(chunk), len(chunk))
                    body += chunk
                    self.buffered_bytes += len(chunk)
                    request.state.buffered_bytes += len(chunk)
                    timeout.reschedule(asyncio.get_running_loop().time() + validation.READ_TIMEOUT_SECONDS)
        except TimeoutError:
            raise HttpError(HTTPStatus.REQUEST_TIMEOUT, "Timed out while reading the request's body.") from None
        return body

    def _validate_size(self, body_bytes: int, new_bytes: int) -> None:
        validate_limit(validation.MAX_BODY_BYTES, body_bytes, "bytes in a request")
        if self.buffered_bytes + new_bytes > validation.MAX_BUFFERED_BYTES:
            raise QueueFullError


def _parse_json_body(parse_body: BodyParser, body: bytearray) -> ParsedRequest:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {error!s:.200}.") from None
    return parse_body(value)


async def _wait_for_jobs(jobs: Sequence[Job], request: Request) -> list[ItemResult]:
    """Wait for the jobs. If the client disconnects first, cancel those that the judge hasn't started."""
    results = asyncio.gather(*map(asyncio.wrap_future, jobs), return_exceptions=True)
    disconnect = asyncio.ensure_future(request.receive())  # After the body, the only possible message is a disconnect.
    futures: list[asyncio.Future[Any]] = [results, disconnect]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not results.done():
            raise ClientDisconnect
        return results.result()
    finally:
        disconnect.cancel()
        for job in jobs:
            job.cancel()


def _create_json_response(value: Any, status: int = HTTPStatus.OK) -> Response:
    headers = {"Retry-After": "1"} if status == HTTPStatus.TOO_MANY_REQUESTS else None
    return Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


async def _create_error_response(request: Request, error: Exception) -> Response:
    status = HTTPStatus.BAD_REQUEST
    if isinstance(error, HttpError):
        status = error.status
    elif isinstance(error, CheckFailed):
        status = HTTPStatus.INTERNAL_SERVER_ERROR
    return _create_json_response({"error": str(error)}, status)
