"""The example service, with real workers, PostgreSQL, a sidecar and a browser."""

import json
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.models.server import MockResponse, ProviderServer
from tests.models.wire import chat as chat_completions
from tests.support.postgres import run_postgres
from tests.support.programs import find_free_port, require_program, run_process, wait_until
from tests.support.sidecar import SidecarProcess, build_environment

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "document_assistant"
NOTES = ("notes.txt", b"\xef\xbb\xbfTea is <b>good</b>.", "text/plain")


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("sidecar")) as process:
        yield process


@pytest.fixture(scope="module")
def run_server(sidecar, tmp_path_factory):
    """A context manager that runs uvicorn on a free port. All servers share a database, directory and sidecar."""
    directory = tmp_path_factory.mktemp("service")

    @contextmanager
    def run_server(workers=1, **variables):
        port = find_free_port()
        log = directory / f"{port}.log"
        command = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", EXAMPLE_DIRECTORY, "--port", port]
        options = ["--workers", workers, "--timeout-worker-healthcheck", 120]
        with run_process([*command, *options], log, env=build_environment(**shared_variables | variables)) as process:
            wait_until(lambda: process.poll() is not None or log.read_text().count("startup complete") == workers, 120)
            assert process.poll() is None, log.read_text()
            process.url = f"http://127.0.0.1:{port}"
            wait_until(lambda: "Uvicorn running" in log.read_text())
            yield process
        assert "Traceback" not in log.read_text(), log.read_text()

    with run_postgres() as postgres:
        shared_variables = {
            "DATABASE_URL": postgres.create_database(),
            "ARTIFACTS": str(directory / "documents"),
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{sidecar.endpoint}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "MODEL": "",
        }
        yield run_server


@pytest.fixture(scope="module")
def first_server(run_server):
    with run_server(workers=2) as server:
        yield server


@pytest.fixture(scope="module")
def second_server(run_server):
    with run_server() as server:
        yield server


class ChatClient:
    """One user's chat. Each method takes the server to send the request to."""

    def __init__(self, chat_id=None):
        self.id = chat_id or uuid.uuid4().hex
        self._options = {"headers": {"cookie": f"secret={uuid.uuid4().hex}"}, "timeout": 120, "trust_env": False}

    def send_request(self, server, method, path, **options):
        return httpx.request(method, server.url + path.replace("~", f"/chats/{self.id}"), **self._options, **options)

    @contextmanager
    def stream_message(self, server, text, *files):
        form = {"data": {"text": text}, "files": [("files", file) for file in files]}
        with httpx.stream("POST", f"{server.url}/chats/{self.id}/messages", **self._options, **form) as response:
            yield map(json.loads, response.raise_for_status().iter_lines())

    def send_message(self, server, text, *files):
        with self.stream_message(server, text, *files) as events:
            return list(events)

    def get_status(self, server, field):
        return self.send_request(server, "GET", "~").raise_for_status().json()[field]

    def get_last_message(self, server):
        return self.send_request(server, "GET", "~/messages").raise_for_status().json()[-1]["text"]

    def list_turns(self, sidecar):
        return [turn for turn in sidecar.get("/api/turns", limit=100)["turns"] if turn["session_id"] == self.id]


def test_upload_approval_and_research_work_in_browser(first_server, tmp_path):
    (tmp_path / "notes.txt").write_bytes(NOTES[1])
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page, page_errors = playwright.chromium.launch(executable_path=require_program("chromium")).new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", page_errors.append)
        page.goto(first_server.url)
        expect(page.locator("#model")).to_contain_text("scripted keyword matcher")
        replies = page.locator("#messages .assistant")

        def send_message(text):
            page.get_by_label("Message").fill(text)
            page.get_by_role("button", name="Send").click()

        page.get_by_label("Files").set_input_files(tmp_path / "notes.txt")
        send_message("read")
        expect(replies).to_have_text(["(scripted) It begins: Tea is <b>good</b>."])
        for button_name, reply in [("Deny", "was denied"), ("Allow", "notes.txt is in your library")]:
            send_message("keep")
            expect(page.locator("#approvals")).to_contain_text('call add_to_library with {"name":"notes.txt"}')
            page.get_by_role("button", name=button_name).click()
            expect(replies.last).to_contain_text(reply)
            expect(page.locator("#approvals li")).to_have_count(0)
        send_message("research")
        expect(page.locator("#tasks")).to_have_text("researcher: completed")
        expect(page.locator("#files li")).to_have_text(["notes.txt", "report.md", "user:notes.txt"])
        with page.expect_download() as download:
            page.get_by_role("link", name="report.md").click()
        assert "- notes.txt: 3 words" in download.value.path().read_text()
        send_message("hello")
        expect(replies.last).to_contain_text('"keep" or "research".')
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        reply_texts = replies.all_text_contents()
        page.reload()
        expect(replies).to_have_text(reply_texts)
        assert (len(reply_texts), page_errors, page.locator("#error").text_content()) == (5, [], "")


def test_response_streams_and_session_continues_on_another_worker(first_server, second_server):
    chat = ChatClient()
    events = chat.send_message(first_server, "hello", NOTES, ("photo.bin", b"\xff\xd8"))
    chunks = [event["text"] for event in events if event["partial"]]
    assert (len(chunks) > 5, "".join(chunks)) == (True, events[-1]["text"])
    assert chat.send_message(second_server, "read notes.txt")[-1]["text"] == "(scripted) It begins: Tea is <b>good</b>."
    assert "That failed" in chat.send_message(second_server, "read photo.bin")[-1]["text"]
    assert chat.send_request(second_server, "GET", "~/file?name=notes.txt").content == NOTES[1]
    too_large = {"data": {"text": "read"}, "files": {"files": ("large.txt", b"x" * 10_000_001)}}
    assert chat.send_request(second_server, "POST", "~/messages", **too_large).status_code == 413


def test_keyword_applies_to_the_mentioned_or_latest_upload(second_server):
    chat = ChatClient()
    for text, files, expected in [
        ("read", [("a.txt", b"first")], "first"),
        ("read", [("data.txt", b"second")], "second"),
        ("read", [], "second"),
        ("read a.txt", [], "first"),
        ("read data.txt", [], "second"),
    ]:
        assert chat.send_message(second_server, text, *files)[-1]["text"] == f"(scripted) It begins: {expected}"


def test_only_owner_answers_approval_through_another_worker(first_server, second_server, sidecar):
    chat = ChatClient()
    other_user = ChatClient(chat.id)
    chat.send_message(first_server, "keep", NOTES)
    [request] = chat.get_status(second_server, "approvals")
    assert (request["action"], request["args"]) == ("call add_to_library", {"name": "notes.txt"})
    assert other_user.get_status(second_server, "approvals") == other_user.get_status(second_server, "files") == []
    status_codes = [
        user.send_request(second_server, "POST", f"~/approvals/{request['id']}", json={"allow": True}).status_code
        for user in (other_user, chat, chat)
    ]
    assert status_codes == [404, 204, 404]
    assert chat.get_last_message(first_server) == "(scripted) notes.txt is in your library."
    assert chat.get_status(second_server, "files") == ["notes.txt", "user:notes.txt"]

    def list_turn_counts():
        fields = ("outcome", "model_calls", "tool_calls", "tool_errors")
        return [tuple(turn[field] for field in fields) for turn in chat.list_turns(sidecar)]

    # Each worker exports its own part of the turn, so the parts arrive in any order.
    wait_until(lambda: list_turn_counts() == [("ok", 3, 2, 0)])
    wait_until(lambda: sidecar.read_metric("adktrace_permission_decisions_total", outcome="allowed", decided_by="user"))


def test_disconnect_cancels_turn_and_releases_session(first_server, second_server, sidecar):
    chat = ChatClient()
    with chat.stream_message(second_server, "hello", NOTES) as events:
        next(events)
    assert "It begins" in chat.send_message(first_server, "read")[-1]["text"]
    wait_until(lambda: "cancelled" in [turn["outcome"] for turn in chat.list_turns(sidecar)])


def test_model_variable_selects_provider_model(run_server):
    chat = ChatClient()
    with ProviderServer(chat_completions) as provider:
        provider.enqueue(
            MockResponse(calls=[("1", "read_document", '{"name": "notes.txt"}')]), MockResponse(("It praises ", "tea."))
        )
        provider.enqueue(provider.build_error(401))
        with run_server(MODEL="local-model", OPENAI_BASE_URL=provider.url, OPENAI_API_KEY="") as server:
            assert chat.send_message(server, "What is it about?", NOTES)[-1]["text"] == "It praises tea."
            assert "401" in chat.send_message(server, "And?")[-1]["error"]
    assert "Tea is <b>good</b>." in provider.received[1].body["messages"][-1]["content"]


def build_many_files():
    """Return enough files to occupy the researcher for about 45 seconds."""
    return [(f"{number}.txt", b"x") for number in range(90)]


def test_only_owner_cancels_task_through_another_worker(first_server, second_server):
    chat = ChatClient()
    chat.send_message(first_server, "research", *build_many_files())
    [task] = chat.get_status(second_server, "tasks")
    assert [
        user.send_request(second_server, "DELETE", f"/tasks/{task['id']}").status_code for user in (ChatClient(), chat)
    ] == [404, 204]
    wait_until(lambda: chat.get_status(first_server, "tasks")[0]["status"] == "cancelled")


def test_killed_worker_interrupts_its_task_and_retains_its_approval(run_server, second_server):
    chat = ChatClient()
    with run_server() as server:
        chat.send_message(server, "research", *build_many_files())
        chat.send_message(server, "keep")
        server.kill()
    wait_until(lambda: chat.get_status(second_server, "tasks")[0]["status"] == "interrupted")
    assert chat.send_message(second_server, "read")[-1]["text"] == "(scripted) It begins: x"
    [request] = chat.get_status(second_server, "approvals")
    chat.send_request(second_server, "POST", f"~/approvals/{request['id']}", json={"allow": True}).raise_for_status()
    assert chat.get_last_message(second_server) == "(scripted) 89.txt is in your library."


def test_terminated_worker_exports_remaining_spans(run_server, sidecar):
    chat = ChatClient()
    with run_server() as server, chat.stream_message(server, "hello") as events:
        next(events)
        server.terminate()
        assert list(events)[-1]["text"].endswith('"research".')
        server.wait()
    wait_until(lambda: [turn["outcome"] for turn in chat.list_turns(sidecar)] == ["ok"])
