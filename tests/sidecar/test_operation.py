import logging
import resource
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from adktrace.sidecar.process import RateLimitFilter
from tests.sidecar.clients import SPANS_METRIC, capture_grpc_error, export_grpc, post_request, start_upload
from tests.support.programs import find_free_port, is_listening, skip_missing_dependency, wait_until
from tests.support.sidecar import SidecarProcess, run_command
from tests.support.spans import TurnSpans, build_request


def get_startup_error(data, *flags, env=None):
    """Run a sidecar that must fail to start, and return the single line that it prints."""
    result = run_command(
        "sidecar", "--grpc", find_free_port(), "--http", find_free_port(), "--data", data, *flags, env=env
    )
    [line] = result.stderr.splitlines()
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    return line


def build_incompressible_request(rng):
    turn = TurnSpans(rng).add_typical_steps()
    turn.add_tool_call(attributes={"noise": rng.randbytes(50_000).hex()})
    return build_request(turn.spans)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--retension", "7d"], "--retention"),
        (["--retention"], "requires an argument"),
        (["--max-disk", "lots\nof it"], "Cannot use --max-disk"),
        (["--http", "0.0.0.0:4318"], "Set ADKTRACE_TOKEN, or pass --no-auth"),
    ],
)
def test_invalid_flag_prints_one_line_error(tmp_path, flags, expected_message):
    assert expected_message in get_startup_error(tmp_path / "data", *flags)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
def test_port_in_use_error_names_flag(sidecar, tmp_path, flag):
    port = sidecar.grpc_port if flag == "--grpc" else sidecar.http_port
    line = get_startup_error(tmp_path / "data", flag, port)
    assert line == f"adktrace: Port {port} on 127.0.0.1 is in use. Free it, or pass another {flag}."
    assert not (tmp_path / "data").exists()


def test_second_sidecar_on_same_data_directory_fails_to_start(sidecar):
    assert f"Another sidecar is using {sidecar.data}" in get_startup_error(sidecar.data)
    assert sidecar.send(b"").status_code == 200


def test_data_directory_with_newer_format_is_rejected_unmodified(tmp_path):
    (tmp_path / "format").write_text("99\n")
    assert "format 99" in get_startup_error(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["format"]


def test_data_directory_is_accessible_only_to_owner(sidecar):
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (sidecar.data, *sidecar.data.iterdir())} == {0}


def test_counters_and_deduplication_survive_sigkill(tmp_path, rng):
    request = build_request(TurnSpans(rng).add_typical_steps().spans)
    with SidecarProcess(tmp_path) as sidecar:
        export_grpc(sidecar, request)
        before = [sample for sample in sidecar.scrape_metrics().samples if sample.name != SPANS_METRIC]
        export_grpc(sidecar.restart(), request)
        after = sidecar.scrape_metrics()
    assert after.sum_by_label(SPANS_METRIC, "result") == {"accepted": 8, "duplicate": 8}
    assert sorted(map(str, before)) == sorted(str(sample) for sample in after.samples if sample.name != SPANS_METRIC)


def test_configured_limits_are_enforced_and_counters_outlive_retention(tmp_path, rng):
    with SidecarProcess(tmp_path, "--max-disk", "2MiB", "--retention", "2s", "--max-label-values", "3") as sidecar:
        for number in range(5):
            sidecar.send(build_request(TurnSpans(rng, agent=f"clerk{number}").add_typical_steps().spans))
        wait_until(lambda: sidecar.get("/api/turns")["turns"] == [])
        calls = sidecar.scrape_metrics().sum_by_label("adktrace_model_calls_total", "agent")
        assert sum(calls.values()) == 15
        assert len(set(calls) - {"other"}) <= 3
        for _ in range(100):
            sidecar.send(build_incompressible_request(rng))
            assert sum(path.stat().st_size for path in sidecar.data.iterdir()) <= 2 << 20


def test_full_disk_returns_retryable_errors_fails_health_checks_and_recovers(tmp_path, rng):
    if not hasattr(resource, "prlimit"):
        skip_missing_dependency("Linux's prlimit")
    with SidecarProcess(tmp_path) as sidecar, grpc.insecure_channel(sidecar.endpoint) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=300)
        assert next(watch).status == HealthCheckResponse.SERVING
        original_limits = resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (1 << 20, original_limits[1]))
        stored_count = 0
        # At first only the WAL is full, and a checkpoint frees space. A request above the limit always fails.
        for _ in range(40):
            stored_count += post_request(sidecar, build_incompressible_request(rng)).status_code == 200
        oversized_request = b"".join(build_incompressible_request(rng) for _ in range(30))
        wait_until(
            lambda: (
                post_request(sidecar, oversized_request).status_code == 503 and sidecar.http.get("/healthz").is_error
            )
        )
        assert capture_grpc_error(export_grpc, sidecar, oversized_request).code() is grpc.StatusCode.UNAVAILABLE
        assert post_request(sidecar, oversized_request).headers["retry-after"] == "1"
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert sidecar.read_metric(SPANS_METRIC, result="accepted") == 9 * stored_count > 0
        assert len(sidecar.get("/api/turns", limit=100)["turns"]) == stored_count

        resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, original_limits)
        wait_until(lambda: sidecar.http.get("/healthz").is_success)
        assert next(watch).status == HealthCheckResponse.SERVING
        sidecar.send(oversized_request)
        assert sidecar.restart().read_metric("adktrace_model_calls_total") == 3 * (stored_count + 30)
        assert "Traceback" not in sidecar.log


def test_sigterm_completes_active_request_and_returns_503_to_stalled_request(tmp_path, rng):
    request = build_request(TurnSpans(rng).add_typical_steps().spans)
    with SidecarProcess(tmp_path) as sidecar, grpc.insecure_channel(sidecar.endpoint) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        with start_upload(sidecar, len(request), request[:9]) as finishing, start_upload(sidecar, 100) as stalled:
            next(watch)
            sidecar.get("/healthz")
            sidecar.process.terminate()
            wait_until(lambda: not is_listening(sidecar.http_port), interval=0.01)
            finishing.sendall(request[9:])
            assert finishing.recv(100).startswith(b"HTTP/1.1 200")
            assert stalled.recv(100).startswith(b"HTTP/1.1 503")
            assert sidecar.process.wait(50) == 0
        assert "Traceback" not in sidecar.log
        assert sidecar.restart().read_metric(SPANS_METRIC, result="accepted") == 8


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_under_load_preserves_acknowledged_spans(tmp_path, rng, signal_number):
    acknowledged = []

    def send_until_error(send):
        while True:
            turn = TurnSpans(rng).add_typical_steps()
            try:
                send(build_request(turn.spans))
            except grpc.RpcError as error:
                return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
            except httpx.HTTPError as error:
                return isinstance(error, httpx.TransportError) or error.response.status_code == 503
            acknowledged.append(turn.turn_id)

    with SidecarProcess(tmp_path) as sidecar, ThreadPoolExecutor(4) as pool:
        is_retryable_results = pool.map(
            send_until_error, [sidecar.send, lambda request: export_grpc(sidecar, request)] * 2
        )
        try:
            wait_until(lambda: len(acknowledged) > 20, interval=0.01)
        finally:
            sidecar.process.send_signal(signal_number)
        assert sidecar.process.wait(50) == 0
        assert all(is_retryable_results)
        sidecar.restart()
        assert {len(sidecar.get(f"/api/turns/{turn_id}")["spans"]) for turn_id in acknowledged} == {8}
        assert "Traceback" not in sidecar.log


def test_log_output_is_bounded_for_many_invalid_requests(sidecar):
    before = len(sidecar.log)
    for number in range(100):
        post_request(sidecar, b"", {"host": f"{number}.{'x' * 999}.test"})
        with socket.create_connection(("127.0.0.1", sidecar.http_port)) as connection:
            connection.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 400")
    lines = sidecar.log[before:].splitlines()
    assert 0 < len(lines) < 30
    assert max(map(len, lines)) < 300


def test_exception_is_logged_as_one_line_with_source_location():
    try:
        int("x")
    except ValueError as error:
        record = logging.makeLogRecord({"msg": "A request failed.", "exc_info": (ValueError, error, None)})
    assert RateLimitFilter().filter(record)
    [line] = logging.Formatter().format(record).splitlines()
    assert line.startswith("A request failed: ValueError: invalid literal")
    assert "(test_operation.py:" in line


def test_control_characters_are_removed_from_log_messages():
    record = logging.makeLogRecord({"msg": "Refused %s", "args": ("a\nERROR \x1b[2J",)})
    assert RateLimitFilter().filter(record)
    assert record.getMessage() == "Refused a ERROR  [2J"


LOGGING_PROGRAM = """
import logging, sys
from adktrace.sidecar.process import configure_logging

configure_logging(int(sys.argv[1]))
logging.getLogger("httpx").info("library message")
logging.getLogger("adktrace.sidecar").debug("debug message")
try:
    raise ValueError("first\\nERROR forged \\x1b[2J")
except ValueError:
    logging.getLogger("adktrace.sidecar").exception("A request failed.")
"""


@pytest.mark.parametrize(("level", "is_verbose"), [(logging.DEBUG, True), (logging.WARNING, False)])
def test_only_debug_level_logs_tracebacks(level, is_verbose):
    command = [sys.executable, "-c", LOGGING_PROGRAM, str(level)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "A request failed: ValueError: first" in log
    assert ("Traceback (most recent call last)" in log, "debug message" in log) == (is_verbose, is_verbose)
    for unexpected in ("library message", "\nERROR", "\x1b"):
        assert unexpected not in log


def test_log_level_flag_suppresses_lower_levels(tmp_path):
    with SidecarProcess(tmp_path, "--log-level", "error") as sidecar:
        assert post_request(sidecar, b"\xff\xff").status_code == 400
        assert "Rejected" not in sidecar.log
