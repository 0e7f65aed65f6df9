"""Runs Temporal's real development server on free loopback ports."""

from contextlib import ExitStack
from pathlib import Path

from tests.support.programs import find_free_port, is_listening, require_program, run_process, wait_until


class TemporalServer:
    """`with TemporalServer(tmp_path) as server:`, then connect to `server.address`. A restart loses every workflow."""

    def __init__(self, directory):
        self._program = require_program("temporal")
        self._directory = Path(directory)
        self._port = find_free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._running = ExitStack()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        log = self._directory / "temporal.log"
        log.unlink(missing_ok=True)
        command = [self._program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", self._port]
        command += ["--http-port", find_free_port(), "--metrics-port", find_free_port()]
        with ExitStack() as starting:
            starting.enter_context(run_process(command, log, env={"HOME": str(self._directory)}))
            wait_until(lambda: f":{self._port}" in log.read_text() and is_listening(self._port))
            self._running = starting.pop_all()
        return self

    def stop(self):
        self._running.close()
