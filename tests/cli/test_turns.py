import json
import random
import re
import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest

from tests.cli.helpers import capture_error, capture_json, capture_output, run_in_terminal, strip_colors
from tests.support.programs import find_free_port
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, build_request

CONTROL_SEQUENCES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\n\u202e[bold red]x[/bold red]:smile:"


@pytest.mark.parametrize(
    ("flags", "sessions"),
    [
        (("--user", "customer-106"), {"statement-106", "language-106", "hours-106"}),
        (("--tool", "track_parcel", "--session", "delivery-104"), {"delivery-104"}),
        (("--outcome", " Error", "--since", "1d", "--service", "support-desk"), {"warranty-108"}),
        (("--model", "in-house-8b", "--agent", "support"), {"statement-106", "statement-143"}),
        (("--min-duration", "1500ms", "--tool", "find_invoices"), {"invoices-102"}),
        (("--min-duration", "1d"), set()),
        (("--until", "1d"), set()),
    ],
)
def test_filters_select_matching_turns(demo, flags, sessions):
    assert {turn["session_id"] for turn in capture_json("turns", "--url", demo.url, *flags)["turns"]} == sessions


def test_totals_mark_unpriced_calls(demo):
    output = capture_output("turns", "--url", demo.url, "--session", "statement-106")
    assert re.search(r"ok +support +customer-106 +statement-106 .* 5,580 +\$0\.0091\+ .*prompt:\w+.*\n", output)
    assert "1 turn, 0 failed, 5,480 in, 100 out, $0.0091 + unpriced" in output
    assert "in-house-8b: 2 calls, 1,540 in, 50 out, unpriced" in output


def test_totals_mark_unreported_tokens(demo):
    usage = capture_json("breakdown", "--by", "service", "--url", demo.url)["groups"][0]
    assert usage["input_tokens"] is None
    input_tokens, output_tokens = usage["reported_input_tokens"], usage["reported_output_tokens"]
    assert f"{input_tokens:,}+ in, {output_tokens:,}+ out" in capture_output("turns", "--url", demo.url)
    assert f"{input_tokens:,}+" in capture_output("breakdown", "--by", "service", "--url", demo.url)


def test_narrow_terminal_drops_columns_and_keeps_full_ids(demo):
    header, row, *_ = strip_colors(run_in_terminal("turns", "--url", demo.url, "-n", 1, columns=80)).splitlines()
    assert len(row) <= 80
    assert re.match(r"\w{32} ", row)
    assert "Cost" in header


def test_limit_and_cursor_span_multiple_pages(sidecar):
    rng = random.Random(1)
    turns = [TurnSpans(rng, user="paged", start_ns=time.time_ns() - number * 10**9) for number in range(1003)]
    sidecar.send(build_request([turn.add_root() for turn in turns]))
    args = ("turns", "--url", sidecar.url, "--user", "paged")
    first = capture_json(*args, "--limit", 1002)
    rest = capture_json(*args, "--cursor", first["next"])
    assert [turn["turn_id"] for turn in first["turns"] + rest["turns"]] == [turn.turn_id for turn in turns]
    assert rest["next"] is None


def test_times_are_parsed_and_printed_in_local_timezone(sidecar):
    turn = TurnSpans(random.Random(2), "local", start_ns=int(datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()) * 10**9)
    sidecar.send(build_request(turn.add_typical_steps().spans))
    period = ("--since", "2026-03-01 20:59", "--until", "2026-03-01T12:01Z")
    assert "2026-03-01 21:00:00" in capture_output("turns", "--url", sidecar.url, *period, env={"TZ": "JST-9"})


def test_filters_accept_printed_times_and_pasted_ids(sidecar):
    start_ns = int(datetime(2026, 4, 1, 12, tzinfo=UTC).timestamp()) * 10**9
    turn = TurnSpans(random.Random("pasted"), start_ns=start_ns).add_typical_steps()
    sidecar.send(build_request(turn.spans))
    filters = ("--since", "Apr 1 2026, 21:00:00", "--until", "now", "--session", f" …{turn.session[-8:]}")
    assert turn.turn_id in capture_output("turns", "--url", sidecar.url, *filters, env={"TZ": "JST-9"})


def test_show_accepts_any_id_or_url_and_prints_api_json(sidecar):
    turn = TurnSpans(random.Random(3)).add_typical_steps()
    sidecar.send(build_request(turn.spans))
    link = f"{sidecar.url}/turns/{turn.turn_id}?span=1"
    for id_or_url in (turn.invocation_id, f" {turn.trace_id.hex().upper()}\n", turn.turn_id[:12], link):
        assert capture_json("show", id_or_url, "--url", sidecar.url) == sidecar.get(f"/api/turns/{turn.turn_id}")


def test_show_prints_step_details_and_failures(demo):
    def show_first_turn(session, *flags):
        oldest = capture_json("turns", "--url", demo.url, "--session", session)["turns"][-1]
        return capture_output("show", oldest["turn_id"], "--url", demo.url, *flags)

    refund = show_first_turn("refund-101")
    assert 'allowed by user (support-lead), reason "Refund $64 for order A-1001"' in refund
    assert "execute_tool look_up_order  changed order_id" in refund
    assert "load_artifact  receipt.txt, version 0" in refund
    assert re.search("Time .*: model .*, tools .*, permission ", refund)
    assert "First failure: chat claude-sonnet-4-5\n  ModelError: " in show_first_turn("warranty-108")
    assert re.search(r'tools\.py", line \d+, in track_parcel', show_first_turn("delivery-104", "--stacks"))


def test_indentation_of_deep_turn_is_bounded(sidecar):
    turn = TurnSpans(random.Random(4))
    parent = turn.add_root().span_id
    for _ in range(3000):
        parent = turn.add_tool_call(parent=parent).span_id
    sidecar.send(build_request(turn.spans))
    output = capture_output("show", turn.turn_id, "--url", sidecar.url)
    assert output.count("execute_tool") == 3000
    assert max(map(len, output.splitlines())) < 200


def test_control_sequences_and_markup_are_escaped(sidecar):
    turn = TurnSpans(random.Random(5), CONTROL_SEQUENCES, CONTROL_SEQUENCES, CONTROL_SEQUENCES)
    turn.add_model_call(model=CONTROL_SEQUENCES)
    turn.add_artifact(name=CONTROL_SEQUENCES)
    turn.add_tool_call(
        CONTROL_SEQUENCES, {"adktrace.state.changed_keys": [CONTROL_SEQUENCES]}, outcome="error"
    ).status.message = CONTROL_SEQUENCES
    turn.add_root()
    sidecar.send(build_request(turn.spans, service="escaping"))
    list_args, show_args = ("turns", "--service", "escaping"), ("show", turn.turn_id, "--stacks")
    for args in (list_args, show_args, (*list_args, "--json"), (*show_args, "--json"), ("export", turn.turn_id)):
        output = strip_colors(run_in_terminal(*args, "--url", sidecar.url, columns=2000))
        assert output.replace("\n", "").isprintable()
        assert "[bold red]x[/bold red]:smile:" in output
    assert json.loads(output)["resourceSpans"]


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (("show", "f" * 32), "No turn at"),
        (("show", "refund-101"), "is a session"),
        (("show", " "), "is empty"),
        (("show",), "Missing argument"),
        (("turns", "--since", "15"), "expected an age with its unit"),
        (("turns", "--since", "lately"), "expected an age"),
        (("turns", "--since", "2026-13-01"), "Invalid --since"),
        (("turns", "--outcome", "sad"), "'error'"),
        (("turns", "--user", ""), "--user is empty"),
        (("turns", "--min-duration", "5"), "with its unit"),
        (("export",), "either turn ids or filters"),
    ],
)
def test_invalid_argument_prints_one_line_error(demo, args, expected_message):
    assert expected_message in capture_error(*args, "--url", demo.url)


def test_sidecar_url_is_read_from_environment_variables(sidecar):
    port = sidecar.http_port
    for variable in (
        {"ADKTRACE_URL": f'"{sidecar.url}/" '},
        {"ADKTRACE_URL": f"{port}"},
        {"ADKTRACE_HTTP": f":{port}"},
    ):
        assert "No step has been open" in capture_output("live", env=variable)


def test_wrong_url_prints_one_line_error(sidecar):
    assert "Cannot connect to" in capture_error("live", "--url", f"127.0.0.1:{find_free_port()}")
    assert "not the gRPC port" in capture_error("live", "--url", sidecar.endpoint)
    assert "TLS handshake" in capture_error("live", "--url", sidecar.url.replace("http", "https"))
    assert "sidecar's HTTP address" in capture_error("live", "--url", f"{sidecar.url}/elsewhere")
    assert "hunter2" not in capture_error("live", "--url", sidecar.url.replace("//", "//me:hunter2@"))


def test_token_is_required_and_read_from_environment(tmp_path):
    with SidecarProcess(tmp_path, token="s3cret") as sidecar:
        assert "requires a token" in capture_error("turns", "--url", sidecar.url)
        assert "rejected the token" in capture_error("turns", "--url", sidecar.url, env={"ADKTRACE_TOKEN": "guess"})
        assert "no turns yet" in capture_output("turns", "--url", sidecar.url, env={"ADKTRACE_TOKEN": '"s3cret"\n'})


def test_client_commands_import_neither_server_nor_runtime():
    heavy_modules = {"grpc", "fastapi", "uvicorn", "adktrace.runtime", "opentelemetry.sdk"}
    program = f"import sys, adktrace.cli.main, adktrace.cli.turns; print(sys.modules.keys() & {heavy_modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
