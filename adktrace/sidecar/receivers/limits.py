"""Limits on the size of one request, and on the memory and concurrency of all requests."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from adktrace.otlp.errors import BadRequestError, TooLargeError, UnavailableError

MAX_REQUEST_BYTES = 64 << 20
MAX_BYTES_IN_USE = 96 << 20
UPLOAD_TIMEOUT_SECONDS = 60
BUSY_MESSAGE = "The sidecar is overloaded. Retry the request."
UPLOAD_TIMEOUT_MESSAGE = f"The request body did not arrive within {UPLOAD_TIMEOUT_SECONDS} s."

_SMALL_REQUEST_BYTES = 1 << 20
_RESERVED_FOR_SMALL_REQUESTS_BYTES = 16 << 20
_MAX_FAST_UPLOADS = 2
_MAX_UPLOADS = 16
_SLOW_UPLOAD_SECONDS = 1


class MemoryLimiter:
    """Counts the bytes of all unanswered requests. Use it only from the event loop."""

    bytes_in_use = 0


class Reservation:
    """The bytes that one request has reserved in `limiter`. Leaving its `with` block releases them."""

    __slots__ = ("_limiter", "_size")

    def __init__(self, limiter: MemoryLimiter) -> None:
        self._limiter, self._size = limiter, 0

    def reserve_bytes(self, size: int) -> None:
        """Reserve `size` more bytes. Raise TooLargeError or UnavailableError if that would exceed a limit."""
        if self._size + size > MAX_REQUEST_BYTES:
            raise TooLargeError
        # Some capacity is reserved for small requests, so that large ones cannot starve them.
        reserved_bytes = _RESERVED_FOR_SMALL_REQUESTS_BYTES if self._size + size > _SMALL_REQUEST_BYTES else 0
        if self._limiter.bytes_in_use + size > MAX_BYTES_IN_USE - reserved_bytes:
            raise UnavailableError(BUSY_MESSAGE)
        self._size += size
        self._limiter.bytes_in_use += size

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._limiter.bytes_in_use -= self._size
        if isinstance(error, BadRequestError | UnavailableError | asyncio.CancelledError):
            # The traceback's frames reference the body, in cycles that only a later garbage collection would free.
            error.__traceback__ = error.__context__ = None


class UploadLimiter:
    """Limits concurrent gRPC uploads, because gRPC reports a message's size only after it is in memory.

    Use it only from the event loop.
    """

    def __init__(self) -> None:
        self._fast_slots, self._all_slots = asyncio.Semaphore(_MAX_FAST_UPLOADS), asyncio.Semaphore(_MAX_UPLOADS)

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Wait for an upload slot, and hold it for the duration of the `async with` block."""
        async with self._all_slots:
            await self._fast_slots.acquire()
            with ExitStack() as fast_slot:
                fast_slot.callback(self._fast_slots.release)
                # A stalled client releases its slot, so that it does not block other clients.
                fast_slot.callback(asyncio.get_running_loop().call_later(_SLOW_UPLOAD_SECONDS, fast_slot.close).cancel)
                yield
