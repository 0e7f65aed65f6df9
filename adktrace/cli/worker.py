"""The `adktrace worker` command."""

import asyncio
import logging
import signal
from contextlib import suppress

from adktrace.cli.output import CommandError
from adktrace.cli.runner_loading import load_runner
from adktrace.runtime.runner import Runner


def serve_tasks(reference: str, shutdown_timeout: float) -> None:
    """Run the tasks of the runner `reference` until SIGTERM or SIGINT. A second signal ends `shutdown_timeout`."""
    runner = load_runner(reference)
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("adktrace").setLevel(logging.INFO)
    try:
        asyncio.run(_run_until_signal(runner, shutdown_timeout))
    except ValueError as error:
        raise CommandError(str(error)) from None


async def _run_until_signal(runner: Runner, shutdown_timeout: float) -> None:
    async with runner:
        worker = asyncio.create_task(runner.run_worker(shutdown_timeout))
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, worker.cancel)
        with suppress(asyncio.CancelledError):
            await worker
