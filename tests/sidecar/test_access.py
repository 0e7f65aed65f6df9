import subprocess

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from playwright.sync_api import sync_playwright

from adktrace.core.tokens import Token, TokenScope
from adktrace.sidecar import auth
from tests.sidecar.clients import JSON, PROTOBUF, capture_grpc_error, export_grpc, post_request
from tests.support.programs import require_program
from tests.support.sidecar import SidecarProcess, run_command
from tests.support.spans import TurnSpans, build_request

TOKEN = "correct-horse-battery"
BEARER = ("authorization", f"Bearer {TOKEN}")
READ_PATHS = ["/", "/metrics", "/api/turns", "/api/live", "/api/openapi.json", "/turns/1", "/healthz/x", "/nowhere"]


@pytest.fixture(scope="module")
def protected_sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("locked"), token=f"{TOKEN}\r\n") as sidecar:
        yield sidecar


@pytest.fixture
def anonymous_client(protected_sidecar):
    with httpx.Client(base_url=protected_sidecar.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:80", "127.0.0.1:9", "[::1]:4318", "traces.example.TEST:443"])
def test_allowed_host_is_served(sidecar, host):
    assert sidecar.http.get("/metrics", headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["other.test", "localhost.other.test", "127.0.0.1.other.test", "other.test@localhost", "localhost/x", "["]
)
def test_unknown_host_can_access_only_healthz(sidecar, host):
    for path in READ_PATHS:
        response = sidecar.http.get(path, headers={"host": host})
        assert response.status_code == 403
        assert "--allow-host" in response.json()["detail"]
    assert post_request(sidecar, b"", PROTOBUF | {"host": host}).status_code == 403
    assert sidecar.http.get("/healthz", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("origin", ["https://other.test", "http://127.0.0.1:1", "null"])
def test_cross_origin_requests_can_neither_write_nor_read(sidecar, origin):
    preflight = sidecar.http.options("/v1/traces", headers={"origin": origin, "access-control-request-method": "POST"})
    write_response = post_request(sidecar, b"{}", JSON | {"origin": origin})
    read_response = sidecar.http.get("/api/turns", headers={"origin": origin})
    assert (preflight.status_code, write_response.status_code) == (403, 403)
    assert not [
        name
        for response in (preflight, write_response, read_response)
        for name in response.headers
        if name.startswith("access-control")
    ]


@pytest.mark.parametrize("path", READ_PATHS)
def test_every_response_has_security_headers(sidecar, anonymous_client, path):
    for response in (sidecar.http.get(path), anonymous_client.get(path)):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["cross-origin-resource-policy"] == "same-origin"


@pytest.mark.parametrize(
    "authorization", [None, "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN]
)
def test_invalid_token_can_access_only_healthz(protected_sidecar, anonymous_client, rng, authorization):
    headers = {"authorization": authorization} if authorization else {}
    turn = TurnSpans(rng).add_typical_steps()
    request = build_request(turn.spans)
    assert {anonymous_client.get(path, headers=headers).status_code for path in READ_PATHS} == {401}
    for path in ("/v1/traces", "/v1/logs"):
        assert anonymous_client.post(path, content=request, headers=PROTOBUF | headers).status_code == 401
    metadata = tuple(headers.items())
    assert (
        capture_grpc_error(export_grpc, protected_sidecar, request, metadata=metadata).code()
        is grpc.StatusCode.UNAUTHENTICATED
    )
    with grpc.insecure_channel(protected_sidecar.endpoint) as channel:
        error = capture_grpc_error(HealthStub(channel).Check, HealthCheckRequest(), metadata=metadata)
        assert error.code() is grpc.StatusCode.UNAUTHENTICATED
    assert anonymous_client.get("/healthz").status_code == 200
    assert protected_sidecar.http.get(f"/api/turns/{turn.turn_id}").status_code == 404
    assert "Rejected" in protected_sidecar.log
    assert TOKEN[:-1] not in protected_sidecar.log


def test_valid_token_authorizes_both_ports_with_any_host(protected_sidecar, anonymous_client, rng):
    turn = TurnSpans(rng).add_typical_steps()
    export_grpc(protected_sidecar, build_request(turn.spans), metadata=[BEARER])
    headers = {"authorization": f"bearer  {TOKEN}", "host": "other.test"}
    assert anonymous_client.get(f"/api/turns/{turn.turn_id}", headers=headers).json()["input_tokens"] == 300


def test_browser_login_redirects_to_requested_page(protected_sidecar):
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=require_program("chromium")) as browser,
    ):
        page, messages = browser.new_page(), []
        page.set_default_timeout(120_000)
        page.on("console", lambda message: messages.append(message.text))
        page.goto(f"{protected_sidecar.url}/?user=ada")
        page.get_by_label("Token").fill("wrong")
        page.get_by_role("button").click()
        assert page.get_by_role("alert").inner_text() == "The token is invalid."
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button").click()
        page.wait_for_url(f"{protected_sidecar.url}/?user=ada")
        [cookie] = page.context.cookies()
        assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
        assert page.goto(f"{protected_sidecar.url}/api/turns").status == 200
        assert not [text for text in messages if "Content Security Policy" in text]


def test_session_cookie_grants_only_read_access(anonymous_client):
    assert TOKEN not in anonymous_client.post("/login", data={"token": TOKEN}).headers["set-cookie"]
    assert anonymous_client.get("/api/turns").status_code == 200
    assert anonymous_client.post("/v1/traces", headers=PROTOBUF).status_code == 401


@pytest.mark.parametrize("target", ["//other.test", "/\\other.test", "https://other.test", "/\t/other.test", "/login"])
def test_login_does_not_redirect_to_another_site(anonymous_client, target):
    assert anonymous_client.post("/login", data={"token": TOKEN, "next": target}).headers["location"] == "/"


def test_login_form_escapes_redirect_target(anonymous_client):
    assert "<b>" not in anonymous_client.post("/login", data={"token": "wrong", "next": '/"><b>'}).text


def create_authenticator(token):
    return auth.Authenticator({TokenScope.FULL: Token.from_text(token)})


def test_session_cookie_is_rejected_if_altered_expired_or_for_another_token(monkeypatch):
    authenticator = create_authenticator(TOKEN)
    assert authenticator.is_valid_session_cookie(cookie := authenticator.create_session_cookie(TOKEN))
    assert not create_authenticator("another").is_valid_session_cookie(cookie)
    assert not any(map(authenticator.is_valid_session_cookie, ["", ".", "é.é", f"9{cookie}", cookie[:-1]]))
    monkeypatch.setattr(auth, "SESSION_COOKIE_SECONDS", -1)
    assert not authenticator.is_valid_session_cookie(authenticator.create_session_cookie(TOKEN))


def test_tls_applies_to_both_ports(tmp_path, rng):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    # Key and certificate in one file, as an editor on Windows saves it.
    combined_file = tmp_path / "both.pem"
    combined_file.write_text(key.read_text() + certificate.read_text(), "utf-8-sig", newline="\r\n")
    for flags in (["--tls-cert", certificate, "--tls-key", key], ["--tls-cert", combined_file]):
        with SidecarProcess(tmp_path, *flags, token=TOKEN, trust=certificate) as sidecar:
            turn = TurnSpans(rng).add_typical_steps()
            export_grpc(sidecar, build_request(turn.spans), credentials, metadata=[BEARER])
            assert sidecar.get(f"/api/turns/{turn.turn_id}")["model_calls"] == 3
            assert "Secure" in sidecar.http.post("/login", data={"token": TOKEN}).headers["set-cookie"]
            assert (
                capture_grpc_error(export_grpc, sidecar, b"", metadata=[BEARER]).code() is grpc.StatusCode.UNAVAILABLE
            )
            with pytest.raises(httpx.TransportError):
                sidecar.http.get(f"http://127.0.0.1:{sidecar.http_port}/healthz")
            assert "Traceback" not in sidecar.log
    result = run_command("sidecar", "--tls-cert", certificate, "--grpc", "0", "--http", "0", "--data", tmp_path)
    assert result.stderr.startswith("adktrace: Cannot use --tls-cert and --tls-key.")
