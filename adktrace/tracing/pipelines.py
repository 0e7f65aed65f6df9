"""Selects the tracers, the exporters and the live reporter for a monitor's steps."""

import logging
from dataclasses import dataclass
from functools import cache
from time import monotonic
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.trace import Tracer, TracerProvider
lazy from opentelemetry.sdk.trace import TracerProvider as SdkTracerProvider
lazy from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
lazy from opentelemetry.sdk.trace.sampling import Sampler

from adktrace.otlp.client import import_transport_class
from adktrace.redaction.sanitize import sanitize_name
from adktrace.semconv.attributes import SCOPE
from adktrace.tracing.config import (
    ExportConfig,
    build_resource_attributes,
    get_application_provider,
    get_exporter_names,
    get_sidecar_address,
    get_variable,
    read_export_config,
    resolve_service_name,
)
from adktrace.tracing.export.exit_hooks import install_exit_hooks
from adktrace.tracing.export.exporter import BatchExporter, ResourceKey
from adktrace.tracing.export.sidecar_exporter import ProviderCopyExporter, SidecarExporter
from adktrace.tracing.export.span import ProtobufTracer
from adktrace.tracing.export.worker import get_or_create_worker
from adktrace.tracing.live.reporter import LiveReporter

logger = logging.getLogger("adktrace.tracing")


@dataclass(frozen=True, slots=True, kw_only=True)
class ExportPipeline:
    """The components that process the steps of one service.

    Attributes:
        service_name: The `service.name` of the built-in spans.
        provider: The application's provider, or the one that prints to the console.
        provider_tracer: The tracer of `provider`.
        is_service_overridden: Whether `service_name` differs from the name in the resource of `provider`.
        config: The receiver of the built-in spans, unless their export is disabled.
        builtin_tracer: Creates the built-in spans.
        exporters: The exporters of the built-in spans.
        copy_exporter: The only one of `exporters`, if `provider` is the application's.
        live_reporter: Reports open steps, unless that is disabled.
    """

    service_name: str
    provider: TracerProvider | None
    provider_tracer: Tracer | None
    is_service_overridden: bool = False
    config: ExportConfig | None = None
    builtin_tracer: ProtobufTracer | None = None
    exporters: tuple[BatchExporter, ...] = ()
    copy_exporter: ProviderCopyExporter | None = None
    live_reporter: LiveReporter | None = None


class PipelineCache:
    """Creates one pipeline per `app_name`, which is the default service name, and per provider."""

    def __init__(
        self, *, endpoint: str | None, service_name: str | None, provider: TracerProvider | None, live: bool
    ) -> None:
        self._pipelines: dict[tuple[str, bool], ExportPipeline] = {}
        self._has_only_endpoint = bool(endpoint) and provider is None
        self._has_sidecar_address = bool(get_sidecar_address(endpoint))
        self._service_name = service_name
        self._provider = provider
        self._is_live_enabled = live and get_exporter_names("LOGS") != {"none"}
        self._exporter_names = get_exporter_names("TRACES")
        self._config: ExportConfig | None = None
        if self._exporter_names == {"none"} and not self._has_sidecar_address:
            return
        try:
            self._config = read_export_config(endpoint)
        except ValueError as error:
            if endpoint:
                raise
            # An invalid telemetry variable in a deployment must not prevent the application from starting.
            logger.error("adktrace's built-in export is disabled. %s", error)
        else:
            # On the export thread, these imports would delay the first turn's spans.
            import_transport_class(self._config.traces_endpoint)

    def get_pipeline(self, app_name: str) -> ExportPipeline:
        """Return the pipeline for a turn that starts now. The application can set its provider at any time, once."""
        if self._provider is None:
            self._provider = get_application_provider()
        key = app_name, self._provider is None
        return self._pipelines.get(key) or self._pipelines.setdefault(key, self._create_pipeline(app_name))

    def flush_spans(self, timeout_seconds: float) -> bool:
        """Wait up to `timeout_seconds` for the ended spans to be exported, and return whether they were."""
        deadline = monotonic() + timeout_seconds
        exporters, initial_dropped_count = self._get_exporters(), self.dropped_span_count
        for exporter in exporters:
            exporter.request_flush()
        force_flush = getattr(self._provider, "force_flush", None)
        is_provider_flushed = force_flush is None or bool(force_flush(int(timeout_seconds * 1000)))
        is_exported = all(exporter.wait_for_export(deadline) for exporter in exporters)
        return is_provider_flushed and is_exported and self.dropped_span_count == initial_dropped_count

    @property
    def dropped_span_count(self) -> int:
        """The number of spans that the pipelines' built-in exporters have dropped."""
        return sum(exporter.dropped_count for exporter in self._get_exporters())

    def _get_exporters(self) -> set[BatchExporter]:
        return {exporter for pipeline in list(self._pipelines.values()) for exporter in pipeline.exporters}

    def _create_pipeline(self, app_name: str) -> ExportPipeline:
        resource_attributes = self._build_resource_attributes(app_name)
        service_name, resource = resource_attributes[SERVICE_NAME], ResourceKey(resource_attributes)
        provider, config = self._provider, self._config
        if provider is None and "console" in self._exporter_names:
            provider = _get_console_provider(resource)
            if self._exporter_names == {"console"} and not self._has_sidecar_address:
                config = None
        provider_tracer = None if provider is None else provider.get_tracer(SCOPE)
        if config is None:
            return ExportPipeline(service_name=service_name, provider=provider, provider_tracer=provider_tracer)

        install_exit_hooks()
        copy_exporter, sampler = None, None
        exporter: BatchExporter
        sidecar_exporter: BatchExporter
        if self._provider is None:
            exporter = get_or_create_worker(BatchExporter, config, resource)
            sidecar_exporter = get_or_create_worker(SidecarExporter, config, resource)
            sampler = _create_environment_sampler()
        else:
            exporter = sidecar_exporter = copy_exporter = get_or_create_worker(ProviderCopyExporter, config, resource)
        return ExportPipeline(
            service_name=service_name,
            provider=provider,
            provider_tracer=provider_tracer,
            is_service_overridden=service_name != resolve_service_name(provider, self._service_name, app_name),
            config=config,
            builtin_tracer=ProtobufTracer(exporter.enqueue_span, sidecar_exporter.enqueue_span, sampler),
            exporters=(exporter, sidecar_exporter),
            copy_exporter=copy_exporter,
            live_reporter=get_or_create_worker(LiveReporter, config, service_name) if self._is_live_enabled else None,
        )

    def _build_resource_attributes(self, app_name: str) -> dict[str, Any]:
        """Return the provider's resource, so that both copies of a span are alike, or the built-in one without it."""
        attributes = build_resource_attributes(self._service_name, app_name)
        provider_resource = getattr(self._provider, "resource", None)
        if provider_resource is None:
            return attributes
        name = str(provider_resource.attributes.get(SERVICE_NAME, "unknown_service"))
        if name.startswith("unknown_service"):
            is_name_overridden = bool(self._service_name or self._has_only_endpoint)
        else:
            is_name_overridden = bool(self._service_name and self._has_only_endpoint)
        service_name = attributes[SERVICE_NAME] if is_name_overridden else sanitize_name(name)
        return {**provider_resource.attributes, SERVICE_NAME: service_name}


def _create_environment_sampler() -> Sampler | None:
    # A provider is the SDK's only public way to parse the sampler variables.
    return SdkTracerProvider(shutdown_on_exit=False).sampler if get_variable("OTEL_TRACES_SAMPLER") else None


@cache
def _get_console_provider(resource: ResourceKey) -> TracerProvider:
    provider = SdkTracerProvider(resource=Resource(resource.attributes), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    return provider
