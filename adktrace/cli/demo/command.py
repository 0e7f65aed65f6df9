"""The `demo` command. Every command imports this module, so it imports the runtime lazily."""

import logging
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import Annotated, Any
lazy import asyncio

import typer

from adktrace.sidecar.config import SidecarSettings
from adktrace.sidecar.config.quantities import parse_duration
from adktrace.sidecar.process import install_stop_handlers
lazy from adktrace import Content, Model, ModelError, ModelRequest, Part, ProviderModel, TracingMonitor
lazy from adktrace.cli.client import DEFAULT_URL, build_turn_path, parse_sidecar_url
lazy from adktrace.cli.demo.scenario_runner import ScenarioRunner
lazy from adktrace.cli.demo.sidecar import DemoSidecar, open_sidecar, wait_until_forwarded
lazy from adktrace.cli.output import CommandError, align_columns, escape_text, print_lines
lazy from adktrace.cli.turn_view import format_turn
lazy from adktrace.sidecar.debugger.formatting import format_count
lazy from adktrace.sidecar.storage.results.turns import TurnDetail
lazy from adktrace.tracing.export.exit_hooks import shut_down_export

DEFAULT_TURN_COUNT = 80
"""One turn for each scenario."""

_REAL_MODEL_TURN_COUNT = 25
"""The default with --model, whose calls are billed. It omits the turns that compare the releases."""

_FLUSH_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class _DemoOptions:
    turn_count: int
    model_name: str | None
    exit_after_turns: bool
    interval_seconds: float | None
    """The interval between additional turns, or None to run none."""
    sidecar_url: str | None
    """The URL of a running sidecar, or None to start one."""


def run_demo(
    context: typer.Context,
    turns: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=100_000,
            help=f"Number of turns to run: {DEFAULT_TURN_COUNT} by default, or {_REAL_MODEL_TURN_COUNT} with --model.",
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A real model, such as gemini-2.5-flash.")] = None,
    exit_after_turns: Annotated[bool, typer.Option("--exit", help="Exit after the turns.")] = False,
    every: Annotated[str | None, typer.Option(metavar="TIME", help="Then keep running turns at this interval.")] = None,
    to: Annotated[str | None, typer.Option(metavar="URL", help="Use the sidecar at this HTTP address.")] = None,
) -> None:
    """Run a sample application with a sidecar. It needs no API key and no network."""
    settings: SidecarSettings = context.obj
    stop_event = install_stop_handlers()
    if every and exit_after_turns:
        raise CommandError("--every and --exit are mutually exclusive. Pass one of them.")
    try:
        interval_seconds = parse_duration(every) if every else None
    except ValueError as error:
        raise CommandError(f"Invalid --every {every!r}. {error}") from None
    sidecar_url = None if to is None else parse_sidecar_url(to, "--to")
    if turns is None:
        turns = DEFAULT_TURN_COUNT if model is None else _REAL_MODEL_TURN_COUNT
    options = _DemoOptions(turns, model, exit_after_turns, interval_seconds, sidecar_url)
    # The runtime logs a warning for each cancelled task, which is expected after Ctrl-C.
    logging.getLogger("adktrace").addFilter(lambda _: not stop_event.is_set())
    if model is None:
        # One scenario's background task fails by design, and the debugger shows it as a finding.
        logging.getLogger("adktrace").addFilter(lambda record: not record.getMessage().endswith("raised ModelError."))
    with open_sidecar(settings, sidecar_url) as sidecar:
        try:
            asyncio.run(_run_until_stopped(_run_application(sidecar, options, settings), stop_event))
        finally:
            # The remaining spans must be exported before the sidecar stops.
            shut_down_export()
        if settings.forward and sidecar_url is None:
            wait_until_forwarded(sidecar.client, stop_event)


async def _run_until_stopped(coroutine: Coroutine[Any, Any, None], stop_event: Event) -> None:
    """Await `coroutine`, and cancel it when `stop_event` is set."""

    async def expire_on_stop(timeout: asyncio.Timeout) -> None:
        while not stop_event.is_set():
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        timeout.reschedule(0)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            poll_task = asyncio.create_task(expire_on_stop(timeout))
            try:
                await coroutine
            finally:
                poll_task.cancel()


async def _run_application(sidecar: DemoSidecar, options: _DemoOptions, settings: SidecarSettings) -> None:
    real_model = None if options.model_name is None else await _load_model(options.model_name)
    turn_count = format_count(options.turn_count, "turn")
    print_lines(f"Running {turn_count} of a shop's support desk, with spans going to {sidecar.endpoint}.")
    if real_model is None:
        print_lines(
            "The model is scripted: its replies and tokens are simulated and free. --model NAME uses a real one."
        )
    else:
        print_lines(f"The model is {real_model.name}. Its provider bills these calls as usual.")
    # The customers are fictional, so their messages can be captured.
    monitor = TracingMonitor(sidecar.endpoint, capture_content=True, stalled_after=30 if real_model else 5)
    runner = ScenarioRunner(monitor, real_model)
    hanging_task = None if options.exit_after_turns else asyncio.create_task(runner.run_hanging_turn())
    await runner.run_turns(options.turn_count)
    if not await asyncio.to_thread(monitor.flush, _FLUSH_TIMEOUT_SECONDS) or monitor.dropped_spans:
        raise CommandError(f"Not all spans reached {sidecar.endpoint}. Run `adktrace doctor` to find the cause.")
    if runner.first_turn_id:
        turn = await asyncio.to_thread(sidecar.client.fetch_result, TurnDetail, build_turn_path(runner.first_turn_id))
        print_lines("", *format_turn(turn), "")
    if hanging_task is None:
        print_lines(_format_exit_message(options, settings))
        return
    _print_next_steps(sidecar.client.url)
    print_lines("", "Serving until Ctrl-C." if options.sidecar_url is None else "Running until Ctrl-C.")
    if options.interval_seconds is None:
        await hanging_task
    else:
        await runner.run_forever(options.turn_count, options.interval_seconds)


async def _load_model(name: str) -> Model:
    """Return the model `name` after one short call, so that a missing API key fails once and not in every turn."""
    try:
        model = ProviderModel(name)
        await model.generate(ModelRequest(contents=[Content("user", [Part("Reply with the one word: ready")])]))
    except (ValueError, ModelError) as error:
        raise CommandError(f"Cannot use --model. {error}") from None
    return model


def _format_exit_message(options: _DemoOptions, settings: SidecarSettings) -> str:
    if options.sidecar_url is not None:
        return f"The turns are in the debugger at {options.sidecar_url}/"
    if settings.data is not None:
        return f"The turns are in {settings.data}. To explore them, start `adktrace sidecar` with the same --data."
    return "To explore the turns in the debugger, run the demo without --exit."


def _print_next_steps(url: str) -> None:
    url_option = "" if url == DEFAULT_URL else f" --url {url}"
    rows = {
        "Debugger": f"{url}/",
        "Metrics": f"{url}/metrics",
        "All turns": f"adktrace turns{url_option}",
        "Cost by tenant": f"adktrace breakdown --by tenant{url_option}",
        "The two releases": f"adktrace compare{url_option}",
        "The turn that hangs": f"adktrace live{url_option}",
    }
    print_lines(
        *align_columns((escape_text(label, "dim"), escape_text(value, "bold")) for label, value in rows.items())
    )
