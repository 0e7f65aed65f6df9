"""Classifies the HTTP and gRPC statuses of a failed export request."""

import re
from typing import Literal

Failure = Literal["transient", "too_large", "unauthorized", "unsupported", "bad_data", "rejected"]
"""`bad_data` means that the request's content is invalid. `rejected` is any other status that OTLP does not retry."""

MAX_RETRY_AFTER_SECONDS = 60.0

_HTTP_FAILURES: dict[int, Failure] = {
    **dict.fromkeys((408, 429, 502, 503, 504), "transient"),
    **dict.fromkeys((401, 402, 403, 407), "unauthorized"),
    **dict.fromkeys((*range(300, 400), 404, 405, 410, 415, 501), "unsupported"),
    **dict.fromkeys((400, 422), "bad_data"),
    413: "too_large",
}
_GRPC_FAILURES: dict[str, Failure] = {
    **dict.fromkeys(("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "UNAVAILABLE", "DATA_LOSS"), "transient"),
    **dict.fromkeys(("UNAUTHENTICATED", "PERMISSION_DENIED"), "unauthorized"),
    **dict.fromkeys(("UNIMPLEMENTED", "NOT_FOUND"), "unsupported"),
    "INVALID_ARGUMENT": "bad_data",
}
# Servers use the same two codes for throttling and for an oversized message. Only the status message differs.
_SIZE_LIMIT_PATTERN = re.compile("larger than|too large|maximum size|request is over the limit", re.IGNORECASE)


class ExportError(Exception):
    """An export request failed.

    Attributes:
        failure: The class of the failure, which determines whether to retry.
        retry_after_seconds: The delay that the receiver requested, at most `MAX_RETRY_AFTER_SECONDS`, or None.
    """

    def __init__(self, failure: Failure, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.failure = failure
        self.retry_after_seconds = retry_after_seconds and max(0.0, min(retry_after_seconds, MAX_RETRY_AFTER_SECONDS))


def classify_http_error(status: int, retry_after_header: str, detail: str, *, is_otlp_response: bool) -> ExportError:
    """Return the error for the HTTP `status`.

    Unless `is_otlp_response`, a 400 comes from a proxy or from a TLS port that received plaintext, and does not mean
    that the spans are invalid.
    """
    failure = _HTTP_FAILURES.get(status, "rejected")
    if failure == "bad_data" and not is_otlp_response:
        failure = "rejected"
    retry_after_seconds = float(retry_after_header) if retry_after_header.isdecimal() else None
    return ExportError(failure, f"HTTP {status} {detail}".strip(), retry_after_seconds)


def classify_grpc_error(code_name: str, message: str, retry_after_seconds: float | None = None) -> ExportError:
    """Return the error for the gRPC status `code_name`, such as "UNAVAILABLE"."""
    failure = _GRPC_FAILURES.get(code_name, "rejected")
    if code_name in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE"):
        is_too_large = retry_after_seconds is None and _SIZE_LIMIT_PATTERN.search(message)
        failure = "too_large" if is_too_large else "transient"
    return ExportError(failure, f"{code_name}: {message}", retry_after_seconds)
