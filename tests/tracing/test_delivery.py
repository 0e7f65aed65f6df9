import asyncio
import subprocess
import threading

import pytest
from opentelemetry import context
from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from adktrace import TracingMonitor
from adktrace.tracing.export import exporter, worker
from adktrace.tracing.export.exit_hooks import shut_down_export
from tests.support.programs import require_program, wait_until
from tests.tracing.receiver import Receiver, format_tree, get_attributes
from tests.tracing.turns import ONE_TOOL_TREE, create_runner, do_work, run_and_flush

pytestmark = pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)


async def test_burst_is_exported_without_flush(receiver):
    runner = create_runner(do_work, TracingMonitor())
    await asyncio.gather(*(runner.run("Go") for _ in range(1000)))
    assert len({span.span_id for span in receiver.wait_for_spans(5000)}) == 5000


async def test_spans_are_retried_after_receiver_restart(receiver, caplog):
    monitor = TracingMonitor()
    runner = create_runner(do_work, monitor)
    await run_and_flush(runner, monitor, receiver)
    receiver.stop()
    await runner.run("Go")
    assert not monitor.flush(0.3)
    wait_until(lambda: "will keep trying" in caplog.text)
    with receiver:
        assert format_tree(receiver.wait_for_spans(10)) == ONE_TOOL_TREE + ONE_TOOL_TREE[1:]
    assert (len(caplog.records), monitor.dropped_spans) == (1, 0)


async def test_retry_after_delay_is_respected(receiver):
    receiver.respond = lambda signal, body: "busy" if len(receiver.attempts) == 1 else b""
    monitor = TracingMonitor()
    assert format_tree(await run_and_flush(create_runner(do_work, monitor), monitor, receiver)) == ONE_TOOL_TREE
    assert receiver.attempts[1][1] - receiver.attempts[0][1] >= 1


async def test_batch_size_shrinks_to_receiver_limit(receiver):
    receiver.respond = lambda signal, body: "too_large" if len(body) > 1200 else b""
    monitor = TracingMonitor()
    assert format_tree(await run_and_flush(create_runner(do_work, monitor), monitor, receiver)) == ONE_TOOL_TREE


async def test_large_content_is_split_into_requests_under_4_mib(receiver):
    monitor = TracingMonitor(capture_content=True)
    runner = create_runner(do_work, monitor)
    for _ in range(150):
        await runner.run("é " * 8000)
    sizes = receiver.wait_for_spans(750) and [request.ByteSize() for request in receiver.requests]
    assert max(sizes) < 4 * 2**20 < sum(sizes)


async def test_rejected_spans_are_counted_and_logging_is_rate_limited(receiver, caplog):
    receiver.respond = lambda signal, body: "unauthorized"
    monitor = TracingMonitor()
    for turn in range(1, 4):
        await create_runner(do_work, monitor).run("Go")
        monitor.flush(60)
        assert monitor.dropped_spans == 5 * turn
    [record] = wait_until(lambda: caplog.records)
    assert "Set ADKTRACE_TOKEN" in record.message
    shut_down_export()
    assert "(15 in total)" in caplog.text


async def test_partial_success_is_counted_and_not_retried(receiver):
    response = ExportTraceServiceResponse(partial_success={"rejected_spans": 1, "error_message": "No."})
    receiver.respond = lambda signal, body: response.SerializeToString()
    monitor = TracingMonitor()
    await create_runner(do_work, monitor).run("Go")
    monitor.flush(60)
    assert (monitor.dropped_spans, len(receiver.spans)) == (len(receiver.requests), 5)


async def test_stalled_receiver_blocks_no_turn_and_queue_is_bounded(receiver, monkeypatch):
    monkeypatch.setattr(exporter, "MAX_QUEUE_BYTES", 20_000)
    released = threading.Event()
    receiver.respond = lambda signal, body: released.wait(60) and b""
    monitor = TracingMonitor()
    runner = create_runner(do_work, monitor)
    await runner.run("Go")
    wait_until(lambda: receiver.attempts)
    for _ in range(99):
        await runner.run("Go")
    assert receiver.spans == []
    released.set()
    assert monitor.flush(60)
    assert 400 < monitor.dropped_spans == 500 - len(receiver.spans)


async def test_standard_variables_configure_tls_headers_and_resource(receiver, monkeypatch, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [require_program("openssl"), *request, "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    with Receiver(receiver.protocol, tls=(certificate, key)) as tls_receiver:
        for name, value in {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": tls_receiver.endpoint,
            "OTEL_EXPORTER_OTLP_CERTIFICATE": certificate,
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": certificate,
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": key,
            "OTEL_EXPORTER_OTLP_HEADERS": "X-Team=a%20b",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_SERVICE_NAME": "checkout",
            "OTEL_RESOURCE_ATTRIBUTES": "service.name=overridden,region=eu",
            "ADKTRACE_TOKEN": "letmein\n",
        }.items():
            monkeypatch.setenv(name, str(value))
        monitor = TracingMonitor()
        assert format_tree(await run_and_flush(create_runner(do_work, monitor), monitor, tls_receiver)) == ONE_TOOL_TREE
    headers, resource = tls_receiver.attempts[0][2], get_attributes(tls_receiver.requests[0].resource_spans[0].resource)
    assert (headers["authorization"], headers["x-team"]) == ("Bearer letmein", "a b")
    assert (resource["service.name"], resource["region"]) == ("checkout", "eu")
    assert receiver.attempts == []


async def test_sdk_disabled_exports_nothing(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    monitor = TracingMonitor(receiver.endpoint)
    assert await run_and_flush(create_runner(do_work, monitor), monitor, receiver) == []


async def test_export_thread_suppresses_instrumentation(receiver, monkeypatch):
    suppression_values, create_transport = [], worker.create_transport

    def record_suppression(endpoint):
        suppression_values.append(context.get_value(_SUPPRESS_INSTRUMENTATION_KEY))
        return create_transport(endpoint)

    monkeypatch.setattr(worker, "create_transport", record_suppression)
    monitor = TracingMonitor(live=False)
    await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert suppression_values == [True]
