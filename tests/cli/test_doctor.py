import re

from tests.support.jaeger import Jaeger
from tests.support.programs import find_free_port, wait_until
from tests.support.sidecar import SidecarProcess, run_command
from tests.tracing.receiver import Receiver


def run_doctor(url, *flags, env=None):
    """Return the message of each failed hop, and the complete output."""
    result = run_command("doctor", "--url", url, *flags, env=env)
    assert result.stderr == ""
    failures = dict(re.findall(r"^FAIL +(\w+) +(.*)$", result.stdout, re.MULTILINE))
    assert result.returncode == bool(failures)
    return failures, result.stdout


def test_probe_bypasses_sampling_and_creates_no_turn(tmp_path):
    sampling = ("--sample", "0%", "--sample-slow", "1h")
    with Jaeger(tmp_path) as jaeger, SidecarProcess(tmp_path, "--forward", jaeger.forward_url, *sampling) as sidecar:
        failures, output = run_doctor(sidecar.url, "--endpoint", sidecar.endpoint, "--timeout", 60)
        assert failures == {}
        assert [line.split()[1] for line in output.splitlines()][2:] == ["endpoint", "store", "metrics", "forward"]
        assert "(gRPC)" in output
        wait_until(lambda: jaeger.fetch_spans(re.search(r"trace (\w{32})", output)[1]))
        assert sidecar.get("/api/turns")["turns"] == []
        nonzero_metrics = {sample.name for sample in sidecar.scrape_metrics().samples if sample.value}
        assert nonzero_metrics == {"adktrace_sidecar_spans_total", "adktrace_sidecar_forwarded_spans_total"}


def test_endpoint_defaults_to_http_port_of_url(sidecar):
    failures, output = run_doctor(sidecar.url, "--timeout", 60)
    assert failures == {}
    assert f"127.0.0.1:{sidecar.http_port} (HTTP) accepted the probe" in output


def test_closed_port_fails_sidecar_and_endpoint_hops():
    assert run_doctor(f"127.0.0.1:{find_free_port()}")[0].keys() == {"sidecar", "endpoint"}


def test_wrong_otel_variable_fails_endpoint_hop(sidecar):
    port = find_free_port()
    for variables, expected_message in (
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": f"127.0.0.1:{port}"}, f"127.0.0.1:{port} (gRPC) did not accept the probe"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "pigeon"}, "OTEL_EXPORTER_OTLP_PROTOCOL"),
        ({"OTEL_SDK_DISABLED": "true"}, "OTEL_SDK_DISABLED"),
    ):
        failures, _ = run_doctor(sidecar.url, env=variables)
        assert failures.keys() == {"endpoint"}
        assert expected_message in failures["endpoint"]


def test_unrelated_receiver_fails_store_hop(sidecar):
    with Receiver() as receiver:
        failures, _ = run_doctor(sidecar.url, "--endpoint", receiver.endpoint, "--timeout", 1)
    assert failures.keys() == {"store"}


def test_wrong_token_fails_token_and_endpoint_hops(tmp_path):
    with SidecarProcess(tmp_path, token="s3cret") as sidecar:
        failures, output = run_doctor(sidecar.url, "--endpoint", sidecar.endpoint, env={"ADKTRACE_TOKEN": "guess"})
        assert failures.keys() == {"token", "endpoint"}
        assert "guess" not in output
        assert run_doctor(sidecar.url, "--endpoint", sidecar.endpoint, env={"ADKTRACE_TOKEN": "s3cret"})[0] == {}


def test_each_destination_is_reported_separately(tmp_path):
    with Receiver() as accepting, Receiver() as rejecting:
        rejecting.respond = lambda signal, body: "too_large"
        ports = accepting.port, rejecting.port, find_free_port()
        with SidecarProcess(tmp_path, *(f"--forward=grpc://127.0.0.1:{port}" for port in ports)) as sidecar:

            def run_doctor_if_forwarded():
                # Under load, the probe can also time out at the two reachable destinations.
                _, output = run_doctor(sidecar.url, "--timeout", 3)
                return output.count("has not accepted the probe") == 1 and output

            output = wait_until(run_doctor_if_forwarded, 120)
    assert re.search(f"ok +forward .*:{ports[0]} accepted the probe", output)
    assert re.search(f"FAIL +forward .*:{ports[1]} rejects spans", output)
    assert re.search(rf"FAIL +forward .*:{ports[2]} has not accepted .* The backlog is \d+ span.*UNAVAILABLE", output)
