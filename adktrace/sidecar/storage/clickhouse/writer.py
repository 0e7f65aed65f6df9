"""The writer thread of one replica. It stores a group of writes together, and only then completes their futures."""

import logging
import random
import time
from collections.abc import Sequence

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.parser import RequestParser
from adktrace.sidecar.storage.base import WriteResult
from adktrace.sidecar.storage.clickhouse.database import Database
from adktrace.sidecar.storage.clickhouse.ingest import ingest_rows
from adktrace.sidecar.storage.clickhouse.span_rows import SpanRow, create_span_row
from adktrace.sidecar.storage.clickhouse.tombstones import count_tombstones
from adktrace.sidecar.storage.write_queue import WriteQueue, WriteRequest

logger = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 1.0


class Writer:
    """Applies the writes of `queue` to `db`. A write that is no request is a function from a version to rows.

    Attributes:
        health_error: Why writes fail, or None.
    """

    def __init__(self, db: Database, queue: WriteQueue, parser: RequestParser) -> None:
        self._db, self._queue, self._parser = db, queue, parser
        self.health_error: str | None = None

    def process_queue(self) -> None:
        """Store queued writes until the queue is closed and empty."""
        while (group := self._queue.take_group(_PROBE_INTERVAL_SECONDS)) or not self._queue.is_closed:
            writes = [write for write in group if write.future.set_running_or_notify_cancel()]
            if self.health_error or not writes:
                self._probe_database()
            if writes:
                self._store_group(writes)
            self._queue.release_group(group)
            del group, writes

    def _store_group(self, writes: Sequence[WriteRequest]) -> None:
        # The random digits distinguish the writes of replicas whose clocks have a low resolution.
        version = (time.time_ns() // 1000 * 1000 + random.randrange(1000)) << 64
        rows_by_write: dict[WriteRequest, list[SpanRow | None]] = {}
        for write in writes:
            try:
                rows_by_write[write] = self._create_rows(write, version)
            except Exception as error:  # noqa: BLE001 - Every error is passed to the future.
                write.future.set_exception(error)
        try:
            if self.health_error:
                raise UnavailableError(self.health_error)
            accepted_rows = ingest_rows(self._db, [row for rows in rows_by_write.values() for row in rows if row])
        except Exception as error:  # noqa: BLE001 - Every error is passed to the futures.
            self._fail_writes(list(rows_by_write), error)
            return
        for write, rows in rows_by_write.items():
            accepted, rejected = sum(row in accepted_rows for row in rows), rows.count(None)
            result = WriteResult(accepted, len(rows) - accepted - rejected, rejected)
            write.future.set_result(result if isinstance(write.payload, bytes) else None)

    def _create_rows(self, write: WriteRequest, version: int) -> list[SpanRow | None]:
        """Return the rows of `write`. None stands for a span with invalid ids."""
        if not isinstance(write.payload, bytes):
            return list(write.payload(version))
        arrived_at = int(self._db.options.clock())
        spans = self._parser.parse_request(write.payload)
        return [create_span_row(parsed, arrived_at, version) if parsed else None for parsed in spans]

    def _fail_writes(self, writes: Sequence[WriteRequest], error: Exception) -> None:
        if isinstance(error, UnavailableError):
            self._record_failure(error)
        elif len(writes) > 1:
            # One write caused the error. The others succeed on their own.
            for write in writes:
                self._store_group([write])
            return
        for write in writes:
            write.future.set_exception(error)

    def _probe_database(self) -> None:
        try:
            count_tombstones(self._db)
        except UnavailableError as error:
            self._record_failure(error)
            return
        if self.health_error:
            self.health_error = None
            logger.warning("ClickHouse at %s responds again.", self._db.location)

    def _record_failure(self, error: UnavailableError) -> None:
        if self.health_error is None:
            logger.error("%s Senders are told to retry.", error)
        self.health_error = str(error)
