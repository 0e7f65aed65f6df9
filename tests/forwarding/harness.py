"""An in-process store with forwarders."""

from contextlib import contextmanager

from adktrace.sidecar.config import SidecarSettings
from adktrace.sidecar.forwarding import run_forwarders
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.store import SqliteStore
from tests.storage.helpers import get_samples
from tests.support.programs import wait_until
from tests.support.spans import TurnSpans


@contextmanager
def open_forwarding_store(directory, *urls, options=None, stop_seconds=1, **flags):
    settings = SidecarSettings.load(forward=urls, **flags)
    names = tuple(destination.name for destination in settings.forward)
    with (
        SqliteStore(directory / "data", StoreOptions(destinations=names, **options or {})) as store,
        run_forwarders(store, settings, stop_seconds),
    ):
        yield store


def get_backlog_size(store, destination_index=0):
    return store.get_backlog_size(store.options.destinations[destination_index])


def wait_for_results(store, destination_index=0):
    """Wait until the destination's backlog is empty, and return its nonzero result counters."""
    wait_until(lambda: get_backlog_size(store, destination_index) == 0)
    return {
        dict(labels)["result"]: value
        for (name, labels), value in get_samples(store).items()
        if value
        and name.endswith("_total")
        and ("destination", store.options.destinations[destination_index]) in labels
    }


def build_turn_spans(rng, count):
    """Return the spans of `count` turns, eight per turn."""
    return [span for _ in range(count) for span in TurnSpans(rng).add_typical_steps().spans]


def get_span_ids(spans):
    return sorted(span.span_id for span in spans)
