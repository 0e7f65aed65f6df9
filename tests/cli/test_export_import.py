import gzip
import random
import subprocess
import sys

import pytest

from adktrace.otlp.json import protobuf_to_json
from tests.cli.helpers import capture_error, capture_json, capture_output, run_in_terminal
from tests.support.programs import wait_until
from tests.support.sidecar import COMMAND, SidecarProcess, build_environment, run_command
from tests.support.spans import TurnSpans, build_request, decode_spans


def get_service_samples(sidecar, service):
    return [sample for sample in sidecar.scrape_metrics().samples if sample.labels.get("service") == service]


def test_round_trip_preserves_turns_and_changes_no_metric(demo, tmp_path):
    files = {"refund-101": "refund.json", "warranty-108": "warranty.PB", "repair-103": "repair.pb.gz"}
    for session, name in files.items():
        capture_output("export", "--session", session, "-o", tmp_path / name, "--url", demo.url)
    assert len((tmp_path / "refund.json").read_text("ascii").splitlines()) == 2
    assert decode_spans((tmp_path / "warranty.PB").read_bytes())
    assert decode_spans(gzip.decompress((tmp_path / "repair.pb.gz").read_bytes()))
    with SidecarProcess(tmp_path) as target:
        for _ in range(2):
            capture_output("import", *(tmp_path / name for name in files.values()), "--url", target.url)
        exported = [
            turn for turn in capture_json("turns", "--url", demo.url, "-n", 100)["turns"] if turn["session_id"] in files
        ]
        assert sorted(target.get("/api/turns")["turns"], key=str) == sorted(exported, key=str)
        assert len(exported) == 7
        oldest = exported[-1]["turn_id"]
        assert capture_output("show", oldest, "--url", target.url) == capture_output("show", oldest, "--url", demo.url)
        assert get_service_samples(target, "support-desk") == []


def test_count_option_counts_duplicate_spans_once(sidecar, tmp_path):
    (file := tmp_path / "turn.pb").write_bytes(
        build_request(TurnSpans(random.Random(11)).add_typical_steps().spans, "backfill")
    )
    capture_output("import", file, file, "--count", "--url", sidecar.url)
    assert sidecar.read_metric("adktrace_model_tokens_total", service="backfill") == 330


def test_imported_third_party_turns_change_no_metric(sidecar, tmp_path):
    for seed, service, flags in ((12, "third-party-imported", []), (13, "third-party-counted", ["--count"])):
        turn = TurnSpans(random.Random(seed))
        agent = {"gen_ai.operation.name": "invoke_agent", "adktrace.label.version": "1.0"}
        root = turn.add_plain_span("invoke_agent clerk", agent, 0, 9, parent=b"")
        chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 1}
        turn.add_plain_span("chat gpt-4o", chat, parent=root.span_id)
        (file := tmp_path / service).write_bytes(build_request(turn.spans, service, scope="other"))
        capture_output("import", file, *flags, "--url", sidecar.url)
    wait_until(lambda: sidecar.read_metric("adktrace_invocations_total", service="third-party-counted"), interval=0.5)
    assert [turn["input_tokens"] for turn in sidecar.get("/api/turns", service="third-party-imported")["turns"]] == [7]
    assert get_service_samples(sidecar, "third-party-imported") == []


def test_import_reads_multiple_batches_from_stdin(sidecar):
    rng = random.Random(14)
    turns = [TurnSpans(rng, user="piped").add_typical_steps() for _ in range(600)]
    data = build_request([span for turn in turns for span in turn.spans])
    assert len(data) > 1 << 20
    command = [*COMMAND, "import", "-", "--url", sidecar.url]
    result = subprocess.run(command, input=gzip.compress(data), capture_output=True, env=build_environment())
    assert (result.stdout, result.stderr) == (
        b"Imported 4,800 spans from standard input. The metrics are unchanged.\n",
        b"",
    )
    assert sidecar.get("/api/overview", user="piped")["usage"]["input_tokens"] == 600 * 300


def test_progress_bar_is_shown_on_terminal(sidecar, tmp_path):
    turn = TurnSpans(random.Random(15)).add_typical_steps()
    (file := tmp_path / "[red]turn.pb").write_bytes(build_request(turn.spans))
    source_code = "from adktrace.cli import main, output; output.PROGRESS_DELAY_SECONDS = -1; main.main()"
    program = (sys.executable, "-c", source_code)
    assert "Importing [red]turn.pb" in run_in_terminal("import", file, "--url", sidecar.url, program=program)
    assert "100%" in run_in_terminal("export", turn.turn_id, "-o", file, "--url", sidecar.url, program=program)


def test_import_keeps_spans_before_error_and_continues_with_next_file(sidecar, tmp_path):
    turns = [TurnSpans(random.Random(seed), user="faulty").add_typical_steps() for seed in (16, 17, 18)]
    complete, truncated, last = (protobuf_to_json(build_request(turn.spans)) for turn in turns)
    (tmp_path / "truncated.jsonl").write_bytes(complete + truncated[:-50])
    (tmp_path / "last.json").write_bytes(last)
    result = run_command("import", tmp_path / "truncated.jsonl", tmp_path / "last.json", "--url", sidecar.url)
    assert result.returncode == 1
    assert result.stdout.count("Imported 8 spans") == 2
    assert "truncated.jsonl. Line 2 is not JSON" in result.stderr
    assert len(sidecar.get("/api/turns", user="faulty")["turns"]) == 2


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "No such file"),
        (b"", "contains no OTLP spans"),
        (b'{"data": [{"traceID": "1"}]}', "Jaeger trace lacks the key 'spans'"),
        (build_request([{"name": "no ids"}]), "1 span without valid ids"),
        (b"\n\x06\x12\x04\x12\x02\xff\xff", "Cannot import"),
    ],
)
def test_invalid_file_prints_one_line_error(sidecar, tmp_path, content, expected_message):
    if content is not None:
        (tmp_path / "spans").write_bytes(content)
    assert expected_message in capture_error("import", tmp_path / "spans", "--url", sidecar.url)


def test_failed_export_preserves_existing_file(demo, tmp_path):
    (file := tmp_path / "turn.json").write_text("existing content")
    assert "No turn" in capture_error("export", "--user", "nobody", "-o", file, "--url", demo.url)
    assert file.read_text() == "existing content"
    assert "No such file" in capture_error(
        "export", "--outcome", "error", "-o", tmp_path / "a" / "b", "--url", demo.url
    )
    assert "to a terminal" in run_in_terminal("export", "--since", "1d", "--format", "protobuf", "--url", demo.url)
