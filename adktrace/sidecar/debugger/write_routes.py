"""Declares for the OpenAPI document the routes that write. `sidecar.http` serves them, without the debugger."""

from typing import Annotated

from fastapi import APIRouter, Body, Path

from adktrace.sidecar.storage.base import ErasureResult
from adktrace.sidecar.storage.results.base import Problem

router = APIRouter(
    prefix="/api",
    responses={
        "4XX": {"model": Problem, "description": "The request is invalid, or its token does not allow it."},
        503: {"model": Problem, "description": "The store is unavailable. Repeat the request."},
    },
)


@router.delete("/users/{id}", operation_id="delete_user", response_model=ErasureResult)
def delete_user(id: Annotated[str, Path(description="The percent-encoded user id.")]) -> None:
    """Erase the spans and summaries of the user `id`. Metric totals and forwarded copies remain."""


@router.post("/turns/{id}/scores", operation_id="record_score")
def record_score(
    id: str,
    name: Annotated[str, Body()],
    value: Annotated[float, Body()],
    comment: Annotated[str | None, Body()] = None,
) -> None:
    """Record the score `name` of the turn `id`, and respond with its `name` and `value`."""
