"""The ClickHouse implementation of the storage protocols."""

import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from importlib.util import find_spec
from typing import Self, override

from adktrace.otlp.errors import UnavailableError
from adktrace.semconv.values import NANOSECONDS_PER_SECOND
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.parser import ParsedSpan, RequestParser
from adktrace.sidecar.storage import queries
from adktrace.sidecar.storage.base import ErasureResult, TraceStore, TurnWithSpans, WriteResult
from adktrace.sidecar.storage.clickhouse import (
    erasure,
    step_queries,
    tombstones,
    tool_queries,
    totals,
    turn_lookup,
    turn_queries,
    turn_rows,
)
from adktrace.sidecar.storage.clickhouse.database import TIMEOUT_SECONDS, Database
from adktrace.sidecar.storage.clickhouse.id_index import ClickHouseIdIndex
from adktrace.sidecar.storage.clickhouse.location import ClickHouseLocation
from adktrace.sidecar.storage.clickhouse.migrations import prepare_database
from adktrace.sidecar.storage.clickhouse.span_rows import TurnReport, create_report_row
from adktrace.sidecar.storage.clickhouse.writer import Writer
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.results import groups, steps, turns
from adktrace.sidecar.storage.search import search_id
from adktrace.sidecar.storage.turn_summary import LOST, RUNNING, RunningTurn, Turn
from adktrace.sidecar.storage.write_queue import WriteQueue

_ERASURE_TIMEOUT_SECONDS = 3600


class ClickHouseStore(TraceStore):
    """A store in the database at `location`, which it creates or upgrades. Other processes may use the same one.

    The default `parser` removes content. The constructor raises StartupError if the database cannot be used. Any
    method raises UnavailableError if ClickHouse fails, or does not respond within `timeout_seconds`.

    Attributes:
        database: Runs statements on the store's tables.
    """

    def __init__(
        self,
        location: ClickHouseLocation,
        options: StoreOptions | None = None,
        parser: RequestParser | None = None,
        timeout_seconds: float = TIMEOUT_SECONDS,
    ) -> None:
        extra, module = ("chdb", "chdb") if location.directory else ("clickhouse", "clickhouse_connect")
        if not (find_spec(module) and find_spec("clickhouse_connect")):
            raise StartupError(f"Storing spans in {location} requires an extra: pip install 'adktrace[{extra}]'")
        self.options = options or StoreOptions()
        self.database = Database(location, self.options, timeout_seconds)
        try:
            if location.directory:
                location.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            prepare_database(self.database)
        except (UnavailableError, StartupError, OSError) as error:
            self.database.close()
            raise StartupError(str(error)) from None
        self._queue = WriteQueue()
        self._writer = Writer(self.database, self._queue, parser or RequestParser(keep_content=False))
        self._thread = threading.Thread(target=self._writer.process_queue, name="store-writer", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @override
    def close(self, timeout_seconds: float | None = None) -> None:
        self._queue.close()
        self._thread.join(timeout_seconds)
        self.database.close()

    @override
    def write_request(self, request: bytes) -> Future[WriteResult]:
        if health_error := self.get_health_error():
            raise UnavailableError(health_error)
        return self._queue.submit_write(request)

    @override
    def record_running_turns(self, running_turns: Sequence[RunningTurn]) -> Future[None]:
        return self._submit_reports(running_turns, RUNNING)

    @override
    def record_lost_turns(self, lost_turns: Sequence[RunningTurn]) -> Future[None]:
        return self._submit_reports(lost_turns, LOST)

    def _submit_reports(self, unfinished_turns: Sequence[RunningTurn], outcome: str) -> Future[None]:
        now_ns = int(self.options.clock() * NANOSECONDS_PER_SECOND)
        reports = [TurnReport(turn, outcome, now_ns) for turn in unfinished_turns]
        return self._queue.submit_write(lambda version: [create_report_row(report, version) for report in reports])

    @override
    def get_health_error(self) -> str | None:
        return self._writer.health_error if self._thread.is_alive() else "The store has stopped."

    @override
    def load_spans_by_turn(self, turn_ids: Collection[str]) -> Mapping[str, Sequence[ParsedSpan]]:
        return turn_lookup.load_spans_by_turn(self.database, turn_ids)

    @override
    def get_span(self, turn: Turn, span_id: str) -> ParsedSpan | None:
        spans = turn_lookup.load_turn_spans(self.database, turn)
        return next((parsed for parsed in spans if parsed.span.span_id.hex() == span_id), None)

    @override
    def get_end_position(self) -> int:
        return int(self.database.fetch_column(t"SELECT count() FROM spans")[0])

    @override
    def get_overview_and_page(self, params: queries.TurnsPageQuery) -> tuple[turns.Overview, turns.TurnList]:
        return self.get_overview(params), self.list_turns(params)

    @override
    def search_id(self, user_input: str) -> turns.Matches:
        return search_id(ClickHouseIdIndex(self.database), user_input)

    @override
    def get_delivery(self, trace_id: bytes) -> steps.Delivery:
        return steps.Delivery(bool(self.get_span_ids([trace_id])), {})

    @override
    def erase_user(self, user_id: str) -> ErasureResult:
        with closing(self.database.copy_with_timeout(_ERASURE_TIMEOUT_SECONDS)) as db:
            return erasure.erase_user(db, user_id)

    @override
    def find_erased_turn_ids(self, turn_ids: Collection[str]) -> set[str]:
        return tombstones.find_erased_turn_ids(self.database, turn_ids)

    @override
    def find_turns(self, id: str) -> Sequence[Turn]:
        return turn_lookup.find_turns(self.database, id)

    @override
    def find_turns_by_trace(self, trace_id: bytes) -> Sequence[Turn]:
        return turn_lookup.find_turns_by_trace(self.database, trace_id)

    @override
    def load_turns(self, turn_ids: Collection[str]) -> Mapping[str, Turn]:
        return turn_rows.load_turns(self.database, turn_ids)

    @override
    def list_turns_with_pending_requests(self, now_ns: int) -> Sequence[Turn]:
        return turn_lookup.list_turns_with_pending_requests(self.database, now_ns)

    @override
    def get_turn(self, id: str) -> TurnWithSpans | None:
        return turn_lookup.get_turn(self.database, id)

    @override
    def get_span_ids(self, trace_ids: Collection[bytes]) -> set[tuple[bytes, bytes]]:
        return turn_lookup.get_span_ids(self.database, trace_ids)

    @override
    def list_turns(self, params: queries.TurnQuery) -> turns.TurnList:
        return turn_queries.list_turns(self.database, params)

    @override
    def get_overview(self, params: queries.OverviewQuery) -> turns.Overview:
        return totals.get_overview(self.database, params)

    @override
    def get_breakdown(self, params: queries.BreakdownQuery) -> groups.Breakdown:
        return totals.get_breakdown(self.database, params)

    @override
    def get_group_statistics(
        self, params: queries.TurnFilter, by: str, keys: Collection[str | None]
    ) -> dict[str | None, groups.GroupStatistics]:
        return totals.get_group_statistics(self.database, params, by, keys)

    @override
    def get_filter_values(self) -> turns.Names:
        return turn_queries.get_filter_values(self.database)

    @override
    def get_session(self, params: queries.SessionQuery) -> turns.Session | None:
        return turn_queries.get_session(self.database, params)

    @override
    def get_state_writes(self, params: queries.SessionKey) -> steps.StateWrites:
        return turn_queries.get_state_writes(self.database, params)

    @override
    def get_tool_report(self, params: queries.StepFilter) -> steps.ToolReport:
        return tool_queries.get_tool_report(self.database, params)

    @override
    def list_permission_decisions(self, params: queries.PermissionQuery) -> steps.PermissionLog:
        return step_queries.list_permission_decisions(self.database, params)

    @override
    def get_denial_report(self, params: queries.StepFilter) -> steps.DenialReport:
        return step_queries.get_denial_report(self.database, params)

    @override
    def list_artifacts(self, params: queries.ArtifactSearch) -> steps.ArtifactList:
        return step_queries.list_artifacts(self.database, params)

    @override
    def get_artifact_history(self, params: queries.ArtifactQuery) -> steps.ArtifactHistory | None:
        return step_queries.get_artifact_history(self.database, params)
