"""The `compare` command."""

from rich.text import Text

from adktrace.cli.client import SidecarClient
from adktrace.cli.options import Filters
from adktrace.cli.output import CommandError, align_columns, escape_text, format_table, print_json, print_lines
from adktrace.sidecar.debugger.formatting import format_change, format_count, format_measure
from adktrace.sidecar.storage.results.comparison import Comparison

_HEADERS = ("Measure", "Baseline", "Candidate", "Change", "Turns", "Verdict")
_VERDICT_STYLES = {"better": "green", "worse": "bold red", "insufficient_data": "yellow"}


def print_comparison(client: SidecarClient, params: Filters, json_output: bool, fail_on_regression: bool) -> None:
    """Print the comparison that `params` selects.

    Raises:
        CommandError: `fail_on_regression` is set, and a measure is worse or a group has no turn.
    """
    document = client.fetch_json("/api/compare", **params)
    comparison = client.parse_result(Comparison, document)
    if json_output:
        print_json(document)
    else:
        print_lines(*format_comparison(comparison))
    if not fail_on_regression:
        return
    # A misspelled version must not pass a deploy gate.
    if not (comparison.baseline.turns and comparison.candidate.turns):
        raise CommandError(_describe_empty_group(comparison))
    if regressions := [name for name, measure in comparison.metrics.items() if measure.verdict == "worse"]:
        raise CommandError(f"The candidate is worse in {', '.join(regressions)}.")


def format_comparison(comparison: Comparison) -> list[Text]:
    """Return the two groups, a table of the measures and the example turns."""
    groups = {"Baseline": comparison.baseline, "Candidate": comparison.candidate}
    if not all(group.turns for group in groups.values()):
        return [escape_text(_describe_empty_group(comparison))]
    group_rows = [
        (escape_text(title, "dim"), f"{comparison.by}={group.key}", format_count(group.turns, "turn"))
        for title, group in groups.items()
    ]
    measure_rows: list[list[Text | str]] = [
        [
            name,
            format_measure(measure.baseline, name),
            format_measure(measure.candidate, name),
            format_change(measure.baseline, measure.candidate),
            f"{measure.baseline_turns:,} / {measure.candidate_turns:,}",
            escape_text(measure.verdict, _VERDICT_STYLES.get(measure.verdict, "")),
        ]
        for name, measure in comparison.metrics.items()
    ]
    example_rows = [
        (escape_text(title, "dim"), " ".join(turn.turn_id for turn in group.examples))
        for title, group in groups.items()
    ]
    return [
        *align_columns(group_rows),
        Text(),
        *format_table(_HEADERS, measure_rows, _HEADERS[1:5], optional_headers=["Turns"]),
        Text(),
        escape_text(f"Example turns for {comparison.example_measure}", "bold"),
        *align_columns(example_rows),
    ]


def _describe_empty_group(comparison: Comparison) -> str:
    empty_key = next(group.key for group in (comparison.candidate, comparison.baseline) if not group.turns)
    problem = (
        f"{comparison.by} has fewer than two values"
        if empty_key is None
        else f"No matching turn has the {comparison.by} {empty_key!r}"
    )
    return f"{problem}. `adktrace breakdown --by {comparison.by}` lists the values."
