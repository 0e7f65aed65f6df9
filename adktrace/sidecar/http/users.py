"""The route that erases a user."""

from dataclasses import asdict

from starlette.responses import JSONResponse, Response

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.storage.base import UserEraser


def erase_user(eraser: UserEraser, live_steps: LiveSteps, user_id: str) -> Response:
    """Erase the stored data and the live steps of `user_id`, and respond with the number of turns and spans."""
    if not user_id:
        return JSONResponse({"detail": "The user id must not be empty."}, 400)
    try:
        live_steps.record_user_turns(user_id)
        result = eraser.erase_user(user_id)
        live_steps.remove_erased_steps(user_id)
    except UnavailableError as error:
        return JSONResponse({"detail": f"The erasure is incomplete, and must be repeated. {error}"}, 503)
    return JSONResponse(asdict(result))
