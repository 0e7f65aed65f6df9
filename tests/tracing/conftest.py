import os
import subprocess
import sys
from textwrap import dedent

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from adktrace import TracingMonitor
from adktrace.tracing.export.exit_hooks import shut_down_export
from tests.tracing.receiver import Receiver

PREAMBLE = """
import asyncio, multiprocessing, os, sys, time
from adktrace import TracingMonitor
from tests.tracing.turns import create_runner, do_work

monitor = TracingMonitor()
runner = create_runner(do_work, monitor)

def run_turn(_=None):
    runner.run_sync("Go")
"""


@pytest.fixture
def run_script(request):
    def run_source(source, status=0, prefix="", timeout=120):
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prefix + PREAMBLE + dedent(source)]
        process = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=timeout)
        assert process.returncode == status, process.stderr
        return process

    return run_source


@pytest.fixture(autouse=True)
def receiver(request, monkeypatch):
    """A receiver that is also the endpoint in the environment, so that no test sends to the default port."""
    for name in [name for name in os.environ if name.startswith(("OTEL_", "ADKTRACE_"))]:
        monkeypatch.delenv(name)
    with Receiver(getattr(request, "param", "grpc")) as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint)
        yield receiver
        shut_down_export(0)


@pytest.fixture
def provider(receiver):
    """An application's SDK provider, which exports to the same receiver as the built-in exporter."""
    receiver.drops_duplicates = True
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = OTLPSpanExporter(receiver.endpoint)
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=10_000, max_export_batch_size=512))
    yield provider
    provider.shutdown()


@pytest.fixture(params=["built-in exporter", "application provider"])
def monitor_factory(request, receiver):
    """A TracingMonitor factory for each of the two export paths."""
    provider = None if request.param == "built-in exporter" else request.getfixturevalue("provider")
    return lambda **options: TracingMonitor(receiver.endpoint, tracer_provider=provider, **options)
