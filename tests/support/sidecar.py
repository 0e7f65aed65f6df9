"""Runs a real `adktrace sidecar` process on free loopback ports."""

import os
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import find_free_port, run_process, wait_until

COMMAND = (sys.executable, "-m", "adktrace")


def build_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("ADKTRACE_", "OTEL_"))}
    return inherited | variables


def run_command(*arguments, env=None):
    """Run `adktrace ARGUMENTS` and return the completed process."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=build_environment(**env or {}))


class Metrics:
    """One scrape."""

    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def sum_samples(self, name, **labels):
        """Return the sum of the samples of `name` that have `labels`."""
        return sum(s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items())

    def sum_by_label(self, name, label, **labels):
        """Return the non-zero sum for each value of `label`."""
        values = {sample.labels[label] for sample in self.samples if sample.name == name}
        return {value: total for value in values if (total := self.sum_samples(name, **labels, **{label: value}))}


class SidecarProcess:
    """`with SidecarProcess(tmp_path, "--retention", "1h") as sidecar:`. It keeps its ports and data over restarts."""

    command_name = "sidecar"

    def __init__(self, directory, *flags, token=None, env=None, trust=None, **popen_options):
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self.data, self.log_file, self.flags = directory / "data", directory / "sidecar.log", flags
        self.grpc_port, self.http_port = find_free_port(), find_free_port()
        self.endpoint = f"127.0.0.1:{self.grpc_port}"
        self.url = f"{'https' if trust else 'http'}://127.0.0.1:{self.http_port}"
        self.environment = build_environment(**({"ADKTRACE_TOKEN": token} if token else {}), **env or {})
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {token.strip()}"} if token else {},
            verify=ssl.create_default_context(cafile=trust) if trust else False,
            timeout=60,
            trust_env=False,
        )
        self._popen_options = popen_options
        self._running = ExitStack()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception):
        self.http.close()
        self.stop()

    def start(self):
        address_flags = ["--grpc", self.endpoint, "--http", f"127.0.0.1:{self.http_port}", "--data", self.data]
        command = [*COMMAND, self.command_name, *address_flags, *self.flags]
        self.process = self._running.enter_context(
            run_process(command, self.log_file, env=self.environment, **self._popen_options)
        )
        wait_until(self._is_responding, interval=0.02)
        return self

    def stop(self):
        """Stop the process with SIGTERM."""
        self._running.close()

    def kill(self):
        """Stop the process with SIGKILL."""
        self.process.kill()
        self.process.wait()
        self._running.close()

    def restart(self):
        self.kill()
        return self.start()

    @property
    def log(self):
        return self.log_file.read_text()

    def send(self, request, path="/v1/traces"):
        """Post a serialized OTLP request, and return once it is stored."""
        response = self.http.post(path, content=request, headers={"content-type": "application/x-protobuf"})
        return response.raise_for_status()

    def get(self, path, **query):
        return self.http.get(path, params=query or None).raise_for_status().json()

    def scrape_metrics(self):
        return Metrics(self.http.get("/metrics").raise_for_status().text)

    def read_metric(self, name, **labels):
        return self.scrape_metrics().sum_samples(name, **labels)

    def wait_until_forwarded(self, timeout=60):
        wait_until(lambda: self.read_metric("adktrace_sidecar_forward_backlog_spans") == 0, timeout)

    def _is_responding(self):
        assert self.process.poll() is None, self.log
        try:
            return bool(self.http.get("/healthz"))
        except httpx.TransportError:
            return False


class ServerProcess(SidecarProcess):
    """`adktrace server`, on the embedded engine unless the flags have `--clickhouse`."""

    command_name = "server"
