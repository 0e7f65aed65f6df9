"""Export across fork and process exit, in subprocesses."""

import os
import signal
import threading

import pytest

from adktrace.otlp.transport import GRPC_LOGS_PATH
from tests.support.programs import find_free_port, wait_until
from tests.tracing.receiver import format_tree, get_attributes
from tests.tracing.turns import ONE_TOOL_TREE


@pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)
def test_short_script_exports_at_exit(run_script, receiver):
    process = run_script("""
        assert not {"grpc", "prometheus_client", "opentelemetry.sdk.trace"} & sys.modules.keys()
        run_turn()
        from opentelemetry import trace
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    """)
    assert (format_tree(receiver.spans), process.stderr) == (ONE_TOOL_TREE, "")
    assert get_attributes(receiver.requests[0].resource_spans[0].resource)["service.name"] == "shop"


def test_global_provider_set_after_first_turn_is_used(run_script, receiver):
    process = run_script("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        run_turn()
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        run_turn()
    """)
    assert (process.stdout.count('"adktrace.step"'), len(receiver.spans)) == (5, 10)


def test_turn_cancelled_at_exit_is_exported(run_script, receiver):
    run_script("""
        async def do_work():
            started.set()
            await asyncio.sleep(600)

        async def start_turn():
            turn = asyncio.create_task(create_runner(do_work, TracingMonitor()).run("Go"))
            await started.wait()

        started = asyncio.Event()
        asyncio.run(start_turn())
    """)
    assert format_tree(receiver.spans).count("[cancelled]") == 3


@pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)
def test_forked_workers(run_script, receiver):
    process = run_script("""
        fork_context = multiprocessing.get_context("fork")
        # The parent is in a different state at each fork: spans queued, transport partly imported, request in progress.
        for _ in range(3):
            run_turn()
            if (child := os.fork()) == 0:
                run_turn()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        worker = fork_context.Process(target=run_turn)
        worker.start()
        worker.join()
        with fork_context.Pool(2) as pool:
            pool.map(run_turn, range(4))
    """)
    assert len({span.span_id for span in receiver.spans}) == 5 * (3 + 3 + 1 + 4)
    assert process.stderr == ""


@pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)
def test_export_threads_import_only_under_fork_lock(run_script):
    process = run_script("""
        import threading
        from adktrace.tracing.export.fork_lock import fork_lock

        def audit_import(event, arguments):
            thread = threading.current_thread()
            if event == "import" and thread.name.startswith("adktrace") and not fork_lock._lock._is_owned():
                print(arguments[0])

        async def do_work():
            await asyncio.sleep(2.1)

        sys.addaudithook(audit_import)
        create_runner(do_work, TracingMonitor()).run_sync("Go")
    """)
    assert process.stdout == ""


def test_finished_turn_is_sent_without_flush_or_exit_hook(run_script, receiver, tmp_path):
    receiver.respond = lambda signal, body: (tmp_path / "received").touch() or b""
    source = f"""
        run_turn()
        while not os.path.exists({str(tmp_path / "received")!r}):
            time.sleep(0.01)
        os.kill(os.getpid(), {signal.SIGTERM.value})
    """
    run_script(source, status=-signal.SIGTERM)
    assert receiver.wait_for_spans(1)


@pytest.mark.parametrize(
    "statements",
    [
        # A watchdog ends a process whose main thread blocks in a handler, on a full pipe or on anything else.
        "fill_stderr(); threading.Timer(0.1, os._exit, [3]).start(); logging.error('blocks')",
        "logging.lastResort.acquire(); threading.Timer(0, os._exit, [3]).start(); time.sleep(600)",
        # The application itself logs nothing.
        "fill_stderr(); sys.exit(3)",
    ],
    ids=["watchdog and full stderr", "watchdog and locked handler", "normal exit and full stderr"],
)
def test_blocked_logging_does_not_block_exit(run_script, receiver, statements):
    receiver.stop()
    source = f"""
        import contextlib, logging, threading

        def fill_stderr():
            os.dup2(os.pipe()[1], 2)
            os.set_blocking(2, False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(2, bytes(4096))
            os.set_blocking(2, True)

        run_turn()
        {statements}
    """
    run_script(source, status=3)


GEVENT_PREFIX = "from gevent import monkey; monkey.patch_all()"


@pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)
def test_stalled_receiver_blocks_no_greenlet(run_script, receiver, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0")

    def stall_until_released(signal, body):
        (tmp_path / "stalled").touch()
        wait_until((tmp_path / "released").exists)
        return b""

    receiver.respond = stall_until_released
    source = f"""
        run_turn()
        while not os.path.exists({str(tmp_path / "stalled")!r}):
            time.sleep(0.01)
        run_turn()
        open({str(tmp_path / "released")!r}, "w").close()
    """
    process = run_script(source, prefix=GEVENT_PREFIX)
    assert (len(receiver.spans), process.stderr) == (10, "")


def test_forked_gevent_worker_sends_only_its_own_spans(run_script, receiver):
    source = """
        run_turn()
        assert monitor.flush(60)
        run_turn()
        if (child := os.fork()) == 0:
            run_turn()
            time.sleep(0.1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    process = run_script(source, prefix=GEVENT_PREFIX)
    assert (len({span.span_id for span in receiver.spans}), len(receiver.spans), process.stderr) == (15, 15, "")


FORK_COUNT = int(os.environ.get("TEST_FORK_COUNT", "20"))


@pytest.mark.timeout(120 + FORK_COUNT)
def test_repeated_forks_during_export_neither_hang_nor_lose_spans(run_script, receiver):
    """For a soak test, set TEST_FORK_COUNT to 2000."""
    source = f"""
        import signal

        for _ in range({FORK_COUNT}):
            run_turn()
            if (child := os.fork()) == 0:
                signal.alarm(60)
                run_turn()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    process = run_script(source, timeout=100 + FORK_COUNT)
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans) == 10 * FORK_COUNT
    assert process.stderr == ""


def test_fork_during_stalled_request_loses_no_spans(run_script, receiver, tmp_path):
    released = threading.Event()

    def stall_first_request(signal, body):
        if len(receiver.attempts) == 1:
            (tmp_path / "stalled").touch()
            # Only the child can send the request that releases the parent's.
            assert released.wait(60)
        released.set()
        return b""

    receiver.respond = stall_first_request
    process = run_script(f"""
        run_turn()
        while not os.path.exists({str(tmp_path / "stalled")!r}):
            time.sleep(0.01)
        if (child := os.fork()) == 0:
            run_turn()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert (len({span.span_id for span in receiver.spans}), process.stderr) == (10, "")


@pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)
@pytest.mark.parametrize("fault", ["dead", "stalled"])
def test_exit_times_out_and_logs_dropped_spans(run_script, receiver, monkeypatch, fault):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")
    released = threading.Event()
    receiver.respond = lambda signal, body: released.wait(300) and b""
    if fault == "dead":
        receiver.stop()
    try:
        process = run_script("run_turn()")
    finally:
        released.set()
    assert "Dropped 5 spans" in process.stderr
    assert "Traceback" not in process.stderr


def test_uvicorn_sigterm_during_turn_exports_spans(run_script, receiver):
    source = f"""
        import signal, socket, uvicorn

        async def handle_request(scope, receive, send):
            os.kill(os.getpid(), signal.SIGTERM)
            await runner.run("Go")
            await send({{"type": "http.response.start", "status": 204}})
            await send({{"type": "http.response.body"}})

        listener = socket.create_server(("127.0.0.1", {find_free_port()}))
        client = socket.create_connection(listener.getsockname())
        client.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        uvicorn.Server(uvicorn.Config(handle_request, lifespan="off")).run([listener])
    """
    run_script(source, status=-signal.SIGTERM)
    assert format_tree(receiver.spans) == ONE_TOOL_TREE


def test_forked_child_counts_only_its_own_steps(run_script):
    process = run_script("""
        from adktrace import MetricsMonitor
        from prometheus_client import REGISTRY

        def print_turn_count():
            samples = [sample for family in REGISTRY.collect() for sample in family.samples]
            print(sum(sample.value for sample in samples if sample.name == "adktrace_invocations_total"), flush=True)

        runner = create_runner(do_work, MetricsMonitor())
        run_turn()
        print_turn_count()
        run_turn()
        if os.fork() == 0:
            run_turn()
            print_turn_count()
            os._exit(0)
        os.wait()
        print_turn_count()
    """)
    assert process.stdout.split() == ["1.0", "1.0", "2.0"]


@pytest.mark.parametrize("receiver", ["grpc", "http"], indirect=True)
def test_export_does_not_import_grpcio_or_httpx(run_script, receiver):
    run_script("""
        run_turn()
        assert monitor.flush(60)
        assert not {"grpc", "httpx"} & sys.modules.keys()
    """)
    assert format_tree(receiver.spans) == ONE_TOOL_TREE


def test_child_exports_after_application_used_grpcio(run_script, receiver):
    run_script(f"""
        import grpc

        with grpc.insecure_channel("127.0.0.1:{receiver.port}") as channel:
            channel.unary_unary("{GRPC_LOGS_PATH}")(b"", timeout=60)
        del channel
        run_turn()
        assert monitor.flush(60)
        if (child := os.fork()) == 0:
            run_turn()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        run_turn()
    """)
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans) == 15


def test_exit_hooks_can_be_disabled(run_script, receiver, monkeypatch):
    monkeypatch.setenv("ADKTRACE_EXIT_HOOKS", "false")
    run_script("""
        import signal

        originals = os._exit, signal.raise_signal
        run_turn()
        assert (os._exit, signal.raise_signal) == originals
    """)
    assert format_tree(receiver.spans) == ONE_TOOL_TREE


def test_export_works_without_private_suppression_key(run_script, receiver):
    run_script("""
        import importlib
        from opentelemetry import context
        from adktrace.tracing.export import worker

        del context._SUPPRESS_INSTRUMENTATION_KEY
        spec = importlib.util.spec_from_file_location("worker_copy", worker.__file__)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        run_turn()
    """)
    assert format_tree(receiver.spans) == ONE_TOOL_TREE
