import linecache
import re
import socket
import subprocess
import sys

import httpx
import pytest

from adktrace.cli.demo.command import DEFAULT_TURN_COUNT
from adktrace.cli.demo.scenarios import SCENARIOS
from tests.cli.helpers import EPHEMERAL_PORT_FLAGS, capture_error, capture_json, capture_output, start_demo
from tests.models.server import KEY, MockResponse, ProviderServer
from tests.models.wire import chat
from tests.support.jaeger import Jaeger
from tests.support.programs import find_free_port, require_program, wait_until
from tests.support.sidecar import COMMAND, Metrics, SidecarProcess, build_environment


def fetch_json(demo, path, **query):
    return httpx.get(f"{demo.url}/api/{path}", params=query, trust_env=False, timeout=60).raise_for_status().json()


def test_demo_prints_first_turn_and_next_steps(demo):
    assert len(SCENARIOS) == DEFAULT_TURN_COUNT
    for expected in (
        "The model is scripted",
        "grpc://127.0.0.1:",
        f"adktrace live --url {demo.url}",
        "run_task send_receipt",
    ):
        assert expected in demo.output
    assert re.search(r"├─ execute_tool issue_refund.*\n.*request_permission.*allowed by user", demo.output)
    assert not re.search("WARNING|ERROR|Traceback", demo.output)


def test_demo_metrics_cover_every_event_kind(demo):
    metrics = Metrics(httpx.get(f"{demo.url}/metrics", trust_env=False, timeout=60).text)

    def group_metric(name, label, **labels):
        return metrics.sum_by_label(f"adktrace_{name}", label, **labels)

    assert group_metric("invocations_total", "outcome", origin="turn") == {"ok": 78, "error": 1, "cancelled": 1}
    assert group_metric("invocations_total", "origin") == {"turn": 80, "agent_tool": 19, "task": 4}
    assert group_metric("permission_decisions_total", "decided_by", outcome="denied") == {
        "user": 5,
        "rule": 1,
        "timeout": 1,
    }
    allowed = group_metric("permission_decisions_total", "decided_by", outcome="allowed")
    assert allowed == {"rule": 6, "user": 1, "grant": 1, "sandbox": 2}
    assert group_metric("tool_calls_total", "tool", outcome="error") == {"track_parcel": 3, "look_up_order": 1}
    assert group_metric("model_tokens_total", "kind").keys() == {"plain", "cache_read", "cache_write", "reasoning"}
    assert group_metric("model_cost_usd_total", "model").keys() == {"claude-sonnet-4-5", "gemini-2.5-flash"}
    assert group_metric("model_unpriced_calls_total", "model")["in-house-8b"] == 2
    assert group_metric("model_calls_total", "finish_reason")["length"] == 1
    assert group_metric("model_time_to_first_chunk_seconds_count", "model")["claude-sonnet-4-5"] > 0
    assert group_metric("artifact_operations_total", "operation").keys() == {"save", "load", "list"}
    assert group_metric("artifact_operations_total", "outcome").keys() == {"ok", "missing"}
    assert group_metric("tasks_total", "kind") == {"send_receipt": 2, "agent": 2}


def test_demo_has_each_finding_only_in_its_scenario(demo):
    turns = fetch_json(demo, "turns", limit=100)["turns"]
    assert sorted((finding["kind"], turn["session_id"]) for turn in turns for finding in turn["findings"]) == [
        ("cache_miss", "help-111"),
        ("cache_miss", "help-112"),
        ("context_growth", "terms-144"),
        ("retry_storm", "warranty-108"),
        ("task_failed", "statement-143"),
        ("tool_loop", "voucher-141"),
        ("truncated_output", "warranty-108"),
    ]


def test_artifact_history_links_writer_and_reader_turns(demo):
    turns = [turn["turn_id"] for turn in reversed(fetch_json(demo, "turns", session="repair-103")["turns"])]
    history = fetch_json(demo, "artifact", name="case-notes.md", user="customer-103", session="repair-103")
    newest, oldest = history["versions"]
    assert [oldest["written_by"]["turn_id"], newest["written_by"]["turn_id"], newest["read_by"][0]["turn_id"]] == turns


def test_hanging_turn_reports_its_source_line(demo):
    wait_until(lambda: fetch_json(demo, "live")["steps"])
    _, row = capture_output("live", "--url", demo.url).splitlines()
    file, line = re.search(r"customer-110 +tool check_stock +(.+):(\d+) in check_stock$", row).groups()
    assert "await warehouse_response" in linecache.getline(file, int(line))
    assert [step["step"] for step in capture_json("live", "--url", demo.url)["steps"]] == [
        "invocation",
        "agent",
        "tool",
    ]
    assert re.search(r"check_stock .* in check_stock\n", capture_output("show", row.split()[0], "--url", demo.url))


def test_demo_turns_are_deterministic(demo, sidecar):
    def summarize_turns(turns):
        names = ("session_id", "outcome", "model_calls", "tool_calls", "denials", "input_tokens", "output_tokens")
        return sorted(
            [*(turn[name] for name in names), turn["labels"], [finding["kind"] for finding in turn["findings"]]]
            for turn in turns
            if turn["outcome"] != "running"
        )

    output = capture_output("demo", "--to", sidecar.url, "--turns", DEFAULT_TURN_COUNT + 2, "--exit")
    assert f"debugger at {sidecar.url}/" in output
    second_run = summarize_turns(sidecar.get("/api/turns", service="support-desk", limit=100)["turns"])
    first_run = summarize_turns(fetch_json(demo, "turns", limit=100)["turns"])
    assert [turn for turn in second_run if turn in first_run] == first_run
    assert [turn[0] for turn in second_run if turn not in first_run] == ["delivery-202", "refund-201"]


def test_every_runs_more_turns_and_interrupt_deletes_temporary_data(tmp_path):
    (temp_directory := tmp_path / "temp_directory").mkdir()
    with start_demo(tmp_path, "--turns", "0", "--every", "10ms", env={"TMPDIR": str(temp_directory)}) as demo:
        wait_until(lambda: len(fetch_json(demo, "turns", outcome="ok")["turns"]) >= 2)
        assert list(temp_directory.iterdir())
        assert demo.send_interrupt() == 0
        assert demo.output.endswith("Serving until Ctrl-C.\n")
    assert not list(temp_directory.iterdir())


def test_demo_needs_no_extras_and_ignores_otel_variables(tmp_path):
    extras = ["pydantic_ai", "openai", "anthropic", "sqlalchemy", "obstore", "mcp", "yaml"]
    program = f"import sys; sys.modules.update(dict.fromkeys({extras})); from adktrace.cli.main import main; main()"
    (token_file := tmp_path / "token").write_text("s3cret\n")
    flags = [*EPHEMERAL_PORT_FLAGS, "--turns", "1", "--exit", "--data", tmp_path / "data", "--token-file", token_file]
    environment = build_environment(OTEL_SDK_DISABLED="true", OTEL_SERVICE_NAME="mine", PYTHONIOENCODING="ascii")
    result = subprocess.run([sys.executable, "-c", program, "demo", *flags], capture_output=True, env=environment)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"`- invoke_agent support" in result.stdout
    with SidecarProcess(tmp_path) as sidecar:
        assert [(turn["service"], turn["outcome"]) for turn in sidecar.get("/api/turns")["turns"]] == [
            ("support-desk", "ok")
        ]


def test_exit_waits_until_spans_are_forwarded_to_jaeger(tmp_path):
    with Jaeger(tmp_path) as jaeger:
        flags = ("--forward", jaeger.forward_url, "--forward-rate", "10", "--jaeger-url", jaeger.url)
        output = capture_output("demo", *EPHEMERAL_PORT_FLAGS, "--turns", "1", "--exit", *flags)
        trace_id = re.search(r"/trace/(\w+)", output)[1]
        wait_until(lambda: len(jaeger.fetch_spans(trace_id)) == 16)
        assert "did not yet reach" not in output


def test_unreachable_destination_is_reported_at_exit(tmp_path):
    destination = f"grpc://127.0.0.1:{find_free_port()}"
    with start_demo(tmp_path, "--turns", "1", "--forward", destination) as demo:
        assert demo.send_interrupt() == 0
        assert f"spans did not yet reach {destination}" in demo.output


def test_closed_stdout_causes_no_traceback():
    command = [*COMMAND, "demo", *EPHEMERAL_PORT_FLAGS, "--turns", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=build_environment()) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def create_certificate(directory, name, is_ca_signed):
    def run_openssl(args):
        subprocess.run([require_program("openssl"), *args.split()], cwd=directory, check=True, capture_output=True)

    request_args = "req -x509 -newkey rsa:2048 -nodes"
    run_openssl(f"{request_args} -subj /CN=authority -out ca.pem -keyout ca.key")
    ca_args = "-CA ca.pem -CAkey ca.key" if is_ca_signed else ""
    run_openssl(
        f"{request_args} -subj /CN=sidecar -addext subjectAltName={name} -out cert.pem -keyout cert.key {ca_args}"
    )
    return "--tls-cert", directory / "cert.pem", "--tls-key", directory / "cert.key"


@pytest.mark.parametrize(("name", "is_ca_signed"), [("IP:127.0.0.1", False), ("DNS:localhost", True)])
def test_demo_runs_with_token_and_tls(tmp_path, name, is_ca_signed):
    token = {"ADKTRACE_TOKEN": "s3cret"}
    with start_demo(tmp_path, "--turns", "1", *create_certificate(tmp_path, name, is_ca_signed), env=token) as demo:
        assert "grpcs://" in demo.output
        assert "s3cret" not in demo.output
        assert "OTEL_EXPORTER_OTLP_CERTIFICATE" in capture_error("turns", "--url", demo.url, env=token)
        environment = token | {"OTEL_EXPORTER_OTLP_CERTIFICATE": str(tmp_path / "cert.pem")}
        assert "refund-101" in capture_output("turns", "--url", demo.url, env=environment)


def test_certificate_host_mismatch_is_reported(tmp_path):
    flags = create_certificate(tmp_path, "DNS:traces.example", is_ca_signed=False)
    assert "--tls-cert must be valid now for 127.0.0.1 or localhost" in capture_error(
        "demo", *EPHEMERAL_PORT_FLAGS, *flags
    )


@pytest.mark.parametrize(("flag", "other_flag"), [("--grpc", "--http"), ("--http", "--grpc")])
def test_port_in_use_error_names_the_flag(flag, other_flag):
    with socket.create_server(("127.0.0.1", port := find_free_port())):
        assert re.search(f"Port {port} .* {flag}", capture_error("demo", flag, port, other_flag, "127.0.0.1:0"))


def test_model_option_replaces_scripted_models():
    with ProviderServer(chat) as server:
        lookup = MockResponse(calls=(("call-1", "look_up_order", '{"order_id": "A-1001"}'),))
        server.enqueue(MockResponse(("ready",)), lookup, MockResponse(("It was delivered.",)))
        variables = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
        output = capture_output(
            "demo", *EPHEMERAL_PORT_FLAGS, "--turns", "1", "--exit", "--model", f"openai:{chat.NAME}", env=variables
        )
    assert f"{chat.NAME}: 2 calls, 200 in, 40 out" in output
    assert "execute_tool look_up_order" in output
    assert "scripted" not in output


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (("--model", "anthropic:claude-sonnet-4-5"), "ANTHROPIC_API_KEY"),
        (("--model", "mystery"), "Cannot determine the provider"),
        (("--turns", "-1"), "--turns"),
        (("--every", "soon"), "--every"),
        (("--every", "1s", "--exit"), "Pass one of them"),
        (("--to", f"127.0.0.1:{find_free_port()}"), "Cannot connect to"),
    ],
)
def test_invalid_option_prints_one_line_error(flags, expected_message):
    environment = {"ANTHROPIC_API_KEY": "", "ANTHROPIC_BASE_URL": "", "OPENAI_BASE_URL": ""}
    assert expected_message in capture_error("demo", *EPHEMERAL_PORT_FLAGS, *flags, env=environment)
