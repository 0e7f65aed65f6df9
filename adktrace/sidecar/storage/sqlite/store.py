"""The SQLite implementation of the storage protocols."""

import sqlite3
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Concatenate, Self, override

from adktrace.metrics.aggregation import Series
from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.parser import ParsedSpan, RequestParser
from adktrace.sidecar.storage.base import Checkpoint, ErasureResult, SpanBatch, Store, TurnWithSpans, WriteResult
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite import batches, cursors, series_rows, tombstones, turn_lookup, turn_rows
from adktrace.sidecar.storage.sqlite.database import Database, DiskBudget
from adktrace.sidecar.storage.sqlite.eraser import Eraser
from adktrace.sidecar.storage.sqlite.ingest import record_live_reports
from adktrace.sidecar.storage.sqlite.transaction import Transaction
from adktrace.sidecar.storage.sqlite.writer import Writer
from adktrace.sidecar.storage.turn_summary import LOST, RUNNING, RunningTurn, Turn
from adktrace.sidecar.storage.write_queue import WriteQueue

# Building the query models is slow, and ingestion does not need them.
lazy from adktrace.sidecar.storage import queries
lazy from adktrace.sidecar.storage.results import groups, steps, turns
lazy from adktrace.sidecar.storage.search import search_id
lazy from adktrace.sidecar.storage.sqlite import group_statistics, step_queries, tool_queries, totals, turn_queries
lazy from adktrace.sidecar.storage.sqlite.id_index import SqliteIdIndex


class SqliteStore(Store):
    """A store in `directory`, with one writer thread and any number of readers.

    The default `parser` removes content. The constructor raises StartupError if `directory` cannot be used.
    """

    def __init__(
        self, directory: Path, options: StoreOptions | None = None, parser: RequestParser | None = None
    ) -> None:
        self.options = options or StoreOptions()
        self._database = Database(directory, DiskBudget(self.options.max_disk_bytes))
        self._queue = WriteQueue()
        self._eraser = Eraser(self._database, self._queue)
        self._writer = Writer(self._database, self._queue, self.options, parser or RequestParser(keep_content=False))
        if self._writer.is_corrupt:
            self._database.close()
            raise StartupError(self._writer.health_error)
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
        if not self._thread.is_alive():
            self._database.close()

    def submit_write[T](self, operation: Callable[[Transaction], T]) -> Future[T]:
        """Run the short `operation` in the writer's next transaction. It may run again after a rollback."""
        return self._queue.submit_write(operation)

    def open_snapshot(self) -> AbstractContextManager[sqlite3.Connection]:
        """Return a context manager for a read-only connection that sees one committed state."""
        return self._database.open_snapshot()

    def _run_query[**P, T](
        self, query: Callable[Concatenate[sqlite3.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self.open_snapshot() as db:
            return query(db, *args, **kwargs)

    @override
    def write_request(self, request: bytes) -> Future[WriteResult]:
        if health_error := self.get_health_error():
            raise UnavailableError(health_error)
        return self._queue.submit_write(request)

    @override
    def record_running_turns(self, running_turns: Sequence[RunningTurn]) -> Future[None]:
        return self.submit_write(lambda transaction: record_live_reports(transaction, running_turns, RUNNING))

    @override
    def record_lost_turns(self, lost_turns: Sequence[RunningTurn]) -> Future[None]:
        return self.submit_write(lambda transaction: record_live_reports(transaction, lost_turns, LOST))

    @override
    def get_health_error(self) -> str | None:
        return self._writer.health_error if self._thread.is_alive() else "The store has stopped."

    @override
    def erase_user(self, user_id: str) -> ErasureResult:
        return self._eraser.erase_user(user_id)

    @override
    def find_erased_turn_ids(self, turn_ids: Collection[str]) -> set[str]:
        return self._run_query(tombstones.find_erased_turn_ids, turn_ids)

    @override
    def get_erasure_version(self) -> int:
        return self._eraser.version

    @override
    def register_destination(self, destination: str) -> Future[None]:
        return self.submit_write(lambda transaction: cursors.register_destination(transaction, destination))

    @override
    def save_checkpoints(self, destination: str, checkpoints: Sequence[Checkpoint]) -> Future[None]:
        return self.submit_write(lambda transaction: cursors.save_checkpoints(transaction, destination, checkpoints))

    @override
    def find_turns(self, id: str) -> Sequence[Turn]:
        return self._run_query(turn_lookup.find_turns, id)

    @override
    def find_turns_by_trace(self, trace_id: bytes) -> Sequence[Turn]:
        return self._run_query(turn_lookup.find_turns_by_trace, trace_id)

    @override
    def load_turns(self, turn_ids: Collection[str]) -> Mapping[str, Turn]:
        return self._run_query(turn_rows.load_turns, turn_ids)

    @override
    def list_turns_with_pending_requests(self, now_ns: int) -> Sequence[Turn]:
        return self._run_query(turn_lookup.list_turns_with_pending_requests, now_ns)

    @override
    def get_turn(self, id: str) -> TurnWithSpans | None:
        return self._run_query(turn_lookup.get_turn, id)

    @override
    def load_spans_by_turn(self, turn_ids: Collection[str]) -> Mapping[str, Sequence[ParsedSpan]]:
        return self._run_query(turn_lookup.load_spans_by_turn, turn_ids)

    @override
    def get_span(self, turn: Turn, span_id: str) -> ParsedSpan | None:
        return self._run_query(turn_lookup.get_span, turn, span_id)

    @override
    def get_span_ids(self, trace_ids: Collection[bytes]) -> set[tuple[bytes, bytes]]:
        return self._run_query(turn_lookup.get_span_ids, trace_ids)

    @override
    def get_end_position(self) -> int:
        return self._run_query(batches.get_end_position)

    @override
    def list_turns(self, params: queries.TurnQuery) -> turns.TurnList:
        return self._run_query(turn_queries.list_turns, params)

    @override
    def get_overview(self, params: queries.OverviewQuery) -> turns.Overview:
        return self._run_query(turn_queries.get_overview, params)

    @override
    def get_overview_and_page(self, params: queries.TurnsPageQuery) -> tuple[turns.Overview, turns.TurnList]:
        return self._run_query(turn_queries.get_overview_and_page, params)

    @override
    def get_breakdown(self, params: queries.BreakdownQuery) -> groups.Breakdown:
        return self._run_query(totals.compute_breakdown, params)

    @override
    def get_group_statistics(
        self, params: queries.TurnFilter, by: str, keys: Collection[str | None]
    ) -> dict[str | None, groups.GroupStatistics]:
        return self._run_query(group_statistics.compute_group_statistics, params, by, keys)

    @override
    def get_filter_values(self) -> turns.Names:
        return self._run_query(turn_queries.get_filter_values)

    @override
    def get_session(self, params: queries.SessionQuery) -> turns.Session | None:
        return self._run_query(turn_queries.get_session, params)

    @override
    def get_state_writes(self, params: queries.SessionKey) -> steps.StateWrites:
        return self._run_query(turn_queries.get_state_writes, params)

    @override
    def search_id(self, user_input: str) -> turns.Matches:
        with self.open_snapshot() as db:
            return search_id(SqliteIdIndex(db), user_input)

    @override
    def get_tool_report(self, params: queries.StepFilter) -> steps.ToolReport:
        return self._run_query(tool_queries.get_tool_report, params)

    @override
    def list_permission_decisions(self, params: queries.PermissionQuery) -> steps.PermissionLog:
        return self._run_query(step_queries.list_permission_decisions, params)

    @override
    def get_denial_report(self, params: queries.StepFilter) -> steps.DenialReport:
        return self._run_query(step_queries.get_denial_report, params)

    @override
    def list_artifacts(self, params: queries.ArtifactSearch) -> steps.ArtifactList:
        return self._run_query(step_queries.list_artifacts, params)

    @override
    def get_artifact_history(self, params: queries.ArtifactQuery) -> steps.ArtifactHistory | None:
        return self._run_query(step_queries.get_artifact_history, params)

    @override
    def get_delivery(self, trace_id: bytes) -> steps.Delivery:
        return self._run_query(cursors.get_delivery, trace_id, self.options.destinations)

    @override
    def read_batches(self, after_position: int, limit: int = 1) -> list[SpanBatch]:
        return self._run_query(batches.read_batches, after_position, limit)

    @override
    def get_batch_remainder(self, after_position: int) -> tuple[int, int]:
        return self._run_query(batches.get_batch_remainder, after_position)

    @override
    def find_batch_positions(self, trace_ids: Collection[bytes], before_position: int) -> list[int]:
        return self._run_query(batches.find_batch_positions, trace_ids, before_position)

    @override
    def get_cursor(self, destination: str) -> int:
        return self._run_query(cursors.get_cursor, destination)

    @override
    def get_backlog_size(self, destination: str) -> int:
        return self._run_query(cursors.get_backlog_size, destination)

    @override
    def get_sampled_trace_ids(self, destination: str, trace_ids: Collection[bytes]) -> set[bytes]:
        return self._run_query(cursors.get_sampled_trace_ids, destination, trace_ids)

    @override
    def list_lost_turn_ids(self) -> list[str]:
        return self._run_query(turn_lookup.list_lost_turn_ids)

    @override
    def load_series(self) -> list[Series]:
        return self._run_query(series_rows.load_series)
