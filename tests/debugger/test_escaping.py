"""Span data is always escaped, and no value causes an error response."""

import json
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from adktrace.semconv import attributes as names
from adktrace.semconv.live_report import LiveStep
from tests.debugger.helpers import get_past_time_ns, send_live_report, send_turns
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, encode_key_values

MARKUP = "\"'></title></pre></svg><img id=injected src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"
UNTRUSTED_STRINGS = [
    MARKUP,
    "javascript:alert(1)//' OR 1=1; --%00%s/../?a=b&c#d\\",
    "..",
    "\u202eright\nto\x1b[31m left 🦊" + "w" * 300,
]
ATTRIBUTE_NAMES = [value for name, value in vars(names).items() if name.isupper() and isinstance(value, str)]
PRESERVED_ATTRIBUTES = {
    names.STEP,
    names.OUTCOME,
    names.ORIGIN,
    names.ARTIFACT_OPERATION,
    names.ARTIFACT_VERSION,
    names.ARTIFACT_MISSING,
    names.PERMISSION_OUTCOME,
    names.METERED,
    names.TOOL_UNKNOWN,
    names.TRANSLATION,
}


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("escaping")) as process:
        yield process


def build_turn_with_value(rng, value):
    turn = TurnSpans(rng, start_ns=get_past_time_ns(10))
    turn.add_model_call()
    turn.add_tool_call(outcome="error")
    turn.add_permission()
    turn.add_artifact()
    turn.add_artifact("load", start=3, end=4)
    turn.add_root("error")
    overrides = {name: value for name in ATTRIBUTE_NAMES if name not in PRESERVED_ATTRIBUTES}
    if isinstance(value, str):
        part = {"type": "tool_call", "name": value, "arguments": value}
        overrides |= {
            value: value,
            names.CHANGED_KEYS: [value],
            names.STATE_CHANGES: json.dumps({value: {"before": value, "after": [value]}}),
            names.INPUT_MESSAGES: json.dumps([{"role": value, "parts": [part, {"type": "text", "content": value}]}]),
        }
    else:
        del overrides[names.TURN_ID]
    for span in turn.spans:
        preserved = [pair for pair in span.attributes if pair.key not in overrides]
        span.ClearField("attributes")
        span.attributes.extend(preserved + encode_key_values(overrides))
        span.name = span.status.message = str(value)
        error = {f"exception.{field}": value for field in ("type", "message", "stacktrace")}
        span.events.add(name="exception", attributes=encode_key_values(error))
        span.events.add(name=str(value), attributes=encode_key_values({str(value): value}))
    return turn


@pytest.mark.parametrize("text", UNTRUSTED_STRINGS, ids=["markup", "url and sql", "dots", "controls"])
def test_strings_are_escaped_in_every_field_and_link(page, sidecar, rng, text):
    turn = build_turn_with_value(rng, text)
    send_turns(sidecar, turn, service=text)
    ids = {"trace_id": "ab" * 16, "span_id": rng.randbytes(8).hex(), "turn_id": text, "user_id": text}
    send_live_report(
        sidecar, text, 1, LiveStep("task", text, "stalled", 9, **ids, agent=text, location=text), service=text
    )
    page.set_viewport_size({"width": 390, "height": 800})
    escaped = quote(text, safe="")
    pending_urls = [f"/{path}?service={escaped}" for path in ("", "tools", "permissions")]
    pending_urls += [
        "/live",
        f"/artifacts?user={escaped}",
        f"/find?id={escaped}",
        f"/turns?id={escaped}&find={escaped}",
    ]
    visited_paths, links = set(), set()
    while pending_urls:
        url = pending_urls.pop(0)
        assert page.goto(sidecar.url + url).ok, url
        visited_paths.add(url.partition("?")[0])
        assert page.locator("#injected, main script, main img, [style], [onerror]").count() == 0, url
        assert text in page.locator("main").text_content(), url
        assert page.evaluate("document.documentElement.scrollWidth") == 390, url
        hrefs = page.locator("main a").evaluate_all("links => links.map(link => link.getAttribute('href'))")
        # As the browser resolves them, which drops dot segments.
        links.update(page.locator("main a[href]:not(svg *)").evaluate_all("links => links.map(link => link.href)"))
        pending_urls += {
            path: link
            for link in hrefs
            if (path := link.partition("?")[0]) in {"/session", "/artifact"} - visited_paths
        }.values()
    assert {"/session", "/artifact"} <= visited_paths
    for link in links:
        assert link.startswith(f"{sidecar.url}/")
        assert sidecar.http.get(link).status_code == 200, link

    page.goto(f"{sidecar.url}/turns?id={escaped}")
    page.locator(f"#step-{turn.spans[0].span_id.hex()}").click()
    expect(page.locator("#pane .attributes").last).to_contain_text(turn.spans[0].span_id.hex())
    assert page.locator("#pane del").text_content() == json.dumps(text, ensure_ascii=False)
    assert page.locator("#injected").count() == 0
    [summary] = sidecar.get(
        "/api/turns", **dict.fromkeys(["service", "agent", "user", "session", "tool", "model"], text)
    )["turns"]
    assert summary["turn_id"] == text


UNEXPECTED_VALUES = [None, True, -1, 2**63 - 1, float("nan"), b"\xff", [], [[1], {"a": b"b"}], {"parts": 5, "role": []}]
UNEXPECTED_STRINGS = ["a\0b", "[" * 900 + "]" * 900, '[{"parts": [{"type": "tool_call"}, null, 1]}, 2]', "9" * 5000]


@pytest.mark.parametrize("value", UNEXPECTED_VALUES + UNEXPECTED_STRINGS, ids=lambda value: repr(value)[:20])
def test_unexpected_types_and_invalid_timestamps_cause_no_error(sidecar, rng, value):
    turn = build_turn_with_value(rng, value)
    for span in turn.spans[:: rng.choice([1, 2])]:
        span.start_time_unix_nano, span.end_time_unix_nano = (
            rng.choice([0, 1, 2**63 - 2, 2**64 - 1]) for _ in range(2)
        )
    send_turns(sidecar, turn)
    trace = turn.trace_id.hex()
    paths = [
        f"{prefix}/{path}"
        for prefix in ("", "/api")
        for path in ("tools", "permissions", "artifacts", f"turns/{trace}")
    ]
    paths += ["/", "/api/turns", "/api/overview", "/api/denials", f"/api/turns/{trace}/export"]
    paths += [f"/pane?turn={trace}&step={span.span_id.hex()}" for span in turn.spans]
    assert {path: status for path in paths if (status := sidecar.http.get(path).status_code) != 200} == {}
    assert len(sidecar.get(f"/api/turns/{trace}")["spans"]) == len(turn.spans)
