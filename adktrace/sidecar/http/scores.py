"""The route that records a score."""

import asyncio

import orjson
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from adktrace.core.scores import Score, create_score
from adktrace.otlp.errors import UnavailableError
from adktrace.semconv.values import MAX_TEXT_LENGTH
from adktrace.sidecar.receivers.limits import UPLOAD_TIMEOUT_MESSAGE, UPLOAD_TIMEOUT_SECONDS
from adktrace.sidecar.receivers.scores import build_score_request
from adktrace.sidecar.storage.base import TraceStore

_MAX_BODY_BYTES = 64 << 10
_FIELDS = ("name", "value", "comment")


async def record_score(store: TraceStore, request: Request, id: str) -> Response:
    """Store the score in the body of `request` for the turn `id`, which may arrive later, durably."""
    body = b""
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                if len(body := body + chunk) > _MAX_BODY_BYTES:
                    return JSONResponse({"detail": "The body exceeds the limit of 64 KiB."}, 413)
    except TimeoutError, ClientDisconnect:
        return JSONResponse({"detail": UPLOAD_TIMEOUT_MESSAGE}, 408)
    try:
        score = _parse_body(body)
    except (TypeError, ValueError) as error:
        return JSONResponse({"detail": str(error)}, 400)
    if not 0 < len(id := id.strip()) <= MAX_TEXT_LENGTH:
        return JSONResponse({"detail": f"The turn id must have 1 to {MAX_TEXT_LENGTH} characters."}, 400)
    try:
        match await run_in_threadpool(store.find_turns, id):
            case []:
                trace_request = build_score_request(score, id, "", "")
            case [turn]:
                trace_request = build_score_request(score, turn.turn_id, turn.service, turn.user_id)
            case _:
                return JSONResponse({"detail": "Several turns have this trace or invocation id. Use a turn id."}, 409)
        await asyncio.wrap_future(store.write_request(trace_request))
    except UnavailableError as error:
        return JSONResponse({"detail": str(error)}, 503)
    return JSONResponse({"name": score.name, "value": score.value})


def _parse_body(body: bytes) -> Score:
    expectation = 'The body must be a JSON object with "name", "value" and optionally "comment"'
    try:
        fields = orjson.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{expectation}: {error}") from None
    if type(fields) is not dict or not {"name", "value"} <= fields.keys() <= set(_FIELDS):
        raise ValueError(f"{expectation}.")
    return create_score(*map(fields.get, _FIELDS))
