"""Runs `adktrace` commands in subprocesses."""

import json
import os
import pty
import re
import signal
import subprocess
from contextlib import contextmanager, suppress

from tests.support.programs import run_process, wait_until
from tests.support.sidecar import COMMAND, build_environment, run_command

EPHEMERAL_PORT_FLAGS = ("--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")


def capture_output(*args, env=None):
    result = run_command(*args, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def capture_json(*args, env=None):
    return json.loads(capture_output(*args, "--json", env=env))


def capture_error(*args, env=None):
    """Assert that the command fails with one line on standard error, and return that line."""
    result = run_command(*args, env=env)
    assert result.returncode in (1, 2), result.stdout + result.stderr
    assert re.fullmatch("adktrace: [^\n]+\n", result.stderr), result.stderr
    return result.stderr


def run_in_terminal(*args, columns=200, program=COMMAND):
    """Run the command in a pseudo-terminal, and return everything that it writes."""
    parent_fd, child_fd = pty.openpty()
    environment = build_environment(TERM="xterm", COLUMNS=str(columns))
    with subprocess.Popen([*program, *map(str, args)], stdout=child_fd, stderr=child_fd, env=environment):
        os.close(child_fd)
        output = b""
        with suppress(OSError), os.fdopen(parent_fd, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                output += chunk
    return output.decode().replace("\r\n", "\n")


def strip_colors(text):
    return re.sub("\x1b\\[[0-9;]*m", "", text)


class DemoProcess:
    """An `adktrace demo` process that has finished its turns and is serving at `url`."""

    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        wait_until(lambda: "until Ctrl-C" in self.output or process.poll() is not None, 180)
        assert process.poll() is None, self.output
        self.url = re.search(r"Debugger +(\S+)/\n", self.output)[1]

    @property
    def output(self):
        return self._log_path.read_text()

    def send_interrupt(self):
        """Send SIGINT, and return the exit code."""
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(60)


@contextmanager
def start_demo(directory, *flags, env=None):
    log_path, command = directory / "demo.log", [*COMMAND, "demo", *EPHEMERAL_PORT_FLAGS, *flags]
    with run_process(command, log_path, env=build_environment(**env or {})) as process:
        yield DemoProcess(process, log_path)
