"""Process-wide setup for a process that runs a sidecar: logging, interpreter tuning and signal handlers."""

import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Hashable
from pathlib import Path

_RATE_LIMIT_SECONDS = 30
_MAX_MESSAGES_PER_CALL_SITE = 5
_MAX_LINE_LENGTH = 600


class RateLimitFilter(logging.Filter):
    """Passes each distinct message once per 30 seconds, and at most five messages per call site in that period.

    Each record is reduced to one line of printable characters. With `keep_tracebacks`, an indented traceback follows.
    """

    def __init__(self, *, keep_tracebacks: bool = False) -> None:
        super().__init__()
        self._keep_tracebacks = keep_tracebacks
        self._lock = threading.Lock()
        self._logged_at: dict[Hashable, dict[str, float]] = {}
        self._suppressed_counts: dict[Hashable, int] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        """Rewrite the message of `record`, and return whether to emit it."""
        call_site, now = (record.pathname, record.lineno), time.monotonic()
        error = record.exc_info[1] if record.exc_info else None
        message = _sanitize_line(_append_error(record.getMessage().strip(), error))
        with self._lock:
            logged_at = self._logged_at.get(call_site, {})
            recent = {text: timestamp for text, timestamp in logged_at.items() if now - timestamp < _RATE_LIMIT_SECONDS}
            if message in recent or len(recent) >= _MAX_MESSAGES_PER_CALL_SITE:
                self._suppressed_counts[call_site] = self._suppressed_counts.get(call_site, 0) + 1
                return False
            self._logged_at[call_site] = recent | {message: now}
            suppressed_count = self._suppressed_counts.pop(call_site, 0)
        record.msg = f"{message} ({suppressed_count} similar messages suppressed)" if suppressed_count else message
        record.args = record.exc_info = None
        record.exc_text = _format_traceback(error) if error and self._keep_tracebacks else None
        return True


def _sanitize_line(text: str) -> str:
    # Messages quote text from clients and destinations, which must not control the terminal or forge a log line.
    return "".join(character if character.isprintable() else " " for character in text[:_MAX_LINE_LENGTH].rstrip())


def _append_error(message: str, error: BaseException | None) -> str:
    """Return `message`, followed by the type, message and source location of `error` if there is one."""
    if error is None:
        return message
    frames = traceback.extract_tb(error.__traceback__, -1)
    location = "".join(f" ({Path(frame.filename).name}:{frame.lineno})" for frame in frames)
    return f"{message.removesuffix('.')}: {type(error).__name__}: {error}{location}"


def _format_traceback(error: BaseException) -> str:
    # The indentation distinguishes a line of the exception's message from a log line.
    return "\n".join(f"  {_sanitize_line(line)}" for line in "".join(traceback.format_exception(error)).splitlines())


def configure_logging(level: int) -> None:
    """Log adktrace's messages of at least `level` to standard error. Call it before gRPC is imported."""
    # gRPC's native log would repeat, without a rate limit, the errors that the sidecar reports in one line.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    handler = logging.StreamHandler()
    handler.addFilter(RateLimitFilter(keep_tracebacks=level <= logging.DEBUG))
    # Libraries never log below WARNING, where HTTP clients log URLs and headers that may contain credentials.
    library_level = max(level, logging.WARNING)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler], level=library_level)
    logging.getLogger("adktrace").setLevel(level)


def tune_interpreter() -> None:
    """Tune thread switching and garbage collection for ingest. Call it after the sidecar has started."""
    # The store's writer thread is CPU-bound, so every other thread waits this long each time it needs the GIL.
    sys.setswitchinterval(0.0005)
    # Ingest creates many short-lived objects and no cycles, so a collection would mostly scan library objects.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def install_stop_handlers() -> threading.Event:
    """Install handlers for SIGTERM and SIGINT, and return the event that they set."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        # A new thread sets it, because the handler may interrupt the main thread while that holds the event's lock.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    return stop_event
