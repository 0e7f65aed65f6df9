"""One connection to an MCP server, on a dedicated thread and event loop.

The `mcp` client must be opened and closed by the same task. On a dedicated loop it outlives the turn that opened it,
serves every event loop of the application, and can be closed from any thread.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

lazy import anyio
lazy from mcp import Client

from adktrace.runtime.mcp.transports import HttpTransport, StdioTransport

CLOSE_TIMEOUT_SECONDS = 8
"""Long enough for the `mcp` client to close the server's stdin, then terminate it, then kill it."""


class McpError(RuntimeError):
    """An MCP server is unreachable, or a request to it failed."""


class Connection:
    """A connection over `transport` that starts connecting on construction, reserved for one request.

    Attributes:
        closed: A future that completes when the connection's thread has finished.
    """

    def __init__(self, transport: StdioTransport | HttpTransport, connect_timeout: float | None) -> None:
        self._transport = transport
        self._connect_timeout = connect_timeout
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._reservation_count = 1
        self._is_closing = False
        self._in_flight: set[Future[Any]] = set()
        # The result is the client, or the error message if connecting failed.
        self._client: Future[Client | str] = _create_uncancellable_future()
        self.closed: Future[None] = _create_uncancellable_future()
        self._loop = asyncio.new_event_loop()
        self._stop_event = asyncio.Event()
        atexit.register(self._close_at_exit)
        threading.Thread(target=self._run_thread, name="adktrace-mcp", daemon=True).start()

    @property
    def is_owned_by_process(self) -> bool:
        """Whether this process created the connection. A forked child inherits the object but not its thread."""
        return self._pid == os.getpid()

    @property
    def is_connected(self) -> bool:
        """Whether the handshake with the server has succeeded."""
        return self._client.done() and not isinstance(self._client.result(), str)

    def try_reserve(self) -> bool:
        """Reserve the connection for one `send_request` call. Return False if it is closing."""
        with self._lock:
            self._reservation_count += not self._is_closing
            return not self._is_closing

    async def send_request[T](self, send: Callable[[Client], Awaitable[T]], timeout: float | None) -> T:
        """Run `send` on the connection's loop for at most `timeout` seconds, and release the reservation.

        `send` runs in the caller's context, from which the `mcp` client reads the trace context.
        """
        try:
            client = self._client.result() if self._client.done() else await asyncio.wrap_future(self._client)
            if isinstance(client, str):
                raise McpError(client)
            return await self._run_on_loop(lambda: send(client), timeout)
        finally:
            with self._lock:
                self._reservation_count -= 1
            if self._is_closing:
                self.close_when_idle()

    def close_when_idle(self) -> None:
        """Reject new reservations, and close when the reserved requests have finished."""
        with self._lock:
            self._is_closing = True
            if not self._reservation_count:
                self.close()

    def close(self) -> None:
        """Start closing the connection, which fails the requests in flight. It is thread-safe."""
        self._is_closing = True
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stop_event.set)

    async def _run_on_loop[T](self, send: Callable[[], Awaitable[T]], timeout: float | None) -> T:
        async def await_response() -> T:
            return await send()

        coroutine = await_response()
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            raise ConnectionError("the connection is closed") from None
        self._in_flight.add(future)
        future.add_done_callback(self._in_flight.discard)
        if self._loop.is_closed():
            future.cancel()
        async with asyncio.timeout(timeout):
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                caller = asyncio.current_task()
                if caller is not None and caller.cancelling():
                    raise
                # The connection's loop stopped during the request. That must not propagate as a cancelled turn.
                raise ConnectionError("the connection is closed") from None

    def _run_thread(self) -> None:
        reason = "the toolset was closed"
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._run_client())
        except TimeoutError:
            reason = f"no response within connect_timeout ({self._connect_timeout} s)"
        except Exception as error:  # noqa: BLE001 - Reported to every waiting request as an McpError.
            reason = describe_error(error)
        finally:
            self._is_closing = True
            # A request that was submitted while the loop was stopping never started.
            for future in self._in_flight.copy():
                future.cancel()
            atexit.unregister(self._close_at_exit)
            if not self._client.done():
                name, hint = self._transport.name, self._transport.get_troubleshooting_hint()
                self._client.set_result(f"Could not connect to the MCP server {name}: {reason}. {hint}")
            self.closed.set_result(None)

    async def _run_client(self) -> None:
        async def cancel_on_stop() -> None:
            await self._stop_event.wait()
            scope.cancel()

        # A cancel scope, unlike Task.cancel, lets the client finish terminating the server process.
        with anyio.fail_after(self._connect_timeout) as scope:
            stop_task = asyncio.create_task(cancel_on_stop())
            # Validating results against the output schema would fail calls whose side effects have already occurred.
            async with Client(self._transport.open_streams(self.close), validate_tool_results=False) as client:
                scope.deadline = float("inf")
                self._client.set_result(client)
                await asyncio.wait([stop_task])

    def _close_at_exit(self) -> None:
        if self.is_owned_by_process:
            self.close()
            with suppress(TimeoutError):
                self.closed.result(CLOSE_TIMEOUT_SECONDS)


def describe_error(error: BaseException) -> str:
    """Return the message of `error`, or of the first exception in a group, without message content."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # A validation error quotes the invalid message, which can contain user content.
    if isinstance(error, ValueError):
        return f"it sent a malformed message ({type(error).__name__})"
    return str(error).rstrip(".") or type(error).__name__


def _create_uncancellable_future() -> Future[Any]:
    """Create a future that stays pending for its other waiters when one waiter is cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
