"""Options that several commands share, and their conversion to API query parameters."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any

import typer

from adktrace.sidecar.config.quantities import parse_duration
from adktrace.sidecar.config.times import parse_time_ns, parse_timestamp
lazy from adktrace.cli.output import CommandError

Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The sidecar's URL. Default: ADKTRACE_URL, or http://127.0.0.1:4318."),
]
JsonOutput = Annotated[bool, typer.Option("--json", help="Print the API response as JSON.")]

Since = Annotated[str | None, typer.Option(metavar="TIME", help="Start time: an age such as 15m, or a date and time.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="End time, in the same format as --since.")]
Service = Annotated[str | None, typer.Option(metavar="NAME", help="Turns of this service.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Turns that started with this agent.")]
User = Annotated[str | None, typer.Option(metavar="ID", help="Turns of this user.")]
Session = Annotated[str | None, typer.Option(metavar="ID", help="Turns of this session.")]
Tool = Annotated[str | None, typer.Option(metavar="NAME", help="Turns that called this tool.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Turns that called this model.")]
Outcome = Annotated[str | None, typer.Option(metavar="NAME", help="Such as ok, error, cancelled, running or lost.")]
MinDuration = Annotated[str | None, typer.Option(metavar="TIME", help="Turns at least this long, such as 2s.")]

Label = Annotated[list[str] | None, typer.Option(metavar="KEY:VALUE", help="Turns with this label. May be repeated.")]
Search = Annotated[
    str | None,
    typer.Option(
        "--search", "-q", "--q", metavar="WORDS", help="Turns with these words in errors, names, labels or content."
    ),
]
ToolOutcome = Annotated[str | None, typer.Option(metavar="NAME", help="Turns with a tool call of this outcome.")]
Finding = Annotated[str | None, typer.Option(metavar="KIND", help="Turns with this finding, such as tool_loop.")]
Score = Annotated[
    list[str] | None, typer.Option(metavar="CONDITION", help="Turns with a score such as 'thumbs<1'. May be repeated.")
]

type Filters = dict[str, object]

_FILTER_OPTIONS = {
    "since": Since,
    "until": Until,
    "service": Service,
    "agent": Agent,
    "user": User,
    "session": Session,
    "tool": Tool,
    "model": Model,
    "outcome": Outcome,
    "min_duration": MinDuration,
    "label": Label,
    "search": Search,
    "tool_outcome": ToolOutcome,
    "finding": Finding,
    "score": Score,
}


def add_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the filter options to `command`, which reads them with `parse_filters`."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        command(**{name: value for name, value in arguments.items() if name not in _FILTER_OPTIONS})

    added_parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _FILTER_OPTIONS.items()
    ]
    own_signature = signature(command)
    vars(run_command)["__signature__"] = own_signature.replace(
        parameters=[*own_signature.parameters.values(), *added_parameters]
    )
    return run_command


def parse_filters(context: typer.Context) -> Filters:
    """Convert the filter options in `context` to API query parameters. Raise CommandError if one is invalid."""
    filters: Filters = {}
    for name in _FILTER_OPTIONS:
        value, option = context.params.get(name), f"--{name.replace('_', '-')}"
        if value is None or value in ((), []):
            continue
        check_not_empty(option, *([value] if isinstance(value, str) else value))
        try:
            if name == "min_duration":
                filters["min_duration_ms"] = 1000 * parse_duration(value)
            elif name in ("since", "until"):
                filters[name] = _add_local_timezone(value)
            else:
                filters["q" if name == "search" else name] = value.strip().lower() if name == "outcome" else value
        except (ValueError, OverflowError) as error:
            raise CommandError(f"Invalid {option} {value[:200]!r}. {str(error).rstrip('.')}.") from None
    return filters


def check_not_empty(option: str, *values: str | None) -> None:
    """Raise CommandError if one of `values` is blank, typically an unset shell variable, which the API would ignore."""
    if any(value is not None and not value.strip() for value in values):
        raise CommandError(f"{option} is empty. Pass a value, or omit the option.")


def _add_local_timezone(value: str) -> str:
    """Treat a date without a time zone as local, because the commands print local times and the API assumes UTC."""
    # This raises the error for an invalid value, so that the message names the option.
    parse_time_ns(value)
    timestamp = parse_timestamp(value, None)
    return timestamp.isoformat() if timestamp else value
