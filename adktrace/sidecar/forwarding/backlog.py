"""A destination's backlog: reads the unsent spans, and saves checkpoints without blocking on the disk."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from adktrace.otlp.requests import Source, split_request
from adktrace.sidecar.storage.base import Checkpoint, CorruptionError, ForwardingLog

MAX_REQUEST_BYTES = 1 << 20


class StoredSpan(NamedTuple):
    """A serialized span with its position in the forwarding log."""

    position: int
    arrived_at: float
    source: Source
    raw: bytes
    """Empty if the span is erased."""
    erasure_version: int = 0
    """The log's erasure version before the span was read."""

    @property
    def size(self) -> int:
        """The size in bytes if the resource and scope are repeated for every span, as in some Jaeger requests."""
        return len(self.raw) + len(self.source.resource) + len(self.source.scope)


def read_next_batch(log: ForwardingLog, after_position: int) -> list[StoredSpan]:
    """Return all spans of the first batch that has one after `after_position`, in order of position."""
    erasure_version, spans = log.get_erasure_version(), []
    for batch in log.read_batches(after_position):
        position = batch.position - batch.span_count
        for source, raw_spans in split_request(batch.request):
            for raw in raw_spans:
                position += 1
                spans.append(StoredSpan(position, batch.arrived_at, source, raw, erasure_version))
    return spans


def apply_erasures(log: ForwardingLog, spans: Sequence[StoredSpan]) -> Sequence[StoredSpan]:
    """Return `spans`, in which those that were erased since they were read from `log` are empty."""
    erasure_version = log.get_erasure_version()
    if all(span.erasure_version == erasure_version for span in spans):
        return spans
    stored_spans: dict[int, StoredSpan] = {}
    for span in spans:
        if span.position not in stored_spans:
            stored_spans |= {stored.position: stored for stored in read_next_batch(log, span.position - 1)}
    # An erasure cannot mark a span that retention has deleted, so that span may be the user's too.
    return [stored_spans.get(span.position) or span._replace(raw=b"") for span in spans]


def split_into_requests(spans: Iterator[StoredSpan], max_spans: int) -> Iterator[list[StoredSpan]]:
    """Group `spans` into lists of at most `max_spans` and MAX_REQUEST_BYTES. A larger span gets its own list."""
    request: list[StoredSpan] = []
    size_bytes = 0
    for span in spans:
        size_bytes += span.size
        if request and (size_bytes > MAX_REQUEST_BYTES or len(request) == max_spans):
            yield request
            request, size_bytes = [], span.size
        request.append(span)
    if request:
        yield request


class Backlog:
    """A queue of the spans in `log` after `position`."""

    def __init__(self, log: ForwardingLog, position: int) -> None:
        self._log, self._read_position = log, position
        self._buffer: deque[StoredSpan] = deque()

    @property
    def has_buffered_spans(self) -> bool:
        """Whether more spans were read than removed."""
        return bool(self._buffer)

    def peek_spans(self, max_spans: int) -> Sequence[StoredSpan]:
        """Return the spans of the next request, at most `max_spans`, without removing them."""
        return apply_erasures(self._log, next(split_into_requests(self._iterate_spans(), max_spans), []))

    def remove_spans(self, count: int) -> None:
        """Remove the first `count` spans."""
        for _ in range(count):
            self._buffer.popleft()

    def skip_corrupt_batch(self) -> tuple[int, int]:
        """Skip the batch for which `peek_spans` raised CorruptionError. Return the new position and the span count."""
        self._read_position, span_count = self._log.get_batch_remainder(self._read_position)
        return self._read_position, span_count

    def _iterate_spans(self) -> Iterator[StoredSpan]:
        yield from self._buffer
        while True:
            try:
                spans = read_next_batch(self._log, self._read_position)
            except CorruptionError:
                if self._buffer:
                    return
                raise
            if not spans:
                return
            spans = [span for span in spans if span.position > self._read_position]
            self._buffer += spans
            self._read_position = spans[-1].position
            yield from spans


MAX_UNSAVED_CHECKPOINTS = 64


class CheckpointWriter:
    """Not thread-safe. After a crash, the spans of unsaved checkpoints are sent again, and counted only then."""

    def __init__(self, log: ForwardingLog, destination: str) -> None:
        self._log, self._destination = log, destination
        self._unsaved: list[Checkpoint] = []
        self._commits: list[tuple[Future[None], int]] = []

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Start saving `checkpoint`."""
        self._unsaved.append(checkpoint)
        self._submit_unsaved()

    def poll_commits(self) -> bool:
        """Collect finished commits and retry failed ones. Return False while too many checkpoints are unsaved."""
        while self._commits and self._commits[0][0].done():
            commit, position = self._commits.pop(0)
            if not commit.exception():
                self._unsaved = [checkpoint for checkpoint in self._unsaved if checkpoint.position > position]
        if self._unsaved and not self._commits:
            self._submit_unsaved()
        return len(self._unsaved) < MAX_UNSAVED_CHECKPOINTS

    def get_sampled_trace_ids(self, trace_ids: Collection[bytes]) -> set[bytes]:
        """Return those of `trace_ids` that a saved or unsaved checkpoint lists as sampled."""
        saved = self._log.get_sampled_trace_ids(self._destination, trace_ids)
        return saved.union(*(checkpoint.sampled_trace_ids.intersection(trace_ids) for checkpoint in self._unsaved))

    def _submit_unsaved(self) -> None:
        # Each commit repeats the earlier checkpoints, because their commits may still fail.
        commit = self._log.save_checkpoints(self._destination, tuple(self._unsaved))
        self._commits.append((commit, self._unsaved[-1].position))
