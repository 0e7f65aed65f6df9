"""The base class of the export threads, and the process's registry of them."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import cast

from opentelemetry import context

from adktrace.otlp.client import create_transport
from adktrace.otlp.export_errors import ExportError
from adktrace.otlp.identification import identify_sidecar
from adktrace.otlp.transport import Endpoint, Transport
from adktrace.tracing.config import ExportConfig
from adktrace.tracing.export.fork_lock import fork_lock

POLL_INTERVAL_SECONDS = 0.002
IDENTITY_TTL_SECONDS = 10.0
"""How long a receiver counts as not being a sidecar, because a sidecar may take over the address."""

# The API has no public equivalent. If it renames this key, export must continue without the suppression.
_SUPPRESS_INSTRUMENTATION_KEY: str = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")


class ExportWorker(ABC):
    """A daemon thread named `thread_name` that starts on first use and sends to the receiver of `config`.

    Attributes:
        is_started: Whether the thread has been started in this process.
    """

    is_started: bool

    def __init__(self, config: ExportConfig, thread_name: str) -> None:
        self._config = config
        self._thread_name = thread_name
        self._initialize_state()

    @property
    def is_other_receiver(self) -> bool:
        """Whether the receiver is currently known not to be a sidecar."""
        return not self._is_sidecar and monotonic() < self._identity_expires_at

    @property
    @abstractmethod
    def pending_count(self) -> int:
        """The number of items that process exit should wait for."""

    def start_thread(self) -> None:
        """Start the thread, unless it has been started in this process."""
        # Non-blocking and never released, because the garbage collector can end a span during this call and reenter it.
        if not self.is_started and self._start_lock.acquire(blocking=False):
            self.is_started = True
            threading.Thread(target=self._run_thread, name=self._thread_name, daemon=True).start()

    def stop_thread(self) -> None:
        """Signal the thread to exit, without waiting for it."""
        self._is_stopped = True
        self._wake_event.set()
        self._close_transports()

    def request_flush(self) -> None:
        """Wake the thread, so that it sends the pending items immediately."""
        self._wake_event.set()

    def reset_after_fork(self) -> None:
        """Discard the inherited connection and pending items, which belong to the parent process."""
        self._close_transports()
        self._initialize_state()

    @abstractmethod
    def _run_loop(self) -> None:
        """Send items until `_is_stopped` is set."""

    def _initialize_state(self) -> None:
        self._transports: dict[Endpoint, Transport] = {}
        self._is_sidecar = False
        self._identity_expires_at = 0.0
        self._start_lock = threading.Lock()
        self._wake_event = threading.Event()
        self.is_started = False
        self._is_stopped = False

    def _run_thread(self) -> None:
        # An application that instruments its HTTP clients must not get a span for each export request.
        context.attach(context.set_value(_SUPPRESS_INSTRUMENTATION_KEY, True))
        self._run_loop()
        self._close_transports()

    def _wait_for_wake(self, timeout_seconds: float | None) -> None:
        with suspend_thread_after_fork():
            self._wake_event.wait(timeout_seconds)
        self._wake_event.clear()

    def _identify_sidecar(self) -> bool:
        """Return whether the receiver is a sidecar, or raise ExportError if it is unavailable."""
        # A sidecar is identified before every request, because its successor at the address must not get these spans.
        if not self.is_other_receiver:
            self._is_sidecar = identify_sidecar(self._config.traces_endpoint, self._send_request)
            self._identity_expires_at = monotonic() + IDENTITY_TTL_SECONDS
        return self._is_sidecar

    def _send_request(self, endpoint: Endpoint, request: bytes, timeout_seconds: float | None = None) -> bytes:
        transport = self._get_transport(endpoint)
        try:
            with suspend_thread_after_fork():
                return transport.send(request, timeout_seconds or self._config.timeout_seconds)
        except ExportError as error:
            if error.failure == "transient":
                self._identity_expires_at = 0.0
            raise

    def _get_transport(self, endpoint: Endpoint) -> Transport:
        if endpoint not in self._transports:
            with fork_lock:
                self._transports[endpoint] = create_transport(endpoint)
        return self._transports[endpoint]

    def _close_transports(self) -> None:
        for transport in list(self._transports.values()):
            transport.close()


@contextmanager
def suspend_thread_after_fork() -> Iterator[None]:
    """Block the calling thread forever if it resumes in a child process, as a thread that gevent emulates does."""
    process_id = os.getpid()
    try:
        yield
    finally:
        # It cannot exit, because `threading` has unregistered it and would print a KeyError.
        while os.getpid() != process_id:
            time.sleep(3600)


_workers: dict[Hashable, ExportWorker] = {}


def get_or_create_worker[K: Hashable, W: ExportWorker](
    worker_class: Callable[[ExportConfig, K], W], config: ExportConfig, service_key: K
) -> W:
    """Return the process's worker for `config` and `service_key`, so that monitors share a thread and a connection."""
    key = (worker_class, config, service_key)
    return cast(W, _workers.get(key) or _workers.setdefault(key, worker_class(config, service_key)))


def list_workers() -> list[ExportWorker]:
    """Return the process's workers that have not been stopped."""
    return list(_workers.values())


def stop_workers() -> None:
    """Stop every worker and remove it from the registry."""
    for worker in list_workers():
        worker.stop_thread()
    _workers.clear()


def _reset_workers_after_fork() -> None:
    for worker in list_workers():
        worker.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_workers_after_fork)
