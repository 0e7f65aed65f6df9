"""The `sidecar` and `server` commands, and the command classes that add their flags to any command."""

import logging
import os
from collections.abc import Callable
from dataclasses import field, make_dataclass
from typing import Annotated, Any, ClassVar, NoReturn

import typer
from typer.core import TyperCommand

from adktrace.sidecar.config import ServerSettings, ServiceSettings, SidecarSettings
from adktrace.sidecar.config.options import OptionSettings, format_flag
from adktrace.sidecar.process import configure_logging, install_stop_handlers, tune_interpreter

# It imports gRPC, which must be imported after `configure_logging` has run.
lazy from adktrace.sidecar.server import Server, Sidecar
lazy from adktrace.sidecar.service import Service


class SidecarCommand(TyperCommand):
    """A command with one flag for each field of `settings_type`. The settings are passed as `context.obj`."""

    settings_type: ClassVar[type[ServiceSettings]] = SidecarSettings

    def __init__(self, name: str | None, **options: Any) -> None:
        super().__init__(name, **options)
        self._settings_parameters = _create_parameters(self.settings_type)
        self.params.extend(self._settings_parameters)

    def invoke(self, ctx: Any) -> Any:
        """Load the settings and configure logging, then call the command's function."""
        flags = {parameter.name: ctx.params.pop(parameter.name) for parameter in self._settings_parameters}
        ctx.obj = self.settings_type.load(**flags)
        configure_logging(ctx.obj.log_level)
        return super().invoke(ctx)


class ServerCommand(SidecarCommand):
    """A command with the server's flags."""

    settings_type = ServerSettings


def _create_parameters(settings_type: type[OptionSettings]) -> list[Any]:
    """Create a Typer option for each field of `settings_type` that has a flag. Values remain unparsed text."""
    fields = []
    for name in settings_type.model_fields:
        option = settings_type.get_option(name)
        if option.has_flag:
            value_type = list[str] | None if option.separator else str | None if option.metavar else bool
            declaration = typer.Option(format_flag(name), metavar=option.metavar, help=option.help, show_default=False)
            fields.append((name, Annotated[value_type, declaration], field(default=None if option.metavar else False)))
    # Typer's public interface creates options only from the signature of a callable.
    app = typer.Typer(add_completion=False)
    app.command()(make_dataclass("Flags", fields))
    return list(typer.main.get_command(app).params)


def run_sidecar(context: typer.Context) -> None:
    """Receive spans, store them, serve metrics and the debugger, and forward.

    Each flag is also an environment variable: --max-disk is ADKTRACE_MAX_DISK. If ADKTRACE_TOKEN or a scoped token
    is set, every client must send a token.
    """
    settings: SidecarSettings = context.obj
    sidecar = Sidecar(settings)
    forwarding_lines = [f"Forwarding to {destination.name}" for destination in settings.forward]
    _serve_until_stopped(sidecar, lambda: [f"Data is in {sidecar.data_directory}", *forwarding_lines])


def run_server(context: typer.Context) -> None:
    """Receive spans from sidecars and applications, store them in ClickHouse, and serve the debugger.

    Each flag is also an environment variable. Put a URL that has a password in ADKTRACE_CLICKHOUSE, because other
    users can read a command line. If ADKTRACE_TOKEN or a scoped token is set, every client must send a token.
    """
    # The store reports each failure of ClickHouse in one line, without credentials.
    for logger_name in ("urllib3.connectionpool", "clickhouse_connect"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    server = Server(context.obj)
    _serve_until_stopped(server, lambda: [f"Data is in {server.location}"])


def _serve_until_stopped(service: Service[Any], get_status_lines: Callable[[], list[str]]) -> NoReturn:
    stop_event = install_stop_handlers()
    with service:
        tune_interpreter()
        addresses = f"gRPC on {service.grpc_address}, HTTP on {service.url}"
        typer.echo("\n".join([f"adktrace {service.settings.command_name} is ready: {addresses}", *get_status_lines()]))
        stop_event.wait()
    logging.shutdown()
    # Every acknowledged span is on disk. A thread that still processes an unacknowledged request must not delay exit.
    os._exit(0)
