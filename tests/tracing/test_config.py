import pytest

from adktrace import TracingMonitor
from adktrace.tracing.config import read_export_config
from tests.tracing.turns import create_runner, do_work


def format_endpoint(endpoint):
    parsed = read_export_config(endpoint).traces_endpoint
    path = parsed.path if parsed.protocol == "http" else ""
    return f"{parsed.protocol}{'s' if parsed.tls else ''}://{parsed.address}{path}"


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        (None, "grpc://localhost:4317"),
        (" sidecar:9000\n", "grpc://sidecar:9000"),
        ("sidecar", "grpc://sidecar:4317"),
        (":4317", "grpc://localhost:4317"),
        ("[::1]:4317", "grpc://[::1]:4317"),
        ("HTTP://Localhost:4317/", "grpc://localhost:4317"),
        ("grpcs://sidecar", "grpcs://sidecar:4317"),
        ("https://otlp.example", "grpcs://otlp.example:443"),
        ("otlp.example:443", "grpcs://otlp.example:443"),
        ("localhost:4318", "http://localhost:4318/v1/traces"),
        ("http://sidecar:9000/v1/traces/", "http://sidecar:9000/v1/traces"),
        ("https://otlp.example/otlp", "https://otlp.example:443/otlp/v1/traces"),
    ],
)
def test_endpoint_forms_are_parsed(monkeypatch, endpoint, expected):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    assert format_endpoint(endpoint) == expected


def test_variables_select_protocol_path_and_tls(monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    assert format_endpoint(None) == "http://localhost:4318/v1/traces"
    assert format_endpoint("http://sidecar:9000") == "http://sidecar:9000/v1/traces"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", '"http://sidecar:9000/ingest"')
    assert format_endpoint(None) == "http://sidecar:9000/ingest"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_INSECURE", "false")
    assert format_endpoint("sidecar:4317") == "grpcs://sidecar:4317"


@pytest.mark.parametrize(("value", "expected_seconds"), [("", 10), ("5000", 5), ("50", 0.05), ("0", 3600)])
def test_timeout_variable_is_in_milliseconds(monkeypatch, value, expected_seconds):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", value)
    assert read_export_config(None).timeout_seconds == expected_seconds


@pytest.mark.parametrize("raw_value", ["ours", '"ours"', " 'ours'\r", "\ufeffours"])
def test_token_is_stripped_of_quotes_whitespace_and_bom(monkeypatch, raw_value):
    monkeypatch.setenv("ADKTRACE_TOKEN", raw_value)
    assert read_export_config("sidecar").traces_endpoint.read_headers() == {"authorization": "Bearer ours"}


def test_token_overrides_authorization_header_only_for_explicit_endpoint(monkeypatch):
    monkeypatch.setenv("ADKTRACE_TOKEN", "ours")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic theirs")
    assert read_export_config(None).traces_endpoint.read_headers() == {"authorization": "Basic theirs"}
    assert read_export_config("sidecar").traces_endpoint.read_headers() == {"authorization": "Bearer ours"}


@pytest.mark.parametrize("endpoint", ["ftp://sidecar", "sidecar:port", "http://", "http://ada:hunter2@sidecar"])
async def test_invalid_endpoint_raises_as_argument_and_is_logged_as_variable(monkeypatch, caplog, endpoint):
    with pytest.raises(ValueError, match="such as localhost:4317"):
        TracingMonitor(endpoint)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
    runner = create_runner(do_work, TracingMonitor())
    assert ((await runner.run("Go")).text, runner.monitor_errors) == ("Done.", 0)
    [record] = caplog.records
    assert "is not an OTLP endpoint" in record.message
    assert "hunter2" not in record.message
