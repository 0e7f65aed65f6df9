import os
import subprocess
import sys

import grpc
import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from adktrace.core.tokens import Token, TokenScope
from adktrace.sidecar.auth import get_required_scope
from tests.sidecar.clients import PROTOBUF, capture_grpc_error, export_grpc
from tests.support.programs import require_program, wait_until
from tests.support.sidecar import SidecarProcess, build_environment, run_command
from tests.support.spans import TurnSpans, build_request

SCOPE_NAMES = ["full", "ingest", "read", "metrics"]
ALLOWED_SCOPES = {
    ("POST", "/v1/traces"): {"full", "ingest"},
    ("POST", "/v1/logs"): {"full", "ingest"},
    ("GET", "/metrics"): {"full", "read", "metrics"},
    ("GET", "/"): {"full", "read"},
    ("GET", "/api/turns"): {"full", "read"},
    ("GET", "/api/forwarding"): {"full", "read"},
    ("DELETE", "/api/users/nobody"): {"full"},
}


@pytest.fixture(scope="module")
def token_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tokens")


@pytest.fixture(scope="module")
def shared_sidecar(tmp_path_factory, token_directory):
    reset_tokens(token_directory)
    variables = {f"{scope.value}_FILE": str(token_directory / scope.name.lower()) for scope in TokenScope}
    with SidecarProcess(tmp_path_factory.mktemp("scoped"), env=variables) as sidecar:
        sidecar.http.headers.update(build_headers("full-secret"))
        yield sidecar


@pytest.fixture
def sidecar(shared_sidecar, token_directory):
    reset_tokens(token_directory)
    return shared_sidecar


@pytest.fixture
def client(sidecar):
    with httpx.Client(base_url=sidecar.url, timeout=60, trust_env=False) as client:
        yield client


def reset_tokens(directory):
    for name in SCOPE_NAMES:
        (directory / name).write_text(f"{name}-secret\n")


def build_headers(token):
    return PROTOBUF | {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize("name", SCOPE_NAMES)
def test_token_allows_only_its_scope(sidecar, client, name):
    for (method, path), allowed_scopes in ALLOWED_SCOPES.items():
        response = client.request(method, path, headers=build_headers(f"{name}-secret"))
        assert response.status_code == (200 if name in allowed_scopes else 403), path
    metadata = [("authorization", f"Bearer {name}-secret")]
    if name in ("full", "ingest"):
        export_grpc(sidecar, b"", metadata=metadata)
    else:
        error = capture_grpc_error(export_grpc, sidecar, b"", metadata=metadata)
        assert error.code() is grpc.StatusCode.PERMISSION_DENIED
    assert client.post("/login", data={"token": f"{name}-secret"}).is_redirect == (name in ("full", "read"))
    assert client.delete("/api/users/nobody").status_code == 401


@pytest.mark.parametrize("route", ["POST /api/new", "PUT /metrics", "POST /v1/new", "GET /v1/new", "PATCH /"])
def test_undeclared_route_requires_full_token(route):
    assert get_required_scope(*route.split()) is TokenScope.FULL


def test_one_scoped_token_closes_every_route(tmp_path):
    with SidecarProcess(tmp_path, env={"ADKTRACE_METRICS_TOKEN": "secret"}) as sidecar:
        assert {sidecar.http.request(*route).status_code for route in ALLOWED_SCOPES} == {401}
        assert capture_grpc_error(export_grpc, sidecar, b"").code() is grpc.StatusCode.UNAUTHENTICATED
        assert sidecar.http.get("/healthz").is_success
        assert sidecar.http.get("/metrics", headers=build_headers("secret")).is_success


def test_replaced_file_ends_only_its_token_and_sessions(client, token_directory):
    def get_status(**options):
        return httpx.get(client.base_url.join("/api/turns"), trust_env=False, timeout=60, **options).status_code

    cookies = {name: client.post("/login", data={"token": f"{name}-secret"}).cookies for name in ("full", "read")}
    (token_directory / "read").write_text('"replaced"\n', "utf-8-sig", newline="\r\n")
    assert [get_status(headers=build_headers(token)) for token in ("read-secret", "replaced")] == [401, 200]
    assert [get_status(cookies=cookies[name]) for name in ("read", "full")] == [401, 200]
    (token_directory / "read").write_text("")
    assert [get_status(), get_status(headers=build_headers("replaced"))] == [401, 200]


def test_token_from_pipe_is_read_once():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb"):
        with os.fdopen(write_descriptor, "w") as pipe:
            pipe.write("secret\n")
        token = Token.from_file(f"/dev/fd/{read_descriptor}")
    assert (token.read_value(), token.is_replaceable) == ("secret", False)


def test_logout_revokes_only_its_own_cookie(client):
    cookies = [client.post("/login", data={"token": "read-secret"}).headers["set-cookie"] for _ in range(2)]
    assert client.post("/logout").is_redirect
    assert not client.cookies
    statuses = [client.get("/api/turns", headers={"cookie": cookie.split(";")[0]}).status_code for cookie in cookies]
    assert statuses == [200, 401]


def test_polling_page_asks_again_and_signs_out(sidecar, token_directory):
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=require_program("chromium")) as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.goto(f"{sidecar.url}/live")
        for token in ("read-secret", "replaced"):
            (token_directory / "read").write_text(token)
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()
            page.get_by_role("button", name="Sign out").wait_for()
            page.wait_for_load_state()
            assert page.url == f"{sidecar.url}/live"
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible(timeout=60_000)
        assert page.goto(f"{sidecar.url}/live").status == 401


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_monitor_loses_no_span_during_rotation(sidecar, token_directory, tmp_path, protocol):
    (sender_file := tmp_path / "token").write_text("ingest-secret")
    endpoint = f"grpc://{sidecar.endpoint}" if protocol == "grpc" else f"{sidecar.url}/v1/traces"
    source_code = f"""
import sys
from adktrace import LlmAgent, Runner, TracingMonitor
from adktrace.testing import ScriptedModel, say

agent = LlmAgent("clerk", ScriptedModel([say("a"), say("b")]))
runner = Runner(agent, app_name="shop", monitors=[TracingMonitor(endpoint={endpoint!r})])
for _ in sys.stdin:
    runner.run_sync("Hello", user_id={protocol!r})
"""
    variables = build_environment(ADKTRACE_INGEST_TOKEN_FILE=str(sender_file), ADKTRACE_TOKEN="unused")
    command, log_path = [sys.executable, "-c", source_code], tmp_path / "log"

    def count_turns():
        return len(sidecar.get("/api/turns", user=protocol, outcome="ok")["turns"])

    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stderr=log, text=True) as sender,
    ):
        print(file=sender.stdin, flush=True)
        wait_until(lambda: count_turns() == 1)
        (token_directory / "ingest").write_text("replaced")
        print(file=sender.stdin, flush=True)
        wait_until(lambda: "ADKTRACE_INGEST_TOKEN" in log_path.read_text())
        sender_file.write_text("replaced")
        wait_until(lambda: count_turns() == 2)


def test_commands_send_the_token_that_fits(sidecar, token_directory, tmp_path, rng):
    ingest = {"ADKTRACE_URL": sidecar.url, "ADKTRACE_INGEST_TOKEN": "ingest-secret"}
    both = ingest | {"ADKTRACE_READ_TOKEN_FILE": str(token_directory / "read")}
    (path := tmp_path / "turn.pb").write_bytes(build_request(TurnSpans(rng).add_typical_steps().spans))
    assert "Imported 8 spans" in run_command("import", path, env=ingest).stdout
    assert "Set ADKTRACE_TOKEN or ADKTRACE_READ_TOKEN" in run_command("turns", env=ingest).stderr
    assert run_command("doctor", "--endpoint", sidecar.endpoint, env=both).returncode == 0
