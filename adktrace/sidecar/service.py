"""Runs the gRPC and HTTP listeners of a sidecar or a server."""

import asyncio
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import ExitStack
from socket import socket
from ssl import SSLContext
from typing import Self

import uvicorn
from platformdirs import user_data_path
from starlette.types import ASGIApp

from adktrace.sidecar.auth import Authenticator
from adktrace.sidecar.config import Address, ServiceSettings, validate_settings
from adktrace.sidecar.http.app import Components, create_app
from adktrace.sidecar.listeners import add_grpc_port, create_tls_context, open_listener
from adktrace.sidecar.receivers.grpc import GrpcReceiver

_REQUEST_DRAIN_SECONDS = 2


class Service[S: ServiceSettings](ABC):
    """Serves on background threads for the duration of a `with` block. Entering the block may raise StartupError."""

    components: Components
    grpc_address: Address
    """The address for local clients, with the bound port if port 0 was configured."""
    http_address: Address

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.data_directory = settings.data or user_data_path("adktrace") / settings.command_name
        self._stop_requested: Future[None] = Future()

    @property
    def url(self) -> str:
        """The base URL of the HTTP port, for local clients."""
        return f"{'https' if self.settings.tls_cert else 'http'}://{self.http_address}"

    def get_health_error(self) -> str | None:
        """Return the reason why the service cannot accept spans, or None if it can."""
        if self._stop_requested.done():
            return f"The {self.settings.command_name} is stopping."
        return self.components.store.get_health_error()

    def __enter__(self) -> Self:
        settings = self.settings
        validate_settings(settings)
        tls_context = create_tls_context(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
        with ExitStack() as cleanup:
            # Check both ports first: gRPC does not report why a bind fails, and a failed start must not create data.
            with open_listener(settings.grpc, "--grpc"):
                listener = cleanup.enter_context(open_listener(settings.http, "--http"))
            self.http_address = settings.http._replace(port=listener.getsockname()[1]).reachable
            self.components = self._start_components(cleanup)
            started: Future[Address] = Future()
            coroutine = self._serve_requests(listener, tls_context, started)
            thread = threading.Thread(target=asyncio.run, args=(coroutine,), name=settings.command_name, daemon=True)
            thread.start()
            cleanup.callback(thread.join, _REQUEST_DRAIN_SECONDS + 0.5)
            cleanup.callback(self._request_stop)
            self.grpc_address = started.result().reachable
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @abstractmethod
    def _start_components(self, cleanup: ExitStack) -> Components:
        """Open the store and start the background threads, and add their shutdown to `cleanup`."""

    def _request_stop(self) -> None:
        self._stop_requested.set_result(None)

    async def _serve_requests(self, listener: socket, tls_context: SSLContext | None, started: Future[Address]) -> None:
        settings, components, handler = self.settings, self.components, self.components.handler
        try:
            authenticator = Authenticator(settings.tokens, components.revoked_sessions) if settings.tokens else None
            app = create_app(settings, components, authenticator, self.get_health_error)
            http_config = _create_http_config(app, tls_context)
            http_config.load()
            http_server = uvicorn.Server(http_config)
            grpc_server = GrpcReceiver(handler, authenticator, self.get_health_error).server
            address = add_grpc_port(grpc_server, settings)
            await grpc_server.start()
        except Exception as error:  # noqa: BLE001 - `__enter__` raises it in the calling thread.
            started.set_exception(error)
            return
        http_task = asyncio.create_task(http_server.serve([listener]))
        started.set_result(address)
        await asyncio.wrap_future(self._stop_requested)
        http_server.should_exit = True
        await asyncio.gather(http_task, grpc_server.stop(_REQUEST_DRAIN_SECONDS))
        handler.close()


def _create_http_config(app: ASGIApp, tls_context: SSLContext | None) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than clients' idle timeouts, so that no client sends a request on a connection that is closing.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_REQUEST_DRAIN_SECONDS,
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
    )
