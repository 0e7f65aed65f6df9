"""The single writer thread. It commits a group of writes in one transaction, and only then completes their futures."""

import errno
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from adktrace.metrics.aggregation import MetricAggregator
from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.parser import RequestParser
from adktrace.sidecar.storage.base import CorruptionError
from adktrace.sidecar.storage.label_metrics import get_metric_label_names
from adktrace.sidecar.storage.options import StoreOptions
from adktrace.sidecar.storage.sqlite.block_writer import save_missing_block
from adktrace.sidecar.storage.sqlite.cursors import skip_expired_spans
from adktrace.sidecar.storage.sqlite.database import Database, is_corruption_error, roll_back_transaction
from adktrace.sidecar.storage.sqlite.ingest import ingest_requests
from adktrace.sidecar.storage.sqlite.prefetch import Prefetcher
from adktrace.sidecar.storage.sqlite.retention import delete_expired_spans, release_free_pages
from adktrace.sidecar.storage.sqlite.series_rows import load_series, save_series
from adktrace.sidecar.storage.sqlite.third_party_traces import process_idle_timeouts
from adktrace.sidecar.storage.sqlite.transaction import Transaction
from adktrace.sidecar.storage.write_queue import MAX_GROUP_BYTES, WriteQueue, WriteRequest

logger = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 0.5

_MIN_PROBE_BYTES = 256 << 10


class Writer:
    """Applies the writes of `queue` to `database`, and runs retention between commits.

    Attributes:
        health_error: Why writes fail, or None.
        is_corrupt: Whether `health_error` is permanent.
    """

    def __init__(self, database: Database, queue: WriteQueue, options: StoreOptions, parser: RequestParser) -> None:
        self._database, self._db, self._queue, self._options = database, database.write_connection, queue, options
        self._prefetcher = Prefetcher(parser)
        self._metric_label_names = get_metric_label_names(options.metric_labels)
        self._aggregator: MetricAggregator | None = None
        self._bytes_since_maintenance = 0
        self._probe_bytes = _MIN_PROBE_BYTES
        self._is_started = False
        self.health_error: str | None = None
        self.is_corrupt = False
        # An empty request creates the sidecar's span counters at zero.
        self._commit_group([WriteRequest(b"")])
        self._run_maintenance()

    def process_queue(self) -> None:
        """Commit queued writes until the queue is closed and empty."""
        next_maintenance, self._is_started = 0.0, True
        while (group := self._queue.take_group(next_maintenance - time.monotonic())) or not self._queue.is_closed:
            if uncancelled := [write for write in group if write.future.set_running_or_notify_cancel()]:
                self._commit_group(uncancelled)
            self._queue.release_group(group)
            del group, uncancelled
            self._queue.run_tasks()
            if time.monotonic() >= next_maintenance or self._bytes_since_maintenance > self._database.budget.wal_bytes:
                has_more = self._run_maintenance()
                next_maintenance = time.monotonic() + (0 if has_more else MAINTENANCE_INTERVAL_SECONDS)
        self._queue.run_tasks()
        self._prefetcher.close()

    def _commit_group(self, writes: Sequence[WriteRequest]) -> None:
        size_bytes = sum(write.size_bytes for write in writes)
        try:
            if any(write.payload and isinstance(write.payload, bytes) for write in writes):
                self._require_free_space()
            results = self._run_transaction(lambda transaction: self._apply_writes(transaction, writes))
        except Exception as error:  # noqa: BLE001 - Every error is passed to the futures.
            if isinstance(error, sqlite3.OperationalError | OSError) or is_corruption_error(error):
                self._record_failure(error, size_bytes)
                for write in writes:
                    write.future.set_exception(UnavailableError(str(self.health_error)))
            elif len(writes) == 1:
                writes[0].future.set_exception(error)
            else:
                # One write caused the error. The others succeed in transactions of their own.
                for write in writes:
                    self._commit_group([write])
        else:
            self._bytes_since_maintenance += size_bytes
            for write, result in zip(writes, results, strict=True):
                write.future.set_result(result)

    def _require_free_space(self) -> None:
        """Raise ENOSPC early: on a completely full disk, the WAL cannot be checkpointed and retention cannot run."""
        reserved_bytes = self._database.budget.reserved_bytes
        if self._database.get_free_bytes() < reserved_bytes:
            self._truncate_wal()
            if self._database.get_free_bytes() < reserved_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _apply_writes(self, transaction: Transaction, writes: Sequence[WriteRequest]) -> list[Any]:
        requests = [self._prefetcher.take_spans(write) for write in writes if isinstance(write.payload, bytes)]
        results = iter(ingest_requests(transaction, requests) if requests else ())
        return [next(results) if isinstance(write.payload, bytes) else write.payload(transaction) for write in writes]

    def _run_transaction[T](self, operation: Callable[[Transaction], T]) -> T:
        options = self._options
        aggregator = self._aggregator or MetricAggregator(
            load_series(self._db), options.max_label_values, options.retention_seconds
        )
        transaction = Transaction(self._db, options.clock(), self._metric_label_names)
        self._db.execute("BEGIN IMMEDIATE")
        try:
            result = operation(transaction)
            # Until the commit succeeds, the aggregator is ahead of the database. After a failure it is reloaded.
            self._aggregator = None
            save_series(self._db, aggregator.apply_delta(transaction.metric_delta, transaction.now))
            with self._prefetcher.prefetch_requests(self._queue.peek_group()):
                self._db.execute("COMMIT")
        except BaseException:
            roll_back_transaction(self._db)
            raise
        self._aggregator = aggregator
        return result

    def _run_maintenance(self) -> bool:
        """Run one pass of idle timeouts, retention and recovery. Return whether another is needed immediately."""
        is_ingesting, self._bytes_since_maintenance = self._bytes_since_maintenance > 0, 0
        try:
            if self.health_error or self._database.get_wal_size() > self._database.budget.wal_bytes:
                with suppress(sqlite3.OperationalError):
                    self._truncate_wal()
            has_more = self._run_transaction(self._expire_data)
            has_more |= release_free_pages(self._database, is_ingesting and not self.health_error)
        except Exception as error:  # noqa: BLE001 - The thread must survive, and the error fails the health check.
            self._record_failure(error, 0)
            return False
        if self.health_error and not self.is_corrupt:
            with suppress(sqlite3.Error, OSError):
                self._probe_disk()
        return has_more

    def _expire_data(self, transaction: Transaction) -> bool:
        has_more = process_idle_timeouts(transaction)
        has_more |= delete_expired_spans(self._database, transaction, transaction.now - self._options.retention_seconds)
        skip_expired_spans(transaction, self._options.destinations)
        return save_missing_block(self._db) or has_more

    def _record_failure(self, error: Exception, size_bytes: int) -> None:
        directory = self._database.directory
        if self.is_corrupt:
            return
        if is_corruption_error(error):
            self.is_corrupt, self.health_error = True, str(CorruptionError(directory, error))
            # During startup, the error is reported once, as the StartupError.
            if self._is_started:
                logger.error("%s Senders are told to retry.", self.health_error)
            return
        if self.health_error is None:
            self._probe_bytes = min(max(size_bytes, _MIN_PROBE_BYTES), MAX_GROUP_BYTES)
            logger.error("Cannot write to %s: %s. Senders are told to retry.", directory, error)
        self.health_error = f"The sidecar cannot write to its disk: {error}."

    def _probe_disk(self) -> None:
        """Clear `health_error` if a write as large as the failed one reaches the database file. Otherwise raise."""
        self._require_free_space()
        try:
            self._db.execute("INSERT INTO probe VALUES (zeroblob(?))", (self._probe_bytes,))
            self._truncate_wal()
        finally:
            self._db.execute("DELETE FROM probe")
        self.health_error = None
        logger.warning("Writes to %s succeed again.", self._database.directory)

    def _truncate_wal(self) -> None:
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
