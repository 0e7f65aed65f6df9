"""Parses the next requests during a commit, while SQLite has released the GIL."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice

from adktrace.sidecar.parser import ParsedSpan, RequestParser
from adktrace.sidecar.storage.write_queue import WriteRequest

MAX_PREFETCHED_SPANS = 4096
"""Even the smallest span takes about a kilobyte once it is parsed."""
MIN_REQUEST_BYTES = 16 << 10
"""For a smaller request, waking the thread costs more than it saves."""

_CHUNK_SPANS = 16

type _ParseState = tuple[list[ParsedSpan | None], Iterator[ParsedSpan | None]]


class Prefetcher:
    """Wraps `parser` for the writer. Its thread runs only inside `prefetch_requests`, so only one thread parses."""

    def __init__(self, parser: RequestParser) -> None:
        self._parser = parser
        self._executor = ThreadPoolExecutor(1, "store-prefetch")
        self._states: dict[WriteRequest, _ParseState] = {}

    def take_spans(self, write: WriteRequest) -> Iterator[ParsedSpan | None]:
        """Return the spans of `write`. Ingestion mutates them, so a second call for a retry parses them again."""
        return chain(*self._states.pop(write, None) or self._start_parsing(write))

    @contextmanager
    def prefetch_requests(self, next_group: Sequence[WriteRequest]) -> Iterator[None]:
        """Parse the requests of `next_group` in the background until the block ends."""
        self._states = {
            write: self._states.get(write) or self._start_parsing(write)
            for write in next_group
            if isinstance(write.payload, bytes) and len(write.payload) >= MIN_REQUEST_BYTES
        }
        if not self._states:
            yield
            return
        stop_event = threading.Event()
        future = self._executor.submit(self._parse_until_stopped, stop_event)
        try:
            yield
        finally:
            stop_event.set()
            future.result()

    def close(self) -> None:
        """Stop the background thread."""
        self._executor.shutdown()

    def _start_parsing(self, write: WriteRequest) -> _ParseState:
        assert isinstance(write.payload, bytes)
        return [], self._parser.parse_request(write.payload)

    def _parse_until_stopped(self, stop_event: threading.Event) -> None:
        capacity = MAX_PREFETCHED_SPANS
        for write, (spans, remaining) in list(self._states.items()):
            try:
                while len(spans) < capacity and not stop_event.is_set():
                    if not (chunk := list(islice(remaining, _CHUNK_SPANS))):
                        break
                    spans += chunk
            except Exception:  # noqa: BLE001 - The writer parses the request again, and reports the same error.
                del self._states[write]
            else:
                capacity -= len(spans)
