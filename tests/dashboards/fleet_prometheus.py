"""A real Prometheus with the committed alerts, over several sidecars."""

import time

import httpx

from tests.dashboards.grafana import ALERTS, get_expression
from tests.support.programs import wait_until
from tests.support.prometheus import Prometheus


class FleetPrometheus(Prometheus):
    def __init__(self, directory, sidecars):
        super().__init__(directory, sidecars[0].url, [ALERTS])
        self._targets = [sidecar.url.removeprefix("http://") for sidecar in sidecars]
        self._config["scrape_configs"][0]["static_configs"] = [{"targets": self._targets}]

    def wait_for_scrape(self):
        """Return once every sidecar has answered a scrape that began after now."""
        fresh = f"count(up == 1 and timestamp(up) > {time.time()})"
        wait_until(lambda: self.query_sum(fresh) == len(self._targets), interval=0.2)

    def query_stat(self, panel, **variables):
        return self.query_sum(get_expression(panel, **variables))

    def query_chart(self, panel, start, end, step):
        """Return the series of `panel` as a list of (labels, numbers)."""
        result = self.query_api("query_range", query=get_expression(panel, f"{step}s"), start=start, end=end, step=step)
        return [(row["metric"], [float(value) for _, value in row["values"]]) for row in result["result"]]

    def _has_scraped(self):
        try:
            return self.query_sum("up") == len(self._targets)
        except httpx.HTTPError:
            return False
