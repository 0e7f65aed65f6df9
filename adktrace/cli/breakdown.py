"""The `breakdown` command."""

from adktrace.cli.client import SidecarClient
from adktrace.cli.options import Filters
from adktrace.cli.output import (
    CommandError,
    escape_text,
    format_table,
    format_token_totals,
    format_total_cost,
    print_json,
    print_lines,
)
from adktrace.sidecar.debugger.formatting import format_duration, format_number
from adktrace.sidecar.storage.results.groups import Breakdown, BreakdownGroup

_NUMERIC_HEADERS = ("Turns", "Errors", "p50", "p95", "Tokens in", "Tokens out", "Cost")
_OPTIONAL_HEADERS = ("Tokens out", "Tokens in", "p50")


def print_breakdown(
    client: SidecarClient, filters: Filters, by: str, sort: str | None, limit: int | None, json_output: bool
) -> None:
    """Print the totals of the turns that match `filters`, for up to `limit` values of `by`."""
    if not by.strip():
        raise CommandError("--by is empty. Pass a label's key, or user, agent, model or service.")
    document = client.fetch_json("/api/breakdown", **filters, by=by, sort=sort, limit=limit)
    breakdown = client.parse_result(Breakdown, document)
    if json_output:
        print_json(document)
    elif not breakdown.groups:
        print_lines("No turn matches.")
    else:
        rows = list(map(_format_group_row, breakdown.groups))
        print_lines(*format_table((by, *_NUMERIC_HEADERS), rows, _NUMERIC_HEADERS, _OPTIONAL_HEADERS))
        if len(rows) < breakdown.group_count:
            print_lines(escape_text(f"Only {len(rows):,} of {breakdown.group_count:,} groups are listed.", "dim"))


def _format_group_row(group: BreakdownGroup) -> list[str]:
    return [
        "(none)" if group.key is None else group.key,
        *map(format_number, (group.turns, group.errors)),
        *map(format_duration, (group.p50_ms, group.p95_ms)),
        *format_token_totals(group),
        format_total_cost(group, compact=True),
    ]
