"""Finds, starts and waits for the real programs that tests run against."""

import asyncio
import inspect
import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

TOOLS_DIRECTORY = Path(os.environ.get("TEST_TOOLS") or Path.home() / ".cache" / "adktrace-test-tools")

_allocated_ports = set()


def skip_missing_dependency(dependency_name):
    """Skip the test because `dependency_name` is not installed, or fail it in CI."""
    reason = f"{dependency_name} is not installed; .ci/install has a script for it"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(program):
    """Return the path of `program` on PATH or in TOOLS_DIRECTORY."""
    return (
        shutil.which(program) or shutil.which(program, path=TOOLS_DIRECTORY / "bin") or skip_missing_dependency(program)
    )


def require_python(environment):
    """Return the interpreter of the virtual environment `environment` in TOOLS_DIRECTORY."""
    python = TOOLS_DIRECTORY / environment / "bin" / "python"
    return str(python) if python.exists() else skip_missing_dependency(f"The environment {environment}")


def find_free_port():
    # Below the kernel's range for outgoing connections, which could take the port before its server starts.
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=60, interval=0.05):
    """Return the condition's first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(interval)
    return result


async def wait_until_async(condition, timeout=60, interval=0.01):
    """Return the first truthy result of `condition`, a function or coroutine function, without blocking the loop."""
    async with asyncio.timeout(timeout):
        while not (result := await value if inspect.isawaitable(value := condition()) else value):
            await asyncio.sleep(interval)
    return result


@contextmanager
def run_process(command, log, **options):
    """Run a program for the length of the block, with its output in the file `log`."""
    with Path(log).open("ab") as output:
        process = subprocess.Popen(
            [str(argument) for argument in command], stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
