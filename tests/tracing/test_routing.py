"""Which spans reach a sidecar, another receiver and the application's provider."""

import asyncio
import json
from contextlib import closing

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract, inject
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, ParentBased, TraceIdRatioBased

from adktrace import LlmAgent, Runner, TaskSpec, ToolContext, TracingMonitor
from adktrace.otlp.client import create_transport
from adktrace.otlp.export_errors import ExportError
from adktrace.otlp.identification import IDENTIFY_REQUEST, identify_sidecar
from adktrace.testing import ScriptedModel, say
from adktrace.tracing import config
from adktrace.tracing.export import worker
from adktrace.tracing.export.exit_hooks import shut_down_export
from tests.support.programs import find_free_port, wait_until
from tests.support.sidecar import SidecarProcess
from tests.tracing.receiver import Receiver, find_span, format_tree, get_attributes
from tests.tracing.turns import ONE_TOOL_TREE, create_runner, do_work, run_and_flush

HALF = ParentBased(TraceIdRatioBased(0.5))
BOTH_PROTOCOLS = pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)


def create_provider(sampler=None, **options):
    provider, backend = TracerProvider(sampler, shutdown_on_exit=False, **options), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(backend))
    return provider, backend


def get_headers():
    inject(headers := {})
    return headers


def list_ids(spans):
    return sorted(tuple(map(int.from_bytes, (span.trace_id, span.span_id, span.parent_span_id))) for span in spans)


def list_backend_ids(backend):
    spans = backend.get_finished_spans()
    return sorted(
        (span.context.trace_id, span.context.span_id, span.parent.span_id if span.parent else 0) for span in spans
    )


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("sidecar"), token="correct-token-0123456789") as sidecar:
        yield sidecar


@BOTH_PROTOCOLS
async def test_sidecar_gets_every_turn_and_provider_gets_sampled_turns_with_same_ids(receiver, caplog):
    provider, backend = create_provider(HALF)
    monitor = TracingMonitor(tracer_provider=provider)
    runner = create_runner(do_work, monitor)
    await asyncio.gather(*(runner.run("Go") for _ in range(40)))
    assert monitor.flush(60)
    ids = list_ids(receiver.spans)
    assert len(ids) == len(set(ids)) == 200
    assert list_backend_ids(backend) == [key for key in ids if key[0] % 2**64 < 2**63]
    assert caplog.records == []


@BOTH_PROTOCOLS
@pytest.mark.parametrize("is_explicit", [False, True])
async def test_other_receiver_gets_nothing_beside_provider(receiver, caplog, is_explicit):
    receiver.is_sidecar = False
    provider, backend = create_provider()
    monitor = TracingMonitor(receiver.endpoint if is_explicit else None, tracer_provider=provider)
    for _ in range(3):
        await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert (receiver.attempts, len(backend.get_finished_spans()), monitor.dropped_spans) == ([], 15, 0)
    [record] = caplog.records
    assert "ADKTRACE_ENDPOINT" in record.message


@pytest.mark.parametrize("is_sidecar", [False, True])
async def test_spans_are_queued_until_receiver_is_identified(receiver, caplog, is_sidecar):
    receiver.stop()
    monitor = TracingMonitor(tracer_provider=create_provider(ALWAYS_OFF)[0])
    await create_runner(do_work, monitor).run("Go")
    wait_until(lambda: "ADKTRACE_ENDPOINT" in caplog.text)
    assert not monitor.flush(0.05)
    receiver.is_sidecar = is_sidecar
    with receiver:
        assert monitor.flush(60)
    assert (len(receiver.spans), len(caplog.records)) == (5 * is_sidecar, 1)


async def test_receiver_is_identified_again(receiver, monkeypatch):
    monkeypatch.setattr(worker, "IDENTITY_TTL_SECONDS", 0)
    monitor = TracingMonitor(tracer_provider=create_provider()[0])
    for is_sidecar, expected_count in [(False, 0), (True, 5), (False, 5)]:
        receiver.is_sidecar = is_sidecar
        assert len(await run_and_flush(create_runner(do_work, monitor), monitor, receiver)) == expected_count


async def test_unused_default_address_does_not_fail_flush_beside_provider(monkeypatch, caplog):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    monkeypatch.setattr(config, "_GRPC_PORT", find_free_port())
    monitor = TracingMonitor(tracer_provider=create_provider()[0])
    await create_runner(do_work, monitor).run("Go")
    assert monitor.flush(60)
    shut_down_export()
    [record] = caplog.records
    assert "ADKTRACE_ENDPOINT" in record.message


@pytest.mark.parametrize(("resource", "expected"), [({"service.name": "web"}, "web"), ({}, "desk")])
async def test_span_that_arrives_both_ways_counts_once_under_one_service(sidecar, monkeypatch, resource, expected):
    initial_count = sidecar.read_metric("adktrace_sidecar_spans_total", result="accepted")
    monkeypatch.setenv("ADKTRACE_TOKEN", sidecar.environment["ADKTRACE_TOKEN"])
    monkeypatch.setenv("ADKTRACE_ENDPOINT", sidecar.endpoint)
    provider = TracerProvider(HALF, Resource(resource), shutdown_on_exit=False)
    headers = {"authorization": sidecar.http.headers["authorization"]}
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"http://{sidecar.endpoint}", headers=headers)))
    monitor = TracingMonitor(tracer_provider=provider, service_name="desk")
    for _ in range(20):
        await create_runner(do_work, monitor).run("Go")
    assert monitor.flush(60)
    provider.shutdown()
    metrics = sidecar.scrape_metrics()
    assert metrics.sum_samples("adktrace_invocations_total", service=expected) == 20
    assert metrics.sum_samples("adktrace_sidecar_spans_total", result="accepted") == initial_count + 100


def send_request(endpoint, request):
    with closing(create_transport(endpoint)) as transport:
        return transport.send(request, 60)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_sidecar_answers_identification_only_with_token(sidecar, monkeypatch, protocol):
    address = sidecar.endpoint if protocol == "grpc" else f"{sidecar.url}/v1/traces"
    endpoint = config.read_export_config(address).traces_endpoint
    with pytest.raises(ExportError) as raised:
        send_request(endpoint, IDENTIFY_REQUEST)
    assert raised.value.failure == "unauthorized"
    # The spans are then sent and rejected, so the missing token is logged.
    assert identify_sidecar(endpoint, send_request)
    monkeypatch.setenv("ADKTRACE_TOKEN", sidecar.environment["ADKTRACE_TOKEN"])
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    assert identify_sidecar(config.read_export_config(address).traces_endpoint, send_request)


@pytest.mark.parametrize(
    ("address", "message", "expected"),
    [
        ("sidecar:4317", "NOT_FOUND: There is no such service.", True),
        ("sidecar:4317", "NOT_FOUND: unknown service", False),
        ("sidecar:4318", "HTTP 404 The sidecar takes /v1/traces and /v1/logs only.", True),
        ("sidecar:4318", "HTTP 404 page not found", False),
    ],
)
def test_sidecar_of_release_0_1_is_identified_by_its_error(address, message, expected):
    traces_endpoint = config.read_export_config(address).traces_endpoint

    def respond(endpoint, request):
        if endpoint != traces_endpoint:
            raise ExportError("unsupported", message)
        return b""

    assert identify_sidecar(traces_endpoint, respond) is expected


@pytest.mark.parametrize("sampler", [ParentBased(ALWAYS_ON), ParentBased(ALWAYS_OFF)], ids=["on", "off"])
@pytest.mark.parametrize("incoming_flags", [None, "00", "01"])
@pytest.mark.parametrize("is_provider_known", [True, False])
async def test_application_traces_are_unchanged(receiver, sampler, incoming_flags, is_provider_known):
    provider, backend = create_provider(sampler)
    tracer, headers = provider.get_tracer("app"), []

    async def run_query(*_):
        with tracer.start_as_current_span("SELECT"):
            headers.append(get_headers())

    async def do_work(ctx: ToolContext):
        await run_query()
        await runner.tasks.wait(await ctx.spawn_task(TaskSpec("query", "Query")))

    monitor = TracingMonitor(receiver.endpoint, tracer_provider=provider if is_provider_known else None)
    runner = create_runner(do_work, monitor, task_kinds={"query": run_query})
    incoming = {"traceparent": f"00-{0xABC:032x}-{0xDEF:016x}-{incoming_flags}"} if incoming_flags else {}
    with tracer.start_as_current_span("POST /chat", extract(incoming)) as request:
        expected = get_headers()["traceparent"].split("-")
        spans = await run_and_flush(runner, monitor, receiver)
    assert [header["traceparent"].split("-")[1::2] for header in headers] == [expected[1::2]] * 2
    assert format_tree(spans) == ONE_TOOL_TREE + "run_task query\n  invoke_runner clerk\n"
    task, tool = find_span(spans, "run_task query"), find_span(spans, "execute_tool do_work")
    assert (tool.trace_id.hex(), task.links[0].span_id) == (expected[1], tool.span_id)
    assert task.trace_id != tool.trace_id
    backend_ids = list_backend_ids(backend)
    assert bool(backend_ids) == request.get_span_context().trace_flags.sampled
    assert {key[2] for key in backend_ids} <= {0, 0xDEF, *(key[1] for key in backend_ids)}


@pytest.mark.parametrize("incoming", [{}, {"traceparent": f"00-{1:032x}-{2:016x}-01", "tracestate": "vendor=1"}])
async def test_model_step_marker_is_not_propagated(incoming):
    (provider, _), headers = create_provider(), []

    class Instrumented(ScriptedModel):
        async def generate(self, request, on_text=None):
            with provider.get_tracer("client").start_as_current_span("POST"):
                headers.append(get_headers())
            return await super().generate(request, on_text)

    runner = Runner(LlmAgent("a", Instrumented([say("Hi")])), monitors=[TracingMonitor(tracer_provider=provider)])
    with trace.use_span(trace.get_current_span(extract(incoming))):
        await runner.run("Go")
    assert [header.get("tracestate") for header in headers] == [incoming.get("tracestate")]


async def test_tool_writes_to_both_copies_of_current_span(receiver):
    async def do_work():
        span = trace.get_current_span()
        span.set_attribute("shop.span_name", span.name)

    provider, backend = create_provider()
    monitor = TracingMonitor(tracer_provider=provider)
    name = "execute_tool do_work"
    spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert get_attributes(find_span(spans, name))["shop.span_name"] == name
    assert find_span(backend.get_finished_spans(), name).attributes["shop.span_name"] == name


async def test_disabled_provider_propagates_nothing_and_sidecar_gets_turn(receiver):
    headers = []

    async def do_work():
        headers.append(get_headers())

    monitor = TracingMonitor(tracer_provider=trace.NoOpTracerProvider())
    assert format_tree(await run_and_flush(create_runner(do_work, monitor), monitor, receiver)) == ONE_TOOL_TREE
    assert headers == [{}]


@pytest.mark.parametrize("joined", [(False, False), (True, False), (False, True), (True, True)])
async def test_two_monitors_send_no_span_twice_to_other_receiver(receiver, provider, joined):
    receiver.is_sidecar = False
    monitors = [TracingMonitor(tracer_provider=provider if joins else None) for joins in joined]
    await create_runner(do_work, *monitors).run("Go")
    assert all(monitor.flush(60) for monitor in monitors)
    assert format_tree(receiver.received_spans) == ONE_TOOL_TREE


@pytest.mark.parametrize("is_sidecar", [False, True])
async def test_sampler_variable_applies_only_to_other_receivers(receiver, monkeypatch, is_sidecar):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    receiver.is_sidecar, contexts = is_sidecar, []

    async def do_work():
        contexts.append(trace.get_current_span().get_span_context())

    monitor = TracingMonitor()
    runner = create_runner(do_work, monitor)
    await asyncio.gather(*(runner.run("Go") for _ in range(40)))
    assert monitor.flush(60)
    assert all(context.trace_flags.sampled == (context.trace_id % 2**64 < 2**63) for context in contexts)
    expected = [context.trace_id for context in contexts if is_sidecar or context.trace_flags.sampled]
    assert [key[0] for key in list_ids(receiver.spans)] == sorted(expected * 5)


@pytest.mark.parametrize(("exporters", "expected_count"), [("console", 0), ("otlp, Console", 5)])
def test_console_exporter_prints_spans(receiver, run_script, monkeypatch, exporters, expected_count):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporters)
    receiver.is_sidecar = False
    output = run_script("run_turn()").stdout
    spans = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert [span["resource"]["attributes"]["service.name"] for span in spans] == ["shop"] * 5
    assert len(receiver.spans) == expected_count


@pytest.mark.parametrize("is_sidecar", [False, True])
async def test_attribute_length_limit_exempts_identifiers_only_for_sidecar(receiver, monkeypatch, is_sidecar):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4")
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "6")
    receiver.is_sidecar = is_sidecar

    async def do_work():
        trace.get_current_span().set_attributes({"text": "é" * 9, "texts": ["é" * 9]})
        raise ValueError("Unavailable")

    monitor = TracingMonitor()
    result = await create_runner(do_work, monitor).run("Go")
    assert monitor.flush(60)
    span = find_span(receiver.spans, "execute_tool do_work")
    attributes = get_attributes(span)
    assert (attributes["text"], attributes["texts"]) == ("é" * 6, ["é" * 6])
    assert attributes["adktrace.turn.id"] == (result.turn_id if is_sidecar else result.turn_id[:6])
    assert get_attributes(span.events[0])["exception.message"] == "Unav"


async def test_live_reports_go_only_to_sidecar_unless_logs_exporter_is_none(receiver, monkeypatch):
    async def do_work():
        await asyncio.to_thread(wait_until, lambda: receiver.reports and other.identify_count)
        await asyncio.sleep(0.2)

    with Receiver("http") as other, Receiver() as disabled:
        other.is_sidecar = False
        monitors = [TracingMonitor(), TracingMonitor(other.endpoint)]
        monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
        await create_runner(do_work, *monitors, TracingMonitor(disabled.endpoint)).run("Go")
        shut_down_export(60)
    assert {signal for signal, *_ in other.attempts + disabled.attempts} == {"traces"}


def test_sidecar_variable_precedes_otlp_variables_and_omits_their_headers(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=vendor")
    monkeypatch.setenv("ADKTRACE_ENDPOINT", '"sidecar:9000" ')
    endpoint = config.read_export_config(None).traces_endpoint
    assert (endpoint.address, endpoint.headers) == ("sidecar:9000", ())
    assert config.read_export_config("argument:9000").traces_endpoint.host == "argument"


async def test_span_without_provider_is_logged_once(caplog):
    async def do_work():
        trace.NoOpTracer().start_span("disabled")
        assert caplog.records == []
        for _ in range(2):
            with trace.get_tracer("db").start_as_current_span("SELECT"):
                pass

    await create_runner(do_work, TracingMonitor()).run("Go")
    [record] = caplog.records
    assert __name__ in record.message
    assert "set_tracer_provider" in record.message


def test_span_without_provider_is_logged_beside_console_exporter(run_script, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    source = """
        from opentelemetry import trace

        async def run_query():
            trace.get_tracer("db").start_span("SELECT").end()

        create_runner(run_query, monitor).run_sync("Go")
    """
    assert "set_tracer_provider" in run_script(source).stderr


@BOTH_PROTOCOLS
async def test_successor_of_sidecar_gets_no_unsampled_span(receiver):
    monitor = TracingMonitor(tracer_provider=create_provider(ALWAYS_OFF)[0])
    for receiver.is_sidecar in (True, False):
        assert len(await run_and_flush(create_runner(do_work, monitor), monitor, receiver)) == 5
