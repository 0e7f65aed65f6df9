"""The errors with which a receiver rejects an OTLP request."""


class BadRequestError(Exception):
    """The request is invalid, so a retry cannot succeed."""


class TooLargeError(BadRequestError):
    """The request exceeds `limit`, which is a quantity with its unit."""

    def __init__(self, limit: str = "64 MiB after decompression") -> None:
        super().__init__(f"The request is over the limit of {limit}. Send smaller requests.")


class UnavailableError(Exception):
    """The failure is transient: a retry may succeed after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
