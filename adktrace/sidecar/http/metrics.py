"""The response to a Prometheus scrape."""

import gzip
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client.exposition import choose_encoder, gzip_accepted
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.responses import Response

from adktrace.metrics.definitions import FORWARD_BACKLOG, SERVER_RETRIES, SERVER_SAMPLED_SIDECARS, SERVER_SPANS
from adktrace.metrics.exposition import build_families, build_new_totals_family, create_family
from adktrace.sidecar.live.sampled_sidecars import SampledSidecars
from adktrace.sidecar.live.steps import LiveSteps
from adktrace.sidecar.receivers.server_handler import ServerExportHandler
from adktrace.sidecar.storage.base import Store


class SidecarCollector(NamedTuple):
    """The agent metrics and the metrics of the sidecar itself."""

    store: Store
    live_steps: LiveSteps

    def collect(self) -> Iterator[Family]:
        """Yield every metric family."""
        backlog = create_family(FORWARD_BACKLOG)
        # Read the backlog first, so that the counters include every span that has left it.
        for name in self.store.options.destinations:
            backlog.add_sample(backlog.name, {"destination": name}, self.store.get_backlog_size(name))
        series = self.store.load_series()
        yield from build_families(series)
        yield from self.live_steps.build_gauges()
        yield from self.live_steps.approvals.build_gauges()
        yield build_new_totals_family(series)
        yield backlog


class ServerCollector(NamedTuple):
    """The metrics of one server replica. The sidecars count the agents' steps."""

    handler: ServerExportHandler
    sampled_sidecars: SampledSidecars

    def collect(self) -> Iterator[Family]:
        """Yield every metric family."""
        spans, retries, sampled = map(create_family, (SERVER_SPANS, SERVER_RETRIES, SERVER_SAMPLED_SIDECARS))
        for result, span_count in self.handler.span_counts.items():
            spans.add_sample(SERVER_SPANS.name, {"result": result}, span_count)
        retries.add_sample(SERVER_RETRIES.name, {}, self.handler.retry_count)
        sampled.add_sample(sampled.name, {}, len(self.sampled_sidecars.list_sidecars()))
        yield from (spans, retries, sampled)


def render_metrics(collector: Collector, request_headers: Headers) -> Response:
    """Return the metrics of `collector`, in the exposition format and compression that `request_headers` accept."""
    encode, content_type = choose_encoder(request_headers.get("accept", ""))
    body, headers = encode(collector), {"content-type": content_type}
    if gzip_accepted(request_headers.get("accept-encoding", "")):
        body, headers["content-encoding"] = gzip.compress(body, 1), "gzip"
    return Response(body, headers=headers)
