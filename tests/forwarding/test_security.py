"""Headers, TLS, and redaction of credentials in the log."""

import subprocess
from base64 import b64encode

import pytest

from adktrace.sidecar.errors import StartupError
from tests.forwarding.harness import build_turn_spans, get_backlog_size, open_forwarding_store, wait_for_results
from tests.forwarding.receiver import ErrorResponse, Receiver
from tests.storage.helpers import write_spans
from tests.support.jaeger import Jaeger
from tests.support.programs import require_program, wait_until
from tests.support.sidecar import SidecarProcess


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A PEM file with a certificate and its key."""
    file = tmp_path_factory.mktemp("tls") / "both.pem"
    options = ["-newkey", "rsa:2048", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    process = subprocess.run(
        [require_program("openssl"), "req", "-x509", "-nodes", *options], check=True, capture_output=True
    )
    file.write_bytes(process.stdout)
    return file


@pytest.fixture(params=["grpc", "http"])
def tls_receiver(request, certificate):
    with Receiver(request.param, certificate) as receiver:
        yield receiver


def test_headers_apply_per_destination(tmp_path, receiver, rng):
    with Receiver(receiver.protocol) as other:
        headers = ["X-Team=blue", f"{receiver.url.partition('//')[2]}@Authorization=Bearer abc"]
        with open_forwarding_store(
            tmp_path, receiver.url, other.url.replace("//", "//ada:p%40ss@"), forward_header=headers
        ) as store:
            write_spans(store, build_turn_spans(rng, 1))
            assert wait_for_results(store) == wait_for_results(store, 1) == {"sent": 8}
    assert receiver.requests[0].headers.items() >= {"x-team": "blue", "authorization": "Bearer abc"}.items()
    basic = f"Basic {b64encode(b'ada:p@ss').decode()}"
    assert other.requests[0].headers.items() >= {"x-team": "blue", "authorization": basic}.items()


def test_echoed_key_is_masked_in_log(tmp_path, receiver, rng, caplog):
    receiver.respond = lambda spans: ErrorResponse("UNAUTHENTICATED", 401, "the key hunter2hunter2 is unknown")
    with open_forwarding_store(tmp_path, receiver.url, forward_header=["authorization=Bearer hunter2hunter2"]) as store:
        write_spans(store, build_turn_spans(rng, 1))
        wait_until(lambda: "the key *** is unknown. Check its credentials" in caplog.text)
    assert "hunter2" not in caplog.text


def test_tls_requires_trusted_certificate(tmp_path, tls_receiver, certificate, rng, caplog):
    with open_forwarding_store(tmp_path, tls_receiver.url) as store:
        write_spans(store, build_turn_spans(rng, 1))
        wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        assert (get_backlog_size(store), tls_receiver.requests) == (8, [])
    ca_file = tmp_path / "ca.pem"
    ca_file.write_text(f"# Café\n{certificate.read_text()}", "utf-8-sig", newline="\r\n")
    with open_forwarding_store(tmp_path, tls_receiver.url, forward_ca=str(ca_file)) as store:
        assert wait_for_results(store) == {"sent": 8}
    assert len(tls_receiver.spans) == 8


def test_ca_file_without_certificates_raises_startup_error(tmp_path, tls_receiver):
    (tmp_path / "ca.pem").write_text("not a certificate")
    with (
        pytest.raises(StartupError, match=r"--forward-ca .* PEM"),
        open_forwarding_store(tmp_path, tls_receiver.url, forward_ca=str(tmp_path / "ca.pem")),
    ):
        pass


def test_jaeger_accepts_spans_over_tls(tmp_path, certificate, rng):
    flags = [f"--collector.grpc.tls.{flag}" for flag in ("enabled", f"cert={certificate}", f"key={certificate}")]
    spans = build_turn_spans(rng, 1)
    with Jaeger(tmp_path / "jaeger", flags=flags) as jaeger:
        url = jaeger.forward_url.replace("jaeger:", "jaegers:")
        with open_forwarding_store(tmp_path, url, forward_ca=str(certificate)) as store:
            write_spans(store, spans)
            wait_until(lambda: len(jaeger.fetch_spans(spans[0].trace_id.hex())) == 8)


def test_corrected_token_delivers_backlog_to_another_sidecar(tmp_path, rng, caplog):
    with SidecarProcess(tmp_path / "remote", token="the-right-token") as remote:
        urls = f"grpc://{remote.endpoint}", remote.url
        with open_forwarding_store(tmp_path, *urls, forward_header=["authorization=Bearer a-wrong-token"]) as store:
            write_spans(store, build_turn_spans(rng, 2))
            wait_until(lambda: caplog.text.count("Check its credentials") == 2)
        with open_forwarding_store(tmp_path, *urls, forward_header=["authorization=Bearer the-right-token"]) as store:
            assert wait_for_results(store) == wait_for_results(store, 1) == {"sent": 16}
        assert remote.scrape_metrics().sum_by_label("adktrace_sidecar_spans_total", "result") == {
            "accepted": 16,
            "duplicate": 16,
        }


def test_plaintext_request_to_tls_port_loses_no_spans(tmp_path, certificate, rng, caplog):
    flags = [f"--query.http.tls.{flag}" for flag in ("enabled", f"cert={certificate}", f"key={certificate}")]
    with Jaeger(tmp_path / "jaeger", flags=flags) as jaeger, open_forwarding_store(tmp_path, jaeger.url) as store:
        write_spans(store, build_turn_spans(rng, 1))
        wait_until(lambda: "wait on disk" in caplog.text or not get_backlog_size(store))
        assert get_backlog_size(store) == 8
