"""The `adktrace` command and its subcommands' options.

Implementations are imported lazily, so that a subcommand loads only the modules that it uses.
"""

import sys
from enum import StrEnum
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, NoReturn
lazy from importlib import metadata

import typer

from adktrace.cli import options
from adktrace.cli.demo.command import run_demo
from adktrace.cli.sidecar import ServerCommand, SidecarCommand, run_server, run_sidecar
from adktrace.sidecar.errors import StartupError
lazy from adktrace.cli.breakdown import print_breakdown
lazy from adktrace.cli.client import create_client
lazy from adktrace.cli.compare import print_comparison
lazy from adktrace.cli.doctor import REQUEST_TIMEOUT_SECONDS, run_checks
lazy from adktrace.cli.erase import ERASE_TIMEOUT_SECONDS, erase_user
lazy from adktrace.cli.import_export import export_turns, import_files
lazy from adktrace.cli.mcp_server import run_mcp_server
lazy from adktrace.cli.output import CommandError, print_error
lazy from adktrace.cli.replay import ReplayOptions, run_replay
lazy from adktrace.cli.turns import print_live_steps, print_turn, print_turn_list
lazy from adktrace.cli.worker import serve_tasks

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("sidecar", cls=SidecarCommand, short_help="Receive, store, measure and forward spans.")(run_sidecar)
app.command("server", cls=ServerCommand, short_help="Store a fleet's spans in ClickHouse.")(run_server)
app.command("demo", cls=SidecarCommand)(run_demo)


class ExportFormat(StrEnum):
    """The format of an exported file: OTLP, or a table of steps."""

    JSON = "json"
    PROTOBUF = "protobuf"
    CSV = "csv"
    PARQUET = "parquet"


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def handle_global_options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """See what your agents did: traces, exact metrics and a debugger."""
    if version:
        typer.echo(f"adktrace {metadata.version('adktrace')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@app.command("turns")
@options.add_filter_options
def list_turns(
    context: typer.Context,
    sort: Annotated[
        str | None, typer.Option(metavar="NAME", help="List the largest duration, cost or tokens first.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", min=1, help="Maximum number of turns.")] = 50,
    cursor: Annotated[
        str | None, typer.Option(metavar="NEXT", help="Continue from the `next` value of a previous --json output.")
    ] = None,
    json_output: options.JsonOutput = False,
    url: options.Url = None,
) -> None:
    """List turns and their cost, newest first."""
    print_turn_list(create_client(url), options.parse_filters(context), sort, limit, cursor, json_output)


@app.command("breakdown")
@options.add_filter_options
def show_breakdown(
    context: typer.Context,
    by: Annotated[str, typer.Option(metavar="KEY", help="A label's key, or user, agent, model or service.")] = "agent",
    sort: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of cost (the default), turns, errors, duration or tokens.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="Maximum number of groups.")
    ] = None,
    json_output: options.JsonOutput = False,
    url: options.Url = None,
) -> None:
    """Total the turns, errors, latency, tokens and cost by a label."""
    print_breakdown(create_client(url), options.parse_filters(context), by, sort, limit, json_output)


@app.command("compare")
@options.add_filter_options
def compare_releases(
    context: typer.Context,
    by: Annotated[
        str, typer.Option(metavar="KEY", help="A label's key, or user, agent, model or service.")
    ] = "version",
    baseline: Annotated[
        str | None, typer.Option(metavar="VALUE", help="Default: the value before the candidate.")
    ] = None,
    candidate: Annotated[str | None, typer.Option(metavar="VALUE", help="Default: the newest value.")] = None,
    lower_is_better: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A score for which lower is better. May be repeated.")
    ] = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if a measure is worse, or a side has no turn.")
    ] = False,
    json_output: options.JsonOutput = False,
    url: options.Url = None,
) -> None:
    """Compare two releases, or two values of another label."""
    selection = {"by": by, "baseline": baseline, "candidate": candidate}
    for name, value in selection.items():
        options.check_not_empty(f"--{name}", value)
    params = {**options.parse_filters(context), **selection, "lower_is_better": lower_is_better}
    print_comparison(create_client(url), params, json_output, fail_on_regression)


@app.command("show")
def show_turn(
    id: Annotated[str, typer.Argument(metavar="ID", help="A turn, invocation or trace id, or a debugger URL.")],
    stacks: Annotated[bool, typer.Option("--stacks", help="Print the stack trace of every failure.")] = False,
    json_output: options.JsonOutput = False,
    url: options.Url = None,
) -> None:
    """Show one turn as a tree."""
    print_turn(create_client(url), id, stacks, json_output)


@app.command("live")
def list_live_steps(json_output: options.JsonOutput = False, url: options.Url = None) -> None:
    """List open steps and the source lines they wait at."""
    print_live_steps(create_client(url), json_output)


@app.command("export")
@options.add_filter_options
def run_export(
    context: typer.Context,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Ids or URLs, as for `show`.")] = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", readable=False, help="Default: standard output.")
    ] = None,
    export_format: Annotated[
        ExportFormat | None,
        typer.Option("--format", case_sensitive=False, help="Default: json, unless the suffix of --output names one."),
    ] = None,
    url: options.Url = None,
) -> None:
    """Write turns to an OTLP file, or their steps to a CSV or Parquet table."""
    filters = options.parse_filters(context)
    if output_path == Path("-"):
        output_path = None
    export_turns(create_client(url), ids or [], filters, output_path, export_format)


@app.command("import")
def run_import(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="OTLP files, or - for standard input.")],
    update_metrics: Annotated[bool, typer.Option("--count", help="Also count the spans in the metrics.")] = False,
    url: options.Url = None,
) -> None:
    """Import OTLP, Jaeger, Tempo or console exporter files without changing the metrics."""
    if not import_files(create_client(url), files, update_metrics):
        raise typer.Exit(1)


@app.command("replay")
def replay_recorded_turn(
    source: Annotated[str, typer.Argument(metavar="TURN_ID|FILE", help="A turn id, or a saved recording.")],
    runner: Annotated[str, typer.Option(metavar="MODULE:RUNNER", help="Your Runner, or a function that returns it.")],
    save_path: Annotated[
        Path | None, typer.Option("--save", metavar="FILE", readable=False, help="Save the original turn.")
    ] = None,
    replay_path: Annotated[
        Path | None, typer.Option("--save-replay", metavar="FILE", readable=False, help="Save the replayed turn.")
    ] = None,
    live_tools: Annotated[
        list[str] | None, typer.Option("--live-tool", metavar="NAME", help="Run this tool. Repeatable.")
    ] = None,
    live_model: Annotated[bool, typer.Option("--live-model", help="Call the model.")] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Export the replay's spans.")] = False,
    user: Annotated[str | None, typer.Option(metavar="ID", help="The turn's user.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="The turn's session, which avoids a scan.")] = None,
) -> None:
    """Run a turn again, and report its first divergence."""
    replay_options = ReplayOptions(user, session, save_path, replay_path, live_tools or [], live_model, trace)
    if not run_replay(source, runner, replay_options):
        raise typer.Exit(1)


@app.command("erase")
def run_erase(
    user: Annotated[str, typer.Option(metavar="ID", help="The id of the user to erase.")], url: options.Url = None
) -> None:
    """Erase a user's spans and summaries from the sidecar."""
    erase_user(create_client(url, ERASE_TIMEOUT_SECONDS), user)


@app.command("mcp")
def run_mcp(url: options.Url = None) -> None:
    """Let a coding assistant list, search, read and compare turns."""
    run_mcp_server(create_client(url))


@app.command("worker")
def run_worker(
    runner: Annotated[str, typer.Argument(metavar="MODULE:RUNNER", help="A Runner that has a task_backend.")],
    shutdown_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long tasks may continue after SIGTERM.")
    ] = 20,
) -> None:
    """Run an application's background tasks from Temporal."""
    serve_tasks(runner, shutdown_timeout)


@app.command("doctor")
def run_doctor(
    endpoint: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Where your application sends spans, such as localhost:4317.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=3600, help="How long to wait for the probe to arrive.")
    ] = 10,
    url: options.Url = None,
) -> None:
    """Send a probe span, and report which hop fails."""
    if not run_checks(create_client(url, REQUEST_TIMEOUT_SECONDS), endpoint, timeout):
        raise typer.Exit(1)


def main() -> None:
    """Run the command line, and report an expected failure as one line on standard error."""
    if isinstance(sys.stdout, TextIOWrapper):
        # Spans can contain characters that the encoding of the terminal or pipe lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code = app(prog_name="adktrace", standalone_mode=False)
    except typer.TyperException as error:
        _exit_with_error(f"{error.format_message().rstrip('.')}. See --help.", error.exit_code)
    except (CommandError, StartupError) as error:
        _exit_with_error(str(error), 1)
    except OSError as error:
        _exit_with_error(": ".join(str(part) for part in (error.filename, error.strerror or error) if part) + ".", 1)
    except typer.Abort:
        exit_code = 130
    sys.exit(exit_code)


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print_error(message)
    sys.exit(exit_code)
