"""Runs a real Jaeger on free loopback ports."""

import re
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.support.programs import find_free_port, is_listening, require_program, run_process, wait_until

_PORT_FLAGS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
)


class Jaeger:
    """`with Jaeger(tmp_path) as jaeger:`, then `--forward jaeger.forward_url`. On disk, traces outlive a restart."""

    def __init__(self, directory, on_disk=False, flags=()):
        self._program = require_program("jaeger-all-in-one")
        self._directory, self._on_disk, self._flags = Path(directory), on_disk, flags
        self._directory.mkdir(parents=True, exist_ok=True)
        self._ports = {flag: find_free_port() for flag in _PORT_FLAGS}
        self.forward_url = f"jaeger://127.0.0.1:{self._ports['collector.grpc-server.host-port']}"
        self.url = f"http://127.0.0.1:{self._ports['query.http-server.host-port']}"
        self._running = ExitStack()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        command = [self._program, *(f"--{flag}=127.0.0.1:{port}" for flag, port in self._ports.items())]
        command += self._flags
        if self._on_disk:
            data = self._directory / "badger"
            command += [
                "--badger.ephemeral=false",
                f"--badger.directory-key={data}",
                f"--badger.directory-value={data}",
            ]
        # Its query service would otherwise send traces of itself to a fixed port.
        environment = {"SPAN_STORAGE_TYPE": "badger" if self._on_disk else "memory", "JAEGER_DISABLED": "true"}
        with ExitStack() as starting:
            starting.enter_context(run_process(command, self._directory / "jaeger.log", env=environment))
            for flag in ("collector.grpc-server.host-port", "query.http-server.host-port"):
                wait_until(lambda flag=flag: is_listening(self._ports[flag]))
            self._running = starting.pop_all()
        return self

    def stop(self):
        self._running.close()

    def fetch_trace(self, trace_id):
        """Return Jaeger's JSON for the hexadecimal `trace_id`, or None."""
        response = httpx.get(f"{self.url}/api/traces/{trace_id}", timeout=60, trust_env=False)
        return None if response.status_code == 404 else response.raise_for_status().json()["data"][0]

    def fetch_spans(self, trace_id):
        """Return the trace's spans, each with its tags as a dict under `attributes`."""
        spans = (self.fetch_trace(trace_id) or {"spans": []})["spans"]
        return [span | {"attributes": {tag["key"]: tag["value"] for tag in span["tags"]}} for span in spans]

    def read_counter(self, name):
        """Return the sum of Jaeger's own metric `name`."""
        url = f"http://127.0.0.1:{self._ports['admin.http.host-port']}/metrics"
        text = httpx.get(url, timeout=60, trust_env=False).text
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))
