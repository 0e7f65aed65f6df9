"""Tail sampling: forwards a ratio of all turns, and every turn that failed, was denied or was slow."""

from collections.abc import Iterator, Sequence, Set
from hashlib import blake2b
from typing import NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Status

from adktrace.otlp.messages import ShallowSpan
from adktrace.semconv.score_event import SCORE_SPAN
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.forwarding.backlog import CheckpointWriter, StoredSpan, read_next_batch
from adktrace.sidecar.storage.base import Store
from adktrace.sidecar.storage.turn_summary import RUNNING, Turn

_NORMAL_OUTCOMES = ("ok", "skipped", RUNNING)


class SamplingResult(NamedTuple):
    """The sampling decisions for a sequence of spans."""

    decided_count: int
    """The length of the decided prefix. The next span waits for its turn to end."""
    spans: Sequence[StoredSpan]
    """The sampled and the erased spans of that prefix."""
    trace_ids: frozenset[bytes] = frozenset()
    backfilled_spans: Iterator[StoredSpan] = iter(())
    """Spans that were sampled out before their turn failed, for example in a background task."""


def is_in_sample(id: str, sample_ratio: float) -> bool:
    """Return whether the turn or trace `id` is within `sample_ratio`. Every sidecar and destination agrees on that."""
    return int.from_bytes(blake2b(id.encode(), digest_size=8).digest()) < sample_ratio * 2**64


class Sampler:
    """Samples `sample_ratio` of the turns by id, plus those with a failure or a duration of at least `slow_seconds`."""

    def __init__(self, store: Store, checkpoints: CheckpointWriter, sample_ratio: float, slow_seconds: float) -> None:
        self._store, self._checkpoints = store, checkpoints
        self._sample_ratio, self._slow_seconds = sample_ratio, slow_seconds

    def sample_spans(self, spans: Sequence[StoredSpan]) -> SamplingResult:
        """Decide the longest possible prefix of `spans`."""
        if self._sample_ratio >= 1 or not spans:
            return SamplingResult(len(spans), spans)
        messages = [ShallowSpan.FromString(span.raw) for span in spans]
        trace_ids = [message.trace_id for message in messages]
        must_sample_ids = {
            message.trace_id
            for message in messages
            if message.status.code == Status.STATUS_CODE_ERROR
            # Another sidecar may have forwarded the turn of a score.
            or message.name == SCORE_SPAN
            or self._is_slow(message.end_time_unix_nano - message.start_time_unix_nano)
        }
        decided_count, decided_ids, sampled_ids, newly_sampled_ids = 0, set[bytes](), set[bytes](), set[bytes]()
        for span, trace_id in zip(spans, trace_ids, strict=True):
            if span.raw and trace_id not in decided_ids:
                turns = self._store.find_turns_by_trace(trace_id)
                related_ids = {trace_id}.union(*(turn.trace_ids for turn in turns))
                previously_sampled_ids = self._checkpoints.get_sampled_trace_ids(related_ids)
                is_forced = bool(previously_sampled_ids or related_ids & sampled_ids or related_ids & must_sample_ids)
                is_sampled = is_forced or self._decide_trace(trace_id, turns, span.arrived_at)
                if is_sampled is None:
                    break
                decided_ids.add(trace_id)
                if is_sampled:
                    sampled_ids |= related_ids
                    newly_sampled_ids |= related_ids - previously_sampled_ids
            decided_count += 1
        decided = zip(spans[:decided_count], trace_ids, strict=False)
        return SamplingResult(
            decided_count,
            [span for span, trace_id in decided if trace_id in sampled_ids or not span.raw],
            frozenset(sampled_ids),
            self._read_earlier_spans(newly_sampled_ids, spans[0].position),
        )

    def _decide_trace(self, trace_id: bytes, turns: Sequence[Turn], arrived_at: float) -> bool | None:
        """Return whether to sample `trace_id`, or None if the decision must wait for `turns` to end."""
        if any(self._must_sample_turn(turn) or is_in_sample(turn.turn_id, self._sample_ratio) for turn in turns):
            return True
        if turns and all(turn.outcome != RUNNING for turn in turns):
            return False
        if 0 <= self._store.options.clock() - arrived_at < self._slow_seconds:
            return None
        # A turn that is still running is slow. A trace that still belongs to no turn is sampled by its own id.
        return bool(turns) or is_in_sample(trace_id.hex(), self._sample_ratio)

    def _must_sample_turn(self, turn: Turn) -> bool:
        has_failure = turn.outcome not in _NORMAL_OUTCOMES or turn.tool_errors + turn.denials > 0
        return has_failure or self._is_slow(turn.duration_ns)

    def _is_slow(self, duration_ns: int | None) -> bool:
        return duration_ns is not None and duration_ns >= self._slow_seconds * NANOSECONDS_PER_SECOND

    def _read_earlier_spans(self, trace_ids: Set[bytes], before_position: int) -> Iterator[StoredSpan]:
        for position in self._store.find_batch_positions(trace_ids, before_position):
            # Retention may have deleted the batch since the lookup.
            spans = read_next_batch(self._store, position - 1)
            for span in spans if spans and spans[-1].position == position else ():
                if span.position < before_position and ShallowSpan.FromString(span.raw).trace_id in trace_ids:
                    yield span
