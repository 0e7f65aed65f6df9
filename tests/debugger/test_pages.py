"""Browser tests of keyboard navigation, themes, large turns, live updates, the welcome page and login."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from adktrace.semconv.live_report import LiveStep
from tests.debugger.helpers import get_past_time_ns, send_live_report, send_turns
from tests.support.sidecar import SidecarProcess, build_environment
from tests.support.spans import TurnSpans

TOKEN = "correct horse battery staple"


def get_selected_row(page):
    return page.get_by_role("treeitem", selected=True)


def get_pane_title(page):
    return page.locator("#pane h2")


def build_nested_turn(rng, **options):
    turn = TurnSpans(rng, **options)
    agent = turn.add_step("agent", "invoke_agent clerk", start=1, end=90).span_id
    turn.add_model_call(parent=agent, start=2, end=10)
    turn.add_tool_call("broken", {"error.type": "KeyError"}, outcome="error", parent=agent, start=11, end=20)
    turn.add_tool_call("fine", parent=agent, start=21, end=30)
    turn.add_root()
    return turn


def test_first_failed_step_is_highlighted_and_selected(page, sidecar, rng):
    turn = build_nested_turn(rng)
    send_turns(sidecar, turn)
    page.goto(f"{sidecar.url}/turns/{turn.turn_id}")
    expect(get_selected_row(page)).to_contain_text("broken")
    expect(get_selected_row(page).locator(".name")).to_have_css("color", "rgb(191, 42, 32)")
    expect(page.locator("#pane")).to_contain_text("KeyError")
    expect(page.locator("#pane")).to_contain_text("TracingMonitor(capture_content=True)")
    timeline, bar = (
        get_selected_row(page).locator(selector).bounding_box() for selector in (".timeline", ".timeline rect")
    )
    assert ((bar["x"] - timeline["x"]) / timeline["width"], bar["width"] / timeline["width"]) == pytest.approx(
        (0.11, 0.09), abs=0.01
    )
    jaeger = page.get_by_role("link", name="Open in Jaeger")
    expect(jaeger).to_have_attribute("href", f"http://127.0.0.1:16686/trace/{turn.trace_id.hex()}")


def test_keyboard_shortcuts_search_and_navigate_steps(page, sidecar, rng):
    send_turns(
        sidecar,
        build_nested_turn(rng, user="jk12", start_ns=get_past_time_ns(9)),
        TurnSpans(rng, user="jk12").add_typical_steps(),
    )
    page.goto(f"{sidecar.url}/live")
    page.keyboard.type("/jk12\n")
    page.wait_for_url("**/?user=jk12")
    page.keyboard.type("jjkj\n")
    page.wait_for_url("**/turns/*")
    for key, title in [
        ("j", "execute_tool fine"),
        ("ArrowUp", "execute_tool broken"),
        ("ArrowLeft", "invoke_agent clerk"),
        ("End", "execute_tool fine"),
        ("Home", "invoke_runner clerk"),
        ("ArrowRight", "invoke_agent clerk"),
    ]:
        page.keyboard.press(key)
        expect(get_pane_title(page)).to_have_text(title)
        expect(get_selected_row(page)).to_be_focused()
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("treeitem")).to_have_count(5)

    page.goto(page.url)
    expect(get_pane_title(page)).to_have_text("invoke_agent clerk")
    page.keyboard.press("2")
    page.wait_for_url("**/tools")


def test_large_turn_opens_at_its_failure_and_is_searchable(page, sidecar, rng):
    turn = TurnSpans(rng, start_ns=get_past_time_ns(60))
    for index in range(9999):
        turn.add_tool_call("step", outcome="error" if index == 7000 else "ok", start=index, end=index + 1)
    turn.spans[9000].name = "execute_tool needle"
    turn.add_root(end=10_000)
    send_turns(sidecar, turn, service="large")
    page.goto(f"{sidecar.url}/turns/{turn.turn_id}")
    expect(get_selected_row(page)).to_have_id(f"step-{turn.spans[7000].span_id.hex()}")
    expect(get_selected_row(page)).to_be_in_viewport()
    expect(page.get_by_role("treeitem")).to_have_count(250)
    page.get_by_role("link", name="Last").click()
    expect(page.get_by_role("treeitem").last).to_have_id(f"step-{turn.spans[9998].span_id.hex()}")
    page.get_by_label("Filter steps").fill("Needle")
    page.keyboard.press("Enter")
    expect(page.get_by_role("treeitem")).to_contain_text(["invoke_runner", "needle"])
    expect(get_pane_title(page)).to_have_text("execute_tool needle")


def test_live_page_and_running_turn_refresh_automatically(page, sidecar, rng):
    turn = TurnSpans(rng, start_ns=get_past_time_ns(5))
    page.goto(f"{sidecar.url}/live")
    ids = {"trace_id": turn.trace_id.hex(), "turn_id": turn.turn_id}
    root = LiveStep("invocation", "clerk", "running", 5, span_id=turn.root_id.hex(), **ids)
    tool = LiveStep(
        "tool", "wait", "stalled", 4, span_id="1" * 16, parent_span_id=root.span_id, location="a.py:7 in f", **ids
    )
    send_live_report(sidecar, "process", 1, root, tool)
    expect(page.locator("tbody tr")).to_contain_text(["a.py:7 in f"])
    assert [step["location"] for step in sidecar.get("/api/live")["steps"]] == ["", "a.py:7 in f"]
    page.get_by_role("link", name="wait").click()
    expect(page.locator("#pane")).to_contain_text("a.py:7 in f")

    turn.add_tool_call("wait").span_id = bytes.fromhex(tool.span_id)
    turn.add_root()
    send_turns(sidecar, turn)
    send_live_report(sidecar, "process", 2)
    expect(page.locator(".heading .badge")).to_have_text("ok")
    expect(get_pane_title(page)).to_have_text("execute_tool wait")


def test_theme_follows_system_until_toggled(page, sidecar):
    light, dark = "rgb(245, 246, 248)", "rgb(15, 18, 22)"
    page.emulate_media(color_scheme="dark")
    page.goto(f"{sidecar.url}/tools")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="light and dark").click()
    page.goto(f"{sidecar.url}/live")
    expect(page.locator("body")).to_have_css("background-color", light)


def test_login_persists_and_welcome_page_snippet_sends_a_turn(page, tmp_path):
    with SidecarProcess(tmp_path, token=TOKEN) as sidecar:
        for path in ("/api/turns", "/api/openapi.json", "/pane?turn=a&step=b", "/find?id=a", "/static/page.js"):
            assert page.request.get(sidecar.url + path).status == 401
        page.goto(f"{sidecar.url}/tools?since=1h")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("Tools")
        expect(page).to_have_url(re.compile(r"/tools\?since=1h$"))

        page.get_by_role("link", name="Turns").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("No turns yet")
        assert TOKEN not in page.content()
        source_code = page.locator("pre").first.inner_text()
        subprocess.run(
            [sys.executable, "-c", source_code], env=build_environment(ADKTRACE_TOKEN=TOKEN), check=True, timeout=120
        )
        expect(page.get_by_role("region", name="Turns")).to_contain_text("greeter")

        page.get_by_role("link", name="Live").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Live")
    expect(page.get_by_role("status")).to_contain_text("out of date")
