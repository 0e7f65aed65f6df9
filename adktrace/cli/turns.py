"""The `turns`, `show` and `live` commands."""

import socket
from datetime import date

from rich.text import Text

from adktrace.cli.client import SidecarClient
from adktrace.cli.options import Filters
from adktrace.cli.output import (
    align_columns,
    escape_text,
    format_local_time,
    format_outcome,
    format_table,
    format_total_cost,
    format_total_tokens,
    print_json,
    print_lines,
)
from adktrace.cli.turn_view import format_labels, format_model_rows, format_turn
from adktrace.sidecar.debugger.formatting import format_count, format_duration
from adktrace.sidecar.storage.results.steps import LiveList
from adktrace.sidecar.storage.results.turns import Overview, TurnList, TurnSummary

_TURN_HEADERS = (
    "Turn",
    "Started",
    "Outcome",
    "Agent",
    "User",
    "Session",
    "Time",
    "Tokens",
    "Cost",
    "Problems",
    "Labels",
)
_NUMERIC_TURN_HEADERS = ("Time", "Tokens", "Cost")
_OPTIONAL_TURN_HEADERS = ("Labels", "Agent", "Tokens", "Session", "User", "Problems")
_LIVE_STEP_HEADERS = ("Turn", "Open", "Status", "User", "Step", "Waits at")


def print_turn_list(
    client: SidecarClient, filters: Filters, sort: str | None, limit: int, cursor: str | None, json_output: bool
) -> None:
    """Print up to `limit` turns that match `filters`, then the totals of all matching turns."""
    document = client.fetch_turns(filters | {"sort": sort}, limit, cursor)
    if json_output:
        print_json(document)
        return
    page = client.parse_result(TurnList, document)
    if not page.turns:
        hint = "Add monitors=[TracingMonitor()] to your Runner, or try `adktrace demo`."
        print_lines("No turn matches." if filters or cursor else f"There are no turns yet. {hint}")
        return
    column_count = len(_TURN_HEADERS) if any(turn.labels for turn in page.turns) else -1
    rows = [_format_turn_row(turn)[:column_count] for turn in page.turns]
    print_lines(*format_table(_TURN_HEADERS[:column_count], rows, _NUMERIC_TURN_HEADERS, _OPTIONAL_TURN_HEADERS), "")
    overview = client.fetch_result(Overview, "/api/overview", **filters)
    tokens = format_total_tokens(overview.usage)
    turn_count = format_count(overview.turns, "turn")
    total = f"{turn_count}, {overview.errors:,} failed, {tokens}, {format_total_cost(overview.usage)}"
    print_lines(*align_columns([(escape_text("Total", "dim"), total), *format_model_rows(overview.models)]))
    if page.next:
        print_lines(escape_text(f"Only {len(page.turns):,} are listed. Increase --limit to list more.", "dim"))


def _format_turn_row(turn: TurnSummary) -> list[Text | str]:
    has_tokens = turn.input_tokens is not None and turn.output_tokens is not None
    failure_counts = {"tool error": turn.tool_errors, "denial": turn.denials}
    problems = [*dict.fromkeys(finding.kind for finding in turn.findings)]
    problems += [format_count(count, noun) for noun, count in failure_counts.items() if count]
    return [
        turn.turn_id,
        format_local_time(turn.started_at).removeprefix(f"{date.today()} "),
        format_outcome(turn.outcome),
        *(name or "-" for name in (turn.agent, turn.user_id, turn.session_id)),
        "-" if turn.outcome == "running" else format_duration(turn.duration_ms),
        f"{(turn.input_tokens or 0) + (turn.output_tokens or 0):,}" if has_tokens else "?",
        format_total_cost(turn, compact=True),
        escape_text(", ".join(problems), "yellow"),
        format_labels(turn.labels),
    ]


def print_turn(client: SidecarClient, id_or_url: str, include_stacks: bool, json_output: bool) -> None:
    """Print the turn that `id_or_url` identifies. Raise CommandError if it matches no turn, or unrelated turns."""
    turn, document = client.fetch_turn(id_or_url)
    if json_output:
        print_json(document)
    else:
        print_lines(*format_turn(turn, include_stacks))


def print_live_steps(client: SidecarClient, json_output: bool) -> None:
    """Print the open steps that have no open child, or all open steps if `json_output`."""
    document = client.fetch_json("/api/live")
    steps = client.parse_result(LiveList, document).steps
    if json_output:
        print_json(document)
        return
    if not steps:
        print_lines("No step has been open for more than a second.")
        return
    # The ancestors of a blocked step only wait for it.
    parent_keys = {(step.trace_id, step.parent_span_id) for step in steps if step.parent_span_id}
    shows_pod = any(step.pod not in ("", socket.gethostname()) for step in steps)
    rows: list[list[Text | str]] = [
        [
            step.turn_id or "-",
            format_duration(step.age_seconds * 1000),
            format_outcome(step.status),
            step.user_id or "-",
            f"{step.step} {step.name}",
            step.location or "-",
            *([step.pod or "-"] if shows_pod else []),
        ]
        for step in steps
        if (step.trace_id, step.span_id) not in parent_keys
    ]
    headers = (*_LIVE_STEP_HEADERS, "Pod") if shows_pod else _LIVE_STEP_HEADERS
    print_lines(*format_table(headers, rows, numeric_headers=["Open"], optional_headers=["User"]))
