"""Conversion of library exceptions to ModelError. Provider messages can quote prompts and keys, so none is reused."""

import math
import re
from contextlib import suppress

from pydantic_ai import exceptions as ai

from adktrace.core.model import ModelError, Usage
from adktrace.models.providers import Endpoint

# The first match gives the cause, and whether the call is retryable.
_CAUSES: list[tuple[type[Exception], str, bool]] = [
    (ai.ModelQuotaExceededError, "the account's quota or credit is exhausted", False),
    (ai.ModelRateLimitError, "the rate limit was reached", True),
    (ai.ModelOverloadedError, "the server is overloaded", True),
    (ai.ModelUnavailableError, "the server is unavailable", True),
    (ai.ModelServerError, "the server returned an internal error", True),
    (ai.ModelTimeoutError, "the connection timed out", True),
    (ai.ModelConnectionError, "the connection failed or was interrupted", True),
    (ai.ModelEmptyResponseError, "the response was empty", True),
    (ai.ModelContextWindowExceededError, "the request exceeds the context window; shorten the history", False),
    (ai.ModelAuthenticationError, "the API key was rejected; check {key_source}", False),
    (ai.ModelNotFoundError, "the model was not found; check name and base_url", False),
    (ai.ModelSchemaTooComplexError, "a tool's schema or the output schema is too complex", False),
    (ai.ModelRequestRejectedError, "the request was rejected; see the error's provider_message", False),
]
_ERROR_CODE = re.compile(r"[A-Za-z][\w.\[\]]{0,59}", re.ASCII)


def to_model_error(error: Exception, endpoint: Endpoint, usage: Usage | None, is_streaming: bool) -> ModelError:
    """Convert the `error` of a call to `endpoint` with `usage`. `is_streaming`: a stream had started."""
    status = error.status_code if isinstance(error, ai.ModelHTTPError) else None
    cause, retryable = _classify_error(error, status, endpoint)
    if isinstance(error, ai.ModelHTTPError) and error.provider_retry_hint is not None:
        retryable = error.provider_retry_hint
    codes = ", ".join(_get_error_codes(error, status, endpoint))
    return ModelError(
        f"The call to {endpoint.model} at {endpoint.host} failed{codes and f' ({codes})'}: {cause}.",
        retryable=retryable,
        retry_after=_get_retry_after(error),
        status=status,
        usage=usage,
        provider_message=_mask_api_key(str(getattr(error, "body", None) or error), endpoint),
        usage_incomplete=is_streaming or _may_have_run(error, status),
    )


def _may_have_run(error: Exception, status: int | None) -> bool:
    """Return whether the provider may have generated a response that `error` prevented the client from reading."""
    if isinstance(error, ai.ModelConnectionError):
        return error.phase not in ("pool", "connect")
    return status == 504 or isinstance(error, ai.UnexpectedModelBehavior | ai.ModelRequestTimeout)


def _classify_error(error: Exception, status: int | None, endpoint: Endpoint) -> tuple[str, bool]:
    rejected_locally = isinstance(error, ai.ModelRequestRejectedError) and error.body is None and not error.in_stream
    if status is None and (isinstance(error, ai.UserError) or rejected_locally):
        # The library raised this before sending, so it describes settings or schemas and not the prompt.
        return str(error).rstrip("."), False
    for error_type, cause, retryable in _CAUSES:
        if isinstance(error, error_type):
            return cause.format(key_source=endpoint.key_source), retryable
    if status is not None:
        return "see the error's provider_message", status in (408, 409, 429) or status >= 500
    if isinstance(error, ai.ModelAPIError | ai.UnexpectedModelBehavior):
        return "the response was an error, or not in this API's format; see the error's provider_message", True
    return f"the client library raised {type(error).__name__}; see the error's provider_message", False


def _get_error_codes(error: Exception, status: int | None, endpoint: Endpoint) -> list[str]:
    body = getattr(error, "body", None)
    candidates = (
        getattr(error, "provider_error_type", None),
        getattr(error, "provider_error_code", None),
        body.get("param") if isinstance(body, dict) else None,
    )
    codes = [
        _mask_api_key(code, endpoint) for code in candidates if isinstance(code, str) and _ERROR_CODE.fullmatch(code)
    ]
    return list(dict.fromkeys([f"HTTP {status}", *codes] if status else codes))


def _get_retry_after(error: Exception) -> float | None:
    seconds = error.retry_after if isinstance(error, ai.ModelAPIError) else None
    if seconds is None and isinstance(error, ai.ModelHTTPError):
        # The library parses only integer seconds, as the standard specifies, but servers also send fractions.
        with suppress(ValueError):
            seconds = float((error.headers or {}).get("retry-after", ""))
    return seconds if seconds is not None and 0 <= seconds < math.inf else None


def _mask_api_key(text: str, endpoint: Endpoint) -> str:
    # A short key is a placeholder for a server without authentication.
    return text.replace(endpoint.key, "***") if len(endpoint.key) >= 8 else text
