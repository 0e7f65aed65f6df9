"""Runs a real Prometheus that scrapes one target every second."""

import json
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.support.programs import find_free_port, require_program, run_process, wait_until


class Prometheus:
    """`with Prometheus(tmp_path, sidecar.url) as prometheus:` returns after the first successful scrape."""

    def __init__(self, directory, target_url, rule_files=(), token=None, job="adktrace"):
        self._program = require_program("prometheus")
        self._directory = Path(directory) / "prometheus"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._address = f"127.0.0.1:{find_free_port()}"
        self.url = f"http://{self._address}"
        scrape = {"job_name": job, "static_configs": [{"targets": [target_url.removeprefix("http://")]}]}
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(file) for file in rule_files],
            "scrape_configs": [scrape | ({"authorization": {"credentials": token}} if token else {})],
        }

    def __enter__(self):
        config = self._directory / "prometheus.yml"
        config.write_text(json.dumps(self._config))
        command = [
            self._program,
            f"--config.file={config}",
            f"--storage.tsdb.path={self._directory / 'data'}",
            f"--web.listen-address={self._address}",
            "--enable-feature=exemplar-storage",
        ]
        with ExitStack() as starting:
            starting.enter_context(run_process(command, self._directory / "prometheus.log"))
            wait_until(self._has_scraped, interval=0.2)
            self._running = starting.pop_all()
        return self

    def __exit__(self, *exception):
        self._running.close()

    def query_api(self, path, **query):
        """Return the `data` of a request to /api/v1/PATH."""
        response = httpx.get(f"{self.url}/api/v1/{path}", params=query, timeout=60, trust_env=False)
        return response.raise_for_status().json()["data"]

    def query(self, expression):
        """Return the result of `expression` as a list of (labels, number)."""
        return [(row["metric"], float(row["value"][1])) for row in self.query_api("query", query=expression)["result"]]

    def query_sum(self, expression):
        """Return the sum of the expression's series, or None if it has none."""
        rows = self.query(expression)
        return sum(number for _, number in rows) if rows else None

    def _has_scraped(self):
        try:
            return self.query_sum("up") == 1
        except httpx.HTTPError:
            return False
