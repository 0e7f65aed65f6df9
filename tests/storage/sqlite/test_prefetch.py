import threading
from contextlib import contextmanager

import pytest

from adktrace.otlp.errors import BadRequestError
from adktrace.otlp.requests import join_request, split_request
from adktrace.sidecar import parser
from adktrace.sidecar.storage.sqlite.ingest import WriteResult
from adktrace.sidecar.storage.sqlite.prefetch import MAX_PREFETCHED_SPANS
from tests.storage.helpers import build_turn_spans, read_stored_spans, sum_samples
from tests.support.programs import wait_until
from tests.support.spans import build_request


@pytest.fixture
def parser_threads(monkeypatch):
    """The name of the thread that parsed each span."""
    names, read_span = [], parser.read_span

    def record_thread(source, raw):
        names.append(threading.current_thread().name.partition("_")[0])
        return read_span(source, raw)

    monkeypatch.setattr(parser, "read_span", record_thread)
    return names


@contextmanager
def block_commit(store, parser_threads, span_count):
    """Block a commit until `spans_read` spans of the requests submitted in the block have been parsed."""
    taken, submitted = threading.Event(), threading.Event()

    def install_commit_hook(transaction):
        def wait_on_commit(sql):
            if sql == "COMMIT":
                wait_until(lambda: len(parser_threads) >= span_count)

        transaction.db.set_trace_callback(wait_on_commit)
        taken.set()
        submitted.wait()

    store.submit_write(install_commit_hook)
    taken.wait()
    try:
        yield
    finally:
        submitted.set()


def test_spans_are_parsed_once_and_prefetch_is_bounded(store, rng, parser_threads):
    parts = [build_turn_spans(rng, 200) for _ in range(3)]
    with block_commit(store, parser_threads, MAX_PREFETCHED_SPANS):
        futures = [store.write_request(build_request(spans)) for spans in parts]

    assert [future.result() for future in futures] == [WriteResult(accepted=1600)] * 3
    assert parser_threads == ["store-prefetch"] * MAX_PREFETCHED_SPANS + ["store-writer"] * (
        4800 - MAX_PREFETCHED_SPANS
    )
    assert read_stored_spans(store) == [span for spans in parts for span in spans]
    assert sum_samples(store, "model_calls_total") == 1800


def test_prefetched_malformed_or_cancelled_request_does_not_affect_others(store, rng, parser_threads):
    first, malformed, cancelled, last = (build_turn_spans(rng, 10) for _ in range(4))
    source, raw_spans = next(split_request(build_request(malformed)))
    bodies = [
        build_request(first),
        join_request([(source, [*raw_spans, b"\xff"])]),
        *map(build_request, (cancelled, last)),
    ]
    with block_commit(store, parser_threads, 321):
        futures = [store.write_request(body) for body in bodies]
        assert futures[2].cancel()

    with pytest.raises(BadRequestError, match="malformed"):
        futures[1].result()
    assert futures[0].result() == futures[3].result() == WriteResult(accepted=80)
    assert parser_threads.count("store-prefetch") == 321
    assert read_stored_spans(store) == first + last
    assert sum_samples(store, "model_calls_total") == 60
