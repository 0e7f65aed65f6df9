"""Runs an erasure as a series of short writes, so that ingestion continues between them."""

import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Set
from functools import partial
from itertools import batched

from adktrace.otlp.errors import UnavailableError
from adktrace.sidecar.storage.base import ErasureResult
from adktrace.sidecar.storage.erasure import get_stored_user_ids
from adktrace.sidecar.storage.sqlite.batches import get_end_position, read_batches
from adktrace.sidecar.storage.sqlite.database import Database
from adktrace.sidecar.storage.sqlite.erasure import (
    SPAN_STEP_TABLES,
    delete_orphaned_steps,
    delete_stale_lookups,
    erase_rows,
    find_user_traces,
    find_user_turn_rows,
)
from adktrace.sidecar.storage.sqlite.label_rows import delete_unused_labels
from adktrace.sidecar.storage.sqlite.text_index import merge_segments
from adktrace.sidecar.storage.sqlite.transaction import Transaction
from adktrace.sidecar.storage.sqlite.unused_bytes import zero_unused_bytes
from adktrace.sidecar.storage.turn_summary import MAX_INT64
from adktrace.sidecar.storage.write_queue import WriteQueue

_TURNS_PER_COMMIT = 32
_BATCHES_PER_SNAPSHOT = 16
_READER_TIMEOUT_SECONDS = 60
_READER_RETRY_SECONDS = 1


class Eraser:
    """Erases users from `database` through its writer's `queue`.

    Each commit erases whole turns and traces, so after a crash a repeated erasure finds all that remain.

    Attributes:
        version: The number of commits that have erased spans since the store was opened.
    """

    def __init__(self, database: Database, queue: WriteQueue) -> None:
        self._database, self._queue = database, queue
        self._lock = threading.Lock()
        self.version = 0

    def erase_user(self, user_id: str) -> ErasureResult:
        """Implement `UserEraser.erase_user`."""
        user_ids, result = get_stored_user_ids(user_id), ErasureResult(0, 0)
        with self._lock:
            with self._database.open_snapshot() as db:
                row_ids = sorted(row_id for id in user_ids for row_id in find_user_turn_rows(db, id))
            for chunk in batched(row_ids, _TURNS_PER_COMMIT, strict=False):
                self._commit_erasure(partial(erase_rows, user_ids=user_ids, turn_row_ids=chunk), result)
            self._erase_remaining_traces(user_ids, result)
            self._delete_orphaned_rows(user_ids)
            self._purge_labels_and_text()
            self._zero_unused_bytes()
        return result

    def _erase_remaining_traces(self, user_ids: Set[str], result: ErasureResult) -> None:
        """Scan the batches, because no index has the user id of a span outside the user's turns."""
        with self._database.open_snapshot() as db:
            position, end_position = 0, get_end_position(db)
        while position < end_position:
            with self._database.open_snapshot() as db:
                batches = read_batches(db, position, _BATCHES_PER_SNAPSHOT)
                trace_ids = [id for batch in batches for id in find_user_traces(db, batch, user_ids)]
            for chunk in batched(trace_ids, _TURNS_PER_COMMIT, strict=False):
                self._commit_erasure(partial(erase_rows, user_ids=user_ids, trace_ids=chunk), result)
            position = batches[-1].position if batches else end_position

    def _commit_erasure(self, operation: Callable[[Transaction], ErasureResult], total: ErasureResult) -> None:
        result = self._queue.submit_write(operation).result()
        total.turns += result.turns
        total.spans += result.spans
        self.version += result.spans > 0

    def _delete_orphaned_rows(self, user_ids: Set[str]) -> None:
        self._queue.submit_write(partial(delete_stale_lookups, user_ids=user_ids)).result()
        for table in SPAN_STEP_TABLES:
            after_id: int | None = 0
            while after_id is not None:
                operation = partial(delete_orphaned_steps, table=table, after_id=after_id)
                after_id = self._queue.submit_write(operation).result()

    def _purge_labels_and_text(self) -> None:
        """Delete unused labels, and rewrite the text index, whose segments retain the tokens of deleted documents."""
        self._queue.submit_write(lambda transaction: delete_unused_labels(transaction.db, MAX_INT64)).result()
        # The first pass may only complete a merge that began before the erasure.
        for _ in range(2):
            has_more = self._queue.submit_write(lambda transaction: merge_segments(transaction.db, True)).result()
            while has_more:
                has_more = self._queue.submit_write(lambda transaction: merge_segments(transaction.db)).result()

    def _zero_unused_bytes(self) -> None:
        last_page, last_progress_at = sys.maxsize, time.monotonic()
        while last_page:
            try:
                next_page = self._queue.submit_task(partial(zero_unused_bytes, self._database, last_page)).result()
            except (sqlite3.Error, OSError) as error:
                raise UnavailableError(f"Erased data could not be overwritten: {error}.") from None
            if next_page is not None:
                last_page, last_progress_at = next_page, time.monotonic()
            elif time.monotonic() - last_progress_at > _READER_TIMEOUT_SECONDS:
                raise UnavailableError("Erased data could not be overwritten, because a reader of spans.db uses it.")
            else:
                time.sleep(_READER_RETRY_SECONDS)
