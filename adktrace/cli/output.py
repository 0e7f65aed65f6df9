"""Terminal output: errors, tables, progress bars and value formatting.

Every string from a span passes through `escape_text`, so that escape sequences and Rich markup have no effect.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from time import monotonic

import typer
from rich.console import Console
from rich.text import Text
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from adktrace.sidecar.debugger.formatting import format_number, format_usd
lazy from adktrace.sidecar.storage.results.turns import Usage

PROGRESS_DELAY_SECONDS = 0.5

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

_MAX_COLUMN_WIDTH = 64
_MIN_WRAP_WIDTH = 30
_OUTCOME_STYLES = {
    "ok": "green",
    "error": "bold red",
    "lost": "bold red",
    "skipped": "dim",
    "running": "cyan",
    "suspended": "cyan",
}


class CommandError(Exception):
    """A command failed. The message is one line that names the cause and the fix."""


def print_error(message: str) -> None:
    """Print `message` to standard error as one line, with non-printable characters replaced by spaces."""
    typer.echo("adktrace: " + "".join(char if char.isprintable() else " " for char in message), err=True)


def print_lines(*lines: Text | str) -> None:
    """Print `lines` to standard output, escaping those that are strings."""
    console.print(Text("\n").join(escape_text(line) if isinstance(line, str) else line for line in lines))


def print_json(document: object) -> None:
    """Print `document` as indented JSON."""
    # ASCII only, because terminals also interpret control characters that JSON does not have to escape.
    print(json.dumps(document, indent=2))


def escape_text(text: str | None, style: str = "") -> Text:
    """Return `text` as one line in `style`, with each non-printable character replaced by its backslash escape."""
    text = text or ""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return Text.assemble((text, style))


def format_outcome(outcome: str) -> Text:
    """Return an outcome or a live status in its color."""
    return escape_text(outcome, _OUTCOME_STYLES.get(outcome, "yellow"))


def format_local_time(timestamp: datetime) -> str:
    """Format `timestamp` in the local time zone."""
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S}"


def format_tokens(input_tokens: int | None, output_tokens: int | None) -> str:
    """Format a pair of token counts, such as `1,885 in, 90 out`."""
    return f"{format_number(input_tokens)} in, {format_number(output_tokens)} out"


def format_token_totals(usage: Usage) -> tuple[str, str]:
    """Format the input and output tokens of `usage`. A total that omits a call's unreported tokens ends in `+`."""
    if usage.input_tokens is None and usage.reported_input_tokens:
        return f"{usage.reported_input_tokens:,}+", f"{usage.reported_output_tokens:,}+"
    return format_number(usage.input_tokens), format_number(usage.output_tokens)


def format_total_tokens(usage: Usage) -> str:
    """Format the tokens of `usage`, such as `1,885+ in, 90+ out`."""
    return "{} in, {} out".format(*format_token_totals(usage))


def format_cost(cost_usd: float | None) -> str:
    """Format `cost_usd`. None is `unpriced`, never zero."""
    return "unpriced" if cost_usd is None else format_usd(cost_usd)


def format_total_cost(usage: Usage, compact: bool = False) -> str:
    """Format the cost of `usage`. A total that omits unpriced calls ends in `+ unpriced`, or in `+` if `compact`."""
    if usage.cost_usd is None and usage.priced_cost_usd:
        return f"{format_usd(usage.priced_cost_usd)}{'+' if compact else ' + unpriced'}"
    return format_cost(usage.cost_usd)


def align_columns(rows: Iterable[Sequence[Text | str]], right_aligned: Sequence[int] = ()) -> list[Text]:
    """Return one line for each of `rows`. `right_aligned` holds column indexes.

    No cell is truncated or wrapped, so that an id can be copied and a line can be searched.
    """
    cells = [[escape_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [min(max(cell.cell_len for cell in column), _MAX_COLUMN_WIDTH) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell.cell_len)
            line.append_tokens([(padding, None)] if index in right_aligned else []).append_text(cell)
            line.append("  " if index in right_aligned else padding + "  ")
        line.rstrip()
        lines.append(line)
    return lines


def format_table(
    headers: Sequence[str],
    rows: Sequence[Sequence[Text | str]],
    numeric_headers: Sequence[str],
    optional_headers: Sequence[str],
) -> list[Text]:
    """Return the lines of a table whose `numeric_headers` columns are right-aligned.

    On a terminal, the `optional_headers` columns are dropped in order until the table fits.
    """
    header_row = [escape_text(header, "bold") for header in headers]
    for dropped_count in range(len(optional_headers) + 1):
        columns = [column for column, header in enumerate(headers) if header not in optional_headers[:dropped_count]]
        cells = [[row[column] for column in columns] for row in (header_row, *rows)]
        right_aligned = [index for index, column in enumerate(columns) if headers[column] in numeric_headers]
        lines = align_columns(cells, right_aligned)
        if not console.is_terminal or max(line.cell_len for line in lines) <= console.width:
            break
    return lines


def wrap_text(text: Text, prefix: Text, indent: Text) -> list[Text]:
    """Wrap `text` to the terminal. The first line starts with `prefix`, and the others with `indent` of equal width."""
    width = console.width - prefix.cell_len if console.is_terminal else 0
    if width < _MIN_WRAP_WIDTH or text.cell_len <= width:
        return [prefix + text]
    return [(indent if index else prefix) + line for index, line in enumerate(text.wrap(console, width))]


@contextmanager
def show_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that sets the completed amount, out of `total`.

    The bar appears on standard error after PROGRESS_DELAY_SECONDS, if that is a terminal.
    """
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task_id, started_at = bar.add_task(escape_text(label).plain, total=total), monotonic()

    def update_progress(completed: int) -> None:
        bar.update(task_id, completed=completed)
        if monotonic() - started_at > PROGRESS_DELAY_SECONDS and sys.stderr.isatty():
            bar.start()

    try:
        yield update_progress
    finally:
        bar.live.stop()
