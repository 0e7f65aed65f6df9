"""The composition root: it connects the parts of a sidecar on SQLite, and those of a server on ClickHouse."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import override

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.auth import SESSION_COOKIE_SECONDS
from adktrace.sidecar.config import ServerSettings, ServiceSettings, SidecarSettings
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.http.app import Components
from adktrace.sidecar.http.metrics import ServerCollector, SidecarCollector
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.live.fleet import FleetLiveSteps
from adktrace.sidecar.live.replicas import ReplicaChannel, SharedMapping
from adktrace.sidecar.live.sampled_sidecars import SampledSidecars
from adktrace.sidecar.parser import RequestParser
from adktrace.sidecar.receivers.handler import ExportHandler
from adktrace.sidecar.receivers.server_handler import ServerExportHandler
from adktrace.sidecar.service import Service
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.store import SqliteStore
lazy from adktrace.sidecar.forwarding import run_forwarders
lazy from adktrace.sidecar.storage.clickhouse.location import ClickHouseLocation
lazy from adktrace.sidecar.storage.clickhouse.shared_entries import ClickHouseEntryTable
lazy from adktrace.sidecar.storage.clickhouse.store import ClickHouseStore

# With the timeout of the listeners' shutdown, their sum is under five seconds.
_FORWARDING_DRAIN_SECONDS = 1.0
_STORE_DRAIN_SECONDS = 0.5


class Sidecar(Service[SidecarSettings]):
    """Stores, counts and forwards the spans of one host or pod."""

    @override
    def _start_components(self, cleanup: ExitStack) -> Components:
        settings = self.settings
        store = SqliteStore(self.data_directory, _create_store_options(settings), _create_parser(settings))
        cleanup.callback(store.close, _STORE_DRAIN_SECONDS)
        live_steps = cleanup.enter_context(LiveSteps(store))
        get_errors: Callable[[], dict[str, str]] = dict
        if settings.forward:
            get_errors = cleanup.enter_context(run_forwarders(store, settings, _FORWARDING_DRAIN_SECONDS, live_steps))
        handler, collector = ExportHandler(store, live_steps), SidecarCollector(store, live_steps)
        return Components(store, live_steps, handler, collector, get_forwarding_errors=get_errors)


class Server(Service[ServerSettings]):
    """One replica of the service that stores the spans of a fleet."""

    location: ClickHouseLocation

    @override
    def _start_components(self, cleanup: ExitStack) -> Components:
        settings = self.settings
        self.location = self._locate_database()
        store = ClickHouseStore(self.location, StoreOptions(settings.retention), _create_parser(settings))
        cleanup.callback(store.close, _STORE_DRAIN_SECONDS)
        channel = ReplicaChannel(ClickHouseEntryTable(store.database))
        revoked_sessions = SharedMapping(channel, "revoked_session", SESSION_COOKIE_SECONDS)
        sampled_sidecars = SampledSidecars(channel, settings.retention)
        live_steps = FleetLiveSteps(store, channel)
        try:
            # No request may be served before the revoked sessions are known.
            live_steps.exchange_reports()
        except UnavailableError as error:
            raise StartupError(str(error)) from None
        cleanup.enter_context(live_steps)
        handler = ServerExportHandler(store, live_steps, sampled_sidecars)
        collector = ServerCollector(handler, sampled_sidecars)
        return Components(store, live_steps, handler, collector, revoked_sessions, sampled_sidecars=sampled_sidecars)

    def _locate_database(self) -> ClickHouseLocation:
        url = self.settings.clickhouse
        try:
            return ClickHouseLocation.from_url(url) if url else ClickHouseLocation.from_directory(self.data_directory)
        except ValueError as error:
            raise StartupError(f"Cannot use --clickhouse or ADKTRACE_CLICKHOUSE: {error}.") from None


def _create_parser(settings: ServiceSettings) -> RequestParser:
    return RequestParser(settings.keep_content, settings.prices, settings.keep_attribute, settings.label)


def _create_store_options(settings: SidecarSettings) -> StoreOptions:
    destination_names = tuple(destination.name for destination in settings.forward)
    return StoreOptions(
        settings.retention,
        settings.max_disk,
        settings.max_label_values,
        destination_names,
        metric_labels=settings.metric_label,
    )
