"""An HTTP client that works on any event loop. Each loop has a connection pool, as connections are bound to a loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import httpx2

# There is no read timeout, because the runtime applies model_timeout.
TIMEOUT = httpx2.Timeout(None, connect=10)
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=100, keepalive_expiry=30)

_get_ssl_context = cache(httpx2.create_ssl_context)
_pools: dict[asyncio.AbstractEventLoop, tuple[httpx2.AsyncClient, AsyncGenerator[None]]] = {}
_responses: ContextVar[list[httpx2.Response]] = ContextVar("responses")


class MultiLoopClient(httpx2.AsyncClient):
    """An HTTP client that uses the running loop's connection pool, which all models share."""

    def __init__(self) -> None:
        super().__init__(timeout=TIMEOUT, verify=_get_ssl_context())

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Send `request` through the running loop's pool, and register the response for `close_responses_on_exit`."""
        loop = asyncio.get_running_loop()
        if loop not in _pools:
            await _open_pool(loop)
        response = await _pools[loop][0].send(request, **options)
        _responses.get().append(response)
        return response


@asynccontextmanager
async def close_responses_on_exit() -> AsyncIterator[None]:
    """Close the responses opened in the block. Google's client leaves a cancelled stream open and billed."""
    responses: list[httpx2.Response] = []
    token = _responses.set(responses)
    try:
        yield
    finally:
        for response in responses:
            await response.aclose()
        _responses.reset(token)


async def _open_pool(loop: asyncio.AbstractEventLoop) -> None:
    for other_loop in list(_pools):
        if other_loop.is_closed():
            _pools.pop(other_loop, None)
    pool = httpx2.AsyncClient(verify=_get_ssl_context(), limits=_LIMITS)
    shutdown_hook = _close_at_shutdown(loop, pool)
    _pools[loop] = pool, shutdown_hook
    await anext(shutdown_hook)


async def _close_at_shutdown(loop: asyncio.AbstractEventLoop, pool: httpx2.AsyncClient) -> AsyncGenerator[None]:
    # Closing unfinished generators is the only hook that asyncio offers for loop shutdown.
    try:
        yield
    finally:
        if not loop.is_closed():
            del _pools[loop]
            await pool.aclose()
