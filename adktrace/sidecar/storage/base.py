"""The protocols that a storage backend implements, and the values and errors that they use."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from adktrace.metrics.aggregation import Series
from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.parser import ParsedSpan
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.turn_summary import RunningTurn, Turn

# Building the query models is slow, and ingestion does not need them.
lazy from adktrace.sidecar.storage import queries
lazy from adktrace.sidecar.storage.results import groups, steps, turns

MAX_MATCHES = 100
"""The maximum number of turns that a lookup by id returns."""

MAX_LOST_TURNS = 10_000

FORWARDING_RESULTS = ("sent", "refused", "expired", "sampled_out", "recalled", "erased")
"""The values of the `result` label of the forwarded spans counter."""


class CorruptionError(UnavailableError):
    """Stored data cannot be decoded. Any read method may raise it."""

    def __init__(self, location: object, cause: object) -> None:
        super().__init__(
            f"The data in {location} is corrupt: {cause!s:.100}. Restore the directory from a backup, or move it away.",
            retry_after=5,
        )


@dataclass(slots=True)
class WriteResult:
    """The span counts of one stored request."""

    accepted: int = 0
    duplicate: int = 0
    rejected: int = 0
    """Spans without a valid trace id and span id."""


@dataclass(slots=True)
class ErasureResult:
    """The number of turns and spans that an erasure removed."""

    turns: int
    spans: int


class TurnWithSpans(NamedTuple):
    """A turn's summary and spans, read from one snapshot."""

    turn: Turn
    spans: list[ParsedSpan]
    """Ordered by start time."""
    related_turn_ids: list[str]
    """Other turns that share a trace id, or a third-party invocation id. Oldest first."""
    score_spans: Sequence[ParsedSpan] = ()
    """The spans that contain its scores. Most are not among `spans`."""


class SpanBatch(NamedTuple):
    """Consecutive spans of the forwarding log. A span's position is its 1-based index among all spans ever stored."""

    position: int
    """The position of the last span."""
    span_count: int
    arrived_at: float
    request: bytes
    """The spans as a serialized ExportTraceServiceRequest. An erased span is empty, and keeps its position."""


class Checkpoint(NamedTuple):
    """The forwarding results of the spans between the previous checkpoint and `position`."""

    position: int
    result_counts: Mapping[str, int]
    sampled_trace_ids: frozenset[bytes] = frozenset()
    backfilled_count: int = 0
    """Earlier spans that were sampled out, and then sent because their trace was sampled."""


class SpanWriter(Protocol):
    """Stores spans and turn states. Writes apply in call order, and each future completes once its write is durable."""

    def write_request(self, request: bytes) -> Future[WriteResult]:
        """Store a serialized ExportTraceServiceRequest atomically, skipping duplicate spans.

        The call or the future raises UnavailableError. If the future raises BadRequestError, nothing was stored.
        """

    def record_running_turns(self, running_turns: Sequence[RunningTurn]) -> Future[None]:
        """List `running_turns` as running, even if no span has arrived. A part that has ended is unchanged."""

    def record_lost_turns(self, lost_turns: Sequence[RunningTurn]) -> Future[None]:
        """List `lost_turns` as lost, even if no span has arrived. A part's root span takes precedence."""

    def get_health_error(self) -> str | None:
        """Return the reason why spans cannot be stored, or None if they can."""


class TraceReader(Protocol):
    """Queries stored turns and steps. Each call reads one consistent snapshot."""

    def find_turns(self, id: str) -> Sequence[Turn]:
        """Return the turns whose turn id, else invocation id, else trace id is `id`, oldest first."""

    def find_turns_by_trace(self, trace_id: bytes) -> Sequence[Turn]:
        """Return the turns that have a span in the trace `trace_id`, oldest first."""

    def load_turns(self, turn_ids: Collection[str]) -> Mapping[str, Turn]:
        """Return the stored turns among `turn_ids`, keyed by turn id."""

    def list_turns_with_pending_requests(self, now_ns: int) -> Sequence[Turn]:
        """Return the turns whose `pending_until_ns` is after `now_ns`, oldest first."""

    def get_turn(self, id: str) -> TurnWithSpans | None:
        """Return the first result of `find_turns(id)` with its spans, or None if there is none."""

    def load_spans_by_turn(self, turn_ids: Collection[str]) -> Mapping[str, Sequence[ParsedSpan]]:
        """Return the `spans` that `get_turn` has for each stored turn among `turn_ids`, keyed by turn id."""

    def get_span(self, turn: Turn, span_id: str) -> ParsedSpan | None:
        """Return the span with the hexadecimal `span_id` from the traces of `turn`, or None."""

    def get_span_ids(self, trace_ids: Collection[bytes]) -> set[tuple[bytes, bytes]]:
        """Return a set that contains the (trace id, span id) pair of every stored span in `trace_ids`."""

    def get_end_position(self) -> int:
        """Return a number that changes when spans are stored. In a ForwardingLog, it is the last span's position."""

    def list_turns(self, params: queries.TurnQuery) -> turns.TurnList:
        """Return one page of the turns that match `params`, in the order of `params.sort`."""

    def get_overview(self, params: queries.OverviewQuery) -> turns.Overview:
        """Return totals over the turns that match `params`."""

    def get_overview_and_page(self, params: queries.TurnsPageQuery) -> tuple[turns.Overview, turns.TurnList]:
        """Return the overview and one page for `params`."""

    def get_breakdown(self, params: queries.BreakdownQuery) -> groups.Breakdown:
        """Return totals over the turns that match `params`, for each value of `params.by`."""

    def get_group_statistics(
        self, params: queries.TurnFilter, by: str, keys: Collection[str | None]
    ) -> dict[str | None, groups.GroupStatistics]:
        """Return the sums over the finished turns that match `params`, for each of the values `keys` of `by`."""

    def get_filter_values(self) -> turns.Names:
        """Return the services, agents, tools, models and labels of recent turns."""

    def get_session(self, params: queries.SessionQuery) -> turns.Session | None:
        """Return one page of a session's turns with cumulative usage, or None if it has no turn."""

    def get_state_writes(self, params: queries.SessionKey) -> steps.StateWrites:
        """Return the steps of a session's newest turns that wrote each state key."""

    def search_id(self, user_input: str) -> turns.Matches:
        """Return the turns, sessions, user, task or span that `user_input` identifies."""

    def get_tool_report(self, params: queries.StepFilter) -> steps.ToolReport:
        """Return each tool's call counts and grouped failures."""

    def list_permission_decisions(self, params: queries.PermissionQuery) -> steps.PermissionLog:
        """Return one page of permission decisions, the latest first."""

    def get_denial_report(self, params: queries.StepFilter) -> steps.DenialReport:
        """Return the trend of each tool's denials."""

    def list_artifacts(self, params: queries.ArtifactSearch) -> steps.ArtifactList:
        """Return the most recently used artifacts that match `params`."""

    def get_artifact_history(self, params: queries.ArtifactQuery) -> steps.ArtifactHistory | None:
        """Return an artifact's versions, or None if no use of it is stored."""

    def get_delivery(self, trace_id: bytes) -> steps.Delivery:
        """Return whether the trace `trace_id` is stored, and which destinations' cursors have passed it."""


class ForwardingLog(Protocol):
    """The stored spans in order of arrival, with one cursor for each destination."""

    def register_destination(self, destination: str) -> Future[None]:
        """Create the counters of `destination` at zero, so that an alert sees their first increment."""

    def read_batches(self, after_position: int, limit: int = 1) -> list[SpanBatch]:
        """Return up to `limit` batches, starting with the first that has a span after `after_position`."""

    def get_erasure_version(self) -> int:
        """Return a number that changes when spans are erased. Batches that were read before may contain those spans."""

    def get_batch_remainder(self, after_position: int) -> tuple[int, int]:
        """Return the next batch's position and its span count after `after_position`, without decoding it."""

    def find_batch_positions(self, trace_ids: Collection[bytes], before_position: int) -> list[int]:
        """Return the sorted positions of the batches that contain `trace_ids` and start before `before_position`."""

    def get_cursor(self, destination: str) -> int:
        """Return the last position processed for `destination`. A new one starts before the oldest stored span."""

    def get_backlog_size(self, destination: str) -> int:
        """Return the number of spans after the cursor of `destination`."""

    def save_checkpoints(self, destination: str, checkpoints: Sequence[Checkpoint]) -> Future[None]:
        """Advance the cursor of `destination` and count the results, atomically. Each span is counted once."""

    def get_sampled_trace_ids(self, destination: str, trace_ids: Collection[bytes]) -> set[bytes]:
        """Return those of `trace_ids` that a saved checkpoint of `destination` lists as sampled."""

    def list_lost_turn_ids(self) -> list[str]:
        """Return the ids of the newest MAX_LOST_TURNS lost turns, newest first."""


class MetricReader(Protocol):
    """Reads the cumulative metrics, which are committed together with the spans that they count."""

    def load_series(self) -> list[Series]:
        """Return the current state of every series."""


class UserEraser(Protocol):
    """Erases a user's data."""

    def erase_user(self, user_id: str) -> ErasureResult:
        """Remove the turns and spans of `user_id`, and return once the storage holds no copy of them.

        Metric totals and positions are unchanged. Later writes ignore the erased turns and traces.

        Raises:
            ValueError: `user_id` is empty.
            UnavailableError: The erasure is incomplete. It can be repeated.
        """

    def find_erased_turn_ids(self, turn_ids: Collection[str]) -> set[str]:
        """Return those of `turn_ids` that were erased."""


class TraceStore(SpanWriter, UserEraser, TraceReader, Protocol):
    """The storage backend of a server. All methods are thread-safe."""

    options: StoreOptions

    def close(self, timeout_seconds: float | None = None) -> None:
        """Commit the queued writes. Those still pending after `timeout_seconds` are never acknowledged."""


class Store(TraceStore, ForwardingLog, MetricReader, Protocol):
    """The storage backend of a sidecar, which also counts and forwards."""
