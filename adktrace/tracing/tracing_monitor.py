"""Creates one span for each step."""

from asyncio import current_task
from collections.abc import Mapping
from threading import get_ident
from time import monotonic
from typing import Any
from weakref import ref

from opentelemetry.context import Context, attach, create_key, detach, get_current, set_value
from opentelemetry.trace import Span, SpanContext, SpanKind, TracerProvider, set_span_in_context

from adktrace.core.monitoring import Monitor, ReadonlyContext
from adktrace.core.pending_requests import PendingSnapshot
from adktrace.core.scores import Score
from adktrace.core.steps import InvocationDetail, Step, TaskDetail
from adktrace.semconv.attributes import SERVICE_OVERRIDE
from adktrace.semconv.pending_snapshots import limit_snapshot
from adktrace.tracing.active_steps import ActiveStep, SessionWait, SharedStepState, get_or_create_shared_state
from adktrace.tracing.attributes import format_span_name, get_duration_ns
from adktrace.tracing.composite_span import CompositeSpan, CurrentStepSpan
from adktrace.tracing.config import is_content_capture_enabled, is_sdk_disabled
from adktrace.tracing.export.exit_hooks import flush_on_loop_shutdown
from adktrace.tracing.export.span import ProtobufSpan
from adktrace.tracing.live.reporter import LiveReporter
from adktrace.tracing.parents import ROOT_CALLER_KEY, SpanParent, get_application_span, resolve_root_parent
from adktrace.tracing.pending_requests import sanitize_snapshot
from adktrace.tracing.pipelines import ExportPipeline, PipelineCache
from adktrace.tracing.scores import export_score
from adktrace.tracing.spans import record_step_result, wrap_model_span
from adktrace.tracing.task_context import attach_task_context, capture_task_context
from adktrace.tracing.tool_loops import track_tool_loops

_CLIENT, _INTERNAL = SpanKind.CLIENT, SpanKind.INTERNAL


class TracingMonitor(Monitor):
    """Exports a span for each step, and reports the steps that stay open.

    A sidecar gets every turn through the built-in exporter. The application's tracer provider gets the turns that it
    samples, with the same ids. Another OTLP receiver gets the sampled turns only if the application has no provider.

    Args:
        endpoint: The receiver, such as "localhost:4317". Defaults to ADKTRACE_ENDPOINT, then the OTEL_* variables.
        capture_content: Whether to record messages, tool arguments and results, and state values.
        service_name: Defaults to the provider's service name, then OTEL_SERVICE_NAME, then the runner's `app_name`.
        tracer_provider: A provider to use instead of the global one.
        live: Whether to report steps that are open for more than one second.
        stalled_after: Seconds without progress after which an open step is reported as stalled.

    Raises:
        TypeError: `endpoint`, `capture_content` or `live` has the wrong type.
        ValueError: `stalled_after` is invalid, or `endpoint` is set and it or an OTEL_* variable is invalid.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        capture_content: bool | None = None,
        service_name: str | None = None,
        tracer_provider: TracerProvider | None = None,
        live: bool = True,
        stalled_after: float = 60.0,
    ) -> None:
        if not isinstance(endpoint, str | None):
            raise TypeError(
                f"endpoint must be a str or None, got {type(endpoint).__name__}. Pass a provider as tracer_provider=."
            )
        # A string such as "false" from a settings file is truthy, and would enable content capture.
        if not isinstance(capture_content, bool | None):
            raise TypeError(f"capture_content must be True, False or None, got {capture_content!r}.")
        if not isinstance(live, bool):
            raise TypeError(f"live must be True or False, got {live!r}.")
        if not (isinstance(stalled_after, int | float) and stalled_after >= 0):
            raise ValueError(f"stalled_after must be a non-negative number of seconds, got {stalled_after!r}.")
        self._pipelines = PipelineCache(
            endpoint=endpoint, service_name=service_name, provider=tracer_provider, live=live
        )
        self._is_disabled = is_sdk_disabled()
        self._capture_content = is_content_capture_enabled() if capture_content is None else capture_content
        self._stalled_after_seconds = stalled_after
        self._active_steps: dict[int, tuple[ActiveStep, ExportPipeline]] = {}
        self._reporters_by_waiting_step: dict[int, LiveReporter] = {}
        self._tool_span_key = create_key("adktrace-tool")

    def flush(self, timeout: float = 10.0) -> bool:
        """Block until the spans of all ended steps are exported. Process exit does this automatically.

        Args:
            timeout: The maximum number of seconds to wait.

        Returns:
            False if the timeout expired or spans were dropped during the call, otherwise True.
        """
        return self._pipelines.flush_spans(timeout)

    @property
    def dropped_spans(self) -> int:
        """The number of spans that the built-in exporter has dropped in this process, for this endpoint and service."""
        return self._pipelines.dropped_span_count

    def on_start(self, ctx: ReadonlyContext, step: Step) -> None:
        """Start the step's span and make it the current span.

        Args:
            ctx: The context of the step.
            step: The step that is starting.
        """
        if self._is_disabled:
            return
        shared_state = get_or_create_shared_state(ctx, step)
        if shared_state.outer_context is None:
            shared_state.outer_context = get_current()
        parent: ActiveStep | None = None
        if parent_entry := self._active_steps.get(step.parent_id or -1):
            parent, pipeline = parent_entry
            span_parent = parent.child_parent
        else:
            pipeline = self._pipelines.get_pipeline(ctx.app_name)
            span_parent = self._resolve_root_parent(pipeline, step, shared_state)
        provider_span, application_context = None, span_parent.application_context
        try:
            if pipeline.provider_tracer is not None:
                provider_span, application_context = _start_provider_span(pipeline, step, shared_state, span_parent)
        finally:
            # The sidecar gets the step even if the provider's sampler or processor has raised an exception.
            builtin_span = _start_builtin_span(pipeline, step, shared_state, span_parent)
            if provider_span is not None or builtin_span is not None:
                child_parent = SpanParent(provider_span, builtin_span, span_parent.is_sidecar_only, application_context)
                otel_context = self._create_step_context(step, shared_state, application_context, is_root=not parent)
                now = monotonic()
                # Positional arguments: this runs for every step.
                active_step = ActiveStep(
                    ctx,
                    step,
                    shared_state,
                    provider_span,
                    builtin_span,
                    child_parent,
                    parent,
                    otel_context,
                    attach(otel_context),
                    _get_task_reference(),
                    get_ident(),
                    now - step.detail.session_wait if type(step.detail) is InvocationDetail else now,
                    now,
                    self._stalled_after_seconds,
                )
                self._register_step(active_step, pipeline)

    def on_end(self, ctx: ReadonlyContext, step: Step) -> None:
        """Record the step's result, end its span and restore the previous current span.

        Args:
            ctx: The context of the step.
            step: The step that has ended.
        """
        entry = self._active_steps.pop(step.id, None)
        if entry is None:
            return
        active_step, pipeline = entry
        provider_span, builtin_span = active_step.provider_span, active_step.builtin_span
        span: Span | None = builtin_span
        if provider_span is not None and provider_span.is_recording():
            span = CompositeSpan((provider_span, builtin_span), builtin_span.context) if builtin_span else provider_span
        end_ns = step.start_ns + get_duration_ns(step)
        try:
            if span is not None:
                record_step_result(span, ctx, step, active_step, capture_content=self._capture_content, end_ns=end_ns)
            if step.kind == "tool" or active_step.tool_calls:
                track_tool_loops(active_step, step)
        finally:
            if pipeline.live_reporter is not None:
                pipeline.live_reporter.active_steps.pop(step.id, None)
            if active_step.parent is not None:
                active_step.parent.last_progress_at = active_step.started_at + step.duration
            # The garbage collector ends an abandoned task's steps in another context, where the token is invalid.
            if get_current() is active_step.otel_context or _get_task_reference() == active_step.task:
                detach(active_step.context_token)
            if builtin_span is not None:
                builtin_span.end(end_ns)
            if provider_span is not None:
                provider_span.end(end_ns)

    def __adktrace_score__(self, ctx: ReadonlyContext, score: Score) -> None:
        """Export `score` for the turn of `ctx`. See `SCORE_HOOK_NAME`."""
        if not self._is_disabled:
            export_score(self._pipelines.get_pipeline(ctx.app_name), ctx, score, capture_content=self._capture_content)

    def __adktrace_pending_requests__(self, ctx: ReadonlyContext, snapshot: PendingSnapshot) -> None:
        """Add `snapshot` to the next live report. See `PENDING_REQUESTS_HOOK_NAME`."""
        if not self._is_disabled and (live_reporter := self._pipelines.get_pipeline(ctx.app_name).live_reporter):
            live_reporter.pending_snapshots[snapshot.app] = limit_snapshot(sanitize_snapshot(snapshot))
            live_reporter.start_thread()

    def __adktrace_capture_trace__(self, ctx: ReadonlyContext, launch: tuple[int | None, dict[str, str]]) -> None:
        """Add the trace context of the step that spawns a task to its values. See `TASK_TRACE_HOOK_NAMES`."""
        step_id, values = launch
        entry = self._active_steps.get(step_id or -1)
        if entry or not values:
            values.update(capture_task_context(entry[0].get_span_context() if entry else None))

    def __adktrace_attach_trace__(self, ctx: ReadonlyContext, values: Mapping[str, str]) -> None:
        """Restore the trace context in `values` for the task that starts next."""
        attach_task_context(values)

    def __adktrace_wait_start__(self, ctx: ReadonlyContext, step: Step) -> None:
        """Add a turn that waits for its session to the live reports. See `SESSION_WAIT_HOOK_NAMES`."""
        if not self._is_disabled and (live_reporter := self._pipelines.get_pipeline(ctx.app_name).live_reporter):
            self._reporters_by_waiting_step[step.id] = live_reporter
            live_reporter.session_waits[step.id] = SessionWait(ctx, monotonic())
            live_reporter.start_thread()

    def __adktrace_wait_end__(self, ctx: ReadonlyContext, step: Step) -> None:
        """Remove the turn from the live reports."""
        if live_reporter := self._reporters_by_waiting_step.pop(step.id, None):
            live_reporter.session_waits.pop(step.id, None)

    def _resolve_root_parent(self, pipeline: ExportPipeline, step: Step, shared_state: SharedStepState) -> SpanParent:
        outer_context, launcher = shared_state.outer_context or Context(), None
        if isinstance(step.detail, TaskDetail):
            tool_id_and_span: Any = outer_context.get(self._tool_span_key)
            if launcher_entry := self._active_steps.get(step.detail.launched_by or -1):
                launcher = launcher_entry[0].get_span_context()
            elif tool_id_and_span and tool_id_and_span[0] == step.detail.launched_by:
                launcher = tool_id_and_span[1].get_span_context()
        has_provider = pipeline.provider is not None or bool(shared_state.providers)
        span_parent = resolve_root_parent(step, outer_context, launcher, has_provider=has_provider)
        if pipeline.copy_exporter is not None and pipeline.copy_exporter.is_other_receiver:
            return span_parent._replace(builtin_span=None)
        return span_parent

    def _create_step_context(
        self, step: Step, shared_state: SharedStepState, application_context: SpanContext | None, *, is_root: bool
    ) -> Context:
        """Return the OpenTelemetry context for the code that runs inside `step`."""
        spans = shared_state.spans
        span = CurrentStepSpan(shared_state, application_context or spans[0].get_span_context())
        context = set_span_in_context(wrap_model_span(span) if step.kind == "model" else span)
        if step.kind == "tool":
            # A task may start after the tool that launched it has ended, so it reads the tool's span from the context.
            context = set_value(self._tool_span_key, (step.id, spans[0]), context)
        if is_root:
            application_span = get_application_span(step, shared_state.outer_context or Context())
            context = set_value(ROOT_CALLER_KEY, (application_span, span.get_span_context().trace_id), context)
        return context

    def _register_step(self, active_step: ActiveStep, pipeline: ExportPipeline) -> None:
        step_id = active_step.step.id
        self._active_steps[step_id] = active_step, pipeline
        if active_step.builtin_span is None:
            return
        if pipeline.live_reporter is not None:
            pipeline.live_reporter.active_steps[step_id] = active_step
        if active_step.parent is None:
            flush_on_loop_shutdown()
            if pipeline.live_reporter is not None:
                pipeline.live_reporter.start_thread()


def _start_provider_span(
    pipeline: ExportPipeline, step: Step, shared_state: SharedStepState, parent: SpanParent
) -> tuple[Span | None, SpanContext | None]:
    """Return the provider's span for `step` if it gets one, and the step's application context."""
    provider, tracer = pipeline.provider, pipeline.provider_tracer
    # A second span in the same provider would count the step twice.
    if provider is None or tracer is None or parent.provider_span is None or provider in shared_state.providers:
        return None, parent.application_context
    shared_state.providers += (provider,)
    context = set_span_in_context(parent.provider_span, shared_state.outer_context)
    kind = _CLIENT if step.kind == "model" else _INTERNAL
    span = tracer.start_span(
        format_span_name(step), context, kind, shared_state.start_attributes, parent.links, step.start_ns
    )
    span_context = span.get_span_context()
    if not span_context.is_valid or span_context.span_id == parent.provider_span.get_span_context().span_id:
        # A disabled tracer generates no ids, and passes the parent's context through.
        return None, parent.application_context or span_context
    if pipeline.is_service_overridden:
        span.set_attribute(SERVICE_OVERRIDE, pipeline.service_name)
    if len(shared_state.spans) > len(shared_state.builtin_spans):
        shared_state.spans += (span,)
    else:
        # The ids of a provider's span are immutable, so the copies of earlier monitors adopt them.
        for _, builtin_span in shared_state.builtin_spans:
            builtin_span.replace_ids(span_context)
        shared_state.spans = (span, *shared_state.spans)
    shared_state.service_name = shared_state.service_name or pipeline.service_name
    return span, parent.application_context


def _start_builtin_span(
    pipeline: ExportPipeline, step: Step, shared_state: SharedStepState, parent: SpanParent
) -> ProtobufSpan | None:
    """Return the built-in copy of the span of `step`, unless the receiver needs none from this monitor."""
    if pipeline.builtin_tracer is None or pipeline.config is None:
        return None
    for config, earlier_span in shared_state.builtin_spans:
        if config is not None and config.traces_endpoint == pipeline.config.traces_endpoint:
            earlier_span.is_sidecar_only |= pipeline.copy_exporter is not None
            return None
    if parent.builtin_span is None:
        return None
    kind = _CLIENT if step.kind == "model" else _INTERNAL
    parent_context = parent.builtin_span.get_span_context()
    span = pipeline.builtin_tracer.start_span(
        format_span_name(step), parent_context, kind, shared_state.start_attributes, parent.links, step.start_ns
    )
    span.is_sidecar_only = parent.is_sidecar_only
    if shared_state.spans:
        span.replace_ids(shared_state.spans[0].get_span_context())
    shared_state.spans += (span,)
    shared_state.builtin_spans += ((pipeline.config, span),)
    shared_state.service_name = shared_state.service_name or pipeline.service_name
    return span


def _get_task_reference() -> Any:
    try:
        task = current_task()
    except RuntimeError:
        return None
    return task and ref(task)
